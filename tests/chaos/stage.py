"""One deployment under load and faults, from its start to its audit."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import Queue
from typing import NamedTuple

from tests.chaos import audit, faults, ledger
from tests.chaos.policies import QUEUES
from tests.supervisor.command import ROOT, WorkerCommand
from tests.support.proxy import Proxy
from tests.support.servers import ClusterSet, RedisServer, SentinelSet, wait_for

_PRODUCERS = 2
_DRAIN_SECONDS = 120


class Plan(NamedTuple):
    deployment: str
    tasks: int
    """The least that are stored. Producers go on for as long as the faults do."""
    seconds: float
    faults: dict
    """How often each strikes."""
    workers: tuple = (2, 1, 1)
    """The processes of each supervisor."""
    shuffled: bool = True


class Store:
    def __init__(self, deployment, folder, cleanup):
        if deployment == "single":
            # Redis writes the file before it answers. Syncing matters only if the machine dies.
            settings = "appendonly yes", "appendfsync no", "auto-aof-rewrite-min-size 8mb"
            self.server = cleanup.enter_context(RedisServer(folder, *settings))
            self.proxy = cleanup.enter_context(Proxy(self.server.port))
            self.url, self.primaries = self.proxy.url, lambda: [self.server]
        elif deployment == "sentinel":
            self.servers = cleanup.enter_context(SentinelSet(folder, down_after=4))
            self.url, self.primaries = self.servers.url, lambda: [self.servers.primary()]
        else:
            self.servers = cleanup.enter_context(ClusterSet(folder, replicas=1, node_timeout=15))
            self.url, self.primaries = self.servers.url, self.servers.primaries


class Worker:
    """A supervisor, and those that take its place."""

    def __init__(self, folder, name, processes, env):
        self._logs = (folder / f"worker-{name}-{life}.log" for life in range(10**6))
        self._options = [
            *(f"--processes={processes}", "--concurrency=30", f"--kill-after={faults.KILL_AFTER}"),
            f"--shutdown-timeout={faults.SHUTDOWN_TIMEOUT}",
        ]
        self._env = env
        self.command = None
        self.restart()

    def restart(self):
        """Returns the processes that the last supervisor had."""
        pids = [record["pid"] for record in self.command.records("worker serves")] if self.command else []
        self.command = WorkerCommand(next(self._logs), "tests.chaos.app:app", *self._options, env=self._env)
        return pids

    def serving(self):
        return self.command.serving(timeout=90)


def run(plan, seed, folder):
    """Returns an `audit.Report`."""
    folder.mkdir(parents=True)
    with ExitStack() as cleanup:
        store = Store(plan.deployment, folder / "redis", cleanup)
        env = {"SOLOQ_URL": store.url, ledger.FOLDER: str(folder)}
        workers = [Worker(folder, name, count, env) for name, count in enumerate(plan.workers)]
        for worker in workers:
            cleanup.callback(lambda worker=worker: worker.command.kill())
        producers = [_start_producer(plan, seed, index, env, cleanup) for index in range(_PRODUCERS)]
        for worker in workers:
            worker.serving()
        wait_for(lambda: sum(path.stat().st_size for path in folder.glob("*.ledger")) > 20_000, "a load")
        problems = _inflict_all(plan, seed, store, workers, folder)
        (folder / "enough").touch()
        problems += [f"a producer exited with {p.returncode}" for p in producers if p.wait(600)]
        with suppress(TimeoutError):
            wait_for(lambda: _is_drained(store), "the queues to drain", _DRAIN_SECONDS)
        for worker in workers:
            worker.serving()
            if status := worker.command.stop(timeout=60):
                problems.append(f"a supervisor exited with {status}")
        for log in folder.glob("worker-*.log"):
            lines = log.read_text().splitlines()
            alarming = [line for line in lines if '"critical"' in line or not line.startswith("{")]
            problems += [f"{log.name}: {line[:1000]}" for line in alarming[:3]]
        report = audit.of_ledgers(ledger.read(folder))
        for server in store.primaries():
            with server.client() as client:
                report.problems += audit.of_store(client, report.fatal_ids)
        report.problems += problems
        return report


def _start_producer(plan, seed, index, env, cleanup):
    # About one request in seven is refused or merged.
    quota = -(-plan.tasks // _PRODUCERS)
    numbers = index, seed, quota, round(1.2 * quota / plan.seconds)
    command = [sys.executable, "-m", "tests.chaos.producer", *map(str, numbers)]
    producer = cleanup.enter_context(subprocess.Popen(command, cwd=ROOT, env=os.environ | env))
    cleanup.callback(producer.kill)
    return producer


def _inflict_all(plan, seed, store, workers, folder):
    """The seed fixes the workload, and the faults' order and lengths. The system decides the interleaving."""
    book, began = ledger.Ledger(folder), time.monotonic()
    specs = [spec for spec, count in plan.faults.items() for _ in range(count)]
    if plan.shuffled:
        random.Random(seed).shuffle(specs)
    free = {"worker": Queue(), "store": Queue()}
    for kind, victim in [("store", store), *(("worker", worker) for worker in workers)]:
        free[kind].put(victim)

    def inflict(place, spec):
        time.sleep(max(0, began + plan.seconds * place / len(specs) - time.monotonic()))
        victim, start = free[spec.victim].get(), time.time()
        try:
            effects = spec.inflict(victim, random.Random(f"{seed} fault {place}")) or {}
            if spec.name:
                book.write(ledger.Fault(spec.name, start, time.time(), **effects))
        finally:
            free[spec.victim].put(victim)

    with ThreadPoolExecutor(1) as on_store, ThreadPoolExecutor(len(workers)) as on_workers:
        pools = {"store": on_store, "worker": on_workers}
        done = [(spec, pools[spec.victim].submit(inflict, place, spec)) for place, spec in enumerate(specs)]
    book.close()
    return [f"{spec.name}: {future.exception()!r}" for spec, future in done if future.exception()]


def _is_drained(store):
    time.sleep(0.1)
    for server in store.primaries():
        with server.client() as client:
            for queue in QUEUES:
                keys = [f"asynq:{{{queue}}}:{state}" for state in ("pending", "active", "scheduled", "retry")]
                # KEYS tells whether this shard has the queue, where EXISTS would be refused.
                if client.keys(f"asynq:{{{queue}}}:processed") and client.exists(*keys):
                    return False
    return True
