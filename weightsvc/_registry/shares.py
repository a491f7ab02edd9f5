"""One version from many processes that can exchange messages, such as the ranks of a training run.

A coordinator begins an upload and tells the others. Each process sends the chunks of its own parts into that
upload, exactly as a push does, and hands the coordinator a share: a manifest of only those parts. The
coordinator joins the shares into one manifest, and commits that.

Nothing is visible before the commit, and every save has an upload of its own. So a process that dies leaves
no version, and no later save can take its parts. gc frees them once the upload has expired.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from weightsvc._base.errors import MismatchError, NotFoundError
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.boxes import Box, tiling_fault, whole
from weightsvc._checkpoint.checkpoint import Checkpoint, hidden_variables
from weightsvc._checkpoint.reader import Entry, check_count
from weightsvc._registry.backend import Backend, Version
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.manifest import Digests, Manifest, decode_manifest, encode_manifest
from weightsvc._registry.push import send_variables
from weightsvc._registry.refs import as_seen_from, check_parents


class Upload(NamedTuple):
    """What all writers of one version must know. It holds no secret, so it may be sent to them."""

    model: str
    id: str
    # The parents of the version, whose chunks may be the bases of patches.
    parents: tuple[str, ...]


def begin_upload(backend: Backend, model: str, parents: Sequence[str] = ()) -> Upload:
    """Begin a version that several processes will write. Only the coordinator calls this."""
    checked = check_parents(as_seen_from(backend.location, parents))
    return Upload(model, backend.begin_upload(model), tuple(checked))


def send_share(backend: Backend, upload: Upload, checkpoint: Checkpoint) -> bytes:
    """Send the parts that this process writes, and return their share, which the coordinator needs.

    Each variable of `checkpoint` has its whole shape, but only the parts to be written here, if any.
    """
    _require_upload(backend, upload)
    variables = [*checkpoint.values(), *hidden_variables(checkpoint)]
    chunks = send_variables(variables, backend, upload.model, upload.id, upload.parents)
    return encode_manifest(Manifest(chunks, {"upload": upload.id}, None))


def commit_shares(
    backend: Backend,
    upload: Upload,
    shares: Iterable[bytes],
    tag: str | None,
    metadata: Mapping[str, Any] | None = None,
    origin: str | None = None,
) -> Version:
    """Publish the version that the shares add up to. Where several have the same part, the first counts.

    Raises:
        MismatchError: The parts leave a gap or overlap, or the shares disagree about a shape or a dtype.
    """
    checked = check_metadata({} if metadata is None else metadata)
    manifest = encode_manifest(Manifest(_join(upload, shares), checked, origin))
    return backend.commit_upload(upload.model, upload.id, manifest, tag, upload.parents)


def _require_upload(backend: Backend, upload: Upload) -> None:
    """Raise unless this process's registry has the upload, even if the process has nothing to send."""
    try:
        backend.missing_chunks(upload.model, upload.id, [digest_of(b"")])
    except NotFoundError:
        raise MismatchError(
            f"Cannot save {upload.model!r}: the registry {backend.location} does not have the upload that "
            "the first rank has begun. All ranks must use one registry, so set WEIGHTSVC_REGISTRY to a "
            "server, or to a directory that they all share."
        ) from None


def _join(upload: Upload, shares: Iterable[bytes]) -> dict[Entry, Digests]:
    """Return the whole variables of the shares in the order of first mention, with the hidden ones last."""
    entries: dict[str, Entry] = {}
    digests: dict[str, dict[Box, Sequence[bytes]]] = {}
    for rank, share in enumerate(map(decode_manifest, shares)):
        if share.metadata != {"upload": upload.id}:
            raise MismatchError(f"Cannot save {upload.model!r}: rank {rank} has written for another save.")
        for entry, of_parts in share.chunks.items():
            first = entries.setdefault(entry.name, entry)
            if (first.shape, first.dtype) != (entry.shape, entry.dtype):
                raise MismatchError(
                    f"Cannot save {entry.name!r}: it is {entry.dtype} {entry.shape} on rank {rank}, but "
                    f"{first.dtype} {first.shape} on an earlier one."
                )
            by_box = digests.setdefault(entry.name, {})
            for box, of_part in zip(entry.parts, of_parts, strict=True):
                if 0 not in box.shape:
                    by_box.setdefault(box, of_part)
    check_count(len(entries))
    in_order = sorted(entries.values(), key=lambda entry: entry.hidden)
    return dict(_whole_variable(entry, digests[entry.name]) for entry in in_order)


def _whole_variable(entry: Entry, digests: Mapping[Box, Sequence[bytes]]) -> tuple[Entry, Digests]:
    """Return the entry with these parts, and their digests. Raise unless they tile the variable."""
    if 0 in entry.shape:
        digests = {whole(entry.shape): ()}
    parts = tuple(sorted(digests))
    if fault := tiling_fault(entry.shape, parts):
        raise MismatchError(f"Cannot save {entry.name!r} from the shards of all ranks: {fault}.")
    return dataclasses.replace(entry, parts=parts), [digests[part] for part in parts]
