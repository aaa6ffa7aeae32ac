from taskiq_redis import RedisStreamBroker

from benchmarks.contenders.workload import handler, job

app = RedisStreamBroker(job.url, consumer_id="0", max_connection_pool_size=job.concurrency + 10)
task = app.task("bench")(handler)

connect = app.startup
aenqueue = task.kiq
