"""Remove a queue and all that belongs to it."""

from __future__ import annotations

from soloq.errors import QueueNotEmptyError
from soloq.info import TaskState
from soloq.snapshots import OnProgress
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.inspection import actions, has_tasks, queues, scan_keys
from soloq.store.operations.enqueue import list_queue
from soloq.store.script import Script
from soloq.store.store import Store

_REMOVE = Script("inspect/remove", replicated=True)
# Scheduled tasks go first, since followers are among them, and the forwarder moves tasks down this list.
_ORDER = [TaskState(s) for s in ("scheduled", "retry", "aggregating", "pending", "archived", "completed")]
_ROUNDS = 3


def remove(store: Store, queue: str, *, force: bool, progress: OnProgress | None) -> Operation[int]:
    """Returns how many tasks went with it."""
    deleted = 0

    def on_batch(seen: int, _: int) -> None:
        if progress:
            progress(min(deleted + seen, total), total)

    if schedules := (yield from store.command("ZCARD", store.queue_key(queue, "schedules:due"))):
        raise QueueNotEmptyError(
            f"queue {queue!r} has stored schedules ({schedules:,}). Delete them, or save them to another one."
        )
    for _ in range(_ROUNDS):
        (info,) = yield from queues.stats(store, [queue], memory=False)
        sets = yield from store.command("EXISTS", store.queue_key(queue, "aggregation_sets"))
        if not force and info.size > info.completed:
            raise QueueNotEmptyError(
                f"queue {queue!r} still has tasks ({info.size - info.completed:,}). Force the removal to "
                "delete them with it."
            )
        if info.active or sets:
            raise QueueNotEmptyError(
                f"queue {queue!r} has tasks that are running or being aggregated. Pause it, then cancel "
                f"them or let them end.{f' {deleted:,} other tasks were deleted.' if deleted else ''}"
            )
        total = deleted + info.size
        for state in _ORDER if force else [TaskState.COMPLETED]:
            result = yield from actions.on_state(store, queue, "delete", state, progress=on_batch, force=True)
            deleted += result.done
        if force:
            yield from actions.finish_deletions(store, queue)
        if (yield from _delete_leftovers(store, queue, force)):
            return deleted
    raise QueueNotEmptyError(
        f"{deleted:,} tasks of queue {queue!r} were deleted, but more keep arriving. Stop its producers."
    )


def _leftovers(store: Store, queue: str) -> Operation[list[bytes]]:
    found, cursor = [], None
    while cursor != 0:
        cursor, keys = yield from scan_keys(store, queue, "*", cursor or 0)
        found += keys
    # Go allows a queue named `a}:b`, whose keys start like those of the queue `a`.
    others = [other for other in (yield from queues.names(store)) if other.startswith(queue + "}:")]
    return [key for key in found if not key.startswith(tuple(store.queue_key(o).encode() for o in others))]


def _delete_leftovers(store: Store, queue: str, force: bool) -> Operation[bool]:
    """Delete what is left, and unlist the queue. Stops, and returns False, once the queue has a task."""
    base, keys = store.queue_key(queue), (yield from _leftovers(store, queue))
    if not force and any(key.startswith(f"{base}g:".encode()) for key in keys):
        raise QueueNotEmptyError(
            f"queue {queue!r} has tasks in a group that is not listed. Run soloq doctor, or use force."
        )
    # The pause goes last, so that it holds if the queue has to stay.
    paused = f"{base}paused".encode()
    keys = [key for key in keys if key != paused]
    for start in range(0, len(keys), MAX_BATCH):
        if not (yield from store.call(_REMOVE, base, {}, keys[start : start + MAX_BATCH])):
            return False
    if not (yield from store.call(_REMOVE, base, {}, [paused])):
        return False
    yield from store.command("SREM", store.global_key("queues"), queue, writes=True)
    # The next enqueue lists the queue again, on a Cluster once the marker is gone. One just before did not.
    yield from store.command("DEL", base + "listed")
    if (yield from has_tasks(store, queue)):
        yield from list_queue(store, queue)
        return False
    return True
