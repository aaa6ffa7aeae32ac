"""Inspect and run an isolated app's tasks in a test."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, TypeAlias

import msgspec

from soloq.app.app import App
from soloq.app.function import Enqueuer
from soloq.app.lifespan import entered
from soloq.app.middleware import AsyncMiddleware, CallNext
from soloq.app.routes import Route
from soloq.app.targets import type_of
from soloq.errors import UsageError
from soloq.features.schedules.service import ScheduleService
from soloq.info import TaskInfo, TaskState
from soloq.inspector.inspector import Inspector
from soloq.model import encoding, validation
from soloq.model.task import Task
from soloq.model.validation import Duration
from soloq.store.operations import maintenance, time_travel
from soloq.testing.inline import run_inline
from soloq.testing.ticks import advance_through_ticks
from soloq.worker.background import Health
from soloq.worker.builtin_services import BUILTIN_SERVICES
from soloq.worker.claiming.queues import weights_of
from soloq.worker.config import WorkerConfig
from soloq.worker.engine import Engine
from soloq.worker.event_loop import containing_exits
from soloq.worker.execution.attempt import Attempt
from soloq.worker.execution.threads import Threads
from soloq.worker.service import Service, ServiceContext

RUN_LIFESPAN: Any = object()

_WORKER = "test-kit"
_WAITING = TaskState.PENDING, TaskState.AGGREGATING, TaskState.RETRY, TaskState.SCHEDULED

_Queues: TypeAlias = Mapping[str, int] | Iterable[str]


@dataclass(frozen=True, slots=True)
class Call:
    """A task that waits to run."""

    arguments: Any
    """A task function's arguments by name, with defaults. For a raw task, its JSON or its bytes."""
    info: TaskInfo = field(repr=False)


class IsolatedQueue:
    """An app's private queues in a test, from `isolated(app)` or the pytest fixture `soloq_queue`."""

    def __init__(self, app: App, state: Any) -> None:
        app.import_tasks()
        self.app = app
        self._store = app.client.store
        self._state = state

    def enqueued(self, function: object = None) -> list[Call]:
        """List the tasks that wait to run. Pending ones come first.

        Args:
            function: Only the calls of this task function, Django task or type. By default, all.
        """
        type = None if function is None else type_of(function)
        read: Callable[[bytes], Mapping[str, Any] | bytes]
        read = function.definition.read_arguments if isinstance(function, Enqueuer) else _json_or_bytes
        return [Call(read(info.payload), info) for info in self._waiting() if type in (None, info.type)]

    def _waiting(self) -> Iterator[TaskInfo]:
        inspector = Inspector.on(self.app.client)
        for state, queue in product(_WAITING, self._queues()):
            is_grouped = state is TaskState.AGGREGATING
            for group in [each.group for each in inspector.groups(queue)] if is_grouped else [None]:
                yield from inspector.iter_tasks(queue, state, group=group)

    def advance(self, by: Duration, *, schedules: bool = False) -> None:
        """Move the store's clock forward. Delays, back-off, locks, retention and groups all follow it.

        Args:
            by: Seconds, or a timedelta.
            schedules: Also enqueue each tick on the way. By default none is enqueued, so that a test does not
                depend on the time of day.
        """
        # Due times are rounded up to a millisecond.
        seconds = validation.seconds("advance", by) + 0.001
        if schedules:
            # The caller may be inside a loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, advance_through_ticks(self.app, seconds)).result()
        else:
            self._store.run(time_travel.advance(self._store, seconds))
        for queue in self._queues():
            self._store.run(maintenance.run_maintenance(self._store, queue, force=True))

    def drain(
        self, *, raises: bool = True, limit: int = 10_000, queues: _Queues = "*", strict: bool = False
    ) -> int:
        """Run all due tasks, and those that they enqueue, on this thread. Returns how many ran.

        Args:
            raises: Raise the error of a failed attempt, after it is settled as a worker would settle it.
            limit: Raise an error after this many runs, so that tasks which enqueue each other cannot hang the
                test.
            queues: As for `Worker`. By default, every queue, with equal weights.
            strict: As for `Worker`.
        """
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise UsageError("drain() cannot run inside an event loop: use `await adrain()`")
        config = _config(queues, strict)
        return run_inline(lambda threads: self._drain(config, threads, raises, limit)).count_or_raise()

    async def adrain(
        self, *, raises: bool = True, limit: int = 10_000, queues: _Queues = "*", strict: bool = False
    ) -> int:
        """Like `drain`, in the running loop. As in a worker, `def` handlers run on another thread."""
        return (await self._drain(_config(queues, strict), None, raises, limit)).count_or_raise()

    def _queues(self) -> list[str]:
        return self._store.run(maintenance.queue_names(self._store))

    async def _drain(self, config: WorkerConfig, threads: Threads | None, raises: bool, limit: int) -> _Tally:
        app = self.app
        lifespan = entered(app.lifespan, app) if self._state is RUN_LIFESPAN else nullcontext(self._state)
        tally = _Tally(ServiceContext(app, self._queues), raises)
        # Schedules tick only in `advance`, so that what a test finds does not depend on the time of day.
        services = [make for make in (*BUILTIN_SERVICES, *app.services) if make is not ScheduleService]
        async with containing_exits(), lifespan as state:
            engine = Engine(
                app, config, state, Health(), (), threads=threads, services=[*services, lambda _: tally]
            )
            async with engine.started():
                while tally.error is None and await engine.run_one_task():
                    if tally.error is None and tally.ran > limit:
                        raise UsageError(
                            f"tasks are still due after {limit} runs: end their loop, or raise limit="
                        )
        return tally


def _config(queues: _Queues, strict: bool) -> WorkerConfig:
    return WorkerConfig(
        id=_WORKER,
        concurrency=1,
        weights=weights_of(queues, strict=strict),
        strict=strict,
        shutdown_timeout=0,
        burst=True,
        max_tasks=None,
        in_test_kit=True,
    )


class _Tally(Service):
    """Counts a drain's runs, and keeps the error that ends it. A task that a limit holds back has not run."""

    def __init__(self, context: ServiceContext, raises: bool) -> None:
        super().__init__(context)
        self._raises = raises
        self._passed_gates = False
        self.ran = 0
        self.error: BaseException | None = None

    def gates(self, route: Route) -> Sequence[AsyncMiddleware]:
        return [self._last_gate]

    async def _last_gate(self, task: Task, call_next: CallNext) -> Any:
        self._passed_gates = True
        return await call_next(task)

    def on_attempt_ended(self, attempt: Attempt) -> None:
        self.ran += self._passed_gates or attempt.error is not None
        self._passed_gates = False
        # pytest's own outcomes and Ctrl-C are no Exceptions, and must always get through.
        if self._raises or not isinstance(attempt.error, Exception):
            self.error = attempt.error

    def count_or_raise(self) -> int:
        if self.error is not None:
            raise self.error
        return self.ran


def _json_or_bytes(payload: bytes) -> Any:
    try:
        return msgspec.json.decode(payload)
    except encoding.DECODE_ERRORS:
        return payload
