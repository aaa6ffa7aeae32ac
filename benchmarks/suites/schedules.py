"""Stored schedules at two sizes: a worker's idle cost, the lists, the calls, and all of them due at once."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from itertools import count

from benchmarks.environments import BenchError
from benchmarks.lab import Lab
from benchmarks.rows import Measurement, Readings, Row, Times, Under
from benchmarks.suites.interfaces import QUEUE, User, read
from soloq import Schedule, Task

LABELS = {
    "save": ("`save_schedule`", "ms"),
    "pause": ("`pause_schedule`", "ms"),
    "run": ("`run_schedule.aio`", "ms"),
    "page": ("the last page of `find_schedules`", "ms"),
    "search": ("a search that matches all of them", "ms"),
    "web": ("the dashboard's list", "ms"),
    "cli": ("`soloq cron list --size 50`", "ms"),
    "scrape": ("a scrape of the metrics", "ms"),
    "memory": ("an idle worker's memory", "MB"),
    "idle": ("its CPU time in 10 s", "ms"),
    "due": ("all are due at once, until the last is enqueued by that worker", "s"),
}
SMALL, LARGE = 1000, 100_000
TARGETS = {"page": Under(100), "web": Under(100), "due": Under(10)}


def row(name: str, size: int) -> Row:
    label, unit = LABELS[name]
    targets: list[Times | Under] = [TARGETS[name]] if name in TARGETS else []
    if name == "memory" and size == LARGE:
        targets.append(Times(1 / 1.1, row(name, SMALL)))
    return Row(f"schedules.{name}-{size}", f"{size:,} stored schedules: {label}", unit, tuple(targets))


def measurement(size: int) -> Measurement:
    rows = {name: row(name, size) for name in LABELS}

    def measure(lab: Lab) -> Readings:
        user, total, numbers = User(lab), lab.scaled(size), count()
        inspector, tick = user.inspector, datetime.now(UTC).replace(minute=0) + timedelta(hours=12)

        def schedule(number: int, version: int = 0) -> Schedule:
            task = Task.json("report", {"customer": number, "version": version}, queue=QUEUE)
            return Schedule(f"0 {tick.hour} * * *", task, name=f"report:{number:06}")

        async def fill(first: int) -> None:
            for number in range(first, total, 50):
                await inspector.save_schedule.aio(schedule(number))

        async def fill_all() -> None:
            await asyncio.gather(*map(fill, range(50)))

        asyncio.run(fill_all())
        yield rows["save"], read(lambda: inspector.save_schedule(schedule(0, next(numbers))))
        yield rows["pause"], read(lambda: inspector.pause_schedule("report:000000"))
        inspector.resume_schedule("report:000000")
        with asyncio.Runner() as loop:
            yield rows["run"], read(lambda: loop.run(inspector.run_schedule.aio("report:000000")))
        yield rows["page"], read(lambda: inspector.find_schedules(size=50, cursor=max(total - 50, 0)))
        yield rows["search"], read(lambda: inspector.find_schedules("Report", size=50))
        yield rows["web"], user.page("/schedules")
        yield rows["cli"], user.command("cron list --size 50")
        yield rows["scrape"], user.scrape()

        # The queue is paused, so that the worker only enqueues.
        inspector.pause(QUEUE)
        before = inspector.queue_info(QUEUE).pending
        lab.prepare_features(1, {})
        worker = lab.work()
        lab.ready()
        time.sleep(lab.scale)
        used = worker.cpu_seconds()
        time.sleep(10 * lab.scale)
        yield rows["idle"], 1000 * (worker.cpu_seconds() - used) / lab.scale
        yield rows["memory"], lab.worker_megabytes()

        # Redis's clock cannot be moved, so their states are set back to before their last tick.
        base, past = f"asynq:{{{QUEUE}}}:", int((tick - timedelta(days=1, hours=1)).timestamp() * 1000)
        for start in range(0, total, 10_000):
            pipeline = lab.redis.pipeline(transaction=False)
            for number in range(start, min(start + 10_000, total)):
                pipeline.hset(f"{base}schedule:report:{number:06}", "last", past)
            pipeline.execute()
        began = time.perf_counter()
        lab.redis.zunionstore(f"{base}schedules:due", {f"{base}schedules:due": 0})
        lab.redis.publish("asynq:schedulers:{soloq}:due", "")
        worker.until(lambda: lab.redis.llen(base + "pending") >= before + total, "the ticks", 120)
        yield rows["due"], time.perf_counter() - began
        if inspector.queue_info(QUEUE).pending != before + total:
            raise BenchError("the schedules did not tick once each")

    return Measurement(tuple(rows.values()), measure, once=size == LARGE)


MEASUREMENTS = [measurement(SMALL), measurement(LARGE)]
