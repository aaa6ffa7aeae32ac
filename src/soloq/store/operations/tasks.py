"""Read one task, wait for it, or cancel it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from soloq.info import Ending, Progress, TaskInfo, TaskState, WaitReason
from soloq.model.encoding import DECODE_ERRORS
from soloq.store import messages
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH, UNREADABLE_TYPE
from soloq.store.failures import read_failures
from soloq.store.messages import as_datetime
from soloq.store.operations.reading import STORED_STATES
from soloq.store.script import Script
from soloq.store.store import Store

_DESCRIBE = Script("describe_task", writes=False)
_FIND_ENDED = Script("find_ended", writes=False)
_CANCEL = Script("cancel")
_ENDINGS: dict[bytes | None, Ending] = {
    b"failed": "failed",
    b"cancelled": "cancelled",
    b"archived": "archived",
}
_CLOCK_SKEW = 2


def read_progress(stored: bytes) -> Progress | None:
    try:
        return msgspec.json.decode(stored, type=Progress)
    except DECODE_ERRORS:
        return None


def _text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode(errors="replace")


def _ending(state: TaskState, stored: bytes | None, message: Any, archived_s: int) -> Ending | None:
    if state is not TaskState.ARCHIVED:
        return "succeeded" if state is TaskState.COMPLETED else None
    if stored in _ENDINGS:
        return _ENDINGS[stored]
    # Go stores no reason, but a failure that archives a task has the archive's time.
    return (
        "failed" if message.error_msg and archived_s - message.last_failed_at <= _CLOCK_SKEW else "archived"
    )


def read_info(store: Store, queue: str, now_ms: int, description: Sequence[Any]) -> TaskInfo | None:
    """From `describe` in lua/lib/lifecycle/describe.lua. None if there is no such task."""
    id, moment_ms, stored_state, stored, *extras = description
    result, progress, traceback, traceback_of, key, cancel, failures, since_ns, ended, reason = extras
    if (state := STORED_STATES.get(stored_state)) is None:
        return None
    message = messages.read_message(stored) or messages.TaskMessage(type=UNREADABLE_TYPE, payload=stored)
    # A Go server replaces the error, and knows nothing of the traceback.
    if traceback_of and not message.error_msg.encode().startswith(traceback_of):
        traceback = None
    waits_for = WaitReason(reason.decode()) if reason else None
    due_ms = {TaskState.PENDING: now_ms, TaskState.SCHEDULED: moment_ms, TaskState.RETRY: moment_ms}.get(
        state
    )
    has_due_time = waits_for not in (WaitReason.KEY, WaitReason.WORKFLOW)
    ended = _ending(state, ended, message, moment_ms // 1000)
    is_waiting = (state is TaskState.PENDING or waits_for) and since_ns and since_ns.isdigit()
    return TaskInfo(
        id=id.decode(errors="replace"),
        queue=queue,
        type=message.type,
        payload=message.payload,
        headers=messages.user_headers(message),
        state=state,
        max_retry=message.retry,
        retried=message.retried,
        last_error=message.error_msg or None,
        last_failed_at=as_datetime(message.last_failed_at),
        traceback=_text(traceback),
        timeout=messages.timeout_of(message),
        deadline=as_datetime(messages.deadline_of(message)),
        group=message.group_key or None,
        next_process_at=as_datetime(due_ms / 1000) if due_ms and has_due_time else None,
        orphaned=state is TaskState.ACTIVE and moment_ms <= now_ms,
        retention=messages.retention_of(message),
        completed_at=as_datetime(message.completed_at),
        result=result or None,
        progress=read_progress(progress) if progress else None,
        key=_text(key) or message.unique_key.removeprefix(store.queue_key(queue, "unique:")) or None,
        waits_for=waits_for,
        cancel_requested=cancel is not None,
        scheduled_for=as_datetime(messages.tick_of(message)),
        fair_key=messages.fair_key_of(message),
        priority=messages.priority_of(message),
        tags=messages.tags_of(message),
        failures=read_failures(failures),
        waiting_since=as_datetime(int(since_ns) / 1e9) if is_waiting else None,
        ended=ended,
        ended_at=ended and as_datetime(message.completed_at if ended == "succeeded" else moment_ms / 1000),
    )


def describe(store: Store, queue: str, id: str, *, awaits: bool = False) -> Operation[TaskInfo | None]:
    """The task, or the one that it was merged into. With `awaits`, its end will reach `listen_for_end`."""
    now_ms, description = yield from store.call(
        _DESCRIBE, store.queue_key(queue), {"id": id, "awaits": awaits}
    )
    return read_info(store, queue, now_ms, description)


def find_ended(store: Store, queue: str, ids: Sequence[str]) -> Operation[list[int]]:
    """Of tasks that were described with `awaits`, the places of those that are worth describing again."""
    found: list[int] = []
    for start in range(0, len(ids), MAX_BATCH):
        batch = [id.encode() for id in ids[start : start + MAX_BATCH]]
        places = yield from store.call(_FIND_ENDED, store.queue_key(queue), None, batch)
        found += [start + place for place in places]
    return found


def listen_for_end(store: Store, queue: str, id: str, listener: Callable[[], object]) -> Callable[[], None]:
    """Call `listener`, on another thread, whenever the task may have ended. Returns how to stop."""

    def on_message(_: bytes | None) -> None:
        listener()

    return store.session.subscriber.listen(store.queue_key(queue, "finished"), on_message, only=id)


def cancel(
    store: Store, queue: str, id: str, *, force: bool = False
) -> Operation[tuple[TaskState | None, bool]]:
    """Returns the state that the task was in, and whether it is or will be archived as cancelled."""
    request = {"id": id, "go_channel": store.global_key("cancel"), "force": force}
    state, cancelled = yield from store.call(_CANCEL, store.queue_key(queue), request)
    return STORED_STATES.get(state), bool(cancelled)
