"""Tick the stored schedules. A process holds only the batch that is due, however many there are."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any

from soloq.errors import StoreError, UsageError
from soloq.features.schedules import cron, definition
from soloq.features.schedules.changes import CHANNEL
from soloq.features.schedules.store import DUE
from soloq.features.schedules.ticker import Ticker
from soloq.features.schedules.timetable import TrackedSchedule
from soloq.store.operations.reading import text
from soloq.store.script import Script
from soloq.store.store import Store
from soloq.worker.background import Health, wait_for_event

log = logging.getLogger("soloq.worker")

_CLAIM = Script("schedules/claim")
_POLL_EVERY = 5.0
_RETRY_AFTER = 1.0
# Ticks with jitter are due one by one. Waiting this long lets them share calls.
_SHORTEST_WAIT = 0.02


class StoredSchedules:
    """The stored schedules of the queues that `queue_names` gives."""

    def __init__(
        self, store: Store, ticker: Ticker, queue_names: Callable[[], Awaitable[Sequence[str]]]
    ) -> None:
        self._store = store
        self._ticker = ticker
        self._queue_names = queue_names
        self._wait_until = 0.0
        self.wakeup = asyncio.Event()
        self.next_due = cron.NEVER
        """By Redis's clock, as of the last `run_due`."""

    async def serve(self, health: Health) -> None:
        """Tick until cancelled."""
        loop, store = asyncio.get_running_loop(), self._store

        def on_message(_: bytes | None) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self.wakeup.set)

        stop_listening = store.session.subscriber.listen(store.global_key(CHANNEL), on_message)
        try:
            while True:
                try:
                    await self.run_due()
                except StoreError as error:
                    health.failed(error)
                    self._wait_until = monotonic() + _RETRY_AFTER
                await asyncio.sleep(_SHORTEST_WAIT)
                await wait_for_event(self.wakeup, self._wait_until - monotonic())
        finally:
            stop_listening()

    async def run_due(self) -> int:
        """Take every tick that is due. Returns how many tasks that enqueued."""
        store, queues = self._store, list(await self._queue_names())
        self.next_due, self._wait_until = cron.NEVER, monotonic() + _POLL_EVERY
        checks = [(key, ("EXISTS", key)) for key in (store.queue_key(queue, DUE) for queue in queues)]
        # A shard that is down must not hold up the queues on the others.
        found = await store.arun(store.link.scatter(checks, patient=False)) if checks else []
        counts = await asyncio.gather(
            *(self._drain(queue) for queue, exists in zip(queues, found, strict=True) if exists == 1),
            return_exceptions=True,
        )
        return sum(map(_result, counts))

    async def _drain(self, queue: str) -> int:
        count, taking = 0, None
        try:
            while True:
                now, due, rows = await self._store.arun(
                    self._store.call(_CLAIM, self._store.queue_key(queue))
                )
                if not rows and taking is None:
                    self.next_due = min(self.next_due, due)
                    self._wait_until = min(self._wait_until, monotonic() + (due - now) / 1000)
                    return count
                # This batch is prepared while Redis works on the one before.
                earlier, taking = taking, asyncio.create_task(self._take(rows, now)) if rows else None
                count += await earlier if earlier else 0
        finally:
            if taking and not taking.cancel():
                taking.exception()

    async def _take(self, rows: list[list[Any]], now: int) -> int:
        batch, errors = [], []
        for name, version, packed, last, *owed in rows:
            try:
                tracked = TrackedSchedule(definition.decode(text(name), packed or b""))
                if owed:
                    tick = definition.decode(text(name), owed[0]).timing.latest(int(owed[2]))
                    tracked.owed = tick if tick > int(owed[1]) else 0
            except UsageError as error:
                errors.append(error)
                continue
            tracked.version, tracked.last = version, last
            batch.append(tracked)
        if errors:
            log.error("%d stored schedules are left for another worker: %s", len(errors), errors[0])
        return await self._ticker.take(batch, now)


def _result(outcome: int | BaseException) -> int:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
