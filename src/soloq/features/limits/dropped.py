"""Notice the limits that a deploy has dropped from a task type, and release their waiters."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from soloq.errors import StoreFullError
from soloq.features.limits.store import LONGEST_FALLBACK
from soloq.info import TaskState
from soloq.model.task_filter import TaskFilter
from soloq.store.connection.operation import Command, Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.inspection import actions
from soloq.store.operations.reading import now, read_each, text
from soloq.store.store import Store


class LimitedType(NamedTuple):
    """A task type that has waited for a limit. A queue's sorted set `limits` lists them."""

    queue: str
    type: str
    limit: str

    @property
    def member(self) -> str:
        """Its name in the sorted set. A limit's name has no braces."""
        return f"{self.limit}}}{self.type}"


def limited_types(store: Store, queues: Sequence[str]) -> Operation[list[tuple[LimitedType, float]]]:
    """The limited types of these queues, each with the seconds since a worker last marked it as in use."""
    commands = [("ZRANGE", store.queue_key(queue, "limits"), 0, -1, "WITHSCORES") for queue in queues]
    rows = yield from read_each(store, commands)
    moment = (yield from now(store)) if any(rows) else 0
    found = []
    for queue, row in zip(queues, rows, strict=True):
        for member, score in zip((row or [])[::2], (row or [])[1::2], strict=True):
            limit, _, type = text(member).partition("}")
            found.append((LimitedType(queue, type, limit), abs(moment - float(score))))
    return found


def mark_in_use(store: Store, types: Sequence[LimitedType], *, add: bool) -> Operation[None]:
    """Record that these limits still apply. Only with `add` are new ones listed."""
    moment = (yield from now(store)) if types else 0
    commands: list[Command] = []
    for limited in types:
        key = store.queue_key(limited.queue, "limits")
        commands.append(("ZADD", key, *([] if add else ["XX"]), moment, limited.member))
        if add:
            commands += ("ZREMRANGEBYRANK", key, 0, -MAX_BATCH - 1), ("EXPIRE", key, 2 * LONGEST_FALLBACK)
    with suppress(StoreFullError):
        yield from store.scatter(commands)


def release_waiters(store: Store, limited: LimitedType) -> Operation[int]:
    """Make the waiting tasks pending. Returns how many."""
    # Keeps other workers from doing the same meanwhile.
    yield from mark_in_use(store, [limited], add=False)
    result = yield from actions.on_state(
        store,
        limited.queue,
        "run",
        TaskState.SCHEDULED,
        where=TaskFilter(type=limited.type, waits_for="limit"),
        due_within=LONGEST_FALLBACK,
    )
    yield from store.command("ZREM", store.queue_key(limited.queue, "limits"), limited.member)
    return result.done
