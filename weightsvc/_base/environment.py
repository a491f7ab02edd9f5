"""What weightsvc finds around it: environment variables, its own distribution, and optional packages."""

import importlib.util
from pathlib import Path

from weightsvc._base.errors import MissingPackageError

REGISTRY_VARIABLE = "WEIGHTSVC_REGISTRY"
TOKEN_VARIABLE = "WEIGHTSVC_TOKEN"
DATABASE_VARIABLE = "WEIGHTSVC_DATABASE_URL"
STORAGE_VARIABLE = "WEIGHTSVC_STORAGE_URL"
CACHE_VARIABLE = "WEIGHTSVC_CACHE"
CACHE_SIZE_VARIABLE = "WEIGHTSVC_CACHE_BYTES"
FROM_TOKEN_VARIABLE = "WEIGHTSVC_FROM_TOKEN"
ALLOW_HTTP_VARIABLE = "WEIGHTSVC_ALLOW_HTTP"

# The same code is installed under either of these names, and advice must give the right one.
_FULL, _LITE = "weightsvc", "weightsvc-lite"


def default_registry_path() -> Path:
    """Return the directory of the user's registry, for when nothing names another."""
    from platformdirs import user_data_path

    return user_data_path("weightsvc", appauthor=False) / "registry"


def installed_name() -> str:
    """Return the name of the distribution that is installed: weightsvc or weightsvc-lite."""
    # This import is slow, and most programs never need it.
    from importlib import metadata

    for name in (_FULL, _LITE):
        if any(metadata.distributions(name=name)):
            return name
    return _FULL


def installed_version() -> str:
    from importlib import metadata

    return metadata.version(installed_name())


def missing_extra(need: str, extra: str) -> MissingPackageError:
    """Return the error that says how to install an extra.

    `need` is a sentence without its stop, such as "S3 storage needs a client".
    """
    return MissingPackageError(f"{need}: pip install '{installed_name()}[{extra}]'.")


def require_tensorflow() -> None:
    """Raise MissingPackageError, with the way to get them, unless TensorFlow and Keras are installed.

    It imports neither. A package that needs them calls this before it imports them.
    """
    if not all(map(importlib.util.find_spec, ("tensorflow", "keras"))):
        raise MissingPackageError(
            "This needs TensorFlow and Keras, which weightsvc-lite leaves out. Add them with `pip install "
            "tensorflow`. For its compiled KNN ops too, uninstall weightsvc-lite and install weightsvc."
        )


def require_keras() -> None:
    """Import Keras, on any back end. If it or its back end is missing, raise as `require_tensorflow` does."""
    try:
        importlib.import_module("keras")
    except ModuleNotFoundError:
        require_tensorflow()
        raise
