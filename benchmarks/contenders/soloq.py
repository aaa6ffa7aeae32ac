from collections.abc import Iterable

from benchmarks.contenders.workload import handler, job
from soloq import App

app = App(job.url)
options = {"unique": True} if job.unique else {}
task = app.task(name="bench", **options)(handler)
sender = task.using(delay=job.delay) if job.delay else task

enqueue = sender.enqueue
aenqueue = sender.aenqueue


async def aenqueue_many(texts: Iterable[str]) -> None:
    await app.client.aenqueue_many(map(task.task, texts))
