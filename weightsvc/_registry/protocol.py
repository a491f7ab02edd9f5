"""What the client and the server agree on: the protocol's number, headers, binary bodies and limits.

docs/rest.md describes the same for those who write another client.
"""

import itertools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from weightsvc._base import errors
from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_CHUNK_BYTES, MIB
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.selection import Positions, Selection
from weightsvc._registry.chunking import DIGEST_BYTES, Chunk

# Raise this with every change that a client or a server of the release before would misread.
PROTOCOL = 2

# In every request of our client, and in every answer: the sender's PROTOCOL.
PROTOCOL_HEADER = "Weightsvc-Protocol"
# The same in each attempt of a request, so that the server makes its change only once.
REQUEST_HEADER = "Idempotency-Key"
# The client's local user, for the history of a server that asks for no token.
USER_HEADER = "Weightsvc-User"
# The hash of a new token's secret, where the client has made that secret.
TOKEN_HASH_HEADER = "Weightsvc-Token-Hash"
# The checksum of an excerpt of a manifest. See `excerpt_sum`.
EXCERPT_HEADER = "Weightsvc-Excerpt-Sum"

BINARY_TYPE = "application/octet-stream"
JSON_TYPE = "application/json"
PROBLEM_TYPE = "application/problem+json"

# Before each chunk of an upload: its digest, its base's digest or NO_BASE, the size of its rows, whether it
# is sent as a patch, and the size of what follows.
CHUNK_HEADER = struct.Struct(f"<{DIGEST_BYTES}s{DIGEST_BYTES}sI?3xQ")
# Before each signature: the digest of the base that it describes, or NO_BASE if none is near, and its size.
SIGNATURE_HEADER = struct.Struct(f"<{DIGEST_BYTES}sQ")
NO_BASE = bytes(DIGEST_BYTES)
# Before each patch that is read: its size, or 0 if there is none.
PATCH_HEADER = struct.Struct("<Q")
# Before each frame of a batch read: its elements, its bytes, their checksum, and the seed of that checksum.
FRAME_HEADER = struct.Struct("<QQQQ")
# In place of the number of elements: this frame is a problem document, and the last.
PROBLEM_FRAME = 2**64 - 1
# An answer that states its length ends in this many zeros, so that there is always room for a problem frame.
PADDING_BYTES = 512

MAX_UPLOAD_BODY_BYTES = MAX_CHUNK_BYTES + 64 * MIB
MAX_JSON_BODY_BYTES = 32 * MIB
MAX_BATCH_ITEMS = 20_000
# The limit for offers, patches and chunks with a base. It is lower, since each makes the server read a chunk.
MAX_PATCH_ITEMS = 256
MAX_BASES = 3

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

# Bytes that are sent one after the other.
Buffers = list[bytes | memoryview]
_MIN_OWN_BUFFER_BYTES = 64 * 1024

checksum = xxh3_64_intdigest


def mismatch(of_client: str | None, of_server: str | None, server: str = "the server") -> FormatError:
    """Return the error for a client and a server whose protocols differ. Protocol 1 had no header."""
    client_number, server_number = of_client or "1", of_server or "1"
    # Of two numbers, the shorter is the lower.
    is_client_older = (len(client_number), client_number) < (len(server_number), server_number)
    return FormatError(
        f"This client and {server} do not fit: the client speaks protocol {client_number:.20}, and the "
        f"server protocol {server_number:.20}. Upgrade weightsvc on the "
        f"{'client' if is_client_older else 'server'}."
    )


def excerpt_sum(digest: str, name: str | None, data: bytes) -> str:
    """Return the checksum of a look-up's answer. It covers the question, so another's answer fails it."""
    question = digest if name is None else f"{digest}:{name}"
    return f"{checksum(data, checksum(question.encode())):016x}"


def encode_chunk(chunk: Chunk) -> Buffers:
    """Return the header and the bytes of a chunk that has at most one base."""
    [base] = chunk.bases or [NO_BASE]
    header = CHUNK_HEADER.pack(chunk.digest, base, chunk.row_bytes, chunk.is_patch, len(chunk.data))
    return [header, chunk.data]


def join_small(buffers: Iterable[bytes | memoryview]) -> Buffers:
    """Join small buffers that follow each other, since sending each one costs a system call."""
    joined: Buffers = []
    for is_large, run in itertools.groupby(buffers, lambda data: len(data) >= _MIN_OWN_BUFFER_BYTES):
        if is_large:
            joined.extend(run)
        else:
            joined.append(b"".join(run))
    return joined


def encode_selection(selection: Selection) -> list[Any]:
    axes: list[Any] = []
    for axis in selection:
        if isinstance(axis, range):
            axes.append({"start": axis.start, "stop": axis.stop, "step": axis.step})
        else:
            axes.append(axis.tolist())
    return axes


def check_selection(axes: list[range | list[int]], name: str, shape: Shape) -> Selection:
    """Turn the positions that a client sent into a selection that readers can trust."""
    if len(axes) != len(shape):
        raise FormatError(f"The selection has {len(axes)} axes, but {name!r} has the shape {shape}.")
    selection: list[Positions] = []
    for axis, size in zip(axes, shape, strict=True):
        if isinstance(axis, range):
            positions: Positions = axis
            is_rising = axis.step > 0
        else:
            positions = np.array(axis, np.int64)
            is_rising = bool(np.all(np.diff(positions) > 0))
        if not is_rising or (axis and not 0 <= axis[0] <= axis[-1] < size):
            raise FormatError(f"The positions selected in {name!r} must rise and lie within {shape}.")
        selection.append(positions)
    return tuple(selection)
