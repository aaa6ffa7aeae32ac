"""Stand in for a task's code in a test."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from inspect import isawaitable
from typing import Any

import msgspec

from soloq.app.app import App
from soloq.app.arguments.shape import read_shape
from soloq.app.function import Enqueuer
from soloq.app.routes import Route, is_async
from soloq.app.targets import type_of
from soloq.errors import UsageError
from soloq.model import encoding, validation
from soloq.model.signatures import signature_of
from soloq.model.task import Task

NOT_GIVEN: Any = object()


class Stub:
    """What runs in place of a task's code. `IsolatedQueue.stub` returns it."""

    def __init__(self, function: Callable[..., Any] | None, returns: Any, raises: Any) -> None:
        if (function is not None) + (returns is not NOT_GIVEN) + (raises is not None) > 1:
            raise UsageError("give a stub only one of a function, returns= and raises=")
        if function is not None and (not callable(function) or _is_error(function)):
            raise UsageError(
                f"{validation.brief(function)} is not a function: give it as returns= or raises="
            )
        if raises is not None and not _is_error(raises):
            raise UsageError(f"raises= takes an exception or its class, not {validation.brief(raises)}")
        self.calls: list[Any] = []
        """The arguments of each attempt so far, as in `Call.arguments`."""
        self._function = function
        self._returns = None if returns is NOT_GIVEN else returns
        self._raises = raises() if isinstance(raises, type) else raises

    def _run(self, arguments: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.calls.append(copy.deepcopy(arguments))
        if self._raises is not None:
            raise self._raises.with_traceback(None)
        return self._returns if self._function is None else self._function(*args, **kwargs)


class Stubs:
    """The stubs of one app. The rest of each route stays: middleware, limits and the result's encoding."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._undo = ExitStack()
        self._all: list[Stub] = []
        self._originals: dict[str, Route] = {}

    def add(self, target: Any, stub: Stub) -> None:
        type, routes = type_of(target), self._app.routes
        if isinstance(target, Enqueuer) and target.definition.client is not self._app.client:
            raise UsageError(f"task {type!r} belongs to another app than the one that is isolated")
        route = self._originals.setdefault(type, routes.find(type) or Route(stub._run, is_async=False))
        if isinstance(target, Enqueuer | str):
            route = replace(route, call=_caller(target, stub), is_async=False, is_typed=False, workflow=None)
        else:
            self._replace_django_function(target, stub)
        if stub._raises is not None:
            route = replace(route, retry_on=lambda error: False)
        self._undo.enter_context(routes.replaced(type, route))
        self._all.append(stub)

    def _replace_django_function(self, task: Any, stub: Stub) -> None:
        real = task.func

        def run(*args: Any, **kwargs: Any) -> Any:
            bound = signature_of(real).bind(*args, **kwargs)
            bound.apply_defaults()
            return stub._run(dict([*bound.arguments.items()][task.takes_context :]), *args, **kwargs)

        async def arun(*args: Any, **kwargs: Any) -> Any:
            return await value if isawaitable(value := run(*args, **kwargs)) else value

        stand_in = arun if is_async(stub._function or real) else run
        # Django names a task by its function, and freezes its fields.
        self._undo.callback(object.__setattr__, task, "func", real)
        object.__setattr__(task, "func", wraps(real)(stand_in))

    def raised(self, error: BaseException | None) -> bool:
        """Whether the test itself asked for this error."""
        return error is not None and any(error is stub._raises for stub in self._all)

    def close(self) -> None:
        self._undo.close()


def _caller(target: Enqueuer[..., Any] | str, stub: Stub) -> Callable[[Task], Any]:
    def call(task: Task) -> Any:
        if isinstance(target, str):
            return stub._run(json_or_bytes(task.payload), task)
        args, kwargs = target.definition.arguments.reader.read_call(task.payload, read_shape(task.shape))
        return stub._run(target.arguments(task), *args, **kwargs)

    return call


def _is_error(value: object) -> bool:
    return isinstance(value, BaseException) or (isinstance(value, type) and issubclass(value, BaseException))


def json_or_bytes(payload: bytes) -> Mapping[str, Any] | bytes:
    try:
        return msgspec.json.decode(payload)  # type: ignore[no-any-return]
    except encoding.DECODE_ERRORS:
        return payload
