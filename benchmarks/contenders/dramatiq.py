import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries
from redis import BlockingConnectionPool, Redis

from benchmarks.contenders.workload import blocking_handler, job

client = Redis(connection_pool=BlockingConnectionPool.from_url(job.url))
dramatiq.set_broker(RedisBroker(client=client, middleware=[Retries()]))

enqueue = dramatiq.actor(blocking_handler, actor_name="bench").send
