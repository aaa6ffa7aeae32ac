"""Periodic tasks, as an app declares them."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from hashlib import sha256
from typing import Any, NamedTuple, overload

from soloq.app import routes
from soloq.app.function import Enqueuer
from soloq.app.registry import F, Registry
from soloq.app.targets import without_arguments
from soloq.errors import UsageError
from soloq.features.schedules import cron
from soloq.model import validation
from soloq.model.task import Task
from soloq.model.validation import Duration

# Even a running worker enqueues a tick a little late.
_LEAST_GRACE = 5


class Schedule:
    """A task that is enqueued periodically. `app.schedule` creates one, and providers return them.

    Args:
        spec: Five cron fields, a shorthand such as "@daily", "@every 90s", or a timedelta.
        task: A `Task`, or a task function that needs no arguments.
        name: The name under which its last tick and history are stored. By default, it is made from the type,
            the payload, the queue, the spec and the time zone.
        tz: The time zone of a cron spec. By default, the app's.
        grace: How late a tick may still be enqueued. By default, until the next tick is due.
    """

    __slots__ = ("grace", "name", "spec", "task", "tz")

    def __init__(
        self,
        spec: str | timedelta,
        task: Task | Enqueuer[..., Any],
        *,
        name: str | None = None,
        tz: str | tzinfo | None = None,
        grace: Duration | None = None,
    ) -> None:
        self.spec, prefixed = cron.split_spec(spec)
        self.tz = prefixed if tz is None else cron.zone_of(tz)
        if prefixed not in (None, self.tz):
            raise UsageError(f"the schedule {spec!r} names one zone and tz= another: give one")
        cron.parse(self.spec, self.tz or UTC)
        self.task = task = checked_task(without_arguments(task))
        self.grace = None if grace is None else max(validation.seconds("grace", grace), _LEAST_GRACE)
        if name is None:
            facts = (
                f"{task.type}\n{task.options.queue}\n{self.spec}\n{self.tz}\n".encode()
                + task.sorted_payload()
            )
            name = f"{re.sub('[{}]', '', task.type)[:200]}@{sha256(facts).hexdigest()[:12]}"
        self.name = validation.name("a schedule's name", name)

    def upcoming(self, count: int = 5, *, after: datetime | None = None) -> list[datetime]:
        """The times of its next ticks, in its time zone.

        Args:
            count: How many to return.
            after: The time to start from. By default, now on this machine's clock.
        """
        zone = self.tz or UTC
        timing = cron.parse(self.spec, zone)
        tick = int(validation.timestamp("after", after or datetime.now(UTC)) * 1000)
        return [datetime.fromtimestamp((tick := timing.after(tick)) / 1000, zone) for _ in range(count)]

    def in_zone(self, default: tzinfo) -> Schedule:
        """A copy that uses the zone `default`, unless it has its own."""
        return Schedule(self.spec, self.task, name=self.name, tz=self.tz or default, grace=self.grace)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        return all(getattr(self, field) == getattr(other, field) for field in self.__slots__)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Schedule({self.spec!r}, {self.task!r}, name={self.name!r})"


def checked_task(task: object) -> Task:
    """`task`, if a schedule can enqueue it."""
    if not isinstance(task, Task):
        raise UsageError(
            f"a schedule needs a Task, not {validation.brief(task)}: "
            "make one with a task function's .task(...)"
        )
    if task.options.at:
        raise UsageError("a schedule says when its task runs, so the task cannot have at=: use delay=")
    return task


class Provider(NamedTuple):
    """A function that gives schedules, and the seconds between calls of it."""

    read: Callable[[], Any]
    every: float


class Schedules:
    """An app's schedules, providers and hooks. They may change while workers run."""

    def __init__(self, zone: tzinfo) -> None:
        self.zone = zone
        self.by_name: dict[str, Schedule] = {}
        self.providers: list[Provider] = []
        self.before_hooks: list[Callable[..., Any]] = []
        self.after_hooks: list[Callable[..., Any]] = []
        self.listeners: set[Callable[[], object]] = set()
        """Called, from any thread, after a change."""

    def add(self, schedule: Schedule) -> Schedule:
        """Returns the schedule as it is kept, with its zone filled in."""
        schedule = schedule.in_zone(self.zone)
        if self.by_name.setdefault(schedule.name, schedule) is not schedule:
            raise UsageError(f"this app already has the schedule {schedule.name!r}: give one another name=")
        self._changed()
        return schedule

    def remove(self, name: str) -> None:
        """Raises UsageError if there is no such schedule."""
        if self.by_name.pop(name, None) is None:
            raise UsageError(
                f"this app has no schedule {name!r}. {validation.spelling_hint(name, self.by_name)}"
            )
        self._changed()

    def _changed(self) -> None:
        for listener in list(self.listeners):
            listener()


class DeclaresSchedules(Registry):
    schedules: Schedules

    def schedule(
        self,
        spec: str | timedelta,
        task: Task | Enqueuer[..., Any],
        *,
        name: str | None = None,
        tz: str | tzinfo | None = None,
        grace: Duration | None = None,
    ) -> Schedule:
        """Enqueue a task periodically: once for each tick, however many workers run.

        Args:
            spec: Five cron fields, a shorthand such as "@daily", "@every 90s", or a timedelta.
            task: A `Task`, or a task function that needs no arguments.
            name: The name under which its last tick and history are stored. See `Schedule` for the default.
            tz: The time zone of a cron spec. By default, the app's.
            grace: How late a tick may still be enqueued. By default, until the next tick is due.
        """
        schedule = Schedule(spec, task, name=name, tz=tz, grace=grace)
        self.client.check(schedule.task)
        return self.schedules.add(schedule)

    def unschedule(self, schedule: Schedule | str) -> None:
        """Stop running a schedule in this process. Pass the `Schedule` or its name."""
        self.schedules.remove(schedule.name if isinstance(schedule, Schedule) else schedule)

    @overload
    def schedule_provider(self, function: F, /) -> F: ...
    @overload
    def schedule_provider(self, /, *, every: Duration = 180) -> Callable[[F], F]: ...
    def schedule_provider(self, function: F | None = None, /, *, every: Duration = 180) -> Any:
        """Register a function that returns or yields schedules, for example from a database.

        Args:
            function: The function, when the decorator is used without parentheses.
            every: How often workers call it again to pick up changes.
        """
        seconds = validation.seconds("every", every, positive=True)

        def register(function: F) -> F:
            routes.check_takes(function, "@app.schedule_provider (which takes its period as every=)")
            self.schedules.providers.append(Provider(function, seconds))
            return function

        return register if function is None else register(function)

    def before_tick(self, hook: F) -> F:
        """Call `hook(schedule, task, tick)` before a tick's enqueue. It may return a Task to use instead."""
        return self._add_hook(
            self.schedules.before_hooks, hook, "@app.before_tick", "schedule", "task", "tick"
        )

    def after_tick(self, hook: F) -> F:
        """Call `hook(schedule, handle, error)` after a tick's enqueue. One of the last two is None."""
        hooks = self.schedules.after_hooks
        return self._add_hook(hooks, hook, "@app.after_tick", "schedule", "handle", "error")
