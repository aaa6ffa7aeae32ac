"""Send concurrent enqueues in one call to Redis. A single enqueue is sent at once."""

from __future__ import annotations

import asyncio
import contextvars
import copy
from bisect import bisect_right
from collections.abc import Awaitable, Iterable
from functools import partial
from itertools import accumulate, islice
from operator import itemgetter
from time import monotonic

from soloq.errors import OutcomeUnknownError, StoreError, StoreUnavailableError
from soloq.store.connection.combiner import Combiner
from soloq.store.constants import MAX_BATCH
from soloq.store.operations.enqueue import EnqueueConflict, PreparedTask, enqueue
from soloq.store.store import Store

LARGEST_CALL = 4 * 1024 * 1024
"""The most bytes of tasks in one call, unless a single task is larger."""
# Nobody waits behind a call that is already this slow, so each keeps its own time limit.
_JOINABLE_FOR = 0.5
_SMALLEST_SPLIT = 16

_Answer = asyncio.Future[EnqueueConflict | None]
_OUT_OF_TIME = (StoreUnavailableError, OutcomeUnknownError)
"""After a call has used up its time limit, so have the enqueues that wait behind it."""


def _how_many_fit(prepared_tasks: Iterable[PreparedTask]) -> int:
    sizes = accumulate(map(len, map(itemgetter(2), islice(prepared_tasks, MAX_BATCH))))
    return max(bisect_right(list(sizes), LARGEST_CALL), 1)


class _QueueBacklog:
    """The calls in flight to one queue, and the enqueues that wait behind them."""

    def __init__(self) -> None:
        self.sent_at = monotonic()
        self.calls = 1
        self.sending = 0
        self.waiting: list[tuple[PreparedTask, _Answer]] = []

    def take(self, most: int) -> list[tuple[PreparedTask, _Answer]]:
        most = _how_many_fit(map(itemgetter(0), self.waiting[:most]))
        taken, self.waiting = self.waiting[:most], self.waiting[most:]
        self.sent_at = monotonic()
        return taken

    def abandon(self, error: BaseException) -> None:
        if isinstance(error, _OUT_OF_TIME):
            for _, answer in self.waiting:
                if not answer.done():
                    answer.set_exception(_error_for_unsent(error))
            self.waiting = []


def _error_for_unsent(error: BaseException) -> BaseException:
    if isinstance(error, StoreUnavailableError):
        return copy.copy(error)
    return StoreUnavailableError("Redis does not answer, so this task was not sent. Check the server.")


def _error_for_same_call(error: BaseException | None) -> BaseException:
    if isinstance(error, StoreError):
        return copy.copy(error)
    return OutcomeUnknownError(f"the request that was sending this task was interrupted by {error!r}")


class ThreadBatcher:
    """Batches the enqueues of threads. One thread sends for all that are waiting."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._combiner = Combiner(
            self._send, _error_for_same_call, width=1, patience=_JOINABLE_FOR, fit=_how_many_fit
        )
        self._sends_alone = False

    def enqueue(self, queue: str, prepared: PreparedTask) -> EnqueueConflict | None:
        if self._sends_alone or self._combiner.senders:
            return self._combiner.run(queue, prepared)
        # A program with one caller at a time has nothing to combine.
        try:
            self._sends_alone = True
            return self._store.run(enqueue(self._store, queue, [prepared]))[0]
        finally:
            self._sends_alone = False

    def _send(self, queue: str, prepared_tasks: list[PreparedTask]) -> list[EnqueueConflict | None]:
        try:
            return self._store.run(enqueue(self._store, queue, prepared_tasks))
        except _OUT_OF_TIME as error:
            self._combiner.fail_waiting(queue, partial(_error_for_unsent, error))
            raise


class LoopBatcher:
    """Batches an event loop's enqueues. Two calls may be in flight, so Python and Redis overlap."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._backlogs: dict[tuple[asyncio.AbstractEventLoop, str], _QueueBacklog] = {}
        self._senders: set[asyncio.Task[None]] = set()

    def enqueue(self, queue: str, prepared: PreparedTask) -> Awaitable[EnqueueConflict | None]:
        """Await it at once."""
        loop = asyncio.get_running_loop()
        backlog = self._backlogs.get((loop, queue))
        if backlog is not None and monotonic() - backlog.sent_at <= _JOINABLE_FOR:
            answer = loop.create_future()
            backlog.waiting.append((prepared, answer))
            if backlog.calls < 2:
                self._add_sender(loop, queue, backlog)
            return answer
        return self._send_alone(loop, queue, prepared)

    async def _send_alone(
        self, loop: asyncio.AbstractEventLoop, queue: str, prepared: PreparedTask
    ) -> EnqueueConflict | None:
        backlog = self._backlogs[loop, queue] = _QueueBacklog()
        try:
            return (await self._store.arun(enqueue(self._store, queue, [prepared])))[0]
        except StoreError as error:
            backlog.abandon(error)
            raise
        finally:
            if backlog.waiting:
                self._add_sender(loop, queue, backlog)
            self._call_ended(loop, queue, backlog)

    def _add_sender(self, loop: asyncio.AbstractEventLoop, queue: str, backlog: _QueueBacklog) -> None:
        backlog.calls += 1
        sender = loop.create_task(self._send_backlog(loop, queue, backlog), context=contextvars.Context())
        self._senders.add(sender)
        sender.add_done_callback(self._senders.discard)

    def _call_ended(self, loop: asyncio.AbstractEventLoop, queue: str, backlog: _QueueBacklog) -> None:
        backlog.calls -= 1
        if not backlog.calls and self._backlogs.get((loop, queue)) is backlog:
            del self._backlogs[loop, queue]

    async def _send_backlog(
        self, loop: asyncio.AbstractEventLoop, queue: str, backlog: _QueueBacklog
    ) -> None:
        try:
            while backlog.waiting:
                half = (len(backlog.waiting) + backlog.sending + 1) // 2
                taken = backlog.take(min(MAX_BATCH, max(half, _SMALLEST_SPLIT)))
                if batch := [pair for pair in taken if not pair[1].cancelled()]:
                    await self._send(queue, backlog, batch)
                    # Let the callers that just got an answer enqueue again, so that they join the next call.
                    await asyncio.sleep(0)
        finally:
            self._call_ended(loop, queue, backlog)

    async def _send(
        self, queue: str, backlog: _QueueBacklog, batch: list[tuple[PreparedTask, _Answer]]
    ) -> None:
        backlog.sending += len(batch)
        try:
            conflicts = await self._store.arun(
                enqueue(self._store, queue, [prepared for prepared, _ in batch])
            )
        except BaseException as error:
            for _, answer in batch:
                if not answer.done():
                    answer.set_exception(_error_for_same_call(error))
            backlog.abandon(error)
            if not isinstance(error, StoreError):
                raise
        else:
            for (_, answer), conflict in zip(batch, conflicts, strict=True):
                if not answer.done():
                    answer.set_result(conflict)
        finally:
            backlog.sending -= len(batch)
