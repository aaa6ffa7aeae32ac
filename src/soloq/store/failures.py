"""Read a task's failed attempts, as lua/lib/lifecycle/failures.lua stores them."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime

from soloq.info import FailedAttempt


def read_failures(stored: bytes | None) -> tuple[FailedAttempt, ...]:
    """Oldest first. A damaged entry is left out."""
    found = []
    for entry in stored.decode(errors="replace").split("\0") if stored else ():
        with suppress(ValueError, OverflowError, OSError):
            number, at_ms, worker, error = entry.split(" ", 3)
            at = datetime.fromtimestamp(int(at_ms) / 1000, UTC)
            found.append(FailedAttempt(int(number), at, worker, error))
    return tuple(found)
