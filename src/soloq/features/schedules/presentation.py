"""A schedule's state in words, for the CLI and the dashboard."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING
from zlib import crc32

from soloq.features.schedules.values import ScheduleEntry
from soloq.model.durations import duration_text
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.features.schedules.schedule import Schedule

SKIP_REASONS = {
    "missed": "no worker enqueued it in time",
    "grace": "later than grace= allows",
    "duplicate": "duplicate of an earlier task",
    "error": "a hook failed, or its task was refused",
    "shared": "it shares its ticks with one that has other arguments: give each a name=",
}


def schedule_status(entry: ScheduleEntry) -> str:
    """Whether a schedule is ticking, in a few words."""
    if entry.paused:
        return f"paused, resumes {display.relative(entry.paused_until)}" if entry.paused_until else "paused"
    if entry.end and not entry.next and not entry.overdue:
        return "ended"
    if entry.overdue:
        return f"overdue by {display.duration(entry.overdue_seconds)}{'' if entry.running else ', no worker'}"
    if not entry.running:
        return "no worker"
    return "skipping" if entry.last_skip and entry.last_skip == entry.last_tick else "ok"


def last_skip(entry: ScheduleEntry) -> str | None:
    """When and why a schedule last skipped a tick."""
    if entry.last_skip is None:
        return None
    reason = SKIP_REASONS.get(str(entry.last_skip_reason), "unknown reason")
    return f"{display.relative(entry.last_skip)}: {reason}"


def tick_text(tick: datetime) -> str:
    """As in "Mon 2030-01-07 09:00 CET"."""
    return f"{tick:%a %Y-%m-%d %H:%M}{f':{tick:%S}' if tick.second else ''} {tick:%Z}"


def form_values(schedule: Schedule) -> dict[str, str]:
    """A schedule's settings, as a person would type them."""
    values = {"spec": schedule.spec, "tz": str(schedule.tz), "queue": schedule.task.options.queue}
    for field in "start", "end":
        if moment := getattr(schedule, field):
            values[field] = moment.astimezone(schedule.tz).replace(tzinfo=None).isoformat("T", "milliseconds")
    return values | {f: duration_text(s) for f in ("jitter", "grace") if (s := getattr(schedule, f))}


def form_version(schedule: Schedule) -> str:
    """Changes whenever the edit form would show something else."""
    return f"{crc32(repr(form_values(schedule)).encode()):x}"
