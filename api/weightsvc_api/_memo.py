"""Remembering what was looked up, for as long as the catalog has not changed."""

import time
from collections.abc import Hashable
from typing import Any

from cachetools import FIFOCache

from weightsvc._store.catalog.database import Database

# In a request's scope, if the HTTP server tells: `time.monotonic_ns()` once its head was complete.
ARRIVED = "weightsvc.arrived"

_MEMO_ITEMS = 16_384


class Memo:
    """What holds for one state of the catalog: tokens, and where refs lead. Only the event loop uses it."""

    def __init__(self) -> None:
        self._items: FIFOCache[Hashable, Any] = FIFOCache(_MEMO_ITEMS)

    def get(self, key: Hashable) -> Any:
        try:
            return self._items[key]
        except KeyError:
            return None

    def put(self, key: Hashable, value: Any) -> None:
        self._items[key] = value


class Memos:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._stamp: Hashable = None
        self._stamped = 0
        self._memo = Memo()

    def current(self, arrived: int | None) -> Memo:
        """A request takes its memo before it looks anything up, so nothing in one is older than its stamp.

        A stamp that was taken since the request arrived shows every change that its sender can know of.
        """
        if self._stamp is None or arrived is None or arrived >= self._stamped:
            self._stamped, stamp = time.monotonic_ns(), self._database.stamp()
            if stamp is None or stamp != self._stamp:
                self._stamp, self._memo = stamp, Memo()
        return self._memo
