"""Hand each group that is ready to its aggregator."""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import suppress
from time import monotonic

from soloq.app.error_log import log_error
from soloq.errors import StoreError
from soloq.features.groups import store as groups
from soloq.features.groups.aggregation import BatchAggregation
from soloq.features.groups.declaration import Aggregator
from soloq.features.groups.store import Group, Reservation
from soloq.store.ids import new_id
from soloq.worker.background import wait_for_event
from soloq.worker.service import Service, ServiceContext

_SCAN_EVERY = 1.0
# With very many groups it scans less often, so that scanning takes at most this share of the time.
_SCAN_SHARE = 0.05
_MAX_RUNNERS = 4

_Work = tuple[Group, Aggregator]


class GroupService(Service):
    """Scans the groups of a worker's queues, and aggregates a few of them at a time."""

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self._app = context.app
        self._store = context.app.client.store
        self._queues = context.queue_names
        self._health = context.health
        self._on_archived = context.on_archived
        self._id = new_id()
        self._wakeup = asyncio.Event()
        self._scan_at = 0.0
        self._search_at = 0.0
        self._cursors: dict[str, str] = {}
        self._ready: deque[_Work] = deque()
        self._busy: set[tuple[str, str]] = set()
        self._runners: set[asyncio.Task[None]] = set()
        self._aggregates = 0

    def on_clock_moved(self) -> None:
        self._scan_in(0)

    def _scan_in(self, seconds: float) -> None:
        if monotonic() + seconds < self._scan_at:
            self._scan_at = monotonic() + seconds
            self._wakeup.set()

    async def run(self) -> None:
        if not self._app.aggregators:
            return
        try:
            while True:
                if monotonic() >= self._scan_at:
                    try:
                        await self._scan()
                    except StoreError as error:
                        self._health.failed(error)
                await wait_for_event(self._wakeup, max(self._scan_at - monotonic(), 0))
        finally:
            await self._stop()

    async def run_due(self) -> int:
        """Aggregate until no group is ready. Returns how many aggregates that enqueued."""
        if not self._app.aggregators:
            return 0
        at_first = self._aggregates
        try:
            while True:
                before = self._aggregates
                await self._scan(force=before == at_first, complete=True)
                while self._runners:
                    await asyncio.wait(self._runners)
                    self._reap()
                if self._aggregates == before:
                    return self._aggregates - at_first
        except asyncio.CancelledError:
            await self._stop()
            raise

    async def _stop(self) -> None:
        self._ready.clear()
        for runner in self._runners:
            runner.cancel()
        await asyncio.gather(*self._runners, return_exceptions=True)
        self._runners.clear()
        self._busy.clear()

    def _reap(self) -> None:
        for runner in [runner for runner in self._runners if runner.done()]:
            self._runners.remove(runner)
            if not runner.cancelled():
                runner.result()

    async def _scan(self, *, force: bool = False, complete: bool = False) -> None:
        store, queues = self._store, self._queues()
        self._scan_at = monotonic() + _SCAN_EVERY
        if force or monotonic() >= self._search_at:
            self._search_at = monotonic() + groups.SEARCH_EVERY
            await store.arun(groups.list_unlisted(store, queues, force=force))
        started = monotonic()
        found = await store.arun(groups.scan(store, queues, None if complete else self._cursors))
        min_interval = min((monotonic() - started) / _SCAN_SHARE, 30) if len(found) > 100 else 0
        if min_interval > _SCAN_EVERY:
            self._scan_at = monotonic() + min_interval
        for queue, summary in found:
            aggregator = self._app.aggregators.find(queue, summary.group)
            if aggregator is None or (queue, summary.group) in self._busy:
                continue
            wait = aggregator.grace_period - summary.newest
            if aggregator.max_delay is not None:
                wait = min(wait, aggregator.max_delay - summary.oldest)
            # A negative age means that the clock has stepped back, which reserving the group repairs.
            if wait > 0 and summary.size < aggregator.max_size and summary.newest > -1:
                self._scan_in(max(wait, min_interval))
            else:
                self._busy.add((queue, summary.group))
                self._ready.append((Group(store, queue, summary.group, self._id), aggregator))
        self._reap()
        for _ in range(min(_MAX_RUNNERS - len(self._runners), len(self._ready))):
            self._runners.add(asyncio.create_task(self._run_ready_groups(min_interval)))

    async def _run_ready_groups(self, min_interval: float) -> None:
        while self._ready:
            group, aggregator = self._ready.popleft()
            try:
                if (wait := await self._drain(group, aggregator)) is not None:
                    self._scan_in(max(wait, min_interval))
            except StoreError as error:
                self._health.failed(error)
            finally:
                self._busy.discard((group.queue, group.name))

    async def _drain(self, group: Group, aggregator: Aggregator) -> float | None:
        """Aggregate batches, and give way to other groups after a while. Returns when to check it again."""
        arun, aggregation = (
            self._store.arun,
            BatchAggregation(self._app, group, aggregator, self._on_archived),
        )
        thresholds = aggregator.grace_period, aggregator.max_delay, aggregator.max_size
        until = monotonic() + _SCAN_EVERY
        while isinstance(reservation := await arun(group.reserve(*thresholds)), Reservation):
            try:
                enqueued = await aggregation.next_batch(reservation)
                self._aggregates += enqueued
            except asyncio.CancelledError:
                with suppress(StoreError, TimeoutError):
                    await asyncio.wait_for(arun(group.release(failed=False)), 1)
                raise
            except Exception as error:
                text = "group %r of queue %r was not aggregated; its tasks will be tried again"
                log_error(error, aggregation.payloads, text, group.name, group.queue)
                await arun(group.release(failed=True))
                return None
            if self._ready and monotonic() > until:
                await arun(group.release(failed=False))
                return 0
        return reservation
