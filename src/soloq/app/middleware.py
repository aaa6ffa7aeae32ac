"""Code that wraps every handler."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from soloq.app.deferred import PLAIN_TYPES, resolved
from soloq.app.routes import Route, check_takes, is_async
from soloq.errors import UsageError
from soloq.model.task import Task

CallNext: TypeAlias = Callable[[Task], Awaitable[Any]]
AsyncMiddleware: TypeAlias = Callable[[Task, CallNext], Awaitable[Any]]
Offload: TypeAlias = Callable[[Callable[[Task], Any], Task], Awaitable[Any]]
"""Runs a `def` handler from async code."""
_Around: TypeAlias = Callable[[Task], AbstractContextManager[Any]]


class Middleware:
    """Async middleware goes outside generators, and within each kind the first added is outermost."""

    def __init__(self) -> None:
        self._outer: list[AsyncMiddleware] = []
        self._inner: list[_Around] = []

    def add(self, function: Callable[..., Any]) -> None:
        if inspect.isgeneratorfunction(function):
            check_takes(function, "@app.middleware", "task")
            self._inner.append(contextmanager(function))
        elif callable(function) and is_async(function):
            check_takes(function, "@app.middleware", "task", "call_next")
            self._outer.append(function)
        else:
            raise UsageError(
                "middleware is either `async def name(task, call_next)`, or `def name(task)` with one "
                "`yield` where the handler runs"
            )

    def __bool__(self) -> bool:
        return bool(self._outer or self._inner)

    def wrap(
        self,
        route: Route,
        outermost: Sequence[AsyncMiddleware],
        offload: Offload,
        run_to_end: Callable[[Callable[[Task], Any], Task], Any],
    ) -> Route:
        """`run_to_end` calls a `def` handler on this thread, and waits for any awaitable that it returns."""
        call, outer = route.call, [*outermost, *self._outer]
        # Work that a handler only returns must still happen inside the middleware.
        if route.is_async and (outer or self._inner):
            call = partial(_await_to_end, call)
        elif self._inner:
            call = partial(run_to_end, call)
        for around in reversed(self._inner):
            call = partial(_around_async if route.is_async else _around_sync, around, call)
        if outer and not route.is_async:
            call = partial(offload, call)
        for middleware in reversed(outer):
            call = partial(_through, middleware, call)
        return replace(route, call=call, is_async=route.is_async or bool(outer))


async def _await_to_end(call: CallNext, task: Task) -> Any:
    value = await call(task)
    return value if type(value) in PLAIN_TYPES else await resolved(value)


async def _through(middleware: AsyncMiddleware, inner: CallNext, task: Task) -> Any:
    calls: list[Any] = []

    def call_next(task: Task) -> Awaitable[Any]:
        calls.append(call := inner(task))
        return call

    value = await middleware(task, call_next)
    if type(value) not in PLAIN_TYPES:
        value = await resolved(value)
    if calls and all(inspect.getcoroutinestate(call) == inspect.CORO_CREATED for call in calls):
        for call in calls:
            call.close()
        name = getattr(middleware, "__name__", middleware)
        raise UsageError(
            f"middleware {name!r} called call_next(task) without awaiting it, so the handler did not run. "
            "Write `return await call_next(task)`."
        )
    return value


def _around_sync(around: _Around, call: Callable[[Task], Any], task: Task) -> Any:
    with around(task):
        return call(task)


async def _around_async(around: _Around, call: CallNext, task: Task) -> Any:
    with around(task):
        return await call(task)
