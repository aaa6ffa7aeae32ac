"""Store the fields of Django's TaskResult as the soloq task's result."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
from django.conf import settings
from django.tasks import Task as DjangoTask
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.json import normalize_json

from soloq.app.arguments.codec import Codec
from soloq.app.arguments.notes import Changed, Note
from soloq.contrib.django import internals
from soloq.contrib.django.calls import signature_of, spelling_of
from soloq.errors import PayloadError, SoloqError
from soloq.info import TaskInfo, TaskState
from soloq.model.task import Task

_UNTYPED = Codec(Any)
_STATUSES = {
    TaskState.ACTIVE: TaskResultStatus.RUNNING,
    TaskState.COMPLETED: TaskResultStatus.SUCCESSFUL,
    TaskState.ARCHIVED: TaskResultStatus.FAILED,
}


class Record(msgspec.Struct):
    started_at: datetime | None = None
    last_attempted_at: datetime | None = None
    finished_at: datetime | None = None
    worker_ids: list[str] = []
    errors: list[tuple[str, str]] = []
    return_value: Any = None
    return_note: Note | None = None
    """What JSON cannot say of the value: Django lets a dict have keys that are not strings."""

    def set_return_value(self, value: Any) -> None:
        self.return_value = normalize_json(value)
        # A value with no JSON form is reported when the record is stored.
        with suppress(PayloadError, Changed):
            self.return_note = _UNTYPED.write(self.return_value).note


def return_value_of(result: bytes) -> Any:
    return record_of(result).return_value


def record_of(result: bytes | None) -> Record:
    try:
        record = msgspec.json.decode(result or b"{}", type=Record)
    except msgspec.DecodeError:
        # The task has written a result of its own, which its end will replace.
        return Record()
    if record.return_note:
        record.return_value = _UNTYPED.restore(record.return_value, record.return_note)
    return record


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _local(moment: datetime | None) -> datetime | None:
    if moment is None or settings.USE_TZ or timezone.is_naive(moment):
        return moment
    return timezone.make_naive(moment)  # type: ignore[no-any-return]


def task_result(
    task: DjangoTask, id: str, stored: Task | TaskInfo, status: TaskResultStatus, record: Record
) -> TaskResult:
    spelling = spelling_of(stored.headers)
    args, kwargs = signature_of(task).arguments(stored.payload, spelling)
    finished = status in (TaskResultStatus.SUCCESSFUL, TaskResultStatus.FAILED)
    result = TaskResult(
        task=task,
        id=id,
        status=status,
        enqueued_at=spelling.enqueued_at or _local(getattr(stored, "scheduled_for", None)),
        started_at=record.started_at,
        finished_at=_local(record.finished_at) if finished else None,
        last_attempted_at=record.last_attempted_at,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[TaskError(exception_class_path=path, traceback=text) for path, text in record.errors],
        worker_ids=list(record.worker_ids),
    )
    internals.set_return_value(result, record.return_value)
    return result


def unrecorded_error(info: TaskInfo) -> tuple[str, str]:
    """A crash, a timeout or a cancel gives an attempt no chance to record its end."""
    reason = "\n".join(filter(None, [info.why_archived, info.traceback]))
    return class_path(SoloqError), reason


def stored_result(task: DjangoTask, info: TaskInfo) -> TaskResult:
    record = record_of(info.result)
    if info.state is TaskState.ARCHIVED and record.finished_at is None:
        record.errors.append(unrecorded_error(info))
        record.finished_at = info.ended_at
    return task_result(task, info.id, info, _STATUSES.get(info.state, TaskResultStatus.READY), record)
