"""Pages of tasks, and tasks by id."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from math import ceil
from typing import Any

from soloq.features.groups.inspection import groups
from soloq.info import TaskInfo, TaskState
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import Page
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.inspection import given, queues
from soloq.store.inspection.batches import KeyScan
from soloq.store.inspection.filters import filter_request, unquoted
from soloq.store.operations.reading import glob_escaped, read_each
from soloq.store.operations.tasks import describe, read_info
from soloq.store.script import Script
from soloq.store.store import Store

_LIST = Script("inspect/list", writes=False)
MOST_SEARCHED = 5000
"""Most filters have no index, so one page of a filtered listing looks at no more than these."""
_PLACE_SPAN = 2**28
# While a hold keeps tasks from starting, they move only from an earlier one of these to a later one.
_IN_ORDER_OF_MOVES = ("active", "retry", "scheduled", "aggregating", "pending", "archived", "completed")
MOST_FOUND = 100
"""The most tasks that a part of an id finds."""


def one(store: Store, queue: str, id: str) -> Operation[TaskInfo | None]:
    (fields,) = yield from read_each(store, [("HLEN", store.queue_key(queue, f"t:{id}"))])
    return None if fields is None else (yield from describe(store, queue, id))


def find(store: Store, typed: str, names: Sequence[str] | None = None) -> Operation[list[TaskInfo]]:
    """The tasks with this id, in these queues or in all. It may be pasted with quotes, or in capitals."""
    names = (yield from queues.names(store)) if names is None else names
    found: list[TaskInfo] = []
    for id in filter(None, dict.fromkeys([typed, typed.strip(), bare := unquoted(typed), bare.lower()])):
        bases = map(store.queue_key, names)
        counts = yield from store.scatter(
            [("EXISTS", f"{each}t:{id}", f"{each}alias:{id}") for each in bases]
        )
        for queue, count in zip(names, counts, strict=True):
            if count and (info := (yield from one(store, queue, id))):
                found.append(info)
        if found:
            break
    return found


def find_by_ends(store: Store, start: str, end: str) -> Operation[list[TaskInfo]]:
    """Tasks whose id has this start and this end. It scans all keys of every server."""
    found: dict[tuple[str, str], TaskInfo] = {}
    scan = KeyScan(store, (yield from queues.names(store)), f"t:{glob_escaped(start)}*{glob_escaped(end)}")
    while not scan.complete and len(found) < MOST_FOUND:
        for queue, keys in (yield from scan.next_page()).items():
            ids = [key[2:] for key in keys if key.startswith(f"t:{start}".encode())][:MOST_FOUND]
            found |= {(queue, info.id): info for info in (yield from by_ids(store, queue, None, ids))}
    return [found[place] for place in sorted(found)][:MOST_FOUND]


def places(
    store: Store, queue: str, state: TaskState | None, group: str | None, tag: str | None = None
) -> Operation[dict[tuple[TaskState | None, str | None], int]]:
    """Where a walk goes, by state and group, and how many tasks each place has. No state means every state.

    With a `tag` there is one place, and its size is how many entries that has in the index.
    """
    if tag:
        index = store.queue_key(queue, "tags")
        return {(state, group): (yield from store.command("ZLEXCOUNT", index, f"[{tag}\n", f"({tag}\v"))}
    if group is not None:
        return {(state, group): (yield from store.command("ZCARD", store.queue_key(queue, f"g:{group}")))}
    (info,) = yield from queues.stats(store, [queue], memory=False)
    found: dict[tuple[TaskState | None, str | None], int] = {}
    for each in [state] if state else map(TaskState, _IN_ORDER_OF_MOVES):
        if each is TaskState.AGGREGATING:
            found |= {(each, one.group): one.size for one in (yield from groups(store, queue))}
        else:
            found[each, None] = info.count(each)
    return found


def _fetch_bytes(store: Store, queue: str, descriptions: list[list[Any]]) -> Operation[None]:
    """Complete the descriptions that lack their message and result."""
    base = store.queue_key(queue, "t:").encode()
    commands = [("HMGET", base + description[0], "state", "msg", "result") for description in descriptions]
    for description, fields in zip(descriptions, (yield from read_each(store, commands)), strict=True):
        # A task that waits for its turn is stored as scheduled.
        waits_for_turn = fields and (description[2], fields[0]) == (b"pending", b"scheduled")
        description[2:5] = [b"pending", *fields[1:]] if waits_for_turn else fields or [None] * 3


def _run_batch(
    store: Store, queue: str, state: TaskState | None, request: dict[str, Any], ids: Sequence[bytes] = ()
) -> Operation[tuple[int, int, list[TaskInfo]]]:
    """Returns the state's size, how many tasks were looked at, and those that are to be listed."""
    request = given(state=state and state.value, **request)
    now_ms, total, seen, described, large = yield from store.call(_LIST, store.queue_key(queue), request, ids)
    yield from _fetch_bytes(store, queue, [described[place - 1] for place in large])
    infos = (read_info(store, queue, now_ms, description) for description in described)
    return total, seen, [info for info in infos if info and state in (None, info.state)]


def by_ids(
    store: Store, queue: str, state: TaskState | None, ids: Sequence[bytes]
) -> Operation[list[TaskInfo]]:
    """Those of the tasks that are in the state."""
    found: list[TaskInfo] = []
    position = 0
    while position < len(ids):
        _, seen, infos = yield from _run_batch(store, queue, state, {}, ids[position : position + MAX_BATCH])
        found += infos
        position += seen
    return found


def tasks(
    store: Store,
    queue: str,
    state: TaskState | None,
    group: str | None,
    where: TaskFilter,
    start: int,
    size: int,
) -> Operation[Page[TaskInfo]]:
    if where.tag or group or state not in (None, TaskState.AGGREGATING):
        return (yield from _page(store, queue, state, group, where, start, size))
    # The cursor holds which of the places it is in, and its position there.
    by_place, found = (yield from places(store, queue, state, None)), list[TaskInfo]()
    (first, start), total = divmod(start, _PLACE_SPAN), sum(by_place.values())
    for index, (place, count) in islice(enumerate(by_place.items()), first, None):
        if len(found) == size:
            return Page(found, total, index * _PLACE_SPAN)
        if count:
            page = yield from _page(store, queue, *place, where, start, size - len(found))
            found += page.items
            if page.next_cursor is not None:
                return Page(found, total, index * _PLACE_SPAN + page.next_cursor)
        start = 0
    return Page(found, total, None)


def _page(
    store: Store,
    queue: str,
    state: TaskState | None,
    group: str | None,
    where: TaskFilter,
    start: int,
    size: int,
) -> Operation[Page[TaskInfo]]:
    found: dict[str, TaskInfo] = {}
    position, end = start, start + (max(size, MOST_SEARCHED) if where else size)
    # Filtering reads the whole message, so among large tasks a page gets less far.
    batches_left = ceil((end - start) / MAX_BATCH) if where else size
    common = {"group": group, "filter": filter_request(where)}
    while True:
        window = {"start": position, "look": min(MAX_BATCH, end - position), "want": size - len(found)}
        total, seen, infos = yield from _run_batch(store, queue, state, common | window)
        found |= {info.id: info for info in infos}
        position, batches_left = position + seen, batches_left - 1
        if position >= min(total, end) or len(found) == size or not batches_left:
            return Page(list(found.values()), total, position if position < total else None)
