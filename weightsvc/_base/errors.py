"""The errors that weightsvc raises.

None of these is a ValueError or a TypeError, because ParameterServerStrategy swallows those
when an initializer raises them.
"""

import errno


class WeightsvcError(Exception):
    """Base of every error that weightsvc raises on purpose."""


class NotFoundError(WeightsvcError, KeyError):
    """A file, model, version, tag, scope or variable does not exist."""

    # KeyError would print the message as a quoted repr.
    __str__ = Exception.__str__


class UploadClosedError(NotFoundError):
    """An upload was committed, aborted or expired."""


class MismatchError(WeightsvcError):
    """What was asked for does not fit what is stored: a shape, a dtype, a slice or a set of names."""


class SelectionError(MismatchError, IndexError):
    """An index does not fit its variable. Being an IndexError, it also ends iteration over rows."""


class ConflictError(WeightsvcError):
    """The request contradicts the registry's present state."""


class PreconditionError(ConflictError):
    """A tag is not where a compare-and-swap expected it."""


class CorruptionError(WeightsvcError):
    """Bytes fail their checksum, or a file is cut short."""


class FormatError(WeightsvcError):
    """A file, name, ref or argument is not in a form that weightsvc understands."""


class AccessError(WeightsvcError):
    """The caller may not do this."""


class UnauthenticatedError(AccessError):
    """The caller has no valid token."""


class LimitError(WeightsvcError):
    """A size or a count is beyond a stated limit."""


class UnavailableError(WeightsvcError):
    """A server, disk or database cannot be used at the moment."""


class MissingPackageError(UnavailableError, ImportError):
    """An optional package is not installed. `except ImportError` around an import still catches it."""


class DiskFullError(UnavailableError):
    """There is no room to write."""


def from_os_error(error: OSError, doing: str) -> WeightsvcError:
    """Translate an operating system error. `doing` completes "Cannot ...", as in "read x.h5"."""
    message = f"Cannot {doing}: {error.strerror or error}."
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(message)
    if isinstance(error, PermissionError) or error.errno == errno.EROFS:
        return AccessError(message)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(message)
    return UnavailableError(message)
