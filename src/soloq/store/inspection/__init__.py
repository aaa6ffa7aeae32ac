"""The inspector's operations, and the few parts that they share."""

from __future__ import annotations

from typing import Any

from soloq.errors import QueueNotFoundError
from soloq.info import TaskState
from soloq.model.validation import brief, spelling_hint
from soloq.store import constants
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import Operation
from soloq.store.operations.maintenance import queue_names
from soloq.store.operations.reading import glob_escaped
from soloq.store.operations.shards import SIGNS_OF_A_QUEUE
from soloq.store.store import Store

LISTED_STATES = [TaskState(state) for state in constants.LISTED_STATES]
SCAN_COUNT = 1000
_NAMES_HINTED = 20


def number(stored: bytes | None) -> int:
    """A counter's value. One that is spoilt reads as 0."""
    return int(stored) if stored and stored.isdigit() and len(stored) < 20 else 0


def given(**fields: Any) -> dict[str, Any]:
    """A script's request. What is None is left out."""
    return {name: value for name, value in fields.items() if value is not None}


def scan_keys(
    store: Store, queue: str, pattern: str, cursor: int, count: int = SCAN_COUNT
) -> Operation[tuple[int, list[bytes]]]:
    """One SCAN call on the queue's server. `pattern` is for what follows the queue's prefix."""
    base = store.queue_key(queue)
    command = ("SCAN", str(cursor), "MATCH", glob_escaped(base) + pattern, "COUNT", count)
    following, keys = raise_on_error((yield from store.link.request(base, [command]))[0])
    return int(following), keys


def has_tasks(store: Store, queue: str) -> Operation[bool]:
    keys = [store.queue_key(queue, name) for name in (*LISTED_STATES, "archived:older", "groups")]
    return bool((yield from store.command("EXISTS", *keys)))


def require_queue(store: Store, queue: str) -> Operation[None]:
    """A queue exists if it is listed, or if it has tasks all the same."""
    # In a Cluster the list may be on a shard that is down, while the queue's own is up.
    signs = [store.queue_key(queue, name) for name in SIGNS_OF_A_QUEUE]
    if store.link.topology.sharded and (yield from store.command("EXISTS", *signs)):
        return
    if (yield from store.command("SISMEMBER", store.global_key("queues"), queue)):
        return
    if not (yield from has_tasks(store, queue)):
        known = yield from queue_names(store)
        hint = spelling_hint(queue, known)
        if len(known) > _NAMES_HINTED and not hint.endswith("?"):
            hint = f"None of the {len(known):,} queues has a name like it."
        if not known:
            hint = "A queue appears with its first task, and this store has none: check the URL."
        raise QueueNotFoundError(f"there is no queue {brief(queue)}. {hint}")
