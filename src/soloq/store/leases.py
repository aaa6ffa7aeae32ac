"""Keep, end and recover the leases of running attempts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from soloq.store import STEP, Store
from soloq.store.exchange import Held
from soloq.store.script import Script
from soloq.store.steps import Steps

LEASE_SECONDS = 15
"""The same as in lua/lib/lease.lua."""

_RENEW = Script("renew")
_BY_OWNER = Script("lease_by_owner")
_RECOVER = Script("recover")
_REPORT = Script("report")

H = TypeVar("H", bound=Held)


def renew(store: Store, queue: str, worker: str, attempts: Sequence[H]) -> Steps[tuple[list[H], list[H]]]:
    """Returns the attempts that are no longer held, and those whose task was cancelled."""
    lost, cancelled = [], []
    for start in range(0, len(attempts), STEP):
        step = attempts[start : start + STEP]
        request = {"worker": worker, "tokens": [attempt.token for attempt in step]}
        reply = yield from store.call(_RENEW, store.queue_key(queue), request, [a.raw_id for a in step])
        lost += [step[index - 1] for index in reply[0]]
        cancelled += [step[index - 1] for index in reply[1]]
    return lost, cancelled


def by_owner(store: Store, queue: str, worker: str, *, ends: bool) -> Steps[list[tuple[bytes, float]]]:
    """Renew every lease of a worker that cannot say what it holds, or with `ends`, make them run out.

    Returns the id and token of each attempt.
    """
    found: dict[bytes, float] = {}
    cursor = "0"
    while True:
        request = {"worker": worker, "ends": ends, "cursor": cursor}
        next_cursor, page = yield from store.call(_BY_OWNER, store.queue_key(queue), request)
        found.update((id, float(token)) for id, token in page)
        if (cursor := next_cursor.decode()) == "0":
            return list(found.items())


class Recovered(NamedTuple):
    leases: int
    ghosts: list[bytes]
    archived: list[tuple[bytes, bytes]]
    """The id and message of each task that had no retry left, or was cancelled."""


def recover(store: Store, queue: str) -> Steps[Recovered]:
    """One step of retrying or archiving the tasks whose leases have run out."""
    return Recovered(*(yield from store.call(_RECOVER, store.queue_key(queue))))


def report(
    store: Store, queue: str, worker: str, attempt: Held, progress: str | None, result: bytes | None
) -> Steps[None]:
    request = {"worker": worker, "token": attempt.token, "progress": progress}
    blobs = [attempt.raw_id] if result is None else [attempt.raw_id, result]
    yield from store.call(_REPORT, store.queue_key(queue), request, blobs)
