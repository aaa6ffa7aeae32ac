"""The backend for django.tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.tasks import Task as DjangoTask
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

from soloq.app.arguments.keys import without_fields
from soloq.app.targets import type_of, without_arguments
from soloq.client.handle import TaskHandle
from soloq.contrib.django.calls import (
    TYPE_PREFIX,
    TaskWithOptions,
    check_declared,
    find_task,
    signature_of,
    spelling_of,
    undated,
)
from soloq.contrib.django.project import BackendWithApp, app_for, backend_of, making_app, options_for
from soloq.contrib.django.results import Record, return_value_of, stored_result, task_result
from soloq.contrib.django.routes import DjangoRoutes
from soloq.contrib.django.running import Runner
from soloq.features.workflows.step import Step, new_step, step_of
from soloq.info import Outcome
from soloq.model.options import Options
from soloq.model.task import Task
from soloq.store.connection.operation import Operation
from soloq.store.operations import maintenance, tasks

# Django's contract has results, and no retries: a task that raises has failed.
_DJANGO_DEFAULTS = Options(retention=86400, max_retry=0)


class Backend(BaseTaskBackend, BackendWithApp):
    """The backend for django.tasks.

    Its OPTIONS are arguments of `soloq.App`. They override those in the setting SOLOQ.
    """

    task_class = TaskWithOptions
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        with making_app:
            self.app = app_for(alias, self.options)
            if not isinstance(self.app.routes, DjangoRoutes):
                runner = Runner(type(self), alias, self.app.client)
                self.app.routes = DjangoRoutes(self.app, runner)
                self.app.handler(TYPE_PREFIX + "*")(runner.run)
                self.app.on_archive(runner.on_archive)
        self._defaults = _DJANGO_DEFAULTS.updated(options_for(alias, self.options).get("defaults") or {})

    def validate_task(self, task: DjangoTask) -> None:
        """Check a task's definition, and register its limits."""
        super().validate_task(task)
        # A worker must know its limits from the start, and a mistake in one should show at the import.
        if limit := getattr(task, "worker_options", {}).get("limit"):
            self.app.limits.add(limit, type_of(task), signature_of(task).names)
            cast(DjangoRoutes, self.app.routes).with_limits.add(type_of(task))

    def prepare(self, task: DjangoTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Task:
        """Build the soloq task for a call of a Django task."""
        self.validate_task(task)
        check_declared(task)
        options = self._defaults.updated({**getattr(task, "options", {}), "queue": task.queue_name})
        if task.priority:
            options = options.updated({"priority": int(task.priority)})
        if (at := task.run_after) is not None:
            options = options.updated({"at": at if timezone.is_aware(at) else timezone.make_aware(at)})
        return signature_of(task).task(args, kwargs, options)

    def announce(self, task: DjangoTask, prepared: Task, handle: TaskHandle[Any]) -> TaskResult:
        """Return the TaskResult of an enqueue, and send `task_enqueued` unless it was refused."""
        result = task_result(task, handle.id, prepared, TaskResultStatus.READY, Record())
        if handle.outcome in (Outcome.CREATED, Outcome.REPLACED):
            task_enqueued.send(type(self), task_result=result)
        return result

    def enqueue(self, task: DjangoTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TaskResult:
        """Enqueue a call. Django's `Task.enqueue` calls this."""
        prepared = self.prepare(task, args, kwargs)
        return self.announce(task, prepared, self.app.client.enqueue(prepared))

    async def aenqueue(self, task: DjangoTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TaskResult:
        """Like `enqueue`, for async code."""
        prepared = self.prepare(task, args, kwargs)
        handle = await self.app.client.aenqueue(prepared)
        # Receivers of Django's signals may use the database.
        return await sync_to_async(self.announce)(task, prepared, handle)

    def get_result(self, result_id: str) -> TaskResult:
        """Find a task by id in any queue, and return its TaskResult."""
        return self.app.client.store.run(self._find(result_id))

    async def aget_result(self, result_id: str) -> TaskResult:
        """Like `get_result`, for async code."""
        return await self.app.client.store.arun(self._find(result_id))

    def _find(self, result_id: str) -> Operation[TaskResult]:
        store = self.app.client.store
        for queue in sorted(self.queues) or (yield from maintenance.queue_names(store)):
            info = yield from tasks.describe(store, queue, str(result_id).encode(errors="replace").decode())
            if info is not None and info.type.startswith(TYPE_PREFIX):
                task = find_task(info.type).using(
                    backend=self.alias, queue_name=queue, priority=info.priority
                )
                return stored_result(task, info)
        raise TaskResultDoesNotExist(result_id)


@step_of.register(DjangoTask)
def _as_a_step(task: DjangoTask, /, *args: Any, **kwargs: Any) -> Step[Any]:
    prepared = _prepared(task, args, kwargs)
    defaults = spelling_of(prepared.headers).defaults or ()
    spelt, canonical = signature_of(task).key_forms(prepared.payload, None)
    return new_step(prepared, without_fields(spelt, defaults), return_value_of, task.func, canonical)


@without_arguments.register(DjangoTask)
def _for_a_schedule(task: DjangoTask) -> Task:
    return undated(_prepared(task, (), {}))


def _prepared(task: DjangoTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Task:
    if (backend := backend_of(task.backend)) is None:
        raise ImproperlyConfigured(
            f"set TASKS[{task.backend!r}]['BACKEND'] to 'soloq.contrib.django.Backend'"
        )
    prepared: Task = backend.prepare(task, args, kwargs)
    return prepared
