"""The handlers that every Python contender runs."""

import asyncio
import time

from benchmarks.job import DIGITS, Job, Ledger

job = Job.from_environment()
ledger = Ledger(job.folder)
_ran, _runs = ledger.ran, ledger.runs


def mark(text: str) -> None:
    number = int(text[:DIGITS])
    _ran[number] = time.time()
    _runs[number] += 1


async def amark(text: str) -> None:
    mark(text)


def wait(text: str) -> None:
    time.sleep(0.01)
    mark(text)


async def await_(text: str) -> None:
    await asyncio.sleep(0.01)
    mark(text)


handler = {"async": amark, "def": mark, "10ms": await_}[job.handler]
blocking_handler = wait if job.handler == "10ms" else mark
"""For the queues that run no coroutines, or run them more slowly than functions."""


def use_uvloop() -> None:
    """For the queues whose worker command does not choose the faster loop by itself."""
    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
