"""A schedule's state in words, for the CLI and the dashboard."""

from __future__ import annotations

from soloq.features.schedules.values import ScheduleEntry
from soloq.presentation import display

_SKIP_REASONS = {
    "missed": "no worker enqueued it in time",
    "grace": "later than grace= allows",
    "duplicate": "duplicate of an earlier task",
    "error": "a before_tick hook failed",
}


def schedule_status(entry: ScheduleEntry) -> str:
    """Whether a schedule is ticking, in a few words."""
    if entry.overdue:
        return f"overdue by {display.duration(entry.overdue_seconds)}{'' if entry.running else ', no worker'}"
    if not entry.running:
        return "no worker"
    return "skipping" if entry.last_skip and entry.last_skip == entry.last_tick else "ok"


def last_skip(entry: ScheduleEntry) -> str | None:
    """When and why a schedule last skipped a tick."""
    if entry.last_skip is None:
        return None
    reason = _SKIP_REASONS.get(str(entry.last_skip_reason), "unknown reason")
    return f"{display.relative(entry.last_skip)}: {reason}"
