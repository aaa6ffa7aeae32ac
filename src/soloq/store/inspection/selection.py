"""Count tasks for a question, and remember them, so that the answer is about those alone."""

from __future__ import annotations

import secrets
from typing import Any

from soloq.errors import TaskStateError
from soloq.info import TaskState
from soloq.model.task_actions import STATES_FOR, Selection
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import OnProgress
from soloq.store.connection.operation import Operation
from soloq.store.inspection import given, listing
from soloq.store.inspection.filters import filter_request
from soloq.store.script import Script
from soloq.store.store import Store

_SELECT = Script("inspect/select")
_ENDED = TaskState.ARCHIVED, TaskState.COMPLETED
_KEPT_FOR_ANSWER, _KEPT_FOR_ACTION = 600, 3600


def scope(
    store: Store, queue: str, action: str, state: TaskState | None, group: str | None, where: TaskFilter
) -> Operation[tuple[dict[tuple[TaskState | None, str | None], int], dict[str, Any]]]:
    """The places that an action goes through, with their sizes, and what its requests to walk.lua share."""
    sizes = yield from listing.places(store, queue, state, group, where.tag)
    shared = given(filter=filter_request(where))
    if state:
        return sizes, shared
    # A running task cannot be archived or deleted, and the caller must hear that one is left.
    # Work that succeeded is not done again, nor made to look failed.
    covered = dict.fromkeys(STATES_FOR[action], True) | {
        "active": action != "run",
        "completed": action == "delete",
    }
    sizes = {place: size for place, size in sizes.items() if place[0] is None or covered.get(place[0])}
    return sizes, shared | {"states": covered}


def select(
    store: Store,
    queue: str,
    action: str,
    state: TaskState | None,
    group: str | None,
    where: TaskFilter,
    progress: OnProgress | None,
) -> Operation[Selection]:
    sizes, shared = yield from scope(store, queue, action, state, group, where)
    # Tasks go on starting and failing, and one that moves to a place already read is found on a second lap.
    places = [place for place in sizes if not state and place[0] not in (None, *_ENDED)] + list(sizes)
    token, count, seen, total = secrets.token_hex(8), 0, 0, sum(sizes[place] for place in places)
    for each, name in places:
        request = shared | given(state=each and each.value, group=name, token=token, kept=_KEPT_FOR_ANSWER)
        cursor: list[bytes] | None = []
        while cursor is not None:
            following, looked_at, count = yield from store.call(
                _SELECT, store.queue_key(queue), request, cursor
            )
            cursor, seen = [following] if following else None, seen + looked_at
            if progress:
                progress(min(seen, total), total)
    return Selection(count, token)


def take(store: Store, queue: str, selection: Selection) -> Operation[str]:
    """Reserve the selection for one action. Returns the key of its hash."""
    key = store.queue_key(queue, f"selected:{selection.token}")
    is_whole = (yield from store.command("HLEN", key)) >= selection.count
    if not is_whole or not (yield from store.command("EXPIRE", key, _KEPT_FOR_ACTION, writes=True)):
        raise TaskStateError(
            "the count of these tasks is too old, or was used already, so nothing was done. Start again."
        )
    # Under its new name, a later question cannot remove it.
    yield from store.command("RENAME", key, f"{key}:taken", writes=True)
    return f"{key}:taken"
