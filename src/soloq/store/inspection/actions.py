"""Run, archive, cancel, delete, reschedule and edit tasks, in small batches."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from soloq.errors import (
    DuplicateTaskError,
    PayloadError,
    RunCleanedUpError,
    SoloqError,
    StoreError,
    TaskNotFoundError,
    TaskStateError,
    UsageError,
)
from soloq.features.workflows import jobs as run_jobs
from soloq.features.workflows.values import UNDOS_NEED_KEY
from soloq.info import TaskState
from soloq.model.json_call import as_json_call
from soloq.model.options import Options
from soloq.model.secrets import kept_marked
from soloq.model.task import Task, key_name, trusted_task
from soloq.model.task_actions import STATES_FOR, TASK_ACTIONS, Selection
from soloq.model.task_filter import ALL_TASKS, TaskFilter
from soloq.model.unique import Unique, pick_fields
from soloq.model.validation import brief
from soloq.snapshots import BulkResult, OnProgress
from soloq.store import messages
from soloq.store.connection.operation import Operation
from soloq.store.constants import LONGEST_LABEL, MAX_BATCH
from soloq.store.inspection import given, selection, tenants
from soloq.store.operations import archive
from soloq.store.operations.reading import text
from soloq.store.script import Script
from soloq.store.store import Store

_ON_IDS = Script("inspect/act_on_ids", replicated=True)
_ON_STATE = Script("inspect/act_on_state", replicated=True)
_EDIT = Script("inspect/edit", replicated=True)
_ERRORS_KEPT = 100
_REMEDIES = {
    "active": "Cancel it first, or wait for it to end.",
    "aggregating": "It waits for its group: run it to take it out.",
}


def not_found(queue: str, id: str) -> TaskNotFoundError:
    return TaskNotFoundError(
        f"queue {brief(queue)} has no task {brief(id)}. A task that succeeds is kept only for its retention."
    )


def _error(verb: str, queue: str, id: str, reason: bytes, other: bytes, stored: bytes | None) -> SoloqError:
    cannot, state = f"cannot {verb} task {id!r} in queue {queue!r}", text(stored) if stored else None
    holder = f"task {text(other)!r}, which {f'is {state}' if state else 'has ended'}"
    if reason == b"missing":
        return not_found(queue, id)
    if reason == b"moved":
        return TaskStateError(f"{cannot}: it is {state} now.")
    if reason == b"expired":
        return TaskStateError(
            f"{cannot}: its deadline has passed, so it would not start. Enqueue a new task."
        )
    if reason in (b"duplicate", b"undos_need_key"):
        remedy = "Wait, or cancel or free the key." if reason == b"duplicate" else UNDOS_NEED_KEY
        message = f"{cannot}: the uniqueness key belongs to {holder}. {remedy}"
        return DuplicateTaskError(message, text(other), queue, state)
    if reason == b"parked":
        return TaskStateError(
            f"{cannot}: it waits for its key behind {holder}. It starts when the key is free."
        )
    if reason == b"needed":
        # In place of a state, this refusal has the run's queue, or nothing for the task's own.
        return TaskStateError(
            f"{cannot} by its tag or fair key: workflow run {text(other)!r} in queue {state or queue!r} "
            "waits for it. Cancel that run, or name this task by its id."
        )
    if reason == b"state" and state in STATES_FOR.get(verb, ()):
        return TaskStateError(
            f"{cannot}: it is {state}, and its work would be done twice. If you mean that, name the state: "
            f'state="{state}", or --state {state}.'
        )
    if reason == b"barred":
        return TaskStateError(
            f"{cannot}: it is a step of workflow run {text(other)!r}, which has cleaned up since, perhaps "
            "with a refund. Run that run again instead."
        )
    if reason == b"owes_undo":
        return TaskStateError(
            f"{cannot}: it is a workflow run whose undoing is not finished. Run it again, or use force."
        )
    if reason == b"succeeded":
        return TaskStateError(
            f"{cannot}: it is a workflow run that has succeeded. In the archive it would pass for a failure, "
            "and might be run again. If you mean that, use force."
        )
    if reason == b"live_run":
        return TaskStateError(
            f"{cannot}: it is a workflow run that has not ended, and would not clean up. Cancel it first, "
            "or skip its clean-up with force=True or --force."
        )
    if reason == b"cleaned_up":
        return RunCleanedUpError(
            f"{cannot}: the workflow's own code cleaned up after its failure, perhaps with a refund. "
            "Resume the run where it failed, or rewind it to a step, on its page or with `soloq workflow`."
        )
    if reason == b"aggregated":
        return TaskStateError(f"{cannot}: an aggregator is working on it.")
    return TaskStateError(f"{cannot}: it is {state}. {_REMEDIES.get(state or '', '')}".rstrip())


def request_for(store: Store, action: str, **fields: Any) -> dict[str, Any]:
    """What `act` in lua/inspect/actions.lua needs."""
    guarded = TASK_ACTIONS[action].only_if_named if action in TASK_ACTIONS else ()
    allowed = {state: state not in guarded or state == fields.get("state") for state in STATES_FOR[action]}
    return given(action=action, allowed=allowed, go_channel=store.global_key("cancel"), **fields)


def _run_batch(
    store: Store, script: Script, queue: str, request: dict[str, Any], blobs: Sequence[bytes], done: int
) -> Operation[Any]:
    try:
        return (yield from store.call(script, store.queue_key(queue), request, blobs))
    except StoreError as error:
        if done:
            error.add_note(
                f"{done:,} tasks were already done before this error. Repeat the action to finish."
            )
        raise


def on_ids(
    store: Store,
    queue: str,
    action: str,
    ids: Sequence[bytes],
    progress: OnProgress | None = None,
    **fields: Any,
) -> Operation[BulkResult]:
    result, position, request = BulkResult(), 0, request_for(store, action, **fields)
    while position < len(ids):
        batch = ids[position : position + MAX_BATCH]
        taken, stopping, *refusals = yield from _run_batch(store, _ON_IDS, queue, request, batch, result.done)
        position += taken
        result.done += taken - len(refusals)
        result.stopping += stopping
        result.skipped += len(refusals)
        for id, *why in refusals:
            result.moved += "state" in request and why[0] in (b"moved", b"missing")
            result.errors[text(id)] = _error(action, queue, text(id), *why)
        if progress:
            progress(position, len(ids))
    yield from _after_archiving(store, queue, action)
    return result


def _after_archiving(store: Store, queue: str, action: str) -> Operation[None]:
    """The queue may have no worker to stop its runs' steps elsewhere, or to log what left the archive."""
    if action in TASK_ACTIONS and TASK_ACTIONS[action].archives_as:
        yield from run_jobs.stop_steps(store, queue, here=False)
        with suppress(StoreError):
            yield from archive.trim(store, queue)


