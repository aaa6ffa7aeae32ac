"""The work on workflows that scripts leave for later, since it is long or is in another queue."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from soloq.errors import StoreError
from soloq.store.connection.operation import Operation
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.script import Script
from soloq.store.store import Store

_ROUND = Script("workflows/run_queue")
_STEP_QUEUE = Script("workflows/step_queue", replicated=True)


class Job(NamedTuple):
    """See workflows/jobs.lua. `subject` is the steps' queue ('' for the run's own), or the run to check."""

    kind: str
    token: str
    first: int
    stop: int
    subject: str


def take(
    store: Store, queue: str, done: Sequence[bytes], in_use: Sequence[str], *, at_once: bool
) -> Operation[tuple[dict[bytes, Job], list[str]]]:
    """Returns jobs, by what to pass as `done`, and the other queues in which its runs have had steps."""
    request = {"action": "round", "in_use": in_use, "at_once": at_once}
    jobs, queues = yield from store.call(_ROUND, store.queue_key(queue), request, done)
    return {job: Job(*msgspec.msgpack.decode(job)) for job in jobs}, [name.decode() for name in queues]


def release(store: Store, run_queue: str, job: Job) -> Operation[None]:
    """Do a job of the kind "stop", or "release" if the run is gone and wants no outcomes."""
    first, base = job.first, store.queue_key(job.subject or run_queue)
    while first < job.stop:
        request = {
            "action": "release",
            "kind": job.kind,
            "token": job.token,
            "first": first,
            "stop": job.stop,
        }
        first = yield from store.call(_STEP_QUEUE, base, request)


def release_all(store: Store, run_queue: str) -> Operation[None]:
    """For a queue that has no run left, and may have no worker. Its other jobs are dropped."""
    jobs: dict[bytes, Job] = {}
    while jobs := (yield from take(store, run_queue, list(jobs), (), at_once=True))[0]:
        for job in jobs.values():
            if job.kind != "cycle":
                yield from release(store, run_queue, job)


def stop_steps(store: Store, run_queue: str, *, here: bool = True) -> Operation[None]:
    """Stop now the steps of runs that were cancelled, since the runs' queue may have no worker.

    Without `here`, only those in other queues, whose workers would otherwise start them.
    """
    key = store.queue_key(run_queue, "run_jobs")
    # The cancel is stored, and workers will do whatever this does not.
    with suppress(StoreError):
        for stored in (yield from store.command("ZRANGE", key, 0, -1)):
            job = Job(*msgspec.msgpack.decode(stored))
            if job.kind != "cycle" and (here or job.subject):
                yield from fail_fast(store, release(store, run_queue, job))
                yield from store.command("ZREM", key, stored, writes=True)
