"""A worker's settings, once they are validated. `Worker` describes them."""

from __future__ import annotations

import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from soloq.errors import UsageError
from soloq.model import validation
from soloq.store.ids import new_id
from soloq.worker.lease_terms import LeaseTerms

if TYPE_CHECKING:
    from soloq.store.operations.heartbeat import Order


def checked_concurrency(given: int | None, *, main_thread: bool) -> int:
    if given is None:
        return 1 if main_thread else 10
    if validation.count("concurrency", given, least=1, most=100_000) > 1 and main_thread:
        raise UsageError(f"the main thread runs one task at a time, not {given}: use more processes instead")
    return given


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(slots=True)
class WorkerConfig:
    id: str
    concurrency: int
    weights: dict[str, int]
    strict: bool
    shutdown_timeout: float
    burst: bool
    max_tasks: int | None
    max_memory: int | None = None
    lease: LeaseTerms = field(default_factory=LeaseTerms)
    in_test_kit: bool = False
    """For the test kit: nothing runs in the background, and no attempt is interrupted at its timeout."""
    control_id: str = field(default_factory=new_id)
    """Where operators' orders are left. It is never reused, so a restarted worker finds no old order."""
    supervisor_pid: int | None = None
    on_order: Callable[[Order], None] | None = None
    """Takes each order once, on any thread. Without it the worker obeys by itself."""
