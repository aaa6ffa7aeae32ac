"""What the inspector returns. Durations are seconds, and times are in UTC."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Generic, Literal, TypeAlias, TypeVar

from soloq.errors import SoloqError
from soloq.features.groups.values import GroupInfo
from soloq.features.limits.values import LimitInfo, LimitValueInfo, LimitWaiter
from soloq.features.schedules.values import ScheduleEntry, ScheduleEvent, SkipReason
from soloq.info import TaskInfo, TaskState

__all__ = [
    "ArchiveLimits",
    "Backlog",
    "Blocker",
    "BulkResult",
    "ClusterNode",
    "DailyStats",
    "DedupCount",
    "Diagnosis",
    "ErrorGroup",
    "FairKeyInfo",
    "Findings",
    "GroupInfo",
    "KeyInfo",
    "KeyKind",
    "LimitInfo",
    "LimitValueInfo",
    "LimitWaiter",
    "Match",
    "OnProgress",
    "Overview",
    "Page",
    "QueueInfo",
    "QueueLocation",
    "ScheduleEntry",
    "ScheduleEvent",
    "ServerInfo",
    "SkipReason",
    "WorkerInfo",
]

Item = TypeVar("Item")

KeyKind: TypeAlias = Literal["held", "followed", "cooling", "timed"]
OnProgress: TypeAlias = Callable[[int, int], object]
"""Called after each batch with two numbers: how many items have been checked, and the total."""


@dataclass(frozen=True, slots=True)
class Page(Generic[Item]):
    """One page of a listing. Iterate over it to get its items."""

    items: list[Item]
    total: int | None
    """How many there are on all pages, or None if only a scan could tell. Only `search` counts matches."""
    next_cursor: int | None
    """Pass it as `cursor=` to go on. None at the end. A filtered page may be short, or empty, before then."""

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)


@dataclass(frozen=True, slots=True)
class Backlog:
    """The tasks of a queue that wait for one reason."""

    count: int
    oldest_age: float
    """The longest wait. 0 if it is not known."""
    oldest_type: str | None = None
    """That task's type. It is read only for the reason "handler"."""


@dataclass(frozen=True, slots=True)
class Blocker:
    """One reason why a queue's tasks, or one task, do not start."""

    reason: str
    """paused, no_worker, handler, key, limit or workflow."""
    label: str
    """A few words, for a list."""
    text: str
    """Whole sentences, with the remedy if there is one."""
    limit: str | None = None
    """The name of the limit that the task, or a step of the run, waits for."""

    @property
    def is_fault(self) -> bool:
        """Whether nobody meant it, and it lasts until someone acts."""
        return self.reason in ("no_worker", "handler")


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueInfo:
    """One queue's counts and statistics. Each state's name is a field with its number of tasks."""

    queue: str
    paused: bool
    size: int
    """The tasks in all seven states."""
    pending: int
    active: int
    scheduled: int
    retry: int
    archived: int
    completed: int
    aggregating: int
    aggregating_is_estimate: bool = False
    """With over 5,000 groups, `aggregating` and its part of `size` are estimated from 5,000 of them."""
    groups: int
    keys_held: int
    """Uniqueness keys that a task holds under a policy. Timed locks are not counted."""
    waiting_for_key: int
    """Those of the scheduled tasks that wait behind a key's holder."""
    latency: float
    """How long the oldest pending task has waited."""
    memory_usage: int | None
    """Bytes, estimated from a sample. None if it was not asked for, or if Redis forbids MEMORY."""
    processed: int
    """Attempts today (UTC), failed ones included."""
    failed: int
    processed_total: int
    failed_total: int
    cancelled: int = 0
    """Those of the archived tasks that were cancelled."""
    dropped_by_age: int = 0
    """Archived tasks that were ever deleted because of `ArchiveLimits.max_age`."""
    dropped_by_count: int = 0
    """Archived tasks that were ever deleted because of `ArchiveLimits.max_count`."""
    dropped_cancelled: int = 0
    """Archived tasks that were ever deleted because of `ArchiveLimits.max_cancelled`."""
    due: int = 0
    """Those of the scheduled and retry tasks whose time has come. A worker makes them pending at once."""
    waiting: dict[str, Backlog] = field(default_factory=dict, hash=False)
    """By reason: key, limit, workflow, or handler (a worker had none). Reasons with no task are left out."""
    workers: int | None = None
    """Worker processes that take its tasks, Go's too. None if not asked for, or while a shard is down."""
    timestamp: datetime

    def count(self, state: TaskState | str) -> int:
        """The number of tasks in this state."""
        return int(getattr(self, TaskState(state)))

    @property
    def dropped(self) -> int:
        """Archived tasks that any of the archive's limits has deleted."""
        return self.dropped_by_age + self.dropped_by_count + self.dropped_cancelled

    @property
    def failure_rate(self) -> float:
        """The share of today's attempts that failed, from 0 to 1."""
        return self.failed / self.processed if self.processed else 0

    @property
    def has_work(self) -> bool:
        """Whether it has tasks that only a worker can move on."""
        return bool(self.pending or self.active or self.due or self.aggregating or "limit" in self.waiting)


