"""What a workflow's body can await: a step, a sleep, a signal, or a step that it started earlier."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Generator, Sequence
from functools import cache, singledispatch
from hashlib import blake2b, md5, sha1
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

import msgspec

from soloq.client.prepare import REPLAY, check_size
from soloq.errors import UsageError
from soloq.model import validation
from soloq.model.options import DEFAULTS, Options
from soloq.model.secrets import masked
from soloq.model.task import Task, trusted_task
from soloq.model.unique import Unique

if TYPE_CHECKING:
    from soloq.features.workflows.entry import Entry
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


class Awaited(msgspec.Struct, Generic[R], eq=False, gc=False):
    """Anything that `flow.all` and `flow.first` take. It does nothing until it is awaited."""

    # The garbage collector does not track these, or a large fan-out would pause the whole worker.
    replay: Replay
    kind: Kind
    name: str
    entry: Entry | None = None
    is_shared: bool = False
    """Whether it can outlast the await that asked for it."""

    def __post_init__(self) -> None:
        self.replay.unawaited[id(self)] = self.name or self.kind, id(sys.exception())

    def __await__(self) -> Generator[Any, None, R]:
        return self.replay.one(self)

    def __bool__(self) -> NoReturn:
        raise self.replay.misuse(
            f"{self} was tested as true or false, and is not a result yet. Put `await` before it."
        )

    def __del__(self) -> None:
        if self.entry is None and (made := self.replay.unawaited.pop(id(self), None)):
            self.replay.dropped.append((repr(self), made[1]))


def _raw_result(stored: bytes) -> bytes | None:
    return stored or None


class Wait(Awaited[R], gc=False):
    """A sleep, or a wait for a signal."""

    delay_ms: int | None = None
    read: Callable[[bytes], Any] = _raw_result
    taken: tuple[Any] | None = None
    """The value of the signal that it takes, once that is known."""

    def __repr__(self) -> str:
        return f"flow.signal({self.name!r})" if self.kind == "signal" else "flow.sleep(...)"


class Step(Awaited[R], gc=False):
    """A task that a workflow has asked for. It starts when it is awaited, alone or through `flow`."""

    payload: bytes = b""
    options: Options = DEFAULTS
    shape: str | None = None
    source: Any = None
    """The `origin` of its task, or a raw Task itself."""
    read: Callable[[bytes], Any] = _raw_result
    function: Callable[..., Any] | None = None
    names: Sequence[str] = ()
    identity: bytes = b""
    """A digest of each form of its arguments. Two calls are the same step if any digest is the same."""
    old_digests: Sequence[bytes] = ()
    undo: Step[Any] | Callable[[Any], Step[Any]] | None = None

    @property
    def task(self) -> Task:
        """The task that the step enqueues."""
        source = self.source
        return (
            source
            if type(source) is Task
            else trusted_task(self.name, self.payload, self.options, source, self.shape)
        )

    def __del__(self) -> None:
        self.replay.held_bytes -= len(self.payload)
        if self.entry is None:
            Awaited.__del__(self)

    def with_undo(self, undo: Step[Any] | Callable[[R], Step[Any]]) -> Self:
        """Name the step that reverses this one. It runs if the run ends in any way but success.

        Args:
            undo: A step, which runs if any attempt of this step began. Or a function that takes this step's
                result and returns a step, which runs only if this step succeeded.
        """
        replay, options = self.replay, self.options
        if options.task_id or (options.unique and getattr(options.unique, "policy", "") != "serial"):
            raise replay.misuse(
                f"step {self.name!r} cannot have an undo: it has unique= or task_id=, so other runs "
                "may share it. Put that policy on the workflow in place of the step."
            )
        if self.undo is not None or self.entry is not None:
            raise replay.misuse(f"call with_undo once for step {self.name!r}, and before it is awaited")
        if isinstance(undo, Step):
            replay.unawaited.pop(id(undo), None)
        elif not _takes_a_result(undo):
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
        return f"<step {self.name} {masked(self.payload)[:100].decode(errors='replace')}>"


class Restart(Awaited[NoReturn], gc=False):
    """What a workflow's `restart(...)` returns."""

    task: Task | None = None

    def __await__(self) -> Generator[Any, None, NoReturn]:
        return self.replay.restart(self)

    def __repr__(self) -> str:
        return f"{self.name}.restart(...)"


def new_restart(task: Task, names: Sequence[str]) -> Restart:
    replay = current_replay(".restart(...)")
    if replay.type not in names:
        raise replay.misuse(
            f"a run of {replay.type!r} cannot restart as {task.type!r}. To hand over to another "
            "workflow, write `await flow.start(other.run(...), detach=True)`."
        )
    check_size(task, replay.max_payload)
    return Restart(replay, "join", task.type, task=task)


def _takes_a_result(undo: Any) -> bool:
    if not callable(undo) or hasattr(undo, "definition") or inspect.iscoroutinefunction(undo):
        return False
    code = undo.__code__ if inspect.isfunction(undo) else None
    return code is None or bool(code.co_argcount or code.co_flags & inspect.CO_VARARGS)


def _digest(form: bytes) -> bytes:
    # The first is quicker to set up, and the second for much data.
    return (
        blake2b(form, digest_size=8).digest()
        if len(form) < 1000
        else sha1(form, usedforsecurity=False).digest()[:8]
    )


def new_step(
    task: Task,
    passed: bytes,
    read: Callable[[bytes], Any],
    function: Callable[..., Any] | None = None,
    canonical: bytes | None = None,
    names: Sequence[str] = (),
) -> Step[Any]:
    """`passed` are the arguments that were passed, and `canonical` is the form that equal calls share.

    `read` makes a value of the stored result. `names` are the task's type and its aliases.
    """
    replay: Replay = REPLAY.get() or current_replay(".run(...)")
    payload, options, names = task.payload, task.options, names or (task.type,)
    if options.unique is not None or options.group or len(payload) > replay.max_payload:
        _check(replay, task, function)
    identity = _digest(passed) if canonical in (None, passed) else _digest(passed) + _digest(canonical or b"")
    step: Step[Any] = Step(
        replay, "task", task.type, None, False, payload, options, task.shape, task.origin or task,
        read, function, names, identity,
    )  # fmt: skip
    if replay.journal.has_old_identities:
        texts = (
            b"%b\0%b" % (name.encode(), form) for name in names for form in (passed, canonical or passed)
        )
        step.old_digests = tuple(md5(text, usedforsecurity=False).digest()[:8] for text in texts)
    replay.hold(len(payload))
    return step


def _check(replay: Replay, task: Task, function: Callable[..., Any] | None) -> None:
    unique = task.options.unique
    check_size(task, replay.max_payload)
    if task.options.group:
        raise replay.misuse(
            f"step {task.type!r} has group=, and a member of a group has no result to wait for. "
            "Use .using(group=None), or a step that enqueues it."
        )
    period = unique.period if isinstance(unique, Unique) and unique.policy == "once_per" else 0
    if task.options.retention < period and function is not None and _returns_value(function):
        raise replay.misuse(
            f"step {task.type!r} returns a value and runs once per {period:g} s, so a run that comes "
            "later needs the stored result. Give the task a retention= at least that long."
        )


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
    return make(task) if make else new_step(task, task.sorted_payload(), _raw_result)
