"""The list of limits, how much of each is in use, and operators' changes. See features/limits/lua."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import zip_longest
from math import inf
from typing import Any, NamedTuple

import msgspec

from soloq.features.limits.values import ALL_VALUES, LimitInfo, LimitValueInfo, LimitWaiter
from soloq.store.connection.operation import Operation
from soloq.store.operations.enqueue import milliseconds
from soloq.store.operations.reading import now, read_each, text
from soloq.store.script import Script
from soloq.store.store import Store

_USAGE = Script("limits/usage", writes=False)
_CONTROL = Script("limits/control")
_VALUES_AT_ONCE = 200
_TEXT_VALUES = "}text"

LISTED_FOR = 7 * 86400
"""Seconds from when a worker last had a limit."""


class Declaration(msgspec.Struct):
    """A limit as a worker's code last declared it."""

    name: str
    concurrent: int | None
    rate: int | None
    per: float
    by: tuple[str, ...]
    has_costs: bool
    has_text_values: bool | None = None
    """Whether its values are strings. None if the worker has seen none."""
    seen_at: float = 0


class StoredValue(NamedTuple):
    """One value of a limit, or all of them."""

    digest: str
    label: str | None = None


def limit_base(store: Store, name: str) -> str:
    """What all of a limit's keys start with."""
    return store.global_key(f"limit:{{{name}}}:")


def register(store: Store, limits: Sequence[Declaration]) -> Operation[None]:
    """Add these to the list, or refresh them."""
    if not limits:
        return
    moment, fields = (yield from now(store)), list[Any]()
    for limit in limits:
        fields += limit.name, msgspec.json.encode(msgspec.structs.replace(limit, seen_at=moment))
        # A field of its own, so that a worker that has seen no value does not overwrite it.
        if limit.has_text_values is not None:
            fields += limit.name + _TEXT_VALUES, int(limit.has_text_values)
    key = store.global_key("limits")
    yield from store.scatter([("HSET", key, *fields), ("EXPIRE", key, LISTED_FOR)])


def _pairs(flat: Sequence[bytes] | None) -> dict[str, bytes]:
    return dict(zip(map(text, (flat or [])[::2]), (flat or [])[1::2], strict=True))


def declarations(store: Store) -> Operation[dict[str, Declaration]]:
    """By name, in order."""
    fields = _pairs((yield from read_each(store, [("HGETALL", store.global_key("limits"))]))[0])
    found = {}
    for name in sorted(fields):
        if not name.endswith(_TEXT_VALUES):
            try:
                found[name] = msgspec.json.decode(fields[name], type=Declaration)
            except msgspec.DecodeError:
                continue
            found[name].has_text_values = fields.get(name + _TEXT_VALUES) == b"1"
    return found


def _scan(store: Store, command: str, key: str) -> Operation[dict[str, bytes]]:
    cursor, found = None, {}
    while cursor != b"0":
        cursor, flat = yield from store.command(command, key, cursor or 0, "COUNT", 1000)
        found.update(_pairs(flat))
    return found


def _read_values(
    store: Store, limit: Declaration, digests: Sequence[str], waiters: int = 0
) -> Operation[Any]:
    """A row of lua/usage.lua for each."""
    request = {"concurrent": limit.concurrent, "rate": limit.rate, "per": milliseconds(limit.per)}
    base, rows = limit_base(store, limit.name), []
    for start in range(0, len(digests), _VALUES_AT_ONCE):
        batch = digests[start : start + _VALUES_AT_ONCE]
        rows += yield from store.call(_USAGE, base, request | {"digests": batch, "waiters": waiters})
    return rows


