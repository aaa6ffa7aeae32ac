"""What the body of an `@app.workflow` can await or ask, besides a task function's `.run(...)`."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any, Literal, TypeVar, overload
from uuid import UUID, uuid4

from soloq.app.arguments.signals import read_signal
from soloq.errors import TaskFailedError, UsageError
from soloq.features.workflows.asking import PAUSE, SLICE, Awaiting
from soloq.features.workflows.replay import Replay
from soloq.features.workflows.step import (
    Awaited,
    Cancelled,
    DeadlineExceeded,
    Step,
    Wait,
    current_replay,
    step_of,
)
from soloq.model import validation
from soloq.model.task import Task
from soloq.model.validation import Duration
from soloq.store.operations.enqueue import milliseconds

__all__ = [
    "Awaited", "Cancelled", "DeadlineExceeded", "Step", "all", "changed", "emit", "first", "now", "run",
    "signal", "sleep", "start", "uuid",
]  # fmt: skip

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


@overload
def run(task: Task, /) -> Step[Any]: ...
@overload
def run(task: object, /, *args: Any, **kwargs: Any) -> Step[Any]: ...
def run(task: object, /, *args: Any, **kwargs: Any) -> Step[Any]:
    """Make a workflow step from a raw `Task` or a Django task. Await it for its result.

    Args:
        task: A `Task`, whose result is bytes or None. Or a Django task.
        *args: A Django task's arguments.
        **kwargs: A Django task's keyword arguments.
    """
    current_replay("flow.run")
    return step_of(task, *args, **kwargs)


@overload
def all(steps: Iterable[Awaited[A]], /, *, errors: Literal["raise"] = "raise") -> Awaitable[list[A]]: ...
@overload
def all(
    steps: Iterable[Awaited[A]], /, *, errors: Literal["return"]
) -> Awaitable[list[A | TaskFailedError]]: ...
@overload
def all(a: Awaited[A], b: Awaited[B], /) -> Awaitable[tuple[A, B]]: ...
@overload
def all(a: Awaited[A], b: Awaited[B], c: Awaited[C], /) -> Awaitable[tuple[A, B, C]]: ...
@overload
def all(a: Awaited[A], b: Awaited[B], c: Awaited[C], d: Awaited[D], /) -> Awaitable[tuple[A, B, C, D]]: ...
@overload
def all(*steps: Awaited[Any], errors: Literal["raise", "return"] = "raise") -> Awaitable[tuple[Any, ...]]: ...
def all(*steps: Any, errors: str = "raise") -> Awaitable[Any]:
    """Run steps at the same time, wait until every one has ended, and return their results in order.

    Args:
        steps: An iterable, which gives a list. Or the steps themselves, which give a tuple. Signals, sleeps
            and started steps may be among them.
        errors: By default, the first failure by position is raised. With "return", each failure stands in
            the results as a `TaskFailedError`, or for a signal as a `TimeoutError`.
    """
    replay = current_replay("flow.all")
    if errors not in ("raise", "return"):
        raise replay.misuse(f"errors must be 'raise' or 'return', not {validation.brief(errors)}")
    is_iterable = len(steps) == 1 and isinstance(steps[0], Iterable) and not isinstance(steps[0], Task)
    rest, members = iter(steps[0] if is_iterable else steps), list[Awaited[Any]]()
    has_more = _take(replay, rest, members)
    return _Call(
        _gather(
            replay, members, rest if has_more else None, errors == "return", list if is_iterable else tuple
        )
    )


class _Call:
    """Unlike a coroutine, it gives no warning if it is never awaited: the run's own error says more."""

    def __init__(self, work: Awaiting) -> None:
        self._work = work

    def __await__(self) -> Awaiting:
        return self._work


def _take(replay: Replay, rest: Iterator[Any], members: list[Awaited[Any]]) -> bool:
    """Moves a slice into `members`. Returns whether there may be more."""
    count = len(members)
    try:
        members += (_checked(replay, "flow.all", each) for each in islice(rest, SLICE))
    except Exception:
        for member in members:
            replay.unawaited.pop(id(member), None)
        raise
    return len(members) == count + SLICE


def _gather(
    replay: Replay,
    members: list[Awaited[Any]],
    rest: Iterator[Any] | None,
    returns_errors: bool,
    container: type,
) -> Awaiting:
    while rest is not None and _take(replay, rest, members):
        yield PAUSE
    # The garbage collector soon stops looking into a tuple of steps.
    steps = tuple(members)
    members.clear()
    return container((yield from replay.all(steps, returns_errors=returns_errors)))


