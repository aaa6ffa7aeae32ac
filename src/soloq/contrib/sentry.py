"""Report failed tasks to Sentry, with a scope and a trace for each attempt and monitors for schedules."""

from __future__ import annotations

import asyncio
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC
from functools import lru_cache, partial
from hashlib import sha256
from math import ceil
from time import monotonic
from typing import Any, cast

import sentry_sdk
from sentry_sdk.crons import capture_checkin
from sentry_sdk.scope import add_global_event_processor, use_isolation_scope, use_scope
from sentry_sdk.utils import event_from_exception

from soloq.app.app import App
from soloq.app.context import CURRENT, current
from soloq.app.middleware import AsyncMiddleware, CallNext
from soloq.app.routes import Route
from soloq.client.client import Client
from soloq.client.prepare import Batch
from soloq.contrib.crontab import plain_crontab
from soloq.errors import RevokeTask, SkipRetry, Snooze, TaskCancelledError
from soloq.features.schedules import cron
from soloq.features.schedules.declaration import Schedule
from soloq.model.task import Task
from soloq.store.messages import DEFAULT_TIMEOUT
from soloq.worker.execution.attempt import Attempt
from soloq.worker.execution.failure_log import log_fields
from soloq.worker.execution.outcomes import EndAttempt
from soloq.worker.service import Service

__all__ = ["instrument"]

_sdk: Any = sentry_sdk
# Version 3 dropped transactions, and renamed what a span takes.
_HAS_TRANSACTIONS = hasattr(sentry_sdk, "start_transaction")
_ORIGIN = "auto.queue.soloq"
_MONITOR_HEADER = "sentry-monitor"
_LONGEST_SLUG = 50
_CONTROL = (RevokeTask, SkipRetry, Snooze, EndAttempt)
# In an error's `vars`: True once it has had its event, and False if it is not to have one.
_REPORTED = "_soloq_reported"
# In an attempt's `vars`.
_SCOPES = "sentry_scopes"
_CHECK_IN = "sentry_check_in"


def instrument(target: App | Client, *, monitors: bool | Callable[[Schedule], bool] = True) -> None:
    """Connect an app, or a client that only enqueues, to Sentry. A second call changes nothing.

    Call `sentry_sdk.init` yourself, before or after.

    Args:
        target: Call this where it is made, so that producers and workers both run it.
        monitors: Which schedules check in to a Sentry monitor. True means those of `app.schedule`, and not
            those of providers, which may be thousands: Sentry charges for each. A function chooses among all.
    """
    client = target.client if isinstance(target, App) else target
    if not vars(client).get("sentry_hooked"):
        vars(client)["sentry_hooked"] = True
        client.around_enqueue(_publishing)
    if not isinstance(target, App) or _SentryService in target.services:
        return

    def is_monitored(schedule: Schedule) -> bool:
        if callable(monitors):
            return monitors(schedule)
        return monitors and schedule.name in target.schedules.by_name

    target.around_enqueue(partial(_naming_monitor, is_monitored))
    target.schedules.pause_listeners.append(partial(_check_in_paused, is_monitored))
    target.services.append(_SentryService)
    target.error_reporters.append(_Reporter())
    target.on_archive(_report_archived)


@contextmanager
def _span(
    op: str, name: str, data: Mapping[str, Any], sent_in: Mapping[str, str] | None = None
) -> Iterator[None]:
    """A child of the current span, or with `sent_in`, a root that continues the trace in those headers."""
    data = {"messaging.system": "soloq", **data}
    if not _HAS_TRANSACTIONS:
        attributes = {"sentry.op": op, "sentry.origin": _ORIGIN, **data}
        if sent_in is None:
            span = _sdk.start_span(name=name, attributes=attributes)
        else:
            _sdk.new_trace()
            _sdk.continue_trace(dict(sent_in))
            span = _sdk.start_span(name=name, attributes=attributes, parent_span=None)
    else:
        if sent_in is None:
            span = _sdk.start_span(op=op, name=name, origin=_ORIGIN)
        else:
            _sdk.get_isolation_scope().set_new_propagation_context()
            root = _sdk.continue_trace(dict(sent_in), op=op, name=name, source="task", origin=_ORIGIN)
            span = _sdk.start_transaction(root)
        span.set_status("ok")
        for key, value in data.items():
            span.set_data(key, value)
    with span:
        yield


