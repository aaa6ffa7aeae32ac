"""Bring the outcomes of workflows' steps from the steps' queues to those of their runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from soloq.features.streams import store as streams
from soloq.store.connection.operation import Operation
from soloq.store.script import Script
from soloq.store.store import Store

_COLLECT = Script("workflows/step_queue")
_RUN_QUEUE = Script("workflows/run_queue", replicated=True)


class Collected(NamedTuple):
    found: bool
    """Whether tasks had ended unnoticed, so that there may be more."""
    in_use: bool
    names: list[bytes]
    outcomes: list[bytes]


def collect(
    store: Store, run_queue: str, queue: str, worker: str | None, delivered: Sequence[bytes], *, at_once: bool
) -> Operation[Collected]:
    """Take what `queue` has for the runs of `run_queue`, and drop what has been `delivered`."""
    name = "" if queue == run_queue else run_queue
    request = {"action": "collect", "run_queue": name, "worker": worker, "at_once": at_once}
    found, in_use, waiting, has_events = yield from store.call(
        _COLLECT, store.queue_key(queue), request, delivered
    )
    if has_events:
        # First, so that a step's events come before whatever its run emits next.
        yield from streams.relay(store, queue, run_queue)
    return Collected(bool(found), bool(in_use or has_events), waiting[::2], waiting[1::2])


def deliver(store: Store, run_queue: str, outcomes: Sequence[bytes]) -> Operation[None]:
    yield from store.call(_RUN_QUEUE, store.queue_key(run_queue), {"action": "deliver"}, outcomes)
