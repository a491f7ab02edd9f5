"""One opened source for all the initializers of a graph, so that a tag that moves cannot mix two versions."""

import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from weightsvc import _formats, _sources
from weightsvc._core.checkpoint import Checkpoint


class GraphSource(NamedTuple):
    checkpoint: Checkpoint
    # What RestoreV2 takes, if the source is a TensorFlow checkpoint.
    prefix: Path | None = None


# A graph's sources stay open for as long as its initializers could run again.
_opened: weakref.WeakKeyDictionary[Any, dict[str, GraphSource]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def open_for_graph(source: Checkpoint | str, graph: Any) -> GraphSource:
    if isinstance(source, Checkpoint):
        return GraphSource(source)
    with _lock:
        sources = _opened.setdefault(graph, {})
        if source not in sources:
            sources[source] = _open(source)
        return sources[source]


def _open(source: str) -> GraphSource:
    # A directory stands for its newest checkpoint. Opening the prefix keeps the check and the read on one.
    if prefix := _formats.tensorflow_prefix(Path(source)):
        return GraphSource(_sources.open(prefix), prefix.absolute())
    return GraphSource(_sources.open(source))
