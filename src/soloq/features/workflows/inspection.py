"""Workflow runs as the inspector and a handle show them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import product
from typing import cast

from soloq.features.workflows.journal import Entry, Journal, error_of
from soloq.features.workflows.runs import READ_RUNS, read_run
from soloq.features.workflows.timeline import Stage, StepInfo, StepKind, StepState, Timeline, Watcher
from soloq.info import TaskInfo, TaskState
from soloq.snapshots import Page
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.messages import as_datetime
from soloq.store.operations.reading import STORED_STATES, text
from soloq.store.operations.tasks import read_info
from soloq.store.store import Store

RUN_LISTS = "live", "failed", "completed"
STEPS_SHOWN = 10
_STEP_ID = re.compile("([0-9a-f]{16})-([0-9]{1,9})")
_RUNS_SEARCHED = 2000
_STATES: dict[str, StepState] = {
    "open": "waiting",
    "again": "waiting",
    "ok": "succeeded",
    "cooling": "succeeded",
    "failed": "failed",
    "too_large": "failed",
    "lost": "lost",
    "timed_out": "timed_out",
    "cancelled": "cancelled",
    "abandoned": "cancelled",
}
STEP_STATES = tuple(dict.fromkeys(_STATES.values()))


def counts(store: Store, queues: Sequence[str]) -> Operation[dict[str, dict[str, int]]]:
    keys = [store.queue_key(queue, f"runs:{which}") for queue in queues for which in RUN_LISTS]
    sizes = iter((yield from store.scatter([("ZCARD", key) for key in keys])))
    found = {queue: {which: next(sizes) for which in RUN_LISTS} for queue in queues}
    return {queue: its for queue, its in found.items() if any(its.values())}


def list_across(
    store: Store, queues: Sequence[str], which: str, start: int, size: int
) -> Operation[Page[TaskInfo]]:
    items: list[TaskInfo] = []
    total, stop = 0, start + size
    for queue, its in (yield from counts(store, queues)).items():
        first, last = max(start - total, 0), min(stop - total, its[which])
        if first < last:
            items += yield from list_runs(store, queue, which, first, last - first)
        total += its[which]
    return Page(items, total, stop if stop < total else None)


def creator(store: Store, queues: Sequence[str], task_id: str) -> Operation[Watcher | None]:
    """A step's id starts with its run's token. No index leads from that to the run, so it is searched for."""
    if not (step := _STEP_ID.fullmatch(task_id)):
        return None
    found, left = (yield from counts(store, queues)), _RUNS_SEARCHED
    for which, queue in product(("failed", "live", "completed"), found):
        if size := min(found[queue][which], MAX_BATCH, left):
            left -= size
            ids = yield from store.command("ZREVRANGE", store.queue_key(queue, f"runs:{which}"), 0, size - 1)
            tokens = yield from store.scatter(
                [("HGET", store.queue_key(queue, f"t:{text(id)}"), "run") for id in ids]
            )
            if step[1].encode() in tokens:
                return Watcher(queue, text(ids[tokens.index(step[1].encode())]), int(step[2]))
    return None


def is_run(store: Store, queue: str, id: str) -> Operation[bool]:
    return bool((yield from store.command("HEXISTS", store.queue_key(queue, f"t:{id}"), "run")))


def list_runs(store: Store, queue: str, which: str, start: int, size: int) -> Operation[Page[TaskInfo]]:
    items: list[TaskInfo] = []
    position, total = start, start + 1
    while position < min(start + size, total):
        count = min(start + size - position, MAX_BATCH // 2)
        request = {"action": "list", "list": which, "start": position, "size": count}
        now_ms, total, read, *found = yield from store.call(READ_RUNS, store.queue_key(queue), request)
        items += filter(None, (read_info(store, queue, now_ms, description) for description in found))
        position += read
    return Page(items, total, position if position < total else None)


def _moment(ms: int) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)


def _shown(journal: Journal) -> list[Entry]:
    """A step that was repeated stays in its first place."""
    return [entry for entry in journal.entries.values() if entry.asked.kind not in ("value", "marker")]


def _step(journal: Journal, entry: Entry, task_state: TaskState | None) -> StepInfo:
    asked, is_task, state = entry.asked, entry.asked.kind == "task", _STATES[entry.status]
    error, traceback = error_of(entry) if state in ("failed", "lost") else (None, None)
    return StepInfo(
        number=entry.number,
        kind=cast(StepKind, asked.kind),
        name=asked.name,
        state=state,
        asked_at=_moment(asked.at),
        ended_at=as_datetime(entry.ended_at / 1000) if state != "waiting" else None,
        until=as_datetime(asked.until / 1000),
        queue=asked.queue or None,
        task_id=journal.id_of(entry) if is_task else None,
        task_state=task_state,
        origin=entry.how if is_task else None,
        result=entry.data or None if entry.status == "ok" else None,
        error="its result would take the journal past its limit" if entry.status == "too_large" else error,
        traceback=traceback,
    )


def _steps(store: Store, journal: Journal, entries: Sequence[Entry]) -> Operation[list[StepInfo]]:
    waited = [entry for entry in entries if entry.status == "open" and entry.asked.kind == "task"]
    states: dict[int, TaskState | None] = {}
    for start in range(0, len(waited), MAX_BATCH):
        page = waited[start : start + MAX_BATCH]
        keys = [store.queue_key(entry.asked.queue, f"t:{journal.id_of(entry)}") for entry in page]
        found = yield from store.scatter([("HGET", key, "state") for key in keys])
        states |= {entry.number: STORED_STATES.get(state) for entry, state in zip(page, found, strict=True)}
    return [_step(journal, entry, states.get(entry.number)) for entry in entries]


def steps(
    store: Store,
    queue: str,
    id: str,
    *,
    stage: int | None = None,
    state: str | None = None,
    start: int = 0,
    size: int | None = None,
) -> Operation[Page[StepInfo]]:
    _, journal = yield from read_run(store, queue, id)
    entries = [
        e for e in _shown(journal) if stage in (None, e.asked.group) and state in (None, _STATES[e.status])
    ]
    stop = len(entries) if size is None else start + size
    found = yield from _steps(store, journal, entries[start:stop])
    return Page(found, len(entries), stop if stop < len(entries) else None)


def _stage(entries: Sequence[Entry], shown: list[StepInfo]) -> Stage:
    counts = Counter(_STATES[entry.status] for entry in entries)
    state = (
        "waiting"
        if counts["waiting"]
        else next((each for each in counts if each != "succeeded"), "succeeded")
    )
    return Stage(
        number=entries[0].asked.group,
        kind=shown[0].kind,
        names=list(dict.fromkeys(entry.asked.name for entry in entries)),
        state=cast(StepState, state),
        size=len(entries),
        counts=dict(counts),
        joined=sum(entry.how != "created" for entry in entries),
        asked_at=_moment(min(entry.asked.at for entry in entries)),
        ended_at=None if state == "waiting" else _moment(max(entry.ended_at for entry in entries)),
        steps=shown,
    )


def timeline(store: Store, queue: str, id: str, *, only_waiting: bool = False) -> Operation[Timeline]:
    task, journal = yield from read_run(store, queue, id)
    shown, groups = _shown(journal), dict[int, list[Entry]]()
    if only_waiting:
        waiting = {entry.asked.group for entry in shown if _STATES[entry.status] == "waiting"}
        shown = [entry for entry in shown if entry.asked.group in waiting]
    for entry in shown:
        groups.setdefault(entry.asked.group, []).append(entry)
    stages = []
    for entries in sorted(groups.values(), key=lambda entries: entries[0].asked.group):
        stages.append(_stage(entries, (yield from _steps(store, journal, entries[:STEPS_SHOWN]))))
    is_live = task.state not in (TaskState.ARCHIVED, TaskState.COMPLETED)
    waiting_for = next((stage for stage in stages if stage.state == "waiting" and is_live), None)
    # Other waits come and go too quickly to be part of the version. See workflows/lua/signal.lua.
    position = f"-{len(journal.numbered)}" if waiting_for and waiting_for.kind == "signal" else ""
    return Timeline(
        task=task,
        started_at=_moment(journal.started.at) if journal.started else None,
        ended_at=_moment(journal.ended.at) if journal.ended and not is_live else None,
        stages=stages,
        waiting_for=waiting_for,
        cancel_requested=is_live and (journal.cancel_count > 0 or task.cancel_requested),
        unread_signals=[signal.name for signals in journal.signals.values() for signal in signals],
        journal_bytes=journal.size,
        version=f"{journal.signal_count}{position}",
    )
