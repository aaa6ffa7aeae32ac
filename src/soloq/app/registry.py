"""The base of `App`, on which each feature builds its decorators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from soloq.app import routes
from soloq.app.function import Definition, TaskFunction, default_name
from soloq.app.routes import RetryDelay, RetryOn, Route, Routes, WorkflowRoute
from soloq.client.client import Client
from soloq.errors import UsageError
from soloq.features.limits.declaration import AppliedLimits, Limit, Limits
from soloq.model import validation
from soloq.model.options import Options, TaskOptions

F = TypeVar("F", bound=Callable[..., Any])


class Registry:
    client: Client
    defaults: Options
    routes: Routes
    limits: Limits

    def _registrar(
        self,
        decorator: str,
        name: str | None,
        aliases: str | Sequence[str],
        retry_delay: RetryDelay | None,
        retry_on: RetryOn | None,
        options: TaskOptions,
        *,
        limit: Limit | Sequence[Limit] | None = None,
        workflow: WorkflowRoute | None = None,
    ) -> Callable[[Callable[..., Any]], TaskFunction[..., Any, Any]]:
        """Check a decorator's arguments. Returns what turns its function into a task function."""
        merged = self.defaults.updated(options)
        retry_delay = routes.checked_retry_delay(retry_delay)
        is_retried = routes.checked_retry_on(retry_on)
        earlier = [aliases] if isinstance(aliases, str) else aliases

        def register(function: Callable[..., Any]) -> TaskFunction[..., Any, Any]:
            routes.check_runnable(function, f"{decorator} (which takes its name as name=)")
            is_async = routes.is_async(function)
            if workflow and not is_async:
                raise UsageError("@app.workflow goes on an `async def` function, whose body awaits its steps")
            given = default_name(function) if name is None else name
            types = [validation.visible_name("a task's name", each) for each in (given, *earlier)]
            for type in types:
                if "*" in type:
                    raise UsageError(f"task name {type!r} contains a '*': for a prefix, use @app.handler")
            definition = Definition(self.client, types[0], function, types[1:])
            definition.is_workflow = workflow is not None
            task_function: TaskFunction[..., Any, Any] = TaskFunction(definition, merged, function)
            applied = None
            if limit is not None:
                checked = self.limits.add(limit, types[0], definition.parameters)
                applied = AppliedLimits(checked, definition.read_arguments)

            def route() -> Route:
                call, write = definition.arguments.reader.call, definition.results.write
                return Route(
                    call, is_async, True, merged.queue, retry_delay, applied, write, is_retried, workflow
                )

            for type in types:
                self.routes.add(type, route)
            return task_function

        return register

    @staticmethod
    def _add_hook(hooks: list[Any], hook: F, decorator: str, *parameters: str) -> F:
        routes.check_runnable(hook, decorator)
        routes.check_takes(hook, decorator, *parameters)
        hooks.append(hook)
        return hook
