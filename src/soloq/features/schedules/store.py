"""Take schedules' ticks and record their history. Times are Unix milliseconds. See lua/tick.lua."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from soloq.errors import StoreError
from soloq.features.schedules.cron import NEVER
from soloq.features.schedules.values import SkipReason
from soloq.store.connection.operation import Command, Operation
from soloq.store.messages import SchedulerEnqueueEvent, timestamp_fields
from soloq.store.operations.enqueue import AdmitParams, EnqueueConflict, list_queue, read_conflict
from soloq.store.operations.memory import require_room
from soloq.store.script import Script
from soloq.store.store import Store

_TICK = Script("schedules/tick", replicated=True)
_TICK_WITH_TASKS = Script("schedules/tick", replicated=True, adds_tasks=True)
LISTING = Script("schedules/listing")

INDEX = "schedulers:{soloq}:"
"""The start of the keys that know every schedule's name and queue. Its ticks are in that queue's slot."""
DUE = "schedules:due"
"""A queue's stored schedules, by when a worker must next look at each."""
RETENTION_MS = 30 * 86400 * 1000
"""What is stored of a schedule from code expires this long after its next tick, unless a worker runs it."""
_HISTORY_SIZE = 1000


class Registration(NamedTuple):
    """What the index says of a schedule from code."""

    state_name: str
    """The name under which its ticks and pause are kept. For an unnamed one, that may be an earlier name."""
    pause: tuple[int, int] | None
    """The version of its last pause or resume, and the pause's end or the resume's time, negated."""
    is_new: bool
    """Whether it was not listed, so that it owes no tick for the time before now."""
    is_refused: bool
    """Whether it cannot run, as when a stored schedule has its name."""
    rival: str | None
    """An unnamed schedule with other arguments that has shared its ticks for longer than a deploy takes."""


class TickRequest(msgspec.Struct, omit_defaults=True, gc=False):
    """Without `tick` it only reads. With one, it enqueues `task`, records `skip`, or else reserves it."""

    name: str
    next: int
    """The first tick after `tick`, or after now."""
    last: int
    """The `last` that this request was worked out from."""
    offset: int = 0
    is_frequent: bool = False
    tick: int | None = None
    missed: int = 0
    """How many ticks lie between `last` and `tick`."""
    previous: int = 0
    """The last of those."""
    task: AdmitParams | None = None
    skip: SkipReason | None = None
    version: int | None = None
    """This and `is_owed` are for a stored schedule, and the rest for one from code. See TrackedSchedule."""
    is_owed: bool = False
    spec: str | None = None
    pause: tuple[int, int] | None = None
    restarts: bool = False
    has_rival: bool = False


class TickReply(NamedTuple):
    """A schedule's stored state after a request."""

    last: int
    """Every tick up to this time has been enqueued or skipped."""
    enqueued_at: int
    """When a task was last enqueued, or 0."""
    accepted: int
    """Whether this request got the tick."""
    passed_over: int
    """Whether this request is the first to find that a pause has begun, or has passed over a tick."""
    conflict: EnqueueConflict | None


def request_ticks(
    store: Store, queue: str, requests: Sequence[TickRequest], messages: Sequence[bytes] = ()
) -> Operation[tuple[int, list[TickReply]]]:
    """Send up to MAX_BATCH requests. All or none of them have a task. Also returns Redis's time."""
    if messages:
        now, answers = yield from call_adding(store, _TICK_WITH_TASKS, queue, requests, messages)
    else:
        now, answers = yield from store.call(_TICK, store.queue_key(queue), requests)
    return now, [TickReply._make([*row[:4], read_conflict(*row[4:]) if row[4:] else None]) for row in answers]


def call_adding(
    store: Store, script: Script, queue: str, request: object, blobs: Sequence[bytes]
) -> Operation[Any]:
    """Call a script that adds work to a queue. Workers that serve `*` find the queue only if it is listed."""
    yield from require_room(store, queue, blobs)
    reply = yield from store.call(script, store.queue_key(queue), request, blobs)
    if store.link.topology.sharded:
        with suppress(StoreError):
            yield from list_queue(store, queue)
    return reply


class HistoryEvent(NamedTuple):
    """A task that a schedule from code has enqueued."""

    name: str
    task_id: str
    enqueued_at: int
    next: int


def add_to_history(store: Store, events: Sequence[HistoryEvent]) -> Operation[None]:
    """Append to the histories that Asynq's inspector reads."""
    commands: list[Command] = []
    for name, task_id, at, next in events:
        key = store.global_key(f"scheduler_history:{name}")
        event = SchedulerEnqueueEvent(task_id=task_id, enqueue_time=timestamp_fields(at / 1000))
        commands += [
            ("ZADD", key, at // 1000, event.SerializeToString()),
            ("ZREMRANGEBYRANK", key, 0, -_HISTORY_SIZE - 1),
            ("PEXPIRE", key, kept_for(next, at)),
        ]
    with suppress(StoreError):
        yield from store.scatter(commands)


def kept_for(due: int, now: int) -> int:
    """The expiry, in milliseconds, for what is stored of a schedule that is next due at this time."""
    return RETENTION_MS + (max(due - now, 0) if due < NEVER else 0)
