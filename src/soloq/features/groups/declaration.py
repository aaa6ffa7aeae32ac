"""Aggregators: functions that turn a group's tasks into one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

from soloq.app import routes
from soloq.app.registry import F, Registry
from soloq.errors import UsageError
from soloq.model import validation
from soloq.model.validation import Duration
from soloq.store.constants import MAX_BATCH


@dataclass(frozen=True, slots=True)
class Aggregator:
    """A function, the groups that it takes, and when they are ready. Durations are seconds."""

    function: Callable[..., Any]
    pattern: str
    queue: str | None
    grace_period: float
    max_delay: float | None
    max_size: int

    def covers(self, queue: str, group: str) -> bool:
        """Whether it takes this group."""
        named = group.startswith(self.pattern[:-1]) if self.pattern.endswith("*") else group == self.pattern
        return named and self.queue in (None, queue)


class Aggregators(list[Aggregator]):
    """An exact group wins, then the longest prefix, and between equals the one that names its queue."""

    def add(
        self,
        function: Callable[..., Any],
        pattern: str,
        queue: str | None,
        grace_period: Duration,
        max_delay: Duration | None,
        max_size: int,
    ) -> None:
        """Check the arguments of `@app.aggregator`, and register it."""
        if "*" in validation.visible_name("the group in @app.aggregator(group)", pattern)[:-1]:
            raise UsageError(f"{pattern!r} has a '*' before its end: only prefixes match, as in 'user:*'")
        if any((other.pattern, other.queue) == (pattern, queue) for other in self):
            raise UsageError(f"this app already aggregates {pattern!r}: give one of the two other groups")
        if validation.count("max_size", max_size, least=1) > MAX_BATCH:
            raise UsageError(
                f"max_size is at most {MAX_BATCH}, as a batch leaves Redis in one atomic step. For larger "
                "batches, give the aggregate a group= of its own and aggregate that in turn."
            )
        self.append(
            Aggregator(
                function,
                pattern,
                None if queue is None else validation.queue_name(queue),
                validation.seconds("grace_period", grace_period),
                None if max_delay is None else validation.seconds("max_delay", max_delay, positive=True),
                max_size,
            )
        )
        self.sort(key=lambda each: (each.pattern.endswith("*"), -len(each.pattern), each.queue is None))

    def find(self, queue: str, group: str) -> Aggregator | None:
        """The aggregator that takes this group, if any."""
        return next((aggregator for aggregator in self if aggregator.covers(queue, group)), None)


class DeclaresAggregators(Registry):
    aggregators: Aggregators

    @overload
    def aggregator(self, function: F, /) -> F: ...
    @overload
    def aggregator(
        self,
        group: str = "*",
        /,
        *,
        queue: str | None = None,
        grace_period: Duration = 60,
        max_delay: Duration | None = None,
        max_size: int = MAX_BATCH,
    ) -> Callable[[F], F]: ...
    def aggregator(
        self,
        group: Any = "*",
        /,
        *,
        queue: str | None = None,
        grace_period: Duration = 60,
        max_delay: Duration | None = None,
        max_size: int = MAX_BATCH,
    ) -> Any:
        """Register `function(group, tasks)`, which combines the tasks of a group into one `Task`.

        Args:
            group: The group's name, or a prefix such as "user:*". By default, every group.
            queue: Only the groups of this queue. By default, those of every queue that the worker serves.
            grace_period: Aggregate a group once no task has joined it for this long.
            max_delay: Aggregate a group once its oldest task has waited this long. By default, there is no
                limit.
            max_size: Aggregate a group once it has this many tasks. A batch is never larger.
        """

        def register(function: F) -> F:
            routes.check_runnable(function, "@app.aggregator")
            routes.check_takes(function, "@app.aggregator", "group", "tasks")
            pattern = "*" if callable(group) else group
            self.aggregators.add(function, pattern, queue, grace_period, max_delay, max_size)
            return function

        return register(group) if callable(group) else register
