"""Log an error from the app's own code, without the secrets that it may quote."""

from __future__ import annotations

import logging
from traceback import format_exception

from soloq.model.secrets import MARK, scrubbed

log = logging.getLogger("soloq.worker")


def masked_traceback(error: BaseException, payload: bytes) -> str:
    """The whole traceback, with stars for the secrets of `payload`, which may be several payloads joined."""
    try:
        return scrubbed("".join(format_exception(error)), payload).rstrip()
    except Exception:
        # Formatting reads the error's attributes, which may raise.
        return type(error).__name__


def log_error(
    error: BaseException, payload: bytes, text: str, *values: object, level: int = logging.ERROR
) -> None:
    """Like `log.exception`. Give the payloads that the code which raised `error` could read."""
    if not log.isEnabledFor(level):
        return
    path, line, function, _ = log.findCaller(stacklevel=2)
    details = type(error), error, error.__traceback__
    record = log.makeRecord(log.name, level, path, line, text, values, details, function)
    if MARK in payload:
        # Formatters use this text when it is there.
        record.exc_text = masked_traceback(error, payload)
    log.handle(record)
