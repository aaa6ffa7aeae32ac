"""Run attempts, enforce their timeouts, and pass each on for settling once its code has stopped."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextvars import copy_context
from functools import partial
from threading import get_ident
from time import monotonic
from typing import Any, cast

from soloq.app.app import App
from soloq.app.context import CURRENT
from soloq.app.deferred import PLAIN_TYPES, exhausted, needs_loop, resolved
from soloq.app.routes import Route
from soloq.errors import HandlerNotFoundError
from soloq.model.task import Task
from soloq.worker.background import Background
from soloq.worker.execution.attempt import Attempt, Emitted
from soloq.worker.execution.executor_tracking import wait_for_executor_calls
from soloq.worker.execution.failure_log import FailureLog
from soloq.worker.execution.hooks import Hooks
from soloq.worker.execution.outcomes import conclude, start_error
from soloq.worker.execution.threads import Threads
from soloq.worker.service import Service

# A handler that never waits then ends without a pass of the event loop.
_EAGER: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}
# Each alarm looks at all running attempts.
_ALARM_SPACING = 0.01
_MOST_TYPES = 10_000


class Runner:
    """`services` adapt routes and give their gates. `on_finish` gets each attempt that is ready to settle.

    `pass_slot` is called on the thread of an attempt that has succeeded, and may return one to run next.
    """

    def __init__(
        self,
        app: App,
        background: Background,
        threads: Threads,
        hooks: Hooks,
        services: Sequence[Service],
        on_finish: Callable[[Attempt], None],
        pass_slot: Callable[[Attempt], Attempt | None],
        *,
        enforces_timeouts: bool,
    ) -> None:
        self._app = app
        self._background = background
        self._on_finish = on_finish
        self._pass_slot = pass_slot
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._threads = threads
        self._hooks = hooks
        self._services = services
        self._routes: dict[str, tuple[Route, bool]] = {}
        self._running: dict[Attempt, object] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = float("inf" if enforces_timeouts else "-inf")
        self._failure_log = FailureLog(app)

    def start(self, attempts: Sequence[Attempt]) -> None:
        running, routes = self._running, self._routes
        for attempt in attempts:
            message = attempt.message
            route, needs_task = routes.get(message.type) or self._find_route(message.type)
            attempt.route = route
            argument = attempt.task if needs_task else message
            running[attempt] = None
            if (not_started := start_error(attempt)) or (attempt.stop and not attempt.may_start()):
                self._ended(attempt, None, not_started)
                continue
            if attempt.ends_at < self._alarm_at:
                self._set_alarm(attempt.ends_at)
            if route.is_async:
                job = asyncio.Task(self._await(attempt, route.call, argument), loop=self._loop, **_EAGER)
                if not attempt.ended:
                    running[attempt] = job
            else:
                self._threads.submit(partial(self._call, route.call, argument), attempt, self._thread_ended)

    def _call(self, call: Callable[[Any], Any], argument: Any, attempt: Attempt) -> Any:
        CURRENT.set(attempt)
        attempt.thread = get_ident()
        value = call(argument) if attempt.may_start() else None
        if type(value) not in PLAIN_TYPES:
            return exhausted(value)
        if following := self._pass_slot(attempt):
            self._start_from_thread(following)
        return value

    def _start_from_thread(self, attempt: Attempt) -> None:
        """Going through the event loop would cost a quick `def` handler more than all the rest."""
        route, needs_task = self._routes.get(attempt.message.type) or (None, False)
        self._running[attempt] = None
        is_usual = not attempt.stop and attempt.ends_at >= self._alarm_at and not start_error(attempt)
        if route is None or route.is_async or not is_usual:
            self._loop.call_soon_threadsafe(self.start, [attempt], context=self._context)
            return
        attempt.route = route
        call = partial(self._call, route.call, attempt.task if needs_task else attempt.message)
        self._threads.follow(self._context.copy(), call, attempt, self._thread_ended)

    def _find_route(self, type: str) -> tuple[Route, bool]:
        """The route inside its middleware, and whether it needs a whole Task and not just the payload."""
        if len(self._routes) >= _MOST_TYPES:
            self._routes.clear()
        bare = self._app.routes.find(type) or Route(_no_handler, is_async=False)
        for service in self._services:
            bare = service.adapt(bare)
        gates = [gate for service in self._services for gate in service.gates(bare)]
        route = self._app.middlewares.wrap(bare, gates, self._offload, self._run_to_end)
        found = self._routes[type] = route, route.call is not bare.call or not bare.is_typed
        return found

    async def _await(
        self, attempt: Attempt, call: Callable[[Any], Awaitable[Any]], argument: Any, resumes: bool = False
    ) -> None:
        CURRENT.set(attempt)
        attempt.job = asyncio.current_task(self._loop)
        try:
            value = await call(argument) if resumes or attempt.may_start() else None
            if type(value) not in PLAIN_TYPES:
                value = await resolved(value)
        except BaseException as error:
            attempt.job = None
            if attempt.executor_calls:
                await wait_for_executor_calls(attempt.executor_calls)
            self._ended(attempt, None, error)
        else:
            attempt.job = None
            if attempt.stop and attempt.executor_calls:
                await wait_for_executor_calls(attempt.executor_calls)
            self._ended(attempt, value, None)

    async def _offload(self, handler: Callable[[Task], Any], task: Task) -> Any:
        """Run a `def` handler under async middleware, which is cancelled only if the handler saw the stop."""
        attempt = cast(Attempt, CURRENT.get())
        if attempt.cancelled:
            raise asyncio.CancelledError
        attempt.awaits_handler = True
        try:
            value = await self._threads.run(partial(attempt.run_on_this_thread, _call_handler, handler), task)
        finally:
            attempt.awaits_handler = False
        if needs_loop(value):
            return await _resolve_unless_stopped(attempt, value)
        if attempt.saw_stop:
            raise asyncio.CancelledError
        return value

    def _run_to_end(self, handler: Callable[[Task], Any], task: Task) -> Any:
        """Run a `def` handler under generator middleware, which has to stay on the handler's thread."""
        value = _call_handler(handler, task)
        if needs_loop(value):
            return self._threads.wait_for(_resolve_unless_stopped(cast(Attempt, CURRENT.get()), value))
        return value

    def _thread_ended(self, attempt: Attempt, value: Any, error: BaseException | None) -> None:
        attempt.thread = None
        if value is not None and needs_loop(value):
            call = partial(_resolve_unless_stopped, attempt)
            self._running[attempt] = self._background.spawn(self._await(attempt, call, value, resumes=True))
        else:
            self._ended(attempt, value, error)

    def _ended(self, attempt: Attempt, value: Any, error: BaseException | None) -> None:
        del self._running[attempt]
        conclude(self._app, attempt, value, error)
        if attempt.emitted is not None:
            self._background.spawn(self._after_events(attempt, attempt.emitted))
        elif attempt.error is None:
            self._on_finish(attempt)
        else:
            self._failed(attempt, attempt.error)

    async def _after_events(self, attempt: Attempt, emitted: Emitted) -> None:
        """Only an attempt that holds its lease can add to a stream."""
        await emitted.stored()
        if attempt.error is None:
            self._on_finish(attempt)
        else:
            self._failed(attempt, attempt.error)

    def _failed(self, attempt: Attempt, error: BaseException) -> None:
        if self._failure_log.add(attempt) and self._app.error_hooks:
            self._background.spawn(self._after_error_hooks(attempt, error))
        else:
            self._finish_failed(attempt)

    async def _after_error_hooks(self, attempt: Attempt, error: BaseException) -> None:
        await self._hooks.failed(attempt, error)
        self._finish_failed(attempt)

    def _finish_failed(self, attempt: Attempt) -> None:
        self._on_finish(attempt)
        # Its traceback leads back to the attempt and its batch, a cycle that only a full collection frees.
        if not self._app.archive_hooks or (attempt.outcome and attempt.outcome.kind == "retry"):
            attempt.error = None

    def _set_alarm(self, moment: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = moment
        self._alarm = self._loop.call_later(max(moment - monotonic(), _ALARM_SPACING), self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm, self._alarm_at = None, float("inf")
        running = list(self._running)
        for attempt in running:
            attempt.stop_if_timed_out()
        upcoming = [attempt.ends_at for attempt in running if attempt.stop is None]
        if upcoming:
            self._set_alarm(min(upcoming))

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()


def _no_handler(task: Task) -> None:
    raise HandlerNotFoundError(f"this app has no handler for type {task.type!r}")


def _call_handler(handler: Callable[[Task], Any], task: Task) -> Any:
    return exhausted(handler(task))


async def _resolve_unless_stopped(attempt: Attempt, value: Any) -> Any:
    """Await what a `def` handler returned. From here on a stop cancels it, as it does an async handler."""
    if attempt.cancelled:
        if asyncio.iscoroutine(value):
            value.close()
        raise asyncio.CancelledError
    outer = attempt.job, attempt.awaits_handler
    attempt.job, attempt.awaits_handler = asyncio.current_task(), False
    try:
        return await resolved(value)
    finally:
        attempt.job, attempt.awaits_handler = outer
