"""Read schedules: Go's entries, the listings of those from code, stored ones, and their states."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, cast

from soloq.errors import UsageError
from soloq.features.schedules import cron, definition
from soloq.features.schedules.schedule import Schedule
from soloq.features.schedules.store import DUE, INDEX, LISTING
from soloq.features.schedules.values import ScheduleEntry, ScheduleEvent, SkipReason
from soloq.model.durations import duration_text
from soloq.model.options import DEFAULTS, Options
from soloq.model.unique import Unique
from soloq.snapshots import Page
from soloq.store import messages
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.inspection import number
from soloq.store.inspection.processes import count_by_queue, decode_each, time_of
from soloq.store.operations.reading import now, read_each, text
from soloq.store.operations.shards import ASSUMED_UP, Shards, discover_queues
from soloq.store.script import Script
from soloq.store.store import Store

_SEARCH = Script("schedules/search", writes=False)
_OVERDUE_AFTER = 10
_STATE_FIELDS = "last", "next", "tick", "enqueued", "paused", "skipped", "skip_tick", "skip_reason"
_NEVER = datetime.min.replace(tzinfo=UTC)


def entries(store: Store, shards: Shards, most_stored: int | None) -> Operation[list[ScheduleEntry]]:
    """Go's and those from code, then stored ones: the first by name, and each queue's most overdue."""
    moment = yield from now(store)
    found = yield from _unstored(store, moment, shards)
    last = -1 if most_stored is None else most_stored - 1
    (names,) = yield from shards.read_each(store, [("ZRANGE", store.global_key(INDEX + "names"), 0, last)])
    names = [text(name) for name in names or ()]
    if len(names) == most_stored:
        names += set((yield from _late_names(store, moment, 1, shards))).difference(names)
    return found + (yield from _stored(store, names, moment, shards))


def page(store: Store, search: str, overdue: bool, start: int, size: int) -> Operation[Page[ScheduleEntry]]:
    """Go's and those from code, the overdue ones first, and then the stored ones by name."""
    moment, key, wanted = (yield from now(store)), store.global_key(INDEX + "names"), search.casefold()
    others = [
        each
        for each in (yield from _unstored(store, moment, ASSUMED_UP))
        if wanted in f"{each.id}\n{each.type}".casefold() and (each.overdue or not overdue)
    ]
    items = sorted(others, key=lambda each: not each.overdue)[start : start + size]
    skip, most = max(start - len(others), 0), size - len(items)
    if overdue:
        names = yield from _late_names(store, moment, MAX_BATCH, ASSUMED_UP)
        late = yield from _stored(store, [n for n in names if wanted in n.casefold()], moment, ASSUMED_UP)
        late = [each for each in late if each.overdue]
        count, items = len(late), items + late[skip : skip + most]
    else:
        if search:
            count, found = yield from _search(store, search, skip, most)
        else:
            count, found = yield from store.scatter([("ZCARD", key), ("ZRANGE", key, skip, skip + most)])
        items += yield from _stored(store, [text(name) for name in found[:most]], moment, ASSUMED_UP)
    total = len(others) + count
    return Page(items, total, start + size if start + size < total else None)


def has_overdue(store: Store) -> Operation[bool]:
    """Whether any queue's stored schedules are behind."""
    moment = yield from now(store)
    names = yield from _late_names(store, moment, 1, ASSUMED_UP)
    return any(each.overdue for each in (yield from _stored(store, names, moment, ASSUMED_UP)))


def _search(store: Store, search: str, skip: int, most: int) -> Operation[tuple[int, list[bytes]]]:
    # Lua knows the case of ASCII letters only.
    request: dict[str, Any] = {"text": search.encode().lower().decode(), "after": ""}
    count, found = 0, list[bytes]()
    while True:
        request |= {"skip": skip - count, "most": most - len(found)}
        after, matched, names = yield from store.call(_SEARCH, store.global_key(INDEX), request)
        count, found = count + matched, found + names
        if not after:
            return count, found
        request["after"] = text(after)


def _late_names(store: Store, moment: float, most: int, shards: Shards) -> Operation[list[str]]:
    """Up to `most` stored schedules of each queue that no worker has looked at in time."""
    queues, cutoff = (yield from discover_queues(store))[0], int((moment - _OVERDUE_AFTER) * 1000)
    reads = [("ZRANGEBYSCORE", store.queue_key(queue, DUE), 0, cutoff, "LIMIT", 0, most) for queue in queues]
    return [text(name) for names in (yield from shards.read_each(store, reads)) for name in names or ()]


