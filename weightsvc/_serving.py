"""All that the server uses of this package beside its public names. It may import no other module."""

from weightsvc._base import errors
from weightsvc._base.environment import installed_version
from weightsvc._base.errors import UnauthenticatedError, from_os_error
from weightsvc._base.limits import (
    MAX_CHUNK_BYTES,
    MAX_MANIFEST_BYTES,
    MAX_RANK,
    MAX_VARIABLE_BYTES,
    MAX_VARIABLES,
    MIB,
)
from weightsvc._base.names import check_name, check_unreserved
from weightsvc._base.threads import batches
from weightsvc._base.waiting import WouldWaitError, about_to_wait, without_waiting
from weightsvc._checkpoint.attachments import check_metadata, no_such_file
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import (
    boxes_of,
    dtype_of,
    files_of,
    full_name_of,
    itemsize_of,
    nbytes_of,
    read_whole,
)
from weightsvc._checkpoint.diff import diff_checkpoints
from weightsvc._checkpoint.dtypes import DTYPES, STRING, Array, byte_view, to_bytes
from weightsvc._checkpoint.reader import check_size
from weightsvc._checkpoint.selection import Positions, resolve_index, size_of, split
from weightsvc._checkpoint.statistics import Statistics, statistics_of
from weightsvc._checkpoint.streaming import Slice, Wanted, plan_batches, read_batch
from weightsvc._formats import npz as npy
from weightsvc._formats.npz import NpzReader
from weightsvc._formats.safetensors import FORMAT as SAFETENSORS
from weightsvc._formats.safetensors import plan_safetensors
from weightsvc._io.files import File
from weightsvc._io.local import LocalFile
from weightsvc._registry import patches, protocol
from weightsvc._registry.access import EVERY_MODEL, Actor, Grant, Role, Token, hash_of, local_user, new_secret
from weightsvc._registry.backend import Checked, Collected, DraftPart, HistoryEvent, Model, Version, Written
from weightsvc._registry.chunking import Chunk, digest_of
from weightsvc._registry.protocol import MAX_JSON_BODY_BYTES, PROBLEMS
from weightsvc._registry.push import push
from weightsvc._registry.refs import (
    check_draft,
    check_model,
    check_selector,
    check_tag,
    is_url,
    parse_version_ref,
)
from weightsvc._sources import default_location, registry_directory
from weightsvc._store.catalog import tokens
from weightsvc._store.catalog.database import Database
from weightsvc._store.journal import Closed
from weightsvc._store.packs import Piece, as_integer
from weightsvc._store.persistence import Persistence
from weightsvc._store.store import Store, reopen, unexpected_tag
from weightsvc._store.version_reader import cut_at_chunks, read_small, stored_sum

__all__ = [
    "DTYPES",
    "EVERY_MODEL",
    "MAX_CHUNK_BYTES",
    "MAX_JSON_BODY_BYTES",
    "MAX_MANIFEST_BYTES",
    "MAX_RANK",
    "MAX_VARIABLES",
    "MAX_VARIABLE_BYTES",
    "MIB",
    "PROBLEMS",
    "SAFETENSORS",
    "STRING",
    "Actor",
    "Array",
    "Checked",
    "Chunk",
    "Closed",
    "Collected",
    "Database",
    "DraftPart",
    "File",
    "Grant",
    "HistoryEvent",
    "LocalFile",
    "Model",
    "NpzReader",
    "Persistence",
    "Piece",
    "Positions",
    "Role",
    "Shape",
    "Slice",
    "Statistics",
    "Store",
    "Token",
    "UnauthenticatedError",
    "Version",
    "Wanted",
    "WouldWaitError",
    "Written",
    "about_to_wait",
    "as_integer",
    "batches",
    "boxes_of",
    "byte_view",
    "check_draft",
    "check_metadata",
    "check_model",
    "check_name",
    "check_selector",
    "check_size",
    "check_tag",
    "check_unreserved",
    "cut_at_chunks",
    "default_location",
    "diff_checkpoints",
    "digest_of",
    "dtype_of",
    "errors",
    "files_of",
    "from_os_error",
    "full_name_of",
    "hash_of",
    "installed_version",
    "is_url",
    "itemsize_of",
    "local_user",
    "nbytes_of",
    "new_secret",
    "no_such_file",
    "npy",
    "parse_version_ref",
    "patches",
    "plan_batches",
    "plan_safetensors",
    "protocol",
    "push",
    "read_batch",
    "read_small",
    "read_whole",
    "registry_directory",
    "reopen",
    "resolve_index",
    "size_of",
    "split",
    "statistics_of",
    "stored_sum",
    "to_bytes",
    "tokens",
    "unexpected_tag",
    "without_waiting",
]
