"""Clean up database connections around all of a worker's user code, as Django does around a request."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections
from django.db.backends.signals import connection_created

from soloq.app.app import App
from soloq.app.middleware import CallNext
from soloq.app.scopes import EXECUTOR_SCOPE, CallScope
from soloq.contrib.django.internals import close_if_stale, forget_queries, is_in_atomic, is_open
from soloq.model.task import Task

_opened: ContextVar[list[bool] | None] = ContextVar("soloq_opened_connections", default=None)
"""For async code, whether it has opened a connection. Most tasks open none, and so need no thread."""


def manage_for(app: App) -> None:
    connection_created.connect(_note_connection)
    app.middleware(_around_async_task)
    app.middleware(_around_task)
    app.call_scopes.append(CallScope(_around_call, _own_database_thread))


def _note_connection(**_: object) -> None:
    if (opened := _opened.get()) is not None:
        opened[:] = [True]


def _managed() -> list[Any]:
    """This thread's connections. One that is inside `atomic` belongs to a test that runs tasks inline."""
    return [each for each in connections.all(initialized_only=True) if not is_in_atomic(each)]


def _close_old() -> None:
    for connection in _managed():
        forget_queries(connection)
        close_if_stale(connection)


def close_all() -> None:
    for connection in _managed():
        connection.close()


def _around_task(task: Task) -> Iterator[None]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        token = _opened.set(None)
    else:
        yield
        return
    tests_own = [each for each in connections.all(initialized_only=True) if is_in_atomic(each)]
    _close_old()
    try:
        yield
    finally:
        _opened.reset(token)
        for connection in connections.all(initialized_only=True):
            if connection not in tests_own:
                close_if_stale(connection)


@contextmanager
def _around_call() -> Iterator[None]:
    """The thread may end after the call, so a connection that it opens is closed whatever CONN_MAX_AGE is."""
    _close_old()
    kept = [each for each in _managed() if is_open(each)]
    try:
        yield
    finally:
        for connection in _managed():
            if connection in kept:
                close_if_stale(connection)
            else:
                connection.close()


@asynccontextmanager
async def _own_database_thread() -> AsyncIterator[None]:
    """Like an async view, async code gets one thread for its queries, whose connections end with it.

    `asyncio.to_thread` and `sync_to_async(thread_sensitive=False)` use shared threads instead.
    """
    token, scope_token = _opened.set(opened := list[bool]()), EXECUTOR_SCOPE.set(_around_call)
    try:
        async with ThreadSensitiveContext():
            try:
                yield
            except BaseException:
                # If it was cancelled, its thread may be connecting at this moment.
                opened.append(True)
                raise
            finally:
                if opened:
                    await sync_to_async(close_all)()
    finally:
        EXECUTOR_SCOPE.reset(scope_token)
        _opened.reset(token)


async def _around_async_task(task: Task, call_next: CallNext) -> Any:
    async with _own_database_thread():
        return await call_next(task)
