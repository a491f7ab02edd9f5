"""The environment variables that the library reads."""

from weightsvc._base.errors import MissingPackageError

REGISTRY_VARIABLE = "WEIGHTSVC_REGISTRY"
TOKEN_VARIABLE = "WEIGHTSVC_TOKEN"
DATABASE_VARIABLE = "WEIGHTSVC_DATABASE_URL"
STORAGE_VARIABLE = "WEIGHTSVC_STORAGE_URL"
CACHE_VARIABLE = "WEIGHTSVC_CACHE"
CACHE_SIZE_VARIABLE = "WEIGHTSVC_CACHE_BYTES"
FROM_TOKEN_VARIABLE = "WEIGHTSVC_FROM_TOKEN"


# The same code is installed as weightsvc or as weightsvc-lite, and advice must name the right one.


_FULL, _LITE = "weightsvc", "weightsvc-lite"


def installed_name() -> str:
    from importlib import metadata

    return next((name for name in (_FULL, _LITE) if any(metadata.distributions(name=name))), _FULL)


def installed_version() -> str:
    from importlib import metadata

    return metadata.version(installed_name())


def missing_extra(need: str, extra: str) -> MissingPackageError:
    """`need` is a sentence without its stop, such as "S3 storage needs a client"."""
    return MissingPackageError(f"{need}: pip install '{installed_name()}[{extra}]'.")
