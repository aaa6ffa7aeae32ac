"""The inspector's methods for schedules."""

from soloq.features.schedules import inspection
from soloq.features.schedules.values import ScheduleEntry, ScheduleEvent
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.snapshots import Page
from soloq.store.connection.operation import Operation
from soloq.store.operations import shards


class ScheduleMethods(Scoped):
    @operation
    def schedules(self, *, partial: bool = False) -> Operation[list[ScheduleEntry]]:
        """All schedules, with their last and skipped ticks. soloq's stay listed when no process runs them.

        With `partial`, what is on a Cluster shard that is down is left out, instead of raising.
        """
        up = (yield from shards.probe(self.store)) if partial else shards.ASSUMED_UP
        return (yield from inspection.entries(self.store, up))

    @operation
    def schedule(self, entry_id: str) -> Operation[ScheduleEntry | None]:
        """The one of `schedules` that has this id, or None."""
        return inspection.entry(self.store, checks.name("entry_id", entry_id))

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