@dataclass(frozen=True, slots=True)
class Overview:
    """All queues that can be read now. Only a Cluster can have others."""

    queues: list[QueueInfo]
    shards_down: list[str] = field(default_factory=list)
    """The addresses of the primaries that do not answer."""
    unreachable: list[str] = field(default_factory=list)
    """The queues on those shards."""
    has_all_names: bool = True
    """False if the list of queues is on such a shard, so that `unreachable` is not known."""


@dataclass(frozen=True, slots=True)
class ArchiveLimits:
    """What a queue's archive keeps."""

    max_age: int
    """How many seconds a task stays in the archive."""
    max_count: int | None
    """The most tasks to keep that failed or were archived by hand. None if there is no limit."""
    max_cancelled: int
    """The most cancelled tasks to keep. They do not count towards `max_count`."""


@dataclass(frozen=True, slots=True)
class DailyStats:
    """One queue's attempts on one day (UTC). `processed` includes those that `failed`."""

    queue: str
    date: date
    processed: int
    failed: int


@dataclass(slots=True)
class BulkResult:
    """What an action on many tasks did: how many it was `done` to, and how many were `skipped`."""

    done: int = 0
    skipped: int = 0
    errors: dict[str, SoloqError] = field(default_factory=dict)
    """Why tasks were skipped, by id. An action on a whole state keeps the first 100."""
    stopping: int = 0
    """Those of `done` that are running, and were only asked to stop."""
    moved: int = 0
    """Those of `skipped` that had left the `state` that the call named, or changed since `select`."""

    def __add__(self, other: BulkResult) -> BulkResult:
        return BulkResult(
            self.done + other.done,
            self.skipped + other.skipped,
            self.errors | other.errors,
            self.stopping + other.stopping,
            self.moved + other.moved,
        )


@dataclass(frozen=True, slots=True)
class ErrorGroup:
    """Tasks of one type that failed in the same way. `TaskFilter(type=..., error_like=...)` selects them."""

    type: str
    error: str
    """The error's first line, with a star in place of each number, id or email address."""
    count: int
    last_failed_at: datetime | None
    latest_id: str
    """The task that failed last."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KeyInfo:
    """A uniqueness key that is held, cooling or under a timed lock."""

    queue: str
    name: str
    type: str
    text: str | None
    """The start of what `by=` or `key=` gave. None for a key that is made from the whole payload."""
    preview: str | None
    """For a key that is made from the whole payload, its first 1,024 bytes, if they are still known."""
    cut: bool = False
    """Whether `text` or `preview` is only the start."""
    policy: str
    """unique, once_per, latest, debounce, serial, or "timed" for Asynq's lock."""
    period: float
    """The policy's period, minimum interval or quiet time. 0 if it has none."""
    holder: str
    """The id of the task that holds it, or that last held it if it is cooling."""
    state: TaskState | None
    """The holder's state. None if that task has been deleted."""
    since: datetime | None
    """When the holder took the key. None for a timed lock."""
    waiting: int
    """How many tasks wait behind the holder."""
    followers: list[str]
    """The ids of the first 20 tasks that wait behind the holder, in order."""
    cooling: bool
    frees_at: datetime | None
    """When a timed lock or a cooling period ends."""
    version: str
    """Changes with the holder, the line or the start of cooling. `cancel_key` and `free_key` take it."""


