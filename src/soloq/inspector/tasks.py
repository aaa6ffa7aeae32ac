"""The inspector's methods for tasks: one, a selection, or all of a state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any

from soloq.client.client import MAX_PAYLOAD
from soloq.errors import PayloadError, TaskNotFoundError, UsageError
from soloq.info import TaskInfo, TaskState
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.paging import across_pages
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.model.task import Task
from soloq.model.task_actions import STATES_FOR, TASK_ACTIONS, Selection
from soloq.model.task_filter import TaskFilter
from soloq.model.validation import Duration
from soloq.snapshots import BulkResult, OnProgress, Page
from soloq.store.connection.operation import Operation
from soloq.store.inspection import actions, listing, selection
from soloq.store.inspection.filters import id_ends, unquoted
from soloq.store.operations.enqueue import milliseconds


class TaskMethods(Scoped):
    """An action that takes `state=` is done only to a task that is still in that state."""

    max_payload = MAX_PAYLOAD

    @operation
    def task(self, queue: str, id: str) -> Operation[TaskInfo]:
        """Read one task, or the task that it was merged into. Raises TaskNotFoundError."""
        info = yield from listing.one(self.store, checks.name("queue", queue), checks.name("id", id))
        if info is None:
            raise actions.not_found((yield from self._known(queue)), id)
        return info

    @operation
    def find(self, id: str) -> Operation[list[TaskInfo]]:
        """The tasks with this id, in any queue. It may be pasted with quotes, or in capitals.

        An id that is shortened as lists show it, "1a2b3c4d…5e6f70" or "1a2b3c4d...", finds up to 100 tasks
        by scanning Redis.
        """
        found = yield from listing.find(self.store, checks.name("id", id))
        if not found and (ends := id_ends(unquoted(id))):
            return (yield from listing.find_by_ends(self.store, *ends))
        return found

    @operation
    def tasks_by_id(self, queue: str, ids: Iterable[str]) -> Operation[list[TaskInfo]]:
        """Read many tasks at once. Those that do not exist are left out."""
        encoded = [id.encode() for id in checks.names("a task's id", ids)]
        return (yield from listing.by_ids(self.store, (yield from self._known(queue)), None, encoded))

    @operation
    def tasks(
        self,
        queue: str,
        state: TaskState | str | None = None,
        *,
        group: str | None = None,
        type: str | None = None,
        tag: str | None = None,
        where: TaskFilter | None = None,
        page: int = 1,
        size: int = 30,
        cursor: int | None = None,
    ) -> Operation[Page[TaskInfo]]:
        """List one page of tasks, in the order in which they will run. The archive's newest come first.

        With a filter, a page has the matches among at most 5,000 tasks, so it may be short or empty before
        the end. Continue with `cursor`, or use `iter_tasks` or `search`.

        Args:
            queue: The queue's name.
            state: The tasks' state. It is required, unless there is a tag or a fair key.
            group: The group. The state "aggregating" requires it, unless there is a filter.
            type: Only this type, or a prefix as in "image:*".
            tag: Only tasks with this tag, oldest first.
            where: Only tasks that match this filter.
            page: The page's number, from 1. It cannot be used with a filter.
            size: The most tasks on a page.
            cursor: The previous page's `next_cursor`, in place of `page`.
        """
        where, start = checks.task_filter(where, type, tag), checks.page_start(page, size, cursor)
        state = checks.state_or_any(state, group, where)
        if state is TaskState.AGGREGATING and group is None and not where:
            raise UsageError("aggregating tasks are listed one group at a time: name a group")
        if where and page != 1:
            raise UsageError("a filtered listing has no page numbers: pass the last page's next_cursor")
        queue = yield from self._known(queue)
        return (yield from listing.tasks(self.store, queue, state, group, where, start, size))

    def iter_tasks(
        self,
        queue: str,
        state: TaskState | str | None = None,
        *,
        group: str | None = None,
        type: str | None = None,
        tag: str | None = None,
        where: TaskFilter | None = None,
    ) -> Iterator[TaskInfo]:
        """Iterate over all pages of `tasks`, with the same arguments.

        If tasks leave the state meanwhile, some that stay may be missed.
        """
        return across_pages(partial(self.tasks, queue, state, group=group, type=type, tag=tag, where=where))

    @operation
    def run_task(self, queue: str, id: str, *, state: TaskState | str | None = None) -> Operation[None]:
        """Make a task pending now. If it had ended and its key is taken, raises DuplicateTaskError.

        Args:
            queue: The task's queue.
            id: The task's id.
            state: Act only if the task is still in this state. Otherwise, raise TaskStateError. A completed
                task runs again only with `state="completed"`.
        """
        return self._on_one("run", queue, id, state=_expected(state))

    @operation
    def archive_task(
        self, queue: str, id: str, *, state: TaskState | str | None = None, force: bool = False
    ) -> Operation[None]:
        """Archive a task that is not running. The arguments are as for `run_task`.

        A workflow's run cleans up first, as after a cancel, unless you `force` it.
        """
        return self._on_one("archive", queue, id, state=_expected(state), force=bool(force))

    @operation
    def delete_task(
        self, queue: str, id: str, *, state: TaskState | str | None = None, force: bool = False
    ) -> Operation[None]:
        """Delete a task that is not running. The arguments are as for `run_task`.

        A workflow's live run needs `force`, since it cannot then clean up.
        """
        return self._on_one("delete", queue, id, state=_expected(state), force=bool(force))

    @operation
    def cancel_task(
        self, queue: str, id: str, *, state: TaskState | str | None = None, force: bool = False
    ) -> Operation[None]:
        """Archive a task as cancelled. The arguments are as for `run_task`.

        A waiting task is archived at once, and a running task when its handler has stopped. A workflow's
        run cleans up first, unless you `force` it.
        """
        return self._on_one("cancel", queue, id, state=_expected(state), force=bool(force))

    @operation
    def reschedule_task(
        self, queue: str, id: str, *, delay: Duration | None = None, at: datetime | None = None
    ) -> Operation[None]:
        """Change when a pending, scheduled or retrying task is due.

        Args:
            queue: The task's queue.
            id: The task's id.
            delay: Run it this long from now.
            at: Run it at this time. Give either `delay` or `at`.
        """
        if (delay is None) == (at is None):
            raise UsageError("say when to run it with one of delay= and at=")
        if at is not None:
            return self._on_one("reschedule", queue, id, at=milliseconds(validation.timestamp("at", at)))
        return self._on_one("reschedule", queue, id, delay=milliseconds(validation.seconds("delay", delay)))

    @operation
    def update_payload(self, queue: str, id: str, payload: bytes | Task) -> Operation[None]:
        """Replace the payload of a waiting or archived task.

        Its uniqueness key changes with the payload, which may raise DuplicateTaskError.

        Args:
            queue: The task's queue.
            id: The task's id.
            payload: Bytes, or a `Task` of the same type whose payload to use.
        """
        if not isinstance(payload, bytes | Task):
            raise PayloadError(f"a payload must be bytes or a Task, not {validation.brief(payload)}")
        if (size := len(payload.payload if isinstance(payload, Task) else payload)) > self.max_payload:
            raise PayloadError(f"the payload has {size:,} bytes, past the limit of {self.max_payload:,}")
        queue = yield from self._known(queue)
        yield from actions.edit(self.store, queue, checks.name("id", id), payload)

    @operation
    def apply(
        self,
        action: str,
        queue: str,
        ids: Iterable[str],
        *,
        state: TaskState | str | None = None,
        force: bool = False,
        progress: OnProgress | None = None,
    ) -> Operation[BulkResult]:
        """Run, archive, delete or cancel tasks by id. Errors for single tasks are in the result.

        Args:
            action: "run", "archive", "delete" or "cancel".
            queue: The tasks' queue.
            ids: The tasks' ids.
            state: Skip the tasks that are no longer in this state. Completed tasks run only if it is given.
            force: End or delete a workflow's live run at once, with no clean-up.
            progress: Called after each batch with the number of tasks checked, and the total.
        """
        _check_bulk(action)
        state = _expected(state)
        encoded = [id.encode() for id in checks.names("a task's id", ids)]
        queue = yield from self._known(queue)
        fields = {"state": state, "force": bool(force)}
        return (yield from actions.on_ids(self.store, queue, action, encoded, progress, **fields))

    @operation
    def select(
        self,
        action: str,
        queue: str,
        state: TaskState | str | None = None,
        *,
        group: str | None = None,
        where: TaskFilter | None = None,
        progress: OnProgress | None = None,
    ) -> Operation[Selection]:
        """Count the tasks that `apply_all` would reach with these arguments, and remember which they are.

        Show `count` to whoever must confirm. Then pass the result to `apply_all` as `only=`.
        """
        where = checks.task_filter(where)
        state = _state_for(action, state, group, where)
        queue = yield from self._known(queue)
        return (yield from selection.select(self.store, queue, action, state, group, where, progress))

    @operation
    def apply_all(
        self,
        action: str,
        queue: str,
        state: TaskState | str | None = None,
        *,
        group: str | None = None,
        type: str | None = None,
        tag: str | None = None,
        where: TaskFilter | None = None,
        only: Selection | None = None,
        force: bool = False,
        progress: OnProgress | None = None,
    ) -> Operation[BulkResult]:
        """Run, archive, delete or cancel all tasks in a state, or those that match.

        It works in small batches, and ends even while producers add more tasks.

        Args:
            action: "run", "archive", "delete" or "cancel".
            queue: The tasks' queue.
            state: The tasks' state. With a tag or a fair key, leave it out to reach every state. Completed
                tasks are then not run or archived.
            group: Only the aggregating tasks of this group.
            type: Only this type, or a prefix as in "image:*".
            tag: Only tasks with this tag.
            where: Only tasks that match this filter.
            only: Only the tasks that `select` counted. It knows them by their ids and payloads.
            force: End or delete a workflow's live run at once, with no clean-up.
            progress: Called after each batch with the number of tasks checked, and the total.
        """
        where = checks.task_filter(where, type, tag)
        state = _state_for(action, state, group, where)
        if not isinstance(only, Selection | None):
            raise UsageError(f"only= takes what select() returned, not {validation.brief(only)}")
        queue = yield from self._known(queue)
        act = partial(
            actions.on_state, self.store, queue, action, state, group, where, progress, force=bool(force)
        )
        return (yield from actions.on_selection(self.store, queue, only, act) if only else act())

    def _on_one(self, action: str, queue: str, id: str, **fields: Any) -> Operation[None]:
        queue, ids = checks.name("queue", queue), [checks.name("id", id).encode()]
        for error in (yield from actions.on_ids(self.store, queue, action, ids, **fields)).errors.values():
            if isinstance(error, TaskNotFoundError):
                yield from self._known(queue)
            raise error


def _check_bulk(action: object) -> None:
    checks.choice("an action on many tasks", action, TASK_ACTIONS)


def _state_for(action: str, state: object, group: str | None, where: TaskFilter) -> TaskState | None:
    _check_bulk(action)
    checked = checks.state_or_any(state, group, where)
    if checked and checked not in STATES_FOR[action]:
        raise UsageError(f"cannot {action} {checked} tasks. Choose from: {', '.join(STATES_FOR[action])}.")
    return checked


def _expected(state: object) -> str | None:
    return None if state is None else checks.state(state, None).value
