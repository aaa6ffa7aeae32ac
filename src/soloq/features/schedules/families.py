"""Let an unnamed schedule keep its ticks and its pause when a deploy changes its arguments.

New arguments give it a new name. So that it ticks once while old and new workers run, it takes over the state
of one of its family (same type, queue, spec and zone) that this process does not declare.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import chain

from soloq.features.schedules.schedule import Schedule
from soloq.features.schedules.store import INDEX, LISTING, RETENTION_MS
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.operations.reading import read_each, text
from soloq.store.store import Store


def family_of(schedule: Schedule) -> str:
    """Its family's digest. A named schedule has none."""
    return "" if schedule.is_named else sha256(schedule.family.encode()).hexdigest()[:16]


def find_states(store: Store, schedules: Iterable[Schedule]) -> Operation[dict[str, str]]:
    """The name of each state, for the unnamed `schedules` and for the rest of their families."""
    base, states, families = store.global_key(INDEX), dict[str, str](), dict[str, list[str]]()
    for schedule in schedules:
        if family := family_of(schedule):
            families.setdefault(family, []).append(schedule.name)
    while families:
        rows = yield from read_each(store, [("HGETALL", f"{base}family:{family}") for family in families])
        for (family, names), row in zip(list(families.items()), rows, strict=True):
            known = dict(zip(map(text, row[::2]), map(text, row[1::2]), strict=True))
            version = int(known.pop("", 0))
            changed = _assign_states(known, names, version)
            if (yield from _record(store, family, version, changed)):
                states |= known | changed
                del families[family]
    return states


def _record(store: Store, family: str, version: int, changed: dict[str, str]) -> Operation[bool]:
    """Returns False if another process has changed the family since `version`."""
    fields = list(chain.from_iterable(changed.items()))
    for step, start in enumerate(range(0, len(fields), 2 * MAX_BATCH)):
        request = {"action": "assign", "family": family, "version": version + step, "ttl": RETENTION_MS}
        request["fields"] = fields[start : start + 2 * MAX_BATCH]
        if not (yield from store.call(LISTING, store.global_key(INDEX), request)):
            return False
    return True


def _assign_states(known: dict[str, str], names: Sequence[str], version: int) -> dict[str, str]:
    """The changes to `known` that give each of `names` a state of its own."""
    owners: dict[str, str] = {}
    for name in names:
        if name in known and (known[name] not in owners or known[name] == name):
            owners[known[name]] = name
    in_use = set(known.values())
    free, changed = sorted(in_use - owners.keys()), {}
    for name in names:
        if name not in known and free:
            changed[name] = free.pop()
        elif name not in known or owners[known[name]] != name:
            changed[name] = f"{name}~{version}" if name in in_use else name
    return changed
