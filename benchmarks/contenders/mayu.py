from mayu import App

from benchmarks.contenders.workload import handler, job

app = App(broker=job.url)
enqueue = app.task(name="bench")(handler).delay