def _passes(action: str, state: TaskState | None) -> list[dict[str, bool]]:
    if state not in (TaskState.SCHEDULED, None) or action == "run":
        return [{}]
    # Followers go first, or removing their holder would make them pending.
    return [{"parked": True}, {"unparked": True}]


def on_state(
    store: Store,
    queue: str,
    action: str,
    state: TaskState | None,
    group: str | None = None,
    where: TaskFilter = ALL_TASKS,
    progress: OnProgress | None = None,
    **fields: Any,
) -> Operation[BulkResult]:
    """Tasks that are in the state throughout are all reached. Those that arrive meanwhile may be.

    With a tag or a fair key and no state, all of its tasks are reached, however they move, and none starts
    while they are being removed. The steps that a workflow still waits for are left: see needed.lua.
    """
    act = partial(_on_places, store, queue, action, state, group, where, progress, fields)
    removes_pending = action != "run" and state in (None, TaskState.PENDING)
    return (yield from tenants.holding(store, queue, where, act) if removes_pending else act(None))


def _on_places(
    store: Store,
    queue: str,
    action: str,
    state: TaskState | None,
    group: str | None,
    where: TaskFilter,
    progress: OnProgress | None,
    fields: dict[str, Any],
    hold: str | None,
) -> Operation[BulkResult]:
    sizes, scope = yield from selection.scope(store, queue, action, state, group, where)
    result, seen, total = BulkResult(), 0, sum(sizes.values())
    common = (
        request_for(store, action, state=state and state.value, token=secrets.token_hex(4), **fields)
        | scope
        | given(hold=hold)
    )
    places = [(each, common | given(state=each and each.value, group=name)) for each, name in sizes]
    requests = [request | part for each, request in places for part in _passes(action, each)]
    # A step may be met before the run that waits for it. So those that were needed get a second look.
    second_look = [request | {"needed": True} for _, request in places]
    first_passes = len(requests)
    for number, request in enumerate(requests):
        if number == first_passes:
            yield from run_jobs.stop_steps(store, queue)
        cursor: list[bytes] | None = []
        while cursor is not None:
            reply = yield from _run_batch(store, _ON_STATE, queue, request, cursor, result.done)
            following, looked_at, done, stopping, *refusals = reply
            cursor = [following] if following else None
            seen += looked_at
            result.done += done
            result.stopping += stopping
            if "needed" not in request and any(why == b"needed" for _, why, *_ in refusals):
                refusals = [refusal for refusal in refusals if refusal[1] != b"needed"]
                requests += second_look
                second_look = []
            result.skipped += len(refusals)
            for id, *why in refusals[: _ERRORS_KEPT - len(result.errors)]:
                result.errors[text(id)] = _error(action, queue, text(id), *why)
            if progress:
                progress(min(seen, total), total)
    yield from _after_archiving(store, queue, action)
    return result


