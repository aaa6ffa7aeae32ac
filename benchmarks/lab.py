"""One measurement's world: a fresh Redis, a ledger, and a contender's producers and workers."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from benchmarks.environments import ROOT, BenchError, Contender
from benchmarks.job import Job, Ledger
from benchmarks.processes import Process
from tests.support.servers import RedisServer

STALL = 45
"""Seconds without one more task run, after which the rest count as lost."""


def percentile(values: Sequence[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]


class Lab(ExitStack):
    def __init__(self, contender: Contender, scale: float) -> None:
        super().__init__()
        self.contender = contender
        self.scale = scale
        self.module = f"benchmarks.contenders.{contender.package}"
        self._logs = count()

    def __enter__(self) -> Self:
        self.folder = Path(self.enter_context(TemporaryDirectory(prefix="soloq-bench-")))
        server = self.enter_context(RedisServer(self.folder / "redis"))
        self.url, self.redis = server.url, server.client()
        return self

    def scaled(self, size: float, least: int = 20) -> int:
        return max(least, round(size * self.scale))

    def start(self, name: str, command: list[str], environment: dict[str, str] | None = None) -> Process:
        if self.contender.source:
            environment = {**(environment or {}), "PYTHONPATH": f"{self.contender.source}:{ROOT}"}
        process = Process(command, self.folder / f"{name}-{next(self._logs)}.log", environment)
        self.callback(process.kill)
        return process

    def prepare(self, tasks: int, **settings: Any) -> None:
        """Makes room for tasks numbered from 0, and sets what producers and workers have in common."""
        self.ledger = Ledger.create(str(self.folder), tasks)
        self.job = Job(self.url, str(self.folder), count=tasks, **settings)

    def prepare_features(self, tasks: int, extras: dict[str, Any], **settings: Any) -> None:
        """The same for soloq alone, with the features that contenders/soloq_features.py describes."""
        self.module = "benchmarks.contenders.soloq_features"
        self.prepare(tasks, extras=extras, **settings)

    def produce(self, numbers: range | None = None, **settings: Any) -> float:
        """Enqueues from a process of its own, and returns tasks a second."""
        if numbers is not None:
            settings |= {"first": numbers.start, "count": len(numbers)}
        environment = self.job.changed(**settings).to_environment()
        return float(self.start("producer", self.contender.producer(self.module), environment).finish())

    def producer_microseconds(self) -> float:
        """The CPU time that the last Python producer took for each task."""
        return 1e6 * float((self.folder / "producer-cpu").read_text())

    def work(self, *arguments: str, **settings: Any) -> Process:
        job = self.job.changed(**settings)
        words = self.contender.worker.format(module=self.module, concurrency=job.concurrency).split()
        variables = self.contender.environment.items()
        environment = {name: value.format(concurrency=job.concurrency) for name, value in variables}
        environment |= job.to_environment()
        self.worker = self.start("worker", self.contender.command(*words, *arguments), environment)
        return self.worker

    def ready(self, processes: int = 1) -> list[int]:
        """The ids of the worker processes that have started, once there are that many (features only)."""
        self.worker.until(lambda: len(list(self.folder.glob("*.ready"))) >= processes, "the worker", 120)
        return [int(path.stem) for path in self.folder.glob("*.ready")]

    def wait(self, numbers: range | None = None, runs: int = 1) -> None:
        """Returns once each of these tasks has run exactly that often."""
        numbers = range(self.job.count) if numbers is None else numbers
        seen = self.ledger.runs[numbers.start : numbers.stop]

        def missing() -> int:
            counts = seen.tobytes()
            return sum(map(counts.count, range(runs)))

        while left := missing():
            self.worker.until(lambda: missing() < left, f"{left} of {len(numbers)} tasks to run", STALL)
            time.sleep(min(0.5, left / 1e6))
        if extra := len(numbers) - seen.tobytes().count(runs):
            raise BenchError(f"{extra} of {len(numbers)} tasks ran too often.")

    def drain(self, *arguments: str, numbers: range | None = None) -> float:
        """Starts a worker on the stored tasks, and returns tasks a second once it has warmed up."""
        numbers = range(self.job.count) if numbers is None else numbers
        self.work(*arguments)
        self.wait(numbers)
        # The first to fill the slots end together, as if they had taken no time.
        warm_up = min(max(len(numbers) // 10, self.job.concurrency), len(numbers) // 2)
        times = sorted(self.ledger.ran[numbers.start : numbers.stop])[warm_up - 1 :]
        return (len(times) - 1) / (times[-1] - times[0])

    def waits(self, **settings: Any) -> list[float]:
        """Milliseconds from due to started, for tasks sent one at a time to the running worker."""
        # The first task shows that the worker is up, and the first tenth warms the producer.
        self.produce(range(1), mode="paced")
        self.wait(range(1))
        self.produce(range(1, self.job.count), mode="paced", **settings)
        self.wait()
        measured = range(1 + self.job.count // 10, self.job.count)
        return [1000 * (self.ledger.ran[number] - self.ledger.due[number]) for number in measured]

    def redis_seconds(self) -> float:
        used = self.redis.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    def longest_call(self, action: Callable[[], object]) -> float:
        """Milliseconds for which one call held Redis during the action, or 0.5 if none took that long."""
        self.redis.config_set("slowlog-log-slower-than", 500, "slowlog-max-len", 1_000_000)
        self.redis.slowlog_reset()
        action()
        return (
            max((entry[2] for entry in self.redis.execute_command("SLOWLOG", "GET", -1)), default=500) / 1000
        )

    def worker_megabytes(self, combine: Callable[[Iterable[int]], int] = max) -> float:
        """Resident memory of the worker's largest process, or with `sum`, of them all."""
        return (combine(self.worker.family().values()) - self.ledger.bytes) / 1e6

    def milliseconds(self, program: str, *arguments: str) -> float:
        """How long one of the contender's commands takes, from start to exit."""
        start = time.perf_counter()
        command = self.contender.command(program, *arguments)
        # Waiting with a time limit would poll, and round the result up.
        self.start(program, command, {"SOLOQ_URL": self.url}).finish(timeout=None)
        return 1000 * (time.perf_counter() - start)
