"""`Schedule`: a task, and the times at which to enqueue it."""

from __future__ import annotations

import re
from copy import copy
from datetime import UTC, datetime, timedelta, tzinfo
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from soloq.errors import UsageError
from soloq.features.schedules import cron
from soloq.model import validation
from soloq.model.task import Task
from soloq.model.validation import Duration

if TYPE_CHECKING:
    from soloq.app.function import Enqueuer

# Even a running worker enqueues a tick a little late.
_LEAST_GRACE = 5


class Schedule:
    """A task that is enqueued periodically.

    `app.schedule` creates one, providers return them, and `Inspector.save_schedule` stores one in Redis.

    Args:
        spec: Five cron fields, a shorthand such as "@daily", "@every 90s", or a timedelta.
        task: A `Task`, or a task function that needs no arguments.
        name: The name under which its last tick and history are stored. By default, it is made from the type,
            the payload, the queue, the spec and the time zone.
        tz: The time zone of a cron spec. By default, the app's.
        grace: How late a tick may still be enqueued. By default, until the next tick is due.
        start: No tick comes before this time.
        end: No tick comes at or after this time.
        jitter: Enqueue every tick later by a fixed part of this duration, which depends on the name. It
            spreads out schedules that share a time, and does not change `scheduled_for`.
    """

    __slots__ = ("end", "grace", "is_named", "jitter", "name", "spec", "start", "task", "tz")

    def __init__(
        self,
        spec: str | timedelta,
        task: Task | Enqueuer[..., Any],
        *,
        name: str | None = None,
        tz: str | tzinfo | None = None,
        grace: Duration | None = None,
        start: datetime | None = None,
        end: datetime | None = None,
        jitter: Duration | None = None,
    ) -> None:
        from soloq.app.targets import without_arguments  # An inspector imports no app.

        self.spec, prefixed = cron.split_spec(spec)
        self.tz = prefixed if tz is None else cron.zone_of(tz)
        if prefixed not in (None, self.tz):
            raise UsageError(f"the schedule {spec!r} names one zone and tz= another: give one")
        cron.parse(self.spec, self.tz or UTC)
        self.task = task = checked_task(without_arguments(task))
        self.grace = None if grace is None else max(validation.seconds("grace", grace), _LEAST_GRACE)
        self.jitter = 0 if jitter is None else validation.seconds("jitter", jitter)
        self.start, self.end = start, end
        if milliseconds_of("start", start, 0) >= milliseconds_of("end", end, cron.NEVER):
            raise UsageError(f"a schedule's end, {end}, must be after its start, {start}")
        self.is_named = name is not None
        if name is None:
            facts = self.family.encode() + task.sorted_payload()
            name = f"{re.sub('[{}]', '', task.type)[:200]}@{sha256(facts).hexdigest()[:12]}"
        self.name = validation.name("a schedule's name", name)

    @property
    def family(self) -> str:
        """What a deploy that changes only its arguments leaves the same: type, queue, spec and zone."""
        return f"{self.task.type}\n{self.task.options.queue}\n{self.spec}\n{self.tz}\n"

    @property
    def timing(self) -> cron.Timing:
        """Its parsed spec, within `start` and `end`."""
        timing = cron.parse(self.spec, self.tz or UTC)
        if self.start is None and self.end is None:
            return timing
        start, end = milliseconds_of("start", self.start, 0), milliseconds_of("end", self.end, cron.NEVER)
        return cron.Bounded(timing, start, end)

    @property
    def offset(self) -> float:
        """How many seconds after each tick its task is enqueued, because of `jitter`."""
        if (span := int(self.jitter * 1000)) == 0:
            return 0
        return int.from_bytes(sha256(self.name.encode()).digest()[:8]) % span / 1000

    def upcoming(self, count: int = 5, *, after: datetime | None = None) -> list[datetime]:
        """The times of its next ticks, in its time zone. There are fewer if it ends before then.

        Args:
            count: How many to return.
            after: The time to start from. By default, now on this machine's clock.
        """
        timing, ticks = self.timing, list[datetime]()
        tick = int(validation.timestamp("after", after or datetime.now(UTC)) * 1000)
        while len(ticks) < count and (tick := timing.after(tick)) < cron.NEVER:
            ticks.append(datetime.fromtimestamp(tick / 1000, self.tz or UTC))
        return ticks

    def in_zone(self, default: tzinfo) -> Schedule:
        """A copy that uses the zone `default`, unless it has its own."""
        schedule = copy(self)
        schedule.tz = self.tz or default
        return schedule

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        return all(getattr(self, f) == getattr(other, f) for f in self.__slots__ if f != "is_named")

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Schedule({self.spec!r}, {self.task!r}, name={self.name!r})"


def milliseconds_of(what: str, moment: datetime | None, default: int) -> int:
    """A time that a user gave, as a Unix time."""
    return default if moment is None else round(validation.timestamp(what, moment) * 1000)


def checked_task(task: object) -> Task:
    """`task`, if a schedule can enqueue it."""
    if not isinstance(task, Task):
        raise UsageError(
            f"a schedule needs a Task, not {validation.brief(task)}: "
            "make one with a task function's .task(...)"
        )
    if task.options.at:
        raise UsageError("a schedule says when its task runs, so the task cannot have at=: use delay=")
    if task.options.signal:
        raise UsageError("a schedule's task cannot have signal=: schedule a task that sends the signal")
    return task
