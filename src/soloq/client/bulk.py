"""Enqueue a stream of tasks in chunks. While Redis stores one chunk, the next is prepared."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from functools import cached_property
from queue import SimpleQueue
from threading import Thread, main_thread
from time import sleep
from typing import Any

from soloq.client.batching import LARGEST_CALL
from soloq.client.handle import TaskHandle
from soloq.client.prepare import EnqueueHook, checked, handle_for, run_enqueue_hooks
from soloq.errors import OutcomeUnknownError, UsageError
from soloq.model import validation
from soloq.model.options import TaskOptions
from soloq.model.task import Task
from soloq.model.unique import Unique
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.ids import new_ids
from soloq.store.operations.enqueue import EnqueueConflict, PreparedTask, enqueue, prepare_task
from soloq.store.store import Store

# Lets the sending thread send before this one takes the GIL back. It saves a quarter of the time.
_HEAD_START = 0.0001
_MOST_SPREAD = 20


class _Chunk:
    def __init__(self, store: Store, tasks: list[Task]) -> None:
        self._store = store
        self._pairs = [
            (task, prepare_task(store, task, id)) for task, id in zip(tasks, new_ids(), strict=False)
        ]
        by_queue: defaultdict[str, list[PreparedTask]] = defaultdict(list)
        for task, prepared in self._pairs:
            by_queue[task.options.queue].append(prepared)
        self._calls = [
            (queue, enqueue(store, queue, prepared_tasks[start : start + MAX_BATCH]))
            for queue, prepared_tasks in by_queue.items()
            for start in range(0, len(prepared_tasks), MAX_BATCH)
        ]
        self.conflicts: defaultdict[str, deque[EnqueueConflict | None]] = defaultdict(deque)

    def send(self) -> Operation[None]:
        for queue, call in self._calls:
            conflicts = yield from call
            self.conflicts[queue] += conflicts

    @cached_property
    def handles(self) -> list[TaskHandle[Any]]:
        store, conflicts = self._store, self.conflicts
        return [
            handle_for(store, task, prepared, conflicts[task.options.queue].popleft())
            for task, prepared in self._pairs
        ]


class _SendingThread:
    """Sends one chunk at a time. Not an executor, whose locks an interrupt can leave held."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._operations: SimpleQueue[tuple[Context, Operation[None]] | None] = SimpleQueue()
        self._errors: SimpleQueue[BaseException | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._busy = False

    def send(self, operation: Operation[None]) -> None:
        self.wait()
        if self._thread is None:
            if not main_thread().is_alive():
                # No thread can start once the interpreter has begun to exit.
                self._store.run(operation)
                return
            self._thread = Thread(target=self._serve, name="soloq-bulk", daemon=True)
            self._thread.start()
        self._operations.put((copy_context(), operation))
        self._busy = True
        sleep(_HEAD_START)

    def wait(self) -> None:
        if self._busy:
            self._busy = False
            if (error := self._errors.get()) is not None:
                raise error

    def stop(self) -> None:
        """The thread ends after the chunk that it is sending."""
        self._operations.put(None)

    def _serve(self) -> None:
        for context, operation in iter(self._operations.get, None):
            try:
                context.run(self._store.run, operation)
            except BaseException as error:
                self._errors.put(error)
            else:
                self._errors.put(None)


class Bulk:
    """One chunk is in flight at a time, so the order holds."""

    def __init__(
        self, store: Store, enqueue_hooks: list[EnqueueHook], max_payload: int, options: TaskOptions
    ) -> None:
        self._store = store
        self._enqueue_hooks = enqueue_hooks
        self._max_payload = max_payload
        self._options = options
        self._buffer: list[Task] = []
        self._size = 0
        self._most = MAX_BATCH
        self._in_doubt = 0
        self._sent: deque[_Chunk] = deque()
        self._handles: list[TaskHandle[Any]] = []

    def run(self, tasks: Iterable[Task]) -> list[TaskHandle[Any]]:
        if isinstance(tasks, AsyncIterable) and not isinstance(tasks, Iterable):
            raise UsageError("enqueue_many cannot read an async iterable: await aenqueue_many instead")
        self._check(tasks)
        sending = _SendingThread(self._store)
        with self._noting_progress_on_error(), ExitStack() as cleanup:
            # Twice, as an interrupt may strike the first.
            cleanup.callback(sending.stop)
            try:
                for operation in self._full_chunks(tasks):
                    # Enqueue hooks may read the caller's thread-local state.
                    (self._store.run if self._enqueue_hooks else sending.send)(operation)
                last = self._take_chunk()
            finally:
                sending.stop()
                sending.wait()
            self._store.run(last)
        return self._collect()

    async def arun(self, tasks: Iterable[Task] | AsyncIterable[Task]) -> list[TaskHandle[Any]]:
        self._check(tasks)
        sending: asyncio.Task[None] | None = None

        async def send(operation: Operation[None]) -> None:
            nonlocal sending
            if sending is not None:
                await sending
            sending = asyncio.create_task(self._store.arun(operation))
            await asyncio.sleep(0)

        with self._noting_progress_on_error():
            try:
                if isinstance(tasks, AsyncIterable):
                    async for task in tasks:
                        for operation in self._full_chunks([task]):
                            await send(operation)
                else:
                    for operation in self._full_chunks(tasks):
                        await send(operation)
                await send(self._take_chunk())
            finally:
                if sending is not None:
                    await sending
        return self._collect()

    def _check(self, tasks: object) -> None:
        if not isinstance(tasks, Iterable | AsyncIterable):
            raise UsageError(
                f"expected an iterable of tasks, not {validation.brief(tasks)}: use enqueue for one"
            )
        if isinstance(tasks, Sequence) and len(tasks) > 1:
            for task in tasks:
                unique = (task := checked(task, self._options, self._max_payload)).options.unique
                if task.origin is None and isinstance(unique, Unique) and unique.by:
                    task.unique_key()

    def _full_chunks(self, tasks: Iterable[Task]) -> Iterator[Operation[None]]:
        for task in tasks:
            task = checked(task, self._options, self._max_payload)
            if self._buffer and self._size + len(task.payload) > LARGEST_CALL:
                yield self._take_chunk()
            self._buffer.append(task)
            self._size += len(task.payload)
            if len(self._buffer) >= self._most or self._size >= LARGEST_CALL:
                yield self._take_chunk()

    def _take_chunk(self) -> Operation[None]:
        tasks, self._buffer, self._size = self._buffer, [], 0
        # Each queue needs a call of its own, so a stream that spreads over many uses larger chunks.
        self._most = MAX_BATCH * min(len({task.options.queue for task in tasks}), _MOST_SPREAD)
        self._collect()
        # Enqueue hooks may replace the tasks, so they run before the chunk is built.
        return self._send(tasks, None if self._enqueue_hooks else _Chunk(self._store, tasks))

    def _send(self, tasks: list[Task], chunk: _Chunk | None) -> Operation[None]:
        if not tasks:
            return
        with run_enqueue_hooks(self._enqueue_hooks, tasks) as batch:
            chunk = chunk or _Chunk(self._store, batch.tasks)
            try:
                yield from chunk.send()
            except Exception as error:
                self._in_doubt = (
                    len(tasks) if chunk.conflicts or isinstance(error, OutcomeUnknownError) else 0
                )
                raise
            self._sent.append(chunk)
            if self._enqueue_hooks:
                batch.handles = chunk.handles

    def _collect(self) -> list[TaskHandle[Any]]:
        """Handles are made here, and not between two chunks, where Redis would wait for them."""
        while self._sent:
            self._handles += self._sent.popleft().handles
        return self._handles

    @contextmanager
    def _noting_progress_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.handles = self._collect()  # type: ignore[attr-defined]
            error.add_note(f"The first {len(self._handles)} tasks were enqueued: see the error's .handles.")
            if self._in_doubt:
                error.add_note(f"Some of the next {self._in_doubt} may have been enqueued too.")
            raise
