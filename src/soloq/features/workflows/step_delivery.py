"""Bring the outcomes of workflows' steps from the steps' queues to those of their runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from soloq.errors import StoreError
from soloq.store.connection.operation import Operation
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.script import Script
from soloq.store.store import Store

_COLLECT = Script("workflows/step_queue")
_RUN_QUEUE = Script("workflows/run_queue", replicated=True)


class Collected(NamedTuple):
    found: bool
    """Whether tasks had ended unnoticed, so that there may be more."""
    in_use: bool
    has_more: bool
    """Whether outcomes were left for another call."""
    names: list[bytes]
    outcomes: list[bytes]


def collect(
    store: Store, run_queue: str, queue: str, worker: str | None, delivered: Sequence[bytes], *, at_once: bool
) -> Operation[Collected]:
    """Take what `queue` has for the runs of `run_queue`, and drop what has been `delivered`."""
    name = "" if queue == run_queue else run_queue
    request = {"action": "collect", "run_queue": name, "worker": worker, "at_once": at_once}
    found, in_use, outbox, has_more = yield from store.call(
        _COLLECT, store.queue_key(queue), request, delivered
    )
    return Collected(bool(found), bool(in_use), bool(has_more), outbox[::2], outbox[1::2])


def deliver(store: Store, run_queue: str, outcomes: Sequence[bytes]) -> Operation[None]:
    yield from store.call(_RUN_QUEUE, store.queue_key(run_queue), {"action": "deliver"}, outcomes)


def before_cancel(store: Store, run_queue: str, step_queues: Iterable[str] | None = None) -> Operation[None]:
    """Tell runs of the steps that have ended, since a cancel would take those for cancelled.

    By default it looks in every queue where runs of `run_queue` have steps.
    """
    if step_queues is None:
        listed = yield from store.command("ZRANGE", store.queue_key(run_queue, "step_queues"), 0, -1)
        step_queues = [name.decode() for name in listed]
    for queue in step_queues:
        # A shard that is down must not prevent the cancel.
        with suppress(StoreError):
            yield from fail_fast(store, _catch_up(store, run_queue, queue))


def _catch_up(store: Store, run_queue: str, queue: str) -> Operation[None]:
    """It waits for no empty outbox, which a busy queue may never have. Workers drop the last batch."""
    delivered: list[bytes] = []
    while True:
        collected = yield from collect(store, run_queue, queue, None, delivered, at_once=True)
        if collected.outcomes:
            yield from deliver(store, run_queue, collected.outcomes)
        if not (collected.found or collected.has_more):
            return
        delivered = collected.names
