"""A Redis task queue built around unique tasks, sharing its data with Go's Asynq."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from soloq.errors import (
    ConflictError,
    CursorExpiredError,
    DuplicateTaskError,
    HandlerNotFoundError,
    KeyChangedError,
    LeaseExpiredError,
    LimitNotFoundError,
    OutcomeUnknownError,
    PayloadError,
    QueueNotEmptyError,
    QueueNotFoundError,
    ResultTimeoutError,
    RevokeTask,
    RunCleanedUpError,
    RunHeldError,
    ScheduleNotFoundError,
    ServerNotFoundError,
    SkipRetry,
    Snooze,
    SoloqError,
    StoreError,
    StoreFullError,
    StoreUnavailableError,
    TaskCancelledError,
    TaskFailedError,
    TaskIDConflictError,
    TaskLostError,
    TaskNotFoundError,
    TaskStateError,
    TaskTimeoutError,
    UndoFailedError,
    UsageError,
)

if TYPE_CHECKING:
    from soloq import flow
    from soloq.app.app import App
    from soloq.app.context import TaskContext, current
    from soloq.app.function import TaskFunction
    from soloq.client.client import Client
    from soloq.client.handle import TaskHandle
    from soloq.features.limits.declaration import Limit
    from soloq.features.schedules.declaration import Schedule
    from soloq.features.schedules.scheduler import Scheduler
    from soloq.features.streams.values import DataEvent, EndEvent, RetryEvent, StreamEvent
    from soloq.features.workflows.timeline import SetAsideSignal, Stage, StepInfo, Timeline, Watcher
    from soloq.info import FailedAttempt, Outcome, Progress, TaskInfo, TaskState, WaitReason
    from soloq.inspector.inspector import Inspector
    from soloq.model.options import TaskOptions
    from soloq.model.task import Task
    from soloq.model.task_actions import Selection
    from soloq.model.task_filter import TaskFilter
    from soloq.model.unique import Unique
    from soloq.snapshots import BulkResult, KeyInfo, Page, QueueInfo
    from soloq.worker.execution.outcomes import asynq_back_off
    from soloq.worker.worker import Worker

# Each is imported on first use, so that a program pays only for the parts that it needs.
_HOMES = {
    "App": "app.app",
    "BulkResult": "snapshots",
    "Client": "client.client",
    "DataEvent": "features.streams.values",
    "EndEvent": "features.streams.values",
    "FailedAttempt": "info",
    "Inspector": "inspector.inspector",
    "KeyInfo": "snapshots",
    "Limit": "features.limits.declaration",
    "Outcome": "info",
    "Page": "snapshots",
    "Progress": "info",
    "QueueInfo": "snapshots",
    "RetryEvent": "features.streams.values",
    "Schedule": "features.schedules.declaration",
    "Scheduler": "features.schedules.scheduler",
    "Selection": "model.task_actions",
    "SetAsideSignal": "features.workflows.timeline",
    "Stage": "features.workflows.timeline",
    "StepInfo": "features.workflows.timeline",
    "StreamEvent": "features.streams.values",
    "Task": "model.task",
    "TaskContext": "app.context",
    "TaskFilter": "model.task_filter",
    "TaskFunction": "app.function",
    "TaskHandle": "client.handle",
    "TaskInfo": "info",
    "TaskOptions": "model.options",
    "TaskState": "info",
    "Timeline": "features.workflows.timeline",
    "Unique": "model.unique",
    "WaitReason": "info",
    "Watcher": "features.workflows.timeline",
    "Worker": "worker.worker",
    "asynq_back_off": "worker.execution.outcomes",
    "current": "app.context",
}

__all__ = [
    "App",
    "BulkResult",
    "Client",
    "ConflictError",
    "CursorExpiredError",
    "DataEvent",
    "DuplicateTaskError",
    "EndEvent",
    "FailedAttempt",
    "HandlerNotFoundError",
    "Inspector",
    "KeyChangedError",
    "KeyInfo",
    "LeaseExpiredError",
    "Limit",
    "LimitNotFoundError",
    "Outcome",
    "OutcomeUnknownError",
    "Page",
    "PayloadError",
    "Progress",
    "QueueInfo",
    "QueueNotEmptyError",
    "QueueNotFoundError",
    "ResultTimeoutError",
    "RetryEvent",
    "RevokeTask",
    "RunCleanedUpError",
    "RunHeldError",
    "Schedule",
    "ScheduleNotFoundError",
    "Scheduler",
    "Selection",
    "ServerNotFoundError",
    "SetAsideSignal",
    "SkipRetry",
    "Snooze",
    "SoloqError",
    "Stage",
    "StepInfo",
    "StoreError",
    "StoreFullError",
    "StoreUnavailableError",
    "StreamEvent",
    "Task",
    "TaskCancelledError",
    "TaskContext",
    "TaskFailedError",
    "TaskFilter",
    "TaskFunction",
    "TaskHandle",
    "TaskIDConflictError",
    "TaskInfo",
    "TaskLostError",
    "TaskNotFoundError",
    "TaskOptions",
    "TaskState",
    "TaskStateError",
    "TaskTimeoutError",
    "Timeline",
    "UndoFailedError",
    "Unique",
    "UsageError",
    "WaitReason",
    "Watcher",
    "Worker",
    "asynq_back_off",
    "current",
    "flow",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "flow":
            return import_module("soloq.flow")
        if name not in _HOMES:
            if hint := import_module("soloq.model.celery_names").IMPORTS.get(name):
                # `from soloq import ...` would hide an AttributeError's text.
                raise ImportError(f"soloq has no {name}, which is Celery's. {hint}")
            raise AttributeError(f"module 'soloq' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"soloq.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