def _publishing(batch: Batch) -> Iterator[None]:
    # A worker's own trace lasts as long as its process, so a tick or an aggregate starts a new one.
    if batch.schedule is not None or batch.group is not None or not sentry_sdk.get_client().is_active():
        yield
        return
    first = batch.tasks[0]
    data = {
        "messaging.destination.name": first.options.queue,
        "messaging.batch.message_count": len(batch.tasks),
    }
    with _span("queue.publish", first.type, data) if sentry_sdk.get_current_span() else nullcontext():
        trace = dict(sentry_sdk.get_current_scope().iter_trace_propagation_headers())
        batch.tasks = [task.using(headers=_with_trace(task.headers, trace)) for task in batch.tasks]
        yield


def _with_trace(headers: Mapping[str, str], trace: Mapping[str, str]) -> Mapping[str, str]:
    """A trace that the caller put into the headers stands. OpenTelemetry writes to `baggage` too."""
    if "sentry-trace" in headers:
        return headers
    baggage = ",".join(filter(None, [headers.get("baggage"), trace.get("baggage")]))
    return {**headers, **trace, **({"baggage": baggage} if baggage else {})}


def _naming_monitor(is_monitored: Callable[[Schedule], bool], batch: Batch) -> Iterator[None]:
    """The tick carries its monitor, as the worker that runs it may not know the schedule."""
    schedule = batch.schedule
    if schedule is not None and is_monitored(schedule) and (config := _monitor_config(schedule)):
        task, monitor = batch.tasks[0], json.dumps([_slug(schedule.name), config])
        batch.tasks[0] = task.using(headers={**task.headers, _MONITOR_HEADER: monitor})
    yield


def _check_in_paused(is_monitored: Callable[[Schedule], bool], schedule: Schedule) -> None:
    """The SDK cannot mute a monitor, and Sentry would report each tick of a pause as missed."""
    if is_monitored(schedule) and (config := _monitor_config(schedule)):
        capture_checkin(_slug(schedule.name), status="ok", duration=0, monitor_config=cast(Any, config))


def _slug(name: str) -> str:
    slug = re.sub("[^a-z0-9_]+", "-", name.lower()).strip("-")
    if slug == name and len(slug) <= _LONGEST_SLUG and not slug.isdigit():
        return slug
    return f"{slug[: _LONGEST_SLUG - 9]}-{sha256(name.encode()).hexdigest()[:8]}".lstrip("-")


def _monitor_config(schedule: Schedule) -> dict[str, Any] | None:
    """None, with a warning, if Sentry cannot express the schedule."""
    options = schedule.task.options
    try:
        timing = _timing_config(schedule)
    except ValueError as error:
        _warn_once(f"Schedule {schedule.name!r} has no Sentry monitor, because {error}.")
        return None
    return {
        "checkin_margin": 5 + ceil((options.delay + schedule.offset) / 60),
        "max_runtime": ceil((options.timeout or DEFAULT_TIMEOUT) / 60) + 1,
        **timing,
    }


def _timing_config(schedule: Schedule) -> dict[str, Any]:
    timing = cron.parse(schedule.spec, schedule.tz or UTC)
    if isinstance(timing, cron.Every):
        minutes, rest = divmod(timing.period, 60_000)
        if rest:
            raise ValueError("Sentry's intervals are whole minutes")
        return {"schedule": {"type": "interval", "value": minutes, "unit": "minute"}}
    if not (zone := "UTC" if schedule.tz in (None, UTC) else getattr(schedule.tz, "key", None)):
        raise ValueError("Sentry needs a time zone with an IANA name")
    return {"schedule": {"type": "crontab", "value": plain_crontab(schedule.spec, timing)}, "timezone": zone}


@lru_cache(1000)
def _warn_once(text: str) -> None:
    logging.getLogger("soloq.sentry").warning(text)


def _describe(scope: sentry_sdk.Scope, attempt: Attempt) -> None:
    scope.clear_breadcrumbs()
    scope.set_tag("soloq.task_id", attempt.id)
    scope.set_tag("soloq.task_type", attempt.type)
    scope.set_tag("soloq.queue", attempt.queue)
    scope.set_context("soloq", log_fields(attempt) | {"max_retry": attempt.max_retry})


