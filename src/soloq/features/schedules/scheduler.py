"""Enqueue a task for each tick of an app's schedules. Any number of processes may do so at once."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic, time
from typing import Any

import msgspec

from soloq.app.app import App
from soloq.client.batching import LARGEST_CALL
from soloq.client.handle import TaskHandle
from soloq.client.prepare import conflict_error, handle_for, run_enqueue_hooks
from soloq.errors import StoreError, UsageError
from soloq.features.schedules import store as schedules
from soloq.features.schedules.declaration import Provider, checked_task
from soloq.features.schedules.listing import ENTRY_SECONDS, Listing
from soloq.features.schedules.store import HistoryEvent, TickReply, TickRequest
from soloq.features.schedules.timetable import Timetable, TrackedSchedule
from soloq.info import Outcome
from soloq.model import validation
from soloq.model.task import Task
from soloq.store.constants import MAX_BATCH
from soloq.store.operations.enqueue import prepare_task
from soloq.worker.background import Health, wait_for_event
from soloq.worker.execution.hooks import call

log = logging.getLogger("soloq.worker")

_REFRESH_EVERY = ENTRY_SECONDS / 3
_RETRY_AFTER = 1.0
_RESERVED_POLL_MS = 250
_PROVIDER_RETRY_AFTER = 10.0
_HOOK_TIMEOUT = 30


class _NotSent(Exception):
    """Redis failed, and not a hook, so the tick is to be tried again rather than skipped."""

    def __init__(self, error: StoreError) -> None:
        self.error = error


class Scheduler:
    """Enqueues an app's schedules without running any task.

    Every worker already does this. Run a scheduler by itself where only Go servers run the tasks.

    Args:
        app: The app whose schedules it runs.
        health: Where a worker collects failed Redis requests. Leave it out.
    """

    def __init__(self, app: App, health: Health | None = None) -> None:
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
        self._clock_offset = time() - monotonic()
        """Redis's time minus the monotonic clock's."""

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
        return count

    async def _read_providers(self) -> None:
        for provider in self._app.schedules.providers:
            await self._timetable.read(provider)

    def _refresh_now(self) -> None:
        self._refresh_at = 0
        self._wakeup.set()
        self._unlist_wakeup.set()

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
                        each.next if each.next and each.next > started else started + _RESERVED_POLL_MS
                        for each in tracked
                    )
                    delay = min((soonest - self._now()) / 1000, self._refresh_at - monotonic())
            except StoreError as error:
                self._health.failed(error)
                delay = _RETRY_AFTER
            await wait_for_event(self._wakeup, max(delay, 0.001))

    def _now(self) -> int:
        return int((self._clock_offset + monotonic()) * 1000)

    async def _run_once(self, *, refresh: bool) -> int:
        """Take the due ticks. With `refresh`, also read and list again the schedules that are not due."""
        async with self._lock:
            if refresh:
                self._refresh_at = monotonic() + _REFRESH_EVERY
            tracked, count, failure = self._timetable.schedules(), 0, None
            self._listing.identify(self._app.routes.patterns(), tracked)
            now = self._now()
            for batch in _batches(each for each in tracked if refresh or each.is_due(now)):
                try:
                    if refresh or any(each.next is None for each in batch):
                        await self._send({each: each.read_request(self._now()) for each in batch})
                    count += await self._take_due_ticks(batch)
                    await self._store.arun(self._listing.publish(batch, self._now()))
                except StoreError as error:
                    # On a cluster, the other queues may still be reachable.
                    failure = error
            if failure is not None:
                raise failure
            return count

    async def _send(self, requests: dict[TrackedSchedule, TickRequest]) -> dict[TrackedSchedule, TickReply]:
        """Send requests for schedules of one queue. Returns the replies to those that got their tick."""
        if not requests:
            return {}
        queue = next(iter(requests)).queue
        now, replies = await self._store.arun(
            schedules.request_ticks(self._store, queue, list(requests.values()))
        )
        self._clock_offset = now / 1000 - monotonic()
        accepted = {}
        for (tracked, request), reply in zip(requests.items(), replies, strict=True):
            tracked.update(reply)
            if reply.accepted:
                accepted[tracked] = reply
                _log_skips(request, reply)
        return accepted

    async def _take_due_ticks(self, batch: list[TrackedSchedule]) -> int:
        now = self._now()
        due = {each: each.tick_request(now) for each in batch if each.is_due(now)}
        await self._send({each: request for each, request in due.items() if request.skip})
        due = {each: request for each, request in due.items() if not request.skip}
        has_enqueue_hooks = bool(self._app.client.enqueue_hooks)
        if self._app.schedules.before_hooks or has_enqueue_hooks:
            # Reserved first, so that only one process runs the hooks.
            due = {each: due[each] for each in await self._send(due)}
        tasks: dict[TrackedSchedule, Task] = {}
        count = 0
        for each, request in due.items():
            assert request.tick is not None
            try:
                task = await self._task_for(each, request.tick)
                if has_enqueue_hooks:
                    count += await self._enqueue_in_hooks(each, request, task)
                else:
                    due[each], tasks[each] = request._replace(task=prepare_task(self._store, task)), task
            except _NotSent as failure:
                raise failure.error from None
            except Exception as error:
                log.exception("schedule %r could not build its task", request.name)
                if await self._send({each: request._replace(skip="error")}):
                    await self._call_after_hooks(each, None, error)
        accepted = await self._send({each: due[each] for each in tasks})
        return count + await self._report(
            [(each, tasks[each], due[each], accepted[each]) for each in accepted]
        )

    async def _enqueue_in_hooks(self, tracked: TrackedSchedule, request: TickRequest, task: Task) -> int:
        """One tick at a time, so that each gets a trace of its own."""
        reply = None
        try:
            with run_enqueue_hooks(self._app.client.enqueue_hooks, [task], tracked.schedule) as batch:
                _check_queue(task := batch.tasks[0], tracked)
                request = request._replace(task=(prepared := prepare_task(self._store, task)))
                if reply := (await self._send({tracked: request})).get(tracked):
                    batch.handles.append(handle_for(self._store, task, prepared, reply.conflict))
        except StoreError as error:
            raise _NotSent(error) from None
        except Exception:
            if reply is None:
                raise
            log.exception("an enqueue hook failed after the tick of schedule %r", request.name)
        return 0 if reply is None else await self._report([(tracked, task, request, reply)])

    async def _task_for(self, tracked: TrackedSchedule, tick: int) -> Task:
        task = tracked.schedule.task
        for hook in self._app.schedules.before_hooks:
            other = await call(self._app, hook, tracked.schedule, task, _time(tick), timeout=_HOOK_TIMEOUT)
            if other is not None:
                self._app.client.check(task := checked_task(other))
        _check_queue(task, tracked)
        # With reuse_id, a task that was archived does not keep its id from the next tick.
        return task.with_options(
            msgspec.structs.replace(task.options, scheduled_for=tick / 1000, reuse_id=True)
        )

    async def _report(self, ticks: list[tuple[TrackedSchedule, Task, TickRequest, TickReply]]) -> int:
        """Write the history and call the after_tick hooks. Returns how many tasks were enqueued."""
        history = []
        outcomes: list[tuple[TrackedSchedule, TaskHandle[Any] | None, Exception | None]] = []
        for tracked, task, request, reply in ticks:
            assert request.task is not None
            if reply.conflict and reply.conflict.outcome is not Outcome.REPLACED:
                outcomes.append((tracked, None, conflict_error(task.type, tracked.queue, reply.conflict)))
            else:
                handle = handle_for(self._store, task, request.task, reply.conflict)
                history.append(HistoryEvent(request.name, handle.id, reply.enqueued_at, request.next))
                outcomes.append((tracked, handle, None))
        with suppress(StoreError):
            await self._store.arun(schedules.add_to_history(self._store, history))
        for outcome in outcomes:
            await self._call_after_hooks(*outcome)
        return len(history)

    async def _call_after_hooks(
        self, tracked: TrackedSchedule, handle: TaskHandle[Any] | None, error: Exception | None
    ) -> None:
        for hook in self._app.schedules.after_hooks:
            try:
                await call(self._app, hook, tracked.schedule, handle, error, timeout=_HOOK_TIMEOUT)
            except Exception:
                log.exception("an after_tick hook failed for schedule %r", tracked.schedule.name)


def _check_queue(task: Task, tracked: TrackedSchedule) -> None:
    if task.options.queue != tracked.queue:
        raise UsageError(f"a hook cannot move a schedule's task out of its queue, {tracked.queue!r}")


def _log_skips(request: TickRequest, reply: TickReply) -> None:
    if reply.last != request.tick:
        return  # Only reserved so far.
    name, tick = request.name, _time(reply.last)
    if request.missed:
        log.warning(
            "schedule %r skipped %d ticks before %s: no worker enqueued them in time",
            name,
            request.missed,
            tick,
        )
    if request.skip:
        reason = (
            "it is later than the schedule's grace= allows"
            if request.skip == "grace"
            else "building its task failed"
        )
        log.warning("schedule %r skipped the tick of %s: %s", name, tick, reason)
    elif reply.conflict and reply.conflict.outcome is not Outcome.REPLACED:
        log.warning("schedule %r skipped the tick of %s: duplicate of task %r", name, tick, reply.conflict.id)


def _time(tick: int) -> datetime:
    return datetime.fromtimestamp(tick / 1000, UTC)


def _batches(tracked: Iterable[TrackedSchedule]) -> Iterator[list[TrackedSchedule]]:
    """Each batch is within one queue, and small enough for one call."""
    batch: list[TrackedSchedule] = []
    size = 0
    for each in sorted(tracked, key=lambda each: each.queue):
        if batch and (each.queue != batch[0].queue or len(batch) == MAX_BATCH or size > LARGEST_CALL):
            yield batch
            batch, size = [], 0
        batch.append(each)
        size += len(each.schedule.task.payload)
    if batch:
        yield batch
