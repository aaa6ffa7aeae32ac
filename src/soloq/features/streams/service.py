"""Store the events that a worker's attempts emit. Threads do it, so a blocked event loop holds none back."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from soloq.errors import StoreError
from soloq.features.streams import store as streams
from soloq.features.streams import values
from soloq.store.constants import MAX_BATCH, MAX_BATCH_BYTES, STREAM_MAX_BYTES, STREAM_MAX_EVENTS
from soloq.store.operations.fail_fast import fail_fast
from soloq.worker.execution.attempt import Attempt
from soloq.worker.service import Service, ServiceContext

_IDLE_EXIT = 10.0
_AFTER_ERROR = 0.25
_LONGEST_BLOCK = 1.0
_DONE = frozenset({"stored", "lost"})


class StreamService(Service):
    """Has a writer for each queue whose tasks are emitting, so a shard that is down holds up no other."""

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self.loop = asyncio.get_running_loop()
        self.lock = threading.Lock()
        self.writers: dict[str, _Writer] = {}
        self.is_closed = False

    def emit(self, attempt: Attempt, value: Any) -> None:
        """Safe from any thread."""
        event = values.encode(value)
        with self.lock:
            if attempt.ended or self.is_closed:
                return
            if not isinstance(unsent := attempt.emitted, _Unsent):
                unsent = attempt.emitted = _Unsent(self, attempt)
            if (writer := self.writers.get(attempt.queue)) is None:
                writer = self.writers[attempt.queue] = _Writer(self, attempt.queue)
                threading.Thread(target=writer.run, name="soloq-streams", daemon=True).start()
            writer.add(unsent, event)

    async def close(self) -> None:
        with self.lock:
            self.is_closed = True
            for writer in self.writers.values():
                writer.has_work.notify()


class _Unsent:
    """One attempt's events that Redis has not confirmed."""

    def __init__(self, service: StreamService, attempt: Attempt) -> None:
        self.service = service
        self.attempt = attempt
        self.events: deque[bytes] = deque()
        self.size = 0
        self.first = 0
        """How many came before `events`."""
        self.waiter: asyncio.Event | None = None

    @property
    def is_full(self) -> bool:
        return len(self.events) > STREAM_MAX_EVENTS or self.size > STREAM_MAX_BYTES

    def drop(self, count: int) -> None:
        for _ in range(count):
            self.size -= len(self.events.popleft())
            self.first += 1

    async def stored(self) -> None:
        """For an attempt that has ended. Its events must be in before it gives up its lease."""
        with self.service.lock:
            self.attempt.emitted = None
            writer = self.service.writers.get(self.attempt.queue)
            if writer is None or self not in writer.waiting:
                return
            self.waiter = asyncio.Event()
        await self.waiter.wait()

    def wake_waiter(self) -> None:
        if self.waiter is not None:
            with suppress(RuntimeError):
                self.service.loop.call_soon_threadsafe(self.waiter.set)


class _Writer:
    """The service's lock guards all of it. Events that come during one call to Redis share the next."""

    def __init__(self, service: StreamService, queue: str) -> None:
        self._service = service
        self._context = service.context
        self._store = service.context.app.client.store
        self._queue = queue
        self._is_stalled = False
        self._has_room = threading.Condition(service.lock)
        self.has_work = threading.Condition(service.lock)
        self.waiting: dict[_Unsent, None] = {}

    def add(self, unsent: _Unsent, event: bytes) -> None:
        unsent.events.append(event)
        unsent.size += len(event)
        if not self.waiting:
            self.has_work.notify()
        self.waiting[unsent] = None
        # A tight loop is slowed to Redis's pace. In an outage the oldest go, as they would from the stream.
        while unsent.is_full:
            if self._is_stalled:
                unsent.drop(1)
            else:
                self._is_stalled = not self._has_room.wait(_LONGEST_BLOCK)

    def run(self) -> None:
        try:
            while batches := self._next_batches():
                if not self._write(batches):
                    with self.has_work:
                        self.has_work.wait(_AFTER_ERROR)
        except BaseException as error:
            self._service.loop.call_soon_threadsafe(self._context.on_crash, error)

    def _next_batches(self) -> dict[_Unsent, streams.Batch]:
        """Nothing if the thread is to end."""
        with self.has_work:
            self.has_work.wait_for(lambda: self.waiting or self._service.is_closed, _IDLE_EXIT)
            if not self.waiting or self._service.is_closed:
                del self._service.writers[self._queue]
                return {}
            batches, count, size = {}, 0, 0
            for unsent in self.waiting:
                events = []
                for event in unsent.events:
                    events.append(event)
                    count, size = count + 1, size + len(event)
                    if count >= MAX_BATCH or size >= MAX_BATCH_BYTES:
                        break
                attempt = unsent.attempt
                batches[unsent] = streams.Batch(attempt.raw_id, attempt.token, unsent.first, events)
                if count >= MAX_BATCH or size >= MAX_BATCH_BYTES:
                    break
            return batches

    def _write(self, batches: dict[_Unsent, streams.Batch]) -> bool:
        """Returns whether Redis took them all."""
        store, verdicts, run_queues = self._store, ["later"] * len(batches), list[str]()
        try:
            verdicts, run_queues = store.run(
                streams.write(store, self._queue, self._context.worker_id, list(batches.values()))
            )
        except StoreError as error:
            self._context.health.failed(error)
        for run_queue in run_queues:
            try:
                store.run(fail_fast(store, streams.relay(store, self._queue, run_queue)))
            except StoreError as error:
                # The workers of the run's queue relay them too.
                self._context.health.failed(error)
        self._confirm(batches, verdicts)
        return _DONE.issuperset(verdicts)

    def _confirm(self, batches: dict[_Unsent, streams.Batch], verdicts: list[str]) -> None:
        with self._has_room:
            for (unsent, batch), verdict in zip(batches.items(), verdicts, strict=True):
                # A full Redis needs its tasks settled. The next batch is then empty, and marks the gap.
                if verdict == "lost" or (verdict == "full" and unsent.attempt.ended):
                    unsent.drop(len(unsent.events))
                elif verdict == "stored":
                    unsent.drop(batch.first + len(batch.events) - unsent.first)
                # To the back, so that a busy attempt cannot hold up the others.
                del self.waiting[unsent]
                if unsent.events or verdict not in _DONE:
                    self.waiting[unsent] = None
                else:
                    unsent.wake_waiter()
            if _DONE.issuperset(verdicts):
                self._is_stalled = False
                self._has_room.notify_all()
