"""Letting the ranks that share DTensors restore one version, although the tag that they name may move.

Nothing else in a restore needs the other ranks, so a program may call it on only some. A collective would
then hang without a word, or be paired with another. The ranks therefore meet in torch.distributed's
key-value store, where one that waits can say what it waits for, and give up.
"""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from weightsvc._base.errors import FormatError, UnavailableError
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._frameworks.capture import open_source
from weightsvc._frameworks.nests.objects import accessors_of, is_optimizer, parameters_of
from weightsvc._frameworks.plain_values import check_depth
from weightsvc._frameworks.torch.tensors import is_distributed
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.refs import Ref, parse_ref

_SECONDS_BEFORE_WARNING = 30

_Ranks = tuple[int, ...]


def open_for_meshes(what: object, source: Any) -> Checkpoint:
    """Open a source. If it is a tag, all ranks of the meshes in `what` get the same version of it."""
    tag = _as_tag(source)
    if tag is None or not (dist.is_available() and dist.is_initialized()):
        return open_source(source)
    meshes = _shared_meshes_in(what)

    def agree(digest: str) -> str:
        for ranks in meshes:
            digest = _meet(ranks, tag, digest)
        return digest

    with contextlib.ExitStack() as closing:
        try:
            checkpoint = closing.enter_context(open_source(source))
        except Exception:
            # The others should not wait for this rank.
            agree("")
            raise
        # A file whose name looks like a ref has no digest.
        own = checkpoint.digest or ""
        agreed = agree(own)
        if agreed != own:
            return open_source(str(dataclasses.replace(tag, selector=f"@{agreed}")))
        closing.pop_all()
        return checkpoint


def _as_tag(source: object) -> Ref | None:
    """Return the source as a ref, if it is one that may name another version tomorrow."""
    try:
        ref = parse_ref(source)
    except FormatError:
        return None
    if ref.selector is None or ref.selector.isdigit() or ref.selector.startswith("@"):
        return None
    return ref


def _shared_meshes_in(what: object) -> list[_Ranks]:
    """Return the ranks of each mesh that this rank shares with others, in an order that all of them have."""
    meshes = {tensor.device_mesh for tensor in _tensors_in(what) if is_distributed(tensor)}
    members = {tuple(sorted(mesh.mesh.flatten().tolist())) for mesh in meshes}
    shared = [ranks for ranks in members if len(ranks) > 1 and dist.get_rank() in ranks]
    return sorted(shared, key=lambda ranks: (-len(ranks), ranks))


def _tensors_in(node: Any, depth: int = 0) -> Iterator[Any]:
    check_depth(depth)
    if isinstance(node, torch.Tensor):
        yield node
    elif isinstance(node, torch.nn.Module):
        yield from node.parameters()
        yield from node.buffers()
    elif is_optimizer(node):
        yield from parameters_of(node)
    elif accessors := accessors_of(node):
        yield from _tensors_in(accessors.get(), depth + 1)
    elif isinstance(node, Mapping | list | tuple):
        for member in node.values() if isinstance(node, Mapping) else node:
            yield from _tensors_in(member, depth + 1)


def _meet(ranks: _Ranks, tag: Ref, digest: str) -> str:
    """Wait for these ranks. Return the digest that the last to come has for this tag, or else the own one."""
    store = dist.group.WORLD.get_group_store()
    # The store may outlive a run that torchrun has restarted in the middle of a meeting.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    counter = f"weightsvc/{attempt}/{digest_of(ascii(ranks).encode()).hex()}"
    meeting, came_before = divmod(store.add(counter, 1) - 1, len(ranks))
    answer = f"{counter}/{meeting}"
    # The server is left out, since ranks may know it by different addresses.
    asked_for = f"{tag.model}:{tag.selector}"
    if came_before == len(ranks) - 1:
        store.set(answer, f"{asked_for}@{digest}")
        return digest
    try:
        _wait_for(store, answer, asked_for)
    except BaseException:
        store.add(counter, -1)
        raise
    their_tag, _, their_digest = store.get(answer).decode().partition("@")
    return their_digest if digest and their_digest and their_tag == asked_for else digest


def _wait_for(store: Any, key: str, tag: str) -> None:
    """Wait until the store has a key, for as long as the process group's timeout allows."""
    advice = (
        "All ranks that share DTensors restore a tag together, so that they get one version. To restore on "
        "only some of them, name the version by its number."
    )
    start, has_warned = time.monotonic(), False
    while not store.check([key]):
        waited = time.monotonic() - start
        if waited > store.timeout.total_seconds():
            raise UnavailableError(
                f"Other ranks did not come to restore {tag}. Nothing was changed. {advice}"
            )
        if waited > _SECONDS_BEFORE_WARNING and not has_warned:
            logging.getLogger("weightsvc").warning("Waiting for other ranks to restore %s. %s", tag, advice)
            has_warned = True
        time.sleep(min(0.001 + waited / 10, 0.5))
