"""A workflow's run and its steps, as the inspector returns them."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from soloq.info import FailedAttempt, Progress, TaskInfo, TaskState

StepKind: TypeAlias = Literal["task", "sleep", "signal"]
StepState: TypeAlias = Literal["waiting", "succeeded", "failed", "lost", "timed_out", "cancelled"]


@dataclass(frozen=True, slots=True, kw_only=True)
class StepInfo:
    """One step of a run. Moments are in UTC."""

    number: int
    """It rises in the order in which the run asked for its steps."""
    kind: StepKind
    name: str
    """A task's type or a signal's name. Empty for a sleep."""
    state: StepState
    asked_at: datetime
    ended_at: datetime | None
    until: datetime | None
    """When a sleep ends, or the wait for a signal times out."""
    queue: str | None
    task_id: str | None
    task_state: TaskState | None
    """The present state of a task that the run still waits for."""
    origin: Literal["created", "joined", "replaced"] | None
    """Whether the step created its task, joined one that held its key, or replaced that one's arguments."""
    result: bytes | None
    """A task's stored result, or a signal's value as JSON."""
    error: str | None
    """Why it failed. For a task that waits for a retry, its last error."""
    traceback: str | None
    arguments: bytes | None = None
    """A task's payload, if it is still stored. Only `Inspector.run_step` gives it."""
    failures: tuple[FailedAttempt, ...] = ()
    """Its task's last failed attempts, oldest first."""
    progress: Progress | None = None
    """While the run waits for it: what its task last reported, or how many of a child's steps have ended."""
    is_child: bool = False
    """Whether it is a child run that has started, and that this run still waits for."""
    answered: bool = False
    """Whether it is a wait whose signal has come, and that no worker has dealt with yet."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """One await of a run: a single step, or the steps of a `flow.all`."""

    number: int
    """Pass it to `Inspector.run_steps` as `stage=`."""
    kind: StepKind
    names: list[str]
    """The different names among its steps."""
    state: StepState
    """"waiting" while any step is, and then that of the first step that did not succeed, if there is one."""
    size: int
    counts: dict[StepState, int]
    joined: int
    """How many of its steps share a task that they did not create."""
    asked_at: datetime
    ended_at: datetime | None
    steps: list[StepInfo]
    """Its first ten steps."""
    retrying: int = 0
    """How many of its tasks wait for a retry. This and `progress` count its first 2,000 open steps."""
    error: str | None = None
    """The error of a task that waits for a retry, or else of the first step that failed."""
    progress: Progress | None = None
    """The sum of its steps' `progress`."""
    fraction_done: float = 0
    """From 0 to 1. A step with a `progress` counts in part."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeline:
    """A run, and all that it has awaited."""

    task: TaskInfo
    started_at: datetime | None
    """None until a worker has first stored anything of it."""
    ended_at: datetime | None
    stages: list[Stage]
    waiting_for: Stage | None
    cancel_requested: bool
    """Whether it was cancelled, and has not ended yet."""
    unread_signals: list[str]
    """The names of the signals that no wait has taken yet."""
    journal_bytes: int
    version: str
    """For `Inspector.signal_run`. It changes with each signal, and when a wait for a signal is left."""
    earlier_stages: int = 0
    """How many stages before these `last=` has left out."""
    awaited_signals: list[str] = field(default_factory=list)
    """The names of the signals that it waits for, and that have not come."""
    stalled_queues: dict[str, str] = field(default_factory=dict)
    """Of its own queue and those of its open steps, the ones that are "paused" or have "no worker"."""


@dataclass(frozen=True, slots=True)
class Watcher:
    """A run that waits for a task, and the number of its step."""

    queue: str
    run_id: str
    step: int
