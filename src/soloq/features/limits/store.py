"""A limit's permits, and the tasks that wait for one. See lua/permits.lua."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec import field

from soloq.features.limits.declaration import Limit
from soloq.features.limits.inspection import limit_base
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.operations.enqueue import milliseconds
from soloq.store.script import Script
from soloq.store.store import Store

_PERMITS = Script("limits/permits")
_WAKE = Script("limits/wake")

LONGEST_FALLBACK = 3600
"""A waiter asks again within this many seconds. It keeps its place, and its line does not expire."""


class WaiterParams(msgspec.Struct, gc=False):
    """Where a task goes in the line, and how much of the rate it uses. See lua/lines.lua."""

    lane: str = ""
    priority: int = 0
    cost: int = 1


class UnusedPermit(NamedTuple):
    """A permit that its task cannot use yet. The task keeps its turn."""

    permit: str
    start: str
    cost: int
    lane: str | None
    """Its lane, if it now waits for a later limit. The lane takes no turns until the task is back."""
    keeps_room: bool


class PermitRequest(msgspec.Struct, gc=False):
    """One call to a limit. Each list has at most MAX_BATCH items, and indexes into `acquire` start at 1."""

    concurrent: int | None
    rate: int | None
    per: int
    acquire: list[str] = field(default_factory=list)
    tasks: dict[int, WaiterParams] = field(default_factory=dict)
    local_wait: list[int] = field(default_factory=list)
    """For each of `acquire`, LOCAL_WAIT_NEVER or another of those constants."""
    values: dict[str, tuple[str, int | None, int | None]] = field(default_factory=dict)
    """By digest: the label, and the numbers that `by_value` gives."""
    release: list[str] = field(default_factory=list)
    give_back: list[UnusedPermit] = field(default_factory=list)
    cancel: list[str] = field(default_factory=list)
    """The permits of tasks that now wait for an earlier limit."""
    gone: list[str] = field(default_factory=list)
    """Reservations and waiters whose tasks no longer wait."""
    costs: list[tuple[str, str, int, int]] = field(default_factory=list)
    """What handlers have reported: the digest, the start, what it was charged, and what it really cost."""
    pauses: dict[str, int] = field(default_factory=dict)
    """Milliseconds, by digest."""
    reserves_ahead: bool = False
    """Whether to wake waiters before their permits are free, since this worker's tasks are quick."""
    checks: bool = True
    """Whether to do what is due as well: serve values whose rate has room again, and check old permits."""

    @classmethod
    def to(cls, limit: Limit) -> PermitRequest:
        """An empty request."""
        return cls(limit.concurrent, limit.rate, milliseconds(limit.per))

    def add_unused(self, permit: str) -> None:
        """Add a permit that `wake_and_check` found unused."""
        (self.release if " " in permit.split("\n", 3)[2] else self.gone).append(permit)


class PermitReply(NamedTuple):
    """The answer to a PermitRequest."""

    places: list[int]
    """For each permit that was asked for, its task's place in its lane, or GRANTED and so on."""
    permits_to_check: list[str]
    """For `wake_and_check`: new reservations, and permits and waiters whose tasks may be gone."""
    again_in: float
    """Seconds until the limit needs a call with `checks`."""
    time: str
    """The time of the call. TIME:INDEX is a grant's entry in the rate's sorted set `starts`."""
    overtaken: list[int]
    """The grants to tasks that once returned a permit here, and found no room when they came back."""
    paused: list[str]
    """The digests of the paused values, among those that the call touched."""


def permit_for(digest: str, queue: str, id: str, worker: str, token: float) -> str:
    """The permit of one attempt. `digest` stands for its value of by=."""
    return f"{digest}\n{queue}\n{worker} {token:.6f}\n{id}"


def send(store: Store, name: str, request: PermitRequest) -> Operation[PermitReply]:
    """Make one call to the limit of this name."""
    places, to_check, again_ms, time, overtaken, paused = yield from store.call(
        _PERMITS, limit_base(store, name), request
    )
    to_check, paused = [permit.decode() for permit in to_check], [digest.decode() for digest in paused]
    return PermitReply(places, to_check, again_ms / 1000, time.decode(), overtaken, paused)


def wake_and_check(store: Store, permits_to_check: Sequence[str]) -> Operation[list[str]]:
    """Wake the tasks with reservations, and look up the others. Returns the permits whose tasks are gone."""
    by_queue: dict[str, dict[str, tuple[object, ...]]] = {}
    for permit in permits_to_check:
        _, queue, attempt, id = permit.split("\n", 3)
        worker, _, token = attempt.rpartition(" ")
        row = (id, "runs", worker, float(token)) if worker else (id, "waits" if attempt else "wake")
        by_queue.setdefault(queue, {})[permit] = row
    unused = []
    for queue, rows in by_queue.items():
        left = iter(rows)
        while batch := list(islice(left, MAX_BATCH)):
            found = yield from store.call(_WAKE, store.queue_key(queue), [rows[permit] for permit in batch])
            unused += [batch[index - 1] for index in found]
    return unused
