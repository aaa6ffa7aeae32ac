from collections.abc import Iterable

from ardiq import Ardiq

from benchmarks.contenders.workload import handler, job, use_uvloop

use_uvloop()
app = Ardiq(job.url, concurrency=job.concurrency, result_ttl_ms=0)
task = app.task(name="bench", unique=job.unique)(handler)

aenqueue = task.enqueue


async def aenqueue_many(texts: Iterable[str]) -> None:
    await app.enqueue_many(map(task.prepare, texts))
