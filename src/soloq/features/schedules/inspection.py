"""Read schedules: Asynq's entries, soloq's lasting listings, and the state of each one's ticks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, cast

from soloq.features.schedules.values import ScheduleEntry, ScheduleEvent, SkipReason
from soloq.snapshots import Page
from soloq.store import messages
from soloq.store.connection.operation import Operation
from soloq.store.inspection import number
from soloq.store.inspection.processes import decode_each, read_living, time_of
from soloq.store.operations.reading import now, read_each, text
from soloq.store.operations.shards import ASSUMED_UP, Shards
from soloq.store.store import Store

LISTING_BASE = "schedulers:{soloq}:"
_OVERDUE_AFTER = 10
_STATE_FIELDS = "last", "next", "tick", "skipped", "skip_tick", "skip_reason"
_NEVER = datetime.min.replace(tzinfo=UTC)


def entries(store: Store, shards: Shards = ASSUMED_UP) -> Operation[list[ScheduleEntry]]:
    """The schedules that living processes run, and soloq's that no process runs now."""
    moment = yield from now(store)
    lists = yield from read_living(store, "schedulers", moment, "LRANGE", 0, -1, shards=shards)
    (names,) = yield from shards.read_each(
        store, [("ZRANGE", store.global_key(LISTING_BASE + "listed"), 0, -1)]
    )
    return (yield from _joined(store, lists, [text(name) for name in names or ()], moment, shards))


def entry(store: Store, entry_id: str) -> Operation[ScheduleEntry | None]:
    """One of `entries`. Only a schedule that soloq runs now can be read without reading them all."""
    moment = yield from now(store)
    index, key = store.global_key("schedulers"), store.global_key(f"{LISTING_BASE}entry:{entry_id}")
    expires, stored = yield from read_each(store, [("ZSCORE", index, key), ("LRANGE", key, 0, -1)])
    is_living = stored and expires is not None and float(expires) >= int(moment)
    found = (
        yield from _joined(store, [stored], [entry_id], moment, ASSUMED_UP) if is_living else entries(store)
    )
    return next((each for each in found if each.id == entry_id), None)


def _joined(
    store: Store, lists: Sequence[Any], names: Sequence[str], moment: float, shards: Shards
) -> Operation[list[ScheduleEntry]]:
    """The entries in living processes' lists, together with the listings of these names."""
    living = [_entry(each) for stored in lists for each in decode_each(messages.SchedulerEntry, stored or ())]
    # Several workers may report one schedule. The latest report wins.
    by_id = {e.id: e for e in sorted(living, key=lambda e: (e.prev or _NEVER, e.next or _NEVER))}

    base = store.global_key(LISTING_BASE)
    reads = [("HMGET", f"{base}listing:{name}", "entry", "queue", "due") for name in names]
    listed = [
        (_entry(message), text(row[1]), number(row[2]))
        for row in (yield from read_each(store, reads))
        if row and all(row)
        for message in decode_each(messages.SchedulerEntry, row[:1])
    ]
    states = yield from shards.read_each(
        store,
        [("HMGET", store.queue_key(queue, f"schedule:{e.id}"), *_STATE_FIELDS) for e, queue, _ in listed],
    )
    for (entry, _, due), state in zip(listed, states, strict=True):
        current = by_id.get(entry.id) or replace(entry, running=False)
        by_id[entry.id] = _with_state(current, state or [None] * len(_STATE_FIELDS), due, moment)
    return sorted(by_id.values(), key=lambda entry: (entry.type, entry.spec, entry.id))


def _entry(message: Any) -> ScheduleEntry:
    return ScheduleEntry(
        id=message.id,
        spec=message.spec,
        type=message.task_type,
        payload=message.task_payload,
        options=list(message.enqueue_options),
        next=time_of(message.next_enqueue_time),
        prev=time_of(message.prev_enqueue_time),
    )


def _with_state(entry: ScheduleEntry, state: list[bytes | None], due: int, moment: float) -> ScheduleEntry:
    last, following, tick, skipped, skip_tick = map(number, state[:5])
    if last >= due:
        # The tick was taken after the listing was written. Workers of 0.1.0 do not store `next`.
        due = following if following > last else round(entry.next.timestamp() * 1000) if entry.next else due
    late = moment - due / 1000
    return replace(
        entry,
        last_tick=messages.as_datetime(tick / 1000),
        overdue=late > _OVERDUE_AFTER,
        overdue_seconds=late if late > _OVERDUE_AFTER else 0,
        skipped=skipped,
        last_skip=messages.as_datetime(skip_tick / 1000),
        last_skip_reason=cast(SkipReason, text(state[5])) if state[5] else None,
    )


def history(store: Store, entry_id: str, start: int, size: int) -> Operation[Page[ScheduleEvent]]:
    """A page of what a schedule has enqueued, newest first."""
    key, end = store.global_key(f"scheduler_history:{entry_id}"), start + size
    total, stored = yield from read_each(store, [("ZCARD", key), ("ZREVRANGE", key, start, end - 1)])
    events = decode_each(messages.SchedulerEnqueueEvent, stored or ())
    items = [ScheduleEvent(event.task_id, time_of(event.enqueue_time)) for event in events]
    return Page(items, total or 0, end if end < (total or 0) else None)


def forget(store: Store, entry_id: str) -> Operation[bool]:
    """Delete a schedule's listing. Returns whether it had one."""
    base = store.global_key(LISTING_BASE)
    removed, _ = yield from store.scatter(
        [("ZREM", base + "listed", entry_id), ("DEL", f"{base}listing:{entry_id}")]
    )
    return bool(removed)
