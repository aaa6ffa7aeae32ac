"""Carry outcomes from the queues of steps to the queues of their runs, and do the jobs that scripts leave."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import msgspec

from soloq.app.routes import Route
from soloq.errors import StoreError
from soloq.features.workflows import jobs as run_jobs
from soloq.features.workflows import step_delivery
from soloq.features.workflows.bodies import Bodies, watch_bodies
from soloq.features.workflows.cycles import break_cycles
from soloq.features.workflows.driver import Driver
from soloq.store.operations.polling import poll_queues
from soloq.worker.background import Background, wait_for_event
from soloq.worker.service import Service, ServiceContext

_POLLED_KEYS = "watches", "untold", "run_jobs", "step_queues", "runs:live", "runs:failed", "runs:completed"
# Go servers announce nothing, so a queue is polled: often while its steps are ending, and then once a second.
_FIRST_POLL, _LAST_POLL = 0.02, 1.0
_read_announcement = msgspec.msgpack.Decoder(tuple[str, str, str]).decode


class _Carrier:
    """Serves the runs of one queue from one queue of steps, which may be the same."""

    def __init__(self) -> None:
        self.woken = asyncio.Event()
        self.pause = _LAST_POLL


class WorkflowService(Service):
    """It does nothing in a worker whose app has no workflow."""

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self._store = context.app.client.store
        self._background = Background(context.on_crash)
        self._carriers: dict[tuple[str, str], _Carrier] = {}
        self._in_use: dict[str, set[str]] = {}
        self._bodies = Bodies(in_test_kit=context.in_test_kit)
        self._tick = asyncio.Event()
        self._is_running = False

    def adapt(self, route: Route) -> Route:
        if route.workflow is None:
            return route
        driver = Driver(self.context.app.client, self._bodies, route.call, route.workflow.retries)
        return replace(route, call=driver.wake)

    async def start(self) -> None:
        if self.context.app.has_workflows:
            watch_bodies()

    async def run(self) -> None:
        if not self.context.app.has_workflows:
            return
        stop_listening, self._is_running = self._listen(), True
        try:
            while True:
                try:
                    for queue in await self._queues_with_runs(patient=False):
                        self._carry_soon(queue, queue)
                except StoreError as error:
                    self.context.health.failed(error)
                await wait_for_event(self._tick, _LAST_POLL)
        finally:
            self._is_running = False
            stop_listening()
            for task in self._background.tasks:
                task.cancel()

    async def close(self) -> None:
        self._bodies.close()
        await self._background.cancel()

    def on_clock_moved(self) -> None:
        self._tick.set()

    async def before_drain(self) -> None:
        # Otherwise a run that was cancelled would still have its steps in other queues run.
        await self.run_due()

    async def run_due(self) -> None:
        found = self.context.app.has_workflows
        while found:
            found = False
            for queue in await self._queues_with_runs(patient=True):
                had_jobs, others = await self._do_jobs(queue, at_once=True)
                found |= had_jobs
                for other in (queue, *others):
                    found |= await self._carry(queue, other, at_once=True)

    def _listen(self) -> Callable[[], None]:
        loop = asyncio.get_running_loop()

        def on_message(message: bytes | None) -> None:
            with suppress(msgspec.DecodeError, RuntimeError):
                if message is None:
                    loop.call_soon_threadsafe(self._tick.set)
                else:
                    loop.call_soon_threadsafe(self._on_announcement, *_read_announcement(message))

        return self._store.session.subscriber.listen(self._store.global_key("workflows"), on_message)

    def _on_announcement(self, run_queue: str, queue: str, kind: str) -> None:
        if self._is_running and run_queue in self.context.queue_names():
            carrier = self._carry_soon(run_queue, queue, wakes=kind == "ready")
            carrier.pause = _FIRST_POLL

    async def _queues_with_runs(self, *, patient: bool) -> list[str]:
        found = await self._store.arun(
            poll_queues(self._store, self.context.queue_names(), patient=patient, key_names=_POLLED_KEYS)
        )
        return [queue for queue, has_runs in found.items() if has_runs]

    def _carry_soon(self, run_queue: str, queue: str, *, wakes: bool = True) -> _Carrier:
        if (carrier := self._carriers.get((run_queue, queue))) is None:
            carrier = self._carriers[run_queue, queue] = _Carrier()
            self._background.spawn(self._keep_carrying(run_queue, queue, carrier))
        if wakes:
            carrier.woken.set()
        return carrier

    async def _keep_carrying(self, run_queue: str, queue: str, carrier: _Carrier) -> None:
        """Each pair of queues has a task of its own, so that a shard that is down holds up no other."""
        try:
            while carrier.woken.is_set() or carrier.pause < _LAST_POLL:
                await wait_for_event(carrier.woken, carrier.pause)
                carrier.pause *= 1.5
                if queue == run_queue:
                    for other in (await self._do_jobs(queue, at_once=False))[1]:
                        self._carry_soon(queue, other)
                if await self._carry(run_queue, queue, at_once=False):
                    carrier.pause = _FIRST_POLL
        except StoreError as error:
            self.context.health.failed(error)
        finally:
            del self._carriers[run_queue, queue]

    async def _carry(self, run_queue: str, queue: str, *, at_once: bool) -> bool:
        """Until there is nothing left. Returns whether there was anything."""
        store, found_any = self._store, False
        delivered: list[bytes] = []
        while True:
            collected = await store.arun(
                step_delivery.collect(
                    store, run_queue, queue, self.context.worker_id, delivered, at_once=at_once
                )
            )
            if collected.in_use and queue != run_queue:
                self._in_use.setdefault(run_queue, set()).add(queue)
            if collected.outcomes:
                await store.arun(step_delivery.deliver(store, run_queue, collected.outcomes))
            elif not collected.found:
                return found_any
            delivered, found_any = collected.names, True

    async def _do_jobs(self, queue: str, *, at_once: bool) -> tuple[bool, list[str]]:
        """Returns whether there were any, and the other queues in which this one's runs have steps."""
        store = self._store
        done: list[bytes] = []
        while True:
            in_use = list(self._in_use.pop(queue, ()))
            jobs, others = await store.arun(run_jobs.take(store, queue, done, in_use, at_once=at_once))
            if not jobs:
                return bool(done), others
            for job in jobs.values():
                if job.kind != "cycle":
                    await store.arun(run_jobs.release(store, queue, job))
                else:
                    await store.arun(break_cycles(store, queue, job.subject))
            done = list(jobs)
