"""The tasks that workers run under faults. A task's behaviour follows from its number."""

import asyncio
import ctypes
import os
import random
import signal
import time

import soloq
from tests.chaos import orders, workflows
from tests.chaos.ledger import Kill
from tests.chaos.recording import WORKER, app, ledger, linger, recorded
from tests.chaos.workload import KINDS, TICKS, result_of

SABOTAGED = "SOLOQ_CHAOS_SABOTAGE" in os.environ

orders.serve()


def _register(name, kind):
    is_exclusive = kind.is_exclusive

    def pauses(task, seconds):
        if kind.retention:
            task.progress(0, 1, str(task.fence))
        if seconds or kind.limits:
            yield max(seconds, 0.04 if kind.limits else 0)
        if is_exclusive:
            yield from linger(task, can_be_deaf=not kind.is_async)

    def draw(number):
        number = number or int(soloq.current().headers["number"])
        chance = random.Random(number)
        return number, chance.choices([0, 0.01, 0.1, 1], [50, 35, 14, 1])[0], chance.random()

    def blocking(key: int, number: int | None):
        number, seconds, fate = draw(number)
        with recorded(name, number, fate) as task:
            for pause in pauses(task, seconds):
                time.sleep(pause)
        return result_of(number, task.fence) if kind.retention else None

    async def waiting(key: int, number: int | None):
        number, seconds, fate = draw(number)
        with recorded(name, number, fate) as task:
            for pause in pauses(task, seconds):
                await asyncio.sleep(pause)

    options = {
        "unique": kind.unique,
        "limit": None if SABOTAGED else list(kind.limits),
        "retention": kind.retention,
    }
    options = {option: value for option, value in options.items() if value}
    return app.task(name=name, queue=kind.queue, **options)(waiting if kind.is_async else blocking)


@app.task(name="filler", queue=KINDS["filler"].queue)
async def filler(key: int, number: int):
    with recorded("filler", number):
        pass


FUNCTIONS = {"filler": filler, "run": workflows.run}
FUNCTIONS |= {name: _register(name, kind) for name, kind in KINDS.items() if name not in FUNCTIONS}


@app.task(name="batch")
def run_batch(numbers: list[int]):
    with recorded("batch", numbers, random.Random(numbers[0]).random()):
        time.sleep(0.01)


@app.aggregator(queue=KINDS["member"].queue, grace_period=1, max_delay=2, max_size=10)
def aggregate(group, tasks):
    # Long enough for faults to strike between the reading of a group and its swap.
    time.sleep(0.02)
    return run_batch.task([FUNCTIONS["member"].arguments(task)["number"] for task in tasks])


@app.task(name="tick", queue=TICKS)
def tick():
    with recorded("tick", round(soloq.current().scheduled_for.timestamp())):
        pass


app.schedule("@every 1s", tick, name=f"{TICKS}-{WORKER}" if SABOTAGED else TICKS)


@app.handler("fault:poison")
def poison(task):
    ledger.write(Kill("a task kills its process", time.time(), time.time() + 1, [os.getpid()]))
    os.kill(os.getpid(), signal.SIGKILL)


@app.handler("fault:stuck")
def stuck(task):
    ledger.write(Kill("a task ignores its timeout", time.time(), time.time() + 60, [os.getpid()]))
    time.sleep(3600)


@app.handler("fault:lock")
def hold_the_interpreter_lock(task):
    if not soloq.current().retried:
        ctypes.PyDLL(None).sleep(int(task.payload))


@app.handler("fault:large")
def measure(task):
    return b"%d" % len(task.payload)
