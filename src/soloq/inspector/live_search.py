"""Keep a search's result fresh for a screen that refreshes, without keeping Redis busy."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Generic, TypeVar

from soloq.store.connection.operation import Operation
from soloq.store.inspection.batches import BatchedSearch

Search = TypeVar("Search", bound=BatchedSearch)

MATCHES_KEPT = 10_000
"""A screen counts all matches, and pages through this many."""
BATCHES_PER_SLICE = 20
"""How far one refresh takes a search: 10,000 small tasks."""
_REST_FACTOR = 10
_ABANDONED_AFTER = 30


class LiveSearch(Generic[Search]):
    """Runs a search a slice at a time, and repeats it. A long one first rests for ten times its length."""

    def __init__(self, start: Callable[[], Search]) -> None:
        self._start: Callable[[], Search] = start
        self._running: Search | None = None
        self._finished: Search | None = None
        self._spent = self._finished_at = self._repeat_at = 0.0
        self._last_used = -inf

    @property
    def age(self) -> float:
        """Seconds since the result that `advance` returns was complete. 0 while there is none."""
        return monotonic() - self._finished_at if self._finished else 0

    def advance(self) -> Operation[Search]:
        """Search for one slice. Returns the last complete search, or else the one that is under way."""
        began = monotonic()
        if began - self._last_used > _ABANDONED_AFTER:
            self._running = self._finished = None
        self._last_used = began
        if self._finished and began < self._repeat_at:
            return self._finished
        if self._running is None:
            self._running, self._spent = self._start(), 0
        search = self._running
        for _ in range(BATCHES_PER_SLICE):
            if not search.complete:
                yield from search.next_batch()
        is_long = self._spent > 0
        self._last_used = now = monotonic()
        self._spent += now - began
        if search.complete:
            self._running, self._finished, self._finished_at = None, search, now
            self._repeat_at = now + (self._spent * _REST_FACTOR if is_long else 0)
        return self._finished or search
