"""Find attempts that keep running after they were told to stop, and choose outcomes before a kill."""

from __future__ import annotations

import asyncio
import copy
import sys
import threading
import traceback
from collections.abc import Collection, Iterable
from itertools import dropwhile
from time import monotonic
from types import FrameType
from typing import Any

from soloq.app.app import App
from soloq.store.attempt_outcome import AttemptOutcome, UnsettledAttempt
from soloq.supervisor.protocol import STOP_GRACE, Config
from soloq.worker.execution.attempt import Attempt, Stop, valid_text
from soloq.worker.execution.failure_log import tell_reporters
from soloq.worker.execution.outcomes import conclude
from soloq.worker.execution.tracebacks import is_own_frame

_FRAMES_SHOWN = 30


def overdue(attempts: Collection[Attempt], kill_after: float) -> list[Attempt]:
    """Attempts that ignore a stop. Shutdowns and expiring leases have their own limits, and use no retry."""
    for attempt in attempts:
        attempt.stop_if_timed_out()
    limit = monotonic() - kill_after
    return [
        attempt
        for attempt in attempts
        if attempt.stop not in (None, Stop.SHUTDOWN, Stop.CUT_OFF)
        and not attempt.ended
        and 0 < (_timed_out_at(attempt) if attempt.stop is Stop.TIMEOUT else attempt.stopped_at) <= limit
    ]


def _timed_out_at(attempt: Attempt) -> float:
    """Its deadline may have passed long before its claim."""
    return max(attempt.ends_at, attempt.claim.local_time)


def long_ended(attempts: Iterable[Attempt], kill_after: float) -> list[Attempt]:
    """Failed attempts whose error hooks have also run out of time."""
    limit = monotonic() - 2 * kill_after - STOP_GRACE
    return [a for a in attempts if a.outcome is not None and _timed_out_at(a) <= limit]


def hung_after(config: Config) -> float:
    """How long a process that runs no task may be out of reach."""
    return max(config.kill_after, config.lease)


def complaint(attempt: Attempt) -> str:
    if attempt.ended:
        return f"an on_error hook of task {attempt.id!r} ({attempt.type!r}) does not return"
    reasons = {Stop.TIMEOUT: "its timeout", Stop.LOST: "the loss of its lease", Stop.CUT_OFF: "losing Redis"}
    reason = reasons.get(attempt.stop or Stop.CANCEL, "a cancel")
    return f"task {attempt.id!r} ({attempt.type!r}) is still running after {reason}"


def stack_of(attempt: Attempt) -> str:
    """Where its handler is now, if that can be found."""
    below_soloq = dropwhile(lambda frame: not is_own_frame(frame), _frames_of(attempt))
    if not (frames := [frame for frame in below_soloq if not is_own_frame(frame)][-_FRAMES_SHOWN:]):
        return ""
    shown = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames)
    return valid_text("".join(["Stuck at (most recent call last):\n", *shown.format()]))


def _frames_of(attempt: Attempt) -> list[FrameType]:
    """Outermost first."""
    thread, job = attempt.thread, attempt.job
    if job is not None and asyncio.current_task(job.get_loop()) is job:
        # A worker process runs its event loop on the main thread.
        thread = threading.main_thread().ident
    if top := sys._current_frames().get(thread or 0):
        return [frame for frame, _ in traceback.walk_stack(top)][::-1]
    frames = []
    waiting: Any = job and job.get_coro()
    while frame := getattr(waiting, "cr_frame", None):
        frames.append(frame)
        waiting = waiting.cr_await
    return frames


def as_ended(attempt: Attempt) -> UnsettledAttempt:
    return UnsettledAttempt(
        attempt.queue,
        attempt.raw_id,
        attempt.token,
        attempt.outcome,
        attempt.lock,
        attempt.key,
        attempt.result,
    )


def as_stopped(app: App, attempt: Attempt) -> UnsettledAttempt:
    """The outcome that the attempt would have if its handler had stopped."""
    stopped = copy.copy(attempt)
    stopped.saw_stop = True
    conclude(app, stopped, None, None)
    assert stopped.outcome is not None
    if stack := stack_of(attempt):
        stopped.outcome.traceback = stack + (stopped.outcome.error or "")
    # The worker that archives a task reports that.
    if stopped.outcome.kind == "retry" and stopped.stop is not Stop.LOST:
        tell_reporters(app, stopped)
    return as_ended(stopped)


def as_put_back(attempt: Attempt) -> UnsettledAttempt:
    left = as_ended(attempt)
    left.outcome = AttemptOutcome("requeue", progress=attempt.progress_json)
    return left
