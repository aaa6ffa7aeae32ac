"""Everything that soloq raises, and what a handler may raise to steer its task."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, Protocol


class SoloqError(Exception):
    """The base class of soloq's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses build their text from other arguments, so a copy must not call __init__ again.
        return BaseException.__new__, (type(self), *self.args), self.__dict__


class UsageError(SoloqError, ValueError):
    """A name, option, URL or declaration is invalid. Nothing was written."""


class PayloadError(UsageError):
    """Arguments or a payload that do not fit their function, their model or the size limit."""


class StoreError(SoloqError):
    """Redis refused a request or could not answer it."""


class StoreUnavailableError(StoreError):
    """Redis could not be reached within the time limit. Nothing was written."""


class OutcomeUnknownError(StoreError):
    """A write was sent, but Redis did not confirm it in time. It may or may not have taken effect."""


class StoreFullError(StoreError):
    """Redis is at its `maxmemory`, or so near that it would soon evict. Nothing was written."""


class ConflictError(SoloqError):
    """The enqueue conflicts with another task, which `task_id`, `queue` and `state` describe."""

    def __init__(self, message: str, task_id: str, queue: str, state: str | None) -> None:
        super().__init__(message)
        self.task_id = task_id
        self.queue = queue
        self.state = state


class DuplicateTaskError(ConflictError):
    """The uniqueness key is taken. `state` is None if the task that took it has been deleted."""


class TaskIDConflictError(ConflictError):
    """The queue already has a task with this id."""


class QueueNotFoundError(SoloqError, LookupError):
    """No queue has this name."""


class QueueNotEmptyError(SoloqError):
    """The queue still holds tasks."""


class LimitNotFoundError(SoloqError, LookupError):
    """No worker has declared a limit of this name."""


class ScheduleNotFoundError(SoloqError, LookupError):
    """No schedule is stored under this name, and no worker has declared one."""


class ServerNotFoundError(SoloqError, LookupError):
    """No running worker has this id."""


class TaskNotFoundError(SoloqError, LookupError):
    """The queue has no task with this id. It may have been deleted, as after a success."""


class TaskStateError(SoloqError):
    """The task's state does not allow the action."""


class KeyChangedError(TaskStateError):
    """A uniqueness key no longer has the `version` that the action named, so nothing was done."""


class RunCleanedUpError(TaskStateError):
    """The run's own code cleaned up after its failure. To run it again, resume it or rewind it."""


class RunHeldError(SoloqError):
    """A run's code does not match its journal, so it waits until it does. `summary` names no single step."""

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary or message


class UndoFailedError(SoloqError):
    """An undo of a run failed for good. Running the run again finishes the undoing."""


class TaskFailedError(SoloqError):
    """The task was archived. `error` and `traceback` are those stored by its last attempt."""

    def __init__(self, task_id: str, queue: str, error: str, traceback: str | None) -> None:
        super().__init__(f"task {task_id!r} in queue {queue!r} failed: {error}\n{traceback or ''}".rstrip())
        self.task_id = task_id
        self.queue = queue
        self.error = error
        self.traceback = traceback


class TaskLostError(TaskFailedError):
    """A workflow's step was revoked or deleted, so it is unknown whether its work was done."""


class ResultTimeoutError(SoloqError, TimeoutError):
    """The task had not finished, or emitted its next event, when the wait ended."""


class CursorExpiredError(SoloqError, LookupError):
    """A stream no longer has the events that follow the cursor."""


class HandlerNotFoundError(SoloqError, LookupError):
    """This app has no handler for the task's type, or the handler does not know one of its fields."""


class TaskTimeoutError(SoloqError, TimeoutError):
    """An attempt ran past the task's timeout or deadline."""


class TaskCancelledError(SoloqError):
    """The task was cancelled."""


class LeaseExpiredError(SoloqError):
    """The worker that held the task died, or lost Redis for longer than a lease."""


class SkipRetry(SoloqError):
    """Raise in a handler to archive the task at once."""


class RevokeTask(SoloqError):
    """Raise in a handler to drop the task: it is neither retried nor archived."""


class _Named(Protocol):
    name: str


class Snooze(SoloqError):
    """Raise in a handler to run the task again after `delay`, without using up a retry.

    Args:
        delay: Seconds, or a timedelta.
        pause_limit: Also pause a limit of the task for `delay`, in every worker, as after an HTTP 429.
            Give the `Limit` or its name, or True for all of the task's limits. By default none is paused.
        all_values: Pause the whole of a limit that has `by=`. By default only this task's value is paused.
    """

    def __init__(
        self, delay: float | timedelta, *, pause_limit: bool | str | _Named = False, all_values: bool = False
    ) -> None:
        super().__init__(delay)
        self.delay = delay
        self.pause_limit = pause_limit
        self.all_values = all_values
