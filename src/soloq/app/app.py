"""An application's tasks, handlers and hooks."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from datetime import tzinfo
from functools import cached_property
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeAlias, TypeVar, Unpack, overload

from soloq.app import routes, scopes
from soloq.app.discovery import Search, checked_search
from soloq.app.function import TaskFunction
from soloq.app.middleware import Middleware
from soloq.app.routes import RetryDelay, RetryOn, Route, Routes
from soloq.client.client import MAX_PAYLOAD, Client
from soloq.features.groups.declaration import Aggregators, DeclaresAggregators
from soloq.features.limits.declaration import AppliedLimits, Limit, Limits
from soloq.features.schedules import cron
from soloq.features.schedules.declaration import DeclaresSchedules, Schedules
from soloq.features.workflows.declaration import DeclaresWorkflows
from soloq.model import celery_names, validation
from soloq.model.options import DEFAULTS, TaskOptions
from soloq.model.task import Task
from soloq.model.validation import Duration

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector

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


class ErrorReporter(Protocol):
    """An integration such as Sentry's. It gets each failure before the log and the hooks do."""

    def report(self, attempt: Any, /) -> None:
        """Report a failed attempt, whose `error` and `outcome` are set. This must not block."""

    def flush(self, timeout: float, /) -> None:
        """Send what is buffered, because the process is about to be killed."""


