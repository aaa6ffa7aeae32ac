"""Run a Django task as a soloq handler, with Django's context and signals."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import format_exception
from typing import Any

from django.tasks import TaskContext, TaskResult, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from soloq.app.context import current
from soloq.client import Client
from soloq.contrib.django.calls import find_task
from soloq.contrib.django.results import Record, class_path, record_of, task_result
from soloq.errors import RevokeTask, SkipRetry, Snooze
from soloq.task import Task

_LONGEST_TRACEBACK = 16000
_MOST_ERRORS = 30


def run(sender: type, client: Client, task: Task) -> Record:
    attempt = current()
    earlier = record_of(client.handle(attempt.id, attempt.queue).info()) if attempt.retried else Record()
    with _Run(sender, task, earlier).running() as run:
        run.returned(run.django_task.call(*run.args, **run.kwargs))
    return run.record


async def arun(sender: type, client: Client, task: Task) -> Record:
    attempt = current()
    earlier = (
        record_of(await client.handle(attempt.id, attempt.queue).ainfo()) if attempt.retried else Record()
    )
    with _Run(sender, task, earlier).running() as run:
        run.returned(await run.django_task.acall(*run.args, **run.kwargs))
    return run.record


class _Run:
    def __init__(self, sender: type, task: Task, record: Record) -> None:
        self._sender = sender
        self._task = task
        self.django_task = find_task(task.type)
        self.record = record
        record.last_attempted_at = timezone.now()
        record.started_at = record.started_at or record.last_attempted_at
        record.worker_ids.append(f"{socket.gethostname()}:{os.getpid()}")
        self._started = self._result(TaskResultStatus.RUNNING)
        context = [TaskContext(task_result=self._started)] * self.django_task.takes_context
        self.args, self.kwargs = [*context, *self._started.args], self._started.kwargs

    def _result(self, status: TaskResultStatus) -> TaskResult:
        return task_result(self.django_task, current().id, self._task, status, self.record)

    def returned(self, value: Any) -> None:
        self.record.return_value = normalize_json(value)

    @contextmanager
    def running(self) -> Iterator[_Run]:
        attempt, record = current(), self.record
        attempt.write_result(record)
        task_started.send_robust(self._sender, task_result=self._started)
        try:
            yield self
        except (Snooze, RevokeTask):
            raise
        except BaseException as error:
            trace = "".join(format_exception(error))[-_LONGEST_TRACEBACK:].encode(errors="replace").decode()
            record.errors = [*record.errors, (class_path(type(error)), trace)][-_MOST_ERRORS:]
            record.finished_at = timezone.now()
            attempt.write_result(record)
            put_back = attempt.stopping and attempt.cancelled
            if not put_back and (attempt.retried >= attempt.max_retry or isinstance(error, SkipRetry)):
                task_finished.send_robust(self._sender, task_result=self._result(TaskResultStatus.FAILED))
            raise
        record.finished_at = timezone.now()
        if not attempt.cancelled:
            task_finished.send_robust(self._sender, task_result=self._result(TaskResultStatus.SUCCESSFUL))
