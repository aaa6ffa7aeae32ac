"""soloq beside Go Asynq and the other Python queues, with 100-byte payloads."""

from statistics import median
from typing import Any

from benchmarks.lab import Lab, percentile
from benchmarks.network import add_delay
from benchmarks.rows import GO, PYTHON, RATE, Measurement, Readings, Row, Times, Under
from tests.support.servers import wait_for


def row(name: str, label: str, unit: str, go: float = 0, python: float = 0, needs: str = "") -> Row:
    targets = tuple(Times(factor, rival) for factor, rival in ((go, GO), (python, PYTHON)) if factor)
    return Row(f"compare.{name}", label, unit, targets, frozenset(needs.split()))


DRAIN = row("drain-100", "Drain, async no-op, concurrency 100", RATE, go=8, python=2)
BULK = row("bulk", "Bulk enqueue", RATE, python=2)
REDIS_CPU = row("redis-cpu", "Redis CPU for each task drained", "µs", go=3)
WORKER_MEMORY = Row("compare.worker-memory", "Worker process memory", "MB", (Under(60),), frozenset())
ALL_MEMORY = Row(
    "compare.worker-memory-all", "Worker memory, summed with any supervisor", "MB", (Under(70),), frozenset()
)


def plain(lab: Lab) -> Readings:
    lab.prepare(tasks := lab.scaled(lab.contender.tasks))
    enqueued = lab.produce()
    before = lab.redis_seconds()
    yield DRAIN, lab.drain()
    yield REDIS_CPU, 1e6 * (lab.redis_seconds() - before) / tasks
    yield BULK, enqueued
    yield WORKER_MEMORY, lab.worker_megabytes
    yield ALL_MEMORY, lambda: lab.worker_megabytes(sum)


def drain(drained: Row, enqueued: Row | None = None, *, share: float = 1, **settings: Any) -> Measurement:
    def run(lab: Lab) -> Readings:
        lab.prepare(lab.scaled(max(share * lab.contender.tasks, 4 * settings["concurrency"])), **settings)
        rate = lab.produce()
        yield drained, lab.drain()
        if enqueued:
            yield enqueued, rate

    return Measurement((drained, enqueued) if enqueued else (drained,), run)


def enqueue(modes: dict[str, Row], *, unique: bool = False) -> Measurement:
    def run(lab: Lab) -> Readings:
        batches, total = {}, 0
        for mode, measured in modes.items():
            if lab.contender.can(measured.needs):
                size = lab.contender.tasks / 2
                size = lab.scaled(size if mode == "concurrent" else min(size, 4000))
                batches[mode] = range(total, total := total + size)
        lab.prepare(total, unique=unique)
        rates = [(modes[mode], lab.produce(numbers, mode=mode)) for mode, numbers in batches.items()]
        lab.drain()
        yield from rates

    return Measurement(tuple(modes.values()), run)


IDLE_P50 = row("idle-p50", "Idle enqueue-to-start, p50", "ms", go=100, python=1)
IDLE_P99 = row("idle-p99", "Idle enqueue-to-start, p99", "ms", go=100, python=1)


def idle(lab: Lab) -> Readings:
    lab.prepare(lab.scaled(300), concurrency=10)
    lab.work()
    waits = lab.waits()
    yield IDLE_P50, median(waits)
    yield IDLE_P99, percentile(waits, 99)


LATE = row("delayed-p99", "Lateness of a delayed task, p99", "ms", go=100, needs="asynq-format")
EARLY = Row("compare.delayed-early", "Delayed tasks that ran early", "%", (Under(0),), LATE.needs)


def delayed(lab: Lab) -> Readings:
    lab.prepare(lab.scaled(800), concurrency=10)
    lab.work()
    waits = lab.waits(delay=min(1, lab.scale))
    yield LATE, percentile(waits, 99)
    yield EARLY, 100 * sum(wait < 0 for wait in waits) / len(waits)


STORED = row("redis-memory", "Redis memory for each pending task", "bytes", go=1 / 1.1, needs="asynq-format")


def stored(lab: Lab) -> Readings:
    # The first few load the scripts and make the queue's own keys.
    few, tasks = 10, lab.scaled(12_000)
    lab.prepare(few + tasks)
    used = []
    for numbers in (range(few), range(few, few + tasks)):
        lab.produce(numbers)
        used.append(lab.redis.info("memory")["used_memory"])
    lab.drain()
    yield STORED, (used[1] - used[0]) / tasks


IMPORT_REDIS = Row("compare.start-redis", "`import redis`", "ms")
NEAR_REDIS = (Times(1 / 1.5, IMPORT_REDIS),)
COMMANDS = {
    IMPORT_REDIS: ("python", "-c", "import redis"),
    Row("compare.start-import", "`import soloq`", "ms", NEAR_REDIS): ("python", "-c", "import soloq"),
    Row("compare.start-app", "`from soloq import App`", "ms", NEAR_REDIS): (
        "python",
        "-c",
        "from soloq import App",
    ),
    Row("compare.start-help", "`soloq --help`", "ms", NEAR_REDIS): ("soloq", "--help"),
}


def start_up(lab: Lab) -> Readings:
    for measured, command in COMMANDS.items():
        yield measured, lambda c=command: median(lab.milliseconds(*c) for _ in range(lab.scaled(5, least=1)))


