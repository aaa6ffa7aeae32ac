"""Replay the live runs against local code, to learn before a deploy which of them it would hold."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from soloq.app.app import App
from soloq.errors import TaskNotFoundError
from soloq.features.workflows import run_lists
from soloq.features.workflows.driver import dry_run
from soloq.model.task_filter import ALL_TASKS
from soloq.snapshots import OnProgress
from soloq.store.connection.operation import Operation
from soloq.store.inspection import queues as queue_reads
from soloq.store.inspection import require_queue
from soloq.store.operations.reading import text
from soloq.store.operations.tasks import describe


@dataclass(slots=True)
class HeldGroup:
    """Runs that would be held for one reason. `error` is that of the first."""

    queue: str
    workflow: str
    reason: str
    error: str
    run_ids: list[str] = field(default_factory=list)


@dataclass(slots=True)
class CheckReport:
    checked: int
    held: list[HeldGroup]


def check_runs(
    app: App, queues: Sequence[str] = (), progress: OnProgress | None = None
) -> Operation[CheckReport]:
    """The largest group comes first. A run that is deleted meanwhile is not counted."""
    store = app.client.store
    for queue in queues:
        yield from require_queue(store, queue)
    names = list(dict.fromkeys(queues)) or (yield from queue_reads.names(store))
    # Pages would shift as runs start and end, and a search does not.
    search = run_lists.RunSearch(store, names, "live", ALL_TASKS, run_lists.ANY_TIME, keep=sys.maxsize)
    while not search.complete:
        yield from search.next_batch()
    groups: dict[tuple[str, str, str], HeldGroup] = {}
    checked = 0
    for done, run in enumerate(search.matches, 1):
        id = text(run.id)
        with suppress(TaskNotFoundError):
            error = yield from dry_run(app, run.queue, id)
            checked += 1
            if error and (task := (yield from describe(store, run.queue, id))) and not task.ended:
                key = run.queue, task.type, error.summary
                groups.setdefault(key, HeldGroup(*key, str(error))).run_ids.append(id)
        if progress:
            progress(done, search.count)
    return CheckReport(checked, sorted(groups.values(), key=lambda group: -len(group.run_ids)))
