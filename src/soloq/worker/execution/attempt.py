"""One run of one task, from its claim to its settlement."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum
from itertools import zip_longest
from math import isfinite
from threading import get_ident
from time import monotonic, time
from typing import Any, Protocol

import msgspec

from soloq.app.context import TaskContext
from soloq.app.routes import Route, raw_result
from soloq.client.prepare import REPLAY
from soloq.errors import PayloadError, UsageError
from soloq.info import Progress
from soloq.model import validation
from soloq.model.secrets import scrubbed
from soloq.model.task import Task
from soloq.store import messages
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.constants import UNREADABLE_TYPE
from soloq.store.messages import DEFAULT_TIMEOUT, TaskMessage, read_message
from soloq.store.operations.exchange import Exchanged
from soloq.worker.lease_terms import LeaseTerms

_LONGEST_PROGRESS_MESSAGE = 1000


class Stop(Enum):
    """Why an attempt was told to stop."""

    TIMEOUT = "timeout"
    CANCEL = "cancel"
    GO_CANCEL = "go cancel"
    SHUTDOWN = "shutdown"
    LOST = "lost"
    STALE = "stale"
    CUT_OFF = "cut off"
    """Its lease cannot be renewed, and is about to end."""


class Emitted(Protocol):
    async def stored(self) -> None:
        """Return once Redis has the attempt's events."""


@dataclass(slots=True)
class WorkerContext:
    """What all of a worker's attempts share."""

    largest_result: int
    on_report: Callable[[Attempt], None]
    """Called, from any thread, when an attempt has a result or progress to store."""
    state: Any = None
    lease: LeaseTerms = field(default_factory=LeaseTerms)
    emit: Callable[[Attempt, Any], None] = lambda attempt, value: None
    stopping: bool = False
    out_of_time: bool = False
    """Whether a stop has waited for running tasks as long as it may."""
    on_step_success: Callable[[Attempt, AttemptOutcome], None] | None = None
    """Called when a workflow's step has succeeded. It may add the run's next step to the outcome."""


@dataclass(slots=True)
class Claim:
    """What the attempts of one exchange share."""

    worker_context: WorkerContext
    queue: str
    store_time: float
    local_time: float
    """On the monotonic clock, the moment that was `store_time` in Redis."""
    sent_at: float = 0
    """On the same clock, when the request was sent. The leases began no earlier."""
    fence: int = 0


@dataclass(slots=True)
class RunAttempt:
    """What an attempt has if its task is a workflow's run."""

    journal: bytes | None = None
    """The journal's header and newest records, as they were when claimed."""
    outcome: AttemptOutcome | None = None
    """In place of a success, as when the body waits."""
    update: tuple[Any, ...] | None = None
    """For `AttemptOutcome.run`, however the attempt ends."""
    may_retry: bool = True
    error: BaseException | None = None
    """For `on_archive` hooks, if the run failed in an earlier attempt and has now been undone."""


