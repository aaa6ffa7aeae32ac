"""Name the limit that a task, or a step of a run, waits for."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

from soloq.errors import TaskNotFoundError
from soloq.features.limits import inspection
from soloq.features.workflows.inspection import steps
from soloq.info import TaskInfo
from soloq.presentation import display
from soloq.presentation.actions import quoted
from soloq.snapshots import Blocker
from soloq.store.connection.operation import Operation
from soloq.store.store import Store

_MOST_STEPS, _MOST_RUNS = 200, 20


def with_limits_named(store: Store, task: TaskInfo, found: list[Blocker]) -> Operation[list[Blocker]]:
    """`found`, with a blocker for each such limit. Of a run and its children, it reads the first steps."""
    is_run = task.waits_for == "workflow" and (yield from inspection.declarations(store))
    if not is_run and task.waits_for != "limit":
        return found
    tasks = (yield from _open_steps(store, task)) if is_run else [(task.queue, task.id)]
    named = []
    for (limit, is_paused), count in Counter((yield from inspection.waiting_among(store, tasks))).items():
        who = f"{display.count(count, 'step')} of this run" if is_run else "It"
        what = "the end of a pause of" if is_paused else "room in"
        text = f"{who} {'waits' if count == 1 else 'wait'} for {what} limit {quoted(limit)}."
        named.append(Blocker("limit", f"waits for limit {limit}", text, limit))
    return named + [each for each in found if each.reason != "limit" or not named]


def _open_steps(store: Store, run: TaskInfo) -> Operation[list[tuple[str, str]]]:
    runs, tasks = [(run.queue, run.id)], [(run.queue, run.id)]
    for queue, id in runs:
        with suppress(TaskNotFoundError):
            for step in (yield from steps(store, queue, id, state="waiting", size=_MOST_STEPS)):
                if step.queue and step.task_id and step.task_state == "scheduled":
                    tasks.append((step.queue, step.task_id))
                    if step.is_child and len(runs) < _MOST_RUNS:
                        runs.append((step.queue, step.task_id))
    return tasks
