"""Wires a worker's parts together, and starts and stops them in order."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

from soloq.app.app import App
from soloq.errors import StoreError
from soloq.store.operations.heartbeat import Order
from soloq.worker.background import Background, Health, wait_for_event
from soloq.worker.builtin_services import BUILTIN_SERVICES, StreamService
from soloq.worker.claiming.claim_order import ClaimOrder
from soloq.worker.claiming.exchanger import Exchanger
from soloq.worker.claiming.queues import Queues
from soloq.worker.config import WorkerConfig
from soloq.worker.execution.attempt import Attempt, Stop, WorkerContext, ended_elsewhere
from soloq.worker.execution.executor_tracking import tracking_executor_calls
from soloq.worker.execution.hooks import Hooks
from soloq.worker.execution.runner import Runner
from soloq.worker.execution.threads import MainThread, Threads
from soloq.worker.lease_terms import types_with_permits
from soloq.worker.maintenance.lease_service import LeaseService
from soloq.worker.maintenance.queue_maintainer import QueueMaintainer
from soloq.worker.service import Service, ServiceContext, ServiceFactory, Status

log = logging.getLogger("soloq.worker")

# A drain of the test kit polls all its queues before each task, or with this many queues, every few tasks.
_POLLED_FOR_EACH_TASK = 16


class Engine:
    def __init__(
        self,
        app: App,
        config: WorkerConfig,
        state: Any,
        health: Health,
        observers: Sequence[Callable[[Attempt], None]],
        *,
        threads: Threads | None = None,
        services: Sequence[ServiceFactory] | None = None,
    ) -> None:
        """`threads` runs `def` handlers. `services` replaces the built-in ones and the app's."""
        self.app = app
        self.config = config
        self.store = app.client.store
        self.health = health
        self.loop = asyncio.get_running_loop()
        self.status: Status = "active"
        self.queues = queues = Queues(config.weights, strict=config.strict)
        self._stop_at: float | None = None
        self._crash: BaseException | None = None
        self._changed = asyncio.Event()
        """Set whenever the worker may have become idle."""
        self._intake = Background(self._on_crash)
        """Background tasks that end when the worker goes quiet."""
        self._work = Background(self._on_crash)
        """Background tasks that run until the last task is settled."""

        context = ServiceContext(
            app,
            lambda: list(queues.by_name),
            config.id,
            health,
            self._on_archived,
            self._on_crash,
            config.in_test_kit,
        )
        held: set[Attempt] = set()
        config.on_order = config.on_order or self._obey
        leases = LeaseService(context, config, queues, held)
        streams = StreamService(context)
        self.worker_context = WorkerContext(
            app.client.max_payload, leases.reporter.report, state, config.lease, streams.emit
        )
        services = (*BUILTIN_SERVICES, *app.services) if services is None else services
        self._features = [make(context) for make in services]
        self._observers: list[Callable[[Attempt], None]] = [
            service.on_attempt_ended
            for service in self._features
            if type(service).on_attempt_ended is not Service.on_attempt_ended
        ]
        self._observers += observers
        self._threads = threads or Threads(self.loop)
        # A slow hook must not keep a claimed task from the main thread.
        self._hook_threads = Threads(self.loop) if isinstance(threads, MainThread) else self._threads
        self.exchanger = Exchanger(
            self.store,
            config,
            queues,
            held,
            self.worker_context,
            self._work,
            health,
            self._changed,
            # The runner and the hooks call the exchanger in turn, so it has to be made before them.
            start=lambda attempts: self._runner.start(attempts),
            on_archived=lambda attempt: self._hooks.archived(attempt),
            with_pending_since=bool(observers),
            limited_types=types_with_permits(app),
            claim_order=ClaimOrder.of(app),
        )
        self._hooks: Hooks = Hooks(
            app,
            self._work,
            self._hook_threads.run,
            at_once=config.concurrency,
            withhold_slots=self.exchanger.withhold_slots,
            on_done=self._changed.set,
        )
        self._runner: Runner = Runner(
            app,
            self._work,
            self._threads,
            self._hooks,
            self._features,
            self._observe if self._observers else self.exchanger.finish,
            self.exchanger.pass_slot,
            enforces_timeouts=not config.in_test_kit,
        )
        self._maintainer = QueueMaintainer(context, queues, self.exchanger, leases.renewer, config)
        self._services: list[Service] = [
            *([] if config.in_test_kit else [leases]),
            self._maintainer,
            streams,
            *self._features,
        ]
        """They start in this order, and close in the reverse."""

    @property
    def hooks_running(self) -> int:
        return self._hooks.unfinished

    def quiet(self) -> None:
        self._stop_claiming("stopped" if self.status == "active" else self.status)

    def stop(self) -> None:
        self._stop_at = monotonic() + (self.config.shutdown_timeout if self._stop_at is None else 0)
        self.worker_context.stopping = True
        self._stop_claiming("closed")

    def _obey(self, order: Order) -> None:
        def stop_once() -> None:
            if self.status != "closed":
                self.stop()

        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self.quiet if order == "quiet" else stop_once)

    def _stop_claiming(self, status: Status) -> None:
        self.exchanger.stop_claiming()
        for task in self._intake.tasks:
            task.cancel()
        self._changed.set()
        if status != self.status:
            self.status = status
            for service in self._services:
                service.on_status_changed(status)

    async def serve(self, on_started: Callable[[], None]) -> None:
        async with self.started():
            if self.status == "active":
                self._intake.spawn(self._take_in())
            on_started()
            await self._until_done()

    async def run_one_task(self) -> bool:
        """In place of `serve`: take one task through its settlement and hooks. False if none is due."""
        polls_every = 1 if self.config.strict else 1 + len(self.queues.by_name) // _POLLED_FOR_EACH_TASK
        if self.exchanger.claimed % polls_every == 0 or self.queues.next() is None:
            await self._maintainer.run_due()
        if not self.exchanger.claimed:
            for service in self._features:
                await service.before_drain()
        if self.queues.next() is None and await self._nothing_left() and not self._maintainer.has_work_due:
            return False
        self.exchanger.allowance = 1
        self.exchanger.start_exchange_loop()
        while self.status == "active" and not self._is_drained():
            await wait_for_event(self._changed, 1)
        self.exchanger.allowance = 0
        return self.status == "active"

    @asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        """Start the services. On the way out, finish or put back what is running, and close them."""
        async with AsyncExitStack() as cleanup:
            # These run from the last to the first.
            cleanup.callback(self.store.session.subscriber.close)
            for threads in {self._threads, self._hook_threads}:
                cleanup.callback(threads.close)
            cleanup.callback(self._runner.close)
            cleanup.enter_context(tracking_executor_calls(self.loop))
            for service in self._services:
                cleanup.push_async_callback(service.close)
            cleanup.push_async_callback(self._work.cancel)
            cleanup.push_async_callback(self._drain)
            clock = self.store.session.clock
            on_clock_moved = partial(self.loop.call_soon_threadsafe, self._on_clock_moved)
            cleanup.callback(clock.listeners.discard, on_clock_moved)
            try:
                for service in self._services:
                    await service.start()
                clock.listeners.add(on_clock_moved)
                yield
            except BaseException:
                self._stop_at = monotonic()
                raise
        if self._crash is not None:
            raise self._crash

    async def _take_in(self) -> None:
        # Every queue is checked before the first claim, so that priority holds from the start.
        with suppress(StoreError):
            await self._maintainer.run_due()
        self.exchanger.allowance += self.config.max_tasks or float("inf")
        self._changed.set()
        self.exchanger.start_exchange_loop()
        for service in self._services:
            self._intake.spawn(service.run())

    def _on_clock_moved(self) -> None:
        if self.status == "active":
            for service in self._services:
                service.on_clock_moved()

    async def _until_done(self) -> None:
        exchanger = self.exchanger
        ends_by_itself = self.config.burst or self.config.max_tasks or self.config.max_memory
        while self._stop_at is None:
            await wait_for_event(self._changed, 60)
            if not ends_by_itself or not exchanger.is_idle or self._stop_at is not None:
                continue
            if exchanger.is_spent:
                return
            if self.config.burst and (self.status != "active" or await self._nothing_left()):
                return

    async def _nothing_left(self) -> bool:
        claimed = self.exchanger.claimed
        for service in self._features:
            try:
                await service.run_due()
            except StoreError as error:
                self.health.failed(error)
        await self._maintainer.run_due()
        self._changed.set()
        is_idle = self.exchanger.is_idle and self.exchanger.claimed == claimed and self.queues.next() is None
        return is_idle and not await self._maintainer.await_unreached()

    async def _drain(self) -> None:
        if self.status != "closed":
            stop_at = self._stop_at
            self.stop()
            self._stop_at = stop_at or self._stop_at
        await self._intake.cancel()
        exchanger = self.exchanger
        if running := sum(bool(attempt.route) and not attempt.ended for attempt in exchanger.held):
            log.info("waiting up to %g s for %d running tasks", self.config.shutdown_timeout, running)
        while not self._is_drained() and (left := (self._stop_at or 0) - monotonic()) > 0:
            await wait_for_event(self._changed, left)
        self.worker_context.out_of_time = True
        for attempt in list(exchanger.held):
            attempt.tell_to_stop(Stop.SHUTDOWN)
        give_up_at, hooks_left = monotonic() + self.store.link.timeout, self.hooks_running
        while not self._is_drained():
            await wait_for_event(self._changed, 1)
            # A task is put back only once its code has stopped. Until then it keeps its lease.
            if any(not attempt.ended for attempt in exchanger.held) or self.hooks_running < hooks_left:
                give_up_at = monotonic() + self.store.link.timeout
            elif monotonic() > give_up_at:
                break
            hooks_left = self.hooks_running
        if exchanger.held:
            log.warning(
                "could not store the outcomes of %d tasks; they are recovered when their leases expire",
                len(exchanger.held),
            )
        if self.hooks_running:
            log.warning("gave up waiting for the on_archive hooks of %d tasks", self.hooks_running)

    def _is_drained(self) -> bool:
        exchanger = self.exchanger
        nothing_to_lose = not exchanger.held and self.health.error is not None
        return (exchanger.is_idle or nothing_to_lose) and not self.hooks_running

    def _observe(self, attempt: Attempt) -> None:
        self.exchanger.finish(attempt)
        for observer in self._observers:
            observer(attempt)

    def _on_archived(self, queue: str, id: bytes, message: bytes, error: Exception) -> None:
        attempt = ended_elsewhere(self.worker_context, queue, id, message)
        attempt.error = error
        self._hooks.archived(attempt)

    def _on_crash(self, error: BaseException) -> None:
        log.critical("the worker stops after an internal error", exc_info=error)
        self._crash = self._crash or error
        self.stop()
