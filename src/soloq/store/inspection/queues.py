"""Figures about queues, and pausing them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from soloq.errors import StoreFullError
from soloq.features.groups.inspection import groups
from soloq.snapshots import Backlog, DailyStats, DedupCount, Overview, QueueInfo
from soloq.store.connection.operation import Operation
from soloq.store.inspection import LISTED_STATES, number, processes
from soloq.store.operations.enqueue import list_queue
from soloq.store.operations.maintenance import queue_names
from soloq.store.operations.reading import now, read_each, text
from soloq.store.operations.shards import discover_queues, probe
from soloq.store.script import Script
from soloq.store.store import Store

_STATS = Script("inspect/stats", writes=False)

_PAUSE = Script("inspect/pause", replicated=True)
# Redis may serve a whole pipeline before any other client.
_QUEUES_AT_ONCE = 100
_QUEUES_SAMPLED_AT_ONCE = 20
# With more groups than this, their tasks are estimated from this many.
_GROUPS_COUNTED = 5000


def _usable(listed: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(listed) if name.strip()]


def names(store: Store) -> Operation[list[str]]:
    return _usable((yield from queue_names(store)))


def overview(store: Store, *, memory: bool) -> Operation[Overview]:
    listed, has_all_names = yield from discover_queues(store)
    shards, reachable, unreachable = (yield from probe(store)), list[str](), list[str]()
    for queue in _usable(listed):
        is_up = yield from shards.can_reach(store, store.queue_key(queue))
        (reachable if is_up else unreachable).append(queue)
    infos = yield from stats(store, reachable, memory=memory, workers=not shards.down)
    return Overview(infos, sorted(map(repr, shards.down)), unreachable, has_all_names)


def _backlogs(rows: list[Any], parked: int) -> dict[str, Backlog]:
    found = {text(reason): Backlog(n, ms / 1000, type and text(type)) for reason, n, ms, type in rows}
    # The scheduled set knows of every task that waits for a key. The index of waits may not.
    found["key"] = Backlog(parked, found["key"].oldest_age if "key" in found else 0)
    return {reason: backlog for reason, backlog in found.items() if backlog.count}


def stats(
    store: Store, queues: Sequence[str], *, memory: bool, workers: bool = False
) -> Operation[list[QueueInfo]]:
    rows, at_once = [], _QUEUES_SAMPLED_AT_ONCE if memory else _QUEUES_AT_ONCE
    for start in range(0, len(queues), at_once):
        bases = [store.queue_key(queue) for queue in queues[start : start + at_once]]
        rows += yield from store.call_each(_STATS, bases, {"memory": memory})
    # A worker's heartbeat may be on any shard, so with one down a count could wrongly be 0.
    can_count = workers and rows and not (yield from probe(store)).down
    serving = (yield from processes.count_by_queue(store, rows[0][0] / 1000)) if can_count else None
    infos = []
    for queue, row in zip(queues, rows, strict=True):
        now_ms, paused, counts, group_count, aggregating, held, parked, latency_ms, size, *rest = row
        counters, cancelled, drops, due, backlogs = rest
        dropped_by_age, dropped_by_count, dropped_cancelled = map(number, drops)
        is_estimate = group_count > _GROUPS_COUNTED
        if aggregating is None:
            sample = yield from groups(store, queue, limit=_GROUPS_COUNTED)
            aggregating = sum(group.size for group in sample)
            if is_estimate and sample:
                aggregating = round(aggregating * group_count / len(sample))
        processed, failed, processed_total, failed_total = map(number, counters)
        infos.append(
            QueueInfo(
                queue=queue,
                paused=bool(paused),
                size=sum(counts) + aggregating,
                **dict(zip(map(str, LISTED_STATES), counts, strict=True)),
                aggregating=aggregating,
                aggregating_is_estimate=is_estimate,
                groups=group_count,
                keys_held=held,
                waiting_for_key=parked,
                latency=max(latency_ms, 0) / 1000,
                memory_usage=size,
                processed=processed,
                failed=failed,
                processed_total=processed_total,
                failed_total=failed_total,
                cancelled=cancelled,
                dropped_by_age=dropped_by_age,
                dropped_by_count=dropped_by_count,
                dropped_cancelled=dropped_cancelled,
                due=due,
                waiting=_backlogs(backlogs, parked),
                workers=None if serving is None else serving[queue],
                timestamp=datetime.fromtimestamp(now_ms / 1000, UTC),
            )
        )
    return infos


def history(store: Store, queues: Sequence[str], days: int) -> Operation[dict[str, list[DailyStats]]]:
    today = datetime.fromtimestamp((yield from now(store)), UTC).date()
    dates = [today - timedelta(days=back) for back in range(days)]
    counters = [f"{counter}:{date}" for date in dates for counter in ("processed", "failed")]
    bases = map(store.queue_key, queues)
    rows = yield from store.scatter([("MGET", *[base + counter for counter in counters]) for base in bases])
    return {
        queue: [
            DailyStats(queue, date, number(processed), number(failed))
            for date, processed, failed in zip(dates, row[::2], row[1::2], strict=True)
        ]
        for queue, row in zip(queues, rows, strict=True)
    }


def deduplicated(store: Store, queues: Sequence[str]) -> Operation[list[DedupCount]]:
    rows = yield from read_each(store, [("HGETALL", store.queue_key(q, "deduplicated")) for q in queues])
    counts = []
    for queue, row in zip(queues, rows, strict=True):
        by_type: dict[str, Counter[str]] = {}
        for field, count in zip((row or [])[::2], (row or [])[1::2], strict=True):
            what, _, type = text(field).partition(":")
            by_type.setdefault(type, Counter())[what] += number(count)
        counts += [DedupCount(queue, t, n["refused"], n["replaced"]) for t, n in sorted(by_type.items())]
    return counts


def set_paused(store: Store, queue: str, paused: bool) -> Operation[bool]:
    if paused:
        # A queue may be paused before its first task, and must then be there to be seen and resumed.
        with suppress(StoreFullError):
            yield from list_queue(store, queue)
    return bool((yield from store.call(_PAUSE, store.queue_key(queue), {"paused": paused})))
