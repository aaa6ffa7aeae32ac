"""`Worker`, which runs an app's tasks in this process."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Self, get_args

from soloq.app.app import App
from soloq.app.lifespan import entered
from soloq.errors import StoreError, UsageError
from soloq.model import validation
from soloq.model.validation import Duration
from soloq.store.connection.server_checks import check_server, record_format
from soloq.store.constants import LEASE_SECONDS
from soloq.store.ids import new_id
from soloq.worker.background import Health
from soloq.worker.claiming.queues import weights_of
from soloq.worker.config import WorkerConfig, checked_concurrency
from soloq.worker.engine import Engine
from soloq.worker.event_loop import LoopKind, containing_exits, new_loop, run_and_close, run_beside
from soloq.worker.execution.attempt import Attempt
from soloq.worker.execution.threads import MainThread
from soloq.worker.lease_terms import LeaseTerms, checked_lease
from soloq.worker.signals import handling_signals

log = logging.getLogger("soloq.worker")


class Worker:
    """Runs an app's tasks in this process.

    `run()` blocks until the worker stops, and `async with` runs it in your own event loop. A worker can be
    started only once. In production, `soloq worker` runs it under a supervisor.

    Args:
        app: The app whose tasks it runs.
        concurrency: How many tasks run at once, 10 by default. Each running `def` handler has a thread.
        queues: The queues to serve: names, or names with weights. "tenant:*" matches many. By default, those
            that the app uses.
        strict: Always take from the queue with the highest weight that has tasks. By default, queues are
            served in proportion to their weights.
        shutdown_timeout: How long running tasks get to finish, before they are stopped and put back.
        lease: How long the tasks of a dead worker wait to run again. Those that hold a uniqueness key or a
            permit wait three times as long.
        burst: Stop once no task is pending or running here.
        max_tasks: Stop after this many attempts.
        max_memory: Stop, once the running tasks have finished, when the process has used this many bytes.
        id: The worker's id in the list of servers. By default, a random UUID.
        loop: The event loop that `run()` creates. "asyncio" is slower: use it for code that fails on uvloop.
        main_thread: Call `def` handlers on the main thread, one at a time, for code that needs it.
    """

    def __init__(
        self,
        app: App,
        concurrency: int | None = None,
        queues: Mapping[str, int] | Iterable[str] | None = None,
        *,
        strict: bool = False,
        shutdown_timeout: Duration = 25,
        lease: Duration = LEASE_SECONDS,
        burst: bool = False,
        max_tasks: int | None = None,
        max_memory: int | None = None,
        id: str | None = None,
        loop: LoopKind = "uvloop",
        main_thread: bool = False,
    ) -> None:
        if not isinstance(app, App):
            raise UsageError(f"Worker needs an App, not {validation.brief(app)}")
        if loop not in get_args(LoopKind):
            raise UsageError(f"loop= is 'uvloop' or 'asyncio', not {validation.brief(loop)}")
        self.app = app
        self._loop_kind = loop
        self._needs_main_thread = main_thread
        self.config = WorkerConfig(
            id=new_id() if id is None else validation.name("id", id),
            concurrency=checked_concurrency(concurrency, main_thread=main_thread),
            weights={} if queues is None else weights_of(queues, strict=strict),
            strict=strict,
            shutdown_timeout=validation.seconds("shutdown_timeout", shutdown_timeout),
            lease=LeaseTerms(checked_lease("lease", lease)),
            burst=burst,
            max_tasks=None if max_tasks is None else validation.count("max_tasks", max_tasks, least=1),
            max_memory=(
                None
                if max_memory is None
                else validation.count("max_memory", max_memory, least=10**7, most=2**60)
            ),
        )
        self.observers: list[Callable[[Attempt], None]] = []
        """Functions to call on the event loop as each attempt ends. Add them before the start."""
        self.spent = False
        """Whether it has returned because of `max_tasks` or `max_memory`."""
        self.health = Health()
        self.engine: Engine | None = None
        """The working parts, while it serves."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._orders: list[Callable[[Engine], None]] = []
        app.import_tasks()

    def run(self) -> None:
        """Serve until stopped. In the main thread TERM and INT stop it, and TSTP quiets it, as in Asynq."""
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise UsageError(
                "run() cannot be called inside an event loop: use `await worker.serve()` or `async with`"
            )
        with handling_signals(stop=self.stop, quiet=self.quiet):
            self.serve_on_new_loop()

    def serve_on_new_loop(self, *, on_started: Callable[[], object] = lambda: None) -> None:
        """Like `run`, for a caller that handles signals itself. `on_started` is as for `serve`."""
        if self._needs_main_thread and threading.current_thread() is not threading.main_thread():
            raise UsageError("a Worker with main_thread=True must be run from the main thread")
        loop = new_loop(self._loop_kind)
        if self._needs_main_thread:
            main_thread = MainThread(loop)
            run_beside(main_thread, loop, self._serve(on_started, main_thread))
        else:
            run_and_close(loop, self._serve(on_started))

    def stop(self) -> None:
        """Stop taking tasks, and exit once running ones finish or are put back. Call again not to wait."""
        self._order(Engine.stop)

    def quiet(self) -> None:
        """Stop taking tasks, but stay alive until stopped. Like `stop`, it is safe from any thread."""
        self._order(Engine.quiet)

    def _order(self, order: Callable[[Engine], None]) -> None:
        self._orders.append(order)
        if self._loop is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._follow_orders)

    def _follow_orders(self) -> None:
        if self._checking is not None and Engine.stop in self._orders:
            self._checking.cancel()
        while self.engine is not None and self._orders:
            self._orders.pop(0)(self.engine)

    async def serve(self, *, on_started: Callable[[], object] = lambda: None) -> None:
        """Serve in the running loop until stopped. Cancelling it stops the running tasks at once.

        `on_started` is called on the loop just before the first claim.
        """
        if self._needs_main_thread:
            raise UsageError("main_thread=True needs Worker.run(): in your own loop, the main thread is busy")
        async with containing_exits():
            await self._serve(on_started)

    async def _serve(self, on_started: Callable[[], object], threads: MainThread | None = None) -> None:
        if self._loop is not None:
            raise UsageError("a Worker can be started only once: create a new one")
        self._loop = asyncio.get_running_loop()
        named = dict.fromkeys(self.app.queues(), 1)
        self.config.weights = self.config.weights or named
        # A task of its own, so that a stop need not wait for a Redis that is away.
        self._checking = asyncio.create_task(self._check_server())
        self._follow_orders()
        try:
            await asyncio.wait([self._checking])
        finally:
            self._checking.cancel()
        if self._checking.cancelled():
            return
        self._checking.result()
        async with entered(self.app.lifespan, self.app) as state:
            self.engine = engine = Engine(
                self.app, self.config, state, self.health, self.observers, threads=threads
            )
            started = time.monotonic()
            try:
                self._follow_orders()
                await engine.serve(partial(self._announce_start, on_started))
            finally:
                self.engine = None
                self.spent = engine.exchanger.is_spent
                log.info("worker stopped after %.0f s", time.monotonic() - started)

    def _announce_start(self, on_started: Callable[[], object]) -> None:
        on_started()
        store, config = self.app.client.store, self.config
        log.info(
            "worker serves %s at %s, %d at a time, with the id %s",
            ", ".join(config.weights),
            store.link.name,
            config.concurrency,
            config.id,
        )
        if not (self.app.routes.patterns() or self.app.aggregators):
            log.warning(
                "this app has no tasks or handlers, so every task will be put back. Point the worker at a "
                "module that imports those that define them."
            )
        self._started.set()

    async def _check_server(self) -> None:
        store = self.app.client.store
        for finding in await store.arun(check_server(store)):
            if finding.level == "error":
                raise StoreError(finding.text)
            if finding.level == "warning":
                log.warning("%s", finding.text)
        await store.arun(record_format(store))

    async def __aenter__(self) -> Self:
        self._serving = serving = asyncio.create_task(self.serve())
        serving.add_done_callback(lambda _: self._started.set())
        try:
            await self._started.wait()
        except BaseException:
            serving.cancel()
            raise
        if serving.done():
            await serving
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._serving is not None
        if not self.config.burst:
            self.stop()
        await self._serving
