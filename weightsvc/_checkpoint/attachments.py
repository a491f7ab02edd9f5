"""What a version holds beside its weights: files and metadata. This module checks both.

A file, such as a config or a tokenizer, is stored as a hidden variable: a vector of bytes that is named after
the file's path. `pull` writes those paths into a folder, so they must be safe on every operating system.

The metadata is a JSON object of the user's own.
"""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError, LimitError, NotFoundError
from weightsvc._base.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH
from weightsvc._base.names import VERSION_FILES_SCOPE, name_fault, scopes_of, suggest

_MAX_SEGMENT_BYTES = 255
# The paths at which `pull` may write the weights into a folder.
_PATHS_OF_WEIGHTS = re.compile(r"((adapter_)?model\.safetensors(\.index\.json)?|tf_model\.h5|variables)(/|$)")


def stored_name(path: str) -> str:
    """Return the name of the hidden variable that holds the file with this path."""
    return f"{VERSION_FILES_SCOPE}/{path}"


def no_such_file(path: object, paths: Iterable[str], label: str) -> NotFoundError:
    """Return the error for a path that is not among the `paths` of the checkpoint `label`."""
    return NotFoundError(f"No file {path!r:.1100} in {label}.{suggest(str(path), paths)}")


def check_paths(paths: Iterable[str]) -> None:
    """Raise FormatError unless files with all these paths can be written into one folder, on any system."""
    by_folded_path: dict[str, str] = {}
    for path in paths:
        if fault := path_fault(path):
            raise FormatError(f"{path!r:.200} cannot name a file of a version: {fault}.")
        earlier = by_folded_path.setdefault(folded(path), path)
        if earlier != path:
            raise FormatError(f"The files {earlier!r} and {path!r} would collide where case is ignored.")
    folders = scopes_of(by_folded_path)
    if clashes := folders & by_folded_path.keys():
        raise FormatError(f"{by_folded_path[min(clashes)]!r} would collide with a folder of that name.")


def path_fault(path: object) -> str | None:
    """Return why a version's file cannot have this path, as a clause for an error, or None if it can."""
    if not isinstance(path, str):
        return "it is not a string"
    if path.startswith("/") or "\\" in path or ":" in path:
        return "it must be a relative path, with no backslash or colon"
    segments = path.split("/")
    if any(segment.startswith(".") for segment in segments):
        return "a segment starts with a dot"
    if fault := name_fault(stored_name(path)):
        return fault
    if any(len(segment.encode()) > _MAX_SEGMENT_BYTES for segment in segments):
        return f"a segment is longer than {_MAX_SEGMENT_BYTES} bytes"
    if _PATHS_OF_WEIGHTS.match(folded(path)):
        return "the weights are written there"
    return None


def folded(path: str) -> str:
    """Return the path as a file system compares it that ignores case and Unicode's normal forms."""
    return unicodedata.normalize("NFD", path).casefold()


def check_metadata(metadata: object) -> dict[str, Any]:
    """Return a copy of the metadata that JSON holds without loss, or raise if there can be none.

    Arrays and tensors become numbers and lists. JSON has no NaN and no infinity, so those become the texts
    "nan", "inf" and "-inf": the step at which a run diverged is the one that its user wants to look at.
    """
    if not isinstance(metadata, Mapping):
        raise FormatError(f"Metadata must be a mapping, not {type(metadata).__name__}.")
    plain: dict[str, Any] = _as_json_value(metadata, "metadata", 0)
    size = len(json.dumps(plain, separators=(",", ":")))
    if size > MAX_METADATA_BYTES:
        raise LimitError(f"The metadata takes {size} bytes as JSON; the limit is {MAX_METADATA_BYTES}.")
    return plain


def _as_json_value(value: Any, where: str, depth: int) -> Any:
    """Return a value in JSON's own types. Errors call it `where`, such as "metadata['loss']"."""
    if depth > MAX_METADATA_DEPTH:
        raise LimitError(f"The metadata is nested more than {MAX_METADATA_DEPTH} levels deep.")
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    if isinstance(value, str):
        return _check_text(value, where)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return [_as_json_value(item, f"{where}[{place}]", depth + 1) for place, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {
            _check_text(key, f"A key of {where}"): _as_json_value(item, f"{where}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
    raise FormatError(f"{where} is a {type(value).__name__}, which JSON cannot hold.")


def _check_text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise FormatError(f"{where} must be a string, not {type(value).__name__} {value!r:.80}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise FormatError(f"{where} is not valid Unicode: {value!r:.80}.") from None
    return value
