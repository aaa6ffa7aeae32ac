"""Inspect and run an isolated app's tasks in a test."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import product
from math import inf
from typing import Any, TypeAlias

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
from soloq.model import validation
from soloq.model.task import Task
from soloq.model.validation import Duration
from soloq.store.connection.operation import Operation
from soloq.store.operations import maintenance, time_travel
from soloq.testing.inline import run_inline
from soloq.testing.stubs import NOT_GIVEN, Stub, Stubs, json_or_bytes
from soloq.testing.ticks import TravellingScheduler, advance_through_ticks
from soloq.testing.timers import next_timer, store_time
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
# Due times are rounded up to a millisecond.
_ROUNDING = 0.001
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
        self._stubs = Stubs(app)

    def stub(
        self,
        task: object,
        function: Callable[..., Any] | None = None,
        /,
        *,
        returns: Any = NOT_GIVEN,
        raises: BaseException | type[BaseException] | None = None,
    ) -> Stub:
        """Run something else in place of a task's code, until the test ends. By default it returns None.

        Args:
            task: A task function, a workflow, a Django task, or the type of a raw task.
            function: A `def` or `async def` that takes the task's arguments, or a raw task's `Task`. Its
                errors are retried as the task's own would be.
            returns: The result of every call.
            raises: The error of every call. The task is archived at once, and a drain does not raise it.
        """
        self._stubs.add(task, stub := Stub(function, returns, raises))
        return stub

    def enqueued(self, function: object = None) -> list[Call]:
        """List the tasks that wait to run. Pending ones come first.

        Args:
            function: Only the calls of this task function, Django task or type. By default, all.
        """
        type = None if function is None else type_of(function)
        read: Callable[[bytes], Mapping[str, Any] | bytes]
        read = function.definition.read_arguments if isinstance(function, Enqueuer) else json_or_bytes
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
        seconds = validation.seconds("advance", by) + _ROUNDING
        if schedules:
            # The caller may be inside a loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, advance_through_ticks(self.app, seconds)).result()
        else:
            self._store.run(time_travel.advance(self._store, seconds))
        self._store.run(self._maintain())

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
        _refuse_in_a_loop("drain")
        config = _config(queues, strict)
        return run_inline(lambda threads: self._drain(config, threads, raises, limit)).count_or_raise()

    async def adrain(
        self, *, raises: bool = True, limit: int = 10_000, queues: _Queues = "*", strict: bool = False
    ) -> int:
        """Like `drain`, in the running loop. As in a worker, `def` handlers run on another thread."""
        return (await self._drain(_config(queues, strict), None, raises, limit)).count_or_raise()

    def run_for(
        self,
        duration: Duration,
        *,
        schedules: bool = False,
        raises: bool = True,
        limit: int = 10_000,
        queues: _Queues = "*",
        strict: bool = False,
    ) -> int:
        """Let time pass, and drain at each timer on the way. Returns how many tasks ran.

        Args:
            duration: Seconds, or a timedelta.
            schedules: As for `advance`.
            raises: As for `drain`. The clock then stays at the time of the error.
            limit: As for `drain`, but for the whole duration.
            queues: As for `drain`.
            strict: As for `drain`.
        """
        _refuse_in_a_loop("run_for")
        seconds, config = validation.seconds("run_for's duration", duration), _config(queues, strict)
        tally = run_inline(lambda threads: self._drain(config, threads, raises, limit, seconds, schedules))
        return tally.count_or_raise()

    async def arun_for(
        self,
        duration: Duration,
        *,
        schedules: bool = False,
        raises: bool = True,
        limit: int = 10_000,
        queues: _Queues = "*",
        strict: bool = False,
    ) -> int:
        """Like `run_for`, in the running loop."""
        seconds, config = validation.seconds("run_for's duration", duration), _config(queues, strict)
        return (await self._drain(config, None, raises, limit, seconds, schedules)).count_or_raise()

    def _queues(self) -> list[str]:
        return self._store.run(maintenance.queue_names(self._store))

    async def _drain(
        self,
        config: WorkerConfig,
        threads: Threads | None,
        raises: bool,
        limit: int,
        seconds: float = 0,
        schedules: bool = False,
    ) -> _Tally:
        app = self.app
        lifespan = entered(app.lifespan, app) if self._state is RUN_LIFESPAN else nullcontext(self._state)
        tally = _Tally(ServiceContext(app, self._queues), raises, self._stubs)
        # Schedules tick only on request, so that what a test finds does not depend on the time of day.
        services = [make for make in (*BUILTIN_SERVICES, *app.services) if make is not ScheduleService]
        async with containing_exits(), lifespan as state:
            engine = Engine(
                app, config, state, Health(), (), threads=threads, services=[*services, lambda _: tally]
            )
            async with engine.started(), aclosing(self._timers(seconds, schedules)) as timers:
                async for _ in timers:
                    while tally.error is None and await engine.run_one_task():
                        if tally.error is None and tally.ran > limit:
                            raise UsageError(
                                f"tasks are still due after {limit} runs: end their loop, or raise limit="
                            )
                    if tally.error is not None:
                        break
        return tally

    async def _timers(self, seconds: float, schedules: bool) -> AsyncGenerator[None, None]:
        """Yields now, and then at each timer until `seconds` have passed. It moves the clock to each."""
        store, ticks = self._store, TravellingScheduler(self.app) if schedules else None
        while True:
            tick = await ticks.take_due_ticks() if ticks else inf
            yield
            if seconds <= 0:
                return
            wait = min(await store.arun(next_timer(self.app)), tick - store_time(store))
            step = min(max(wait, 0), seconds)
            # A timer is rounded up, which must not add up and push the last one past the end.
            seconds -= max(step - _ROUNDING, _ROUNDING)
            await store.arun(time_travel.advance(store, step + _ROUNDING))
            await store.arun(self._maintain())

    def _maintain(self) -> Operation[None]:
        for queue in (yield from maintenance.queue_names(self._store)):
            yield from maintenance.run_maintenance(self._store, queue, force=True)

    def close(self) -> None:
        """Remove the stubs. `isolated` calls this at the end of its block."""
        self._stubs.close()


def _refuse_in_a_loop(method: str) -> None:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise UsageError(f"{method}() cannot run inside an event loop: use `await a{method}()`")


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

    def __init__(self, context: ServiceContext, raises: bool, stubs: Stubs) -> None:
        super().__init__(context)
        self._stubs = stubs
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
        if not isinstance(attempt.error, Exception) or (
            self._raises and not self._stubs.raised(attempt.error)
        ):
            self.error = attempt.error

    def count_or_raise(self) -> int:
        if self.error is not None:
            raise self.error
        return self.ran
