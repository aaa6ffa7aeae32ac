"""A run's steps and its timeline, as the inspector and a handle show them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast, get_args

from soloq.errors import TaskNotFoundError
from soloq.features.workflows.entry import Entry, error_of
from soloq.features.workflows.journal import Journal
from soloq.features.workflows.records import Signal
from soloq.features.workflows.runs import preview, read_run
from soloq.features.workflows.timeline import (
    Phase,
    SetAsideSignal,
    Stage,
    StepInfo,
    StepKind,
    StepState,
    Timeline,
)
from soloq.info import FailedAttempt, Progress, TaskInfo, TaskState
from soloq.snapshots import Page
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.failures import read_failures
from soloq.store.inspection import listing, queues
from soloq.store.messages import as_datetime
from soloq.store.operations.reading import STORED_STATES
from soloq.store.operations.tasks import describe, read_progress
from soloq.store.store import Store

STEP_STATES = get_args(StepState)
STEPS_SHOWN = 10
_OPEN_TASKS_READ = 2000
_KINDS = get_args(StepKind)


class _OpenTask(NamedTuple):
    """What the task of an open step says about itself."""

    state: TaskState | None = None
    progress: Progress | None = None
    failures: tuple[FailedAttempt, ...] = ()
    is_run: bool = False
    error: str | None = None
    traceback: str | None = None


_NO_TASK = _OpenTask()


def _moment(ms: int) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)


def _is_rewound(journal: Journal, entry: Entry) -> bool:
    step = journal.numbered[entry.position] if entry.asked.kind == "undo" else entry
    return step.position >= len(journal.order) or journal.order[step.position] is not step


def _shown(journal: Journal) -> list[Entry]:
    """Every step so far, also the rewound ones. A step that was repeated stays in its first place."""
    found = [e for e in dict.fromkeys(journal.numbered) if e.asked.kind in _KINDS and e.status != "planned"]
    sizes = Counter(entry.asked.group for entry in found)
    # A race is shown by its members, unless they are all in earlier stages.
    found = [entry for entry in found if entry.asked.kind != "race" or sizes[entry.asked.group] == 1]
    return sorted(found, key=lambda entry: entry.asked.group)


def _lost_race(entry: Entry) -> bool:
    return entry.lost_race or entry.status == "outrun"


def _has_open_task(entry: Entry) -> bool:
    return entry.status == "open" and bool(entry.asked.queue)


def _open_tasks(
    store: Store, journal: Journal, entries: Iterable[Entry], most_errors: int = MAX_BATCH
) -> Operation[dict[int, _OpenTask]]:
    """By step number. Only the first `most_errors` that wait for a retry get their error."""
    waited, found = list(filter(_has_open_task, entries)), {}
    for start in range(0, len(waited), MAX_BATCH):
        page = waited[start : start + MAX_BATCH]
        keys = [store.queue_key(entry.asked.queue, f"t:{journal.id_of(entry)}") for entry in page]
        rows = yield from store.scatter(
            [("HMGET", key, "state", "progress", "failures", "run") for key in keys]
        )
        for entry, (state, progress, failures, run) in zip(page, rows, strict=True):
            found[entry.number] = _OpenTask(
                STORED_STATES.get(state),
                progress and read_progress(progress),
                read_failures(failures),
                bool(run),
            )
    retrying = [entry for entry in waited if found[entry.number].state is TaskState.RETRY][:most_errors]
    for queue in {entry.asked.queue for entry in retrying}:
        numbers = {journal.id_of(entry): entry.number for entry in retrying if entry.asked.queue == queue}
        for task in (
            yield from listing.by_ids(store, queue, TaskState.RETRY, [id.encode() for id in numbers])
        ):
            number = numbers[task.id]
            found[number] = found[number]._replace(error=task.last_error, traceback=task.traceback)
    return found


def _error(entry: Entry) -> tuple[str | None, str | None]:
    if entry.status == "too_large":
        return "its result would take the journal past its limit", None
    return (
        error_of(entry)
        if entry.state in ("failed", "lost") or entry.status == "undo_failed"
        else (None, None)
    )


def _answer(journal: Journal, entry: Entry) -> Signal | None:
    """The unread signal that an open wait is about to take."""
    asked = entry.asked
    signals = journal.signals.get(asked.name) if asked.kind == "signal" and entry.status == "open" else None
    return signals[0] if signals and (not asked.until or signals[0].at <= asked.until) else None


def _step(journal: Journal, entry: Entry, tasks: dict[int, _OpenTask]) -> StepInfo:
    asked, state, task = entry.asked, entry.state, tasks.get(entry.number, _NO_TASK)
    error, traceback = (task.error, task.traceback) if task.error else _error(entry)
    signal = _answer(journal, entry)
    result = signal.value if signal else entry.data if entry.status == "ok" else None
    return StepInfo(
        number=entry.number,
        kind=cast(StepKind, asked.kind),
        name=asked.name,
        state=state,
        asked_at=_moment(asked.at),
        ended_at=as_datetime(entry.ended_at / 1000) if state != "waiting" else None,
        until=as_datetime(asked.until / 1000),
        queue=asked.queue or None,
        task_id=journal.id_of(entry) if asked.queue else None,
        task_state=task.state,
        origin=entry.how if asked.queue else None,
        result=result or None,
        error=error,
        traceback=traceback,
        arguments=entry.arguments or None,
        failures=task.failures or read_failures(entry.failures),
        progress=task.progress,
        is_child=task.is_run,
        answered=signal is not None,
        signal_id=(signal.id if signal else entry.signal_id) or None,
        started=asked.started,
        lost_race=_lost_race(entry),
        cleans_up=asked.cleans_up,
        undo=entry.undo.name if entry.undo else None,
        undone=entry.is_undone,
        undoes=journal.numbered[entry.position].number if asked.kind == "undo" else None,
        rewound=_is_rewound(journal, entry),
    )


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
        entry
        for entry in _shown(journal)
        if state in (None, entry.state)
        and (not _is_rewound(journal, entry) if stage is None else entry.asked.group == stage)
    ]
    stop = len(entries) if size is None else start + size
    tasks = yield from _open_tasks(store, journal, entries[start:stop])
    found = [_step(journal, entry, tasks) for entry in entries[start:stop]]
    return Page(found, len(entries), stop if stop < len(entries) else None)


def step(store: Store, queue: str, id: str, number: int) -> Operation[StepInfo]:
    """With what its task's own record adds, if that is still there."""
    _, journal = yield from read_run(store, queue, id)
    if number >= len(journal.numbered) or (entry := journal.numbered[number]).asked.kind not in _KINDS:
        raise TaskNotFoundError(f"run {id!r} has no step {number}: its timeline has the numbers")
    found = _step(journal, entry, (yield from _open_tasks(store, journal, [entry])))
    task = found.queue and found.task_id and (yield from describe(store, found.queue, found.task_id))
    if not isinstance(task, TaskInfo):
        return found
    traceback = found.traceback or (task.traceback if found.error else None)
    return replace(
        found,
        arguments=found.arguments or task.payload,
        failures=found.failures or task.failures,
        traceback=traceback,
    )


