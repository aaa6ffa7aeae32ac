"""Schedules and their ticks, as the inspector returns them."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias

SkipReason: TypeAlias = Literal["missed", "grace", "duplicate", "error", "shared"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleEntry:
    """One schedule. Those of Go's schedulers have the defaults in the fields after `prev`."""

    id: str
    spec: str
    type: str
    payload: bytes
    options: list[str]
    """In Asynq's spelling, such as `Queue("low")`."""
    next: datetime | None
    """When it next enqueues a task, jitter included. None if it has ended, or is paused until resumed."""
    prev: datetime | None
    """When a tick last enqueued a task."""
    source: Literal["stored", "code", "go"] = "go"
    """Whether it is from `save_schedule`, from an app's code or provider, or from a Go scheduler."""
    queue: str | None = None
    running: bool = True
    """Whether a living process runs it. For a stored one, whether a worker serves its queue."""
    paused: bool = False
    paused_until: datetime | None = None
    """None if it is not paused, or is paused until someone resumes it."""
    start: datetime | None = None
    end: datetime | None = None
    last_tick: datetime | None = None
    """The last tick that was enqueued or skipped."""
    overdue: bool = False
    """Whether a tick has been due for over 10 seconds, and no process has taken it."""
    overdue_seconds: float = 0
    """How long the oldest such tick has been due."""
    skipped: int = 0
    """How many ticks enqueued no task."""
    last_skip: datetime | None = None
    """The last such tick."""
    last_skip_reason: SkipReason | None = None
    """missed (the next tick was due too), grace (too old), duplicate, error (a hook failed), or shared
    (processes declare it with different arguments and no name, and only one of them was enqueued)."""


@dataclass(frozen=True, slots=True)
class ScheduleEvent:
    """A task that a schedule has enqueued."""

    task_id: str
    enqueued_at: datetime | None
