"""The binary bodies that the client and the server exchange. docs/rest.md describes them."""

import struct
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from weightsvc._base import errors
from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_CHUNK_BYTES, MIB
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.selection import Positions, Selection
from weightsvc._registry.chunking import DIGEST_BYTES

# Before each chunk of an upload: its digest and its size.
CHUNK_HEADER = struct.Struct(f"<{DIGEST_BYTES}sQ")
# Before each chunk that has a base: its digest, the base's, the size of its rows, whether what follows is a
# patch or the whole chunk, and the size of that.
BASED_HEADER = struct.Struct(f"<{DIGEST_BYTES}s{DIGEST_BYTES}sI?3xQ")
# Before each signature: the digest of the base that it is of, or zeros if none is near, and its size.
SIGNATURE_HEADER = struct.Struct(f"<{DIGEST_BYTES}sQ")
# Before each patch that is read: its size, or 0 if there is none.
PATCH_HEADER = struct.Struct("<Q")
# Before each frame of a batch read: its elements, its bytes and their checksum.
FRAME_HEADER = struct.Struct("<QQQ")
# With this header in a request and in its answer, each frame also has the seed of its checksum.
SEEDED_HEADER, SEEDED_FRAME_HEADER = "Weightsvc-Seeded", struct.Struct("<QQQQ")
# In place of the number of elements: the frame is a problem document, and the last.
PROBLEM_FRAME = 2**64 - 1
# An answer that states its length ends in zeros, so that there is always room for that frame.
PADDING_BYTES = 512

MAX_UPLOAD_BODY_BYTES = MAX_CHUNK_BYTES + 64 * MIB
MAX_JSON_BODY_BYTES = 32 * MIB
MAX_BATCH_ITEMS = 20_000
# Each of these makes the server read a chunk.
MAX_PATCH_ITEMS = 256
MAX_BASES = 3

# Headers, which a server that does not know them ignores.
REQUEST_HEADER, USER_HEADER, TOKEN_HASH_HEADER = "Idempotency-Key", "Weightsvc-User", "Weightsvc-Token-Hash"
EXCERPT_HEADER = "Weightsvc-Excerpt-Sum"

# The stable `code` of each error in a problem document, and its HTTP status.
PROBLEMS: dict[type[errors.WeightsvcError], tuple[str, int]] = {
    errors.NotFoundError: ("not_found", 404),
    errors.UploadClosedError: ("upload_closed", 404),
    errors.PreconditionError: ("precondition", 412),
    errors.UnauthenticatedError: ("unauthenticated", 401),
    errors.SelectionError: ("bad_selection", 400),
    errors.MismatchError: ("mismatch", 422),
    errors.ConflictError: ("conflict", 409),
    errors.CorruptionError: ("corruption", 500),
    errors.FormatError: ("bad_format", 400),
    errors.AccessError: ("access", 403),
    errors.LimitError: ("limit", 413),
    errors.UnavailableError: ("unavailable", 503),
}

checksum = xxh3_64_intdigest


def excerpt_sum(digest: str, name: str | None, data: bytes) -> str:
    """It covers the question too, so that an intact answer to another one fails."""
    asked = digest if name is None else f"{digest}:{name}"
    return f"{checksum(data, checksum(asked.encode())):016x}"


def encode_selection(selection: Selection) -> list[Any]:
    return [
        {"start": axis.start, "stop": axis.stop, "step": axis.step}
        if isinstance(axis, range)
        else axis.tolist()
        for axis in selection
    ]


def check_selection(axes: list[range | list[int]], name: str, shape: Shape) -> Selection:
    """Turn what a client sent into a selection that readers can trust."""
    if len(axes) != len(shape):
        raise FormatError(f"The selection has {len(axes)} axes, but {name!r} has the shape {shape}.")
    selection: list[Positions] = []
    for axis, size in zip(axes, shape, strict=True):
        positions = axis if isinstance(axis, range) else np.array(axis, np.int64)
        rising = axis.step > 0 if isinstance(axis, range) else bool(np.all(np.diff(positions) > 0))
        if not rising or (axis and not 0 <= axis[0] <= axis[-1] < size):
            raise FormatError(f"The positions selected in {name!r} must rise and lie within {shape}.")
        selection.append(positions)
    return tuple(selection)