def _stage(store: Store, journal: Journal, entries: Sequence[Entry]) -> Operation[Stage]:
    counts = Counter(entry.state for entry in entries)
    state = next((each for each in ("waiting", *counts) if counts[each] and each != "succeeded"), "succeeded")
    waited = list(filter(_has_open_task, entries))[:_OPEN_TASKS_READ]
    tasks = yield from _open_tasks(store, journal, waited, STEPS_SHOWN)
    errors = [task.error for task in tasks.values() if task.error]
    reports: list[Any] = [task.progress for task in tasks.values() if task.progress and task.progress.total]
    under_way = sum(min(max(each.done / each.total, 0), 1) for each in reports)
    head = journal.numbered[entries[0].asked.group]
    race = head if head.asked.kind == "race" else None
    if race and race.status == "ok":
        # Its losers were cancelled, which is no fault of the await.
        outcomes = (entry.state for entry in entries if not _lost_race(entry))
        state = next((each for each in outcomes if each != "waiting"), "succeeded")
    return Stage(
        number=entries[0].asked.group,
        kind=cast(StepKind, entries[0].asked.kind),
        names=list(dict.fromkeys(entry.asked.name for entry in entries)),
        state=cast(StepState, state),
        size=len(entries),
        counts=dict(counts),
        joined=sum(entry.how in ("joined", "replaced") for entry in entries),
        asked_at=_moment(min(entry.asked.at for entry in entries)),
        ended_at=None if state == "waiting" else _moment(max(entry.ended_at for entry in (head, *entries))),
        steps=[_step(journal, entry, tasks) for entry in entries[:STEPS_SHOWN]],
        retrying=sum(task.state is TaskState.RETRY for task in tasks.values()),
        error=errors[0] if errors else next(filter(None, (_error(entry)[0] for entry in entries)), None),
        progress=Progress(sum(r.done for r in reports), sum(r.total for r in reports)) if reports else None,
        fraction_done=(len(entries) - counts["waiting"] + under_way) / len(entries),
        race=race.asked.name.split("\n") if race else [],
        winner=race.data.decode() if race and race.status == "ok" else None,
    )


