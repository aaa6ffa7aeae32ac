"""Claim quick tasks before a slot is free, so that handlers and Redis work at the same time.

`Pace` decides how many. `Waiting` keeps them until they start, or gives them back to Redis.
"""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from time import monotonic

from soloq.errors import StoreError
from soloq.store.messages import deadline_of
from soloq.store.operations.exchange import UNSTARTED, Call, Finished, claims_of, settle_all
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.store import Store
from soloq.worker.execution.attempt import Attempt, Claim

LONGEST_WAIT = 0.05
"""A task that has not started this long after the request for it was sent goes back to its queue."""

# A type is quick once this many of its attempts in a row have each ended within this time.
_QUICK_RUNS, _QUICK = 16, 0.025
_MOST_TYPES = 256
# At most this many tasks are claimed ahead, and this many seconds of work.
_MOST_TASKS, _MOST_WORK = 500, 0.015
_MEASURE_EVERY = 0.01
_LONGEST_PAUSE = 1.0
_NEGLIGIBLE_WAIT = 0.001


class Pace:
    """Measures how fast attempts end and how long an exchange takes. Use it from the event loop only."""

    def __init__(self) -> None:
        self.ahead = 0
        """How many tasks the worker may hold beyond its concurrency."""
        self.quick_types: list[str] = []
        self._quick_runs: dict[str, int] = {}
        self._ended = 0
        self._rate = self._round_trip = self._measured_at = self._paused_until = 0.0
        self._pause = _MEASURE_EVERY

    def note_end(self, attempt: Attempt) -> None:
        self._ended += 1
        type = attempt.message.type
        if monotonic() - attempt.claim.local_time < _QUICK:
            self._quick_runs[type] = self._quick_runs.get(type, 0) + 1
        elif self._quick_runs.pop(type, 0) and type in self.quick_types:
            self.quick_types = [other for other in self.quick_types if other != type]

    def note_reply(self, sent_at: float) -> None:
        now = monotonic()
        self._round_trip += (min(now - sent_at, LONGEST_WAIT) - self._round_trip) / 4
        if (elapsed := now - self._measured_at) < _MEASURE_EVERY:
            return
        # After a quiet spell, the rate before it counts for nothing.
        self._rate += (self._ended / elapsed - self._rate) * min(1, elapsed / (2 * _MEASURE_EVERY))
        self._ended, self._measured_at = 0, now
        if len(self._quick_runs) > _MOST_TYPES:
            self._quick_runs.clear()
        self.quick_types = [type for type, runs in self._quick_runs.items() if runs >= _QUICK_RUNS]
        self.ahead = 0
        if self.quick_types and now >= self._paused_until and self._round_trip < LONGEST_WAIT / 2:
            # An attempt that has ended may wait for one exchange to return, and then takes another.
            # Twice that lets a rate that the round trip holds down rise quickly.
            self.ahead = min(int(self._rate * min(4 * self._round_trip, _MOST_WORK) + 0.75), _MOST_TASKS)
            self._pause = max(self._pause * 0.9, _MEASURE_EVERY)

    def pause(self) -> None:
        """Stop claiming ahead for a while, and for longer if this keeps happening."""
        if self.ahead:
            self.ahead, self._paused_until = 0, monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def _restart_clock(attempt: Attempt, now: float) -> None:
    """Its timeout and its run time count from now. Its deadline stays where it is."""
    old = attempt.claim
    waited = now - old.local_time
    claim = attempt.claim = Claim(
        old.worker_context, old.queue, old.store_time + waited, now, old.sent_at, old.fence
    )
    attempt.ends_at += waited
    if attempt.message.deadline and (deadline := deadline_of(attempt.message)):
        attempt.ends_at = min(attempt.ends_at, now + deadline - claim.store_time)
    if attempt.waited is not None:
        attempt.waited += waited


class Waiting:
    """The tasks that were claimed ahead and have not started. Safe from any thread.

    A thread of its own gives them back, in case a handler blocks the event loop. It then calls
    `on_given_back` on the loop, even if Redis failed, and the worker settles them again like any others.
    """

    def __init__(
        self, store: Store, worker_id: str, on_given_back: Callable[[list[Attempt]], object]
    ) -> None:
        self._store = store
        self._worker_id = worker_id
        self._on_given_back = on_given_back
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        self.attempts: deque[Attempt] = deque()
        self._unread: dict[Call, float] = {}
        """The exchanges whose replies have not been read yet, and when each was sent."""
        self._longest_wait = LONGEST_WAIT
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._is_watched = False
        self.is_giving_back = False

    def expect(self, call: Call) -> None:
        """Before sending an exchange that claims ahead."""
        with self._lock:
            self._unread[call] = monotonic()
            if not self._is_watched:
                threading.Thread(target=self._watch, name="soloq-claim-ahead", daemon=True).start()
                self._is_watched = True

    def add(self, call: Call, attempts: Sequence[Attempt]) -> bool:
        """Take an exchange's claims. False if they are being given back already."""
        with self._lock:
            if self._unread.pop(call, None) is None:
                return False
            self.attempts.extend(attempts)
            return True

    def take(self) -> Attempt | None:
        """The next one, unless it has waited too long."""
        with self._lock:
            now = monotonic()
            if not self.attempts or now - self.attempts[0].claim.sent_at >= self._longest_wait:
                return None
            attempt = self.attempts.popleft()
        if now - attempt.claim.local_time > _NEGLIGIBLE_WAIT:
            _restart_clock(attempt, now)
        return attempt

    def close(self) -> None:
        """Give them all back now, and those that are still to come."""
        self._longest_wait = 0
        self._closed.set()

    def _watch(self) -> None:
        while True:
            with self._lock:
                sent = [*self._unread.values(), *(attempt.claim.sent_at for attempt in self.attempts)]
                if not sent:
                    self._is_watched = False
                    return
            if (left := min(sent) + self._longest_wait - monotonic()) > 0:
                self._closed.wait(left)
            else:
                self._give_back()

    def _give_back(self) -> None:
        """All of them and the last first, since each goes to the front of its queue."""
        with self._lock:
            calls, attempts = list(reversed(self._unread)), list(reversed(self.attempts))
            self.is_giving_back = True
            self._unread.clear()
            self.attempts.clear()
        store, by_queue = self._store, defaultdict[str, list[Finished]](list)
        for call in calls:
            with suppress(StoreError):
                by_queue[call.queue] += store.run(fail_fast(store, claims_of(store, call)))
        for attempt in attempts:
            attempt.ended, attempt.outcome = True, UNSTARTED
            by_queue[attempt.queue].append(attempt)
        for queue, unstarted in by_queue.items():
            with suppress(StoreError):
                store.run(fail_fast(store, settle_all(store, queue, self._worker_id, unstarted)))
        # The event loop may have closed.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._on_given_back, attempts, context=self._context)
        self.is_giving_back = False
