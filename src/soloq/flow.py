"""What the body of an `@app.workflow` can await or ask, besides a task function's `.run(...)`."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Generator, Iterable
from datetime import UTC, datetime
from itertools import islice
from types import coroutine
from typing import Any, Literal, TypeVar, overload
from uuid import UUID, uuid4

from soloq.errors import PayloadError, TaskFailedError, UsageError
from soloq.features.workflows.replay import MAX_STEPS, Replay
from soloq.features.workflows.step import Cancelled, Step, current_replay, step_of
from soloq.model import encoding, validation
from soloq.model.task import Task
from soloq.model.validation import Duration
from soloq.store.operations.enqueue import milliseconds

__all__ = ["Cancelled", "Step", "all", "changed", "now", "run", "signal", "sleep", "uuid"]

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


@coroutine
def _suspend(replay: Replay) -> Generator[Any, None, Any]:
    yield replay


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
def all(steps: Iterable[Step[A]], /, *, errors: Literal["raise"] = "raise") -> Awaitable[list[A]]: ...
@overload
def all(
    steps: Iterable[Step[A]], /, *, errors: Literal["return"]
) -> Awaitable[list[A | TaskFailedError]]: ...
@overload
def all(a: Step[A], b: Step[B], /) -> Awaitable[tuple[A, B]]: ...
@overload
def all(a: Step[A], b: Step[B], c: Step[C], /) -> Awaitable[tuple[A, B, C]]: ...
@overload
def all(a: Step[A], b: Step[B], c: Step[C], d: Step[D], /) -> Awaitable[tuple[A, B, C, D]]: ...
@overload
def all(*steps: Step[Any], errors: Literal["raise", "return"] = "raise") -> Awaitable[tuple[Any, ...]]: ...
def all(*steps: Any, errors: str = "raise") -> Awaitable[Any]:
    """Run steps at the same time, wait until every one has ended, and return their results in order.

    Args:
        steps: An iterable of steps, which gives a list. Or the steps themselves, which give a tuple.
        errors: By default, the first failure by position is raised. With "return", each failure stands in
            the results as a `TaskFailedError`.
    """
    replay = current_replay("flow.all")
    if errors not in ("raise", "return"):
        raise UsageError(f"errors must be 'raise' or 'return', not {validation.brief(errors)}")
    is_iterable = len(steps) == 1 and isinstance(steps[0], Iterable) and not isinstance(steps[0], Task)
    members: list[Any] = []
    try:
        members += islice(steps[0], MAX_STEPS + 1) if is_iterable else steps
        for member in members:
            if not isinstance(member, Step):
                raise UsageError(
                    f"flow.all takes steps, such as task.run(...), not {validation.brief(member)}. To run "
                    "several awaits beside others, make them an @app.workflow and pass its .run(...)."
                )
    except BaseException:
        for member in members:
            if isinstance(member, Step):
                replay.unawaited.pop(member, None)
            elif inspect.iscoroutine(member):
                member.close()
        raise
    return _gather(replay, members, errors == "return", list if is_iterable else tuple)


async def _gather(replay: Replay, steps: list[Step[Any]], returns_errors: bool, container: type) -> Any:
    if not replay.wait_for_all(steps):
        await _suspend(replay)
    return container(replay.results(steps, returns_errors=returns_errors))


async def sleep(duration: Duration | datetime) -> None:
    """Wait for a duration, or until a time. The run holds no slot, and survives restarts."""
    replay = current_replay("flow.sleep")
    if isinstance(duration, datetime):
        delay = max(0, milliseconds(validation.timestamp("flow.sleep's time", duration)) - replay.now_ms)
    else:
        delay = milliseconds(validation.seconds("flow.sleep's duration", duration))
    if replay.wait("sleep", "", delay) is None:
        await _suspend(replay)


@overload
async def signal(name: str, *, timeout: Duration | None = None) -> Any: ...
@overload
async def signal(name: str, *, timeout: Duration | None = None, type: type[A]) -> A: ...
async def signal(name: str, *, timeout: Duration | None = None, type: Any = Any) -> Any:
    """Wait for a signal, and return its value. Each wait takes the oldest signal of that name that is left.

    Args:
        name: The name that was, or will be, given to the handle's `signal`.
        timeout: After this long it raises TimeoutError. By default it waits for ever.
        type: What to read the value as, such as a dataclass. By default it is plain JSON.
    """
    replay = current_replay("flow.signal")
    name = validation.visible_name("a signal's name", name)
    delay = None if timeout is None else milliseconds(validation.seconds("timeout", timeout))
    if (entry := replay.wait("signal", name, delay)) is None:
        return await _suspend(replay)
    try:
        return encoding.decoder(type).decode(entry.data)
    except encoding.DECODE_ERRORS as error:
        raise replay.blame(
            PayloadError(f"the value of signal {name!r} does not fit: {error}"), [entry]
        ) from None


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
