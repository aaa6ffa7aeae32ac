import asyncio
from hashlib import md5
from typing import Any

from arq import ArqRedis, func
from arq.connections import RedisSettings

from benchmarks.contenders.workload import handler, job, use_uvloop

use_uvloop()
asyncio.set_event_loop(asyncio.new_event_loop())
pool = ArqRedis.from_url(job.url)


async def task(_context: dict[str, Any], text: str) -> None:
    await (asyncio.to_thread(handler, text) if job.handler == "def" else handler(text))


class Settings:
    functions = (func(task, name="bench"),)
    redis_settings = RedisSettings.from_dsn(job.url)
    max_jobs = job.concurrency
    keep_result = 0
    poll_delay = 0.001
    log_results = False


LOGGING = {"version": 1}


async def aenqueue(text: str) -> None:
    await pool.enqueue_job("bench", text, _job_id=md5(text.encode()).hexdigest() if job.unique else None)