def finish_deletions(store: Store, queue: str) -> Operation[None]:
    """For a queue that is being removed: stop the steps that its deleted runs have in other queues."""
    return run_jobs.release_all(store, queue)


def on_selection(
    store: Store, queue: str, only: Selection, act: Callable[..., Operation[BulkResult]]
) -> Operation[BulkResult]:
    """Limit `act`, which is `on_state` with its arguments, to the tasks that were counted."""
    if not only.count:
        return BulkResult()
    key = yield from selection.take(store, queue, only)
    result = yield from act(only=key)
    with suppress(StoreError):
        yield from store.command("UNLINK", key, writes=True)
    result.moved = max(only.count - result.done - result.skipped, 0)
    result.skipped += result.moved
    return result


def _key_after_edit(
    message: Any, old_name: str, rule: bytes | None, new: Task | bytes
) -> tuple[str, str, str | None]:
    """As `Task.key_names`. See `rule_of` for where a rule says that its key came from."""
    source = msgspec.json.decode(rule)[3] if rule else None
    if isinstance(new, Task) and new.options.unique and source is not None:
        return new.key_names()
    if source == "function":
        raise UsageError(
            "this task's uniqueness key comes from a function, which only its app can call. In place of "
            "bytes, pass a Task that has the same unique=, such as the one that .task(...) makes."
        )
    if source == "key":
        return old_name, "", None
    payload, options = new.payload if isinstance(new, Task) else new, Options(unique=Unique(by=source))
    if isinstance(new, Task) and new.origin is not None:
        return new.with_options(options).key_names()
    is_call = messages.shape_of(message) or old_name != key_name(message.type, message.payload)
    edited = as_json_call(trusted_task(message.type, payload, options), keyed_by_bytes=not is_call)
    name, label, canonical = edited.key_names()
    if source is not None:
        # The task may go by the name of an equal call, which only its app can work out.
        with suppress(PayloadError):
            name = old_name if label == pick_fields(message.payload, source) else name
    return name, label, canonical


def edit(store: Store, queue: str, id: str, new: Task | bytes) -> Operation[None]:
    refusal = [b"changed"]
    while refusal and refusal[0] == b"changed":
        stored, key, rule = yield from store.command(
            "HMGET", store.queue_key(queue, f"t:{id}"), "msg", "key", "rule"
        )
        if stored is None:
            raise not_found(queue, id)
        if (message := messages.read_message(stored)) is None:
            raise TaskStateError(f"cannot edit task {id!r} in queue {queue!r}: its message is unreadable.")
        if isinstance(new, Task) and new.type != message.type:
            raise UsageError(f"task {id!r} has the type {message.type!r}, not {new.type!r}: it cannot change")
        if isinstance(new, bytes):
            new = kept_marked(new, message.payload)
        old_name = text(key) if key else message.unique_key.removeprefix(store.queue_key(queue, "unique:"))
        name, label, canonical = _key_after_edit(message, old_name, rule, new) if old_name else ("", "", None)
        if name != old_name:
            spelling = yield from store.command(
                "HGET", store.queue_key(queue, "spellings"), canonical or name
            )
            # An equal call stays with its key, and in its line.
            name = old_name if old_name in (canonical, spelling and text(spelling)) else name
        shape = new.shape if isinstance(new, Task) else messages.shape_of(message)
        header = b"" if shape == messages.shape_of(message) else messages.shape_field(shape or "")
        request = given(
            id=id,
            rule=rule and text(rule),
            old_name=old_name,
            name=name,
            canonical=canonical,
            label=label[:LONGEST_LABEL] or None,
        )
        payload = new.payload if isinstance(new, Task) else new
        refusal = yield from store.call(_EDIT, store.queue_key(queue), request, [payload, header])
    if refusal:
        raise _error("edit", queue, id, *refusal[:3])
