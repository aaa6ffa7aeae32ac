"""Call an app's hooks, and its other functions that are not handlers."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any

from soloq.app import scopes
from soloq.app.app import App, Hook
from soloq.app.context import CURRENT
from soloq.app.deferred import exhausted, resolved
from soloq.app.middleware import Offload
from soloq.app.routes import is_async
from soloq.errors import TaskCancelledError
from soloq.model.task import Task
from soloq.worker.background import Background
from soloq.worker.execution.attempt import Attempt

log = logging.getLogger("soloq.worker")

_SLOW = 5.0
_WARN_EVERY = 60.0
_MOST_LEFT_BEHIND = 8

_left_behind: dict[Future[Any], Callable[..., Any]] = {}
"""Calls that ran out of time and still have their threads, each with its function."""


class Hooks:
    """Runs a worker's `on_error` and `on_archive` hooks.

    An `on_error` call keeps its task's slot. Up to `at_once` `on_archive` calls need no slot, and each that
    has to wait withholds one, so slow hooks slow the worker down and never pile up.
    """

    def __init__(
        self,
        app: App,
        background: Background,
        offload: Offload,
        *,
        at_once: int,
        withhold_slots: Callable[[int], None],
        on_done: Callable[[], None],
    ) -> None:
        self._app = app
        self._background = background
        self._offload = offload
        self._at_once = at_once
        self._withhold_slots = withhold_slots
        self._on_done = on_done
        self._waiting: deque[Attempt] = deque()
        self._check_at = 0.0
        self.unfinished = 0
        """How many archived tasks have hooks still to finish."""

    async def failed(self, attempt: Attempt, error: BaseException) -> None:
        await self._call_each(self._app.error_hooks, attempt, error)

    def archived(self, attempt: Attempt) -> None:
        if not self._app.archive_hooks:
            return
        self.unfinished += 1
        if self.unfinished <= self._at_once:
            self._background.spawn(self._call_archive_hooks(attempt))
            return
        self._waiting.append(attempt)
        self._withhold_slots(1)
        if monotonic() >= self._check_at:
            self._check_at = monotonic() + _SLOW
            asyncio.get_running_loop().call_later(_SLOW, self._warn_if_waiting)

    def _warn_if_waiting(self) -> None:
        if self._waiting:
            self._check_at = monotonic() + _WARN_EVERY
            log.warning("on_archive hooks are slow, so the worker claims fewer tasks until they catch up")

    async def _call_archive_hooks(self, attempt: Attempt) -> None:
        error = attempt.run.error if attempt.error is None and attempt.run else attempt.error
        error = TaskCancelledError("the task was cancelled") if error is None else error
        attempt.error = None
        await self._call_each(self._app.archive_hooks, attempt, error)
        self.unfinished -= 1
        if self._waiting:
            self._background.spawn(self._call_archive_hooks(self._waiting.popleft()))
            self._withhold_slots(-1)
        self._on_done()

    async def _call_each(self, hooks: Sequence[Hook], attempt: Attempt, error: BaseException) -> None:
        token = CURRENT.set(attempt)
        for hook in hooks:
            try:
                async with scopes.on_loop(self._app.call_scopes):
                    if is_async(hook):
                        await resolved(hook(attempt.task, error))
                    else:
                        call_hook = partial(_call_hook, self._app, hook, error)
                        await resolved(await self._offload(call_hook, attempt.task))
            except BaseException:
                if (task := asyncio.current_task()) and task.cancelling() and self._background.is_closing:
                    raise
                log.exception("a hook failed for task %s", attempt.id)
        CURRENT.reset(token)


def _call_hook(app: App, hook: Hook, error: BaseException, task: Task) -> Any:
    return _call_in_scopes(app, hook, (task, error))


def _call_in_scopes(app: App, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with scopes.on_thread(app.call_scopes):
        return exhausted(function(*arguments))


async def call(app: App, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
    """Whatever it raises comes out as an Exception, so that it cannot end the worker."""
    caller = asyncio.current_task()
    assert caller is not None
    try:
        async with asyncio.timeout(timeout) as limit, scopes.on_loop(app.call_scopes):
            value = function(*arguments) if is_async(function) else await _on_thread(app, function, arguments)
            return await resolved(value)
    except BaseException as error:
        if caller.cancelling():
            raise asyncio.CancelledError from None
        if limit.expired():
            raise TimeoutError(f"it did not return within {timeout:g} s") from None
        if isinstance(error, Exception):
            raise
        raise RuntimeError(f"it raised {error!r}") from error


async def _on_thread(app: App, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """A daemon thread, so that a function that hangs can be left behind. Only a few of each are."""
    while list(_left_behind.values()).count(function) >= _MOST_LEFT_BEHIND:
        await asyncio.sleep(0.1)
    ended: Future[tuple[Any, BaseException | None]] = Future()
    ended.set_running_or_notify_cancel()

    def run() -> None:
        try:
            ended.set_result((_call_in_scopes(app, function, arguments), None))
        except BaseException as error:
            ended.set_result((None, error))

    threading.Thread(target=run, name="soloq-call", daemon=True).start()
    try:
        value, error = await asyncio.wrap_future(ended)
    except asyncio.CancelledError:
        _left_behind[ended] = function
        ended.add_done_callback(_left_behind.pop)
        raise
    if error is not None:
        raise error
    return value
