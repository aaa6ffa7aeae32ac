"""Detect steps (sudden jumps) of Redis's clock, by comparing it with this process's clocks."""

from __future__ import annotations

import time
from typing import NamedTuple

from soloq.store.constants import SMALLEST_CLOCK_STEP
from soloq.store.operations.leases import ClockStep


class ClockReading(NamedTuple):
    """Redis read `store_time` at some moment between the monotonic times `sent_at` and `answered_at`."""

    store_time: float
    sent_at: float
    answered_at: float
    moved: float | None = None
    """The total by which steps up to this reading have moved the queue's leases, if it is known."""

    @property
    def doubt(self) -> float:
        return self.answered_at - self.sent_at

    def lead(self) -> float:
        """At least how far Redis's clock was ahead of this host's."""
        return self.store_time - (time.time() - (time.monotonic() - self.answered_at))


class ClockWatch:
    """There is one for each queue, since each shard has its own clock."""

    def __init__(self, first: ClockReading | None) -> None:
        self.last = first
        self.lead: float | None = None
        """That of the last reading for which the leases are known to be in place."""

    def step_before(self, reading: ClockReading, earlier_lead: float | None) -> ClockStep | None:
        """`earlier_lead` is that of the last worker that looked at the queue.

        It finds the same step again until `accept` is called, so a failure in between loses none.
        """
        seen = _step_between(self.last or reading, reading)
        if self.lead is not None or earlier_lead is None:
            return seen
        # Before this worker's start. Only forward, as a step back shows in the leases themselves.
        lead = reading.lead()
        if (least := lead - earlier_lead) > SMALLEST_CLOCK_STEP + (max(seen.most, 0) if seen else 0):
            return ClockStep(least, least + reading.doubt, lead=lead)
        return seen

    def accept(self, reading: ClockReading, *, after_step: bool) -> None:
        """Once the leases have been moved for any step before it."""
        # A slow reply says too little to measure the next step by.
        if after_step or self.last is None or reading.doubt < max(SMALLEST_CLOCK_STEP, self.last.doubt):
            self.last, self.lead = reading, reading.lead()


def _step_between(last: ClockReading, reading: ClockReading) -> ClockStep | None:
    passed = reading.store_time - last.store_time
    least = passed - (reading.answered_at - last.sent_at)
    most = passed - (reading.sent_at - last.answered_at)
    stepped = least > SMALLEST_CLOCK_STEP or most < -SMALLEST_CLOCK_STEP
    return ClockStep(least, most, last.moved) if stepped else None
