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
    time.sleep(job.sleep)
    mark(text)


async def await_(text: str) -> None:
    await asyncio.sleep(job.sleep)
    mark(text)


blocking_handler = wait if job.sleep else mark
"""For the queues that run no coroutines, or run them more slowly than functions."""
handler = blocking_handler if job.handler == "def" else await_ if job.sleep else amark


def use_uvloop() -> None:
    """For the queues whose worker command does not choose the faster loop by itself."""
    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
