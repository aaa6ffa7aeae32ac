"""Producer and worker processes. Each keeps a ledger in its own memory, timed by the system's one clock."""

import asyncio
import logging
import random
from time import monotonic_ns
from typing import NamedTuple

from soloq import App, Unique, Worker, current

KEYS = 100
POLICIES = {
    "unique": Unique(by="key"),
    "once_per": Unique.once_per(3600, by="key"),
    "latest": Unique.latest(by="key"),
    "debounce": Unique.debounce(0.01, at_most=0.05, by="key"),
    "serial": Unique.serial(by="key"),
}


class Sent(NamedTuple):
    key: int
    number: int
    before: int
    after: int
    outcome: str
    id: str


class Run(NamedTuple):
    key: int
    number: int
    start: int
    end: int
    succeeded: bool


def join(barrier, event):
    global start_line, finish
    start_line, finish = barrier, event
    logging.disable()


def make_app(url, policy, runs):
    app = App(url)

    @app.task(name="change", unique=POLICIES[policy], if_duplicate="return", retry_delay=0)
    async def change(key: int, number: int) -> None:
        start = monotonic_ns()
        await asyncio.sleep(0.001)
        fails = number % 20 == 0 and current().retried == 0
        runs.append(Run(key, number, start, monotonic_ns(), not fails))
        if fails:
            raise RuntimeError("one request in twenty fails once")

    return app, change


def produce(url, policy, numbers):
    """Half of the producers block on each request, and half have four in flight."""
    app, change = make_app(url, policy, [])
    chance, ledger = random.Random(numbers.start), []
    requests = iter([(chance.randrange(KEYS), number) for number in numbers])

    async def send_some():
        for request in requests:
            before, handle = monotonic_ns(), await change.aenqueue(*request)
            ledger.append(Sent(*request, before, monotonic_ns(), handle.outcome.value, handle.id))

    async def send_all():
        await asyncio.gather(*(send_some() for _ in range(4)))

    start_line.wait(120)
    with app.client:
        if numbers.start % 2:
            asyncio.run(send_all())
        for request in requests:
            before, handle = monotonic_ns(), change.enqueue(*request)
            ledger.append(Sent(*request, before, monotonic_ns(), handle.outcome.value, handle.id))
    return ledger


def work(url, policy):
    runs = []
    app, _ = make_app(url, policy, runs)

    async def serve():
        async with app.client, Worker(app, concurrency=40):
            await asyncio.to_thread(start_line.wait, 120)
            await asyncio.to_thread(finish.wait)

    asyncio.run(serve())
    return runs
