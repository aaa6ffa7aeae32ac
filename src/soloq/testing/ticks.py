"""Take an app's schedules through a stretch of time, tick by tick."""

from __future__ import annotations

import time
from collections.abc import Sequence

from soloq.app.app import App
from soloq.errors import UsageError
from soloq.features.schedules.cron import NEVER
from soloq.features.schedules.scheduler import Scheduler
from soloq.features.schedules.timetable import TrackedSchedule
from soloq.store.operations import time_travel

_MOST_TICKS = 10_000


async def advance_through_ticks(app: App, seconds: float) -> None:
    await TravellingScheduler(app).advance(seconds)


class TravellingScheduler(Scheduler):
    """Reads every schedule from the store at the first and last stop, and between them only those due."""

    _stored_ticks = 0

    def _now(self) -> int:
        return int(self._exact_now())

    def _exact_now(self) -> float:
        # The private store is on this machine, so it has this clock.
        return time.time() * 1000 + self._store.session.clock.offset_us / 1000

    async def take_due_ticks(self) -> float:
        """Returns the Unix time of the next tick, which may be infinite."""
        await self.run_due()
        due = min([self._stored.next_due, *(tracked.due for tracked in self._timetable.schedules())])
        return due / 1000 if due < NEVER else float("inf")

    async def advance(self, seconds: float) -> None:
        declared = self._app.schedules
        # A schedule owes no tick from before the store first saw it.
        await self.run_due()
        start = self._exact_now()
        end = start + seconds * 1000
        ticks = _ticks(self._timetable.schedules(), int(start), end)
        declared.listeners.add(self._timetable.mark_stale)
        try:
            for tick in ticks:
                await self._take_stored_ticks(before=tick)
                await self._advance_to(tick + 1)
                await self._read_providers()
                await self._run_once(refresh=tick == ticks[-1])
            await self._take_stored_ticks(before=end)
        finally:
            declared.listeners.discard(self._timetable.mark_stale)
        await self._unlist_removed()
        await self._advance_to(end)

    async def _take_stored_ticks(self, before: float) -> None:
        while (due := self._stored.next_due) <= before:
            await self._advance_to(due + 1)
            self._stored_ticks += max(await self._stored.run_due(), 1)
            if self._stored_ticks > _MOST_TICKS:
                raise _too_many_ticks()

    async def _advance_to(self, moment: float) -> None:
        await self._store.arun(time_travel.advance(self._store, max(moment - self._exact_now(), 0) / 1000))


def _ticks(schedules: Sequence[TrackedSchedule], start: int, end: float) -> list[int]:
    ticks = set()
    for tracked in schedules:
        tick = start - tracked.offset
        while (tick := tracked.timing.after(tick)) + tracked.offset <= end:
            ticks.add(tick + tracked.offset)
            if len(ticks) > _MOST_TICKS:
                raise _too_many_ticks()
    return sorted(ticks)


def _too_many_ticks() -> UsageError:
    return UsageError(f"that holds over {_MOST_TICKS:,} ticks of the schedules: advance by less")
