"""Find the queues that have work, with no script."""

from __future__ import annotations

from collections.abc import Sequence

from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import Operation, is_transient
from soloq.store.store import Store

_TASK_KEYS = "pending", "scheduled", "retry", "due", "lease"
"""A queue has one of these keys while it has waiting or running tasks."""


def poll_queues(
    store: Store, queues: Sequence[str], *, patient: bool, key_names: Sequence[str] = _TASK_KEYS
) -> Operation[dict[str, bool]]:
    """Whether each queue has any of these keys. Unless `patient`, unreachable shards are left out."""
    bases = map(store.queue_key, queues)
    requests = [(base, ("EXISTS", *[base + name for name in key_names])) for base in bases]
    replies = yield from store.link.scatter(requests, patient=patient)
    return {
        queue: bool(raise_on_error(reply))
        for queue, reply in zip(queues, replies, strict=True)
        if not is_transient(reply)
    }
