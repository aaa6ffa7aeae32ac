from collections.abc import Iterable
from itertools import batched

from blitzq import Queue

from benchmarks.contenders.workload import handler, job, use_uvloop

use_uvloop()
app = Queue(redis_url=job.url, mode="reliable", store_results=False)
task = app.task(name="bench")(handler)

enqueue = task.enqueue_sync
aenqueue = task.enqueue


async def aenqueue_many(texts: Iterable[str]) -> None:
    for batch in batched(texts, 1000):
        await task.enqueue_many((text,) for text in batch)
