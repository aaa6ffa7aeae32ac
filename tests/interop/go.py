"""Go Asynq v0.26.0 as a peer on the test's server. Ask for the fixture `go`, or `start_go` for several.

Outside this folder, first put `from tests.interop.go import go, go_program, start_go` in a conftest.py.

    info = go.enqueue("email", b"{}", unique=60, queue="low")   # soloq's option names; raises GoError
    go.serve(handlers={"email": "fail"}, queues={"low": 1})
    go.wait_for_runs(1)[0].Retried
    go.GetTaskInfo("low", info.ID).State                        # any method of Go's Inspector
    go.ListRetryTasks("low", page=1, page_size=30)              # everything, if no page is asked for

Answers have Go's field names, with bytes, state names, seconds and datetimes (None for Go's zero time).
Go reads the real clock, whatever `advance` has done.
"""

import base64
import contextlib
import fcntl
import json
import os
import shutil
import subprocess
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.servers import wait_for

ROOT = Path(__file__).parents[2]
STATES = [None, "active", "pending", "scheduled", "retry", "archived", "completed", "aggregating"]
TIMES = "LastFailedAt Deadline NextProcessAt CompletedAt Timestamp Date Started Next Prev EnqueuedAt".split()  # noqa: SIM905
READERS = {
    "State": STATES.__getitem__,
    **dict.fromkeys(("Payload", "TaskPayload", "Result"), lambda text: base64.b64decode(text or "")),
    **dict.fromkeys(("Timeout", "Retention", "Latency"), lambda nanoseconds: nanoseconds / 1e9),
    **dict.fromkeys(TIMES, lambda text: None if text.startswith("0001") else datetime.fromisoformat(text)),
}


class GoError(Exception):
    """`kind` is duplicate, id_conflict, queue_not_found, queue_not_empty, task_not_found or other."""

    def __init__(self, error, kind):
        super().__init__(f"{kind}: {error}")
        self.kind = kind


def _write(value):
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value.isoformat()


def _read(value, name=None):
    if name in READERS:
        return READERS[name](value)
    if name in ("Headers", "Queues"):
        return value or {}
    if isinstance(value, dict):
        return SimpleNamespace(**{field: _read(item, field) for field, item in value.items()})
    return [_read(item) for item in value] if isinstance(value, list) else value


def _task(type, payload=None, headers=None, **options):
    return {"type": type, "payload": payload, "headers": headers, "options": options}


class GoPeer:
    def __init__(self, program, url):
        self.process = subprocess.Popen([program, url], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def _ask(self, op, **request):
        self.process.stdin.write(json.dumps({"op": op, **request}, default=_write).encode() + b"\n")
        self.process.stdin.flush()
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise GoError(**answer)
        return _read(answer["value"])

    def enqueue(self, type, payload=None, **options):
        """It takes those of soloq's options that Go has. A payload of None is Go's nil."""
        return self._ask("enqueue", task=_task(type, payload, **options))

    def serve(self, handlers=None, concurrency=10, retry_delay=3600, group_grace=1, **config):
        """Start a server. It recovers lost leases once, now, and not again for a minute.

        `handlers` maps a type to succeed (the default), echo (the payload is the result), fail, skip, revoke
        or hang (until `release`). With `aggregate="TYPE"`, a group becomes one task of that type, whose
        payload is those of the members joined by commas. Also: queues, strict, group_max_size.
        """
        config.update(
            handlers=handlers, concurrency=concurrency, retry_delay=retry_delay, group_grace=group_grace
        )
        self._ask("serve", server=config)

    def runs(self):
        """The attempts that have started: ID, Queue, Type, Payload, Headers, Retried, MaxRetry, Deadline."""
        return self._ask("runs")

    def wait_for_runs(self, count):
        return wait_for(lambda: len(runs := self.runs()) >= count and runs, f"{count} runs in Go")

    def release(self):
        """Let every hanging handler succeed, now and from now on."""
        self._ask("release")

    def schedule(self, spec, type, payload=None, **options):
        """Start a scheduler with this one entry, and return the entry's id."""
        return self._ask("schedule", entries=[{"spec": spec, "task": _task(type, payload, **options)}])[0]

    def inspect(self, method, *args, page=1, page_size=0):
        value = self._ask(
            "inspect", inspect={"method": method, "args": args, "page": page, "page_size": page_size}
        )
        return [] if value is None and method.startswith(("List", "Groups", "Servers", "Queues")) else value

    def __getattr__(self, method):
        if not method[0].isupper():
            raise AttributeError(method)
        return partial(self.inspect, method)

    def shutdown(self):
        """Stop the server and the scheduler in good order. What still runs is requeued."""
        self._ask("shutdown")

    def kill(self):
        """Crash."""
        self.process.kill()
        self.process.communicate()

    def close(self):
        if self.process.returncode is None:
            try:
                self.shutdown()
            finally:
                self.kill()


def _unavailable(reason):
    (pytest.fail if os.environ.get("SOLOQ_REQUIRE_TOOLS") == "1" else pytest.skip)(reason)


def build_go(module):
    """Returns the program, or skips the test where Go or the module's dependencies cannot be had."""
    if not shutil.which("go"):
        _unavailable("Go is not installed")
    download = subprocess.run(["go", "mod", "download"], cwd=module, capture_output=True, text=True)
    if download.returncode:
        _unavailable(f"Go Asynq cannot be downloaded: {download.stderr.strip()}")
    program = ROOT / ".tools" / f"go-{module.name}"
    program.parent.mkdir(exist_ok=True)
    # Go leaves a program that is up to date alone, so only the first test process pays.
    with open(program.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["go", "build", "-buildvcs=false", "-o", program, "."], cwd=module, check=True)
    return program


@pytest.fixture(scope="session")
def go_program():
    return build_go(Path(__file__).parent / "peer")


@pytest.fixture
def start_go(go_program, url):
    with contextlib.ExitStack() as peers:
        yield lambda url=url: peers.enter_context(contextlib.closing(GoPeer(go_program, url)))


@pytest.fixture
def go(start_go):
    return start_go()
