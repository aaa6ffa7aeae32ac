"""Stay awake for a reply that is only microseconds away, as one from a Redis on the same machine is.

Putting a core to sleep and waking it again takes about as long as such a request does.
"""

from __future__ import annotations

LONGEST_SPIN = 100e-6
_MOST_SKIPPED = 1000


class SpinTrials:
    """Whether one connection's next request should spin. Each miss doubles how many then do not."""

    __slots__ = ("_back_off", "_skips")

    def __init__(self) -> None:
        self._back_off = self._skips = 0

    def is_due(self) -> bool:
        if self._skips:
            self._skips -= 1
            return False
        return True

    def note(self, *, answered: bool) -> None:
        self._skips = self._back_off = 0 if answered else min(2 * self._back_off + 1, _MOST_SKIPPED)
