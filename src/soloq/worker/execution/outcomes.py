"""Decide what becomes of a task, from how its attempt went."""

from __future__ import annotations

import logging
import os
import random
import socket
from typing import Any, TypeVar

from soloq.app.app import App
from soloq.app.arguments import UnfitPayloadError
from soloq.errors import (
    HandlerNotFoundError,
    LeaseExpiredError,
    PayloadError,
    RevokeTask,
    RunHeldError,
    SkipRetry,
    Snooze,
    TaskCancelledError,
    TaskTimeoutError,
    UsageError,
)
from soloq.model import validation
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.constants import PIN, UNREADABLE_TYPE
from soloq.store.messages import deadline_of
from soloq.store.operations.enqueue import milliseconds
from soloq.worker.execution.attempt import Attempt, Stop
from soloq.worker.execution.tracebacks import summary_of, traceback_of

log = logging.getLogger("soloq.worker")

_CONTROL = RevokeTask, SkipRetry, Snooze
_HOST = socket.gethostname().replace(" ", "-")

E = TypeVar("E", bound=BaseException)


class EndAttempt(Exception):
    """A service's gate raises this to settle its attempt with `outcome`. It does not count as a failure."""

    def __init__(self, outcome: AttemptOutcome) -> None:
        self.outcome = outcome


def asynq_back_off(retried: int, error: BaseException | None = None) -> float:
    """The default `retry_delay`: Asynq's growing back-off with jitter, in seconds.

    Args:
        retried: How many retries the task has used.
        error: The error of the attempt. It does not affect the delay.
    """
    return min(retried**4 + 15 + random.randrange(30) * (retried + 1), validation.LONGEST_DURATION)


def unreadable_error() -> UnfitPayloadError:
    return UnfitPayloadError("the stored message is unreadable; it is kept in the field unreadable_msg")


def start_error(attempt: Attempt) -> BaseException | None:
    """Why the handler must not be called at all."""
    if attempt.message.type == UNREADABLE_TYPE:
        return unreadable_error()
    if attempt.ends_at <= attempt.claim.local_time:
        return TaskTimeoutError("the task's deadline passed before it could start")
    return None


def conclude(app: App, attempt: Attempt, value: Any, error: BaseException | None) -> None:
    """Set `attempt.outcome`, and `attempt.error` if it failed."""
    if attempt.saw_stop:
        attempt.stop_if_timed_out()
    attempt.ended = True
    if attempt.stop is not None and not (attempt.may_succeed and _is_deliberate(error)):
        outcome = _after_stop(app, attempt, attempt.stop, error)
    elif error is not None:
        outcome = _after_error(app, attempt, error)
    elif attempt.run is not None and attempt.run.outcome is not None:
        outcome, attempt.value = attempt.run.outcome, value
    elif (retention := attempt.message.retention) > 0:
        outcome = _success(attempt, value, retention)
        if retention >= PIN and (on_success := attempt.claim.worker_context.on_step_success):
            on_success(attempt, outcome)
    else:
        if value is not None:
            attempt.value = value
        return
    outcome.progress = attempt.progress_json
    if attempt.run is not None and attempt.run.update is not None:
        outcome.run = attempt.run.update
    attempt.outcome = outcome


def add_result(attempt: Attempt) -> None:
    """For a success that kept no result, when a workflow began to wait for the task while it ran."""
    attempt.outcome = _success(attempt, attempt.value, PIN)


def _success(attempt: Attempt, value: Any, retention: int) -> AttemptOutcome:
    try:
        if value is not None:
            attempt.set_result(value)
        elif attempt.result is None and attempt.route and attempt.route.is_typed:
            # What an earlier attempt wrote is not what the function returned.
            attempt.result = b""
    except PayloadError as unwritable:
        # The work is done, so a retry would only repeat its effects.
        return _failure(attempt, "archive", unwritable)
    return AttemptOutcome("complete", retention=retention)


def _is_deliberate(error: BaseException | None) -> bool:
    """Whether the handler returned, or said what is to become of its task."""
    return error is None or _is_only_control(error)


