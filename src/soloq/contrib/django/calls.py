"""A call of a Django task, to and from a soloq task."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import cache
from typing import Any, Unpack

import msgspec
from django.tasks import Task as DjangoTask
from django.utils import timezone
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

from soloq.app.app import App
from soloq.app.arguments import Arguments, parameters_of
from soloq.app.arguments.shape import Shape
from soloq.app.routes import RetryDelay, RetryOn, checked_retry_delay, checked_retry_on
from soloq.app.targets import type_of
from soloq.errors import HandlerNotFoundError, PayloadError, UsageError
from soloq.features.limits.declaration import Limit
from soloq.model import validation
from soloq.model.options import DEFAULTS, Options, TaskOptions
from soloq.model.task import Task, trusted_task
from soloq.model.unique import Unique

TYPE_PREFIX = "django:"
_HEADER = "django-call"


_DJANGO_FIELDS = {each.name for each in fields(DjangoTask)}
_WORKER_OPTIONS = inspect.signature(App.handler).parameters.keys() - {"self", "type", "payload", "queue"}
"""Such as limit= and retry_delay=. A worker reads them from the task's definition, not from a call."""


def _split(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Checked options: those of a call, and those for workers."""
    for ours, theirs in ("queue", "queue_name"), ("at", "run_after"):
        if ours in given:
            raise UsageError(f"a Django task takes {theirs}= in place of {ours}=")
    options = {name: value for name, value in given.items() if name not in _WORKER_OPTIONS}
    DEFAULTS.updated(options)
    checked_retry_delay(given.get("retry_delay"))
    checked_retry_on(given.get("retry_on"))
    return options, {name: value for name, value in given.items() if name in _WORKER_OPTIONS}


@dataclass(frozen=True, slots=True, kw_only=True, init=False)
class TaskWithOptions(DjangoTask):
    """Takes soloq's options as further keywords, which is how Django 6.1's `@task` passes them."""

    options: Mapping[str, Any] = field(compare=False)
    worker_options: Mapping[str, Any] = field(compare=False)

    def __init__(
        self,
        *,
        options: Mapping[str, Any] | None = None,
        worker_options: Mapping[str, Any] | None = None,
        **given: Any,
    ) -> None:
        djangos = {name: given.pop(name) for name in _DJANGO_FIELDS & given.keys()}
        more, more_for_workers = _split(given) if given else ({}, {})
        object.__setattr__(self, "options", {**(options or {}), **more})
        object.__setattr__(self, "worker_options", {**(worker_options or {}), **more_for_workers})
        DjangoTask.__init__(self, **djangos)
        if isinstance(unique := more.get("unique"), Unique):
            signature_of(self).check_key(unique)


def with_options(
    *,
    limit: Limit | Sequence[Limit] | None = None,
    retry_delay: RetryDelay | None = None,
    retry_on: RetryOn | None = None,
    **options: Unpack[TaskOptions],
) -> Callable[[DjangoTask], DjangoTask]:
    """Give a Django task soloq's options: as a decorator above `@task`, or on a task for one call.

    Other backends, such as Django's own for tests, take no notice of them.

    Args:
        limit: As for `@app.task`. Workers apply it, so it belongs on the task's definition.
        retry_delay: As for `@app.task`. It also belongs on the definition.
        retry_on: As for `@app.task`. It needs a `max_retry`, which is 0 for a Django task.
        **options: Any task option but `queue` and `at`, for which Django has its own.
    """
    for_workers = {"limit": limit, "retry_delay": retry_delay, "retry_on": retry_on}
    given: dict[str, Any] = {
        **options,
        **{name: value for name, value in for_workers.items() if value is not None},
    }
    _split(given)

    def apply(task: DjangoTask) -> DjangoTask:
        if not isinstance(task, DjangoTask):
            raise UsageError(f"with_options goes above @task, not on {validation.brief(task)}")
        kept = _DJANGO_FIELDS | (
            {"options", "worker_options"} if isinstance(task, TaskWithOptions) else set()
        )
        return TaskWithOptions(**{name: getattr(task, name) for name in kept} | given)

    return apply


def check_declared(task: DjangoTask) -> None:
    """Refuse a worker's option that was given for one call, since no worker would ever see it."""
    if given := getattr(task, "worker_options", None):
        declared = getattr(find_task(type_of(task)), "worker_options", {})
        for name in given:
            # By its text, as a task that was pickled has a copy of its Limit.
            if repr(given[name]) != repr(declared.get(name)):
                raise UsageError(
                    f"workers apply {name}=, so it cannot change for one call: "
                    f"put it on the definition of {task.module_path}"
                )


@type_of.register(DjangoTask)
def _type_of_django_task(task: DjangoTask) -> str:
    return f"{TYPE_PREFIX}{task.module_path}"


def find_task(type: str) -> DjangoTask:
    try:
        task = import_string(type.removeprefix(TYPE_PREFIX))
    except ImportError as error:
        raise HandlerNotFoundError(f"cannot import the Django task of type {type!r}: {error}") from error
    if not isinstance(task, DjangoTask):
        raise HandlerNotFoundError(f"type {type!r} does not name a Django task")
    return task


class Spelling(msgspec.Struct, omit_defaults=True):
    """A call's `Shape` and its time. Unlike soloq's own header, a TaskInfo shows it."""

    positional: int = 0
    keywords: tuple[str, ...] | None = None
    enqueued_at: datetime | None = None
    defaults: tuple[str, ...] | None = None
    notes: dict[str, Any] = {}
    crc: int = 0


def spelling_of(headers: Mapping[str, str]) -> Spelling:
    return msgspec.json.decode(headers.get(_HEADER, "{}"), type=Spelling)


def undated(task: Task) -> Task:
    """For a schedule, which enqueues one call again and again."""
    spelling = msgspec.structs.replace(spelling_of(task.headers), enqueued_at=None)
    return task.using(headers={**task.headers, _HEADER: msgspec.json.encode(spelling).decode()})


def _untyped(parameter: inspect.Parameter) -> inspect.Parameter:
    """Django passes JSON's own types whatever the annotation says, and so it would a default."""
    default = parameter.default
    with suppress(TypeError, ValueError):
        default = json.loads(json.dumps(normalize_json(default)))
    return parameter.replace(annotation=parameter.empty, default=default)


class Signature:
    """The payload is one JSON object keyed by parameter name, as for soloq's own task functions."""

    payload_is_key = False

    def __init__(self, function: Callable[..., Any], takes_context: bool) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        self.first_type = TYPE_PREFIX + self._name
        parameters = list(map(_untyped, parameters_of(function).values()))[takes_context:]
        self.names = [parameter.name for parameter in parameters]
        self._optional = {
            parameter.name for parameter in parameters if parameter.default is not parameter.empty
        }
        self._arguments = Arguments(self._name, function, parameters)

    def task(self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options) -> Task:
        try:
            call = normalize_json(args), normalize_json(kwargs)
            payload, shape = self._arguments.writer.write_in_full(*call, plain_payload=True)
        except (TypeError, ValueError) as error:
            raise ArgumentsError(f"the arguments do not fit {self._name}: {error}") from None
        except PayloadError as error:
            raise ArgumentsError(str(error)) from None
        spelling = Spelling(len(args), tuple(kwargs), timezone.now(), shape.defaults, shape.notes, shape.crc)
        headers = {**(options.headers or {}), _HEADER: msgspec.json.encode(spelling).decode()}
        return trusted_task(self.first_type, payload, msgspec.structs.replace(options, headers=headers), self)

    def arguments(self, payload: bytes, spelling: Spelling) -> tuple[list[Any], dict[str, Any]]:
        """As they were written, so that the function's own defaults apply."""
        keywords, defaults = spelling.keywords or (), spelling.defaults
        if defaults is None:
            # Format 1 does not list them. With no header at all, every field counts as passed.
            rest = () if spelling.keywords is None else self.names[spelling.positional :]
            defaults = tuple(name for name in rest if name in self._optional and name not in keywords)
        shape = Shape(spelling.positional, keywords, defaults, spelling.notes, spelling.crc)
        return self._arguments.reader.read_call(payload, shape)

    def check_key(self, unique: Unique) -> None:
        unique.check_fits(f"task {self._name!r}", self.names)

    def key_forms(self, payload: bytes, by: Collection[str] | None) -> tuple[bytes, bytes]:
        return self._arguments.keys.of(payload, by)

    def read_arguments(self, payload: bytes, shape: str | None = None) -> Mapping[str, Any]:
        return self._arguments.reader.read(payload)

    def read_result(self, result: bytes) -> Any:
        return result


class ArgumentsError(PayloadError, TypeError):
    """Django's own backends raise TypeError for arguments that JSON cannot hold."""


_signature = cache(Signature)


def signature_of(task: DjangoTask) -> Signature:
    return _signature(task.func, task.takes_context)
