"""See uniqueness keys, cancel their tasks, and free them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from soloq.errors import KeyChangedError, TaskStateError
from soloq.model.secrets import masked
from soloq.snapshots import KeyInfo, KeyKind, Page
from soloq.store.connection.operation import Operation
from soloq.store.constants import LONGEST_LABEL
from soloq.store.inspection import SCAN_COUNT, given, scan_keys
from soloq.store.inspection.actions import request_for
from soloq.store.messages import as_datetime
from soloq.store.operations.reading import STORED_STATES, glob_escaped, read_each, text
from soloq.store.script import Script
from soloq.store.store import Store

_DESCRIBE = Script("inspect/keys", writes=False)
_ACT = Script("inspect/act_on_key", replicated=True)
_DESCRIBED_AT_ONCE = 200
_LONGEST_STRIDE = 4 * SCAN_COUNT
# The commands that scan and count each index. Keys that expire have none, and are found by their prefix.
_INDEXES = {"held": ("keys", "HSCAN", "HLEN"), "followed": ("lines", "SSCAN", "SCARD")}
PREFIXES = {"cooling": "cooling:", "timed": "unique:"}


def _read_row(queue: str, row: Sequence[Any]) -> KeyInfo:
    name, policy, period_ms, label, holder, state, since_ms, waiting, followers, cooling, frees_ms = row[:11]
    preview, is_cut, version = row[11:]
    return KeyInfo(
        queue=queue,
        name=text(name),
        type=text(name).rpartition(":")[0],
        text=text(label) or None,
        preview=_readable(preview) or None,
        cut=len(text(label)) >= LONGEST_LABEL if label else bool(is_cut),
        policy=text(policy),
        period=period_ms / 1000,
        holder=text(holder),
        state=STORED_STATES.get(state),
        since=as_datetime(since_ms / 1000),
        waiting=waiting,
        followers=list(map(text, followers)),
        cooling=bool(cooling),
        frees_at=as_datetime(frees_ms / 1000),
        version=text(version),
    )


def _readable(start_of_payload: bytes) -> str:
    # The last character may have been cut in half.
    return text(masked(start_of_payload)).rstrip("\N{REPLACEMENT CHARACTER}")


def describe(
    store: Store, queue: str, names: Sequence[bytes], wanted: dict[str, Any] | None = None
) -> Operation[list[KeyInfo]]:
    """Those of the keys that are not free. `wanted` narrows them down: see lua/inspect/keys.lua."""
    rows, position = [], 0
    while position < len(names):
        batch = names[position : position + _DESCRIBED_AT_ONCE]
        taken, *described = yield from store.call(_DESCRIBE, store.queue_key(queue), wanted, batch)
        rows += described
        position += taken
    return [_read_row(queue, row) for row in rows]


def name_in_use(store: Store, queue: str, name: str, canonical: str) -> Operation[str]:
    """`name`, unless it is free and an equal call has the key under another. See unique/spellings.lua."""
    (other,) = yield from read_each(store, [("HGET", store.queue_key(queue, "spellings"), canonical)])
    if not other and canonical == name:
        return name
    taken = yield from describe(store, queue, [name.encode(), *filter(None, [other]), canonical.encode()])
    return taken[0].name if taken else name


def scan(
    store: Store, queue: str, kind: KeyKind, pattern: str, cursor: int, count: int
) -> Operation[tuple[int, list[bytes]]]:
    if kind in PREFIXES:
        cursor, keys = yield from scan_keys(store, queue, PREFIXES[kind] + pattern, cursor, count)
        prefix = store.queue_key(queue, PREFIXES[kind]).encode()
        return cursor, [key.removeprefix(prefix) for key in keys]
    index, scanner, _ = _INDEXES[kind]
    command = (scanner, store.queue_key(queue, index), str(cursor), "MATCH", pattern, "COUNT", count)
    following, found = (yield from read_each(store, [command]))[0] or (0, [])
    return int(following), found[:: 2 if scanner == "HSCAN" else 1]


def name_pattern(type: str | None) -> str:
    return "*" if type is None else glob_escaped(type.removesuffix("*")) + "*"


def has_type(info: KeyInfo, type: str | None) -> bool:
    """`type` is exact, or a prefix that ends in a star."""
    return type is None or (info.type.startswith(type[:-1]) if type.endswith("*") else info.type == type)


def is_of_kind(info: KeyInfo, kind: KeyKind) -> bool:
    return info.cooling == (kind == "cooling") and (info.policy == "timed") == (kind == "timed")


def page(
    store: Store, queue: str, kind: KeyKind, type: str | None, cursor: int, size: int
) -> Operation[Page[KeyInfo]]:
    found: dict[str, KeyInfo] = {}
    count = min(size, SCAN_COUNT)
    while True:
        cursor, names = yield from scan(store, queue, kind, name_pattern(type), cursor, count)
        described = yield from describe(store, queue, names)
        found |= {key.name: key for key in described if is_of_kind(key, kind) and has_type(key, type)}
        if not cursor or len(found) >= size:
            break
        # Where few fit, take longer strides.
        count = min(count * 4, _LONGEST_STRIDE) if len(found) < size / 2 else count
    total = None
    if kind in _INDEXES:
        index, _, counter = _INDEXES[kind]
        total = (yield from read_each(store, [(counter, store.queue_key(queue, index))]))[0] or 0
    return Page(sorted(found.values(), key=lambda k: (k.type, k.text or "", k.name)), total, cursor or None)


def _act(store: Store, queue: str, request: dict[str, Any]) -> Operation[list[Any]]:
    reply: list[Any] | None = yield from store.call(_ACT, store.queue_key(queue), request)
    if not reply:
        raise KeyChangedError(
            f"key {request['name']!r} in queue {queue!r} has changed since it was read, so nothing was done. "
            "Read it again."
        )
    return reply


def cancel(store: Store, queue: str, name: str, version: str | None = None) -> Operation[int]:
    """Cancel the tasks of the key's line, and then its holder. Returns how many."""
    cancelled, left = 0, None
    while left != 0:
        request = request_for(store, "cancel", name=name, left=left, version=version)
        count, left = yield from _act(store, queue, request)
        # The first batch has changed the key.
        cancelled, version = cancelled + count, None
    return cancelled


def free(store: Store, queue: str, name: str, version: str | None = None) -> Operation[bool]:
    """End a cooling period or a timed lock. Returns whether there was one."""
    freed, *holder = yield from _act(store, queue, given(action="free", name=name, version=version))
    if holder:
        raise TaskStateError(
            f"cannot free key {name!r} in queue {queue!r}: task {text(holder[0])!r} holds it and is "
            f"{text(holder[1] or b'gone')}, so a duplicate could run beside it. Cancel its tasks instead."
        )
    return bool(freed)
