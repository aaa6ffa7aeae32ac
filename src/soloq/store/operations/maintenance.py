"""Background work on a queue: forward due tasks, delete expired records, and repair stale keys."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from soloq.errors import StoreFullError
from soloq.store.connection.operation import Operation, Sleep
from soloq.store.operations import archive
from soloq.store.operations.enqueue import list_queue
from soloq.store.operations.leases import ClockLead
from soloq.store.operations.polling import poll_queues
from soloq.store.script import Script
from soloq.store.store import Store

_FORWARD = Script("forward")
_MAINTENANCE = Script("maintenance")

# The most batches of each job in one round. Batches that change something are not counted.
# docs/uniqueness.md states how many keys that comes to.
_MAINTENANCE_JOBS = {
    "leaseless": 1,
    "lines": 200,
    "keys": 100,
    "spellings": 100,
    "tags": 20,
    "waits": 10,
    "completed": 1,
}
_MAINTAINED_KEYS = "active", "completed", "keys", "spellings", "tags", "waits", *archive.KEYS_TO_TRIM


_read_lead = msgspec.msgpack.Decoder(ClockLead).decode


class Forwarded(NamedTuple):
    moved: int
    pending: bool
    paused: bool
    next_due: float | None
    """In seconds from now, like `next_lease_end`."""
    next_lease_end: float | None
    store_time: float
    """Without the offset that tests may add."""
    has_lease_from_the_future: bool
    leases_moved: float
    """The total by which steps of the clock have moved the queue's leases."""
    earlier_lead: ClockLead | None
    """The last that a caller gave, if the queue has leases."""


def forward(store: Store, queue: str, lead: ClockLead | None = None) -> Operation[Forwarded]:
    """Make one batch of due tasks pending. `lead` is stored for later callers, as their `earlier_lead`."""
    reply = yield from store.call(_FORWARD, store.queue_key(queue), {"lead": lead})
    moved, pending, paused, *times, now_us, ahead, leases_moved, earlier_lead = reply
    next_due, lease_end = (None if ms is None else ms / 1000 for ms in times)
    clock = now_us / 1e6, bool(ahead), float(leases_moved or 0), earlier_lead and _read_lead(earlier_lead)
    return Forwarded(moved, bool(pending), bool(paused), next_due, lease_end, *clock)


def queue_names(store: Store) -> Operation[list[str]]:
    names = yield from store.command("SMEMBERS", store.global_key("queues"))
    return sorted(name.decode(errors="replace") for name in names)


def needing_maintenance(store: Store, queues: Sequence[str]) -> Operation[list[str]]:
    """Queues on a shard that is down are left out, so that the others are still maintained."""
    found = yield from poll_queues(store, queues, patient=False, key_names=_MAINTAINED_KEYS)
    return [queue for queue, has_any in found.items() if has_any]


def run_maintenance(
    store: Store, queue: str, *, force: bool = False, pause: float = 0
) -> Operation[dict[str, int]]:
    """One round, unless another worker has just had it. Returns how much each job changed.

    It rests for `pause` after each batch that found nothing to do.
    """
    base = store.queue_key(queue)
    if not force and not (yield from store.call(_MAINTENANCE, base, {"job": "start_round"}))[0]:
        return {}
    done = dict.fromkeys(_MAINTENANCE_JOBS, 0) | {"archived": (yield from archive.trim(store, queue))}
    for job, batches_left in _MAINTENANCE_JOBS.items():
        more = True
        while more and batches_left:
            changed, more = yield from store.call(_MAINTENANCE, base, {"job": job})
            done[job] += changed
            if more and not changed:
                batches_left -= 1
                yield Sleep(pause)
    # A Go client lists a queue only once, so not again after it was removed.
    if (yield from needing_maintenance(store, [queue])):
        # A full Redis needs the maintenance of the other queues more.
        with suppress(StoreFullError):
            yield from list_queue(store, queue)
    return done