class Attempt(TaskContext):
    # What most attempts never change stays on the class.
    route: Route | None = None
    job: asyncio.Task[None] | None = None
    """Its asyncio task, while that may be cancelled."""
    executor_calls: set[Future[Any]] | None = None
    """Its calls to `run_in_executor` that have not ended."""
    thread: int | None = None
    """The thread that its code runs on, if that is not the event loop's."""
    awaits_handler = False
    """Whether its asyncio task only waits for a `def` handler, which a cancellation cannot reach."""
    stop: Stop | None = None
    stopped_at = 0.0
    saw_stop = False
    """Whether the stop took effect: its code was not started, was cancelled, or found `cancelled` true."""
    ended = False
    """Whether its handler has really stopped."""
    has_permit = False
    """Whether it holds a limit's permit, or is about to ask for one."""
    cut_off_at: float | None = None
    """When it was stopped because its lease was not renewed, unless a renewal has since succeeded."""
    _renewed_at = 0.0
    outcome: AttemptOutcome | None = None
    error: BaseException | None = None
    result: bytes | None = None
    saved_result: bytes | None = None
    progress_json: str | None = None
    emitted: Emitted | None = None
    value: Any = None
    """What it returned, if that is not stored. A workflow may yet ask for it."""
    run: RunAttempt | None = None
    waited: float | None = None
    """Seconds that the task was pending, if the worker has observers and the store knows."""

    def __init__(self, claim: Claim, raw_id: bytes, token: float, stored: bytes, key: bytes | None) -> None:
        self.claim = claim
        self.raw_id = raw_id
        self.token = token
        self.key = key
        self.message = message = read_message(stored) or TaskMessage(type=UNREADABLE_TYPE, payload=stored)
        self.lock: str | None = message.unique_key or None
        usual = message.timeout == DEFAULT_TIMEOUT and not message.deadline
        self.ends_at = claim.local_time + (DEFAULT_TIMEOUT if usual else self._time_allowed())

    def _time_allowed(self) -> float:
        timeout, deadline = messages.timeout_of(self.message), messages.deadline_of(self.message)
        limits = [timeout] if timeout else []
        if deadline:
            limits.append(deadline - self.claim.store_time)
        return min([*limits, validation.LONGEST_DURATION]) if limits else DEFAULT_TIMEOUT

    @property
    def task(self) -> Task:
        return messages.task_of(self.message)

    @property
    def id(self) -> str:
        return self.raw_id.decode(errors="replace")

    @property
    def queue(self) -> str:
        return self.claim.queue

    @property
    def type(self) -> str:
        return self.message.type  # type: ignore[no-any-return]

    @property
    def retried(self) -> int:
        return self.message.retried  # type: ignore[no-any-return]

    @property
    def max_retry(self) -> int:
        return self.message.retry if self.may_retry else self.retried

    @property
    def may_retry(self) -> bool:
        return self.run is None or self.run.may_retry

    @property
    def deadline(self) -> datetime:
        return datetime.fromtimestamp(
            max(0, self.claim.store_time + self.ends_at - self.claim.local_time), UTC
        )

    @property
    def fair_key(self) -> str | None:
        return messages.fair_key_of(self.message)

    @property
    def priority(self) -> int:
        return messages.priority_of(self.message)

    @property
    def tags(self) -> tuple[str, ...]:
        return messages.tags_of(self.message)

    @property
    def headers(self) -> Mapping[str, str]:
        return messages.user_headers(self.message)

    @property
    def scheduled_for(self) -> datetime | None:
        return messages.as_datetime(messages.tick_of(self.message))

    @property
    def fence(self) -> int:
        return self.claim.fence

    @property
    def is_exclusive(self) -> bool:
        """Whether another attempt must never run beside it, even during a partition."""
        return self.key is not None or self.has_permit

    @property
    def renewed_at(self) -> float:
        """On the monotonic clock, a moment no later than the last renewal of its lease."""
        return max(self._renewed_at, self.claim.sent_at)

    def lease_renewed(self, sent_at: float) -> None:
        self._renewed_at = max(self._renewed_at, sent_at)
        if monotonic() - sent_at < self.claim.worker_context.lease.stop_after:
            self.cut_off_at = None

    @property
    def state(self) -> Any:
        return self.claim.worker_context.state

    @property
    def cancelled(self) -> bool:
        # The clock too, since a handler that blocks the event loop also blocks the timer that stops it.
        if self.stop is None and (self.ended or monotonic() < self.ends_at):
            return False
        self.saw_stop = True
        return True

    @property
    def may_succeed(self) -> bool:
        """Whether a return means that the work is done, and can still be recorded."""
        return not self.saw_stop and self.stop is not Stop.LOST

    @property
    def stopping(self) -> bool:
        return self.claim.worker_context.stopping

    def may_start(self) -> bool:
        """After a freeze between its claim and now, the task may already have run elsewhere."""
        if monotonic() - self.claim.local_time > self.claim.worker_context.lease.stale_after:
            self.tell_to_stop(Stop.STALE)
        if self.stop is None:
            return True
        self.saw_stop = True
        return False

    def run_on_this_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.thread = get_ident()
        try:
            return function(*arguments)
        finally:
            self.thread = None

    def stop_if_timed_out(self) -> None:
        if monotonic() >= self.ends_at:
            self.tell_to_stop(Stop.TIMEOUT)

    def tell_to_stop(self, reason: Stop) -> None:
        """Safe from any thread. The first reason is kept, except CUT_OFF, which a later one can replace."""
        if self.stop in (None, Stop.CUT_OFF) and self.stop is not reason and not self.ended:
            self.stop, self.stopped_at = reason, monotonic()
            if (job := self.job) is not None:
                job.get_loop().call_soon_threadsafe(self._cancel_job)

    def _cancel_job(self) -> None:
        if self.job is not None and not self.awaits_handler:
            self.saw_stop = True
            self.job.cancel()

    def write_result(self, value: Any) -> None:
        self.set_result(value)
        self.claim.worker_context.on_report(self)

    def set_result(self, value: Any) -> None:
        result = self.route.write_result(value) if self.route else raw_result(value)
        if len(result) > (largest := self.claim.worker_context.largest_result):
            raise PayloadError(
                f"the result has {len(result):,} bytes, past the limit of {largest:,}. Store it elsewhere "
                "and return its id, or raise max_payload=."
            )
        self.result = result

    def emit(self, value: Any) -> None:
        if self.run is not None and (replay := REPLAY.get()) is not None:
            replay.emit(value)
        else:
            self.claim.worker_context.emit(self, value)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        for number in (done,) if total is None else (done, total):
            if isinstance(number, bool) or not isinstance(number, int | float) or not isfinite(number):
                raise UsageError(f"progress takes finite numbers, not {validation.brief(number)}")
        if text := str(message):
            text = valid_text(scrubbed(text, self.message.payload)[:_LONGEST_PROGRESS_MESSAGE])
        self.progress_json = msgspec.json.encode(Progress(float(done), total and float(total), text)).decode()
        self.claim.worker_context.on_report(self)


