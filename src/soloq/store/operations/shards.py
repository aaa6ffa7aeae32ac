"""Go on with the rest of a Cluster while some of its shards are down."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from soloq.store.connection.link import Link, raise_on_error
from soloq.store.connection.operation import (
    Command,
    ConnectionLost,
    Node,
    Operation,
    is_transient,
)
from soloq.store.connection.topology import ask
from soloq.store.constants import LISTED_STATES
from soloq.store.operations import reading
from soloq.store.operations.reading import glob_escaped, text
from soloq.store.store import Store

SIGNS_OF_A_QUEUE = (*LISTED_STATES, "groups", "processed", "paused")
_SCAN_COUNT = 5000
# A scan's result is kept this many times as long as the scan took, so that scans take little of Redis.
_SCAN_REST, _SHORTEST_REST = 50, 5.0
_scanned: WeakKeyDictionary[Link, tuple[float, list[str]]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Shards:
    """Which primaries served requests just now. Both are empty unless Redis is a Cluster."""

    up: Sequence[Node] = ()
    down: Sequence[Node] = ()

    def can_reach(self, store: Store, key: str) -> Operation[bool]:
        """Whether the key's shard is up."""
        if not self.down:
            return True
        with suppress(ConnectionLost):
            return (yield from store.link.topology.locate(key, monotonic() + store.link.timeout)) in self.up
        return False

    def read_each(self, store: Store, commands: Sequence[Command]) -> Operation[list[Any]]:
        """Like `reading.read_each`, but a key on a shard that is down reads as None."""
        places = []
        for place, (_, key, *_) in enumerate(commands):
            if (yield from self.can_reach(store, text(key) if isinstance(key, bytes) else str(key))):
                places.append(place)
        replies = yield from reading.read_each(store, [commands[place] for place in places])
        by_place = dict(zip(places, replies, strict=True))
        return [by_place.get(place) for place in range(len(commands))]


ASSUMED_UP = Shards()
"""Reading through this waits for every shard, and raises if one stays down."""


def probe(store: Store) -> Operation[Shards]:
    """Ask each primary once. If none serves requests, later reads wait and fail as usual."""
    if not store.link.topology.sharded:
        return ASSUMED_UP
    replies = yield from store.link.request_each([("CLUSTER", "INFO")], patient=False)
    down = [
        node
        for node, (reply,) in replies.items()
        if is_transient(reply) or (isinstance(reply, bytes) and b"cluster_state:fail" in reply)
    ]
    up = [node for node in replies if node not in down]
    return Shards(up, down) if up else ASSUMED_UP


def listed_queues(store: Store) -> Operation[list[str] | None]:
    """The list of queues, sorted. None if its shard is down and another is up."""
    key = store.global_key("queues")
    (reply,) = yield from store.link.scatter([(key, ("SMEMBERS", key))], patient=False)
    if is_transient(reply):
        shards = yield from probe(store)
        if not (yield from shards.can_reach(store, key)):
            return None
        reply = yield from store.command("SMEMBERS", key)
    return sorted(map(text, raise_on_error(reply)))


def discover_queues(store: Store) -> Operation[tuple[list[str], bool]]:
    """The queues' names, and whether that is all of them.

    The list of queues is on one shard. While that is down, the others are scanned for queues' keys.
    """
    listed = yield from listed_queues(store)
    return ((yield from _scan_for_queues(store)), False) if listed is None else (listed, True)


def _scan_for_queues(store: Store) -> Operation[list[str]]:
    keep_until, kept = _scanned.get(store.link, (0, []))
    if monotonic() < keep_until:
        return kept
    nodes, started = (yield from probe(store)).up, monotonic()
    start, names = store.global_key("{"), set()
    # Tasks' hashes are most of the keys, and each task is also in a list or set.
    pattern = glob_escaped(start) + "*}:[^t]*"
    for node in nodes:
        cursor = None
        with suppress(ConnectionLost):
            while cursor != b"0":
                scan = ("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", _SCAN_COUNT)
                (reply,) = yield from ask(node, [scan], monotonic() + store.link.timeout)
                cursor, keys = raise_on_error(reply)
                parts = (text(key)[len(start) :].partition("}:") for key in keys)
                names |= {name for name, _, rest in parts if rest in SIGNS_OF_A_QUEUE}
    rest_for = max((monotonic() - started) * _SCAN_REST, _SHORTEST_REST)
    _scanned[store.link] = monotonic() + rest_for, sorted(names)
    return sorted(names)