def _after_stop(app: App, attempt: Attempt, stop: Stop, raised: BaseException | None) -> AttemptOutcome:
    if stop in (Stop.SHUTDOWN, Stop.STALE, Stop.CUT_OFF):
        return AttemptOutcome("requeue")
    error: BaseException
    if stop is Stop.TIMEOUT:
        allowed = attempt.ends_at - attempt.claim.local_time
        error = TaskTimeoutError(f"the attempt ran past its time limit of {allowed:.6g} s")
    elif stop is Stop.LOST:
        error = LeaseExpiredError("the attempt lost its lease, and the task was given to another worker")
    else:
        error = TaskCancelledError("the task was cancelled")
    # Its traceback shows where the handler was when it stopped.
    error.__context__ = raised
    return (
        _failure(attempt, "cancel", error) if stop is Stop.CANCEL else _retry_or_archive(app, attempt, error)
    )


def _after_error(app: App, attempt: Attempt, error: BaseException) -> AttemptOutcome:
    if isinstance(error, EndAttempt):
        return error.outcome
    is_only_control = _is_only_control(error)
    if is_only_control and find_error(error, RevokeTask):
        return AttemptOutcome("revoke")
    if is_only_control and (snooze := find_error(error, Snooze)):
        try:
            if snooze.pause_limit and not (attempt.route and attempt.route.limits):
                raise UsageError("Snooze(pause_limit=...) needs a task with limit=, and this one has none")
            return AttemptOutcome(
                "snooze", delay=milliseconds(validation.seconds("Snooze's delay", snooze.delay))
            )
        except UsageError as misuse:
            error = misuse.with_traceback(error.__traceback__)
    if attempt.message.type == UNREADABLE_TYPE:
        return _failure(attempt, "unreadable", error)
    if isinstance(error, HandlerNotFoundError | RunHeldError):
        attempt.error = error
        said = summary_of(error, attempt.message.payload)
        return AttemptOutcome("unhandled", delay=random.randint(5000, 15000), error=said)
    if isinstance(error, UnfitPayloadError) or find_error(error, SkipRetry) or not attempt.may_retry:
        return _failure(attempt, "archive", error)
    return _retry_or_archive(app, attempt, error)


def _retry_or_archive(app: App, attempt: Attempt, error: BaseException) -> AttemptOutcome:
    claim, deadline = attempt.claim, isinstance(error, TaskTimeoutError) and deadline_of(attempt.message)
    if deadline and claim.store_time + attempt.ends_at - claim.local_time >= deadline - 0.001:
        return _failure(attempt, "archive", error)
    is_retried, spends, delay = True, True, None
    try:
        spends = app.is_failure is None or bool(app.is_failure(error))
        retry_on = (attempt.route and attempt.route.retry_on) or app.retry_on
        is_retried = retry_on is None or not spends or bool(retry_on(error))
        chosen = attempt.route.retry_delay if attempt.route else None
        chosen = app.retry_delay if chosen is None else chosen
        if is_retried and chosen is not None:
            delay = validation.seconds(
                "retry_delay", chosen(attempt.retried, error) if callable(chosen) else chosen
            )
    except Exception:
        log.exception(
            "is_failure, retry_on or retry_delay failed for task %s, so the default applies", attempt.id
        )
    if not is_retried or (spends and attempt.retried >= attempt.max_retry):
        return _failure(attempt, "archive", error)
    outcome = _failure(attempt, "retry", error)
    outcome.delay = milliseconds(asynq_back_off(attempt.retried) if delay is None else delay)
    outcome.spends_retry = spends
    return outcome


def process_name(pid: int) -> str:
    """How a task's history names a worker process of this machine."""
    return f"{_HOST}:{pid}"


def _failure(attempt: Attempt, kind: Any, error: BaseException) -> AttemptOutcome:
    attempt.error = error
    timed_out = isinstance(error, TaskTimeoutError)
    return AttemptOutcome(
        kind,
        error=summary_of(error, attempt.message.payload),
        traceback=traceback_of(error, attempt.message.payload),
        worker=process_name(os.getpid()),
        timed_out=timed_out,
    )


def _is_only_control(error: BaseException | None, depth: int = 20) -> bool:
    """Whether it stands only for control exceptions. A real error beside them must not vanish."""
    if error is None or not depth:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(_is_only_control(each, depth - 1) for each in error.exceptions)
    return isinstance(error, _CONTROL) or _is_only_control(error.__cause__, depth - 1)


def find_error(error: BaseException | None, kind: type[E], depth: int = 20) -> E | None:
    """`error` itself, or one that it wraps with `raise ... from` or in an exception group."""
    if error is None or isinstance(error, kind):
        return error
    for each in error.__cause__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()):
        if each is not None and depth and (found := find_error(each, kind, depth - 1)):
            return found
    return None
