"""The logs of `soloq worker`. As a library, soloq configures no logging."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from soloq.app.context import CURRENT
from soloq.presentation.display import visible

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


@lru_cache(1)
def _local_time(second: int) -> tuple[str, str]:
    """The date and time, and the offset from UTC. Finding them is a tenth of what a failed attempt costs."""
    text = datetime.fromtimestamp(second, UTC).astimezone().isoformat(" ")
    return text[:19], text[19:]


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s [%(process)d] %(name)s: %(message)s")

    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        second, offset = _local_time(int(record.created))
        return f"{second}.{int(record.created % 1 * 1000):03}{offset}"

    def format(self, record: logging.LogRecord) -> str:
        text = visible(super().format(record))
        # Indented, a line of someone's text cannot pass for a record.
        return text.replace("\n", "\n    ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if task := CURRENT.get(None):
            entry |= {"task_id": task.id, "task_type": task.type, "queue": task.queue}
            entry |= {"attempt": task.retried + 1, "task_tags": task.tags}
        if record.exc_info:
            entry["exception"] = record.exc_text or self.formatException(record.exc_info)
        if record.stack_info:
            entry["stack"] = record.stack_info
        extra = {k: v for k, v in vars(record).items() if k not in _BUILT_IN and k not in entry}
        try:
            return json.dumps(entry | extra, default=str, allow_nan=False)
        except (TypeError, ValueError):
            return json.dumps(entry | {key: repr(value) for key, value in extra.items()})


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self, format: str | None) -> None:
        super().__init__()
        self.setFormatter(JsonFormatter() if format == "json" else TextFormatter())


def _is_default(handler: logging.Handler) -> bool:
    """Whether it is ours, or the one that a bare `basicConfig()` or `logging.info()` adds."""
    return isinstance(handler, _Handler) or (
        type(handler) is logging.StreamHandler
        and handler.stream is sys.stderr
        and not (handler.level or handler.filters)
        and type(handler.formatter) is logging.Formatter
        and handler.formatter._fmt == logging.BASIC_FORMAT
        and len(logging.getLogger().handlers) == 1
    )


@contextmanager
def around_import(level: str, format: str | None) -> Iterator[None]:
    """While the app is imported the root logger has no handler, or its `basicConfig` would do nothing."""
    last_resort, logging.lastResort = logging.lastResort, _Handler(format)
    logging.getLogger().setLevel(level.upper())
    if format is not None:
        configure(level, format)
    try:
        yield
    finally:
        logging.lastResort = last_resort
        _add_handler(level, format)


def configure(level: str, format: str | None) -> None:
    """Log to standard error. Handlers that the app gave the root logger stay, unless `format` is given."""
    logging.getLogger().setLevel(level.upper())
    _add_handler(level, format)


def _add_handler(level: str, format: str | None) -> None:
    root = logging.getLogger()
    for handler in [handler for handler in root.handlers if format is not None or _is_default(handler)]:
        root.removeHandler(handler)
    if not root.handlers:
        root.addHandler(_Handler(format))
    if format is not None:
        root.setLevel(level.upper())
    logging.captureWarnings(True)
    logging.getLogger("soloq").setLevel(level.upper())
    # dictConfig disables the loggers that it finds, unless told not to.
    logging.getLogger("soloq.worker").disabled = False
