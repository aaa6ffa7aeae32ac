"""Take an app's schedules through a stretch of time, tick by tick."""

from __future__ import annotations

import time

from soloq.app.app import App
from soloq.errors import UsageError
from soloq.features.schedules.scheduler import Scheduler
from soloq.features.schedules.timetable import Timetable
from soloq.store.operations import time_travel

_MOST_TICKS = 10_000


async def advance_through_ticks(app: App, seconds: float) -> None:
    store = app.client.store

    def now_ms() -> float:
        # The private store is on this machine, so it has this clock.
        return time.time() * 1000 + store.session.clock.offset_us / 1000

    timetable = Timetable(app)
    for provider in app.schedules.providers:
        await timetable.read(provider)
    # A schedule owes no tick from before the store first saw it.
    await Scheduler(app).run_due()
    start = now_ms()
    end = start + seconds * 1000
    for tick in _ticks(timetable, int(start), end):
        await store.arun(time_travel.advance(store, max(tick + 1 - now_ms(), 0) / 1000))
        await Scheduler(app).run_due()
    await store.arun(time_travel.advance(store, max(end - now_ms(), 0) / 1000))


def _ticks(timetable: Timetable, start: int, end: float) -> list[int]:
    ticks = set()
    for tracked in timetable.schedules():
        tick = start
        while (tick := tracked.timing.after(tick)) <= end:
            ticks.add(tick)
            if len(ticks) > _MOST_TICKS:
                raise UsageError(f"that holds over {_MOST_TICKS:,} ticks of the schedules: advance by less")
    return sorted(ticks)
