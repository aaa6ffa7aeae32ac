"""Make due tasks pending on time, recover crashed ones, and notice work that no announcement told of."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Callable
from functools import partial
from time import monotonic

from soloq.errors import StoreError
from soloq.store import Store, leases, upkeep
from soloq.store.upkeep import QueueEvent
from soloq.worker.background import Health, wait_for_event
from soloq.worker.exchanger import Exchanger
from soloq.worker.pulse import Pulse
from soloq.worker.queues import Queue, Queues

log = logging.getLogger("soloq.worker")

_QUEUES_PER_SECOND = 200
_LONGEST_INTERVAL = 5.0
# After a gap in contact this long, the other workers get time to renew before their tasks are recovered.
_OUTAGE = 3.0
_GRACE_AFTER_OUTAGE = 5.0
# A new worker cannot know whether an outage has just ended.
_GRACE_AT_START = 3.0
# A worker that found another had already forwarded steps back by up to this.
_YIELD_SECONDS = 0.025


class Sweeper:
    def __init__(
        self,
        store: Store,
        queues: Queues,
        exchanger: Exchanger,
        pulse: Pulse,
        health: Health,
        on_archived: Callable[[str, bytes, bytes], None],
    ) -> None:
        """`on_archived` gets the queue, id and message of each task that a recovery archives."""
        self._store = store
        self._queues = queues
        self._exchanger = exchanger
        self._pulse = pulse
        self._health = health
        self._on_archived = on_archived
        self._loop = asyncio.get_running_loop()
        self._kick = asyncio.Event()
        self._sweep_at = 0.0
        self._tend_at: dict[Queue, float] = {}
        self._contact_at = monotonic()
        self._recover_from = self._contact_at + _GRACE_AT_START
        self._stop_listening: dict[Queue, Callable[[], None]] = {}

    def listen(self, queue: Queue, *, ready: bool) -> None:
        listener = partial(self._on_event_elsewhere, queue)
        self._stop_listening[queue] = upkeep.listen(self._store, queue.name, listener, ready=ready)

    def close(self) -> None:
        for stop in self._stop_listening.values():
            stop()

    def waive_grace(self) -> None:
        self._recover_from = 0

    def sweep_soon(self) -> None:
        self._sweep_at = 0
        self._kick.set()

    def _on_event_elsewhere(self, queue: Queue, event: QueueEvent) -> None:
        if event.kind == "cancel":
            self._pulse.renew_soon()
        else:
            self._loop.call_soon_threadsafe(self._on_event, queue, event)

    def _on_event(self, queue: Queue, event: QueueEvent) -> None:
        if event.kind == "ready":
            self._exchanger.wake(queue)
        elif event.kind == "look":
            self.sweep_soon()
        else:
            self._tend_in(queue, int(event.detail) / 1000 if event.detail.isdigit() else 0)

    def _tend_in(self, queue: Queue, seconds: float) -> None:
        moment = monotonic() + seconds
        if moment < self._tend_at.get(queue, moment + 1):
            self._tend_at[queue] = moment
            self._kick.set()

    @property
    def _interval(self) -> float:
        return min(max(1, len(self._queues.by_name) / _QUEUES_PER_SECOND), _LONGEST_INTERVAL)

    async def run(self) -> None:
        while True:
            try:
                if monotonic() >= self._sweep_at:
                    await self.sweep()
                else:
                    await self._tend_due()
            except StoreError as error:
                self._health.failed(error)
            self._kick.clear()
            soonest = min([self._sweep_at, *self._tend_at.values()])
            await wait_for_event(self._kick, max(soonest - monotonic(), 0))

    async def sweep(self) -> None:
        """Look at every queue, and take one step on each that has work."""
        self._sweep_at = monotonic() + self._interval
        await self._survey()
        await self._tend_due()

    async def _survey(self) -> None:
        if self._queues.has_wildcards:
            await self._follow_wildcards()
        by_name = self._queues.by_name
        busy = await self._store.arun(upkeep.with_work(self._store, list(by_name)))
        self._in_contact()
        for name in by_name.keys() & busy:
            self._tend_in(by_name[name], 0)
        for name in by_name.keys() - set(busy):
            if by_name[name].paused:
                self._queues.mark_idle(by_name[name], paused=False)

    async def _follow_wildcards(self) -> None:
        new, gone = self._queues.match(await self._store.arun(upkeep.queue_names(self._store)))
        for queue in new:
            self.listen(queue, ready=True)
        for queue in set(gone) - self._exchanger.queues_in_use() if gone else ():
            self._queues.forget(queue)
            self._tend_at.pop(queue, None)
            self._stop_listening.pop(queue)()

    def _in_contact(self) -> None:
        now = monotonic()
        if now - self._contact_at > self._interval + _OUTAGE:
            self._recover_from = now + _GRACE_AFTER_OUTAGE
        self._contact_at = now
        self._health.answered()

    async def _tend_due(self) -> None:
        now = monotonic()
        for queue in [queue for queue, moment in self._tend_at.items() if moment <= now]:
            self._tend_at.pop(queue, None)
            try:
                await self._tend(queue)
            except StoreError as error:
                self._health.failed(error)

    async def _tend(self, queue: Queue) -> None:
        report = await self._store.arun(upkeep.forward(self._store, queue.name))
        self._in_contact()
        if report.pending and not report.paused:
            self._exchanger.wake(queue)
        if report.next_due is not None and report.next_due < 2 * _LONGEST_INTERVAL:
            yields = not report.moved and report.next_due < _YIELD_SECONDS and random.random() < 0.5
            self._tend_in(queue, _YIELD_SECONDS * random.random() if yields else report.next_due)
        if report.next_lease_end == 0:
            await self._recover(queue)
        elif report.next_lease_end is not None and report.next_lease_end < self._interval:
            self._tend_in(queue, report.next_lease_end)

    async def _recover(self, queue: Queue) -> None:
        await self._store.arun(self._pulse.renew(queue.name))
        self._in_contact()
        grace = self._recover_from - monotonic()
        recovered = await self._store.arun(leases.recover(self._store, queue.name, only_ended=grace > 0))
        if grace > 0:
            self._tend_in(queue, grace)
        if count := recovered.leases - len(recovered.ghosts):
            log.warning("recovered %d tasks in queue %r whose worker had died or stalled", count, queue.name)
        for ghost in recovered.ghosts:
            log.warning("dropped the lease of %r in queue %r: no active task has that id", ghost, queue.name)
        for id, message in recovered.archived:
            self._on_archived(queue.name, id, message)
        if recovered.leases:
            self._exchanger.wake(queue)
            self._tend_in(queue, 0)

    async def do_chores(self) -> None:
        for name in await self._store.arun(upkeep.with_chores(self._store, list(self._queues.by_name))):
            done = await self._store.arun(upkeep.do_chores(self._store, name))
            if mended := done.get("keys", 0) + done.get("lines", 0):
                log.info("mended %d uniqueness keys in queue %r that other tools had outdated", mended, name)
