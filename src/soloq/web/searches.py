"""Searches that outlast one request. Each refresh of a page takes its search a little further."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

from soloq.inspector.live_search import LiveSearch, Search
from soloq.store.store import Store

_MOST_KEPT = 32


class Searches:
    """Requests that ask for the same search share it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._kept: dict[Hashable, tuple[threading.Lock, LiveSearch[Any]]] = {}

    def advance(
        self, kind: Callable[..., Search], /, *args: Hashable, **options: Hashable
    ) -> tuple[Search, float]:
        """The search `kind(store, *args, **options)` as far as it has got, and its age in seconds."""
        key = (kind, args, *options.items())
        with self._lock:
            if key not in self._kept:
                self._kept[key] = threading.Lock(), LiveSearch(lambda: kind(self._store, *args, **options))
            # The last in the dict is the most recently used.
            lock, live = self._kept[key] = self._kept.pop(key)
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        with lock:
            return self._store.run(live.advance()), live.age

    def forget(self) -> None:
        """Call it after an action, which outdates every result."""
        with self._lock:
            self._kept.clear()