def repeated(store: Store, queue: str, id: str, rewind_to: int | None) -> Operation[list[StepInfo]]:
    _, journal = yield from read_run(store, queue, id)
    return [_step(journal, entry, {}) for entry in preview(journal, rewind_to) if entry.asked.kind in _KINDS]


def _phase(task: TaskInfo, journal: Journal, is_held: bool) -> Phase | None:
    if task.ended:
        return "undo failed" if journal.failing else None
    if any(entry.told_to_stop and not entry.lost_race for entry in journal.open.values()):
        return "stopping"
    if journal.failing:
        return "undoing"
    if is_held:
        return "held"
    if journal.stop:
        return "stopping" if journal.stop_is_pending and not journal.stop.spares else "cleaning up"
    return None


def _without_undo(journal: Journal) -> dict[str, int]:
    first = journal.rewind_position(None)
    later = (e for e in journal.order[first:] if e.asked.kind == "task") if first is not None else ()
    return dict(
        Counter(e.asked.name for e in later if e.status == "ok" and not (e.undo or e.asked.cleans_up))
    )


def stalled(store: Store, names: Iterable[str]) -> Operation[dict[str, str]]:
    """The queues in which nothing can start, and why."""
    infos = yield from queues.stats(store, sorted(set(names)), memory=False, workers=True)
    return {i.queue: "paused" if i.paused else "no worker" for i in infos if i.paused or i.workers == 0}


def timeline(
    store: Store,
    queue: str,
    id: str,
    *,
    only_waiting: bool = False,
    last: int | None = None,
    before: int | None = None,
) -> Operation[Timeline]:
    task, journal = yield from read_run(store, queue, id)
    shown, groups, is_live = _shown(journal), dict[int, list[Entry]](), task.ended is None
    for entry in shown:
        groups.setdefault(entry.asked.group, []).append(entry)
    waiting = [entry for entry in shown if entry.state == "waiting" and not _is_rewound(journal, entry)]
    held_since = yield from store.command("ZSCORE", store.queue_key(queue, "runs:held"), task.id)
    numbers = sorted({entry.asked.group for entry in waiting} if only_waiting else groups)
    numbers = numbers if before is None else [number for number in numbers if number < before]
    chosen = numbers[-last:] if last else numbers
    # A step of `flow.start` can stay open while the body awaits later ones.
    current = max(entry.asked.group for entry in waiting) if waiting and is_live else None
    stages = {}
    for number in dict.fromkeys([*chosen, current]):
        if number is not None:
            stages[number] = yield from _stage(store, journal, groups[number])
    signal_waits = [entry for entry in waiting if entry.asked.kind == "signal" and is_live]
    in_use = {task.queue, *(entry.asked.queue for entry in waiting if entry.asked.queue)}
    # Other waits come and go too quickly to be part of the version. See lua/signal.lua.
    position = f"-{len(journal.numbered)}" if signal_waits else ""
    stopped_by = journal.stop.reason if journal.stop else None
    owing = [] if task.state is TaskState.COMPLETED else [e for e in journal.order if e.undo and e.began]
    left = [entry.asked.name for entry in journal.order if entry.status == "undo_failed"]
    left += [entry.undo.name for entry in reversed(owing) if entry.undo and not entry.is_undone]
    return Timeline(
        task=task,
        started_at=_moment(journal.started.at) if journal.started else None,
        ended_at=_moment(journal.ended.at) if journal.ended and not is_live else None,
        stages=[stages[number] for number in chosen],
        waiting_for=None if current is None else stages[current],
        cancel_requested=is_live and (stopped_by in ("cancel", "archive") or task.cancel_requested),
        unread_signals=[signal.name for signals in journal.signals.values() for signal in signals],
        journal_bytes=journal.size,
        version=f"{journal.signal_count}{position}",
        earlier_stages=len(numbers) - len(chosen),
        awaited_signals=list(dict.fromkeys(e.asked.name for e in signal_waits if not _answer(journal, e))),
        stalled_queues=(yield from stalled(store, in_use)) if is_live and not only_waiting else {},
        phase=_phase(task, journal, held_since is not None),
        stopped_by=stopped_by,
        undoing_after=journal.failing.error if journal.failing else None,
        undos_done=sum(entry.is_undone for entry in owing),
        undos_left=dict(Counter(left)),
        without_undo=_without_undo(journal),
        needs_choice=task.state is TaskState.ARCHIVED and journal.needs_choice,
        set_aside=[SetAsideSignal(s.name, s.value, _moment(s.at), error) for s, error in journal.set_aside],
        restarts=journal.restarts,
    )
