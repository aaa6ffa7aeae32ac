"""The servers, workers and producers of one run."""

import itertools
import os
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.chaos import ledger
from tests.supervisor.command import ROOT, WorkerCommand
from tests.support.clock import server_clock
from tests.support.proxy import Proxy
from tests.support.servers import ClusterSet, RedisServer, SentinelSet, wait_for

KILL_AFTER = 4
PATIENCE = 300
"""Seconds for whatever must happen in the end. Several outages may come first."""


def eventually(condition, what, timeout=PATIENCE):
    """Like `wait_for`, for conditions that cost too much to check 20 times a second."""
    return wait_for(lambda: condition() or time.sleep(0.2), what, timeout)


class Store:
    """With one address, each process reaches it through a link of its own."""

    def __init__(self, deployment, folder, cleanup):
        self.links, self.server, self._cleanup = [], None, cleanup
        self.folder = folder
        self._folders = (folder / f"server{n}" for n in itertools.count())
        if deployment == "single":
            self.clock = cleanup.enter_context(server_clock(folder))
            self.server = self.add_server()
            self.primaries = lambda: [self.server]
        elif deployment == "sentinel":
            self.servers = cleanup.enter_context(SentinelSet(folder, down_after=4))
            self.primaries = lambda: [self.servers.primary()]
        else:
            self.servers = cleanup.enter_context(ClusterSet(folder, replicas=1, node_timeout=8))
            self.primaries = self.servers.primaries
        self.url, _ = self.connect()

    def add_server(self):
        # Redis writes the file before it answers. Syncing matters only if the machine dies.
        settings = "appendonly yes", "appendfsync no", "auto-aof-rewrite-min-size 32mb"
        return self._cleanup.enter_context(RedisServer(next(self._folders), *settings))

    def connect(self):
        """Returns a URL, and its link if it has one."""
        if self.server is None:
            return self.servers.url, None
        self.links.append(link := self._cleanup.enter_context(Proxy(self.server.port)))
        return link.url, link


class Worker:
    """A supervisor, and those that take its place."""

    def __init__(self, index, processes, plan, store, folder, cleanup):
        self.index = index
        url, self.link = store.connect()
        self._logs = (folder / f"worker-{index}-{life}.log" for life in itertools.count())
        self._linger_order = folder / f"linger-{index}"
        self._options = [
            *(f"--processes={processes}", "--concurrency=50", f"--lease={plan.lease}"),
            *(f"--kill-after={KILL_AFTER}", "--shutdown-timeout=0.5"),
        ]
        self._env = {
            "SOLOQ_URL": url,
            ledger.FOLDER: str(folder),
            "SOLOQ_CHAOS_WORKER": str(index),
            **plan.env,
        }
        self.command = None
        self.restart()
        cleanup.callback(lambda: self.command.kill())

    def restart(self):
        """Returns the processes that the last supervisor had."""
        pids = [record["pid"] for record in self.command.records("worker serves")] if self.command else []
        log = next(self._logs)
        env = self._env | {"SOLOQ_CHAOS_LIFE": log.stem.rpartition("-")[2]}
        self.command = WorkerCommand(log, "tests.chaos.app:app", *self._options, env=env)
        return pids

    def serving(self):
        return self.command.serving(timeout=PATIENCE)

    def stop(self):
        self.serving()
        status = self.command.stop(timeout=PATIENCE)
        assert status == 0, f"a supervisor exited with {status} after TERM"

    @contextmanager
    def lingering(self, *, deaf=False):
        """A few attempts that hold a key or a permit work on until the block ends, or until told to stop."""
        obeyed = self._linger_order.with_suffix(".obeyed")
        obeyed.unlink(missing_ok=True)
        _write_whole(self._linger_order, "deaf" if deaf else "polite")
        try:
            eventually(obeyed.exists, "an attempt to linger")
            time.sleep(0.3)
            yield
        finally:
            self._linger_order.unlink()


class Producer:
    def __init__(self, index, numbers, store, folder, cleanup):
        url, self.link = store.connect()
        self._order = folder / f"order-{index}"
        command = [sys.executable, "-m", "tests.chaos.producer", *map(str, (index, *numbers))]
        env = os.environ | {"SOLOQ_URL": url, ledger.FOLDER: str(folder)}
        with open(folder / f"producer-{index}.log", "wb") as log:
            self.process = subprocess.Popen(command, cwd=ROOT, env=env, stderr=log)
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)

    def obey(self, order):
        """Returns once it has, and has enqueued a round of tasks after that."""
        _write_whole(self._order, order)
        eventually(
            lambda: not self._order.exists() or self.process.poll(), f"a producer to {order} and go on"
        )


def _write_whole(path, text):
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)
