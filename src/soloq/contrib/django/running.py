"""Run a Django task as a soloq handler, with Django's context and signals."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from traceback import format_exception
from typing import cast

from asgiref.sync import sync_to_async
from django.tasks import Task as DjangoTask
from django.tasks import TaskContext, TaskResult, TaskResultStatus
from django.tasks.exceptions import InvalidTask
from django.tasks.signals import task_finished, task_started
from django.utils import timezone

from soloq.app.arguments import UnfitPayloadError
from soloq.app.context import current
from soloq.client.client import Client
from soloq.contrib.django.calls import TYPE_PREFIX, find_task
from soloq.contrib.django.results import (
    Record,
    class_path,
    record_of,
    stored_result,
    task_result,
    unrecorded_error,
)
from soloq.errors import HandlerNotFoundError, RevokeTask, Snooze, TaskNotFoundError
from soloq.info import TaskInfo
from soloq.model.task import Task
from soloq.worker.execution.attempt import Attempt

_LONGEST_TRACEBACK = 16000
_MOST_ERRORS = 30


@dataclass(frozen=True)
class Runner:
    """The handlers and the archive hook of one backend."""

    sender: type
    alias: str
    client: Client

    def run(self, task: Task) -> Record:
        run = self._start(task)
        with run.recording():
            run.record.set_return_value(run.django_task.call(*run.args, **run.kwargs))
        self._succeed(run)
        return run.record

    async def arun(self, task: Task) -> Record:
        # Receivers of Django's signals may use the database, which they cannot on the event loop.
        run: _Run = await sync_to_async(self._start)(task)
        with run.recording():
            run.record.set_return_value(await run.django_task.acall(*run.args, **run.kwargs))
        await sync_to_async(self._succeed)(run)
        return run.record

    def on_archive(self, task: Task, error: BaseException) -> None:
        """A task has failed once it is archived: after a crash, a timeout or a cancel too."""
        if not task.type.startswith(TYPE_PREFIX):
            return
        # There is no TaskResult for a task that this code cannot read, or whose record is gone.
        with suppress(HandlerNotFoundError, UnfitPayloadError, TaskNotFoundError):
            result = stored_result(self._find(task), self._info())
            trace = error.__traceback__
            try:
                raise error
            except BaseException:
                # Django's own receiver logs the exception that is being handled.
                error.__traceback__ = trace
                task_finished.send_robust(self.sender, task_result=result)

    def _info(self) -> TaskInfo:
        return self.client.handle(current().id, current().queue).info()

    def _earlier(self) -> Record:
        info = self._info()
        record = record_of(info.result)
        if len(record.errors) < min(info.retried, _MOST_ERRORS) and record.finished_at is None:
            record.errors.append(unrecorded_error(info))
        return record

    def _find(self, task: Task) -> DjangoTask:
        found, queue, priority = find_task(task.type), current().queue, current().priority
        if (found.backend, found.queue_name, found.priority) == (self.alias, queue, priority):
            return found
        try:
            return found.using(backend=self.alias, queue_name=queue, priority=priority)
        except InvalidTask:
            # The queue has left QUEUES, and its last tasks must still run.
            return found

    def _start(self, task: Task) -> _Run:
        attempt = current()
        run = _Run(self._find(task), task, self._earlier() if attempt.retried else Record())
        attempt.write_result(run.record)
        task_started.send_robust(self.sender, task_result=run.started)
        return run

    def _succeed(self, run: _Run) -> None:
        # Not `cancelled`: reading that would turn a late success into a timeout.
        if cast(Attempt, current()).may_succeed:
            task_finished.send_robust(self.sender, task_result=run.result(TaskResultStatus.SUCCESSFUL))


class _Run:
    def __init__(self, django_task: DjangoTask, task: Task, record: Record) -> None:
        self._task = task
        self.django_task = django_task
        self.record = record
        record.last_attempted_at = timezone.now()
        record.started_at = record.started_at or record.last_attempted_at
        record.finished_at = None
        record.worker_ids.append(f"{socket.gethostname()}:{os.getpid()}")
        self.started = self.result(TaskResultStatus.RUNNING)
        context = [TaskContext(task_result=self.started)] * django_task.takes_context
        self.args, self.kwargs = [*context, *self.started.args], self.started.kwargs

    def result(self, status: TaskResultStatus) -> TaskResult:
        return task_result(self.django_task, current().id, self._task, status, self.record)

    @contextmanager
    def recording(self) -> Iterator[None]:
        attempt, record = current(), self.record
        try:
            yield
        except (Snooze, RevokeTask):
            raise
        except BaseException as error:
            # For an attempt that was told to stop, the store has the true reason.
            if not attempt.cancelled:
                trace = "".join(format_exception(error))[-_LONGEST_TRACEBACK:].encode(errors="replace")
                record.errors = [*record.errors, (class_path(type(error)), trace.decode())][-_MOST_ERRORS:]
                record.finished_at = timezone.now()
                attempt.write_result(record)
            raise
        record.finished_at = timezone.now()