async def _in_own_scope(task: Task, call_next: CallNext) -> Any:
    attempt = cast(Attempt, current())
    data = {
        "messaging.destination.name": attempt.queue,
        "messaging.message.id": attempt.id,
        "messaging.message.retry.count": attempt.retried,
        "messaging.message.body.size": len(task.payload),
    }
    with sentry_sdk.isolation_scope() as scope:
        _describe(scope, attempt)
        vars(attempt)[_SCOPES] = scope, sentry_sdk.get_current_scope()
        with _span("queue.process", task.type, data, task.headers):
            sentry_sdk.get_current_scope().set_transaction_name(task.type, "task")
            _start_check_in(attempt, task)
            try:
                return await call_next(task)
            except _CONTROL as raised:
                control = raised  # Raised outside the span, which would count it as an error.
    raise control


def _start_check_in(attempt: Attempt, task: Task) -> None:
    if attempt.scheduled_for is not None and (monitor := task.headers.get(_MONITOR_HEADER)):
        slug, config = json.loads(monitor)
        id = capture_checkin(slug, status="in_progress", monitor_config=config)
        vars(attempt)[_CHECK_IN] = partial(capture_checkin, slug, id, monitor_config=config), monotonic()


@contextmanager
def _scope_of(attempt: Attempt) -> Iterator[None]:
    """The scope that its handler had, or a new one if no handler ran."""
    if scopes := vars(attempt).get(_SCOPES):
        with use_isolation_scope(scopes[0]), use_scope(scopes[1]):
            yield
    else:
        with sentry_sdk.isolation_scope() as scope:
            _describe(scope, attempt)
            yield


def _is_a_fault(error: BaseException) -> bool:
    """`raise SkipRetry from error` is one, and a bare SkipRetry is not."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_a_fault, error.exceptions))
    if isinstance(error, _CONTROL):
        return error.__cause__ is not None and not isinstance(error.__cause__, _CONTROL)
    return not isinstance(error, TaskCancelledError)


def _capture(attempt: Attempt, error: BaseException, *, will_retry: bool) -> None:
    if _is_a_fault(error) and sentry_sdk.get_client().is_active():
        with _scope_of(attempt):
            event, hint = event_from_exception(error, mechanism={"type": "soloq", "handled": False})
            event["tags"] = {"soloq.will_retry": str(will_retry).lower()}
            sentry_sdk.capture_event(event, hint=hint)
    vars(error).setdefault(_REPORTED, False)


class _Reporter:
    def report(self, attempt: Attempt, /) -> None:
        assert attempt.error is not None and attempt.outcome is not None
        will_retry = attempt.outcome.kind == "retry"
        # One that spends no retry is not a failure, by the app's is_failure.
        if not will_retry or attempt.outcome.spends_retry:
            _capture(attempt, attempt.error, will_retry=will_retry)

    def flush(self, timeout: float, /) -> None:
        sentry_sdk.flush(timeout)


async def _report_archived(task: Task, error: BaseException) -> None:
    """For a task that was archived with no failed attempt here, as after its last worker crashed."""
    if _REPORTED not in vars(error):
        _capture(cast(Attempt, current()), error, will_retry=False)


@add_global_event_processor
def _drop_repeats(event: Any, hint: Any) -> Any:
    """An error may be logged, captured by a hook and reported here. SDK 2 would send it each time."""
    error, record = (hint.get("exc_info") or (None, None))[1], hint.get("log_record")
    if error is None:
        return event
    reported = vars(error).get(_REPORTED)
    if reported or (reported is False and record is not None):
        return None
    if CURRENT.get(None) is not None or _is_ours(event) or (record and record.name == "soloq.worker"):
        vars(error)[_REPORTED] = True
    return event


def _is_ours(event: Any) -> bool:
    return "soloq.will_retry" in (event.get("tags") or {})


class _SentryService(Service):
    def gates(self, route: Route) -> Sequence[AsyncMiddleware]:
        return [_in_own_scope]

    def on_attempt_ended(self, attempt: Attempt) -> None:
        if check_in := vars(attempt).pop(_CHECK_IN, None):
            finish, started = check_in
            with _scope_of(attempt):
                finish("ok" if attempt.error is None else "error", monotonic() - started)

    async def close(self) -> None:
        await asyncio.to_thread(sentry_sdk.flush)
