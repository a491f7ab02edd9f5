"""A version's files, such as a config or a tokenizer. Each is stored as a hidden vector of bytes."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from weightsvc._base.errors import FormatError, LimitError, NotFoundError
from weightsvc._base.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH
from weightsvc._base.names import VERSION_FILES_SCOPE, name_fault, scopes_of, suggest

if TYPE_CHECKING:
    from weightsvc._checkpoint.checkpoint import Variable

_MAX_SEGMENT_BYTES = 255
# Where a loader would look for the weights, in a folder that `pull` writes.
_WEIGHTS = re.compile(r"((adapter_)?model\.safetensors(\.index\.json)?|tf_model\.h5|variables)(/|$)")


class Files(Mapping[str, bytes]):
    """Each is read when it is asked for."""

    def __init__(self, variables: Mapping[str, "Variable"], label: str) -> None:
        self._variables, self._label = variables, label

    def __getitem__(self, path: str) -> bytes:
        if path not in self:
            raise no_such_file(path, self, self._label)
        return self._variables[path][...].tobytes()

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and path in self._variables

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __repr__(self) -> str:
        return f"<files of {self._label}: {list(self)}>"


def no_such_file(path: object, paths: Iterable[str], label: str) -> NotFoundError:
    return NotFoundError(f"No file {path!r:.1100} in {label}.{suggest(str(path), paths)}")


def stored_name(path: str) -> str:
    return f"{VERSION_FILES_SCOPE}/{path}"


def path_fault(path: object) -> str | None:
    """Say why a file cannot be written under that path within a folder, on any system."""
    if not isinstance(path, str):
        return "it is no string"
    if path.startswith("/") or re.search(r"[\\:]", path):
        return "it must be a relative path, with no backslash or colon"
    if any(segment.startswith(".") for segment in path.split("/")):
        return "a segment starts with a dot"
    if fault := name_fault(stored_name(path)):
        return fault
    if any(len(segment.encode()) > _MAX_SEGMENT_BYTES for segment in path.split("/")):
        return f"a segment is longer than {_MAX_SEGMENT_BYTES} bytes"
    return "the weights are written there" if _WEIGHTS.match(folded(path)) else None


def check_paths(paths: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for path in paths:
        if fault := path_fault(path):
            raise FormatError(f"{path!r:.200} cannot name a file of a version: {fault}.")
        if (other := seen.setdefault(folded(path), path)) != path:
            raise FormatError(f"The files {other!r} and {path!r} would collide where case is ignored.")
    if both := scopes_of(seen) & seen.keys():
        raise FormatError(f"{seen[min(both)]!r} would collide with a folder of that name.")


def folded(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()


# A version's metadata: a JSON object of the user's.


def check_metadata(metadata: object) -> dict[str, Any]:
    """Return a plain copy that JSON holds without loss. NumPy values become numbers and lists."""
    if not isinstance(metadata, Mapping):
        raise FormatError(f"Metadata must be a mapping, not {type(metadata).__name__}.")
    plain: dict[str, Any] = _plain(metadata, "metadata", 0)
    size = len(json.dumps(plain, separators=(",", ":")))
    if size > MAX_METADATA_BYTES:
        raise LimitError(f"The metadata takes {size} bytes as JSON; the limit is {MAX_METADATA_BYTES}.")
    return plain


def _plain(value: Any, where: str, depth: int) -> Any:
    if depth > MAX_METADATA_DEPTH:
        raise LimitError(f"The metadata is nested more than {MAX_METADATA_DEPTH} levels deep.")
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, float) and not math.isfinite(value):
        raise FormatError(f"{where} is {value}, which JSON cannot hold. Store None or a string instead.")
    if isinstance(value, str):
        return _text(value, where)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, f"{where}[{place}]", depth + 1) for place, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {
            _text(key, f"A key of {where}"): _plain(item, f"{where}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
    raise FormatError(f"{where} is a {type(value).__name__}, which JSON cannot hold.")


def _text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise FormatError(f"{where} must be a string, not {type(value).__name__} {value!r:.80}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise FormatError(f"{where} is not valid Unicode: {value!r:.80}.") from None
    return value
