"""Let quick tasks wait in the worker for a moment, when a permit is about to be free.

Joining the line in Redis costs a task a second claim, which makes quick tasks about three times slower. But a
task that waits here takes a slot, so it may only while the limit's tasks end within about a round trip.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from soloq.features.limits.declaration import Value
from soloq.features.limits.store import WaiterParams
from soloq.store.constants import LOCAL_WAIT_IF_FIRST, LOCAL_WAIT_IF_RESERVED, LOCAL_WAIT_NEVER, WAIT_LOCALLY

# Ticks, not a deadline, so that a pause of the whole process does not count.
_TICK, _MOST_TICKS = 0.01, 5
_QUICK_FOR_EACH_PERMIT = 0.00025


class Acquisition:
    """One attempt's request for one limit's permit."""

    answered: asyncio.Future[None]
    place: int | None = None
    """Its position in line, or GRANTED and so on. None before the reply, if none came, and once returned."""
    number = 0
    """Rises in the order of asking."""
    local_wait = LOCAL_WAIT_NEVER
    first_tick: int | None = None
    pauses_sent = 0
    """How many pauses the worker had sent by the time of the grant."""
    start = ""
    """Once it is granted, its name among the rate's starts."""
    reported_cost: int | None = None
    was_overtaken = False
    is_paused = False

    def __init__(self, permit: str, value: Value, params: WaiterParams | None) -> None:
        self.permit = permit
        self.value = value
        self.params = params

    @property
    def cost(self) -> int:
        """How much of the rate it uses."""
        if self.reported_cost is not None:
            return self.reported_cost
        return self.params.cost if self.params else 1


class LocalQueue:
    """The acquisitions that wait in this worker. `on_due` is called when some must be sent again."""

    def __init__(self, concurrent: int, on_due: Callable[[], None]) -> None:
        self._on_due = on_due
        self._quick = min(concurrent * _QUICK_FOR_EACH_PERMIT, _TICK)
        # +1 for each quick attempt and -1 for each slow one. The range is wider than one slow batch.
        self._quickness, self._most_quickness = 0, 16 + 4 * min(concurrent, 500)
        self._acquisitions: dict[str, list[Acquisition]] = {}
        self._without_line: set[str] = set()
        self._released_this_tick: set[str] = set()
        self._due: dict[str, None] = {}
        """The values whose acquisitions must all be sent again, with any that are kept before then."""
        self._ticks = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_quick(self) -> bool:
        """Whether attempts have been seen to end quickly."""
        return self._quickness > 0

    def local_wait(self, acquisition: Acquisition) -> int:
        """When it may wait here. With a lane or a priority it needs a reservation, as Redis orders those."""
        if self._quickness < -self._most_quickness // 2:
            return LOCAL_WAIT_NEVER
        return (
            LOCAL_WAIT_IF_RESERVED
            if acquisition.params and (acquisition.params.lane or acquisition.params.priority)
            else LOCAL_WAIT_IF_FIRST
        )

    def note_run_time(self, seconds: float) -> None:
        """Record how long an attempt held its permit."""
        if seconds <= self._quick:
            self._quickness += self._quickness < self._most_quickness
        else:
            self._quickness -= self._quickness > -self._most_quickness

    def select(self, new: Sequence[Acquisition], released: Mapping[str, int]) -> list[Acquisition]:
        """Those to send now, in order. A new one that would only be told to wait here is not sent."""
        chosen = [each for digest in self._due for each in self._acquisitions.pop(digest, ())]
        self._due.clear()
        for digest, count in released.items():
            if acquisitions := self._acquisitions.get(digest):
                # One extra, in case another worker has released a permit too.
                chosen += acquisitions[: count + 1]
                del acquisitions[: count + 1]
                self._released_this_tick.add(digest)
        for acquisition in new:
            digest = acquisition.value.digest
            if digest not in self._without_line or not self._acquisitions.get(digest):
                chosen.append(acquisition)
            elif acquisition.local_wait == LOCAL_WAIT_IF_FIRST:
                acquisition.first_tick = self._ticks
                self._acquisitions[digest].append(acquisition)
            else:
                chosen += *self._acquisitions.pop(digest), acquisition
        return chosen

    def keep(self, acquisition: Acquisition, answer: int) -> None:
        """Keep an acquisition that Redis has told to wait here."""
        digest = acquisition.value.digest
        acquisitions = self._acquisitions.setdefault(digest, [])
        acquisitions.append(acquisition)
        if len(acquisitions) > 1 and acquisitions[-2].number > acquisition.number:
            acquisitions.sort(key=attrgetter("number"))
        (self._without_line.add if answer == WAIT_LOCALLY else self._without_line.discard)(digest)
        if acquisition.first_tick is None:
            acquisition.first_tick = self._ticks
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def note_line(self, digest: str) -> None:
        """A task has joined the value's line, so those that wait here must join it too."""
        if digest in self._without_line:
            self._without_line.remove(digest)
            self._send_again(digest)

    def _send_again(self, digest: str) -> None:
        self._due[digest] = None
        self._on_due()

    def _tick(self) -> None:
        self._ticks += 1
        for digest, acquisitions in list(self._acquisitions.items()):
            if not acquisitions:
                del self._acquisitions[digest]
            elif self._ticks - (acquisitions[0].first_tick or 0) >= _MOST_TICKS:
                self._quickness = -self._most_quickness
                for acquisition in acquisitions:
                    acquisition.local_wait = LOCAL_WAIT_NEVER
                self._send_again(digest)
            elif digest not in self._released_this_tick:
                self._send_again(digest)
        self._released_this_tick.clear()
        self._without_line &= self._acquisitions.keys()
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick) if self._acquisitions else None

    def close(self) -> None:
        """Stop the timer."""
        if self._timer is not None:
            self._timer.cancel()
