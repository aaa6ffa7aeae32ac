"""`soloq worker` as a real process, with its JSON log in a file."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.servers import wait_for

ROOT = Path(__file__).parents[2]


def _processes():
    listing = subprocess.run(["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="], capture_output=True, text=True)
    rows = [line.split(None, 3) for line in listing.stdout.splitlines()]
    return [(int(pid), int(parent), "".join(args)) for pid, parent, state, *args in rows if state[0] != "Z"]


def alive(pids):
    return set(pids) & {pid for pid, _, _ in _processes()}


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class WorkerCommand:
    def __init__(self, log, target, *options, env):
        self.log = Path(log)
        command = [sys.executable, "-m", "soloq", "worker", target, "--log-format=json", *map(str, options)]
        with open(self.log, "ab") as file:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self.pid = self.process.pid

    def records(self, containing=""):
        lines = self.log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if containing in line and line.startswith("{")]

    def children(self, program="supervisor.child"):
        return [pid for pid, parent, args in _processes() if parent == self.pid and program in args]

    def serving(self, count=1, timeout=30):
        """Wait for that many living children to have started, and return their pids."""

        def started():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            logged = {record["pid"] for record in self.records("worker serves")}
            pids = sorted(logged.intersection(self.children())) if len(logged) >= count else []
            return len(pids) >= count and pids

        return wait_for(started, "worker processes to serve", timeout)

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self, timeout=30):
        return self.process.wait(timeout)

    def stop(self, timeout=30):
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self):
        """Kill the supervisor alone, and see its children go."""
        if self.process.poll() is None:
            children = self.children(program="")
            self.process.kill()
            self.wait()
            wait_for(lambda: not alive(children), "the children to die with their supervisor")
