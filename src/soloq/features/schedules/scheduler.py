"""Enqueue a task for each tick of an app's schedules. Any number of processes may do so at once."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from time import monotonic

from soloq.app.app import App
from soloq.errors import StoreError, UsageError
from soloq.features.schedules import changes
from soloq.features.schedules.declaration import Provider
from soloq.features.schedules.listing import ENTRY_SECONDS, Listing
from soloq.features.schedules.stored import StoredSchedules
from soloq.features.schedules.ticker import Ticker
from soloq.features.schedules.timetable import Timetable, TrackedSchedule
from soloq.model import validation
from soloq.store.constants import MAX_BATCH, MAX_BATCH_BYTES
from soloq.store.operations.shards import discover_queues
from soloq.worker.background import Health, wait_for_event

_REFRESH_EVERY = ENTRY_SECONDS / 3
_RETRY_AFTER = 1.0
_RESERVED_POLL_MS = 250
_PROVIDER_RETRY_AFTER = 10.0


class Scheduler:
    """Enqueues an app's schedules, and stored ones, without running any task.

    Every worker already does this. Run a scheduler by itself where only Go servers run the tasks.

    Args:
        app: The app whose schedules it runs.
        health: Where a worker collects failed Redis requests. Leave it out.
        queues: The queues whose stored schedules it runs, or a function that gives them. By default, all.
    """

    def __init__(
        self,
        app: App,
        health: Health | None = None,
        *,
        queues: Sequence[str] | Callable[[], Sequence[str]] | None = None,
    ) -> None:
        if not isinstance(app, App):
            raise UsageError(f"Scheduler needs an App, not {validation.brief(app)}")
        app.import_tasks()
        self._app = app
        self._store = app.client.store
        self._health = health or Health()
        self._timetable = Timetable(app)
        self._listing = Listing(self._store)
        self._wakeup = asyncio.Event()
        self._unlist_wakeup = asyncio.Event()
        self._lock = asyncio.Lock()
        self._refresh_at = 0.0
        self._queues = [queues] if isinstance(queues, str) else queues
        self._ticker = Ticker(app)
        self._stored = StoredSchedules(self._store, self._ticker, self._queue_names)

    def run(self) -> None:
        """Run the schedules until the process gets TERM or INT."""

        async def serve_until_signalled() -> None:
            serving = asyncio.create_task(self.serve())
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGTERM, signal.SIGINT:
                    asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
            with suppress(asyncio.CancelledError):
                await serving

        asyncio.run(serve_until_signalled())

    async def serve(self) -> None:
        """Serve in the running loop until cancelled."""
        loop, declared = asyncio.get_running_loop(), self._app.schedules

        def on_change() -> None:
            self._timetable.mark_stale()
            loop.call_soon_threadsafe(self._wakeup.set)

        def on_clock_moved() -> None:
            loop.call_soon_threadsafe(self._refresh_now)

        clock = self._store.session.clock
        declared.listeners.add(on_change)
        clock.listeners.add(on_clock_moved)
        try:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._keep_unlisting())
                loops.create_task(self._stored.serve(self._health))
                for provider in declared.providers:
                    loops.create_task(self._keep_reading(provider))
                await self._keep_ticking()
        finally:
            declared.listeners.discard(on_change)
            clock.listeners.discard(on_clock_moved)

    async def run_due(self) -> int:
        """Read the providers, and take every tick that is due. Returns how many tasks that enqueued."""
        await self._read_providers()
        self._timetable.mark_stale()
        count = await self._run_once(refresh=True)
        await self._unlist_removed()
        return count + await self._stored.run_due()

    async def _queue_names(self) -> Sequence[str]:
        if self._queues is None:
            return (await self._store.arun(discover_queues(self._store)))[0]
        return self._queues() if callable(self._queues) else self._queues

    async def _read_providers(self) -> None:
        for provider in self._app.schedules.providers:
            await self._timetable.read(provider)

    def _refresh_now(self) -> None:
        self._refresh_at = 0
        self._wakeup.set()
        self._unlist_wakeup.set()
        self._stored.wakeup.set()

    async def _keep_reading(self, provider: Provider) -> None:
        while True:
            succeeded = await self._timetable.read(provider)
            self._wakeup.set()
            await asyncio.sleep(provider.every if succeeded else min(provider.every, _PROVIDER_RETRY_AFTER))

    async def _keep_unlisting(self) -> None:
        while True:
            await wait_for_event(self._unlist_wakeup, _REFRESH_EVERY)
            await self._unlist_removed()

    async def _unlist_removed(self) -> None:
        with suppress(StoreError):
            await self._store.arun(changes.finish_all(self._store))
        if self._timetable.is_complete:
            declared = self._timetable.schedules()
            self._listing.identify(self._app.routes.patterns(), declared)
            with suppress(StoreError):
                await self._store.arun(self._listing.unlist_removed({s.schedule.name for s in declared}))

    async def _keep_ticking(self) -> None:
        while True:
            delay = _REFRESH_EVERY
            try:
                if tracked := self._timetable.schedules():
                    started = self._now()
                    await self._run_once(refresh=monotonic() >= self._refresh_at)
                    started = min(started, self._now())  # The clock may have stepped back.
                    # A tick that was due and is still open is reserved by another process.
                    soonest = min(
                        each.due if each.due > started else started + _RESERVED_POLL_MS for each in tracked
                    )
                    delay = min((soonest - self._now()) / 1000, self._refresh_at - monotonic())
            except StoreError as error:
                self._health.failed(error)
                delay = _RETRY_AFTER
            await wait_for_event(self._wakeup, max(delay, 0.001))

    def _now(self) -> int:
        return self._ticker.now()

    async def _run_once(self, *, refresh: bool) -> int:
        """Take the due ticks. With `refresh`, also read and list again the schedules that are not due."""
        async with self._lock:
            if refresh:
                self._refresh_at = monotonic() + _REFRESH_EVERY
            tracked, count, failure = self._timetable.schedules(), 0, None
            self._listing.identify(self._app.routes.patterns(), tracked)
            started = self._now()
            try:
                if refresh or not all(each.registration for each in tracked):
                    await self._store.arun(self._listing.register(tracked))
            except StoreError as error:
                # On a cluster, the queues may still be reachable.
                failure = error
            for batch in _batches(t for t in tracked if t.is_active and (refresh or t.due <= started)):
                try:
                    if refresh or not all(each.due for each in batch):
                        await self._ticker.read(batch, self._now())
                    now = self._now()
                    count += await self._ticker.take([each for each in batch if each.due <= now], now)
                    await self._store.arun(self._listing.publish(batch, self._now()))
                except StoreError as error:
                    failure = error
            if failure is not None:
                raise failure
            return count


def _batches(tracked: Iterable[TrackedSchedule]) -> Iterator[list[TrackedSchedule]]:
    """Each batch is within one queue, and small enough for one call."""
    batch: list[TrackedSchedule] = []
    size = 0
    for each in sorted(tracked, key=lambda each: each.queue):
        if batch and (each.queue != batch[0].queue or len(batch) == MAX_BATCH or size > MAX_BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(each)
        size += len(each.schedule.task.payload)
    if batch:
        yield batch
