"""Take the due ticks of a batch of schedules, with the app's hooks around each."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextvars import copy_context
from datetime import UTC, datetime
from time import monotonic, time
from typing import Any

from soloq.app.app import App
from soloq.app.error_log import log_error
from soloq.client.handle import TaskHandle
from soloq.client.prepare import conflict_error, handle_for, run_enqueue_hooks
from soloq.features.schedules import store as schedules
from soloq.features.schedules.changes import check_queue, for_tick
from soloq.features.schedules.presentation import SKIP_REASONS
from soloq.features.schedules.schedule import checked_task
from soloq.features.schedules.store import HistoryEvent, TickReply, TickRequest
from soloq.features.schedules.timetable import TrackedSchedule
from soloq.info import Outcome
from soloq.presentation import display
from soloq.store.operations.enqueue import PreparedTask, admit_params_of, prepare_task
from soloq.worker.execution.hooks import call

log = logging.getLogger("soloq.worker")

_HOOK_TIMEOUT = 30


class _Tick:
    """One request on its way to Redis."""

    prepared: PreparedTask
    reply: TickReply
    error: Exception | None = None
    hooks: _OpenHooks | None = None

    def __init__(self, tracked: TrackedSchedule, request: TickRequest) -> None:
        self.tracked = tracked
        self.request = request
        self.task = tracked.schedule.task

    def log_error(self, error: Exception, text: str) -> None:
        """`text` takes the schedule's name. A hook may have replaced its task, and can read both."""
        schedule = self.tracked.schedule
        log_error(error, schedule.task.payload + self.task.payload, text, schedule.name)


class _OpenHooks:
    """The enqueue hooks around one tick. With a context for each, ticks share a call but not a trace."""

    def __init__(self, app: App, tick: _Tick) -> None:
        self._tick, self._context = tick, copy_context()
        self._manager = run_enqueue_hooks(app.client.enqueue_hooks, [tick.task], tick.tracked.schedule)
        self.batch = self._context.run(self._manager.__enter__)

    def close(self, error: BaseException | None) -> None:
        try:
            details = (type(error), error, error.__traceback__) if error else (None, None, None)
            self._context.run(self._manager.__exit__, *details)
        except Exception as raised:
            self._tick.log_error(raised, "an enqueue hook failed after the tick of schedule %r")


