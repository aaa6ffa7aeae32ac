"""The queues that a worker serves, and which of them goes next."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, TypeAlias

from soloq.errors import UsageError
from soloq.model import validation

if TYPE_CHECKING:
    from soloq.worker.execution.attempt import Attempt

log = logging.getLogger("soloq.worker")


def weights_of(queues: Mapping[str, int] | Iterable[str] | str, *, strict: bool) -> dict[str, int]:
    """A list gives equal weights, or under strict priority, falling ones."""
    if not isinstance(queues, Mapping):
        names = [queues] if isinstance(queues, str) else list(queues)
        queues = {name: len(names) - place if strict else 1 for place, name in enumerate(names)}
    if not queues:
        raise UsageError("queues= is empty: name at least one, or leave it out")
    weights = {
        validation.queue_name(name, wildcard=True, stored=True): validation.count(
            f"the weight of queue {name!r}", weight, least=1
        )
        for name, weight in queues.items()
    }
    for name in weights:
        if fault := validation.look_alike_fault(name):
            log.warning("queue %r has %s: soloq cannot enqueue to it. Is the name mistyped?", name, fault)
    return weights


def _specificity(pattern: str) -> tuple[int, int]:
    """How many characters it spells out, and then how many of them come before the first star."""
    return len(pattern.replace("*", "")), pattern.index("*")


class Queue:
    def __init__(self, name: str, weight: int) -> None:
        self.name = name
        self.weight = weight
        self.served = 0.0
        """Tasks claimed, divided by the weight. The ready queue with the least goes next."""
        self.wakes = 0
        self.paused = False
        self.failing = 0
        """How many exchanges with it are being sent again."""
        self.finished: list[Attempt] = []
        self.drained = asyncio.Event()
        """Set while it is thought to be empty, and is not paused."""
        self.drained.set()


_Place: TypeAlias = tuple[int, float, int, Queue]
"""A ready queue's rank: by strict priority, then by its share after one more task, then by arrival."""


class Queues:
    def __init__(self, weights: Mapping[str, int], *, strict: bool) -> None:
        patterns = sorted((name for name in weights if "*" in name), key=_specificity, reverse=True)
        self._patterns = {name.replace("[", "[[]").replace("?", "[?]"): weights[name] for name in patterns}
        self._strict = strict
        self._ready: dict[Queue, _Place] = {}
        self._order: list[_Place] = []
        """A heap. A place that is no longer in `_ready` is dropped when it comes to the top."""
        self._arrivals = count()
        self._served = 0.0
        self.named = [Queue(name, weight) for name, weight in weights.items() if "*" not in name]
        self.by_name = {queue.name: queue for queue in self.named}

    @property
    def has_wildcards(self) -> bool:
        return bool(self._patterns)

    def match(self, listed: Iterable[str]) -> tuple[list[Queue], list[Queue]]:
        """Follow the store's list of queues. Returns those that are new, and those that are gone."""
        names = set(listed)
        new = []
        for name in sorted(names - self.by_name.keys()):
            weight = next((w for pattern, w in self._patterns.items() if fnmatchcase(name, pattern)), None)
            if weight is not None:
                new.append(self.by_name.setdefault(name, Queue(name, weight)))
        names.update(queue.name for queue in self.named)
        return new, [queue for name, queue in self.by_name.items() if name not in names]

    def forget(self, queue: Queue) -> None:
        del self.by_name[queue.name]
        self._ready.pop(queue, None)

    def mark_ready(self, queue: Queue) -> None:
        queue.wakes += 1
        queue.paused = False
        if queue not in self._ready and self.by_name.get(queue.name) is queue:
            # A queue gets no credit for the time that it was empty.
            queue.served = max(queue.served, self._served)
            self._rank(queue, next(self._arrivals))
            queue.drained.clear()

    def mark_idle(self, queue: Queue, *, paused: bool) -> None:
        self._ready.pop(queue, None)
        queue.paused = paused
        if paused:
            queue.drained.clear()
        else:
            queue.drained.set()

    def charge(self, queue: Queue, claimed: int) -> None:
        self._served = queue.served
        queue.served += claimed / queue.weight
        if place := self._ready.get(queue):
            self._rank(queue, place[2])

    def _rank(self, queue: Queue, arrival: int) -> None:
        priority = -queue.weight if self._strict else 0
        place = self._ready[queue] = priority, queue.served + 1 / queue.weight, arrival, queue
        heappush(self._order, place)

    def next(self) -> Queue | None:
        """The first of the ready queues that are not failing."""
        order, failing, best = self._order, [], None
        while order and best is None:
            queue = order[0][3]
            if self._ready.get(queue) is not order[0]:
                heappop(order)
            elif queue.failing:
                failing.append(heappop(order))
            else:
                best = queue
        for place in failing:
            heappush(order, place)
        return best
