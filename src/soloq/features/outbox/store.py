"""The Redis side of the outbox: what a row holds, sending it, and its marker."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from soloq.errors import StoreFullError
from soloq.info import Outcome
from soloq.model.task import Task
from soloq.store.connection import hash_tags
from soloq.store.connection.operation import Operation
from soloq.store.operations.enqueue import (
    AdmitParams,
    EnqueueConflict,
    admit_params_of,
    list_queue,
    milliseconds,
    prepare_task,
)
from soloq.store.operations.memory import explain_full, require_room
from soloq.store.script import Script
from soloq.store.store import Store

_SEND = Script("outbox/send", replicated=True, adds_tasks=True)

# A sender's clock may be off by one period and its rows one period old. The third is a margin.
READ_VALID_MS = 60_000
MARKER_KEEP_MS = 3 * READ_VALID_MS


class Entry(msgspec.Struct, array_like=True):
    """A task as Redis will get it. Workers need not know its options, or its function, to relay it."""

    params: dict[str, Any]
    message: bytes

    @staticmethod
    def of(store: Store, task: Task) -> Entry:
        prepared = prepare_task(store, task)
        return Entry(msgspec.to_builtins(admit_params_of(prepared)), prepared[2])

    def params_after(self, seconds: float) -> dict[str, Any]:
        """Its params, when this much of its delay has passed."""
        if "delay" not in self.params or seconds <= 0:
            return self.params
        params = dict(self.params)
        if (left := params.pop("delay") - milliseconds(seconds)) > 0:
            params["delay"] = left
        return params


encode_entry = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Entry).decode


def decode_entry(data: bytes) -> Entry:
    """Raises if it is corrupt. A script that met a bad field could leave half a task behind."""
    entry = _decode(data)
    if not msgspec.convert(entry.params, AdmitParams).id or not entry.message:
        raise ValueError("it has no task id, or no message")
    return entry


class StaleReadError(Exception):
    """By Redis's clock the rows were read too long ago. Read them again."""


def _marker(store: Store, queue: str, token: str) -> str:
    return store.queue_key(queue, "outbox_marker:" + token)


def _conflict(marker: bytes) -> EnqueueConflict | None:
    if not (parts := msgspec.json.decode(marker.decode(errors="replace"))):
        return None
    return EnqueueConflict(Outcome(parts[0]), parts[1], parts[2] or None, None)


def send(
    store: Store,
    queue: str,
    rows: Sequence[tuple[str, dict[str, Any]]],
    messages: Sequence[bytes],
    read_at: float,
) -> Operation[list[EnqueueConflict | None]]:
    """Admit each (token, params) that has no marker. `read_at` is a time at which they were unsent."""
    try:
        names = (params.get(field) for _, params in rows for field in ("id", "name", "group"))
        yield from hash_tags.check_names(store.link, store.queue_key(queue), names)
        yield from require_room(store, queue, messages)
        if store.link.topology.sharded:
            yield from list_queue(store, queue)
        request = rows, read_at * 1000 + store.session.skew_ms, READ_VALID_MS
        reply = yield from store.call(_SEND, store.queue_key(queue), request, messages)
    except StoreFullError:
        raise (yield from explain_full(store, queue)) from None
    if isinstance(reply, int):
        store.session.skew_ms = reply - time.time() * 1000
        raise StaleReadError
    return [_conflict(marker) for marker in reply]


def expire_markers(store: Store, queue: str, tokens: Sequence[str]) -> Operation[None]:
    """Let markers expire. Call it only once their rows are durably marked as sent."""
    yield from store.scatter([("PEXPIRE", _marker(store, queue, token), MARKER_KEEP_MS) for token in tokens])


def outcome_of(store: Store, queue: str, token: str) -> Operation[list[EnqueueConflict | None]]:
    """What came of a row that another process sent. Empty if it is not sent yet."""
    marker = yield from store.command("GET", _marker(store, queue, token))
    return [] if marker is None else [_conflict(marker)]