def usage(store: Store, limit: Declaration, moment: float, only: str | None = None) -> Operation[LimitInfo]:
    """It reads every value that is in use, paused or overridden, in short calls, or `only` one digest."""
    base = limit_base(store, limit.name)
    overrides = yield from _scan(store, "HSCAN", base + "overrides")
    ends = yield from _scan(store, "ZSCAN", base + "pauses")
    pauses = {digest: float(end) / 1000 for digest, end in ends.items() if float(end) / 1000 > moment}
    overridden = {field.partition(":")[2] for field in overrides if not field.startswith("label:")}
    digests = [""]
    if limit.by:
        in_use = {only} if only else (yield from _scan(store, "ZSCAN", base + "values")).keys()
        digests = list((in_use if only else in_use | overridden | pauses.keys()) - {ALL_VALUES})

    def changes(digest: str) -> tuple[bool, datetime | None, bool]:
        end = pauses.get(digest, inf)
        until = None if end == inf else datetime.fromtimestamp(end, UTC)
        return digest in pauses, until, digest in overridden

    values = []
    for digest, (label, *numbers, _) in zip(
        digests, (yield from _read_values(store, limit, digests)), strict=True
    ):
        fields: list[Any] = [*numbers, *changes(digest)]
        values.append(LimitValueInfo(text(label) if label else digest, digest, *fields))
    values.sort(key=lambda value: (-value.waiting, -value.running, -value.rate_used, value.label))
    paused, paused_until, is_overridden = changes(ALL_VALUES)
    return LimitInfo(
        name=limit.name,
        by=limit.by,
        concurrent=limit.concurrent and int(overrides.get("concurrent:*", limit.concurrent)),
        rate=limit.rate and int(overrides.get("rate:*", limit.rate)),
        per=limit.per,
        declared_concurrent=limit.concurrent,
        declared_rate=limit.rate,
        running=sum(value.running for value in values),
        rate_used=sum(value.rate_used for value in values),
        waiting=sum(value.waiting for value in values),
        paused=paused,
        paused_until=paused_until,
        overridden=is_overridden,
        values=values if limit.by else [],
    )


def waiters(
    store: Store, limit: Declaration, digests: Sequence[str], most: int
) -> Operation[list[LimitWaiter]]:
    """The first in line for these values."""
    rows = yield from _read_values(store, limit, digests, most)
    lines = [
        [LimitWaiter(limit.name, text(row[0] or b""), *map(text, each)) for each in row[-1]] for row in rows
    ]
    return [waiter for rank in zip_longest(*lines) for waiter in rank if waiter][:most]


def waiting_among(store: Store, tasks: Sequence[tuple[str, str]]) -> Operation[list[tuple[str, bool]]]:
    """For each line that one of these tasks, as (queue, id), is in: the limit, and whether it is paused."""
    names, fields = list((yield from declarations(store))), [f"{queue}\n{id}" for queue, id in tasks]
    rows = yield from read_each(store, [("HMGET", limit_base(store, n) + "waiters", *fields) for n in names])
    found = [
        (name, text(place).partition("\n")[0])
        for name, row in zip(names, rows, strict=True)
        for place in row or ()
        if place and not place.endswith(b"aside")
    ]
    reads = [("ZMSCORE", limit_base(store, name) + "pauses", digest, ALL_VALUES) for name, digest in found]
    pauses, moment = (yield from read_each(store, reads)), (yield from now(store)) * 1000
    return [
        (name, any(float(end or 0) > moment for end in ends or ()))
        for (name, _), ends in zip(found, pauses, strict=True)
    ]


def is_in_use(store: Store, name: str, digest: str) -> Operation[bool]:
    """Whether the value has permits, waiters or recent starts."""
    return (yield from store.command("ZSCORE", limit_base(store, name) + "values", digest)) is not None


def change(
    store: Store,
    name: str,
    value: StoredValue,
    numbers: Mapping[str, int | None],
    pause: float | bool | None = None,
) -> Operation[None]:
    """A number of None removes that override. `pause` is seconds, True until resumed, or False to resume."""
    request = {
        **value._asdict(),
        "numbers": {field: number or False for field, number in numbers.items()},
        "pause": pause if pause is None or isinstance(pause, bool) else milliseconds(pause),
    }
    yield from store.call(_CONTROL, limit_base(store, name), request)