def _checked(replay: Replay, what: str, member: Any) -> Awaited[Any]:
    if isinstance(member, Step | Wait):
        return member
    if inspect.iscoroutine(member):
        member.close()
    raise replay.misuse(
        f"{what} takes steps, such as task.run(...), signals and sleeps, not {validation.brief(member)}. "
        "To run several awaits beside others, make them an @app.workflow and pass its .run(...)."
    )


def first(**named: Awaited[A]) -> Awaitable[tuple[str, A]]:
    """Wait for whichever ends first, and return its name and its value. If it failed, that is raised.

    A wait that loses takes no signal. A step that loses is cancelled, unless it came from `flow.start`.

    Args:
        **named: Steps, signals and sleeps. If several end at one moment, the one that is named first wins.
    """
    replay = current_replay("flow.first")
    if not named:
        raise replay.misuse("flow.first needs names, as in flow.first(done=task.run(), late=flow.sleep(60))")
    for member in named.values():
        if getattr(_checked(replay, "flow.first", member), "undo", None) is not None and member.entry is None:
            raise replay.misuse(
                f"step {member.name!r} has an undo, so it cannot be cancelled by losing a race. Start it "
                "with `await flow.start(...)`, and pass what that returns."
            )
    return _Call(replay.first(named))


@overload
def start(step: Step[A], /, *, detach: Literal[False] = False) -> Awaitable[Awaited[A]]: ...
@overload
def start(step: Step[Any], /, *, detach: Literal[True]) -> Awaitable[None]: ...
def start(step: Step[Any], /, *, detach: bool = False) -> Awaitable[Any]:
    """Start a step and go on. Await what this returns, later, for the step's result.

    The run waits at its end for the started steps that it has not awaited, and fails if one of them does.

    Args:
        step: Such as `task.run(...)`.
        detach: Only enqueue it, once. The run neither waits for it nor cancels it, and this returns None.
    """
    replay = current_replay("flow.start")
    if not isinstance(step, Step):
        raise replay.misuse(f"flow.start takes a step, such as task.run(...), not {validation.brief(step)}")
    return _Call(replay.start(step, detach=detach))


def _delay_ms(replay: Replay, what: str, duration: Duration | datetime) -> int:
    """Negative for a time that has passed. That means no wait, but a race ranks it by that time."""
    try:
        if isinstance(duration, datetime):
            return milliseconds(validation.timestamp(what, duration)) - replay.now_ms
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if isinstance(seconds, int | float) and seconds < 0:
            return -milliseconds(min(-seconds, replay.now_ms / 1000))
        return milliseconds(validation.seconds(what, seconds))
    except UsageError as error:
        raise replay.fail(error) from None


def sleep(duration: Duration | datetime) -> Awaited[None]:
    """Wait for a duration, or until a time. The run holds no slot, and survives restarts."""
    replay = current_replay("flow.sleep")
    return Wait(replay, "sleep", "", delay_ms=_delay_ms(replay, "flow.sleep's duration", duration))


@overload
def signal(name: str, *, timeout: Duration | datetime | None = None, type: type[A]) -> Awaited[A]: ...
@overload
def signal(name: str, *, timeout: Duration | datetime | None = None, type: Any = Any) -> Awaited[Any]: ...
def signal(name: str, *, timeout: Duration | datetime | None = None, type: Any = Any) -> Awaited[Any]:
    """Wait for a signal, and return its value. Each wait takes the oldest signal of that name that is left.

    Args:
        name: The name that was, or will be, given to the handle's `signal`.
        timeout: After this long, or at this time, it raises TimeoutError. By default it waits for ever.
        type: What to read the value as, such as a dataclass. A signal that does not fit is set aside, and the
            wait goes on.
    """
    replay = current_replay("flow.signal")
    try:
        name = validation.visible_name("a signal's name", name)
    except UsageError as error:
        raise replay.fail(error) from None
    delay = None if timeout is None else _delay_ms(replay, "timeout", timeout)
    return Wait(replay, "signal", name, delay_ms=delay, read=partial(read_signal, type))


def emit(value: Any) -> None:
    """Add an event to the run's stream, for `handle.stream()`. A replay does not add it again."""
    current_replay("flow.emit").emit(value)


def now() -> datetime:
    """The time, in UTC, at which the run first came to this call. Every replay gets the same."""
    replay = current_replay("flow.now")
    return datetime.fromtimestamp(int(replay.value("now", lambda: b"%d" % replay.now_ms)) / 1000, UTC)


def uuid() -> UUID:
    """A random UUID that is the same in every replay."""
    return UUID(bytes=current_replay("flow.uuid").value("uuid", lambda: uuid4().bytes))


def changed(name: str) -> bool:
    """False for a run that had passed this point before the call was added, and otherwise True.

    Args:
        name: Any text that tells this edit from the workflow's others. A run keeps its first answer for it.
    """
    return current_replay("flow.changed").changed(validation.visible_name("the name of a change", name))
