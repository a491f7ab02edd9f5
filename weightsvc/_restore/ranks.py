"""What keeps the processes that share a model in step: they fail together, and they read one version."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from weightsvc._base.errors import MismatchError, UnavailableError, WeightsvcError
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._registry.refs import parse_version_ref
from weightsvc._restore.framework import ProcessGroup

_Result = TypeVar("_Result")


def fail_together(group: ProcessGroup | None, verb: str, work: Callable[[], _Result]) -> _Result:
    """Do `work` on every rank. If it raises on one, raise on all, or the others would wait for that one."""
    if group is None:
        return work()
    try:
        result = work()
    except Exception as error:
        kind = type(error) if isinstance(error, WeightsvcError) else UnavailableError
        group.all_gather((kind, str(error)))
        raise
    for rank, failure in enumerate(group.all_gather(None)):
        if failure:
            kind, message = failure
            raise kind(f"Rank {rank} could not {verb}: {message}")
    return result


@contextlib.contextmanager
def open_together(
    group: ProcessGroup | None, open_source: Callable[[Any], Checkpoint], source: object
) -> Iterator[Checkpoint]:
    """Open a source on every rank. If they all name one tag, they get the version that rank 0 found there."""
    with contextlib.ExitStack() as closing:

        def open_on_all(own: object) -> Checkpoint:
            return fail_together(group, "restore", lambda: closing.enter_context(open_source(own)))

        checkpoint = open_on_all(source)
        if group:
            named = source if isinstance(source, str) and checkpoint.ref else None
            names, refs = zip(*group.all_gather((named, checkpoint.ref)), strict=True)
            if named and len(set(names)) == 1 and len(set(refs)) > 1:
                number = parse_version_ref(refs[0]).selector
                checkpoint = open_on_all(str(dataclasses.replace(parse_version_ref(named), selector=number)))
            _require_one_version(group, checkpoint)
        yield checkpoint


def _require_one_version(group: ProcessGroup, checkpoint: Checkpoint) -> None:
    """Raise if the ranks have opened different versions of one model."""
    first_by_model: dict[str, tuple[int, str, str]] = {}
    for rank, (ref, digest) in enumerate(group.all_gather((checkpoint.ref, checkpoint.digest))):
        if ref is None:
            continue
        model = parse_version_ref(ref).model
        first_rank, first_ref, first_digest = first_by_model.setdefault(model, (rank, ref, digest))
        if digest != first_digest:
            raise MismatchError(
                f"Cannot restore from {first_ref} on rank {first_rank} and from {ref} on rank {rank}, which "
                "hold different values. Nothing was changed. Give every rank the same registry and the same "
                "ref, and pass that ref as text."
            )
