"""Kills the process at a chosen step of the outbox, as a crash would."""

import os
import signal

from soloq.features.outbox.declaration import Outbox
from soloq.features.outbox.table import Table

POINTS = {
    "after the insert": ("insert", True),
    "after the commit": ("send_committed", False),
    "after the send": ("mark_sent", False),
    "after marking the row": ("mark_sent", True),
    "after expiring the marker": ("delete", False),
}


def die_at(point):
    name, finishes = POINTS[point]
    owner = Table if hasattr(Table, name) else Outbox
    step = getattr(owner, name)

    def dying(*arguments, **options):
        if finishes:
            step(*arguments, **options)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, dying)
