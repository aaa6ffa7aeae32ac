"""Runs as the rows of a list, for the command line and both dashboards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from soloq.errors import TaskNotFoundError
from soloq.features.workflows import inspection, presentation
from soloq.info import Progress, TaskInfo, WaitReason
from soloq.presentation import display
from soloq.store.connection.operation import Operation
from soloq.store.store import Store

# A list reads a run's journal to name its wait, which takes longer with each step.
_MOST_STEPS_READ = 1000


class Row(NamedTuple):
    """`fraction_done` is that of the fan-out or the child that the run waits for, if any."""

    task: TaskInfo
    standing: str
    fraction_done: float | None = None


def _row(store: Store, task: TaskInfo, stalled: Mapping[str, str]) -> Operation[Row]:
    said, fraction, progress = display.standing(task), None, task.progress or Progress(0)
    waits, total = task.waits_for is WaitReason.WORKFLOW, progress.total or 0
    if total <= _MOST_STEPS_READ and (waits or presentation.state_of(task) == "held"):
        try:
            run = yield from inspection.timeline(store, task.queue, task.id, only_waiting=True)
        except TaskNotFoundError:
            return Row(task, "has just ended")
        said, stage = presentation.activity(run), run.waiting_for
        fraction = stage.fraction_done if stage and (stage.size > 1 or stage.progress) else None
    elif waits:
        left = total - progress.done
        said = f"waits for {display.count(left, 'step') if left else 'a signal, or sleeps'}"
        fraction = progress.done / total if left > 1 else None
    return Row(task, presentation.with_stall(said, task, stalled), fraction)


def rows(store: Store, runs: Sequence[TaskInfo]) -> Operation[list[Row]]:
    stalled, found = (yield from inspection.stalled(store, (run.queue for run in runs))), []
    for run in runs:
        found.append((yield from _row(store, run, stalled)))
    return found
