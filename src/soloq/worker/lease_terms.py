"""The lease timings that follow from `Worker(lease=)`: when to renew, to stop a handler, and to kill."""

from __future__ import annotations

from typing import TYPE_CHECKING

from soloq.errors import UsageError
from soloq.model import validation
from soloq.store.constants import EXCLUSIVE_LEASE_FACTOR, LEASE_SECONDS

if TYPE_CHECKING:
    from soloq.app.app import App

# Other workers rely on this: see RecoveryDelay.
_LONGEST_RENEWAL_INTERVAL = 2.5
_SHORTEST_LEASE, _LONGEST_LEASE = 1, 86400


class LeaseTerms:
    """In seconds. An attempt is exclusive if it holds a uniqueness policy's key or a limit's permit."""

    def __init__(self, seconds: float = LEASE_SECONDS) -> None:
        self.seconds = seconds
        self.renew_every = min(seconds / 6, _LONGEST_RENEWAL_INTERVAL)
        self.stale_after = seconds / 2
        """A claim of this age may have lost its lease."""
        exclusive = seconds * EXCLUSIVE_LEASE_FACTOR
        self.stop_after = exclusive - seconds / 2
        """An exclusive attempt is told to stop this long after its last renewal was sent."""
        self.stop_grace = seconds * 0.3
        """How long it then has, before a supervised process kills itself."""
        self.kill_after = exclusive - seconds / 10
        """The supervisor kills a process that has not done so."""


def checked_lease(name: str, value: object) -> float:
    seconds = validation.seconds(name, value)
    if not _SHORTEST_LEASE <= seconds <= _LONGEST_LEASE:
        raise UsageError(f"{name} must be from 1 second to 1 day, not {seconds:g} s. The default is 15 s.")
    return seconds


def types_with_permits(app: App) -> list[str]:
    """The task types, or patterns of them, whose attempts hold a permit while they run."""
    routes = {pattern: app.routes.find(pattern) for pattern in app.routes.patterns()}
    return [
        pattern
        for pattern, route in routes.items()
        if route and route.limits and any(limit.concurrent for limit in route.limits.limits)
    ]
