"""Enqueue tasks."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias, Unpack
from weakref import WeakSet

from soloq import values
from soloq.errors import (
    ConflictError,
    DuplicateTaskError,
    OutcomeUnknownError,
    PayloadError,
    TaskIDConflictError,
    UsageError,
)
from soloq.handle import TaskHandle
from soloq.info import Outcome
from soloq.options import TaskOptions
from soloq.store import STEP, Store
from soloq.store.enqueue import Entry, Verdict, enqueue, entry_for
from soloq.store.link import accepted
from soloq.store.sharing import LARGEST_CALL, LoopSharing, ThreadSharing
from soloq.store.steps import Steps
from soloq.task import Task
from soloq.unique import Unique
from soloq.values import Duration

MAX_PAYLOAD = 16 * 1024 * 1024
_LARGEST_REDIS_STRING = 512 * 1024 * 1024


@dataclass(slots=True)
class Batch:
    """One enqueue, or one step of a bulk enqueue, as an interceptor sees it."""

    tasks: list[Task]
    """On the way in, an interceptor may swap each for another, such as a copy with more headers."""
    handles: list[TaskHandle[Any]] = field(default_factory=list)
    """On the way out, unless the enqueue failed."""


Interceptor: TypeAlias = Callable[[Batch], AbstractContextManager[object]]


class StoreUser:
    """What has connections to close, by hand or at the end of a `with` block."""

    store: Store

    def close(self) -> None:
        """Close the connections. It is optional, and later use opens new ones."""
        self.store.close()

    async def aclose(self) -> None:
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
    """Safe to share among threads, event loops and forked processes. Making one opens no connection.

    url: None means the environment's SOLOQ_URL.
    prefix: what every key starts with. The default, "asynq", shares data with Go programs.
    redis_timeout: the limit for each request, resends included. 10 s by default.
    min_replicas: how many replicas must have a task before its enqueue returns.
    max_payload: in bytes. Redis and every worker hold a whole payload in memory.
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
        self.max_payload = values.count("max_payload", max_payload, most=_LARGEST_REDIS_STRING - 2**20)
        self.interceptors: list[Interceptor] = []
        self._start_sharing()
        _clients.add(self)

    def _start_sharing(self) -> None:
        self._threads = ThreadSharing(self.store)
        self._loops = LoopSharing(self.store)

    def enqueue(self, task: Task, **options: Unpack[TaskOptions]) -> TaskHandle[Any]:
        """Store a task. Raises DuplicateTaskError or TaskIDConflictError if it is refused."""
        task = self._checked(task, options)
        if not self.interceptors:
            entry = entry_for(self.store, task)
            return self._answer(task, entry, self._threads.enqueue(task.options.queue, entry))
        with self._intercepted([task]) as batch:
            (task,) = batch.tasks
            entry = entry_for(self.store, task)
            verdict = self._threads.enqueue(task.options.queue, entry)
            batch.handles.append(self._handle(task, entry, verdict))
        return self._answer(task, entry, verdict)

    async def aenqueue(self, task: Task, **options: Unpack[TaskOptions]) -> TaskHandle[Any]:
        task = self._checked(task, options)
        if not self.interceptors:
            entry = entry_for(self.store, task)
            return self._answer(task, entry, await self._loops.enqueue(task.options.queue, entry))
        with self._intercepted([task]) as batch:
            (task,) = batch.tasks
            entry = entry_for(self.store, task)
            verdict = await self._loops.enqueue(task.options.queue, entry)
            batch.handles.append(self._handle(task, entry, verdict))
        return self._answer(task, entry, verdict)

    def enqueue_many(self, tasks: Iterable[Task], **options: Unpack[TaskOptions]) -> list[TaskHandle[Any]]:
        """Store tasks in order, in steps. A refusal is a handle's `outcome`, never an exception.

        A list or tuple is checked whole before anything is sent. If an error interrupts the steps, its
        attribute `handles` lists those that were done.
        """
        if isinstance(tasks, AsyncIterable) and not isinstance(tasks, Iterable):
            raise UsageError("enqueue_many cannot read an async iterable: await aenqueue_many instead")
        with _Bulk(self, tasks, options) as bulk:
            for task in tasks:
                if bulk.add(task):
                    self.store.run(bulk.send())
            self.store.run(bulk.send())
        return bulk.handles

    async def aenqueue_many(
        self, tasks: Iterable[Task] | AsyncIterable[Task], **options: Unpack[TaskOptions]
    ) -> list[TaskHandle[Any]]:
        with _Bulk(self, tasks, options) as bulk:
            if isinstance(tasks, AsyncIterable):
                async for task in tasks:
                    if bulk.add(task):
                        await self.store.arun(bulk.send())
            else:
                for task in tasks:
                    if bulk.add(task):
                        await self.store.arun(bulk.send())
            await self.store.arun(bulk.send())
        return bulk.handles

    def check(self, task: Task) -> None:
        """Raise what `enqueue` would for bad input, with no request to Redis."""
        if self._checked(task, {}).options.unique:
            task.unique_key()

    def handle(self, task_id: str, queue: str = "default") -> TaskHandle[bytes | None]:
        """A handle to a task that was enqueued elsewhere."""
        return TaskHandle(self.store, values.name("task_id", task_id), values.queue_name(queue))

    def ping(self) -> None:
        """Raise unless Redis answers."""
        self.store.run(self._ping())

    async def aping(self) -> None:
        await self.store.arun(self._ping())

    def _ping(self) -> Steps[None]:
        accepted((yield from self.store.link.request("", [("PING",)]))[0])

    def _checked(self, task: Task, options: TaskOptions) -> Task:
        if not isinstance(task, Task):
            raise UsageError(
                f"expected a Task, not {values.brief(task)}: make one with Task(type, payload), "
                "or with a task function's .task(...)"
            )
        if len(task.payload) > self.max_payload:
            raise PayloadError(
                f"the payload of {task.type!r} has {len(task.payload):,} bytes, past the limit of "
                f"{self.max_payload:,}. Store the data elsewhere and pass its id, or raise max_payload=."
            )
        return task.using(**options) if options else task

    @contextmanager
    def _intercepted(self, tasks: list[Task]) -> Iterator[Batch]:
        batch = Batch(tasks)
        with ExitStack() as stack:
            for interceptor in self.interceptors:
                stack.enter_context(interceptor(batch))
            yield batch

    def _handle(self, task: Task, entry: Entry, verdict: Verdict | None) -> TaskHandle[Any]:
        options = task.options
        if verdict is None:
            return TaskHandle(
                self.store, entry[0], options.queue, Outcome.CREATED, task.origin, options.retention
            )
        retention = options.retention if verdict.outcome is Outcome.REPLACED else None
        return TaskHandle(self.store, verdict.id, options.queue, verdict.outcome, task.origin, retention)

    def _answer(self, task: Task, entry: Entry, verdict: Verdict | None) -> TaskHandle[Any]:
        if verdict and verdict.outcome is not Outcome.REPLACED and task.options.if_duplicate == "raise":
            raise conflict_error(task.type, task.options.queue, verdict)
        return self._handle(task, entry, verdict)


