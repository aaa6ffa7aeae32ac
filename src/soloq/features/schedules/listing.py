"""List schedules for inspectors, and unlist those that a deploy has removed.

Asynq's entry lasts only while a process runs the schedule. soloq's listing outlasts every worker, so that the
schedule shows as overdue. It goes when a process of the same app is running without the schedule.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from zlib import crc32

from soloq.features.schedules import cron
from soloq.features.schedules.inspection import LISTING_BASE
from soloq.features.schedules.store import RETENTION_MS
from soloq.features.schedules.timetable import TrackedSchedule
from soloq.model.durations import duration_text
from soloq.model.options import DEFAULTS, Options
from soloq.model.unique import Unique
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.messages import SchedulerEntry, timestamp_fields
from soloq.store.operations.reading import now as store_time
from soloq.store.operations.reading import read_each, text
from soloq.store.script import Script
from soloq.store.store import Store

log = logging.getLogger("soloq.worker")

_LIST = Script("schedules/list")
_UNLIST = Script("schedules/unlist")

ENTRY_SECONDS = 30
"""How long Asynq's entry lasts. Processes renew it three times as often."""
_NEVER = {"seconds": -62135596800}
_FINGERPRINT_SIZE = 16


class Listing:
    """One process's part in the list of schedules.

    An app has no name, so it is recognized by its fingerprint: checksums of a sample of its task types.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._checksums: set[bytes] = set()
        self._foreign: set[tuple[bytes, bytes]] = set()

    def identify(self, handled_types: Collection[str], schedules: Sequence[TrackedSchedule]) -> None:
        """Note the types that this app handles or, if it handles none, those that it schedules."""
        types = handled_types or {f"scheduled {each.schedule.task.type}" for each in schedules}
        self._checksums.update(b"%08x" % crc32(type.encode()) for type in types)

    def publish(self, schedules: Sequence[TrackedSchedule], now: int) -> Operation[None]:
        """List up to MAX_BATCH schedules, or renew them."""
        store, index = self._store, self._store.global_key("schedulers")
        base = store.global_key(LISTING_BASE)
        rows = []
        for each in schedules:
            due = each.next or now
            ttl = RETENTION_MS + max(due - now, 0)
            rows.append({"name": each.schedule.name, "queue": each.queue, "due": due, "ttl": ttl})
        fingerprint = b" ".join(sorted(self._checksums)[:_FINGERPRINT_SIZE]).decode()
        request = {"rows": rows, "app": fingerprint, "entry_seconds": ENTRY_SECONDS}
        yield from store.call(_LIST, base, request, [_asynq_entry(each, now) for each in schedules])
        expires = now // 1000 + ENTRY_SECONDS
        members = [part for each in schedules for part in (expires, f"{base}entry:{each.schedule.name}")]
        yield from store.scatter(
            [("ZREMRANGEBYSCORE", index, "-inf", f"({now // 1000}"), ("ZADD", index, *members)]
        )

    def unlist_removed(self, declared: Collection[str]) -> Operation[None]:
        """Unlist this app's schedules that are not `declared` here and that no other process has renewed."""
        store, base = self._store, self._store.global_key(LISTING_BASE)
        cutoff = int(((yield from store_time(store)) - ENTRY_SECONDS) * 1000)
        (row,) = yield from read_each(store, [("ZRANGEBYSCORE", base + "listed", 0, cutoff, "WITHSCORES")])
        stale = set(zip((row or [])[::2], (row or [])[1::2], strict=True))
        self._foreign &= stale
        candidates = [each for each in stale - self._foreign if text(each[0]) not in declared]
        for start in range(0, len(candidates), MAX_BATCH):
            batch, removed = candidates[start : start + MAX_BATCH], []
            apps = yield from read_each(
                store, [("HGET", f"{base}listing:{text(n)}", "app") for n, _ in batch]
            )
            for candidate, app in zip(batch, apps, strict=True):
                if app is None or self._is_same_app(app.split()):
                    removed.append(text(candidate[0]))
                else:
                    self._foreign.add(candidate)
            if removed and (
                count := (yield from store.call(_UNLIST, base, {"names": removed, "cutoff": cutoff}))
            ):
                log.info("unlisted %d schedules that this app no longer declares", count)

    def _is_same_app(self, fingerprint: Sequence[bytes]) -> bool:
        # A deploy may remove task types too, and two apps may share a few.
        return 2 * len(self._checksums.intersection(fingerprint)) >= len(fingerprint)


def _asynq_entry(tracked: TrackedSchedule, now: int) -> bytes:
    schedule, task = tracked.schedule, tracked.schedule.task
    has_zone = isinstance(tracked.timing, cron.Cron) and schedule.tz is not UTC
    entry: bytes = SchedulerEntry(
        id=schedule.name,
        spec=f"CRON_TZ={schedule.tz} {schedule.spec}" if has_zone else schedule.spec,
        task_type=task.type,
        task_payload=task.payload,
        enqueue_options=list(_asynq_options(task.options)),
        next_enqueue_time=timestamp_fields(tracked.timing.after(now) / 1000),
        prev_enqueue_time=timestamp_fields(tracked.enqueued_at / 1000) if tracked.enqueued_at else _NEVER,
    ).SerializeToString()
    return entry


def _asynq_options(options: Options) -> Iterator[str]:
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
