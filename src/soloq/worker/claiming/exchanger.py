"""Keep the worker's slots full: settle what has finished and claim more, in as few calls as possible."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic

from soloq.errors import StoreError, StoreUnavailableError
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.connection.session import Sender
from soloq.store.constants import MAX_BATCH
from soloq.store.operations import leases
from soloq.store.operations.exchange import Exchanged, exchange
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.store import Store
from soloq.worker.background import Background, Health
from soloq.worker.claiming.memory_guard import MemoryGuard
from soloq.worker.claiming.queues import Queue, Queues
from soloq.worker.config import WorkerConfig
from soloq.worker.execution.attempt import Attempt, Stop, WorkerContext, attempts_of
from soloq.worker.execution.outcomes import add_result

log = logging.getLogger("soloq.worker")

# With two exchanges in flight, Python and Redis work at the same time.
_MAX_EXCHANGE_LOOPS = 2
# Handing a small batch to a thread and back costs more than that overlap gains.
_FEWEST_THREADS_SPLIT = 20
REST_SECONDS = 0.5


class ExchangeRequest:
    """One exchange. It owns the slots of the attempts that it settles, and `reserved` free ones."""

    __slots__ = ("finished", "queue", "reserved", "sender", "sent_at", "stands_by", "wakes", "wanted")

    def __init__(self, queue: Queue, finished: list[Attempt], wanted: int, sender: Sender) -> None:
        self.queue = queue
        self.finished = finished
        self.wanted = wanted
        self.reserved = max(0, wanted - len(finished))
        self.wakes = queue.wakes
        self.sender = sender
        self.sent_at = 0.0
        self.stands_by = False
        sender.number += 1


class Exchanger:
    """`start` gets each batch of claimed attempts, and `on_archived` each attempt that archived its task."""

    def __init__(
        self,
        store: Store,
        config: WorkerConfig,
        queues: Queues,
        held: set[Attempt],
        worker_context: WorkerContext,
        background: Background,
        health: Health,
        changed: asyncio.Event,
        *,
        start: Callable[[Sequence[Attempt]], None],
        on_archived: Callable[[Attempt], None],
        uses_threads: bool,
        with_pending_since: bool,
        limited_types: Sequence[str],
    ) -> None:
        self._store = store
        self._worker_id = config.id
        self._queues = queues
        self._worker_context = worker_context
        self._background = background
        self._health = health
        self._changed = changed
        self._start = start
        self._on_archived = on_archived
        self._with_pending_since = with_pending_since
        self._lease = config.lease
        self._limited_types = limited_types
        self._concurrency = self._free = concurrency = config.concurrency
        is_split = concurrency >= _FEWEST_THREADS_SPLIT or not uses_threads
        self._batch = min(MAX_BATCH, -(-concurrency // _MAX_EXCHANGE_LOOPS) if is_split else concurrency)
        self._memory = MemoryGuard(store)
        self._waiting_for_room: set[Attempt] = set()
        self._unsettled: deque[Queue] = deque()
        self._senders: list[Sender] = []
        self._exchange_loops = 0
        self._requests: set[ExchangeRequest] = set()
        self.held = held
        """Every attempt from its claim until its settlement is confirmed."""
        self.allowance = 0.0
        """How many more tasks it may claim."""
        self.claimed = 0

    @property
    def is_idle(self) -> bool:
        return self._free == self._concurrency and not self._exchange_loops and not self._waiting_for_room

    @property
    def may_claim(self) -> bool:
        return self._free > 0 and self.allowance > 0

    def finished(self) -> set[Attempt]:
        """The attempts that have ended and wait to be settled. Safe from any thread."""
        lists = [queue.finished for queue in list(self._queues.by_name.values())]
        lists += [request.finished for request in list(self._requests)]
        lists.append(list(self._waiting_for_room))
        return {attempt for attempts in lists for attempt in list(attempts)}

    def queues_in_use(self) -> set[Queue]:
        by_name = self._queues.by_name
        return {request.queue for request in self._requests} | {
            by_name[attempt.claim.queue] for attempt in self.held
        }

    def wake(self, queue: Queue) -> None:
        self._queues.mark_ready(queue)
        self.start_exchange_loop()

    def withhold_slots(self, count: int) -> None:
        """Claim that many fewer tasks at once, until a negative `count` gives the slots back."""
        self._free -= count
        if count < 0:
            self.start_exchange_loop()
            self._changed.set()

    def finish(self, attempt: Attempt) -> None:
        queue = self._queues.by_name[attempt.claim.queue]
        if not queue.finished:
            self._unsettled.append(queue)
        queue.finished.append(attempt)
        if self._exchange_loops < _MAX_EXCHANGE_LOOPS:
            self.start_exchange_loop()

    def start_exchange_loop(self) -> None:
        if self._exchange_loops < _MAX_EXCHANGE_LOOPS and (self._unsettled or self.may_claim):
            self._exchange_loops += 1
            self._background.spawn(self._exchange_loop())

    async def claim_next(self, queue: Queue, wait: float, *, stands_by: bool) -> Exchanged | None:
        """Hold a slot for up to `wait` seconds, and start the first task that comes. None if Redis failed."""
        request = self._new_request(queue, [], 1)
        request.stands_by = stands_by
        exchanged = await self._take(request, wait)
        if exchanged and exchanged.more:
            self.start_exchange_loop()
        return exchanged

    def _new_request(self, queue: Queue, finished: list[Attempt], wanted: int) -> ExchangeRequest:
        wanted = int(max(0, min(wanted, self._batch, self.allowance)))
        request = ExchangeRequest(queue, finished, wanted, self._senders.pop() if self._senders else Sender())
        self._requests.add(request)
        self._free -= request.reserved
        self.allowance -= wanted
        return request

    def _next_request(self) -> ExchangeRequest | None:
        best = self._queues.next()
        while self._unsettled:
            queue = self._unsettled.popleft()
            if queue.failing or not queue.finished:
                continue
            finished, queue.finished = queue.finished[: self._batch], queue.finished[self._batch :]
            if queue.finished:
                self._unsettled.append(queue)
            # Even a queue that seems empty is asked: settling can release a follow-up.
            return self._new_request(
                queue, finished, self._free + len(finished) if best in (queue, None) else 0
            )
        if best is not None and self.may_claim:
            return self._new_request(best, [], self._free)
        return None

    async def _exchange_loop(self) -> None:
        try:
            while request := self._next_request():
                if self._free > 0 and request.wanted == self._batch:
                    self.start_exchange_loop()
                await self._take(request)
                if len(request.queue.finished) < self._batch:
                    # Lets the attempts just started run, so that the quick ones join the next exchange.
                    await asyncio.sleep(0)
        finally:
            self._exchange_loops -= 1
            if self.is_idle:
                self._changed.set()

    async def _send(self, request: ExchangeRequest, wanted: int, wait: float = 0) -> Exchanged:
        clock = self._store.session.clock
        messages: dict[bytes, bytes] = {}
        while True:
            request.sent_at, offset = monotonic(), clock.offset_us
            exchanged = await self._store.arun(
                exchange(
                    self._store,
                    request.queue.name,
                    self._worker_id,
                    request.finished,
                    wanted,
                    sender=request.sender,
                    wait=wait,
                    stands_by=request.stands_by,
                    with_pending_since=self._with_pending_since,
                    keeps_values=True,
                    lease=self._lease.seconds,
                    limited_types=self._limited_types,
                    confirms=bool(messages),
                )
            )
            if messages:
                exchanged = exchanged._replace(messages=[messages[id] for id in exchanged.ids])
            is_fresh = monotonic() - request.sent_at < self._lease.stale_after and offset == clock.offset_us
            if not exchanged.ids or (is_fresh and not exchanged.unconfirmed):
                return exchanged
            # Sending the call again confirms its claims and renews their leases, without their bytes.
            messages = dict(zip(exchanged.ids, exchanged.messages, strict=True))
            wanted, wait = 0, 0

    async def _take(self, request: ExchangeRequest, wait: float = 0) -> Exchanged | None:
        """Send one exchange, and start the attempts that it claims. None if Redis failed."""
        try:
            if self._memory.postponing or [attempt for attempt in request.finished if attempt.outcome]:
                checking = self._memory.check(request.queue.name, request.finished)
                if without_room := await self._store.arun(checking):
                    self._wait_for_room(request, without_room)
            exchanged = await self._send(request, request.wanted, wait)
        except StoreError as error:
            self._health.failed(error)
            self._resend(request, pause=REST_SECONDS, unsent=isinstance(error, StoreUnavailableError))
            return None
        except asyncio.CancelledError:
            if wait:
                self._resend(request, pause=0, unsent=False)
            raise
        self._apply(request, exchanged)
        return exchanged

    def _wait_for_room(self, request: ExchangeRequest, attempts: list[Attempt]) -> None:
        """Hold results until Redis has room. They keep their leases, and free their slots for other tasks."""
        if self._worker_context.out_of_time:
            # Running these again is better than having Redis evict others.
            for attempt in attempts:
                attempt.result = None
                if attempt.outcome and attempt.outcome.kind == "complete":
                    attempt.outcome = AttemptOutcome("requeue")
            return
        self._waiting_for_room.update(attempts)
        request.finished = [attempt for attempt in request.finished if attempt not in self._waiting_for_room]
        request.reserved += len(attempts)
        self._background.spawn(self._finish_later(attempts))

    async def _finish_later(self, attempts: list[Attempt]) -> None:
        await asyncio.sleep(REST_SECONDS)
        self._free -= len(attempts)
        for attempt in attempts:
            self.finish(attempt)
        self._waiting_for_room.difference_update(attempts)

    def _resend(self, request: ExchangeRequest, *, pause: float, unsent: bool) -> None:
        """Resend an exchange in the background, so that a failing queue does not delay the others."""
        if unsent and not request.finished:
            self._release(request, 0)
            self._queues.mark_idle(request.queue, paused=False)
        else:
            request.queue.failing += 1
            self._background.spawn(self._persist(request, pause))

    async def _persist(self, request: ExchangeRequest, pause: float) -> None:
        """Resend a failed exchange until Redis answers."""
        while True:
            await asyncio.sleep(pause)
            try:
                # Under the same number this gets the first call's claims, if it made any.
                exchanged = await self._send(request, 0)
                break
            except StoreError as error:
                self._health.failed(error)
                pause = REST_SECONDS
        request.queue.failing -= 1
        if request.queue.finished:
            self._unsettled.append(request.queue)
        self._apply(request, exchanged)
        self.start_exchange_loop()

    def _release(self, request: ExchangeRequest, claimed: int) -> None:
        self._free += request.reserved + len(request.finished) - claimed
        self.allowance += request.wanted - claimed
        self.claimed += claimed
        self._senders.append(request.sender)
        self._requests.remove(request)
        if self._free == self._concurrency:
            self._changed.set()

    def _apply(self, request: ExchangeRequest, exchanged: Exchanged) -> None:
        queue = request.queue
        if exchanged.settled < len(request.finished):
            if exchanged.wants_result:
                add_result(request.finished[exchanged.settled])
            queue.finished[:0] = request.finished[exchanged.settled :]
            request.finished = request.finished[: exchanged.settled]
            self._unsettled.append(queue)
        self._release(request, len(exchanged.ids))
        self.held.difference_update(request.finished)
        if exchanged.more:
            self._queues.mark_ready(queue)
        elif queue.wakes == request.wakes:
            self._queues.mark_idle(queue, paused=bool(exchanged.paused))
        for index in exchanged.lost:
            log.warning(
                "task %r lost its lease, so its outcome was not stored", request.finished[index - 1].id
            )
        for index in exchanged.archived:
            self._on_archived(request.finished[index - 1])
        for orphan_id in exchanged.orphan_ids:
            log.warning(
                "dropped id %r from queue %r: there is no pending task with this id", orphan_id, queue.name
            )
        if exchanged.ids:
            self._queues.charge(queue, len(exchanged.ids))
            attempts = attempts_of(exchanged, queue.name, self._worker_context, request.sent_at)
            self.held.update(attempts)
            if self._worker_context.stopping:
                for attempt in attempts:
                    attempt.tell_to_stop(Stop.SHUTDOWN)
            elif queue.name in self._memory.postponing:
                attempts = [attempt for attempt in attempts if not self._postpone(attempt)]
            self._start(attempts)

    def _postpone(self, attempt: Attempt) -> bool:
        if not self._memory.postpones(attempt):
            return False
        # It does not count towards `max_tasks`.
        self.allowance += 1
        self.claimed -= 1
        self.finish(attempt)
        return True

    async def renew_claims_in_transit(self) -> None:
        """A large task may take longer to arrive than its lease lasts. Until then only Redis can name it."""
        long_ago = monotonic() - self._lease.seconds / 5
        for name in {
            each.queue.name for each in self._requests if each.wanted and 0 < each.sent_at < long_ago
        }:
            renewal = leases.by_owner(self._store, name, self._worker_id, ends=False)
            await self._store.arun(fail_fast(self._store, renewal))