def valid_text(text: str) -> str:
    """Without lone surrogates, which Go cannot read."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def ended_elsewhere(worker_context: WorkerContext, queue: str, id: bytes, stored: bytes) -> Attempt:
    """Stands for a task that was archived with no attempt of this worker's, so that hooks can hear of it."""
    attempt = Attempt(Claim(worker_context, queue, time(), monotonic()), id, 0, stored, None)
    attempt.ended = True
    return attempt


def attempts_of(
    exchanged: Exchanged, queue: str, worker_context: WorkerContext, sent_at: float = 0
) -> list[Attempt]:
    claim = Claim(worker_context, queue, exchanged.now_ms / 1000, monotonic(), sent_at, exchanged.fence or 0)
    token = float(exchanged.token)
    attempts = [
        Attempt(claim, id, token, stored, key)
        for id, stored, key in zip_longest(exchanged.ids, exchanged.messages, exchanged.keys)
    ]
    if exchanged.exclusive_token:
        token, limited = float(exchanged.exclusive_token), set(exchanged.limited or ())
        for attempt in attempts:
            if attempt.key is not None:
                attempt.token = token
            elif attempt.raw_id in limited:
                attempt.token, attempt.has_permit = token, True
    for attempt, journal in zip(attempts, exchanged.journals or (), strict=False):
        if journal:
            attempt.run = RunAttempt(journal)
            if attempt.message.deadline:
                # A run raises its deadline in its body, and its clean-up is not bound by it.
                attempt.ends_at = claim.local_time + (messages.timeout_of(attempt.message) or DEFAULT_TIMEOUT)
    for attempt, since in zip(attempts, exchanged.pending_since, strict=False):
        if since and since.isdigit():
            attempt.waited = max(0, claim.store_time - int(since) / 1e9)
    return attempts
