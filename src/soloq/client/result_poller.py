"""One poll for all the coroutines that wait for results from a queue."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from soloq.store.operations import tasks
from soloq.store.store import Store

_pollers: dict[tuple[asyncio.AbstractEventLoop, Store, str], ResultPoller] = {}


class ResultPoller:
    """Wakes the waiters of one event loop whose tasks have ended without an announcement.

    It has no task of its own, which could outlive them. Its timer wakes one waiter, who polls for the rest.
    """

    def __init__(self, store: Store, queue: str, interval: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._store = store
        self._queue = queue
        self._interval = interval
        self._waiters: dict[asyncio.Event, str] = {}
        self._is_due = self._is_polling = False
        self._timer = self._loop.call_later(interval, self._on_timer)

    @classmethod
    @contextmanager
    def joined(
        cls, store: Store, queue: str, interval: float, woken: asyncio.Event
    ) -> Iterator[ResultPoller]:
        """The running loop's poller for the queue. It lasts as long as any waiter is in this block."""
        key = asyncio.get_running_loop(), store, queue
        poller = _pollers.get(key) or _pollers.setdefault(key, cls(store, queue, interval))
        poller._waiters[woken] = ""
        try:
            yield poller
        finally:
            del poller._waiters[woken]
            if not poller._waiters:
                poller._timer.cancel()
                del _pollers[key]

    async def wait(self, woken: asyncio.Event, id: str, seconds: float) -> None:
        """Return once the task may have ended, or after `seconds`, which may be infinite."""
        self._waiters[woken] = id
        timer = self._loop.call_later(seconds, woken.set) if seconds < inf else None
        try:
            await woken.wait()
        finally:
            if timer:
                timer.cancel()
        if self._is_due:
            await self._poll_for_others(woken)
        woken.clear()

    def _on_timer(self) -> None:
        self._timer = self._loop.call_later(self._interval, self._on_timer)
        if not self._is_polling:
            self._is_due = True
            # One that has not answered the last call may be stuck in a request.
            if idle := next((woken for woken in self._waiters if not woken.is_set()), None):
                idle.set()

    async def _poll_for_others(self, own: asyncio.Event) -> None:
        self._is_due, self._is_polling = False, True
        others = [woken for woken, id in self._waiters.items() if id and woken is not own]
        ids = [self._waiters[woken] for woken in others]
        try:
            places = await self._store.arun(tasks.find_ended(self._store, self._queue, ids))
            others = [others[place] for place in places]
        finally:
            # After an error this wakes them all, so that each meets it for itself.
            self._is_polling = False
            for woken in others:
                woken.set()
