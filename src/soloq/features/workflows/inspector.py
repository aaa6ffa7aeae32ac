"""The inspector's methods for workflow runs. A run is a task, so `cancel_task` and `run_task` work too."""

from typing import Any, Literal

from soloq.features.workflows import inspection as views
from soloq.features.workflows import runs
from soloq.features.workflows.timeline import StepInfo, StepState, Timeline, Watcher
from soloq.info import TaskInfo
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.snapshots import Page
from soloq.store.connection.operation import Operation


class RunMethods(Scoped):
    @operation
    def runs(
        self,
        queue: str | None = None,
        which: Literal["live", "failed", "completed"] = "live",
        *,
        page: int = 1,
        size: int = 30,
        cursor: int | None = None,
    ) -> Operation[Page[TaskInfo]]:
        """Runs, queue by queue and newest first. A run is listed once a worker has started it.

        Args:
            queue: The queue of the workflow, whichever queues its steps use. By default, all queues.
            which: "live" for those that run or wait, "failed" for the archived ones, or "completed".
            page: Counted from 1.
            size: How many to a page.
            cursor: The last page's `next_cursor`, in place of `page`.
        """
        checks.choice("a list of runs", which, views.RUN_LISTS)
        start = checks.page_start(page, size, cursor)
        if queue is None:
            return (
                yield from views.list_across(self.store, (yield from self._chosen(None)), which, start, size)
            )
        return (yield from views.list_runs(self.store, (yield from self._known(queue)), which, start, size))

    @operation
    def run_counts(self) -> Operation[dict[str, dict[str, int]]]:
        """For each queue that has runs, how many are "live", "failed" and "completed"."""
        return (yield from views.counts(self.store, (yield from self._chosen(None))))

    @operation
    def is_run(self, queue: str, id: str) -> Operation[bool]:
        """Whether the task is a workflow's run that a worker has started."""
        return views.is_run(self.store, checks.name("queue", queue), checks.name("id", id))

    @operation
    def timeline(self, queue: str, run_id: str, *, only_waiting: bool = False) -> Operation[Timeline]:
        """All that a run has awaited, with counts for each fan-out, and what it waits for now.

        With `only_waiting`, the stages that have ended are left out, which is quicker for a long run.
        """
        queue, run_id = checks.name("queue", queue), checks.name("run_id", run_id)
        return views.timeline(self.store, queue, run_id, only_waiting=only_waiting)

    @operation
    def run_steps(
        self,
        queue: str,
        run_id: str,
        *,
        stage: int | None = None,
        state: StepState | None = None,
        page: int = 1,
        size: int = 30,
        cursor: int | None = None,
    ) -> Operation[Page[StepInfo]]:
        """A run's steps in order, a page at a time.

        Args:
            queue: The run's queue.
            run_id: The run's task id.
            stage: Only the steps of the `Stage` with this number, such as the members of one fan-out.
            state: Only the steps in this state.
            page: Counted from 1.
            size: How many to a page.
            cursor: The last page's `next_cursor`, in place of `page`.
        """
        return views.steps(
            self.store,
            checks.name("queue", queue),
            checks.name("run_id", run_id),
            stage=None if stage is None else validation.count("stage", stage),
            state=None if state is None else checks.choice("a step's state", state, views.STEP_STATES),
            start=checks.page_start(page, size, cursor),
            size=size,
        )

    @operation
    def watchers(self, queue: str, task_id: str) -> Operation[list[Watcher]]:
        """The runs that wait for a task now, up to 500 of them."""
        _, found = yield from runs.watches_of(
            self.store, checks.name("queue", queue), checks.name("task_id", task_id)
        )
        return _watchers(found)

    @operation
    def runs_of(self, queue: str, task_id: str) -> Operation[list[Watcher]]:
        """The runs that wait for a task, or if none does, the run that created it.

        That one is looked for among the newest 2,000 runs, failed ones first, and 500 at most from each list.
        """
        _, found = yield from runs.watches_of(
            self.store, checks.name("queue", queue), checks.name("task_id", task_id)
        )
        if found:
            return _watchers(found)
        queues = sorted((yield from self._chosen(None)), key=lambda name: name != queue)
        creator = yield from views.creator(self.store, queues, task_id)
        return [creator] if creator else []

    @operation
    def signal_run(
        self, queue: str, run_id: str, name: str, value: Any = None, *, version: str | None = None
    ) -> Operation[None]:
        """Send a run a signal, whose value goes as JSON. Raises TaskStateError if the run has ended.

        With the `version` of a Timeline, it also raises that if the run has had another signal since, or
        has left the wait for a signal that the timeline showed. So two people cannot both answer one wait.
        """
        queue, run_id = checks.name("queue", queue), checks.name("run_id", run_id)
        return runs.signal(
            self.store, queue, run_id, name, value, version and checks.name("version", version)
        )

    @operation
    def cancel_run(self, queue: str, run_id: str, *, force: bool = False) -> Operation[None]:
        """Cancel a run, and let it clean up however often this is called. `force` ends it without that."""
        return runs.cancel(
            self.store, checks.name("queue", queue), checks.name("run_id", run_id), force=force
        )


def _watchers(found: list[runs.Watch]) -> list[Watcher]:
    return [Watcher(watch.run_queue, watch.run_id, watch.number) for watch in sorted(found)]
