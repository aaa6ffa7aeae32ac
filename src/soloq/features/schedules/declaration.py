"""Periodic tasks, as an app declares them."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple, overload

from soloq.app import routes
from soloq.app.function import Enqueuer
from soloq.app.registry import F, Registry
from soloq.errors import UsageError
from soloq.features.schedules.schedule import Schedule
from soloq.model import validation
from soloq.model.task import Task
from soloq.model.validation import Duration

__all__ = ["DeclaresSchedules", "Provider", "Schedule", "Schedules"]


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
        self.pause_listeners: list[Callable[[Schedule], object]] = []
        """Called in one process when a schedule from code is paused, and at each tick of the pause."""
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
        start: datetime | None = None,
        end: datetime | None = None,
        jitter: Duration | None = None,
    ) -> Schedule:
        """Enqueue a task periodically: once for each tick, however many workers run.

        Args:
            spec: Five cron fields, a shorthand such as "@daily", "@every 90s", or a timedelta.
            task: A `Task`, or a task function that needs no arguments.
            name: The name under which its last tick and history are stored. See `Schedule` for the default.
            tz: The time zone of a cron spec. By default, the app's.
            grace: How late a tick may still be enqueued. By default, until the next tick is due.
            start: No tick comes before this time.
            end: No tick comes at or after this time.
            jitter: Enqueue every tick later by a fixed part of this duration, which depends on the name.
        """
        schedule = Schedule(spec, task, name=name, tz=tz, grace=grace, start=start, end=end, jitter=jitter)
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
