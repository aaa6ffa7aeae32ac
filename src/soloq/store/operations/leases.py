"""Keep, end and recover the leases of running attempts."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from soloq.errors import StoreError
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import ConnectionLost, Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.operations.exchange import Held
from soloq.store.operations.polling import poll_queues
from soloq.store.script import Script
from soloq.store.store import Store

_RENEW = Script("renew")
_BY_OWNER = Script("lease_by_owner")
_RECOVER = Script("recover")
_REALIGN = Script("realign_leases")
_REPORT = Script("report")
_LOCATE_WITHIN = 2.0

H = TypeVar("H", bound=Held)


class Lease(NamedTuple):
    queue: str
    raw_id: bytes
    token: float


def by_server(store: Store, queues: Collection[str]) -> Operation[list[list[str]]]:
    """Group the queues so that one request can serve each group."""
    groups: dict[object, list[str]] = {}
    deadline = time.monotonic() + _LOCATE_WITHIN
    topology, server = store.link.topology, None
    for queue in queues:
        try:
            if topology.sharded and time.monotonic() < deadline:
                server = yield from topology.locate(store.queue_key(queue), deadline)
            elif topology.sharded:
                server = None
        except (ConnectionLost, StoreError):
            server = None
        # One whose server is not known goes alone, and its own request finds out why.
        groups.setdefault(queue if topology.sharded and server is None else server, []).append(queue)
    return list(groups.values())


@dataclass
class Renewed(Generic[H]):
    held: list[H] = field(default_factory=list)
    lost: list[H] = field(default_factory=list)
    cancelled: list[H] = field(default_factory=list)
    """They are also in `held`."""
    error: StoreError | None = None
    """Why Redis refused one of the queues."""


def renew(store: Store, worker: str, by_queue: Mapping[str, Sequence[H]]) -> Operation[Renewed[H]]:
    """In one round trip. The queues must be on one server."""
    batches = [
        (store.queue_key(queue), attempts[start : start + MAX_BATCH])
        for queue, attempts in by_queue.items()
        for start in range(0, len(attempts), MAX_BATCH)
    ]
    calls = [
        (base, {"worker": worker, "tokens": [a.token for a in batch]}, [a.raw_id for a in batch])
        for base, batch in batches
    ]
    renewed = Renewed[H]()
    for (_, batch), reply in zip(batches, (yield from store.call_together(_RENEW, calls)), strict=True):
        try:
            lost, cancelled = map(set, raise_on_error(reply))
        except StoreError as error:
            renewed.error = error
            continue
        for index, attempt in enumerate(batch, 1):
            (renewed.lost if index in lost else renewed.held).append(attempt)
        renewed.cancelled += [batch[index - 1] for index in cancelled]
    return renewed


class LeaseState(NamedTuple):
    claimed_at: float
    """On Redis's clock."""
    age: float
    length: float
    cancelled: bool


def by_owner(
    store: Store,
    queue: str,
    worker: str,
    *,
    ends: bool,
    cause: str | None = None,
    name: str | None = None,
    outcomes: Mapping[bytes, AttemptOutcome] | None = None,
) -> Operation[dict[Lease, LeaseState]]:
    """Renew every lease of a worker that cannot say what it holds, or with `ends`, make them run out.

    `recover` then applies a task's entry of `outcomes`, or else counts a crash with `cause` as its error.
    `name` is what the task's history then calls the worker.
    """
    by_id = {id.decode(errors="replace"): outcome for id, outcome in (outcomes or {}).items()}
    request = {"worker": worker, "ends": ends, "cause": cause, "name": name, "outcomes": by_id}
    return _scan_by_owner(store, [queue], request)


def _scan_by_owner(
    store: Store, queues: Sequence[str], request: dict[str, Any]
) -> Operation[dict[Lease, LeaseState]]:
    """The queues must be on one server."""
    found: dict[Lease, LeaseState] = {}
    cursors = dict.fromkeys(queues, "0")
    while cursors:
        calls = [(store.queue_key(queue), {**request, "cursor": at}, ()) for queue, at in cursors.items()]
        replies = yield from store.call_together(_BY_OWNER, calls)
        for queue, reply in zip(list(cursors), replies, strict=True):
            cursor, page = raise_on_error(reply)
            for id, token, length_ms, age_ms, cancelled in page:
                length = length_ms / 1000
                state = LeaseState(float(token) - length, age_ms / 1000, length, bool(cancelled))
                found[Lease(queue, id, float(token))] = state
            cursors[queue] = cursor.decode()
        cursors = {queue: at for queue, at in cursors.items() if at != "0"}
    return found


