"""The server's settings. Each is an environment variable: `registry` is WEIGHTSVC_REGISTRY."""

from typing import Any

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from weightsvc import FormatError
from weightsvc._sources import default_location

PREFIX = "WEIGHTSVC_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True)

    registry: str = Field(default_factory=default_location)
    database_url: SecretStr | None = None
    storage_url: str | None = None
    admin_token: SecretStr | None = None
    no_auth: bool = False
    # The path under which a proxy offers this server.
    root_path: str = Field(default="", pattern=r"^(/[\w.~-]+)*/?$")
    access_log: bool = True
    # How long a client may neither send nor receive in the middle of a request.
    stall_seconds: float = Field(default=60, gt=0)
    # The largest safetensors or .npy file in a request. It waits in a temporary file until it is whole.
    max_file_bytes: int = Field(default=64 * 10**9, gt=0)

    @field_validator("admin_token")
    @classmethod
    def _as_clients_send_it(cls, token: SecretStr | None) -> SecretStr | None:
        """Strip the token as our client does, and refuse one that no header could carry."""
        if token is None:
            return None
        text = token.get_secret_value().strip()
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("expected printable ASCII")
        return SecretStr(text)


def load_settings(**given: Any) -> Settings:
    """Return the settings of the environment, with those that are `given` laid over them."""
    try:
        settings = Settings(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise FormatError(f"{PREFIX}{str(fault['loc'][0]).upper()}: {fault['msg']}.") from None
    if settings.no_auth and settings.admin_token:
        raise FormatError(
            f"--no-auth would let everyone in, but {PREFIX}ADMIN_TOKEN is set. Drop one of them."
        )
    return settings
