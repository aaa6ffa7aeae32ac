"""Take schedules' ticks and record their history. Times are Unix milliseconds. See lua/tick.lua."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from soloq.errors import StoreError
from soloq.features.schedules.values import SkipReason
from soloq.store.connection.operation import Command, Operation
from soloq.store.messages import SchedulerEnqueueEvent, timestamp_fields
from soloq.store.operations.enqueue import (
    EnqueueConflict,
    PreparedTask,
    admit_params_of,
    list_queue,
    read_conflict,
)
from soloq.store.operations.memory import require_room
from soloq.store.script import Script
from soloq.store.store import Store

_TICK = Script("schedules/tick", replicated=True)
_TICK_WITH_TASKS = Script("schedules/tick", replicated=True, adds_tasks=True)

_HISTORY_SIZE = 1000
RETENTION_MS = 30 * 86400 * 1000
"""What is stored of a schedule that no worker runs expires this long after its next tick."""


class TickRequest(NamedTuple):
    """Without `tick` it only reads. With one, it enqueues `task`, records `skip`, or else reserves it."""

    name: str
    spec: str
    is_frequent: bool
    next: int
    """The first tick after `tick`, or after now."""
    tick: int | None = None
    missed: int = 0
    """How many ticks lie between `last` and `tick`."""
    previous: int = 0
    """The last of those."""
    last: int = 0
    task: PreparedTask | None = None
    skip: SkipReason | None = None


class TickReply(NamedTuple):
    """A schedule's stored state after a request."""

    last: int
    """Every tick up to this time has been enqueued or skipped."""
    enqueued_at: int
    """When a task was last enqueued, or 0."""
    accepted: bool
    """Whether this request got the tick."""
    conflict: EnqueueConflict | None


def request_ticks(
    store: Store, queue: str, requests: Sequence[TickRequest]
) -> Operation[tuple[int, list[TickReply]]]:
    """Send up to MAX_BATCH requests. All or none of them have a task. Also returns Redis's time."""
    rows = [{**each._asdict(), "task": each.task and admit_params_of(each.task)} for each in requests]
    messages = [each.task[2] for each in requests if each.task]
    request = {"rows": rows, "retention": RETENTION_MS}
    if messages:
        yield from require_room(store, queue, messages)
    now, answers = yield from store.call(
        _TICK_WITH_TASKS if messages else _TICK, store.queue_key(queue), request, messages
    )
    replies = [
        TickReply(last, enqueued_at, bool(accepted), read_conflict(*conflict) if conflict else None)
        for last, enqueued_at, accepted, *conflict in answers
    ]
    if messages and store.link.topology.sharded and any(reply.accepted for reply in replies):
        with suppress(StoreError):
            yield from list_queue(store, queue)
    return now, replies


class HistoryEvent(NamedTuple):
    """A task that a schedule has enqueued."""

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
            ("PEXPIRE", key, max(next - at, 0) + RETENTION_MS),
        ]
    yield from store.scatter(commands)
