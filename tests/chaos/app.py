"""The tasks that workers run under faults. A task's behaviour follows from its number."""

import asyncio
import ctypes
import itertools
import os
import random
import signal
import time
from contextlib import contextmanager

import soloq
from tests.chaos.ledger import End, Fault, Ledger, Start
from tests.chaos.policies import KINDS, PAST_A_LEASE

app = soloq.App(retry_delay=0.05)
ledger = Ledger()
_attempts = itertools.count()


class Planned(Exception):
    pass


@contextmanager
def recorded(number, kind):
    """Yields how long to work."""
    task, attempt, pid = soloq.current(), next(_attempts), os.getpid()
    chance = random.Random(number)
    seconds, fate = chance.choices([0, 0.01, 0.1, 1], [50, 35, 14, 1])[0], chance.random()
    ledger.write(Start(attempt, pid, time.time(), number, task.id))
    how = "stopped"
    try:
        yield seconds
        if task.cancelled:
            return
        how = "again"
        if fate < 0.02 and task.retried < 2:
            raise Planned
        if fate < 0.04 and random.random() < 0.5:
            raise soloq.Snooze(0.02)
        if fate > 0.995 and kind in ("plain", "unique", "serial"):
            how = "fatal"
            raise soloq.SkipRetry
        how = "done"
    finally:
        ledger.write(End(attempt, pid, time.time(), how))


def _register(name, kind):
    def number_of(task):
        return int(task.headers["number"])

    def blocking(key: int, number: int | None):
        with recorded(number or number_of(soloq.current()), name) as seconds:
            time.sleep(seconds)

    async def waiting(key: int, number: int | None):
        with recorded(number or number_of(soloq.current()), name) as seconds:
            await asyncio.sleep(seconds)

    options = {"unique": kind.unique} if kind.unique else {}
    return app.task(name=name, queue=kind.queue, **options)(waiting if kind.is_async else blocking)


FUNCTIONS = {name: _register(name, kind) for name, kind in KINDS.items()}


@app.handler("fault:poison")
def poison(task):
    now = time.time()
    ledger.write(Fault("a task kills its process", now, now + 1, killed=[os.getpid()]))
    os.kill(os.getpid(), signal.SIGKILL)


@app.handler("fault:stuck")
def stuck(task):
    now = time.time()
    ledger.write(Fault("a task ignores its timeout", now, now + 60, killed=[os.getpid()]))
    time.sleep(3600)


@app.handler("fault:lock")
def hold_the_interpreter_lock(task):
    now = time.time()
    if not soloq.current().retried:
        ledger.write(Fault("a task holds the interpreter lock past a lease", now, now + PAST_A_LEASE))
        ctypes.PyDLL(None).sleep(PAST_A_LEASE)
