"""Stay awake for a reply that is only microseconds away, as one from a Redis on the same machine is.

Putting a core to sleep and waking it again takes about as long as such a request does.
"""

from __future__ import annotations

CLIENT_SPIN = 100e-6
WORKER_SPIN = 300e-6
"""An exchange takes Redis longer than an enqueue does."""
_MOST_SKIPPED = 1000


class SpinTrials:
    """Whether one connection's next request should spin. Each miss doubles how many then do not."""

    __slots__ = ("_back_off", "_skips")

    def __init__(self) -> None:
        # Not for the greeting, whose answer may be a refusal that must be read though the server has hung up.
        self._back_off, self._skips = 0, 1

    def is_due(self) -> bool:
        if self._skips:
            self._skips -= 1
            return False
        return True

    def note(self, *, answered: bool) -> None:
        self._skips = self._back_off = 0 if answered else min(2 * self._back_off + 1, _MOST_SKIPPED)
