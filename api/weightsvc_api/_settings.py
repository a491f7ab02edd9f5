"""The server's settings. Each is an environment variable: `registry` is WEIGHTSVC_REGISTRY."""

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from weightsvc._core.errors import FormatError
from weightsvc._sources import default_location

PREFIX = "WEIGHTSVC_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True)

    registry: str = Field(default_factory=default_location)
    # How long a client may neither send nor receive in the middle of a request.
    stall_seconds: float = Field(default=60, gt=0)


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        fault = error.errors()[0]
        raise FormatError(f"{PREFIX}{str(fault['loc'][0]).upper()}: {fault['msg']}.") from None
