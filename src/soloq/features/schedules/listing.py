"""List schedules for inspectors, and unlist those that a deploy has removed.

Asynq's entry lasts only while a process runs the schedule. soloq's listing outlasts every worker, so that the
schedule shows as overdue. It goes when a process of the same app is running without the schedule.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from zlib import crc32

from soloq.features.schedules import cron
from soloq.features.schedules.families import family_of, find_states
from soloq.features.schedules.inspection import asynq_options, spec_text
from soloq.features.schedules.store import INDEX, LISTING, Registration, kept_for
from soloq.features.schedules.timetable import TrackedSchedule
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.messages import SchedulerEntry, timestamp_fields
from soloq.store.operations.reading import now as store_time
from soloq.store.operations.reading import read_each, text
from soloq.store.store import Store

log = logging.getLogger("soloq.worker")

ENTRY_SECONDS = 30
"""How long Asynq's entry lasts. Processes renew it three times as often."""
_NEVER = {"seconds": -62135596800}
_FINGERPRINT_SIZE = 16
_LONGEST_DEPLOY = 600
_CONTESTED = (
    "schedule %r and another process's %r differ only in their arguments, so each tick enqueues only one of "
    "them. That is right during a deploy. If both should tick, give each a name="
)


class Listing:
    """One process's part in the list of schedules.

    An app has no name, so it is recognized by its fingerprint: checksums of a sample of its task types.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._checksums: set[bytes] = set()
        self._foreign: set[tuple[bytes, bytes]] = set()
        self._contested_since: dict[str, float] = {}

    def identify(self, handled_types: Collection[str], schedules: Sequence[TrackedSchedule]) -> None:
        """Note the types that this app handles or, if it handles none, those that it schedules."""
        types = handled_types or {f"scheduled {each.schedule.task.type}" for each in schedules}
        self._checksums.update(b"%08x" % crc32(type.encode()) for type in types)

    def register(self, schedules: Sequence[TrackedSchedule]) -> Operation[None]:
        """Give each of this process's schedules its `registration`."""
        store, base = self._store, self._store.global_key(INDEX)
        states = yield from find_states(store, (each.schedule for each in schedules))
        users = Counter(states.values())
        rivals = yield from self._find_rivals(states, {each.schedule.name for each in schedules})
        for start in range(0, len(schedules), MAX_BATCH):
            batch = schedules[start : start + MAX_BATCH]
            names = [each.schedule.name for each in batch]
            reads = [
                ("MGET", *(f"{base}pause:{states.get(name, name)}" for name in names)),
                ("ZMSCORE", base + "listed", *names),
                ("HMGET", base + "stored", *names),
            ]
            for each, name, pause, listed, stored in zip(
                batch, names, *(yield from store.scatter(reads)), strict=True
            ):
                refusal = "a stored schedule has its name" if stored else None
                if "}" in name and store.link.topology.greedy_tags:
                    refusal = "this server's hashing policy allows no '}' in its name"
                if refusal and (each.is_active or each.registration is None):
                    log.warning("schedule %r in the code does not run: %s", name, refusal)
                if refusal or not each.is_active:
                    each.due = cron.NEVER if refusal else 0
                version, _, ends = (pause or b"").partition(b" ")
                each.registration = Registration(
                    state := states.get(name, name),
                    (int(version), int(ends)) if pause else None,
                    # One that this process has been running owes its ticks, even if Redis lost the listing.
                    listed is None and users[state] < 2 and not each.due,
                    bool(refusal),
                    rivals.get(state),
                )

    def _find_rivals(self, states: dict[str, str], own: Collection[str]) -> Operation[dict[str, str]]:
        """For each state that a living process ticks with other arguments, that schedule's name."""
        store, others = self._store, [name for name in states if name not in own]
        if not others:
            self._contested_since.clear()
            return {}
        now, listed = (yield from store_time(store)), store.global_key(INDEX + "listed")
        renewals = yield from read_each(store, [("ZSCORE", listed, name) for name in others])
        rivals = {
            states[name]: name
            for name, renewed in zip(others, renewals, strict=True)
            if float(renewed or 0) / 1000 > now - ENTRY_SECONDS
        }
        since = self._contested_since
        for name in own:
            if (state := states.get(name)) in rivals and state not in since:
                log.warning(_CONTESTED, name, rivals[state])
        self._contested_since = since = {state: since.get(state, now) for state in rivals}
        return {state: name for state, name in rivals.items() if now - since[state] > _LONGEST_DEPLOY}

    def publish(self, schedules: Sequence[TrackedSchedule], now: int) -> Operation[None]:
        """List up to MAX_BATCH schedules, or renew them."""
        store, index = self._store, self._store.global_key("schedulers")
        base = store.global_key(INDEX)
        rows = [
            {
                "name": each.schedule.name,
                "queue": each.queue,
                "state": each.registration and each.registration.state_name,
                "family": family_of(each.schedule),
                "due": each.due,
                "ttl": kept_for(each.due, now),
            }
            for each in schedules
        ]
        fingerprint = b" ".join(sorted(self._checksums)[:_FINGERPRINT_SIZE]).decode()
        request = {"action": "list", "rows": rows, "app": fingerprint, "entry_seconds": ENTRY_SECONDS}
        blobs = [blob for each in schedules for blob in (_asynq_entry(each, now), each.definition)]
        yield from store.call(LISTING, base, request, blobs)
        expires = now // 1000 + ENTRY_SECONDS
        members = [part for each in schedules for part in (expires, f"{base}entry:{each.schedule.name}")]
        yield from store.scatter(
            [("ZREMRANGEBYSCORE", index, "-inf", f"({now // 1000}"), ("ZADD", index, *members)]
        )

    def unlist_removed(self, declared: Collection[str]) -> Operation[None]:
        """Unlist this app's schedules that are not `declared` here and that no other process has renewed."""
        store, base = self._store, self._store.global_key(INDEX)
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
            request = {"action": "unlist", "names": removed, "cutoff": cutoff}
            if removed and (count := (yield from store.call(LISTING, base, request))):
                log.info("unlisted %d schedules that this app no longer declares", count)

    def _is_same_app(self, fingerprint: Sequence[bytes]) -> bool:
        # A deploy may remove task types too, and two apps may share a few.
        return 2 * len(self._checksums.intersection(fingerprint)) >= len(fingerprint)


def _asynq_entry(tracked: TrackedSchedule, now: int) -> bytes:
    schedule, task = tracked.schedule, tracked.schedule.task
    following = tracked.timing.after(now - tracked.offset) + tracked.offset
    entry: bytes = SchedulerEntry(
        id=schedule.name,
        spec=spec_text(schedule),
        task_type=task.type,
        task_payload=task.payload,
        enqueue_options=list(asynq_options(task.options)),
        next_enqueue_time=timestamp_fields(following / 1000) if following < cron.NEVER else _NEVER,
        prev_enqueue_time=timestamp_fields(tracked.enqueued_at / 1000) if tracked.enqueued_at else _NEVER,
    ).SerializeToString()
    return entry
