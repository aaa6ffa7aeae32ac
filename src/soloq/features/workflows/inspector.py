"""The inspector's methods for workflow runs. A run is a task, so `cancel_task` and `run_task` work too."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, get_args

from soloq.features.workflows import inspection as views
from soloq.features.workflows import run_lists, runs
from soloq.features.workflows.run_lists import RunList, RunSearch
from soloq.features.workflows.timeline import StepInfo, StepState, Timeline, Watcher
from soloq.info import TaskInfo
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import Page
from soloq.store.connection.operation import Operation


class RunMethods(Scoped):
    @operation
    def runs(
        self,
        queue: str | None = None,
        which: RunList = "live",
        *,
        workflow: str | None = None,
        tag: str | None = None,
        text: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        page: int = 1,
        size: int = 30,
        cursor: int | None = None,
    ) -> Operation[Page[TaskInfo]]:
        """Runs, newest first. A run is listed once a worker has started it.

        With `workflow`, `tag` or `text`, each call reads every run of the list between the two times.

        Args:
            queue: The queue of the workflow, whichever queues its steps use. By default, all queues.
            which: "live" for those that have not ended, "held" for the live ones whose code no longer
                matches, "failed" for the failed and cancelled ones, "undo_failed" for those of them that
                still owe an undo, "completed", or "all".
            workflow: Only runs of this type, or of those with a prefix, as in "billing.*".
            tag: Only runs with this tag.
            text: Only runs with this text in their arguments or their error, in any letter case.
            since: Only runs from this time on. A run's time is when it started, was held, or ended.
            until: Only runs up to this time.
            page: Counted from 1.
            size: How many to a page.
            cursor: The last page's `next_cursor`, in place of `page`.
        """
        checks.choice("a list of runs", which, get_args(RunList))
        start, period = checks.page_start(page, size, cursor), run_lists.period_of(since, until)
        where = TaskFilter(type=workflow, tag=tag, text=text)
        queues = yield from self._chosen(None if queue is None else [queue])
        if not where:
            found = yield from run_lists.newest(self.store, queues, which, start, size, period)
            return (yield from run_lists.described(self.store, found))
        search = RunSearch(self.store, queues, which, where, period, keep=start + size)
        while not search.complete:
            yield from search.next_batch()
        return (yield from search.page(start, size))

    @operation
    def run_counts(self, queues: Iterable[str] | None = None) -> Operation[dict[str, dict[str, int]]]:
        """For each queue that has runs, how many are in each list of `runs` but "all"."""
        chosen = (yield from self._chosen(None)) if queues is None else checks.names("a queue's name", queues)
        return (yield from run_lists.counts(self.store, chosen))

    @operation
    def is_run(self, queue: str, id: str) -> Operation[bool]:
        """Whether the task is a workflow's run that a worker has started."""
        key = self.store.queue_key(checks.name("queue", queue), f"t:{checks.name('id', id)}")
        return bool((yield from self.store.command("HEXISTS", key, "run")))

    @operation
    def timeline(
        self,
        queue: str,
        run_id: str,
        *,
        only_waiting: bool = False,
        last: int | None = None,
        before: int | None = None,
    ) -> Operation[Timeline]:
        """All that a run has awaited, with counts for each fan-out, and what it waits for now.

        It reads the whole journal. Leaving out stages makes it quicker for a long run.

        Args:
            queue: The run's queue.
            run_id: The run's task id.
            only_waiting: Leave out the stages that have ended, and `stalled_queues`.
            last: Only this many of the newest stages.
            before: Only the stages before the one with this number.
        """
        return views.timeline(
            self.store,
            checks.name("queue", queue),
            checks.name("run_id", run_id),
            only_waiting=only_waiting,
            last=None if last is None else validation.count("last", last, least=1),
            before=None if before is None else validation.count("before", before),
        )

    @operation
    def run_step(self, queue: str, run_id: str, number: int) -> Operation[StepInfo]:
        """One step of a run, with its arguments, its whole result and its failed attempts."""
        queue, run_id = checks.name("queue", queue), checks.name("run_id", run_id)
        return views.step(self.store, queue, run_id, validation.count("number", number))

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
        creator = yield from run_lists.creator(self.store, queues, task_id)
        return [creator] if creator else []

    @operation
    def signal_run(
        self,
        queue: str,
        run_id: str,
        name: str,
        value: Any = None,
        *,
        id: str | None = None,
        version: str | None = None,
    ) -> Operation[bool]:
        """Send a run a signal. Raises TaskStateError if the run has ended.

        Args:
            queue: The run's queue.
            run_id: The run's task id.
            name: The name that the run gives to `flow.signal`.
            value: It is encoded as a task's argument is.
            id: A run takes a signal with this id only once. For a repeat, this returns False.
            version: That of a `Timeline`. The signal is refused if the run has had another since, or has left
                the wait that the timeline showed. So two people cannot both answer one wait.
        """
        queue, run_id = checks.name("queue", queue), checks.name("run_id", run_id)
        version = checks.optional_name("version", version or None)
        return runs.signal(self.store, queue, run_id, name, value, version, signal_id=id)

    @operation
    def cancel_run(self, queue: str, run_id: str, *, force: bool = False) -> Operation[None]:
        """Cancel a run. It stops its steps, cleans up and runs its undos. `force` skips all that."""
        return runs.cancel(
            self.store, checks.name("queue", queue), checks.name("run_id", run_id), force=force
        )

    @operation
    def resume_run(self, queue: str, run_id: str) -> Operation[None]:
        """Run an archived run again from where it failed, even if it has run clean-up of its own.

        Steps that were undone run again too. `steps_to_repeat` shows them all first.
        """
        return runs.run_again(self.store, checks.name("queue", queue), checks.name("run_id", run_id))

    @operation
    def rewind_run(self, queue: str, run_id: str, step: int) -> Operation[None]:
        """Run a run that has ended again from the step with this number, even if that step succeeded.

        From there on all is new: the steps' ids, `flow.uuid()` values and signals. No undo runs.
        """
        queue, run_id = checks.name("queue", queue), checks.name("run_id", run_id)
        return runs.run_again(self.store, queue, run_id, rewind_to=validation.count("step", step))

    @operation
    def steps_to_repeat(
        self, queue: str, run_id: str, rewind_to: int | None = None
    ) -> Operation[list[StepInfo]]:
        """The steps that `resume_run` would do again, or with a step's number, `rewind_run`."""
        step = None if rewind_to is None else validation.count("rewind_to", rewind_to)
        return views.repeated(self.store, checks.name("queue", queue), checks.name("run_id", run_id), step)


def _watchers(found: list[runs.Watch]) -> list[Watcher]:
    return [Watcher(watch.run_queue, watch.run_id, watch.number) for watch in sorted(found)]
