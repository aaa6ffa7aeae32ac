"""Aggregators: functions that turn a group's tasks into one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
