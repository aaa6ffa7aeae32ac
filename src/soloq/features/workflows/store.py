"""A worker's operations on runs and their steps. Each script stays within one queue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from soloq.features.workflows.records import Attached
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.operations.enqueue import AdmitParams, list_queue
from soloq.store.operations.memory import require_room
from soloq.store.script import Script
from soloq.store.store import Store

_RUN_QUEUE = Script("workflows/run_queue", replicated=True)
_ATTACH = Script("workflows/step_queue", replicated=True, adds_tasks=True)
_COLLECT = Script("workflows/step_queue")


class Restart(msgspec.Struct, array_like=True, gc=False):
    """The size and count of the records that the attempt read. Any later ones are signals, and are kept."""

    size: int
    count: int
    has_payload: bool = False
    """If so, the last two of the update's bytes are the new payload and headers."""


class Continuation(msgspec.Struct, array_like=True, gc=False):
    """For an update that comes with the outcome of the step `number`."""

    run_id: str
    number: int
    stamp: int
    """What the run's header must have."""
    payload: int
    """The place, among the update's bytes, of the payload that the run must have."""


class RunUpdate(msgspec.Struct, omit_defaults=True, gc=False):
    """What an attempt adds to its run: see lua/run.lua, and lua/journal.lua for the header's fields.

    Its bytes travel beside it: the records, then a message for each of `numbers`, then the events.
    """

    records: int
    cancels: int
    """How many the attempt knew of."""
    token: str
    limit: int
    next: int
    total: int
    stamp: int
    owes: bool = False
    phase: int = 0
    numbers: Sequence[int] | None = None
    """The steps to start in the run's own queue."""
    params: dict[int, AdmitParams] | None = None
    """By position in `numbers`, from 1, for those that are not plain."""
    ahead: bool = False
    """Whether they go to the front of the queue."""
    remote: Sequence[int] | None = None
    """The steps that are about to start in other queues."""
    queues: Sequence[str] | None = None
    """The other queues in which the run has open steps."""
    stops: Sequence[Sequence[Any]] | None = None
    """The first number, the one after the last, and the queue, of steps that must stop."""
    events: int = 0
    starters_read: Sequence[int] | None = None
    recovers: bool = False
    """Whether the run's last error no longer applies."""
    forgets_signal_ids: bool = False

    # For an attempt that suspends its run.
    due: int = 0
    """When to wake it in any case, in milliseconds."""
    spare: int = 0
    signal: int = 0
    signals: int = 0
    """How many the attempt knew of."""
    may_cycle: bool = False
    deadline: int = 0
    """The deadline, if it has passed and the run must now be stopped."""
    restart: Restart | None = None
    continues: Continuation | None = None

    # For one that fails.
    needs_choice: bool = False
    is_final: bool = False
    """Whether the undoing is over."""
    ends: str | None = None
    """The outcome for exit.leave(), if the attempt's own does not say it."""
    error: str | None = None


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
    params: dict[int, AdmitParams],
    messages: Sequence[bytes],
) -> Operation[tuple[list[Attached], bool]]:
    """Start steps in another queue than that of `run`, unless a later attempt has taken them over."""
    request = run._asdict() | {"action": "attach", "queue": queue}
    if store.link.topology.sharded:
        yield from list_queue(store, queue)
    yield from require_room(store, queue, messages)
    more = {"numbers": numbers, "params": params}
    may_cycle, *found = yield from store.call(_ATTACH, store.queue_key(queue), request | more, messages)
    return [Attached(n, how.decode(), id.decode(errors="replace")) for n, how, id in found], bool(may_cycle)


def unattached(store: Store, queue: str, run: RunAttempt, numbers: Sequence[int]) -> Operation[list[int]]:
    """Those steps of another queue that nothing there knows of, and that the run still waits for."""
    request = run._asdict() | {"action": "missing", "numbers": numbers}
    missing: list[int] = yield from store.call(_COLLECT, store.queue_key(queue), request)
    if not missing:
        return []
    # An outcome leaves the step's queue only after its delivery, so this second look cannot miss one.
    key = store.queue_key(run.run_queue, f"t:{run.run_id}")
    marks = yield from store.command("HMGET", key, *[f"open:{number}" for number in missing])
    return [number for number, mark in zip(missing, marks, strict=True) if mark is not None]


def give_up(store: Store, run: RunAttempt, numbers: Sequence[int]) -> Operation[None]:
    """End steps that `unattached` found, and that the run no longer wants."""
    fields = [(run.run_id, run.token, number, "failed", "", "it was cancelled") for number in numbers]
    outcomes = [b"".join(map(msgspec.msgpack.encode, each)) for each in fields]
    yield from store.call(_RUN_QUEUE, store.queue_key(run.run_queue), {"action": "deliver"}, outcomes)


def bar(store: Store, queue: str, run_id: str, ids: Sequence[str]) -> Operation[None]:
    """Mark those that are archived, so that only their run can run them again."""
    for start in range(0, len(ids), MAX_BATCH):
        request = {"action": "bar", "run_id": run_id, "ids": ids[start : start + MAX_BATCH]}
        yield from store.call(_COLLECT, store.queue_key(queue), request)
