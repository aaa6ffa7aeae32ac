"""What a workflow's body can await: a step, a sleep, a signal, or a step that it started earlier."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Generator, Sequence
from functools import cache, singledispatch
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

from soloq.client.prepare import REPLAY, check_size
from soloq.errors import UsageError
from soloq.model import validation
from soloq.model.secrets import masked
from soloq.model.task import Task
from soloq.model.unique import Unique

if TYPE_CHECKING:
    from soloq.features.workflows.journal import Entry
    from soloq.features.workflows.records import Kind
    from soloq.features.workflows.replay import Replay

R = TypeVar("R", covariant=True)


class Cancelled(BaseException):
    """Raised at the current await of a run that is cancelled. `except Exception` does not catch it."""


class DeadlineExceeded(Cancelled):
    """Raised at the current await of a run whose `deadline` has passed."""


def current_replay(what: str) -> Replay:
    replay: Replay | None = REPLAY.get()
    if replay is None:
        raise UsageError(
            f"{what} works only in the body of an @app.workflow that a worker is running. Elsewhere, start a "
            "task or a workflow with .enqueue(...). In a test, enqueue the workflow and drain it with "
            "soloq.testing."
        )
    return replay


class Awaited(Generic[R]):
    """Anything that `flow.all` and `flow.first` take. It does nothing until it is awaited."""

    __slots__ = ("_handled", "entry", "is_shared", "kind", "name", "replay")

    def __init__(self, replay: Replay, kind: Kind, name: str) -> None:
        self.replay = replay
        self.kind = kind
        self.name = name
        self.entry: Entry | None = None
        self.is_shared = False
        """Whether it can outlast the await that asked for it."""
        self._handled = id(sys.exception())
        replay.unawaited[id(self)] = name or kind

    def __await__(self) -> Generator[Any, None, R]:
        return self.replay.one(self)

    def __bool__(self) -> NoReturn:
        raise self.replay.misuse(
            f"{self} was tested as true or false, and is not a result yet. Put `await` before it."
        )

    def __del__(self) -> None:
        if hasattr(self, "replay") and self.replay.unawaited.pop(id(self), ""):
            self.replay.dropped.append((repr(self), self._handled))


class Wait(Awaited[R]):
    """A sleep, or a wait for a signal."""

    __slots__ = ("delay_ms", "read", "value")

    value: Any
    """That of the signal that it takes, once that is known."""

    def __init__(
        self, replay: Replay, kind: Kind, name: str, delay_ms: int | None, read: Callable[[bytes], Any]
    ) -> None:
        super().__init__(replay, kind, name)
        self.delay_ms = delay_ms
        self.read = read

    def __repr__(self) -> str:
        return f"flow.signal({self.name!r})" if self.kind == "signal" else "flow.sleep(...)"


class Step(Awaited[R]):
    """A task that a workflow has asked for. It starts when it is awaited, alone or through `flow`."""

    __slots__ = ("forms", "function", "names", "read", "task", "undo")

    def __init__(
        self,
        task: Task,
        arguments: bytes,
        read: Callable[[bytes], Any],
        function: Callable[..., Any] | None = None,
        *,
        canonical: bytes | None = None,
        names: Sequence[str] = (),
    ) -> None:
        """`arguments` are those that were passed, and `canonical` is the form that equal calls share.

        `read` makes a value of the stored result. `names` are the task's type and its aliases.
        """
        self.task = task
        self.read = read
        self.function = function
        self.names = names or (task.type,)
        self.forms = (arguments,) if canonical in (None, arguments) else (arguments, canonical)
        self.undo: Step[Any] | Callable[[Any], Step[Any]] | None = None
        replay = REPLAY.get() or current_replay(".run(...)")
        Awaited.__init__(self, replay, "task", task.type)
        replay.hold(len(task.payload))
        options = task.options
        if options.unique is not None or options.group or len(task.payload) > replay.max_payload:
            self._check()

    def __del__(self) -> None:
        if hasattr(self, "replay"):
            self.replay.held_bytes -= len(self.task.payload)
            Awaited.__del__(self)

    def _check(self) -> None:
        task, unique = self.task, self.task.options.unique
        if len(task.payload) > self.replay.max_payload:
            del self.replay.unawaited[id(self)]
            check_size(task, self.replay.max_payload)
        if task.options.group:
            raise self.replay.misuse(
                f"step {task.type!r} has group=, and a member of a group has no result to wait for. "
                "Use .using(group=None), or a step that enqueues it."
            )
        period = unique.period if isinstance(unique, Unique) and unique.policy == "once_per" else 0
        if task.options.retention < period and self.returns_value:
            raise self.replay.misuse(
                f"step {task.type!r} returns a value and runs once per {period:g} s, so a run that comes "
                "later needs the stored result. Give the task a retention= at least that long."
            )

    def with_undo(self, undo: Step[Any] | Callable[[R], Step[Any]]) -> Self:
        """Name the step that reverses this one. It runs if the run ends in any way but success.

        Args:
            undo: A step, which runs if any attempt of this step began. Or a function that takes this step's
                result and returns a step, which runs only if this step succeeded.
        """
        replay, options = self.replay, self.task.options
        if options.task_id or (options.unique and getattr(options.unique, "policy", "") != "serial"):
            raise replay.misuse(
                f"step {self.name!r} cannot have an undo: it has unique= or task_id=, so other runs "
                "may share it. Put that policy on the workflow in place of the step."
            )
        if self.undo is not None or self.entry is not None:
            raise replay.misuse(f"call with_undo once for step {self.name!r}, and before it is awaited")
        if isinstance(undo, Step):
            replay.unawaited.pop(id(undo), None)
        elif not callable(undo) or hasattr(undo, "definition") or inspect.iscoroutinefunction(undo):
            raise replay.misuse(
                f"with_undo takes a step, as in with_undo(refund.run(order)), or a function that returns "
                "one, as in with_undo(lambda receipt: refund.run(receipt)). "
                f"It got {validation.brief(undo)}."
            )
        self.undo, replay.has_undos = undo, True
        return self

    @property
    def returns_value(self) -> bool:
        """Whether the step's function returns a result."""
        return self.function is not None and _returns_value(self.function)

    def __repr__(self) -> str:
        return f"<step {self.task.type} {masked(self.task.payload)[:100].decode(errors='replace')}>"