def entry(store: Store, entry_id: str) -> Operation[ScheduleEntry | None]:
    """One of `entries`. Only one of Go's needs a read of them all."""
    moment = yield from now(store)
    found = (yield from _stored(store, [entry_id], moment, ASSUMED_UP)) or (
        (yield from _listed(store, [entry_id], moment, ASSUMED_UP))
        or (yield from _from_go(store, moment, ASSUMED_UP))
    )
    return next((each for each in found if each.id == entry_id), None)


def _unstored(store: Store, moment: float, shards: Shards) -> Operation[list[ScheduleEntry]]:
    (names,) = yield from shards.read_each(store, [("ZRANGE", store.global_key(INDEX + "listed"), 0, -1)])
    found = yield from _listed(store, [text(name) for name in names or ()], moment, shards)
    found += yield from _from_go(store, moment, shards)
    return sorted(found, key=lambda entry: (entry.type, entry.spec, entry.id))


def _from_go(store: Store, moment: float, shards: Shards) -> Operation[list[ScheduleEntry]]:
    index, ours = store.global_key("schedulers"), store.global_key(INDEX).encode()
    (keys,) = yield from shards.read_each(store, [("ZRANGEBYSCORE", index, int(moment), "+inf")])
    reads = [("LRANGE", key, 0, -1) for key in keys or () if not key.startswith(ours)]
    lists = yield from shards.read_each(store, reads)
    living = [_entry(each) for stored in lists for each in decode_each(messages.SchedulerEntry, stored or ())]
    # Several processes may report one schedule. The latest report wins.
    return list(
        {e.id: e for e in sorted(living, key=lambda e: (e.prev or _NEVER, e.next or _NEVER))}.values()
    )


def _listed(
    store: Store, names: Sequence[str], moment: float, shards: Shards
) -> Operation[list[ScheduleEntry]]:
    if not names:
        return []
    base, fields = store.global_key(INDEX), ("entry", "queue", "due", "state", "definition")
    keys = [f"{base}entry:{name}" for name in names]
    (expiries,) = yield from shards.read_each(store, [("ZMSCORE", store.global_key("schedulers"), *keys)])
    rows = yield from shards.read_each(store, [("HMGET", f"{base}listing:{n}", *fields) for n in names])
    listed = [
        (message, row, float(expires or 0) >= int(moment))
        for row, expires in zip(rows, expiries or [0] * len(rows), strict=True)
        if row and all(row[:3])
        for message in decode_each(messages.SchedulerEntry, row[:1])
    ]
    keys = [store.queue_key(text(r[1]), f"schedule:{text(r[3] or b'') or m.id}") for m, r, _ in listed]
    states = yield from shards.read_each(store, [("HMGET", key, *_STATE_FIELDS) for key in keys])
    found = []
    for (message, (_, queue, due, _, packed), is_running), state in zip(listed, states, strict=True):
        schedule = None
        with suppress(UsageError):
            schedule = definition.decode(message.id, packed) if packed else None
        known = _state_fields(schedule, state or [None] * len(_STATE_FIELDS), number(due), moment)
        found.append(replace(_entry(message), source="code", queue=text(queue), running=is_running, **known))
    return found


def _stored(
    store: Store, names: Sequence[str], moment: float, shards: Shards
) -> Operation[list[ScheduleEntry]]:
    found: list[ScheduleEntry] = []
    workers = None
    for start in range(0, len(names), MAX_BATCH):
        queues = yield from _queues_of(store, names[start : start + MAX_BATCH])
        if queues and workers is None:
            workers = yield from count_by_queue(store, moment)
        keys = [store.queue_key(queue, f"schedule:{name}") for name, queue in queues.items()]
        rows = yield from shards.read_each(store, [("HMGET", k, "definition", *_STATE_FIELDS) for k in keys])
        for (name, queue), row in zip(queues.items(), rows, strict=True):
            if not row or not row[0]:
                continue
            known: dict[str, Any] = {"spec": "", "type": "(unreadable)", "payload": b"", "options": []}
            schedule = None
            with suppress(UsageError):
                task = (schedule := definition.decode(name, row[0])).task
                known = {"spec": spec_text(schedule), "type": task.type, "payload": task.payload}
                known["options"] = list(asynq_options(task.options))
            known |= {"next": None, "prev": None} | _state_fields(schedule, row[1:], 0, moment)
            is_served = bool(workers and workers[queue])
            found.append(ScheduleEntry(id=name, source="stored", queue=queue, running=is_served, **known))
    return found


