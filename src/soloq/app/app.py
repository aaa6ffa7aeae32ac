"""An application's tasks, handlers and hooks."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, Unpack, overload

from soloq import values
from soloq.app import routes
from soloq.app.function import Definition, TaskFunction, default_name
from soloq.app.middleware import Middleware
from soloq.app.routes import RetryDelay, Route, Routes
from soloq.client import MAX_PAYLOAD, Client
from soloq.errors import UsageError
from soloq.options import DEFAULTS, TaskOptions
from soloq.task import Task
from soloq.values import Duration

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

Hook: TypeAlias = Callable[[Task, BaseException], Any]


class TaskDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> TaskFunction[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> TaskFunction[P, R, R]: ...


class App:
    """Making one opens no connection. For `url` and the last four keywords, see `Client`.

    defaults: options for all its task functions.
    lifespan: takes the app and yields once, around each worker process. `current().state` is what it yields.
    retry_delay: a duration, or a function of (retried, error), in place of Asynq's back-off.
    is_failure: an error for which this returns False is retried without spending a retry.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        defaults: TaskOptions | None = None,
        lifespan: Callable[[App], Any] | None = None,
        retry_delay: RetryDelay | None = None,
        is_failure: Callable[[BaseException], bool] | None = None,
        prefix: str | None = None,
        redis_timeout: Duration | None = None,
        min_replicas: int | None = None,
        max_payload: int = MAX_PAYLOAD,
    ) -> None:
        self.client = Client(
            url,
            prefix=prefix,
            redis_timeout=redis_timeout,
            min_replicas=min_replicas,
            max_payload=max_payload,
        )
        self.defaults = DEFAULTS.updated(defaults or {})
        if lifespan is not None:
            routes.check_takes(lifespan, "lifespan=", "app")
        self.lifespan = lifespan
        self.retry_delay = routes.checked_retry_delay(retry_delay)
        self.is_failure = is_failure
        self.routes = Routes()
        self.middlewares = Middleware()
        self.error_hooks: list[Hook] = []
        self.archive_hooks: list[Hook] = []

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> TaskFunction[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> TaskFunction[P, R, R]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        retry_delay: RetryDelay | None = None,
        limit: Any = None,
        **options: Unpack[TaskOptions],
    ) -> TaskDecorator: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        retry_delay: RetryDelay | None = None,
        limit: Any = None,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Make a `def` or `async def` function a task. Its type is `name`, by default `module.function`."""
        merged = self.defaults.updated(options)
        retry_delay = routes.checked_retry_delay(retry_delay)

        def register(function: Callable[..., Any]) -> Any:
            routes.check_runnable(function, "@app.task (which takes its name as name=)")
            type = values.name("a task's name", default_name(function) if name is None else name)
            if "*" in type:
                raise UsageError(f"task name {type!r} holds a '*': for a prefix, use @app.handler")
            definition = Definition(self.client, type, function)
            task_function: TaskFunction[..., Any, Any] = TaskFunction(definition, merged, function)
            is_async = routes.is_async(function)
            self.routes.add(
                type,
                lambda: Route(definition.arguments.call, is_async, True, merged.queue, retry_delay, limit),
            )
            return task_function

        return register if function is None else register(function)

    def handler(
        self,
        type: str,
        *,
        payload: Any = None,
        queue: str | None = None,
        retry_delay: RetryDelay | None = None,
        limit: Any = None,
    ) -> Callable[[F], F]:
        """Handle raw tasks of `type`, or of a prefix such as "image:*".

        The handler gets the Task, or with `payload=Model`, its JSON payload as that model.
        Workers serve `queue` by default.
        """
        pattern = values.name("the type in @app.handler(type)", type)
        served = self.defaults.queue if queue is None else values.queue_name(queue, wildcard=True)
        retry_delay = routes.checked_retry_delay(retry_delay)

        def register(handler: F) -> F:
            routes.check_runnable(handler, "@app.handler")
            routes.check_takes(handler, "@app.handler", "task" if payload is None else "payload")
            call = handler if payload is None else routes.decoding(handler, payload)
            route = Route(call, routes.is_async(handler), False, served, retry_delay, limit)
            self.routes.add(pattern, lambda: route)
            return handler

        return register

    def middleware(self, function: F) -> F:
        """Wrap every handler, `def` or `async def`, in one of two forms.

        `async def name(task, call_next)` runs on the event loop and returns `await call_next(task)`.
        `def name(task)` yields once where the handler runs, and shares the handler's thread.
        """
        self.middlewares.add(function)
        return function

    def on_error(self, hook: F) -> F:
        """Call `hook(task, error)` after each failed attempt, before it is settled."""
        return self._add_hook(self.error_hooks, hook, "@app.on_error")

    def on_archive(self, hook: F) -> F:
        """Call `hook(task, error)` once a worker has archived a task: after crashes and bad payloads too."""
        return self._add_hook(self.archive_hooks, hook, "@app.on_archive")

    @staticmethod
    def _add_hook(hooks: list[Hook], hook: F, decorator: str) -> F:
        routes.check_runnable(hook, decorator)
        routes.check_takes(hook, decorator, "task", "error")
        hooks.append(hook)
        return hook

    def queues(self) -> list[str]:
        """The queues that its tasks and handlers name."""
        return sorted({route.queue for route in self.routes}) or [self.defaults.queue]
