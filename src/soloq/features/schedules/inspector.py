"""The inspector's methods for schedules."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from soloq.client.handle import TaskHandle
from soloq.client.prepare import EnqueueHook, check_size
from soloq.errors import UsageError
from soloq.features.schedules import changes, cron, inspection
from soloq.features.schedules.schedule import Schedule, milliseconds_of
from soloq.features.schedules.values import ScheduleEntry, ScheduleEvent
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.snapshots import Page
from soloq.store.connection.operation import Operation
from soloq.store.operations import shards
from soloq.store.operations.reading import now

if TYPE_CHECKING:
    from soloq.features.schedules.declaration import Schedules

LARGEST_BACKFILL = 10_000


class ScheduleMethods(Scoped):
    max_payload: int
    _enqueue_hooks: Sequence[EnqueueHook] = ()
    """Those of the client that it shares its connections with, if any."""
    _app_schedules: Schedules | None = None
    """Those of the app, if this is `app.inspector`."""

    @operation
    def schedules(
        self, *, partial: bool = False, most_stored: int | None = None
    ) -> Operation[list[ScheduleEntry]]:
        """All schedules, with their last and skipped ticks. For many, use `find_schedules`.

        Args:
            partial: Leave out what is on a Cluster shard that is down, instead of raising.
            most_stored: Read only this many stored schedules, and the most overdue one of each queue.
        """
        if most_stored is not None:
            validation.count("most_stored", most_stored, least=1)
        up = (yield from shards.probe(self.store)) if partial else shards.ASSUMED_UP
        return (yield from inspection.entries(self.store, up, most_stored))

    @operation
    def find_schedules(
        self,
        text: str = "",
        *,
        overdue: bool = False,
        page: int = 1,
        size: int = 30,
        cursor: int | None = None,
    ) -> Operation[Page[ScheduleEntry]]:
        """List one page of schedules: Go's and those from code, and then the stored ones by name.

        Args:
            text: Only those whose name contains this. Capitals match small letters, within ASCII.
            overdue: Only the overdue ones, and of those that are stored, at most 500 for each queue.
            page: The page's number, from 1.
            size: The most schedules on a page.
            cursor: The previous page's `next_cursor`, in place of `page`.
        """
        start, text = checks.page_start(page, size, cursor), "" if text == "" else checks.name("text", text)
        return inspection.page(self.store, text.strip(), overdue, start, size)

    @operation
    def schedule(self, entry_id: str) -> Operation[ScheduleEntry | None]:
        """The one of `schedules` that has this id, or None."""
        return inspection.entry(self.store, checks.name("entry_id", entry_id))

    @operation
    def save_schedule(self, schedule: Schedule, *, replace: bool | Schedule = True) -> Operation[bool]:
        """Store a schedule in Redis, where any worker of its queue ticks it. Returns False if it was equal.

        A save changes no pause, and loses or doubles no tick. A name that code declares is refused.

        Args:
            schedule: It needs a `name`. With no `tz`, it gets the app's through `app.inspector`, or else UTC.
            replace: Whether it may replace the stored schedule of that name. For an edit, give the one from
                `load_schedule`: the save is then refused if someone has changed or deleted that since.
        """
        if not isinstance(schedule, Schedule) or not schedule.is_named:
            raise UsageError(f"expected a Schedule with a name=, not {validation.brief(schedule)}")
        if self._own(validation.visible_name("a schedule's name", schedule.name)):
            raise changes.declared_error(schedule.name, "Choose another name")
        check_size(schedule.task, self.max_payload)
        zone = self._app_schedules.zone if self._app_schedules else UTC
        return changes.save(self.store, schedule.in_zone(zone), replaces=replace)

    @operation
    def load_schedule(self, name: str) -> Operation[Schedule]:
        """Read a schedule as a `Schedule`, for example to save it again with another spec."""
        return (yield from self._locate(name)).schedule

    @operation
    def delete_schedule(self, name: str) -> Operation[bool]:
        """Delete a stored schedule, with its pause and history. Returns False if there was none.

        No tick follows. The tasks that it has enqueued stay.
        """
        return changes.delete(self.store, checks.name("a schedule's name", name))

    @operation
    def pause_schedule(self, name: str, until: datetime | None = None) -> Operation[None]:
        """Pass over a schedule's ticks, whether it is stored or from code. The pause lasts through deploys.

        Args:
            name: The schedule's name.
            until: When it resumes by itself. A tick at just that time runs. By default, at `resume_schedule`.
        """
        ends = milliseconds_of("until", until, cron.NEVER)
        yield from changes.set_pause(self.store, (yield from self._locate(name)), ends)

    @operation
    def resume_schedule(self, name: str) -> Operation[None]:
        """End a schedule's pause, if it has one. It goes on with its next tick, and makes up for none."""
        yield from changes.set_pause(self.store, (yield from self._locate(name)), None)

    @operation
    def run_schedule(self, name: str) -> Operation[TaskHandle[Any]]:
        """Enqueue a schedule's task now, under its uniqueness policy, even if the schedule is paused.

        Its `scheduled_for` is the present time. The next tick stays as it is. Through `app.inspector` it
        calls the enqueue hooks, but not `before_tick` or `after_tick`.
        """
        return (yield from changes.run(self.store, (yield from self._locate(name)), [*self._enqueue_hooks]))

    @operation
    def schedule_ticks(self, name: str, start: datetime, end: datetime) -> Operation[list[datetime]]:
        """The ticks that `backfill_schedule` would enqueue, in the schedule's time zone."""
        schedule = (yield from self._locate(name)).schedule
        ticks = yield from self._past_ticks(schedule, start, end)
        return [datetime.fromtimestamp(tick / 1000, schedule.tz) for tick in ticks]

    @operation
    def backfill_schedule(
        self, name: str, start: datetime, end: datetime
    ) -> Operation[list[TaskHandle[Any]]]:
        """Enqueue a task for each past tick of a stretch of time, with its `scheduled_for`. At most 10,000.

        Ticks that have run before run again. Tasks with `unique=` or `task_id=` run one at a time, in order.
        It calls the same hooks as `run_schedule`.

        Args:
            name: The schedule's name. Its own `start`, `end` and pause do not count here.
            start: A tick at just this time is included.
            end: A tick at just this time is not.
        """
        located = yield from self._locate(name)
        ticks = yield from self._past_ticks(located.schedule, start, end)
        return (yield from changes.backfill(self.store, located, ticks, [*self._enqueue_hooks]))

    def _past_ticks(self, schedule: Schedule, start: datetime, end: datetime) -> Operation[list[int]]:
        first, last = (round(validation.timestamp(*each) * 1000) for each in [("start", start), ("end", end)])
        if last <= first:
            raise UsageError(f"a backfill's end, {end}, must be after its start, {start}")
        # A tick that still waits out its jitter is the schedule's to enqueue.
        last = min(last, int(((yield from now(self.store)) - schedule.offset) * 1000))
        timing, tick, ticks = cron.parse(schedule.spec, schedule.tz or UTC), first - 1, list[int]()
        while (tick := timing.after(tick)) < last:
            if len(ticks) == LARGEST_BACKFILL:
                raise UsageError(
                    f"a backfill takes at most {LARGEST_BACKFILL:,} ticks: end this one at "
                    f"{datetime.fromtimestamp(tick / 1000, schedule.tz).isoformat()}, and go on from there"
                )
            ticks.append(tick)
        return ticks

    def _own(self, name: str) -> Schedule | None:
        return self._app_schedules.by_name.get(name) if self._app_schedules else None

    def _locate(self, name: str) -> Operation[changes.Located]:
        name = checks.name("a schedule's name", name)
        return changes.locate(self.store, name, self._own(name))

    @operation
    def forget_schedule(self, entry_id: str) -> Operation[bool]:
        """Stop listing a schedule whose app is gone. Returns False if it was not listed.

        This does not stop a schedule: a process that runs it lists it again.
        """
        return inspection.forget(self.store, checks.name("entry_id", entry_id))

    @operation
    def schedule_history(
        self, entry_id: str, *, page: int = 1, size: int = 30, cursor: int | None = None
    ) -> Operation[Page[ScheduleEvent]]:
        """List one page of the tasks that a schedule has enqueued, newest first.

        Args:
            entry_id: The schedule's `ScheduleEntry.id`.
            page: The page's number, from 1.
            size: The most events on a page.
            cursor: The previous page's `next_cursor`, in place of `page`.
        """
        start = checks.page_start(page, size, cursor)
        return inspection.history(self.store, checks.name("entry_id", entry_id), start, size)
