"""Report failed attempts to the app's error reporters, and log them."""

from __future__ import annotations

import logging
from time import monotonic
from typing import Any

from soloq.app.app import App
from soloq.worker.execution.attempt import Attempt, Stop

log = logging.getLogger("soloq.worker")

# With the default back-off, the third attempt comes about a minute after the first.
_ERROR_FROM_ATTEMPT = 3
_ERROR_EVERY = 600.0
_MOST_REMEMBERED = 1000


def log_fields(attempt: Attempt) -> dict[str, Any]:
    """What a log record about an attempt carries."""
    return {
        "task_id": attempt.id,
        "task_type": attempt.type,
        "queue": attempt.queue,
        "attempt": attempt.retried + 1,
        "task_tags": attempt.tags,
    }


def tell_reporters(app: App, attempt: Attempt) -> None:
    for reporter in app.error_reporters:
        try:
            reporter.report(attempt)
        except Exception:
            log.exception("an error reporter failed for task %s", attempt.id)


class FailureLog:
    """One worker's. It remembers what it has logged, so that an outage does not flood the error level."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._unhandled: set[str | None] = set()
        self._next_error_at: dict[tuple[str, type], float] = {}

    def add(self, attempt: Attempt) -> bool:
        """Returns whether the handler failed, and was not merely missing or cancelled."""
        outcome = attempt.outcome
        assert outcome is not None
        if outcome.kind == "unhandled":
            if outcome.error not in self._unhandled and len(self._unhandled) < _MOST_REMEMBERED:
                self._unhandled.add(outcome.error)
                text = "%s. Such tasks are put back, and archived after a day."
                text = text if attempt.run is None else "a workflow run is held: %s"
                log.warning(text, attempt.error, extra=log_fields(attempt))
            return False
        if outcome.kind == "cancel":
            log.info("task %r (%r) was cancelled", attempt.id, attempt.type, extra=log_fields(attempt))
            return False
        if attempt.stop is not Stop.LOST:
            tell_reporters(self._app, attempt)
            self._log_failure(attempt)
        return True

    def _log_failure(self, attempt: Attempt) -> None:
        outcome, error = attempt.outcome, attempt.error
        assert outcome is not None and error is not None
        retries = outcome.kind == "retry"
        is_error = not retries or (outcome.spends_retry and self._is_due_an_error(attempt))
        level = logging.ERROR if is_error else logging.WARNING
        if not log.isEnabledFor(level):
            return
        fields = log_fields(attempt)
        tags = f", tags {', '.join(fields['task_tags'])}" if fields["task_tags"] else ""
        fate = f"it is retried in {(outcome.delay or 0) / 1000:g} s" if retries else "it is archived"
        number = fields["attempt"]
        record = log.makeRecord(
            log.name,
            level,
            __file__,
            0,
            "task %r (%r%s) failed on attempt %d of %d and %s: %s",
            (attempt.id, attempt.type, tags, number, max(number, attempt.max_retry + 1), fate, outcome.error),
            (type(error), error, error.__traceback__),
            extra=fields,
        )
        # Formatters use this text when it is there. Formatting again would be most of what a failure costs.
        record.exc_text = (outcome.traceback or outcome.error or "").rstrip()
        log.handle(record)

    def _is_due_an_error(self, attempt: Attempt) -> bool:
        """Whether a task keeps failing, and no error has lately been logged for its type and exception."""
        kind = attempt.type, type(attempt.error)
        if attempt.retried + 1 < _ERROR_FROM_ATTEMPT or monotonic() < self._next_error_at.get(kind, 0):
            return False
        if len(self._next_error_at) >= _MOST_REMEMBERED:
            self._next_error_at.clear()
        self._next_error_at[kind] = monotonic() + _ERROR_EVERY
        return True