def with_leases(store: Store, queues: Sequence[str], *, patient: bool) -> Operation[tuple[list[str], bool]]:
    """Also returns whether every shard answered. Unless `patient`, it does not wait for one that is down."""
    # Twice, as the first look may only show that a queue has moved.
    for _ in range(2):
        found = yield from poll_queues(store, queues, patient=patient, key_names=["lease"])
        if len(found) == len(queues):
            break
    return [queue for queue, has_leases in found.items() if has_leases], len(found) == len(queues)


async def renew_by_owner(
    store: Store, queues: Sequence[str], worker: str
) -> tuple[dict[Lease, LeaseState], bool]:
    """`by_owner` on all servers at once. Also returns whether every shard answered."""
    busy, is_complete = await store.arun(with_leases(store, queues, patient=False))
    groups = await store.arun(by_server(store, busy))
    pages = await asyncio.gather(*(store.arun(_scan_by_owner(store, g, {"worker": worker})) for g in groups))
    return {lease: state for page in pages for lease, state in page.items()}, is_complete


def messages_of(store: Store, held: Sequence[Lease]) -> Operation[list[bytes | None]]:
    keys = [store.queue_key(lease.queue, f"t:{lease.raw_id.decode(errors='replace')}") for lease in held]
    return store.scatter([("HGET", key, "msg") for key in keys])


class Archived(NamedTuple):
    id: bytes
    message: bytes
    cause: Literal["cancel", "timeout", "crash"]


class Recovered(NamedTuple):
    leases: int
    orphan_ids: list[bytes]
    archived: list[Archived]


def recover(
    store: Store, queue: str, *, only_ended: bool = False, expired_by: float | None = None
) -> Operation[Recovered]:
    """Retry or archive one batch of the tasks whose leases have expired, or only those that were ended.

    `expired_by` is a recent time on Redis's clock. If the clock has since stepped forward, it counts instead.
    """
    own_clock = time.time() + store.session.clock.offset_us / 1e6
    request = {"only_ended": only_ended, "expired_by": expired_by, "own_clock": own_clock}
    count, orphan_ids, archived = yield from store.call(_RECOVER, store.queue_key(queue), request)
    return Recovered(count, orphan_ids, [Archived(id, msg, cause.decode()) for id, msg, cause in archived])


def read_clock(store: Store) -> Operation[float]:
    """Redis's own time, without the offset that tests may add."""
    (reply,) = yield from store.link.request("", [("TIME",)])
    seconds, microseconds = raise_on_error(reply)
    return int(seconds) + int(microseconds) / 1e6


class ClockLead(NamedTuple):
    """At least how many seconds Redis's clock is ahead of a host's two clocks."""

    over_wall: float
    over_monotonic: float
    boot_id: str


class ClockStep(NamedTuple):
    """Redis's clock has stepped by between `least` and `most` seconds."""

    least: float
    most: float
    moved: float | None = None
    """The total by which the queue's leases had been moved before it, if that is known."""
    lead: float | None = None
    """If the step is only suspected: how far Redis's clock is ahead of the host's monotonic one."""


def realign(store: Store, queue: str, step: ClockStep | None) -> Operation[float]:
    """Move leases by a step of the clock. With none, only cut those that were written in the future.

    Returns the total by which the queue's leases have now been moved.
    """
    request: dict[str, Any] = {"step": step and step._asdict(), "cursor": "0"}
    while True:
        cursor, moved = yield from store.call(_REALIGN, store.queue_key(queue), request)
        if cursor == b"0":
            return float(moved)
        request["cursor"] = cursor.decode()


class Report(NamedTuple):
    lease: Lease
    progress: str | None
    result: bytes | None


def report(store: Store, worker: str, reports: Sequence[Report]) -> Operation[None]:
    """At most MAX_BATCH, in one round trip. Their queues must be on one server."""
    calls: dict[str, tuple[str, dict[str, Any], list[bytes]]] = {}
    for lease, progress, result in reports:
        if lease.queue not in calls:
            calls[lease.queue] = store.queue_key(lease.queue), {"worker": worker, "reports": []}, []
        _, request, blobs = calls[lease.queue]
        request["reports"].append(
            {"token": lease.token, "progress": progress, "has_result": result is not None}
        )
        blobs += [lease.raw_id] if result is None else [lease.raw_id, result]
    for reply in (yield from store.call_together(_REPORT, list(calls.values()))):
        raise_on_error(reply)
