"""Detect steps (sudden jumps) of Redis's clock, by comparing it with this process's clocks."""

from __future__ import annotations

import os
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from soloq.store.constants import SMALLEST_CLOCK_STEP
from soloq.store.operations.leases import ClockLead, ClockStep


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

    def lead(self) -> ClockLead:
        over_monotonic = self.store_time - self.answered_at
        return ClockLead(over_monotonic - (time.time() - time.monotonic()), over_monotonic, _boot_id())


class ClockWatch:
    """There is one for each queue, since each shard has its own clock."""

    def __init__(self, first: ClockReading | None) -> None:
        self.last = first
        self.lead: ClockLead | None = None
        """That of the last reading for which the leases are known to be in place."""

    def step_before(self, reading: ClockReading, earlier_lead: ClockLead | None) -> ClockStep | None:
        """`earlier_lead` is that of the last worker that looked at the queue.

        It finds the same step again until `accept` is called, so a failure in between loses none.
        """
        seen = _step_between(self.last or reading, reading)
        if self.lead is not None or earlier_lead is None:
            return seen
        # Before this worker's start. Only forward, as a step back shows in the leases themselves.
        lead = reading.lead()
        least = lead.over_wall - earlier_lead.over_wall
        if lead.boot_id and lead.boot_id == earlier_lead.boot_id:
            # Redis may run on this machine too, and then both wall clocks step together.
            least = max(least, lead.over_monotonic - earlier_lead.over_monotonic)
        if least > SMALLEST_CLOCK_STEP + (max(seen.most, 0) if seen else 0):
            return ClockStep(least, least + reading.doubt, lead=lead.over_monotonic)
        return seen

    def accept(self, reading: ClockReading, *, after_step: bool) -> None:
        """Once the leases have been moved for any step before it."""
        # A slow reply says too little to measure the next step by.
        if after_step or self.last is None or reading.doubt < max(SMALLEST_CLOCK_STEP, self.last.doubt):
            self.last, self.lead = reading, reading.lead()


def describe(step: ClockStep | None) -> str:
    if step is None:
        return "Redis's clock jumped back"
    unless = "" if step.lead is None else ", unless this host's clock is slow"
    return f"Redis's clock jumped by {step.most:+.1f} s{unless}"


@cache
def _boot_id() -> str:
    """The same in all processes that share a monotonic clock, even in containers. Only Linux has one."""
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if os.access(path, os.R_OK) else ""


def _step_between(last: ClockReading, reading: ClockReading) -> ClockStep | None:
    passed = reading.store_time - last.store_time
    least = passed - (reading.answered_at - last.sent_at)
    most = passed - (reading.sent_at - last.answered_at)
    stepped = least > SMALLEST_CLOCK_STEP or most < -SMALLEST_CLOCK_STEP
    return ClockStep(least, most, last.moved) if stepped else None
