"""The app, and how its handlers write their attempts to the ledger."""

import itertools
import logging
import os
import random
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import soloq
from soloq.worker.claiming.exchanger import Exchanger
from tests.chaos.ledger import FOLDER, Alive, End, GivenBack, Ledger, Start

WORKER = int(os.environ.get("SOLOQ_CHAOS_WORKER", -1))

app = soloq.App(retry_delay=0.05)
ledger = Ledger()
_process, _attempts = time.time_ns(), itertools.count()
_linger_order = Path(os.environ[FOLDER], f"linger-{WORKER}")
_lingering = threading.Semaphore(4)


class Planned(Exception):
    pass


logging.getLogger("soloq.worker").addFilter(lambda record: "Planned" not in record.getMessage())


def _record_giving_back(exchanger, attempts, give_back=Exchanger._give_back):
    ledger.write(GivenBack([attempt.id for attempt in attempts]))
    give_back(exchanger, attempts)


Exchanger._give_back = _record_giving_back


@contextmanager
def recorded(kind, subject, fate=0.5, *, fails=False):
    """By its fate, an attempt may fail for now, snooze, or fail for good."""
    task, attempt = soloq.current(), next(_attempts)
    tenancy = task.fair_key, task.priority, task.tags
    what = kind, subject, task.id, task.fence, task.retried, tenancy if any(tenancy) else None
    ledger.write(Start(_process, attempt, time.time(), os.getpid(), WORKER, *what))
    how = "stopped"
    try:
        yield task
        if task.cancelled:
            return
        how = "again"
        if fate < 0.02 and task.retried < 2:
            raise Planned
        if fate < 0.04 and random.random() < 0.5:
            raise soloq.Snooze(0.02)
        if fails or (fate > 0.995 and kind in ("plain", "unique", "serial")):
            how = "fatal"
            raise soloq.SkipRetry
        how = "done"
    finally:
        ledger.write(End(_process, attempt, time.time(), how))


def linger(task, can_be_deaf):
    """While a fault asks for it, a few attempts work on, so that they span the whole of that fault."""
    if not _linger_order.exists() or not _lingering.acquire(blocking=False):
        return
    try:
        with suppress(FileNotFoundError):
            is_deaf = can_be_deaf and _linger_order.read_text() == "deaf"
            _linger_order.with_suffix(".obeyed").touch()
            while _linger_order.exists() and (is_deaf or not task.cancelled):
                ledger.write(Alive(_process, time.time()))
                task.progress(time.time())
                yield 0.1
    finally:
        _lingering.release()
