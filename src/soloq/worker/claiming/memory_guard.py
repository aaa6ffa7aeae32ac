"""Keep a worker from making a full Redis grow, while it goes on with the tasks that free memory."""

from __future__ import annotations

import logging
import random
from collections.abc import Sequence
from time import monotonic

from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.connection.memory import COPIES
from soloq.store.connection.operation import Operation
from soloq.store.operations.exchange import count_completed
from soloq.store.store import Store
from soloq.worker.execution.attempt import Attempt

log = logging.getLogger("soloq.worker")

# A smaller result adds little to what its task takes already.
_LARGE_RESULT = 1024
# Results may take this share of maxmemory even in a full Redis. If what fills it is the tasks that make those
# results, nothing would ever free memory otherwise.
_SHARE_ALWAYS_ALLOWED = 0.05
_POSTPONE_MS = 5000, 15000
_CHECK_EVERY = 0.25
_WARN_EVERY = 60.0
_MOST_TYPES = 10_000


class MemoryGuard:
    """While Redis is full, tasks that would store a large result are postponed before they start.

    The results of those that were already running are stored, unless that would make Redis evict. Then they
    wait in the worker.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._large_types: set[str] = set()
        self._result_size = 0
        self._warn_at = 0.0
        self.postponing: dict[str, float] = {}
        """The queues that have no room for more results, each with when to check that again."""

    def check(self, queue: str, finished: Sequence[Attempt]) -> Operation[list[Attempt]]:
        """Before an exchange that settles `finished`. Returns those whose results have to wait.

        Only a result or a traceback makes it ask Redis.
        """
        adding = large = 0
        for attempt in finished:
            if attempt.outcome is not None:
                size = len(attempt.result or b"")
                adding += size + len(attempt.outcome.traceback or "")
                if size >= _LARGE_RESULT and attempt.outcome.kind == "complete":
                    large += 1
                    self._note_large_result(attempt.type, size)
        if not adding and monotonic() < self.postponing.get(queue, float("inf")):
            return []
        gauge, key = self._store.session.memory, self._store.queue_key(queue)
        if not (yield from gauge.is_full(key, adding)):
            self.postponing.pop(queue, None)
            return []
        for attempt in finished:
            if attempt.outcome is not None:
                # It is in the log, and the task keeps its error.
                attempt.outcome.traceback = None
        if not self._large_types:
            return []
        reading = yield from gauge.read(key)
        share = _SHARE_ALWAYS_ALLOWED * reading.maxmemory
        stored = (yield from count_completed(self._store, queue)) * self._result_size
        room = reading.limit + max(0, share - stored) - reading.used if reading.guarded else float("inf")
        if room < COPIES * self._result_size or stored + large * self._result_size > share:
            self.postponing[queue] = monotonic() + _CHECK_EVERY
        else:
            self.postponing.pop(queue, None)
        return self._without_room(finished, room)

    def _without_room(self, finished: Sequence[Attempt], room: float) -> list[Attempt]:
        waiting = []
        for attempt in finished:
            size = len(attempt.result or b"") if attempt.outcome else 0
            if size >= _LARGE_RESULT and COPIES * size > room:
                waiting.append(attempt)
                self._warn(attempt)
            else:
                room -= size
        return waiting

    def _note_large_result(self, type: str, size: int) -> None:
        if len(self._large_types) >= _MOST_TYPES:
            self._large_types.clear()
        self._large_types.add(type)
        self._result_size = size

    def postpones(self, attempt: Attempt) -> bool:
        """For a claim from a queue in `postponing`. If so, the attempt has ended and is ready to settle."""
        if attempt.message.retention <= 0 or attempt.type not in self._large_types:
            return False
        attempt.ended, attempt.outcome = True, AttemptOutcome("snooze", delay=random.randint(*_POSTPONE_MS))
        self._warn(attempt)
        return True

    def _warn(self, attempt: Attempt) -> None:
        if monotonic() >= self._warn_at:
            self._warn_at = monotonic() + _WARN_EVERY
            log.warning(
                "Redis is full, so tasks of type %r in queue %r are postponed until there is room for their "
                "results. Delete completed tasks, shorten retention=, or raise maxmemory.",
                *(attempt.type, attempt.queue),
            )
