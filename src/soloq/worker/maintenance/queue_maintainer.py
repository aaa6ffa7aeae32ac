"""Forward due tasks, recover those of dead workers, and poll for work that was not announced."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from soloq.errors import LeaseExpiredError, StoreError, TaskCancelledError, TaskTimeoutError
from soloq.store.connection.operation import Operation, T
from soloq.store.messages import TaskMessage, read_message
from soloq.store.operations import events, leases, maintenance
from soloq.store.operations.events import QueueEvent
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.operations.polling import poll_queues
from soloq.store.operations.shards import discover_queues
from soloq.worker.background import wait_for_event
from soloq.worker.claiming.exchanger import Exchanger
from soloq.worker.claiming.idle_watcher import IdleWatcher
from soloq.worker.claiming.queues import Queue, Queues
from soloq.worker.config import WorkerConfig
from soloq.worker.maintenance.clock_watch import ClockReading, ClockWatch, describe
from soloq.worker.maintenance.lease_renewer import LeaseRenewer
from soloq.worker.maintenance.recovery_delay import RecoveryDelay
from soloq.worker.service import Service, ServiceContext

log = logging.getLogger("soloq.worker")

# Each watched queue has a connection blocked in Redis. The others rely on announcements and polling.
_MOST_WATCHED = 8
_MAINTAIN_EVERY = 10.0
_QUEUES_PER_SECOND = 200
_QUEUES_AT_ONCE = 16
_LONGEST_INTERVAL = 5.0
# A worker that found another had already forwarded waits up to this much longer.
_YIELD_SECONDS = 0.025
# Spreads a scan of many uniqueness keys over seconds, so that it never takes much of Redis.
_SCAN_PAUSE = 0.025


def _error_for(archived: leases.Archived, stored_error: str) -> Exception:
    if archived.cause == "cancel":
        return TaskCancelledError("the task was cancelled")
    if archived.cause == "timeout":
        return TaskTimeoutError("the attempt ran past its time limit, and its process was killed")
    return LeaseExpiredError(f"the task's worker died or stalled, and it has no retry left ({stored_error})")


class QueueMaintainer(Service):
    """Polls the worker's queues, and runs their maintenance.

    In burst mode it raises on an outage and waits for recoveries, so that the worker does not exit while work
    is left.
    """

    def __init__(
        self,
        context: ServiceContext,
        queues: Queues,
        exchanger: Exchanger,
        lease_renewer: LeaseRenewer,
        config: WorkerConfig,
    ) -> None:
        super().__init__(context)
        self._store = context.app.client.store
        self._queues = queues
        self._exchanger = exchanger
        self._idle_watcher = IdleWatcher(self._store, exchanger, context.health)
        self._lease_renewer = lease_renewer
        self._health = context.health
        self._burst = burst = config.burst
        self._subscribes = not config.in_test_kit
        self._loop = asyncio.get_running_loop()
        self._wakeup = asyncio.Event()
        self._maintain_now = asyncio.Event()
        self._watched = [] if burst else sorted(queues.named, key=lambda queue: -queue.weight)[:_MOST_WATCHED]
        self._poll_at = 0.0
        self._has_all_names = True
        self._unreached: list[str] = []
        self._check_at: dict[Queue, float] = {}
        self._recovery_delays: dict[Queue, RecoveryDelay] = {}
        self._first_reading: ClockReading | None = None
        self._clocks: dict[Queue, ClockWatch] = {}
        self._stop_listening: dict[Queue, Callable[[], None]] = {}

    async def start(self) -> None:
        sent_at = monotonic()
        with suppress(StoreError):
            store_time = await self._store.arun(fail_fast(self._store, leases.read_clock(self._store)))
            self._first_reading = ClockReading(store_time, sent_at, monotonic())
        for queue in self._queues.named:
            self.listen(queue, ready=queue not in self._watched)

    def listen(self, queue: Queue, *, ready: bool) -> None:
        self._recovery_delays[queue] = RecoveryDelay()
        self._clocks[queue] = ClockWatch(self._first_reading)
        if self._subscribes:
            listener = partial(self._on_event_from_thread, queue)
            self._stop_listening[queue] = events.listen(self._store, queue.name, listener, ready=ready)

    async def close(self) -> None:
        for stop in self._stop_listening.values():
            stop()

    def on_clock_moved(self) -> None:
        for recovery_delay in self._recovery_delays.values():
            recovery_delay.waive()
        self.poll_soon()
        self._maintain_now.set()

    def poll_soon(self) -> None:
        self._poll_at = 0
        self._wakeup.set()

    def _on_event_from_thread(self, queue: Queue, event: QueueEvent) -> None:
        if event.kind == "cancel":
            self._lease_renewer.renew_soon()
        else:
            self._loop.call_soon_threadsafe(self._on_event, queue, event)

    def _on_event(self, queue: Queue, event: QueueEvent) -> None:
        if event.kind == "ready":
            self._exchanger.wake(queue)
        elif event.kind == "turns":
            self._idle_watcher.wake_for_turns(queue)
        elif event.kind == "look":
            self.poll_soon()
        else:
            self._check_in(queue, int(event.detail) / 1000 if event.detail.isdigit() else 0)

    def _check_in(self, queue: Queue, seconds: float) -> None:
        moment = monotonic() + seconds
        if moment < self._check_at.get(queue, moment + 1):
            self._check_at[queue] = moment
            self._wakeup.set()

    @property
    def has_work_due(self) -> bool:
        """Whether the last `run_due` left work that is due now."""
        return any(moment <= monotonic() for moment in self._check_at.values())

    @property
    def _interval(self) -> float:
        return min(max(1, len(self._queues.by_name) / _QUEUES_PER_SECOND), _LONGEST_INTERVAL)

    async def run(self) -> None:
        is_only_queue = len(self._queues.named) == 1 and not self._queues.has_wildcards
        async with asyncio.TaskGroup() as loops:
            for queue in self._watched:
                loops.create_task(self._idle_watcher.watch(queue, claims=is_only_queue))
            loops.create_task(self._health.repeat(self._exchanger.renew_claims_in_transit, 1))
            loops.create_task(self._keep_maintaining())
            loops.create_task(self._keep_polling())

    async def _keep_maintaining(self) -> None:
        while True:
            began = monotonic()
            try:
                await self.run_maintenance()
            except StoreError as error:
                self._health.failed(error)
            await wait_for_event(self._maintain_now, max(0, began + _MAINTAIN_EVERY - monotonic()))

    async def _keep_polling(self) -> None:
        while True:
            try:
                if monotonic() >= self._poll_at:
                    await self.run_due()
                else:
                    await self._check_due_queues()
            except StoreError as error:
                self._health.failed(error)
            self._wakeup.clear()
            soonest = min([self._poll_at, *self._check_at.values()])
            await wait_for_event(self._wakeup, max(soonest - monotonic(), 0))

    async def run_due(self) -> None:
        """Poll every queue, and forward or recover one batch in each that has work."""
        self._poll_at = monotonic() + self._interval
        await self._poll()
        await self._check_due_queues()

    async def _poll(self) -> None:
        if self._queues.has_wildcards:
            await self._despite_outages(self._follow_wildcards)
        by_name = self._queues.by_name
        names = list(by_name)
        found = await self._store.arun(poll_queues(self._store, names, patient=False))
        self._unreached = [name for name in names if name not in found]
        for name, has_work in found.items():
            if (queue := by_name.get(name)) is None:
                continue
            self._recovery_delays[queue].in_contact(self._interval)
            if has_work:
                self._check_in(queue, 0)
            elif queue.paused:
                self._queues.mark_idle(queue, paused=False)
        if found:
            self._health.answered()

    async def await_unreached(self) -> bool:
        """In a burst, wait for the shards that the last poll missed. Returns whether there were any.

        It raises if one stays down, so a burst drains what it can and then fails.
        """
        if not self._burst or (self._has_all_names and not self._unreached):
            return False
        await self._store.arun(poll_queues(self._store, self._unreached, patient=True))
        if not self._has_all_names:
            await self._store.arun(maintenance.queue_names(self._store))
        return True

    async def _despite_outages(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            await work(*arguments)
        except StoreError as error:
            if self._burst:
                raise
            self._health.failed(error)

    async def _ask(self, operation: Operation[T]) -> T:
        """A shard that is down must not hold up the queues on the others."""
        return await self._store.arun(operation if self._burst else fail_fast(self._store, operation))

    async def _follow_wildcards(self) -> None:
        names, self._has_all_names = await self._ask(discover_queues(self._store))
        new, gone = self._queues.match(names if self._has_all_names else [*names, *self._queues.by_name])
        for queue in new:
            self.listen(queue, ready=True)
        for queue in set(gone) - self._exchanger.queues_in_use() if gone else ():
            self._queues.forget(queue)
            if stop_listening := self._stop_listening.pop(queue, None):
                stop_listening()
            self._check_at.pop(queue, None)
            del self._recovery_delays[queue], self._clocks[queue]

    async def _check_due_queues(self) -> None:
        now = monotonic()
        due = [queue for queue, moment in self._check_at.items() if moment <= now]
        for queue in due:
            del self._check_at[queue]
        # Together, or many queues on a slow link would each wait for all the others.
        for start in range(0, len(due), _QUEUES_AT_ONCE):
            checks = [
                self._despite_outages(self._forward_and_recover, queue)
                for queue in due[start : start + _QUEUES_AT_ONCE]
            ]
            await (asyncio.gather(*checks) if len(checks) > 1 else checks[0])

    async def _forward_and_recover(self, queue: Queue) -> None:
        sent_at, clock = monotonic(), self._clocks.get(queue)
        report = await self._ask(maintenance.forward(self._store, queue.name, clock.lead if clock else None))
        reading = ClockReading(report.store_time, sent_at, monotonic(), report.leases_moved)
        if report.pending and not report.paused:
            self._exchanger.wake(queue)
        if report.next_due is not None and report.next_due < 2 * _LONGEST_INTERVAL:
            yields = not report.moved and report.next_due < _YIELD_SECONDS and random.random() < 0.5
            self._check_in(queue, _YIELD_SECONDS * random.random() if yields else report.next_due)
        if clock is None or (recovery_delay := self._recovery_delays.get(queue)) is None:
            return
        if clock.last is None:
            recovery_delay.clock_in_doubt()
        step = clock.step_before(reading, report.earlier_lead)
        if step or report.has_lease_from_the_future:
            recovery_delay.clock_in_doubt()
            if report.next_lease_end is not None:
                log.warning("%s, so the leases in queue %r are adjusted", describe(step), queue.name)
            moved = await self._store.arun(leases.realign(self._store, queue.name, step))
            clock.accept(reading._replace(moved=moved), after_step=True)
            self._check_in(queue, 0)
            return
        is_first = clock.lead is None
        clock.accept(reading, after_step=False)
        if is_first and clock.lead is not None and report.earlier_lead is None and report.next_lease_end:
            # No lead is stored yet, and this worker may not live until its next look.
            self._check_in(queue, 0)
        if report.next_lease_end == 0:
            await self._recover(queue, recovery_delay, expired_by=report.store_time)
            return
        recovery_delay.nothing_expired()
        if report.next_lease_end is not None and report.next_lease_end < self._interval:
            self._check_in(queue, report.next_lease_end)

    async def _recover(self, queue: Queue, recovery_delay: RecoveryDelay, *, expired_by: float) -> None:
        await self._ask(self._lease_renewer.renew(queue.name))
        recovery_delay.in_contact(self._interval)
        # A test that has moved the clock before its burst is waiting for this recovery.
        wait = 0 if self._burst and self._store.session.clock.offset_us else recovery_delay.defer()
        recovered = await self._store.arun(
            leases.recover(self._store, queue.name, only_ended=wait > 0, expired_by=expired_by)
        )
        if wait and self._burst and not recovered.leases:
            await asyncio.sleep(wait)
            await self._forward_and_recover(queue)
            return
        if wait:
            self._check_in(queue, wait)
        if count := recovered.leases - len(recovered.orphan_ids):
            log.warning("recovered %d tasks in queue %r whose worker had died or stalled", count, queue.name)
        for orphan_id in recovered.orphan_ids:
            log.warning(
                "dropped the lease of %r in queue %r: no active task has that id", orphan_id, queue.name
            )
        for archived in recovered.archived:
            id, message, _ = archived
            task = read_message(message) or TaskMessage()
            error = _error_for(archived, task.error_msg)
            log.error(
                "task %r (%r) is archived: %s", id.decode(errors="replace"), task.type, error, exc_info=error
            )
            self.context.on_archived(queue.name, id, message, error)
        if recovered.leases:
            self._exchanger.wake(queue)
            self._check_in(queue, 0)

    async def run_maintenance(self) -> None:
        names = await self._store.arun(
            maintenance.needing_maintenance(self._store, list(self._queues.by_name))
        )
        for name in names:
            done = await self._store.arun(
                maintenance.run_maintenance(self._store, name, pause=_SCAN_PAUSE / len(names))
            )
            if repaired := done.get("keys", 0) + done.get("lines", 0):
                log.info("repaired %d stale uniqueness keys in queue %r", repaired, name)
