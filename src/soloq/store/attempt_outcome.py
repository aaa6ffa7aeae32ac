"""What a worker tells Redis of an attempt that has ended."""

from __future__ import annotations

from typing import Any, Literal

import msgspec


class AttemptOutcome(msgspec.Struct, omit_defaults=True, gc=False):
    """How an attempt ended: see lua/lib/lifecycle/outcomes.lua. `delay` is in milliseconds."""

    kind: Literal[
        "complete", "revoke", "cancel", "retry", "archive", "snooze", "requeue", "unhandled", "unreadable",
        "limited", "suspend", "unstarted",
    ]  # fmt: skip
    delay: int | None = None
    error: str | None = None
    traceback: str | None = None
    worker: str | None = None
    """With an error, the worker's "host:pid", for the task's list of failures."""
    spends_retry: bool = False
    retention: int | None = None
    progress: str | None = None
    result: int | None = None
    timed_out: bool = False
    run: tuple[Any, ...] | None = None
    """For a workflow: a list of bytes, then what features/workflows/lua/run.lua takes with them."""


class UnsettledAttempt(msgspec.Struct):
    """What it takes to settle an attempt, for a thread or process that does not have the `Attempt`."""

    queue: str
    raw_id: bytes
    token: float
    outcome: AttemptOutcome | None
    lock: str | None = None
    key: bytes | None = None
    result: bytes | None = None
