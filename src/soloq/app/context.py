"""`current()`: information about the running attempt, and its progress, events and result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from soloq.errors import UsageError


class TaskContext(ABC):
    """The running attempt, as `soloq.current()` returns it inside a handler."""

    __slots__ = ()

    @property
    @abstractmethod
    def id(self) -> str:
        """The task's id. It is the same in every attempt."""

    @property
    @abstractmethod
    def queue(self) -> str:
        """The name of the task's queue."""

    @property
    @abstractmethod
    def type(self) -> str:
        """The task's type."""

    @property
    @abstractmethod
    def retried(self) -> int:
        """How many retries were used before this attempt. It is 0 in the first attempt."""

    @property
    @abstractmethod
    def max_retry(self) -> int:
        """How many retries may follow the first attempt."""

    @property
    @abstractmethod
    def deadline(self) -> datetime:
        """When this attempt will be told to stop: the earlier of its timeout and the task's deadline."""

    @property
    @abstractmethod
    def fair_key(self) -> str | None:
        """The value, such as a customer's id, that `fair=` or `fair_key=` gave the task."""

    @property
    @abstractmethod
    def priority(self) -> int:
        """From -100 to 100. It orders the tasks of one fair key."""

    @property
    @abstractmethod
    def tags(self) -> tuple[str, ...]:
        """The task's tags, from `tags=`."""

    @property
    @abstractmethod
    def headers(self) -> Mapping[str, str]:
        """The task's headers, from `headers=`."""

    @property
    @abstractmethod
    def scheduled_for(self) -> datetime | None:
        """The time of the tick, if a schedule enqueued the task."""

    @property
    @abstractmethod
    def fence(self) -> int:
        """A fencing token: a number that rises with each attempt for the same uniqueness key.

        Store it with your writes, and reject writes that have a lower one. Then an old attempt that was
        frozen cannot overwrite newer data.
        """

    @property
    @abstractmethod
    def state(self) -> Any:
        """The value that the app's lifespan yielded."""

    @property
    @abstractmethod
    def cancelled(self) -> bool:
        """Whether the handler should stop now.

        It becomes true after a cancel, a timeout, a lost lease, or the worker's `shutdown_timeout`. An `async
        def` handler also gets CancelledError. Once a handler has seen either, returning does not count as
        success. A handler that returns without having seen them has succeeded.
        """

    @property
    @abstractmethod
    def stopping(self) -> bool:
        """Whether the worker is shutting down. Finish soon, or raise `Snooze(0)` to put the task back."""

    @abstractmethod
    def write_result(self, value: Any) -> None:
        """Replace the task's result: bytes as they are, anything else as JSON. It does not block."""

    @abstractmethod
    def emit(self, value: Any) -> None:
        """Add a value, as JSON, to the stream that `handle.stream()` reads. A step's go to its run's stream.

        It does not wait for Redis, unless a whole stream's worth of events is still unsent.
        """

    @abstractmethod
    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report the task's progress. It does not block, so you can call it in a tight loop.

        Args:
            done: How much of the work is finished.
            total: How much work there is, if that is known.
            message: Text to show beside the numbers.
        """


CURRENT: ContextVar[TaskContext] = ContextVar("soloq.current")


def current() -> TaskContext:
    """Return the `TaskContext` of the running task. Raises UsageError outside a task."""
    try:
        return CURRENT.get()
    except LookupError:
        raise UsageError(
            "soloq.current() works only inside a task function, or while a worker runs a task. In a test, "
            "enqueue the task and drain it with soloq.testing."
        ) from None
