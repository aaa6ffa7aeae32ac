"""A stored task, as a handle and the inspector return it."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal, TypeAlias

Ending: TypeAlias = Literal["succeeded", "failed", "cancelled", "archived"]
CANCELLED = "soloq: task cancelled"
"""The `last_error` of a cancelled task that had never failed."""


class TaskState(StrEnum):
    """Where a task is now. Each member equals its lower-case name, such as "pending"."""

    PENDING = "pending"
    """It is ready to run, and waits for a worker."""
    ACTIVE = "active"
    """A worker is running it."""
    SCHEDULED = "scheduled"
    """It waits for its due time, or for a `WaitReason`."""
    RETRY = "retry"
    """It has failed, and waits for its next attempt."""
    ARCHIVED = "archived"
    """It has failed for good, or was cancelled, or was archived by hand."""
    COMPLETED = "completed"
    """It has succeeded, and is kept for its `retention`."""
    AGGREGATING = "aggregating"
    """It waits in a group for an aggregator."""


class WaitReason(StrEnum):
    """What a scheduled task waits for, when that is not its own due time."""

    KEY = "key"
    """Another task holds its uniqueness key. It is a follow-up, or is in a serial line."""
    LIMIT = "limit"
    """A `Limit` has no room for it. It asks again by `next_process_at` at the latest."""
    WORKFLOW = "workflow"
    """It is a workflow's run, and waits for its steps, a signal or the end of a sleep."""


class Outcome(StrEnum):
    """What an enqueue did, as `TaskHandle.outcome` gives it."""

    CREATED = "created"
    """A new task was stored."""
    REPLACED = "replaced"
    """A waiting task with the same key got the new arguments."""
    SIGNALLED = "signalled"
    """Under `signal=`, the run that holds the key or the id got the signal."""
    ALREADY_SIGNALLED = "already_signalled"
    """Under `signal=`, nothing was stored, because that run has had a signal with the same id."""
    DUPLICATE = "duplicate"
    """Nothing was stored, because the uniqueness key is taken."""
    ID_CONFLICT = "id_conflict"
    """Nothing was stored, because another task has the id."""
    JOURNAL_FULL = "journal_full"
    """Under `signal=`, nothing was stored, because the run's journal has no room for the signal."""


@dataclass(frozen=True, slots=True)
class Progress:
    """What a handler last reported with `current().progress`."""

    done: float
    total: float | None = None
    message: str = ""


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """One attempt that raised, timed out or crashed."""

    attempt: int
    """Which of the task's failures it was, from 1."""
    at: datetime
    worker: str
    """The worker's "host:pid". If no supervisor saw it crash, its id, which it logs as it starts."""
    error: str
    """The error's first 500 bytes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskInfo:
    """A snapshot of one task. Durations are seconds, and times are in UTC."""

    id: str
    queue: str
    type: str
    payload: bytes
    """As it is stored, secrets included. The dashboards and the command line mask those."""
    headers: dict[str, str]
    state: TaskState
    max_retry: int
    retried: int
    """How many retries it has used."""
    last_error: str | None
    """A cancel keeps it. Only a task that had never failed gets "soloq: task cancelled"."""
    last_failed_at: datetime | None
    traceback: str | None
    timeout: float | None
    deadline: datetime | None
    group: str | None
    next_process_at: datetime | None
    """When it is due. None for a task that is not waiting, or that waits for its key."""
    orphaned: bool
    """Whether it is active but its lease has expired, which usually means that its worker died."""
    retention: float
    completed_at: datetime | None
    result: bytes | None
    progress: Progress | None
    key: str | None
    """The name of its uniqueness key or timed lock."""
    waits_for: WaitReason | None = None
    """Why a scheduled task waits. None if it waits only for its due time, or is in another state."""
    waits_for_key: bool = field(init=False)
    """Whether `waits_for` is "key"."""
    waits_for_limit: bool = field(init=False)
    """Whether `waits_for` is "limit"."""
    cancel_requested: bool
    scheduled_for: datetime | None
    """The time of the tick, if a schedule enqueued it."""
    fair_key: str | None = None
    """The value, such as a customer's id, by which tasks take turns within the queue."""
    priority: int = 0
    tags: tuple[str, ...] = ()
    failures: tuple[FailedAttempt, ...] = ()
    """Its last 10 failed attempts, oldest first. Go's servers record none."""
    waiting_since: datetime | None = None
    """When it became pending, or began to wait for its `waits_for`."""
    ended: Ending | None = None
    """How it ended: "succeeded", "failed", "cancelled", or "archived" by hand. None while it is live."""
    ended_at: datetime | None = None

    @property
    def changed_at(self) -> datetime | None:
        """When it ended, began to wait or last failed, as far as that is stored."""
        return self.ended_at or self.waiting_since or self.last_failed_at

    @property
    def why_archived(self) -> str:
        """For an archived task: its error, or that it was cancelled or archived by hand, and after what."""
        how = {"cancelled": CANCELLED, "archived": "archived by hand"}.get(self.ended or "")
        if how and self.last_error not in (None, CANCELLED):
            return f"{how} after: {self.last_error}"
        return how or self.last_error or ""

    def __post_init__(self) -> None:
        # Fields and not properties, so that they are part of the JSON form.
        object.__setattr__(self, "waits_for_key", self.waits_for is WaitReason.KEY)
        object.__setattr__(self, "waits_for_limit", self.waits_for is WaitReason.LIMIT)