class Restart(Awaited[NoReturn]):
    """What a workflow's `restart(...)` returns."""

    __slots__ = ("task",)

    def __init__(self, task: Task, names: Sequence[str]) -> None:
        super().__init__(current_replay(".restart(...)"), "join", task.type)
        self.task = task
        if self.replay.type not in names:
            raise self.replay.misuse(
                f"a run of {self.replay.type!r} cannot restart as {task.type!r}. To hand over to another "
                "workflow, write `await flow.start(other.run(...), detach=True)`."
            )
        check_size(task, self.replay.max_payload)

    def __await__(self) -> Generator[Any, None, NoReturn]:
        return self.replay.restart(self)

    def __repr__(self) -> str:
        return f"{self.name}.restart(...)"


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
    raise current_replay("flow.run").misuse(
        f"flow.run takes a Task, a task function or a Django task, not {validation.brief(target)}. "
        "For a task by name, use flow.run(Task.json(type, value))."
    )


@step_of.register(Task)
def _step_of_task(task: Task, /, *args: Any, **kwargs: Any) -> Step[Any]:
    if args or kwargs:
        raise current_replay("flow.run").misuse(
            "a Task has its arguments and options already: pass flow.run nothing else"
        )
    make = getattr(task.origin, "step", None)
    return make(task) if make else Step(task, task.sorted_payload(), _raw_result)


def _raw_result(stored: bytes) -> bytes | None:
    return stored or None