class Ticker:
    """Sends requests for ticks, and follows Redis's clock by the replies. A batch is within one queue."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._store = app.client.store
        self._clock_offset = time() - monotonic()

    def now(self) -> int:
        """Redis's time, in milliseconds."""
        return int((self._clock_offset + monotonic()) * 1000)

    async def read(self, batch: Iterable[TrackedSchedule], now: int) -> None:
        """Bring the schedules up to date with their stored state."""
        await self._send([_Tick(each, each.request(now, only_reads=True)) for each in batch])

    async def take(self, batch: Iterable[TrackedSchedule], now: int) -> int:
        """Take each schedule's latest tick, if that is open. Returns how many tasks it enqueued."""
        app, ticks = self._app, [_Tick(each, each.request(now)) for each in batch]
        await self._send([tick for tick in ticks if tick.request.skip or not tick.request.tick])
        ticks = [tick for tick in ticks if tick.request.tick and not tick.request.skip]
        if (
            ticks
            and (app.schedules.before_hooks or app.client.enqueue_hooks)
            and not ticks[0].request.version
        ):
            # Reserved first, so that only one process runs the hooks. Stored schedules are claimed already.
            ticks = await self._send(ticks)
        for tick in ticks:
            if app.schedules.before_hooks:
                await self._call_before_hooks(tick)
        for tick in ticks:
            if tick.error is None:
                self._prepare(tick)
        accepted = await self._enqueue([tick for tick in ticks if tick.error is None])
        failed = await self._send([tick for tick in ticks if tick.error])
        enqueued = [tick for tick in accepted if tick.error is None]
        history = [
            HistoryEvent(t.tracked.schedule.name, self._handle(t).id, t.reply.enqueued_at, t.request.next)
            for t in enqueued
            if not t.request.version
        ]
        await self._store.arun(schedules.add_to_history(self._store, history))
        for tick in accepted + failed if app.schedules.after_hooks else ():
            await self._call_after_hooks(tick)
        return len(enqueued)

    async def _call_before_hooks(self, tick: _Tick) -> None:
        app, schedule, moment = self._app, tick.tracked.schedule, _time(tick.request.tick or 0)
        try:
            for hook in app.schedules.before_hooks:
                other = await call(app, hook, schedule, tick.task, moment, timeout=_HOOK_TIMEOUT)
                if other is not None:
                    app.client.check(checked_task(other))
                    tick.task = other
        except Exception as error:
            _fail(tick, error)

    def _prepare(self, tick: _Tick) -> None:
        try:
            tick.task = for_tick(tick.task, tick.request.tick or 0)
            if self._app.client.enqueue_hooks:
                tick.hooks = _OpenHooks(self._app, tick)
                tick.task = tick.hooks.batch.tasks[0]
            check_queue(tick.task, tick.tracked.queue)
            tick.prepared = prepare_task(self._store, tick.task)
            tick.request.task = admit_params_of(tick.prepared)
        except Exception as error:
            if tick.hooks:
                tick.hooks.close(error)
            _fail(tick, error)

    async def _enqueue(self, ticks: list[_Tick]) -> list[_Tick]:
        failure = None
        try:
            accepted = await self._send(ticks, [tick.prepared[2] for tick in ticks])
            for tick in accepted:
                if tick.hooks:
                    tick.hooks.batch.handles.append(self._handle(tick))
                if (conflict := tick.reply.conflict) and conflict.outcome is not Outcome.REPLACED:
                    tick.error = conflict_error(tick.task, tick.tracked.queue, conflict)
            return accepted
        except BaseException as error:
            failure = error
            raise
        finally:
            for tick in reversed(ticks):
                if tick.hooks:
                    tick.hooks.close(failure)

    async def _send(self, ticks: list[_Tick], messages: Sequence[bytes] = ()) -> list[_Tick]:
        """Returns the requests that got their tick."""
        if not ticks:
            return []
        queue, requests = ticks[0].tracked.queue, [tick.request for tick in ticks]
        now, replies = await self._store.arun(schedules.request_ticks(self._store, queue, requests, messages))
        self._clock_offset = now / 1000 - monotonic()
        for tick, reply in zip(ticks, replies, strict=True):
            tick.reply = reply
            tick.tracked.update(reply)
            if reply.accepted and (tick.request.task or tick.request.skip):
                _log_skips(tick.tracked, tick.request, reply)
            for listener in self._app.schedules.pause_listeners if reply.passed_over else ():
                try:
                    listener(tick.tracked.schedule)
                except Exception as error:
                    tick.log_error(error, "could not report that schedule %r is paused")
        return [tick for tick in ticks if tick.reply.accepted]

    def _handle(self, tick: _Tick) -> TaskHandle[Any]:
        return handle_for(self._store, tick.task, tick.prepared, tick.reply.conflict)

    async def _call_after_hooks(self, tick: _Tick) -> None:
        schedule, handle = tick.tracked.schedule, None if tick.error else self._handle(tick)
        for hook in self._app.schedules.after_hooks:
            try:
                await call(self._app, hook, schedule, handle, tick.error, timeout=_HOOK_TIMEOUT)
            except Exception as error:
                tick.log_error(error, "an after_tick hook failed for schedule %r")


def _fail(tick: _Tick, error: Exception) -> None:
    tick.log_error(error, "schedule %r could not build its task")
    tick.error, tick.request.skip = error, "error"


def _log_skips(tracked: TrackedSchedule, request: TickRequest, reply: TickReply) -> None:
    name = tracked.schedule.name
    if request.missed:
        text = "schedule %r skipped %s before %s: no worker ran in time"
        log.warning(text, name, display.count(request.missed, "tick"), _time(request.tick or 0))
    if request.skip:
        reason = SKIP_REASONS[request.skip]
    elif reply.conflict and reply.conflict.outcome is not Outcome.REPLACED:
        reason = f"duplicate of task {reply.conflict.id!r}"
    elif tracked.registration and tracked.registration.rival:
        name, reason = tracked.registration.rival, SKIP_REASONS["shared"]
    else:
        return
    log.warning("schedule %r skipped the tick of %s: %s", name, _time(request.tick or 0), reason)


def _time(tick: int) -> datetime:
    return datetime.fromtimestamp(tick / 1000, UTC)
