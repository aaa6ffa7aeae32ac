"""A worker's operations on runs and their steps. Each script stays within one queue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from soloq.features.workflows.journal import Attached
from soloq.store.connection.operation import Operation
from soloq.store.operations.enqueue import AdmitParams, list_queue
from soloq.store.operations.memory import require_room
from soloq.store.script import Script
from soloq.store.store import Store

_RUN_QUEUE = Script("workflows/run_queue", replicated=True)
_ATTACH = Script("workflows/step_queue", replicated=True, adds_tasks=True)
_COLLECT = Script("workflows/step_queue")


class RunUpdate(msgspec.Struct, array_like=True, gc=False):
    """What an attempt adds to its run: see lua/run.lua. Its records and messages travel beside it."""

    records: int
    cancels: int
    """How many the attempt knew of."""
    token: str
    limit: int
    next: int
    total: int
    numbers: Sequence[int] = ()
    """The steps to start in the run's own queue."""
    terms: dict[int, AdmitParams] | None = None
    """By position in `numbers`, from 1, for those that are not plain."""
    ahead: bool = False
    """Whether they go to the front of the queue."""
    remote: Sequence[int] | None = None
    """The steps that are about to start in other queues."""
    queues: Sequence[str] | None = None
    """The other queues in which the run has open steps."""
    restarts: bool = False
    first: int = 0
    """The lowest number of those."""


class Wait(msgspec.Struct, array_like=True, gc=False):
    """What a suspended run waits for, besides its open steps."""

    due: int
    """When to wake it in any case, in milliseconds."""
    is_timed: bool
    """Whether `due` has a fraction of a second."""
    signal: int | None
    """The CRC of a signal's name, 0 for a sleep, or None for steps."""
    signals: int
    """How many the attempt knew of."""
    may_cycle: bool


class RunAttempt(NamedTuple):
    """Who asks another queue for steps."""

    run_queue: str
    run_id: str
    token: str
    attempt: str
    """Tells it from the run's other attempts."""


def record(
    store: Store, queue: str, id: str, lease: float, update: RunUpdate, blobs: Sequence[bytes]
) -> Operation[tuple[bool, bool]]:
    """Returns whether the attempt may go on, and whether a step may have closed a cycle."""
    yield from require_room(store, queue, blobs)
    request = {"action": "record", "id": id, "lease": lease, "update": update}
    applied, may_cycle = yield from store.call(_RUN_QUEUE, store.queue_key(queue), request, blobs)
    return bool(applied), bool(may_cycle)


def attach(
    store: Store,
    queue: str,
    run: RunAttempt,
    numbers: Sequence[int],
    terms: dict[int, AdmitParams],
    messages: Sequence[bytes],
) -> Operation[tuple[list[Attached], bool]]:
    """Start steps in another queue than that of `run`, unless a later attempt has taken them over."""
    request = run._asdict() | {"action": "attach", "queue": queue}
    if store.link.topology.sharded:
        yield from list_queue(store, queue)
    yield from require_room(store, queue, messages)
    more = {"numbers": numbers, "terms": terms}
    may_cycle, *found = yield from store.call(_ATTACH, store.queue_key(queue), request | more, messages)
    return [Attached(n, how.decode(), id.decode(errors="replace")) for n, how, id in found], bool(may_cycle)


def unattached(store: Store, queue: str, run: RunAttempt, numbers: Sequence[int]) -> Operation[list[int]]:
    """Those steps of another queue that nothing there knows of, and that the run still waits for."""
    request = run._asdict() | {"action": "missing", "numbers": numbers}
    missing: list[int] = yield from store.call(_COLLECT, store.queue_key(queue), request)
    if not missing:
        return []
    # An outcome leaves its outbox only after its delivery, so this second look cannot miss one.
    key = store.queue_key(run.run_queue, f"t:{run.run_id}")
    marks = yield from store.command("HMGET", key, *[f"open:{number}" for number in missing])
    return [number for number, mark in zip(missing, marks, strict=True) if mark is not None]
