"""Keep the worker's slots full: settle what has finished and claim more, in as few calls as possible."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from math import ceil
from time import monotonic

from soloq.errors import StoreError, StoreUnavailableError
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.connection.session import Sender
from soloq.store.constants import MAX_BATCH
from soloq.store.operations import leases
from soloq.store.operations.exchange import UNSTARTED, Call, Exchanged, exchange
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.store import Store
from soloq.worker.background import Background, Health
from soloq.worker.claiming.ahead import Pace, Waiting
from soloq.worker.claiming.claim_order import ClaimOrder
from soloq.worker.claiming.memory_guard import MemoryGuard
from soloq.worker.claiming.queues import Queue, Queues
from soloq.worker.config import WorkerConfig, peak_memory
from soloq.worker.execution.attempt import Attempt, Stop, WorkerContext, attempts_of
from soloq.worker.execution.outcomes import add_result

log = logging.getLogger("soloq.worker")

# With two exchanges in flight, Python and Redis work at the same time. A third keeps the network busy too.
_LOOPS, _LOOPS_AHEAD = 2, 3
REST_SECONDS = 0.5


class ExchangeRequest:
    """One exchange. It has the room of the attempts that it settles, and `reserved` more.

    Unless it claims ahead, it also keeps a slot for each task that it wants, so that they start at once.
    """

    ahead: Call | None = None
    blocks = False
    claimed_at = 0.0
    """For `ClaimOrder`."""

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
        with_pending_since: bool,
        limited_types: Sequence[str],
        claim_order: ClaimOrder | None,
    ) -> None:
        self._store = store
        self._worker_id = config.id
        self._max_tasks, self._max_memory = config.max_tasks, config.max_memory
        self._is_too_large = False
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
        self._claim_order = claim_order
        self._concurrency = concurrency = config.concurrency
        self._free = concurrency
        """Room for claims. An attempt takes it until it is settled, so claiming ahead makes it negative."""
        self._slots = concurrency
        """How many more attempts may run."""
        self._passed_slot: set[Attempt] = set()
        self._is_starting = False
        self._claims_ahead = not config.in_test_kit
        self._pace = Pace()
        self._waiting = Waiting(store, config.id, self._give_back)
        self._batch = 1
        """The most attempts that one exchange settles, or claims."""
        self._memory = MemoryGuard(store)
        self._waiting_for_room: set[Attempt] = set()
        self._unsettled: deque[Queue] = deque()
        self._senders: list[Sender] = []
        self._exchange_loops, self._most_loops = 0, _LOOPS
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
    def is_spent(self) -> bool:
        """Whether it has reached `max_tasks` or `max_memory`."""
        return self._is_too_large or self.claimed == self._max_tasks

    @property
    def may_claim(self) -> bool:
        return self._free > 0 and self._slots > 0 and self.allowance > 0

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
        self._slots -= count
        if count < 0:
            self._start_waiting()
            self.start_exchange_loop()
            self._changed.set()

    def stop_claiming(self) -> None:
        self.allowance = float("-inf")
        self._waiting.close()

    def pass_slot(self, attempt: Attempt) -> Attempt | None:
        """For a thread whose attempt has just succeeded: the next one, which needs no pass of the loop."""
        if self._waiting.attempts and self._slots >= 0 and (following := self._waiting.take()):
            self._passed_slot.add(attempt)
            return following
        return None

    def finish(self, attempt: Attempt) -> None:
        """For each attempt that was started."""
        self._pace.note_end(attempt)
        self._settle_soon(attempt)
        if attempt in self._passed_slot:
            self._passed_slot.remove(attempt)
            return
        self._slots += 1
        if not self._is_starting and self._waiting.attempts:
            self._start_waiting()

    def _start_waiting(self) -> None:
        # A handler that never waits ends inside `_start`, and must not start the next by recursion.
        self._is_starting = True
        try:
            while self._slots > 0 and (attempt := self._waiting.take()):
                self._slots -= 1
                self._start((attempt,))
        finally:
            self._is_starting = False

    def _give_back(self, attempts: Sequence[Attempt]) -> None:
        self._pace.pause()
        for attempt in attempts:
            attempt.ended, attempt.outcome = True, UNSTARTED
            self._settle_unstarted(attempt)

    def _settle_unstarted(self, attempt: Attempt) -> None:
        # It does not count towards `max_tasks`.
        self.allowance += 1
        self.claimed -= 1
        self._settle_soon(attempt)

    def _settle_soon(self, attempt: Attempt) -> None:
        queue = self._queues.by_name[attempt.claim.queue]
        if not queue.finished:
            self._unsettled.append(queue)
        queue.finished.append(attempt)
        self.start_exchange_loop()

    def start_exchange_loop(self) -> None:
        if self._exchange_loops < self._most_loops and (self._unsettled or self.may_claim):
            self._exchange_loops += 1
            self._background.spawn(self._exchange_loop())

    async def claim_next(self, queue: Queue, wait: float, *, stands_by: bool) -> Exchanged | None:
        """Hold a slot for up to `wait` seconds, and start the first task that comes. None if Redis failed."""
        request = self._new_request(queue, [], 1)
        request.blocks, request.stands_by = True, stands_by
        exchanged = await self._take(request, wait)
        if exchanged and exchanged.more:
            self.start_exchange_loop()
        return exchanged

    def _new_request(
        self, queue: Queue, finished: list[Attempt], wanted: int, ahead: int = 0
    ) -> ExchangeRequest:
        most = self._batch if ahead else min(self._batch, self._slots)
        wanted = int(max(0, min(wanted + ahead, most, self.allowance)))
        request = ExchangeRequest(queue, finished, wanted, self._senders.pop() if self._senders else Sender())
        if ahead and wanted:
            request.ahead = Call(queue.name, request.sender.id, request.sender.number)
            self._waiting.expect(request.ahead)
        else:
            self._slots -= wanted
        self._requests.add(request)
        self._free -= request.reserved
        self.allowance -= wanted
        return request

    def _check_memory(self, limit: int) -> None:
        if (used := peak_memory()) > limit:
            log.warning(
                "the process has used %.0f MB, past its limit of %.0f MB, so it finishes its tasks and ends",
                *(used / 1e6, limit / 1e6),
            )
            self._is_too_large = True
            self.stop_claiming()

    def _may_claim_ahead(self) -> bool:
        # A worker with one slot keeps the queue's exact order, and two replies can overtake each other.
        may_overtake = self._waiting.is_giving_back or (self._concurrency == 1 and self._requests)
        return not may_overtake and not self._memory.postponing

    def _next_request(self) -> ExchangeRequest | None:
        # Only after a task, or a limit that the app's imports pass would let none ever run.
        if self._max_memory and self._unsettled and not self._is_too_large:
            self._check_memory(self._max_memory)
        best = self._queues.next()
        ahead = self._pace.ahead if best is not None and self._may_claim_ahead() else 0
        self._batch = min(MAX_BATCH, ceil((self._concurrency + ahead) / self._most_loops))
        while self._unsettled:
            queue = self._unsettled.popleft()
            if queue.failing or not queue.finished:
                continue
            finished, queue.finished = queue.finished[: self._batch], queue.finished[self._batch :]
            if queue.finished:
                self._unsettled.append(queue)
            # Even a queue that seems empty is asked: settling can release a follow-up.
            if best in (queue, None):
                return self._new_request(queue, finished, self._free + len(finished), ahead)
            return self._new_request(queue, finished, 0)
        if best is not None and self._free + ahead > 0 and self.allowance > 0 and (ahead or self._slots > 0):
            return self._new_request(best, [], self._free, ahead)
        return None

    async def _exchange_loop(self) -> None:
        try:
            while self._exchange_loops <= self._most_loops and (request := self._next_request()):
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
                    quick_types=self._pace.quick_types if request.ahead else None,
                    confirms=bool(messages),
                )
            )
            if messages:
                exchanged = exchanged._replace(messages=[messages[id] for id in exchanged.ids])
            is_fresh = monotonic() - request.sent_at < self._lease.stale_after and offset == clock.offset_us
            if not exchanged.ids or is_fresh:
                return exchanged
            # Sending the call again shows which claims still hold, and renews their leases.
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
        if not wait and self._claims_ahead:
            self._pace.note_reply(request.sent_at)
        try:
            if self._claim_order:
                await self._claim_order.wait_for_turn(request, exchanged, self._requests)
        finally:
            # The replies of exchanges with limits would only wait for each other.
            has_limits = request.claimed_at and exchanged.more
            self._most_loops = 1 if has_limits else _LOOPS_AHEAD if self._pace.ahead else _LOOPS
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
            self._settle_soon(attempt)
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
        if not request.ahead:
            self._slots += request.wanted - claimed
        self.allowance += request.wanted - claimed
        self.claimed += claimed
        self._senders.append(request.sender)
        self._requests.remove(request)
        if self._claim_order:
            self._claim_order.notify()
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
            if (lost := request.finished[index - 1]).outcome is not UNSTARTED:
                log.warning("task %r lost its lease, so its outcome was not stored", lost.id)
        for index in exchanged.archived:
            self._on_archived(request.finished[index - 1])
        for orphan_id in exchanged.orphan_ids:
            log.warning(
                "dropped id %r from queue %r: there is no pending task with this id", orphan_id, queue.name
            )
        attempts: list[Attempt] = []
        if exchanged.ids:
            self._queues.charge(queue, len(exchanged.ids))
            attempts = attempts_of(exchanged, queue.name, self._worker_context, request.sent_at)
            self.held.update(attempts)
        if request.ahead:
            if not self._waiting.add(request.ahead, attempts):
                self._give_back(attempts[::-1])
            elif exchanged.more and len(attempts) < request.wanted:
                # The next task must not wait, so it needs an exchange that keeps slots.
                self._pace.pause()
        elif attempts:
            if self._worker_context.stopping:
                for attempt in attempts:
                    attempt.tell_to_stop(Stop.SHUTDOWN)
            elif queue.name in self._memory.postponing:
                attempts = [attempt for attempt in attempts if not self._postpone(attempt)]
            self._start(attempts)
        if self._waiting.attempts:
            self._start_waiting()

    def _postpone(self, attempt: Attempt) -> bool:
        if not self._memory.postpones(attempt):
            return False
        self._slots += 1
        self._settle_unstarted(attempt)
        return True

    async def renew_claims_in_transit(self) -> None:
        """A large task may take longer to arrive than its lease lasts. Until then only Redis can name it."""
        long_ago = monotonic() - self._lease.seconds / 5
        for name in {
            each.queue.name for each in self._requests if each.wanted and 0 < each.sent_at < long_ago
        }:
            renewal = leases.by_owner(self._store, name, self._worker_id, ends=False)
            await self._store.arun(fail_fast(self._store, renewal))
