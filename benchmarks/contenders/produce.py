"""Enqueues a job's tasks through the module named on the command line, and prints tasks a second."""

import asyncio
import importlib
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvloop

from benchmarks.contenders.workload import job, ledger
from benchmarks.job import CHAIN, DIGITS

GAP = 0.005
"""Seconds between paced tasks: long enough for a worker to go back to waiting."""
SETTLE = 0.2
"""Seconds for a worker to finish with its last steps."""

queue = importlib.import_module(sys.argv[1])
padding = "x" * (job.size - DIGITS - len('{"text":""}'))


def texts(numbers: Iterable[int]) -> Iterable[str]:
    return (f"{number:0{DIGITS}}{padding}" for number in numbers)


def send_each(numbers: range) -> None:
    for text in texts(numbers):
        queue.enqueue(text)


async def one_by_one(numbers: range) -> None:
    for text in texts(numbers):
        await queue.aenqueue(text)


async def blocking(numbers: range) -> None:
    # Some queues refuse a blocking call on a thread that runs an event loop.
    await asyncio.to_thread(send_each, numbers)


def shares(numbers: range) -> list[range]:
    return [numbers[start :: job.producers] for start in range(job.producers)]


async def concurrent(numbers: range) -> None:
    await asyncio.gather(*map(one_by_one, shares(numbers)))


async def threads(numbers: range) -> None:
    with ThreadPoolExecutor(job.producers) as pool:
        list(pool.map(send_each, shares(numbers)))


async def bulk(numbers: range) -> None:
    if hasattr(queue, "aenqueue_many"):
        await queue.aenqueue_many(texts(numbers))
    else:
        await (concurrent if hasattr(queue, "aenqueue") else blocking)(numbers)


async def paced(numbers: range) -> None:
    for number, text in zip(numbers, texts(numbers), strict=True):
        await asyncio.sleep(job.extras.get("gap", GAP))
        ledger.due[number] = time.time() + job.delay
        if hasattr(queue, "aenqueue"):
            await queue.aenqueue(text)
        else:
            queue.enqueue(text)


async def main() -> None:
    if hasattr(queue, "connect"):
        await queue.connect()
    modes = (one_by_one, blocking, concurrent, threads, bulk, paced)
    send = next(mode for mode in modes if mode.__name__ == job.mode)
    numbers = range(job.first, job.first + job.count)
    warm_up = job.extras.get("warm_up", job.count // 10)
    if "warm_up" in job.extras:
        # Workflows are timed from their enqueue, so the worker must be warm and idle by then.
        await bulk(numbers[:warm_up])
        while not all(ledger.runs[: CHAIN * warm_up]):
            await asyncio.sleep(GAP)
        await asyncio.sleep(SETTLE)
        ledger.due[warm_up] = time.time()
    else:
        await send(numbers[:warm_up])
    start, cpu_before = time.perf_counter(), time.process_time()
    await send(numbers[warm_up:])
    seconds, cpu, count = time.perf_counter() - start, time.process_time() - cpu_before, job.count - warm_up
    Path(job.folder, "producer-cpu").write_text(str(cpu / count))
    print(count / seconds, flush=True)


uvloop.run(main())
