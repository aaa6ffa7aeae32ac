"""`@app.workflow`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from soloq.app.function import TaskFunction
from soloq.app.registry import Registry
from soloq.app.routes import RetryDelay, RetryOn, WorkflowRoute
from soloq.model.options import TaskOptions

P = ParamSpec("P")
R = TypeVar("R")


class WorkflowDecorator(Protocol):
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> TaskFunction[P, R, Coroutine[Any, Any, R]]: ...


class DeclaresWorkflows(Registry):
    has_workflows = False

    @overload
    def workflow(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> TaskFunction[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def workflow(
        self,
        /,
        *,
        name: str | None = None,
        aliases: str | Sequence[str] = (),
        retry_delay: RetryDelay | None = None,
        retry_on: RetryOn | None = None,
        **options: Unpack[TaskOptions],
    ) -> WorkflowDecorator: ...
    def workflow(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        aliases: str | Sequence[str] = (),
        retry_delay: RetryDelay | None = None,
        retry_on: RetryOn | None = None,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Make an `async def` function a workflow: a task whose body awaits other tasks.

        Args:
            function: The body. It is replayed whenever the run wakes, so it must do no I/O.
            name: Its task type. By default `module.function`.
            aliases: Its earlier names, oldest first.
            retry_delay: As for a task, if it has a `max_retry`.
            retry_on: As for a task, if it has a `max_retry`.
            **options: As for a task. `deadline` bounds a whole run, and `timeout` one replay. Without a
                `max_retry` of its own, an uncaught error archives the run at once.
        """
        marker = WorkflowRoute(retries=options.get("max_retry") is not None)
        given: TaskOptions = {"max_retry": None, **options}
        register = self._registrar(
            "@app.workflow", name, aliases, retry_delay, retry_on, given, workflow=marker
        )
        self.has_workflows = True
        return register if function is None else register(function)
