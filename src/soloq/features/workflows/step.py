"""A step: a task that a workflow's body awaits."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Generator
from functools import cache, singledispatch
from hashlib import md5
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from soloq.client.prepare import REPLAY, check_size
from soloq.errors import UsageError
from soloq.model import validation
from soloq.model.task import Task
from soloq.model.unique import Unique

if TYPE_CHECKING:
    from soloq.features.workflows.journal import Entry
    from soloq.features.workflows.replay import Replay

R = TypeVar("R", covariant=True)


class Cancelled(BaseException):
    """Raised at the current await of a run that is cancelled. `except Exception` does not catch it."""


def current_replay(what: str) -> Replay:
    replay: Replay | None = REPLAY.get()
    if replay is None:
        raise UsageError(
            f"{what} works only in the body of an @app.workflow that a worker is running. Elsewhere, start a "
            "task or a workflow with .enqueue(...). In a test, enqueue the workflow and drain it with "
            "soloq.testing."
        )
    return replay


def identity_of(*parts: bytes) -> bytes:
    return md5(b"\0".join(parts), usedforsecurity=False).digest()[:8]


class Step(Generic[R]):
    """A task that a workflow has asked for. It starts when it is awaited, alone or in `flow.all`."""

    __slots__ = ("entry", "function", "identity", "read", "task")

    def __init__(
        self,
        task: Task,
        arguments: bytes,
        read: Callable[[bytes], Any],
        function: Callable[..., Any] | None = None,
    ) -> None:
        """`arguments` are those that were passed, and `read` makes a value of the stored result."""
        replay = REPLAY.get() or current_replay(".run(...)")
        self.task = task
        self.read = read
        self.function = function
        self.entry: Entry | None = None
        type = task.type if task.origin is None else task.origin.first_type
        self.identity = identity_of(type.encode(), arguments)
        options = task.options
        if options.unique is not None or options.group or len(task.payload) > replay.max_payload:
            self._check(replay.max_payload)
        replay.unawaited[self] = None

    def _check(self, max_payload: int) -> None:
        task, unique = self.task, self.task.options.unique
        check_size(task, max_payload)
        if task.options.group:
            raise UsageError(
                f"step {task.type!r} has group=, and a member of a group has no result to wait for. "
                "Use .using(group=None), or a step that enqueues it."
            )
        period = unique.period if isinstance(unique, Unique) and unique.policy == "once_per" else 0
        if task.options.retention < period and self.returns_value:
            raise UsageError(
                f"step {task.type!r} returns a value and runs once per {period:g} s, so a run that comes "
                "later needs the stored result. Give the task a retention= at least that long."
            )

    @property
    def returns_value(self) -> bool:
        """Whether the step's function returns a result."""
        return self.function is not None and _returns_value(self.function)

    def __await__(self) -> Generator[Any, None, R]:
        replay: Replay = REPLAY.get() or current_replay("awaiting a step")
        entry = replay.wait_for_one(self)
        if entry is None:
            yield replay
            raise AssertionError("a suspended body is never resumed")
        if entry.status == "ok":
            return self.read(entry.data)  # type: ignore[no-any-return]
        return replay.results([self], returns_errors=False)[0]  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<step {self.task.type} {self.task.payload[:100].decode(errors='replace')}>"


@cache
def _returns_value(function: Callable[..., Any]) -> bool:
    """By its annotation, or else by whether it has a `return` with anything but None."""
    annotation = inspect.signature(function).return_annotation
    if annotation is not inspect.Signature.empty:
        return annotation not in (None, "None", type(None))
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return True
    previous = None
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith("RETURN_") and instruction.opname != "RETURN_GENERATOR":
            source = instruction if instruction.opname == "RETURN_CONST" else previous
            if source is None or "CONST" not in source.opname or source.argval is not None:
                return True
        previous = instruction
    return False


@singledispatch
def step_of(target: object, /, *args: Any, **kwargs: Any) -> Step[Any]:
    """The step behind `flow.run`. An integration registers its own kind of task."""
    if run := getattr(target, "run", None) if hasattr(target, "definition") else None:
        return run(*args, **kwargs)  # type: ignore[no-any-return]
    raise UsageError(
        f"flow.run takes a Task, a task function or a Django task, not {validation.brief(target)}. "
        "For a task by name, use flow.run(Task.json(type, value))."
    )


@step_of.register(Task)
def _step_of_task(task: Task, /, *args: Any, **kwargs: Any) -> Step[Any]:
    if args or kwargs:
        raise UsageError("a Task has its arguments and options already: pass flow.run nothing else")
    make = getattr(task.origin, "step", None)
    return make(task) if make else Step(task, task.sorted_payload(), _raw_result)


def _raw_result(stored: bytes) -> bytes | None:
    return stored or None
