"""A hook into `select_knn`, by which a probe records its neighbours and `verify` settles near-ties."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

# It takes a search's points, queries, indices and squared distances. It returns the indices and the squared
# distances that the search is to give.
Observer = Callable[[Any, Any, Any, Any], tuple[Any, Any]]

observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observed_searches(by: Observer) -> Iterator[None]:
    """Pass the result of every `select_knn` within the block through the observer."""
    token = observer.set(by)
    try:
        yield
    finally:
        observer.reset(token)
