"""Recovery from a kill, memory over a long life, and the cost of idle queues."""

import os
import signal
import time

from benchmarks.lab import Lab
from benchmarks.rows import Measurement, Readings, Row, Times, Under


def kill(measured: Row, *, whole_worker: bool) -> Measurement:
    def run(lab: Lab) -> Readings:
        lab.prepare_features(10, {"sleep": 3600})
        lab.produce()
        worker = lab.work()
        lab.wait()
        (child,) = lab.ready()
        killed = time.time()
        if whole_worker:
            worker.kill()
            lab.work()
        else:
            os.kill(child, signal.SIGKILL)
        lab.wait(runs=2)
        yield measured, max(lab.ledger.ran) - killed

    return Measurement((measured,), run, once=whole_worker)


YOUNG = Row("production.memory-young", "Worker memory after 100,000 tasks, one in twenty failing", "MB")
OLD = Row("production.memory-old", "The same worker after a million", "MB", (Times(1 / 1.1, YOUNG),))


def long_life(lab: Lab) -> Readings:
    tasks = lab.scaled(1_000_000)
    lab.prepare_features(tasks, {"failing": 20, "options": {"max_retry": 0}})
    lab.work()
    for measured, numbers in ((YOUNG, range(tasks // 10)), (OLD, range(tasks // 10, tasks))):
        lab.produce(numbers)
        lab.wait(numbers)
        yield measured, lab.worker_megabytes


def idle(queues: int, connections: tuple[Under, ...] = (), busy: tuple[Under, ...] = ()) -> Measurement:
    label = f"A worker on {queues:,} idle queues"
    measured = (
        Row(f"production.idle-{queues}-connections", f"{label}: connections", "count", connections),
        Row(f"production.idle-{queues}-redis", f"{label}: Redis CPU", "% of a core", busy),
    )

    def run(lab: Lab) -> Readings:
        count = lab.scaled(queues, least=10)
        lab.prepare_features(count, {"queues": count})
        lab.produce()
        lab.work(*(f"--queue=q{n}" for n in range(count)))
        lab.wait()
        seconds = min(10, 10 * lab.scale)
        time.sleep(seconds / 5)
        before = lab.redis_seconds()
        time.sleep(seconds)
        used = lab.redis_seconds() - before
        yield measured[0], lab.redis.info("clients")["connected_clients"] - 1
        yield measured[1], 100 * used / seconds

    return Measurement(measured, run, once=True)


MEASUREMENTS = [
    kill(
        Row("production.kill-worker", "Rerun after `kill -9` of a whole worker", "s", (Under(20),)),
        whole_worker=True,
    ),
    kill(
        Row("production.kill-child", "Rerun after `kill -9` of a worker's child", "s", (Under(2),)),
        whole_worker=False,
    ),
    Measurement((YOUNG, OLD), long_life, once=True),
    idle(100),
    idle(1000, connections=(Under(50),), busy=(Under(2),)),
]
