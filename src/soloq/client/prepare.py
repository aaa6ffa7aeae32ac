"""Validation, enqueue hooks and handles: the parts that all ways to enqueue share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from soloq.client.handle import TaskHandle
from soloq.errors import ConflictError, DuplicateTaskError, PayloadError, TaskIDConflictError, UsageError
from soloq.info import Outcome
from soloq.model import validation
from soloq.model.options import TaskOptions
from soloq.model.task import Task
from soloq.store.operations.enqueue import EnqueueConflict, PreparedTask
from soloq.store.store import Store

_CREATED = Outcome.CREATED

REPLAY: ContextVar[Any] = ContextVar("soloq.replay", default=None)
"""Set while a workflow's body runs."""


@dataclass(slots=True)
class Batch:
    """One enqueue, or one batch of a bulk enqueue, as an `around_enqueue` hook sees it."""

    tasks: list[Task]
    """Before the yield, a hook may replace each task, for example to add headers."""
    handles: list[TaskHandle[Any]] = field(default_factory=list)
    """After the yield, their handles. It is empty if the enqueue failed."""
    schedule: Any = None
    """The `Schedule`, if this is one of its ticks."""
    group: str | None = None
    """The group's name, if this is its aggregate."""


EnqueueHook: TypeAlias = Callable[[Batch], AbstractContextManager[object]]


@contextmanager
def run_enqueue_hooks(
    enqueue_hooks: list[EnqueueHook], tasks: list[Task], schedule: Any = None, group: str | None = None
) -> Iterator[Batch]:
    """Runs a client's enqueue hooks. Every way to enqueue stores `batch.tasks` inside this."""
    batch, count = Batch(tasks, schedule=schedule, group=group), len(tasks)
    with ExitStack() as stack:
        for hook in enqueue_hooks:
            stack.enter_context(hook(batch))
            if len(batch.tasks) != count:
                raise UsageError("an enqueue hook may replace tasks, but not add or remove any")
        try:
            yield batch
        except BaseException as error:
            # A hook that catches the error must not make a failed enqueue look done.
            stack.pop_all().__exit__(type(error), error, error.__traceback__)
            raise


def as_around_hook(hook: Callable[[Task], Task | None], max_payload: int, batch: Batch) -> Iterator[None]:
    """An `on_enqueue` hook, as an `around_enqueue` one."""
    others = [hook(task) for task in batch.tasks]
    for other in others:
        if other is not None and not isinstance(other, Task):
            raise UsageError(f"an on_enqueue hook must return a Task or None, not {validation.brief(other)}")
    batch.tasks = [
        checked(other or task, {}, max_payload) for task, other in zip(batch.tasks, others, strict=True)
    ]
    yield


def checked(task: Task, options: TaskOptions, max_payload: int) -> Task:
    if not isinstance(task, Task):
        raise UsageError(
            f"expected a Task, not {validation.brief(task)}: make one with Task(type, payload), "
            "or with a task function's .task(...)"
        )
    if (replay := REPLAY.get()) is not None:
        raise replay.misuse(
            f"a workflow's body cannot enqueue {task.type!r}, since every replay would enqueue it again. "
            "Write `await task.run(...)`. To start it without waiting, enqueue it inside a step."
        )
    if len(task.payload) > max_payload:
        check_size(task, max_payload)
    return task.using(**options) if options else task


def check_size(task: Task, max_payload: int) -> None:
    if len(task.payload) > max_payload:
        raise PayloadError(
            f"the payload of {task.type!r} has {len(task.payload):,} bytes, past the limit of "
            f"{max_payload:,}. Store the data elsewhere and pass its id, or raise max_payload=."
        )


def handle_for(
    store: Store, task: Task, prepared: PreparedTask, conflict: EnqueueConflict | None
) -> TaskHandle[Any]:
    options = task.options
    if conflict is None:
        return TaskHandle(store, prepared[0], options.queue, _CREATED, task.origin, options.retention)
    retention = options.retention if conflict.outcome is Outcome.REPLACED else None
    return TaskHandle(store, conflict.id, options.queue, conflict.outcome, task.origin, retention)


def raise_if_refused(task: Task, conflict: EnqueueConflict) -> None:
    if conflict.outcome is Outcome.JOURNAL_FULL:
        raise PayloadError(
            f"the signal was not sent: it would take the journal of run {conflict.id!r} in queue "
            f"{task.options.queue!r} past its limit. Let the workflow restart itself, send less, or "
            "raise max_payload=."
        )
    if conflict.is_refusal and task.options.if_duplicate == "raise":
        raise conflict_error(task, task.options.queue, conflict)


def conflict_error(task: Task, queue: str, conflict: EnqueueConflict) -> ConflictError:
    id, state = conflict.id, conflict.state
    if conflict.outcome is Outcome.ID_CONFLICT:
        if task.options.signal and state == "archived" and not task.options.reuse_id:
            message = (
                f"the signal was not sent: run {id!r} in queue {queue!r} has failed or was cancelled, and "
                "keeps its id. Run it again and repeat the signal, or pass reuse_id=True to replace it."
            )
            return TaskIDConflictError(message, id, queue, state)
        if state not in ("archived", "completed"):
            remedy = "pass if_duplicate='return'"
        elif task.options.reuse_id:
            remedy = "run that one again first, since it is a workflow's run that still owes an undo"
        else:
            remedy = "pass reuse_id=True to replace it, or delete it"
        return TaskIDConflictError(
            f"id {id!r} in queue {queue!r} is held by a task that is {state}: use another id, or {remedy}",
            id,
            queue,
            state,
        )
    holder = f"which is {state}" if state else "which has ended"
    frees = "" if conflict.frees_in is None else f", for up to {conflict.frees_in:g} s more"
    return DuplicateTaskError(
        f"duplicate {task.type!r} task: its key in queue {queue!r} is held by task {id!r}, {holder}{frees}. "
        "Pass if_duplicate='return' to get that task's handle instead.",
        id,
        queue,
        state,
    )
