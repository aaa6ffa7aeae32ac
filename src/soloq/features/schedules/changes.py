"""Save, delete, pause and run schedules.

A stored schedule lives in its queue's slot, where a tick and its task are written together. The index of
names is in another slot. So a change has three steps: the index records it under a new version
(lua/index.lua), the queues apply it (lua/change.lua), and the index marks it as finished. Anyone may repeat
the last two, and workers do so for a process that died in between.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from soloq.client.handle import TaskHandle
from soloq.client.prepare import EnqueueHook, conflict_error, handle_for, raise_if_refused, run_enqueue_hooks
from soloq.errors import ScheduleNotFoundError, UsageError
from soloq.features.schedules import definition
from soloq.features.schedules.schedule import Schedule
from soloq.features.schedules.store import INDEX, HistoryEvent, add_to_history, call_adding
from soloq.info import Outcome
from soloq.model.task import Task
from soloq.model.unique import Unique
from soloq.store.connection import hash_tags
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH, MAX_BATCH_BYTES
from soloq.store.operations.enqueue import admit_params_of, prepare_task, read_conflict
from soloq.store.operations.memory import require_room
from soloq.store.operations.reading import now, read_each, text
from soloq.store.script import Script
from soloq.store.store import Store

_INDEX = Script("schedules/index", replicated=True)
_CHANGE = Script("schedules/change", replicated=True)
_INSTALL = Script("schedules/change", replicated=True, adds_tasks=True)
_RUN = Script("schedules/run", replicated=True, adds_tasks=True)

CHANNEL = INDEX + "due"
"""Announces that a change has made a stored schedule due soon."""


class _Change(NamedTuple):
    status: bytes
    now: int
    version: bytes
    created: bytes
    queue: bytes
    old_queues: list[bytes] | None
    """None once the change is finished."""
    definition: bytes | None
    """None for a deletion."""


class Located(NamedTuple):
    """A schedule, and where its state is."""

    schedule: Schedule
    state_name: str
    version: int | None
    """None for a schedule from code."""


def _index(store: Store, action: str, name: str, *blobs: bytes, **request: object) -> Operation[Any]:
    return store.call(_INDEX, store.global_key(INDEX), {"action": action, "name": name, **request}, blobs)


def _request(
    store: Store, action: str, name: str, version: int | None, **fields: object
) -> dict[str, object]:
    return {
        "action": action,
        "name": name,
        "version": version,
        "channel": store.global_key(CHANNEL),
        **fields,
    }


def _timing_fields(schedule: Schedule, moment: int) -> dict[str, object]:
    return {"at": moment, "next": schedule.timing.after(moment), "offset": round(schedule.offset * 1000)}


def save(store: Store, schedule: Schedule, *, replaces: bool | Schedule) -> Operation[bool]:
    """Returns whether that changed anything."""
    name, queue, packed = schedule.name, schedule.task.options.queue, definition.encode(schedule)
    yield from hash_tags.check_names(store.link, store.queue_key(queue), [name])
    yield from require_room(store, queue, [packed])
    request = {"queue": queue, "replaces": bool(replaces), "version": None}
    if isinstance(replaces, Schedule):
        stored = yield from locate(store, name)
        request["version"] = stored.version if stored.schedule == replaces else 0
    change = _Change(*(yield from _index(store, "save", name, packed, **request)))
    if change.status == b"outdated":
        raise outdated_error(name)
    if change.status == b"declared":
        raise declared_error(name, "Choose another name")
    if change.status == b"exists":
        raise UsageError(f"the schedule {name!r} exists already: choose another name, or edit that one")
    yield from _apply(store, name, change._replace(definition=packed))
    return change.status == b"changed"


def delete(store: Store, name: str) -> Operation[bool]:
    """Returns whether it existed."""
    change = _Change(*(yield from _index(store, "delete", name)))
    if change.status == b"declared":
        raise declared_error(name, "Pause it")
    yield from _apply(store, name, change)
    return change.status == b"changed"


def outdated_error(name: str) -> UsageError:
    """The refusal of an edit that would undo someone else's."""
    return UsageError(
        f"the schedule {name!r} was changed or deleted meanwhile, so nothing was saved. "
        "Look at it again, and repeat your edit."
    )


def declared_error(name: str, remedy: str) -> UsageError:
    """The refusal to save or delete a schedule from code."""
    return UsageError(
        f"the schedule {name!r} is declared in an app's code. {remedy}, or remove it from the code. "
        "If that app is gone, run soloq cron forget first."
    )


def _apply(store: Store, name: str, change: _Change) -> Operation[None]:
    version, moved, state = int(change.version), 0, b""
    for queue in change.old_queues or ():
        request = _request(store, "retire", name, version, deletes=change.definition is None)
        left = yield from store.call(_CHANGE, store.queue_key(text(queue)), request)
        if left and left[0] == change.created and int(left[1]) > moved:
            moved, state = int(left[1]), left[2]
    if change.definition is not None:
        schedule = definition.decode(name, change.definition)
        request = _request(store, "install", name, version, created=int(change.created), moved=moved)
        request |= _timing_fields(schedule, change.now) | {"spec": definition.timing_text(schedule)}
        yield from call_adding(store, _INSTALL, text(change.queue), request, [change.definition, state])
    if change.old_queues is not None:
        yield from _index(store, "finish", name, version=version)


def _finish(store: Store, name: str) -> Operation[None]:
    yield from _apply(store, name, _Change(*(yield from _index(store, "read", name))))


