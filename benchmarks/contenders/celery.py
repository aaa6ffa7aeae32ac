from celery import Celery

from benchmarks.contenders.workload import blocking_handler, job

app = Celery(broker=job.url)
app.conf.update(task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=100)

enqueue = app.task(name="bench")(blocking_handler).delay