@celery_names.explaining_attributes("an App", celery_names.APP_ATTRIBUTES)
class App(DeclaresWorkflows, DeclaresSchedules, DeclaresAggregators):
    """An application: its task functions, handlers, hooks and schedules.

    Creating an app opens no connection. Durations are seconds or a `timedelta`.

    Args:
        url: Where Redis is. By default, the environment variable SOLOQ_URL.
        defaults: `TaskOptions` for all of the app's task functions.
        lifespan: Sets up and tears down each worker process. It takes the app and yields once. Handlers read
            the yielded value as `current().state`.
        retry_delay: How long a failed task waits: a duration, or a function of `(retried, error)`. By
            default, `asynq_back_off`.
        retry_on: The exceptions to retry, or a function of the error. By default, all are retried.
        is_failure: A function of the error. If it returns False, the task is retried without using up a
            retry.
        tz: The time zone of schedules that do not name one.
        prefix: The start of every Redis key. The default, "asynq", shares data with Go programs.
        redis_timeout: How long to wait for Redis to answer, resends included. By default, 10 seconds.
        min_replicas: How many replicas must have a task before its enqueue returns.
        max_payload: The largest payload or result, in bytes. By default, 16 MiB.
    """

    @celery_names.explaining_keywords(celery_names.APP_KEYWORDS)
    def __init__(
        self,
        url: str | None = None,
        *,
        defaults: TaskOptions | None = None,
        lifespan: Callable[[App], Any] | None = None,
        retry_delay: RetryDelay | None = None,
        retry_on: RetryOn | None = None,
        is_failure: Callable[[BaseException], bool] | None = None,
        tz: str | tzinfo = "UTC",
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
        self.retry_on = routes.checked_retry_on(retry_on)
        self.is_failure = is_failure
        self.routes = Routes()
        self.middlewares = Middleware()
        self.error_hooks: list[Hook] = []
        self.archive_hooks: list[Hook] = []
        self.error_reporters: list[ErrorReporter] = []
        self.listed_queues: set[str] = set()
        """Queues to serve that no task names, such as those in Django's QUEUES."""
        self._searches: list[Search] = []
        self.schedules = Schedules(cron.zone_of(tz))
        self.aggregators = Aggregators()
        self.limits = Limits()
        self.services: list[Callable[[Any], Any]] = []
        """Subclasses of `soloq.worker.service.Service`. Each worker runs one instance of each."""
        self.call_scopes: list[scopes.CallScope] = []
        scopes.app_made(self)

    @cached_property
    def inspector(self) -> Inspector:
        """An `Inspector` that shares this app's connections and settings."""
        from soloq.inspector.inspector import Inspector

        inspector = Inspector.on(self.client)
        inspector._app_schedules = self.schedules
        return inspector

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
        aliases: str | Sequence[str] = (),
        retry_delay: RetryDelay | None = None,
        retry_on: RetryOn | None = None,
        limit: Limit | Sequence[Limit] | None = None,
        **options: Unpack[TaskOptions],
    ) -> TaskDecorator: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        aliases: str | Sequence[str] = (),
        retry_delay: RetryDelay | None = None,
        retry_on: RetryOn | None = None,
        limit: Limit | Sequence[Limit] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Turn a `def` or `async def` function into a task function, which can be enqueued.

        Args:
            function: The function, when the decorator is used without parentheses.
            name: The task type. By default, `module.function`. Set it so that you can move the function
                later.
            aliases: Its earlier names, oldest first. Tasks under those names still run, and still count as
                duplicates.
            retry_delay: How long a failed task waits: a duration, or a function of `(retried, error)`. By
                default, the app's.
            retry_on: The exceptions to retry, or a function of the error. Any other error archives the task.
                By default, the app's.
            limit: A `Limit`, or several, on how many of these tasks run at once or how often they start.
            **options: `TaskOptions` for every call. They override the app's `defaults`.
        """
        register = self._registrar("@app.task", name, aliases, retry_delay, retry_on, options, limit=limit)
        return register if function is None else register(function)

    def handler(
        self,
        type: str,
        *,
        payload: Any = None,
        queue: str | None = None,
        retry_delay: RetryDelay | None = None,
        retry_on: RetryOn | None = None,
        limit: Limit | Sequence[Limit] | None = None,
    ) -> Callable[[F], F]:
        """Register a handler for raw tasks, such as those that a Go program enqueues.

        Args:
            type: The task type, or a prefix such as "image:*". The most specific match wins.
            payload: A model, such as a dataclass. The handler then gets the JSON payload as that model. By
                default, it gets the `Task`.
            queue: The queue that these tasks arrive in. Workers serve it unless they are given other queues.
            retry_delay: As for `task`.
            retry_on: As for `task`.
            limit: As for `task`.
        """
        pattern = validation.visible_name("the type in @app.handler(type)", type)
        served = self.defaults.queue if queue is None else validation.queue_name(queue, wildcard=True)
        retry_delay = routes.checked_retry_delay(retry_delay)
        is_retried = routes.checked_retry_on(retry_on)

        def register(handler: F) -> F:
            routes.check_runnable(handler, "@app.handler")
            routes.check_takes(handler, "@app.handler", "task" if payload is None else "payload")
            call = handler if payload is None else routes.decoding(handler, payload)
            applied = None if limit is None else AppliedLimits(self.limits.add(limit, pattern))
            route = Route(
                call, routes.is_async(handler), False, served, retry_delay, applied, retry_on=is_retried
            )
            self.routes.add(pattern, lambda: route)
            return handler

        return register

    def discover(self, *packages: str | Sequence[str], module: str = "tasks", recursive: bool = True) -> None:
        """Have workers import each `tasks` module in these packages, and all of each `tasks` package.

        They are imported when a worker is made, and not now, so they can import the app and each other.

        Args:
            packages: Their names, such as "shop".
            module: The name to look for.
            recursive: Whether to look in subpackages too, except those of tests and migrations.
        """
        self._searches.append(checked_search(packages, module, recursive))

    def import_tasks(self) -> None:
        """Import the modules that `discover` named. Workers, schedulers and the test kit call this."""
        while self._searches:
            search = self._searches.pop(0)
            try:
                search.run()
            except BaseException:
                self._searches.insert(0, search)
                raise

    def on_enqueue(self, hook: F) -> F:
        """Call `hook(task)` before each enqueue. It may return a Task to use instead. See `Client`."""
        return self.client.on_enqueue(hook)

    def around_enqueue(self, hook: F) -> F:
        """Wrap each enqueue in `hook(batch)`, which yields once. See `Client`."""
        return self.client.around_enqueue(hook)

    def middleware(self, function: F) -> F:
        """Wrap every handler, `def` or `async def`, in one of two forms.

        `async def name(task, call_next)` runs on the event loop and returns `await call_next(task)`.
        `def name(task)` yields once where the handler runs, and shares the handler's thread.
        """
        self.middlewares.add(function)
        return function

    def on_error(self, hook: F) -> F:
        """Call `hook(task, error)` after each failed attempt, before it is settled."""
        return self._add_hook(self.error_hooks, hook, "@app.on_error", "task", "error")

    def on_archive(self, hook: F) -> F:
        """Call `hook(task, error)` once a worker has archived a task: after crashes and bad payloads too."""
        return self._add_hook(self.archive_hooks, hook, "@app.on_archive", "task", "error")

    def queues(self) -> list[str]:
        """The names of the queues that the app's tasks, handlers and aggregators use."""
        self.import_tasks()
        named = {route.queue for route in self.routes} or {self.defaults.queue}
        return sorted(named | self.listed_queues | {each.queue for each in self.aggregators if each.queue})