def with_append_only_file(measurement: Measurement) -> Measurement:
    def run(lab: Lab) -> Readings:
        lab.redis.config_set("appendfsync", "everysec")
        lab.redis.config_set("appendonly", "yes")
        wait_for(lambda: not lab.redis.info("persistence")["aof_rewrite_in_progress"], "the append-only file")
        return measurement.run(lab)

    return Measurement(measurement.rows, run)


def synced(name: str, label: str, needs: str = "") -> Row:
    return row(f"{name}-aof", f"{label}, `appendfsync everysec`", RATE, needs=needs)


def distant(name: str, label: str, unit: str = RATE, **options: Any) -> Row:
    return row(f"{name}-1ms", f"{label}, 1 ms away", unit, **options)


def distant_drain(drained: Row, *, most: int = 10**6, **settings: Any) -> Measurement:
    def run(lab: Lab) -> Readings:
        lab.prepare(lab.scaled(min(lab.contender.distant_tasks, most)), **settings)
        lab.produce()
        add_delay(lab)
        lab.job = lab.job.changed(url=lab.url)
        yield drained, lab.drain()

    return Measurement((drained,), run)


def distant_enqueue(name: str, kind: str, mode: str, needs: str) -> Measurement:
    rate = distant(name, f"One {kind} enqueue after another", go=0.9, needs=needs)
    cpu = distant(f"{name}-cpu", f"The caller's CPU for one {kind} enqueue", "µs", needs=f"{needs} python")

    def run(lab: Lab) -> Readings:
        lab.prepare(lab.scaled(500), unique="unique" in needs)
        add_delay(lab)
        enqueued = lab.produce(mode=mode, url=lab.url)
        lab.drain()
        yield rate, enqueued
        if lab.contender.can(cpu.needs):
            yield cpu, lab.producer_microseconds

    return Measurement((rate, cpu), run)


MEASUREMENTS = [
    distant_drain(
        distant("drain-def-10", "Drain, `def` no-op, concurrency 10", python=2.5),
        concurrency=10,
        handler="def",
    ),
    distant_drain(distant("drain-10", "Drain, async no-op, concurrency 10", python=2.5), concurrency=10),
    distant_drain(
        distant("drain-5ms", "Drain, `def` of 5 ms, concurrency 10"),
        most=1500,
        concurrency=10,
        handler="def",
        sleep=0.005,
    ),
    distant_drain(distant("drain-100", "Drain, async no-op, concurrency 100"), concurrency=100),
    distant_enqueue("enqueue-sync", "sync", "blocking", "blocking"),
    distant_enqueue("enqueue-async", "async", "one_by_one", "async"),
    distant_enqueue("enqueue-sync-unique", "unique sync", "blocking", "blocking unique"),
    distant_enqueue("enqueue-async-unique", "unique async", "one_by_one", "async unique"),
    Measurement((DRAIN, BULK, REDIS_CPU, WORKER_MEMORY, ALL_MEMORY), plain),
    drain(
        row("drain-100-unique", "Drain, async no-op, concurrency 100, unique", RATE, 6.5, 2, "unique"),
        row("bulk-unique", "Bulk enqueue, unique", RATE, python=2, needs="unique"),
        concurrency=100,
        unique=True,
    ),
    drain(row("drain-10", "Drain, async no-op, concurrency 10", RATE, 6, 2), concurrency=10, share=0.6),
    drain(
        row("drain-def-10", "Drain, `def` no-op, concurrency 10", RATE, 4, 2),
        concurrency=10,
        handler="def",
        share=0.5,
    ),
    drain(
        row("drain-def-100", "Drain, `def` no-op, concurrency 100", RATE, 2, 2),
        concurrency=100,
        handler="def",
        share=0.7,
    ),
    drain(
        row("drain-10ms", "Drain, 10 ms handler, concurrency 1000", RATE, 3, 2),
        concurrency=1000,
        sleep=0.01,
    ),
    enqueue(
        {
            "concurrent": row("enqueue-100", "Enqueue from 100 coroutines", RATE, 2, 2, "async"),
            "blocking": row("enqueue-sync", "One enqueue after another, sync", RATE, 0, 1, "blocking"),
            "one_by_one": row("enqueue-async", "One enqueue after another, async", RATE, 0, 1, "async"),
        }
    ),
    enqueue(
        {
            "concurrent": row(
                "enqueue-100-unique", "Enqueue from 100 coroutines, unique", RATE, 2, 2, "unique"
            ),
            "blocking": row(
                "enqueue-sync-unique",
                "One enqueue after another, sync, unique",
                RATE,
                needs="blocking unique",
            ),
            "one_by_one": row(
                "enqueue-async-unique",
                "One enqueue after another, async, unique",
                RATE,
                needs="async unique",
            ),
        },
        unique=True,
    ),
    Measurement((IDLE_P50, IDLE_P99), idle),
    Measurement((LATE, EARLY), delayed),
    Measurement((STORED,), stored),
    Measurement(tuple(COMMANDS), start_up),
    *map(
        with_append_only_file,
        (
            drain(synced("drain-100", "Drain, async no-op, concurrency 100"), concurrency=100),
            drain(
                synced("drain-def-10", "Drain, `def` no-op, concurrency 10"), concurrency=10, handler="def"
            ),
            enqueue({"blocking": synced("enqueue-sync", "One enqueue after another, sync", "blocking")}),
        ),
    ),
]
