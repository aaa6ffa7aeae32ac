"""The schedules that this process runs, and when each is next due."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterable, Iterable
from functools import cached_property

from soloq.app.app import App
from soloq.errors import UsageError
from soloq.features.schedules import cron, definition
from soloq.features.schedules.declaration import Provider, Schedule
from soloq.features.schedules.store import Registration, TickReply, TickRequest
from soloq.model import validation
from soloq.worker.execution.hooks import call

log = logging.getLogger("soloq.worker")

_PROVIDER_TIMEOUT = 60


class TrackedSchedule:
    """A schedule, and what this process knows of its ticks."""

    last = 0
    """Every tick up to this time has been enqueued or skipped."""
    due = 0
    """When to enqueue the first tick after `last`. 0 until Redis has been asked."""
    enqueued_at = 0
    version: int | None = None
    """Only a stored schedule has one."""
    owed: int | None = None
    """A tick of a stored schedule's earlier spec that was due when the spec changed. 0 if none was."""
    registration: Registration | None = None
    """Only a schedule from code has one, once Redis has been asked."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.queue = schedule.task.options.queue
        self.timing = schedule.timing
        self.offset = round(schedule.offset * 1000)

    @property
    def is_active(self) -> bool:
        """For a schedule from code: whether it is registered, and not refused."""
        return self.registration is not None and not self.registration.is_refused

    @cached_property
    def definition(self) -> bytes:
        """The schedule as Redis stores it."""
        return definition.encode(self.schedule)

    def request(self, now: int, *, only_reads: bool = False) -> TickRequest:
        """A request for the latest tick. If none is due, it only reads the stored state."""
        schedule, last, moment = self.schedule, self.last, now - self.offset
        previous, tick, following = cron.ticks_around(self.timing, moment)
        request = TickRequest(schedule.name, following, last, self.offset, self.timing.is_frequent)
        request.version = self.version
        if registration := self.registration:
            request.name, request.pause, request.restarts, _, rival = registration
            request.has_rival = rival is not None
            request.spec = definition.timing_text(schedule)
        if self.owed is not None:
            request.is_owed, request.tick = True, self.owed or None
        elif only_reads or tick <= last:
            request.next = self.timing.after(last) if last > moment else following
        else:
            request.tick = tick
            if previous > last:
                request.previous, request.missed = previous, self.timing.count(last, previous)
        if request.tick and schedule.grace is not None and moment - request.tick > schedule.grace * 1000:
            request.skip = "grace"
        return request

    def update(self, reply: TickReply) -> None:
        """Take over the stored state."""
        self.last, self.enqueued_at = reply.last, reply.enqueued_at
        if self.registration:
            self.due = cron.ticks_around(self.timing, reply.last)[2] + self.offset
            self.registration = self.registration._replace(is_new=False)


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
