"""One opened source for all the initializers of a graph, so that a tag that moves cannot mix two versions."""

import os
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from weightsvc import _formats, _sources
from weightsvc._core.checkpoint import Checkpoint
from weightsvc._core.refs import is_url


class GraphSource(NamedTuple):
    checkpoint: Checkpoint
    # What RestoreV2 takes, if the source is a TensorFlow checkpoint.
    prefix: Path | None = None


# A graph's sources stay open for as long as its initializers could run again.
_opened: weakref.WeakKeyDictionary[Any, dict[str | Path, GraphSource]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def open_for_graph(source: Checkpoint | str | Path, graph: Any) -> GraphSource:
    if isinstance(source, Checkpoint):
        return GraphSource(source)
    with _lock:
        sources = _opened.setdefault(graph, {})
        if source not in sources:
            sources[source] = _open(source)
        return sources[source]


def _open(source: str | Path) -> GraphSource:
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    prefix = None if is_url(str(source)) else _formats.tensorflow_prefix(path)
    if prefix is None:
        return GraphSource(_sources.open(source))
    # A directory stands for whichever checkpoint is newest, so check the very one that RestoreV2 will read.
    return GraphSource(_sources.open(f"{prefix}.index"), prefix)