@dataclass(frozen=True, slots=True)
class Match:
    """A task that `search_all` found."""

    task: TaskInfo
    found_in: str
    """id, tag, fair key, group, type, payload, error, uniqueness key, result, or a run's steps."""
    exact: bool
    """False if the text is only a part of a longer word or number."""


@dataclass(frozen=True, slots=True)
class Findings:
    """What `search_all` found, and where it could not look."""

    matches: list[Match]
    """Exact ones first, and then the latest."""
    total: int
    """How many tasks match. It is more than `matches` has if the limit was reached."""
    keys: list[KeyInfo]
    total_keys: int
    searched: int
    """How many tasks were read."""
    not_searched: list[str]
    """What was left out, in words."""


@dataclass(frozen=True, slots=True)
class FairKeyInfo:
    """One fair key's share of a queue's backlog."""

    fair_key: str | None
    """None stands for the tasks that have no fair key."""
    pending: int
    blocked: int
    """Its tasks that wait for a limit or a uniqueness key."""
    blocked_is_estimate: bool
    """If the queue has over 500 such tasks, their count and their wait come from a sample."""
    oldest_age: float
    """How long the oldest of them has waited."""


@dataclass(frozen=True, slots=True)
class DedupCount:
    """How many enqueues of one type were refused as duplicates, or replaced a waiting task."""

    queue: str
    type: str
    refused: int
    replaced: int


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerInfo:
    """One running attempt. A soloq worker reports the first 4 KiB of the payload."""

    task_id: str
    type: str
    payload: bytes
    queue: str
    started: datetime | None
    deadline: datetime | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerInfo:
    """One worker process, soloq's or Go's."""

    id: str
    host: str
    pid: int
    concurrency: int
    queues: dict[str, int]
    strict_priority: bool
    status: str
    """Asynq's words: active, stopped (quiet) or closed (draining)."""
    started: datetime | None
    active_workers: list[WorkerInfo]
    supervisor_pid: int | None = None
    """The pid of the `soloq worker` command that runs this process."""
    handles: list[str] | None = None
    """Its task types, and prefixes that end in a star. None for Go, which does not say."""
    control_id: str | None = None
    """Shared by the processes of one supervisor. None if it cannot be quieted or stopped through Redis."""

    def serves(self, queue: str) -> bool:
        """Whether it takes tasks from this queue now."""
        return self.status == "active" and queue in self.queues

    def can_handle(self, type: str) -> bool | None:
        """Whether it has a handler for this type. None if it does not say."""
        if self.handles is None:
            return None
        return type in self.handles or any(p[-1:] == "*" and type.startswith(p[:-1]) for p in self.handles)


@dataclass(frozen=True, slots=True)
class ClusterNode:
    """One node of a Redis Cluster."""

    id: str
    address: str


@dataclass(frozen=True, slots=True)
class QueueLocation:
    """Where a queue is stored in a Redis Cluster."""

    queue: str
    slot: int
    nodes: list[ClusterNode]
    """The primary, then its replicas."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis:
    """One finding of `soloq doctor`: a risky server setting, or one kind of damage in one queue."""

    level: Literal["error", "warning", "advice"]
    code: str
    text: str
    queue: str | None = None
    count: int = 1
    examples: list[str] = field(default_factory=list)
    repairable: bool = False
    repaired: bool = False
