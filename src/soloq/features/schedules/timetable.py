"""The schedules that this process runs, and when each is next due."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterable, Iterable
from datetime import UTC

from soloq.app.app import App
from soloq.errors import UsageError
from soloq.features.schedules import cron
from soloq.features.schedules.declaration import Provider, Schedule
from soloq.features.schedules.store import TickReply, TickRequest
from soloq.model import validation
from soloq.worker.execution.hooks import call

log = logging.getLogger("soloq.worker")

_PROVIDER_TIMEOUT = 60


class TrackedSchedule:
    """A schedule, and what this process knows of its ticks."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.queue = schedule.task.options.queue
        self.timing = cron.parse(schedule.spec, schedule.tz or UTC)
        self.last = 0
        """Every tick up to this time has been enqueued or skipped."""
        self.next: int | None = None
        """The first tick after `last`. None until Redis has been asked."""
        self.enqueued_at = 0

    def is_due(self, now: int) -> bool:
        """Whether a tick may be waiting."""
        return self.next is None or self.next <= now

    def read_request(self, now: int) -> TickRequest:
        """A request that only reads the stored state."""
        schedule, timing = self.schedule, self.timing
        return TickRequest(
            schedule.name, f"{schedule.tz} {schedule.spec}", timing.is_frequent, timing.after(now)
        )

    def tick_request(self, now: int) -> TickRequest:
        """A request for the latest tick. It says to skip the tick if that is older than the grace."""
        tick, grace = self.timing.latest(now), self.schedule.grace
        return self.read_request(now)._replace(
            tick=tick,
            last=self.last,
            previous=self.timing.latest(tick - 1),
            missed=self.timing.count(self.last, tick - 1),
            skip="grace" if grace is not None and now - tick > grace * 1000 else None,
        )

    def update(self, reply: TickReply) -> None:
        """Take over the stored state."""
        self.last, self.enqueued_at = reply.last, reply.enqueued_at
        self.next = self.timing.after(reply.last)


class Timetable:
    """The schedules that an app declares, together with those that its providers give."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._provided: dict[Provider, dict[str, Schedule]] = {}
        self._is_stale = True
        self._tracked: dict[str, TrackedSchedule] = {}

    def mark_stale(self) -> None:
        """Note that a schedule was added, changed or removed."""
        self._is_stale = True

    @property
    def is_complete(self) -> bool:
        """Whether every provider has been read."""
        return all(provider in self._provided for provider in self._app.schedules.providers)

    def schedules(self) -> list[TrackedSchedule]:
        """All of them, as they are now."""
        if self._is_stale:
            self._is_stale = False
            wanted: dict[str, Schedule] = {}
            for source in *self._provided.values(), self._app.schedules.by_name:
                wanted.update(source)
            known = self._tracked
            self._tracked = {
                name: known[name]
                if name in known and known[name].schedule == schedule
                else TrackedSchedule(schedule)
                for name, schedule in wanted.items()
            }
        return list(self._tracked.values())

    async def read(self, provider: Provider) -> bool:
        """Call a provider. Returns False if it failed, which leaves its earlier schedules in place."""
        try:
            given = await call(self._app, provider.read, timeout=_PROVIDER_TIMEOUT)
            if isinstance(given, AsyncIterable):
                given = await call(self._app, _gather, given, timeout=_PROVIDER_TIMEOUT)
            # On a thread, as there may be many, and an ORM may run its query only now.
            self._provided[provider] = await call(
                self._app, self._checked, provider, given, timeout=_PROVIDER_TIMEOUT
            )
        except Exception:
            log.exception("a schedule provider failed; its previous schedules keep running")
            return False
        self.mark_stale()
        return True

    def _checked(self, provider: Provider, given: object) -> dict[str, Schedule]:
        app, found = self._app, dict[str, Schedule]()
        others = [app.schedules.by_name, *(v for k, v in list(self._provided.items()) if k != provider)]
        for schedule in given if isinstance(given, Iterable) else [given]:
            if not isinstance(schedule, Schedule):
                raise UsageError(f"a provider must return Schedules, not {validation.brief(schedule)}")
            schedule = schedule.in_zone(app.schedules.zone)
            app.client.check(schedule.task)
            if any(source.get(schedule.name, schedule) != schedule for source in (found, *others)):
                raise UsageError(f"two schedules are named {schedule.name!r}: give one another name=")
            found[schedule.name] = schedule
        return found


async def _gather(schedules: AsyncIterable[Schedule]) -> list[Schedule]:
    return [schedule async for schedule in schedules]