def finish_all(store: Store) -> Operation[None]:
    """Finish the changes of processes that died, or lost Redis, halfway."""
    (names,) = yield from read_each(store, [("HKEYS", store.global_key(INDEX + "changes"))])
    for name in names or ():
        with suppress(UsageError):
            yield from _finish(store, text(name))


def locate(store: Store, name: str, own: Schedule | None = None) -> Operation[Located]:
    """Find a stored or listed schedule. `own` is the one that this process declares under the name."""
    base = store.global_key(INDEX)
    reads = [
        ("HGET", base + "stored", name),
        ("HEXISTS", base + "changes", name),
        ("HMGET", f"{base}listing:{name}", "definition", "state"),
    ]
    for _ in range(10):
        record, is_changing, (listed, state_name) = yield from read_each(store, reads)
        if is_changing:
            yield from _finish(store, name)
        elif record:
            key = store.queue_key(text(record).split(" ", 3)[3], f"schedule:{name}")
            packed, version, retired = yield from store.command(
                "HMGET", key, "definition", "version", "retired"
            )
            if packed and not retired:
                return Located(definition.decode(name, packed), name, int(version))
        elif own or listed:
            return Located(own or definition.decode(name, listed), text(state_name or b"") or name, None)
        else:
            break
    raise not_found(name)


def not_found(name: str) -> ScheduleNotFoundError:
    """The error for a name that is neither stored nor listed."""
    return ScheduleNotFoundError(
        f"soloq has no schedule {name!r}: see soloq cron list. One from code is known once a worker that has "
        "it has started, and one of Go's can be changed only in its program."
    )


def set_pause(store: Store, located: Located, until: int | None) -> Operation[None]:
    """Pause it until that time, or with None, resume it."""
    while True:
        schedule, name, version = located
        moment = int((yield from now(store)) * 1000)
        if until is not None and until <= moment:
            raise UsageError("the end of the pause has passed already: give a later time")
        request = _request(store, "pause", name, version, ends=until or -moment)
        request |= _timing_fields(schedule, moment)
        if version is None:
            request["pause_version"] = yield from _index(store, "pause", name, ends=request["ends"])
            if request["pause_version"] is None:
                return
        if (yield from store.call(_CHANGE, store.queue_key(schedule.task.options.queue), request)):
            return
        located = yield from locate(store, schedule.name)


def for_tick(task: Task, tick: int) -> Task:
    """The task that a tick enqueues. With `reuse_id`, an archived task does not keep its id from the next."""
    return task.with_options(msgspec.structs.replace(task.options, scheduled_for=tick / 1000, reuse_id=True))


def check_queue(task: Task, queue: str) -> None:
    """A schedule's task is written in one step with its state, which is in its queue's slot."""
    if task.options.queue != queue:
        raise UsageError(f"a hook cannot move a schedule's task out of its queue, {queue!r}")


def run(store: Store, located: Located, hooks: list[EnqueueHook]) -> Operation[TaskHandle[Any]]:
    """Enqueue its task now."""
    task = for_tick(located.schedule.task, int((yield from now(store)) * 1000))
    with run_enqueue_hooks(hooks, [task]) as batch:
        batch.handles = yield from _enqueue(store, located, batch.tasks, is_backfill=False)
    return batch.handles[0]


def backfill(
    store: Store, located: Located, ticks: Sequence[int], hooks: list[EnqueueHook]
) -> Operation[list[TaskHandle[Any]]]:
    """Enqueue a task for each tick. Those that would be duplicates of each other run one after another."""
    task, handles = located.schedule.task, []
    unique = task.options.unique
    serial = Unique.serial(by=unique.by, key=unique.key) if isinstance(unique, Unique) else Unique.serial()
    is_exclusive = (unique or task.options.task_id) and not task.options.group
    task = task.using(task_id=None, unique=serial if is_exclusive else None)
    size = max(1, min(MAX_BATCH, MAX_BATCH_BYTES // (len(task.payload) + 1)))
    for start in range(0, len(ticks), size):
        with run_enqueue_hooks(hooks, [for_tick(task, t) for t in ticks[start : start + size]]) as batch:
            batch.handles = yield from _enqueue(store, located, batch.tasks, is_backfill=True)
        handles += batch.handles
    return handles


def _enqueue(
    store: Store, located: Located, tasks: Sequence[Task], *, is_backfill: bool
) -> Operation[list[TaskHandle[Any]]]:
    schedule, is_stored = located.schedule, located.version is not None
    name, queue = schedule.name, schedule.task.options.queue
    for task in tasks:
        check_queue(task, queue)
    prepared = [prepare_task(store, task) for task in tasks]
    request = {"name": name, "is_stored": is_stored, "is_backfill": is_backfill}
    rows = yield from call_adding(
        store, _RUN, queue, request | {"tasks": [*map(admit_params_of, prepared)]}, [p[2] for p in prepared]
    )
    if rows == 0:
        raise not_found(name)
    handles = []
    for task, each, row in zip(tasks, prepared, rows, strict=False):
        conflict = read_conflict(*row) if row else None
        if conflict and is_backfill:
            error = conflict_error(task, queue, conflict)
            error.args = (f"task {conflict.id!r} holds the key of {name!r}: backfill once it has ended",)
            raise error
        if conflict:
            raise_if_refused(task, conflict)
        handles.append(handle_for(store, task, each, conflict))
    if not is_stored:
        made = [handle for handle in handles if handle.outcome in (Outcome.CREATED, Outcome.REPLACED)]
        following = schedule.timing.after(moment := int((yield from now(store)) * 1000))
        yield from add_to_history(store, [HistoryEvent(name, each.id, moment, following) for each in made])
    return handles