class _Bulk:
    """Gathers a stream of tasks into steps."""

    def __init__(self, client: Client, tasks: object, options: TaskOptions) -> None:
        if not isinstance(tasks, Iterable | AsyncIterable):
            raise UsageError(f"expected an iterable of tasks, not {values.brief(tasks)}: use enqueue for one")
        self._client = client
        self._options = options
        self._step: list[Task] = []
        self._size = 0
        self._partly_sent = False
        self.handles: list[TaskHandle[Any]] = []
        if isinstance(tasks, Sequence) and len(tasks) > 1:
            for task in tasks:
                unique = (task := client._checked(task, options)).options.unique
                if task.origin is None and isinstance(unique, Unique) and unique.by:
                    task.unique_key()

    def add(self, task: Task) -> bool:
        """Returns whether the step is full."""
        self._step.append(self._client._checked(task, self._options))
        self._size += len(task.payload)
        return len(self._step) == STEP or self._size > LARGEST_CALL

    def send(self) -> Steps[None]:
        client, tasks = self._client, self._step
        if not tasks:
            return
        with client._intercepted(tasks) as batch:
            by_queue: dict[str, list[Entry]] = {}
            for task in batch.tasks:
                by_queue.setdefault(task.options.queue, []).append(entry_for(client.store, task))
            answers = {}
            for queue, entries in by_queue.items():
                answers[queue] = zip(entries, (yield from enqueue(client.store, queue, entries)), strict=True)
                self._partly_sent = True
            batch.handles = [client._handle(task, *next(answers[task.options.queue])) for task in batch.tasks]
            self.handles += batch.handles
            self._step, self._size, self._partly_sent = [], 0, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            error.handles = self.handles  # type: ignore[attr-defined]
            error.add_note(f"The first {len(self.handles)} tasks were enqueued: see the error's .handles.")
            if self._partly_sent or isinstance(error, OutcomeUnknownError):
                error.add_note(f"Some of the next {len(self._step)} may have been enqueued too.")


def conflict_error(type: str, queue: str, verdict: Verdict) -> ConflictError:
    id, state = verdict.id, verdict.state
    finished = state in ("archived", "completed")
    if verdict.outcome is Outcome.ID_CONFLICT:
        remedy = (
            "pass reuse_id=True to replace it, or delete it" if finished else "pass if_duplicate='return'"
        )
        return TaskIDConflictError(
            f"id {id!r} in queue {queue!r} is held by a task that is {state}: use another id, or {remedy}",
            id,
            queue,
            state,
        )
    holder = f"which is {state}" if state else "which has ended"
    frees = "" if verdict.frees_in is None else f", for up to {verdict.frees_in:g} s more"
    return DuplicateTaskError(
        f"duplicate {type!r} task: its key in queue {queue!r} is held by task {id!r}, {holder}{frees}. "
        "Pass if_duplicate='return' to get that task's handle instead.",
        id,
        queue,
        state,
    )


_clients: WeakSet[Client] = WeakSet()


def _forget_parent() -> None:
    for client in _clients:
        client._start_sharing()


os.register_at_fork(after_in_child=_forget_parent)
