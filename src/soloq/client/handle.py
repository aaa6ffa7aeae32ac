"""`TaskHandle`: check on an enqueued task, cancel it, or wait for its result."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing
from time import monotonic
from typing import Any, Generic, TypeVar, cast, overload
from uuid import UUID

from soloq.client.result_poller import ResultPoller
from soloq.errors import ResultTimeoutError, TaskFailedError, TaskNotFoundError, UsageError
from soloq.features.streams.reader import Reader
from soloq.features.streams.values import StreamEvent
from soloq.features.workflows import jobs, runs
from soloq.features.workflows.timeline import StepInfo
from soloq.info import Outcome, TaskInfo, TaskState
from soloq.model import celery_names, validation
from soloq.model.task import Origin
from soloq.model.validation import Duration
from soloq.store.connection.combiner import Wakeup
from soloq.store.connection.operation import Operation
from soloq.store.operations import tasks
from soloq.store.store import Store

R = TypeVar("R", covariant=True)
T = TypeVar("T")

# Go servers do not announce a task's end, and an announcement can be missed.
_POLL_EVERY = 1.0


@celery_names.explaining_attributes("a TaskHandle", celery_names.HANDLE_ATTRIBUTES)
class TaskHandle(Generic[R]):
    """A reference to an enqueued task, as `enqueue` returns it.

    It has the task's `id` and `queue`, and the enqueue's `outcome`. After a duplicate, it refers to the task
    that was already there. To get a handle from an id, call `Client.handle` or `TaskFunction.handle`.
    """

    __slots__ = ("_origin", "_retention", "_store", "id", "outcome", "queue")

    def __init__(
        self,
        store: Store,
        id: str,
        queue: str,
        outcome: Outcome = Outcome.CREATED,
        origin: Origin | None = None,
        retention: float | None = None,
    ) -> None:
        self._store = store
        self.id = id
        self.queue = queue
        self.outcome = outcome
        self._origin = origin
        self._retention = retention

    def __repr__(self) -> str:
        return f"TaskHandle(id={self.id!r}, queue={self.queue!r}, outcome={self.outcome.value!r})"

    def info(self) -> TaskInfo:
        """Read the task's current state. Raises TaskNotFoundError if the task has been deleted."""
        return self._store.run(self._read_info())

    async def ainfo(self) -> TaskInfo:
        """Like `info`, for async code."""
        return await self._store.arun(self._read_info())

    def cancel(self, *, force: bool = False) -> bool:
        """Archive the task as cancelled, stopping it first if it runs. False if it had already ended.

        A workflow's run first stops its steps and cleans up, however often you call this.

        Args:
            force: End a run now, with no clean-up.
        """
        return self._store.run(self._cancel(force))

    async def acancel(self, *, force: bool = False) -> bool:
        """Like `cancel`, for async code."""
        return await self._store.arun(self._cancel(force))

    def signal(self, name: str, value: Any = None, *, id: str | int | UUID | None = None) -> bool:
        """Send a workflow's run a signal. It is kept until the run waits for it with `flow.signal`.

        Raises TaskStateError if the run has ended, or TaskNotFoundError once its record is gone.

        Args:
            name: Any text.
            value: What that wait returns. It travels as a task's argument does.
            id: Such as a webhook's event id. If one of the run's last 10,000 ids is the same, the signal is
                dropped, and this returns False.
        """
        return self._store.run(self._signal(name, value, id))

    async def asignal(self, name: str, value: Any = None, *, id: str | int | UUID | None = None) -> bool:
        """Like `signal`, for async code."""
        return await self._store.arun(self._signal(name, value, id))

    def steps(self) -> list[StepInfo]:
        """The steps that a workflow's run has asked for so far, in order."""
        return self._store.run(self._steps())

    async def asteps(self) -> list[StepInfo]:
        """Like `steps`, for async code."""
        return await self._store.arun(self._steps())

    def _cancel(self, force: bool) -> Operation[bool]:
        _, cancelled = yield from tasks.cancel(self._store, self.queue, self.id, force=force)
        if cancelled and getattr(self._origin, "is_workflow", True):
            yield from jobs.stop_steps(self._store, self.queue, here=False)
        return cancelled

    def _signal(self, name: str, value: Any, id: object) -> Operation[bool]:
        if not getattr(self._origin, "is_workflow", True):
            raise UsageError(f"task {self.id!r} is not a workflow, so it cannot get a signal")
        return runs.signal(self._store, self.queue, self.id, name, value, signal_id=id)

    def _steps(self) -> Operation[list[StepInfo]]:
        # A producer that never looks at steps need not load the inspector's code.
        from soloq.features.workflows.inspection import steps

        return (yield from steps(self._store, self.queue, self.id)).items

    def result(self, timeout: Duration | None = None) -> R:
        """Wait until the task succeeds, through any retries, and return its result.

        The task needs the option `retention`. A raw task's result is bytes, or None if it wrote none.

        Args:
            timeout: How long to wait. By default, there is no limit.

        Raises:
            TaskFailedError: The task was archived.
            ResultTimeoutError: The task had not ended after `timeout`.
            TaskNotFoundError: The task was revoked or deleted, or its retention is over.
        """
        woken = Wakeup()
        with closing(_Wait(self, timeout, woken.set)) as wait:
            while (left := self._store.run(wait.poll())) is not None:
                woken.wait(min(left, _POLL_EVERY))
        return self._read(wait.result)

    async def aresult(self, timeout: Duration | None = None) -> R:
        """Like `result`, for async code."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        with (
            closing(_Wait(self, timeout, lambda: loop.call_soon_threadsafe(woken.set))) as wait,
            ResultPoller.joined(self._store, self.queue, _POLL_EVERY, woken) as poller,
        ):
            while (left := await self._store.arun(wait.poll())) is not None:
                await poller.wait(woken, wait.id, left)
        return self._read(wait.result)

    @overload
    def stream(
        self, after: str | None = None, *, type: type[T], timeout: Duration | None = None, follow: bool = True
    ) -> Generator[StreamEvent[T], None, None]: ...
    @overload
    def stream(
        self,
        after: str | None = None,
        *,
        type: Any = Any,
        timeout: Duration | None = None,
        follow: bool = True,
    ) -> Generator[StreamEvent[Any], None, None]: ...
    def stream(
        self,
        after: str | None = None,
        *,
        type: Any = Any,
        timeout: Duration | None = None,
        follow: bool = True,
    ) -> Generator[StreamEvent[Any], None, None]:
        """Yield the events that the task emits, as they come. The last one has the kind "end".

        Args:
            after: The `cursor` of the last event that you have. By default it starts at the oldest one kept.
            type: What to read each value as, such as a dataclass. By default it is plain JSON.
            timeout: The longest wait for the next event. By default, there is no limit.
            follow: With False it yields only the events so far, and never waits.

        Raises:
            CursorExpiredError: The next events are no longer kept.
            ResultTimeoutError: No event came within `timeout`.
            TaskNotFoundError: Neither the task nor its stream is stored.
        """
        return Reader(self._store, self.queue, self.id, after, type, timeout, follow).events()

    @overload
    def astream(
        self, after: str | None = None, *, type: type[T], timeout: Duration | None = None, follow: bool = True
    ) -> AsyncGenerator[StreamEvent[T], None]: ...
    @overload
    def astream(
        self,
        after: str | None = None,
        *,
        type: Any = Any,
        timeout: Duration | None = None,
        follow: bool = True,
    ) -> AsyncGenerator[StreamEvent[Any], None]: ...
    def astream(
        self,
        after: str | None = None,
        *,
        type: Any = Any,
        timeout: Duration | None = None,
        follow: bool = True,
    ) -> AsyncGenerator[StreamEvent[Any], None]:
        """Like `stream`, for `async for`."""
        return Reader(self._store, self.queue, self.id, after, type, timeout, follow).aevents()

    def _read(self, result: bytes | None) -> R:
        return cast(R, result if self._origin is None else self._origin.read_result(result or b"null"))

    def _read_info(self, *, awaits: bool = False) -> Operation[TaskInfo]:
        info = yield from tasks.describe(self._store, self.queue, self.id, awaits=awaits)
        if info is None:
            raise TaskNotFoundError(
                f"queue {self.queue!r} has no task {self.id!r}: it was revoked or deleted, or it succeeded "
                "and its retention= has expired"
            )
        return info


class _Wait:
    """The part of waiting for a result that sync and async callers share."""

    def __init__(self, handle: TaskHandle[Any], timeout: Duration | None, wake: Callable[[], object]) -> None:
        self._handle = handle
        self._need_retention(handle._retention)
        self._limit = float("inf") if timeout is None else validation.seconds("timeout", timeout)
        self._started = monotonic()
        self._wake = wake
        self._stops: dict[str, Callable[[], None]] = {}
        self.id = handle.id
        """Another task's, once this one has been merged into it."""
        self.result: bytes | None = None

    def poll(self) -> Operation[float | None]:
        """The longest to wait before polling again, or None once `result` is set."""
        handle = self._handle
        self._listen(handle.id)
        info = yield from handle._read_info(awaits=True)
        if info.state is TaskState.COMPLETED:
            self.result = info.result
            return None
        if info.state is TaskState.ARCHIVED:
            raise TaskFailedError(info.id, info.queue, info.why_archived, info.traceback)
        self._need_retention(info.retention)
        left = self._started + self._limit - monotonic()
        if left <= 0:
            raise ResultTimeoutError(
                f"task {info.id!r} is still {info.state} after {self._limit:g} s. "
                f"Wait longer, or check that a worker serves queue {info.queue!r}."
            )
        self.id = info.id
        return 0 if self._listen(info.id) else left

    def _listen(self, id: str) -> bool:
        is_new = id not in self._stops
        if is_new:
            self._stops[id] = tasks.listen_for_end(self._handle._store, self._handle.queue, id, self._wake)
        return is_new

    def _need_retention(self, retention: float | None) -> None:
        if retention == 0:
            raise UsageError(
                f"task {self._handle.id!r} keeps no result: enqueue it with retention=, such as retention=600"
            )

    def close(self) -> None:
        for stop in self._stops.values():
            stop()
