"""Statistics of a variable, and the difference between two versions."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from weightsvc import Checkpoint, Diff, FormatError
from weightsvc._checkpoint.diff import diff_checkpoints
from weightsvc._checkpoint.statistics import Statistics, statistics_of
from weightsvc._registry.refs import parse_version_ref
from weightsvc_api._access import READ, require_model
from weightsvc_api._lanes import lanes_of
from weightsvc_api._routes.common import VERSION, ModelName, Selector, recall_version

router = APIRouter(tags=["analysis"])


@router.get(VERSION + "/statistics/{name:path}", **READ)
async def get_statistics(request: Request, model: ModelName, version: Selector, name: str) -> Statistics:
    """Summarise a variable, with a histogram and a heat map."""
    view = await _view_of(request, model, version)
    return await lanes_of(request).analysis.run(
        request, (view.ref, name), lambda: statistics_of(view[name]), view.close
    )


@router.get(VERSION + "/diff", **READ)
async def get_diff(
    request: Request,
    model: ModelName,
    version: Selector,
    against: Annotated[str, Query(description="The older side, as `MODEL:VERSION`.")],
    overall: Annotated[
        bool, Query(description="Also say how far each changed variable moved as a whole.")
    ] = False,
) -> Diff:
    """Say what this version has added, removed, renamed and changed. Equal chunks are not read."""
    other = parse_version_ref(against)
    if other.server is not None:
        raise FormatError("`against` must name a version in this registry, as MODEL:VERSION.")
    require_model(request, other.model)
    old, new = (
        await _view_of(request, other.model, str(other.selector)),
        await _view_of(request, model, version),
    )

    def stop() -> None:
        old.close()
        new.close()

    return await lanes_of(request).analysis.run(
        request,
        ("diff", old.ref, new.ref, overall),
        lambda: diff_checkpoints(old, new, overall=overall),
        stop,
    )


async def _view_of(request: Request, model: str, version: str) -> Checkpoint:
    """Closing it makes the next read fail, which ends the work."""
    return (await recall_version(request, model, version)).scope("")
