"""Enqueue tasks."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import contextmanager
from functools import partial
from os import getpid
from typing import Any, Self, TypeVar, Unpack
from uuid import UUID

from soloq.client.batching import LoopBatcher, ThreadBatcher
from soloq.client.bulk import Bulk
from soloq.client.handle import TaskHandle
from soloq.client.prepare import (
    EnqueueHook,
    as_around_hook,
    checked,
    handle_for,
    raise_if_refused,
    run_enqueue_hooks,
)
from soloq.errors import UsageError
from soloq.model import validation
from soloq.model.options import TaskOptions
from soloq.model.options import task_id as checked_id
from soloq.model.task import Task
from soloq.model.validation import Duration
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import Operation
from soloq.store.operations.enqueue import prepare_task
from soloq.store.store import Store

F = TypeVar("F", bound=Callable[..., Any])

MAX_PAYLOAD = 16 * 1024 * 1024
_LARGEST_REDIS_STRING = 512 * 1024 * 1024


def _check_hook(hook: Callable[..., Any], rule: str, *, yields: bool) -> None:
    if inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
        raise UsageError(f"{rule}. It cannot be async, as sync enqueues call it too.")
    try:
        inspect.signature(hook).bind("argument")
    except TypeError:
        raise UsageError(rule) from None
    if inspect.isgeneratorfunction(hook) != yields:
        raise UsageError(rule)


class StoreUser:
    """Owns connections to Redis, and closes them on `close()` or at the end of a `with` block."""

    store: Store

    def close(self) -> None:
        """Close the connections. It is optional, and later use opens new ones."""
        self.store.close()

    async def aclose(self) -> None:
        """Like `close`, for async code."""
        await self.store.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Client(StoreUser):
    """Enqueues tasks. An `App` has one as `app.client`.

    Creating a client opens no connection. It is safe to share among threads, event loops and forked
    processes.

    Args:
        url: Where Redis is. By default, the environment variable SOLOQ_URL.
        prefix: The start of every Redis key. The default, "asynq", shares data with Go programs.
        redis_timeout: How long to wait for Redis to answer, resends included. By default, 10 seconds.
        min_replicas: How many replicas must have a task before its enqueue returns.
        max_payload: The largest payload, in bytes. By default, 16 MiB, because Redis and every worker hold a
            whole payload in memory.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        prefix: str | None = None,
        redis_timeout: Duration | None = None,
        min_replicas: int | None = None,
        max_payload: int = MAX_PAYLOAD,
    ) -> None:
        self.store = Store(url, prefix=prefix, redis_timeout=redis_timeout, min_replicas=min_replicas)
        self.max_payload = validation.count("max_payload", max_payload, most=_LARGEST_REDIS_STRING - 2**20)
        self.enqueue_hooks: list[EnqueueHook] = []
        self._loops = LoopBatcher(self.store)
        self._start_batching()

    def _start_batching(self) -> None:
        """Also after a fork: the enqueues that were waiting then are the parent's to send."""
        self._threads = ThreadBatcher(self.store)
        self._pid = getpid()

    def on_enqueue(self, hook: F) -> F:
        """Call `hook(task)` before each task is enqueued. It may return a Task to use instead.

        It runs on the caller's thread, for bulk enqueues, schedules' ticks and groups' aggregates too.
        If it raises, the task is not enqueued.
        """
        _check_hook(hook, "on_enqueue takes `def name(task)`, with no yield", yields=False)
        self.around_enqueue(partial(as_around_hook, hook, self.max_payload))
        return hook

    def around_enqueue(self, hook: F) -> F:
        """Wrap each enqueue, or batch of a bulk enqueue, in `hook(batch)`, which yields once.

        Before the yield it may replace the items of `batch.tasks`. After it, `batch.handles` has their
        handles. `batch.schedule` is the Schedule of a tick, and `batch.group` the group of an aggregate.
        The first hook added is outermost.
        """
        _check_hook(hook, "around_enqueue takes `def name(batch)`, with one yield", yields=True)
        self.enqueue_hooks.append(contextmanager(hook))
        return hook

    def enqueue(self, task: Task, **options: Unpack[TaskOptions]) -> TaskHandle[Any]:
        """Enqueue a task, and return its `TaskHandle`.

        Args:
            task: A `Task`.
            **options: `TaskOptions`, which override those of the task.

        Raises:
            DuplicateTaskError: Another task holds its uniqueness key.
            TaskIDConflictError: Another task has its `task_id`.
            StoreError: Redis refused the task, or could not be reached.
        """
        task = checked(task, options, self.max_payload)
        if self._pid != getpid():
            self._start_batching()
        if not self.enqueue_hooks:
            prepared = prepare_task(self.store, task)
            conflict = self._threads.enqueue(task.options.queue, prepared)
        else:
            with run_enqueue_hooks(self.enqueue_hooks, [task]) as batch:
                prepared = prepare_task(self.store, task := batch.tasks[0])
                conflict = self._threads.enqueue(task.options.queue, prepared)
                batch.handles.append(handle_for(self.store, task, prepared, conflict))
        if conflict is not None:
            raise_if_refused(task, conflict)
        return handle_for(self.store, task, prepared, conflict)

    async def aenqueue(self, task: Task, **options: Unpack[TaskOptions]) -> TaskHandle[Any]:
        """Like `enqueue`, for async code."""
        task = checked(task, options, self.max_payload)
        if not self.enqueue_hooks:
            prepared = prepare_task(self.store, task)
            conflict = await self._loops.enqueue(task.options.queue, prepared)
        else:
            with run_enqueue_hooks(self.enqueue_hooks, [task]) as batch:
                prepared = prepare_task(self.store, task := batch.tasks[0])
                conflict = await self._loops.enqueue(task.options.queue, prepared)
                batch.handles.append(handle_for(self.store, task, prepared, conflict))
        if conflict is not None:
            raise_if_refused(task, conflict)
        return handle_for(self.store, task, prepared, conflict)

    def enqueue_many(self, tasks: Iterable[Task], **options: Unpack[TaskOptions]) -> list[TaskHandle[Any]]:
        """Enqueue tasks in order, in batches, and return a handle for each.

        A duplicate does not raise: check its handle's `outcome`. If an error stops the call partway, the
        error's attribute `handles` lists the tasks that were done.

        Args:
            tasks: Any iterable of `Task`. A list or a tuple is checked in full before anything is sent.
            **options: `TaskOptions` for all of the tasks.
        """
        return Bulk(self.store, self.enqueue_hooks, self.max_payload, options).run(tasks)

    async def aenqueue_many(
        self, tasks: Iterable[Task] | AsyncIterable[Task], **options: Unpack[TaskOptions]
    ) -> list[TaskHandle[Any]]:
        """Like `enqueue_many`, for async code. It also takes an async iterable."""
        return await Bulk(self.store, self.enqueue_hooks, self.max_payload, options).arun(tasks)

    def check(self, task: Task) -> None:
        """Validate a task as `enqueue` would, without contacting Redis."""
        if checked(task, {}, self.max_payload).options.unique:
            task.unique_key()

    def handle(self, task_id: str | int | UUID, queue: str = "default") -> TaskHandle[bytes | None]:
        """Return a handle to a task that was enqueued elsewhere. It does not contact Redis.

        Args:
            task_id: The task's id.
            queue: The task's queue.
        """
        return TaskHandle(self.store, checked_id(task_id), validation.queue_name(queue, stored=True))

    def ping(self) -> None:
        """Check the connection. Raises StoreError if Redis does not answer."""
        self.store.run(self._ping())

    async def aping(self) -> None:
        """Like `ping`, for async code."""
        await self.store.arun(self._ping())

    def _ping(self) -> Operation[None]:
        raise_on_error((yield from self.store.link.request("", [("PING",)]))[0])
