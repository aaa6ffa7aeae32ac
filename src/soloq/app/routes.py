"""Which code runs a task of a given type."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, get_args

from soloq.app.arguments import UnfitPayloadError, signature_of
from soloq.app.arguments.unknown import is_new_value
from soloq.errors import HandlerNotFoundError, UsageError
from soloq.features.limits.declaration import AppliedLimits
from soloq.model import encoding, secrets, validation
from soloq.model.task import Task
from soloq.model.validation import Duration

RetryDelay: TypeAlias = Duration | Callable[[int, BaseException], Duration]
RetryOn: TypeAlias = type[BaseException] | Sequence[type[BaseException]] | Callable[[BaseException], bool]


def raw_result(value: Any) -> bytes:
    return value if isinstance(value, bytes) else secrets.marking(_as_json, value)


def _as_json(value: Any) -> bytes:
    return encoding.encode_finite(value, encoding.encode_in_order)


@dataclass(frozen=True, slots=True)
class WorkflowRoute:
    """Marks a route whose `call` makes a workflow's body. A worker's service drives that body."""

    retries: bool
    """Whether the workflow has a `max_retry` of its own."""


@dataclass(frozen=True, slots=True)
class Route:
    call: Callable[[Any], Any]
    """Takes the Task, and for an async route returns an awaitable."""
    is_async: bool
    is_typed: bool = False
    """A typed route takes the stored message as well as a Task."""
    queue: str = "default"
    retry_delay: RetryDelay | None = None
    limits: AppliedLimits | None = None
    write_result: Callable[[Any], bytes] = raw_result
    retry_on: Callable[[BaseException], bool] | None = None
    workflow: WorkflowRoute | None = None


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def check_runnable(function: object, decorator: str) -> None:
    if not callable(function):
        raise UsageError(f"{decorator} goes on a function, not on {validation.brief(function)}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"{decorator} cannot go on a generator function: write a plain def or async def")


def check_takes(function: Callable[..., Any], decorator: str, *parameters: str) -> None:
    try:
        signature_of(function).bind(*parameters)
    except TypeError:
        raise UsageError(f"a function under {decorator} must take ({', '.join(parameters)})") from None


def checked_retry_delay(delay: RetryDelay | None) -> RetryDelay | None:
    if callable(delay):
        check_takes(delay, "retry_delay=", "retried", "error")
        return delay
    return None if delay is None else validation.seconds("retry_delay", delay)


def checked_retry_on(retry_on: RetryOn | None) -> Callable[[BaseException], bool] | None:
    """As a function of the error."""
    if retry_on is None:
        return None
    if callable(retry_on) and not isinstance(retry_on, type):
        check_takes(retry_on, "retry_on=", "error")
        if is_async(retry_on):
            raise UsageError("retry_on= takes a def function, not an async one")
        return retry_on
    given: Any = retry_on
    kinds = tuple(given) if isinstance(given, list | tuple | set) else get_args(given) or (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise UsageError(
            "retry_on= takes an exception class, a tuple of them, or a function of the error, "
            f"not {validation.brief(retry_on)}"
        )
    return partial(_is_one_of, kinds)


def _is_one_of(kinds: tuple[type[BaseException], ...], error: BaseException) -> bool:
    """A TaskGroup wraps its errors, so a group counts if all of its members do."""
    if isinstance(error, kinds):
        return True
    return isinstance(error, BaseExceptionGroup) and all(_is_one_of(kinds, each) for each in error.exceptions)


def decoding(handler: Callable[[Any], Any], model: Any) -> Callable[[Task], Any]:
    """`handler`, given the task's JSON payload as a `model`."""
    try:
        decode = encoding.decoder(model).decode
    except TypeError as error:
        raise UsageError(f"payload={validation.brief(model)} cannot be read from JSON: {error}") from None

    def call(task: Task) -> Any:
        try:
            value = decode(task.payload)
        except encoding.DECODE_ERRORS as error:
            name = getattr(model, "__name__", model)
            kind = HandlerNotFoundError if is_new_value(error) else UnfitPayloadError
            raise kind(f"the payload of {task.type!r} does not fit {name}: {error}") from None
        return handler(value)

    return call


class Routes:
    """An exact type wins, then the longest pattern that ends in a star."""

    def __init__(self) -> None:
        self._routes: dict[str, Callable[[], Route]] = {}

    def add(self, pattern: str, route: Callable[[], Route]) -> None:
        if "*" in pattern[:-1]:
            raise UsageError(f"{pattern!r} has a '*' before its end: only prefixes match, as in 'image:*'")
        if pattern in self._routes:
            raise UsageError(f"this app already handles {pattern!r}: give one of the two another name")
        self._routes[pattern] = route

    @contextmanager
    def replaced(self, type: str, route: Route) -> Iterator[None]:
        """For a while, `route` runs the tasks of this type, and of its aliases."""
        before = self._routes.get(type)
        types = [each for each, make in self._routes.items() if make is before] or [type]
        self._routes.update(dict.fromkeys(types, lambda: route))
        try:
            yield
        finally:
            if before is None:
                del self._routes[type]
            else:
                self._routes.update(dict.fromkeys(types, before))

    def find(self, type: str) -> Route | None:
        if type in self._routes:
            return self._routes[type]()
        matches = [p for p in self._routes if p.endswith("*") and type.startswith(p[:-1])]
        return self._routes[max(matches, key=len)]() if matches else None

    def __iter__(self) -> Iterator[Route]:
        return (route() for route in self._routes.values())

    def patterns(self) -> list[str]:
        return sorted(self._routes)
