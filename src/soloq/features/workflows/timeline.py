"""A workflow's run and its steps, as the inspector returns them."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from soloq.info import FailedAttempt, Progress, TaskInfo, TaskState

StepKind: TypeAlias = Literal["task", "detached", "undo", "sleep", "signal", "race"]
StepState: TypeAlias = Literal["waiting", "succeeded", "failed", "lost", "timed_out", "cancelled"]
Phase: TypeAlias = Literal["held", "stopping", "cleaning up", "undoing", "undo failed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class StepInfo:
    """One step of a run. Moments are in UTC."""

    number: int
    """It rises in the order in which the run asked for its steps."""
    kind: StepKind
    """A "detached" step was only enqueued by `flow.start`. A "race" is a `flow.first` of earlier steps."""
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
    origin: Literal["created", "joined", "replaced", "after"] | None
    """Whether it created its task, or joined, replaced or came after the one that held its key."""
    result: bytes | None
    """A task's stored result, or a signal's value as JSON."""
    error: str | None
    """Why it failed. For a task that waits for a retry, its last error."""
    traceback: str | None
    arguments: bytes | None = None
    """A task's payload. The run keeps a small one, and `Inspector.run_step` also looks in the task."""
    failures: tuple[FailedAttempt, ...] = ()
    """Its task's last failed attempts, oldest first."""
    progress: Progress | None = None
    """While the run waits for it: what its task last reported, or how many of a child's steps have ended."""
    is_child: bool = False
    """Whether it is a child run that has started, and that this run still waits for."""
    answered: bool = False
    """Whether it is a wait whose signal has come, and that no worker has dealt with yet."""
    signal_id: str | None = None
    """The `id` of the signal that answered it."""
    started: bool = False
    """Whether `flow.start` began it, so that the body went on meanwhile."""
    lost_race: bool = False
    cleans_up: bool = False
    """Whether the body asked for it while it handled an error or a cancel."""
    undo: str | None = None
    """The type of the task that undoes it."""
    undone: bool = False
    undoes: int | None = None
    """For an undo, the number of its step."""
    rewound: bool = False
    """Whether the run has been rewound past it, so that it no longer counts."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """One await of a run: a single step, or the steps of a `flow.all` or a `flow.first`."""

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
    race: list[str] = field(default_factory=list)
    """For a `flow.first`, the names that it gave its members."""
    winner: str | None = None


@dataclass(frozen=True, slots=True)
class SetAsideSignal:
    """A signal that no wait took, because its value did not have the type that the run waited for."""

    name: str
    value: bytes
    sent_at: datetime
    error: str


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
    phase: Phase | None = None
    """Set if it is held, or is on its way to a bad end. While "stopping", it waits for its steps to stop."""
    stopped_by: Literal["cancel", "archive", "deadline"] | None = None
    """What told it to stop, if it has not ended yet."""
    undoing_after: str | None = None
    """The error that it is being undone for."""
    undos_done: int = 0
    undos_left: dict[str, int] = field(default_factory=dict)
    """By type, the undos that it owes unless it succeeds, and the children whose own undoing failed."""
    without_undo: dict[str, int] = field(default_factory=dict)
    """By type, the tasks that succeeded after the first step that was undone, and that have no undo."""
    needs_choice: bool = False
    """Whether it ran clean-up of its own, so that only `resume_run` or `rewind_run` runs it again."""
    set_aside: list[SetAsideSignal] = field(default_factory=list)
    restarts: int = 0
    """How often it has restarted. The stages are those since the last time."""


@dataclass(frozen=True, slots=True)
class Watcher:
    """A run that waits for a task, and the number of its step."""

    queue: str
    run_id: str
    step: int
