"""Refuse a write that would make Redis evict, and tell the user what holds the memory."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from soloq.errors import StoreError, StoreFullError
from soloq.store.connection.operation import Operation
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.script import Script
from soloq.store.store import Store

_MEMORY_USE = Script("memory_use", writes=False)
_MOST_QUEUES = 100
# A full Redis refuses many calls a second, and one report serves them all.
_REPORT_HOLDS = 5.0
BYTES_PER_TASK = 250


def require_room(store: Store, queue: str, messages: Sequence[bytes]) -> Operation[None]:
    """Raises StoreFullError if storing these tasks could make Redis evict."""
    gauge = store.session.memory
    if monotonic() < gauge.unguarded_until:
        return
    adding = sum(map(len, messages)) + len(messages) * BYTES_PER_TASK
    if (yield from gauge.is_full(store.queue_key(queue), adding, only_if_guarded=True)):
        raise StoreFullError("Redis is close to its maxmemory and would evict, so nothing was written.")


def explain_full(store: Store, queue: str) -> Operation[StoreFullError]:
    """The error for a write to `queue` that found no room."""
    gauge = store.session.memory
    if monotonic() - gauge.report[0] > _REPORT_HOLDS:
        gauge.report = monotonic(), gauge.report[1] or "Let workers drain it, or raise maxmemory."
        with suppress(StoreError):
            gauge.report = monotonic(), (yield from fail_fast(store, _report(store, queue)))
    return StoreFullError(f"Redis is full, so nothing was written. {gauge.report[1]}")


def _report(store: Store, queue: str) -> Operation[str]:
    reading = yield from store.session.memory.read(store.queue_key(queue))
    sentences = []
    if reading.maxmemory:
        sentences.append(
            f"It uses {_megabytes(reading.used)} of its maxmemory of {_megabytes(reading.maxmemory)}."
        )
    if reading.guarded:
        sentences.append(
            f"soloq stops at {_megabytes(reading.limit)}, because maxmemory-policy {reading.policy} "
            "would soon evict tasks or their keys."
        )
    queues = yield from _queues_beside(store, queue)
    replies = yield from store.call_each(_MEMORY_USE, [store.queue_key(name) for name in queues], None)
    uses = [
        (size, count, state.decode(), name)
        for name, rows in zip(queues, replies, strict=True)
        for state, count, size in rows
    ]
    if reading.maxmemory and reading.used < (reading.limit or reading.maxmemory) / 2:
        sentences.append("The rest is too little for this request: send less at a time, or raise maxmemory.")
    elif sum(size for size, *_ in uses) < reading.used / 4 or not uses:
        sentences.append(
            "Most of that is not in these queues' task lists. Find it with `redis-cli --memkeys`, "
            "or raise maxmemory."
        )
    else:
        size, count, state, name = max(uses)
        command = f"`soloq task deleteall -q {shlex.quote(name)} -s {state}`"
        remedy = {
            "completed": f"Free it with {command}, shorten retention=",
            "archived": f"Free it with {command}",
            "active": "Let them finish",
        }.get(state, f"Let workers run them, drop them with {command}")
        sentences.append(
            f"The largest part is about {_megabytes(size)} in {count:,} {state} tasks of queue {name!r}. "
            f"{remedy}, or raise maxmemory."
        )
    return " ".join(sentences)


def _queues_beside(store: Store, queue: str) -> Operation[list[str]]:
    """It and other queues on its server."""
    listed = yield from store.command("SRANDMEMBER", store.global_key("queues"), _MOST_QUEUES)
    gauge, names = store.session.memory, []
    home = yield from gauge.node_of(store.queue_key(queue))
    for name in {queue, *(name.decode(errors="replace") for name in listed)}:
        if (yield from gauge.node_of(store.queue_key(name))) == home:
            names.append(name)
    return names


def _megabytes(size: float) -> str:
    return f"{size / 2**20:,.1f} MB"
