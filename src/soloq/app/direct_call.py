"""What `current()` returns when a task function is called directly, as in a shell or a unit test."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping
from datetime import UTC, datetime
from functools import cached_property
from inspect import iscoroutine
from time import time
from typing import Any

from soloq.app.context import CURRENT, TaskContext
from soloq.errors import UsageError
from soloq.features.streams import values as streams
from soloq.model.options import Options
from soloq.model.task import Task
from soloq.store.ids import new_id
from soloq.store.messages import DEFAULT_TIMEOUT


class DirectCall(TaskContext):
    """A first attempt that is never stopped, and that stores nothing."""

    retried = 0
    scheduled_for = None
    cancelled = False
    stopping = False

    def __init__(self, type: str, options: Options, make_task: Callable[[], Task]) -> None:
        self._make_task = make_task
        self._type = type
        self._options = options
        self._started_at = time()

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        token = CURRENT.set(self)
        try:
            value = function(*args, **kwargs)
        finally:
            CURRENT.reset(token)
        return self._await(value) if iscoroutine(value) else value

    async def _await(self, body: Coroutine[Any, Any, Any]) -> Any:
        token = CURRENT.set(self)
        try:
            return await body
        finally:
            CURRENT.reset(token)

    @cached_property
    def id(self) -> str:
        return self._options.task_id or new_id()

    @property
    def queue(self) -> str:
        return self._options.queue

    @property
    def type(self) -> str:
        return self._type

    @property
    def max_retry(self) -> int:
        return self._options.max_retry

    @property
    def deadline(self) -> datetime:
        timeout, deadline = self._options.timeout, self._options.deadline
        ends = [moment for moment in (timeout and self._started_at + timeout, deadline) if moment]
        return datetime.fromtimestamp(min(ends, default=self._started_at + DEFAULT_TIMEOUT), UTC)

    @property
    def fair_key(self) -> str | None:
        return self._make_task().fair_key if self._options.fair else self._options.fair_key

    @property
    def priority(self) -> int:
        return self._options.priority

    @property
    def tags(self) -> tuple[str, ...]:
        return self._options.tags

    @property
    def headers(self) -> Mapping[str, str]:
        return dict(self._options.headers or {})

    @property
    def fence(self) -> int:
        return round(self._started_at * 1e6)

    @property
    def state(self) -> Any:
        raise UsageError(
            "current().state is not available in a direct call, because the app's lifespan has not run. "
            "Enqueue the task inside soloq.testing.isolated(app) and drain it."
        )

    def write_result(self, value: Any) -> None:
        """There is no stored task to write to."""

    def emit(self, value: Any) -> None:
        """There is no stream to add to, but a value that a worker would refuse is refused."""
        streams.encode(value)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """There is no stored task to write to."""