def _queues_of(store: Store, names: Sequence[str]) -> Operation[dict[str, str]]:
    """The queues of the stored schedules among `names`."""
    (records,) = yield from read_each(store, [("HMGET", store.global_key(INDEX + "stored"), *names)])
    return {name: text(r).split(" ", 3)[3] for name, r in zip(names, records or (), strict=False) if r}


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


def _state_fields(schedule: Schedule | None, state: list[Any], due: int, moment: float) -> dict[str, Any]:
    """The fields of an entry that its state gives. `due` stands in where there is no definition."""
    last, following, tick, enqueued, paused, skipped, skip_tick = map(number, state[:7])
    now_ms, fields = int(moment * 1000), dict[str, Any]()
    is_paused, due = paused > now_ms, max(due, following)
    if schedule and paused == cron.NEVER:
        fields["next"] = None
    elif schedule:
        timing, offset, passed = schedule.timing, round(schedule.offset * 1000), max(last, paused - 1)
        due = cron.ticks_around(timing, passed)[2] + offset if passed else due
        upcoming = due if due > now_ms else timing.after(now_ms - offset) + offset
        fields["next"] = _time(upcoming)
    late = 0 if is_paused else moment - due / 1000
    return fields | {
        "prev": _time(enqueued),
        "start": schedule and schedule.start,
        "end": schedule and schedule.end,
        "paused": is_paused,
        "paused_until": _time(paused) if is_paused else None,
        "last_tick": _time(tick),
        "overdue": late > _OVERDUE_AFTER,
        "overdue_seconds": late if late > _OVERDUE_AFTER else 0,
        "skipped": skipped,
        "last_skip": _time(skip_tick),
        "last_skip_reason": cast(SkipReason, text(state[7])) if state[7] else None,
    }


def _time(milliseconds: int) -> datetime | None:
    return messages.as_datetime(milliseconds / 1000) if milliseconds < cron.NEVER else None


def history(store: Store, entry_id: str, start: int, size: int) -> Operation[Page[ScheduleEvent]]:
    """A page of what a schedule has enqueued, newest first."""
    end = start + size
    if queue := (yield from _queues_of(store, [entry_id])).get(entry_id):
        key = store.queue_key(queue, f"schedules:history:{entry_id}")
        total, stored = yield from read_each(store, [("LLEN", key), ("LRANGE", key, start, end - 1)])
        rows = (text(each).split(" ", 1) for each in stored or ())
        items = [ScheduleEvent(task_id, _time(int(at))) for at, task_id in rows]
    else:
        key = store.global_key(f"scheduler_history:{entry_id}")
        total, stored = yield from read_each(store, [("ZCARD", key), ("ZREVRANGE", key, start, end - 1)])
        events = decode_each(messages.SchedulerEnqueueEvent, stored or ())
        items = [ScheduleEvent(event.task_id, time_of(event.enqueue_time)) for event in events]
    return Page(items, total or 0, end if end < (total or 0) else None)


def forget(store: Store, entry_id: str) -> Operation[bool]:
    """Delete a schedule's listing. Returns whether it had one."""
    request = {"action": "unlist", "names": [entry_id], "cutoff": cron.NEVER}
    return bool((yield from store.call(LISTING, store.global_key(INDEX), request)))


def spec_text(schedule: Schedule) -> str:
    """The spec as Asynq writes it, with its zone."""
    has_zone = schedule.tz not in (UTC, None) and not schedule.spec.lower().startswith("@every")
    return f"CRON_TZ={schedule.tz} {schedule.spec}" if has_zone else schedule.spec


def asynq_options(options: Options) -> Iterator[str]:
    """The options as Asynq writes them."""
    for word, value in ("Queue", options.queue), ("TaskID", options.task_id), ("Group", options.group):
        if value:
            yield f"{word}({json.dumps(value, ensure_ascii=False)})"
    if options.max_retry != DEFAULTS.max_retry:
        yield f"MaxRetry({options.max_retry})"
    durations = {
        "Timeout": options.timeout,
        "Unique": options.unique,
        "ProcessIn": options.delay,
        "Retention": options.retention,
    }
    for word, seconds in durations.items():
        if isinstance(seconds, Unique):
            yield f"Policy({seconds.policy})"
        elif seconds:
            yield f"{word}({duration_text(seconds)})"
    if options.deadline:
        moment = datetime.fromtimestamp(options.deadline, UTC)
        yield f"Deadline({moment.ctime()[:-4]}UTC {moment.year})"
