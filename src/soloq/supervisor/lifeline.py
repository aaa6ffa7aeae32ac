"""Have the kernel kill a process group when this process dies, even by SIGKILL.

A child cannot be trusted with that, as a handler may hold its interpreter lock.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys
from contextlib import suppress


def kill_group(group: int) -> None:
    # macOS refuses to signal a group of zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


class Lifeline:
    """A pipe that carries nothing. When either end closes, Linux signals the owner of the other.

    Other systems cannot choose the signal. There it is left to the child, once its orders end.
    """

    def __init__(self) -> None:
        self._ends = os.pipe()

    def tie(self, group: int) -> None:
        if sys.platform == "linux":
            for end in self._ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def cut(self) -> None:
        for end in self._ends:
            os.close(end)
