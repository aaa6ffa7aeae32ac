"""Tell whether a server is full, before it starts to evict. Producers and workers share this one rule."""

from __future__ import annotations

from contextlib import suppress
from math import inf
from time import monotonic

from soloq.store.connection.link import Link
from soloq.store.connection.operation import ConnectionLost, ErrorReply, Node, Operation
from soloq.store.connection.topology import read_info

# Kept free on a server that evicts, for what producers add between two readings and workers need to drain.
_MARGIN_SHARE = 0.1
# The first worker alone adds over 4 MB of scripts, buffers and statistics to Redis.
_LEAST_MARGIN = 8 * 2**20
# A process reads again after adding this share of maxmemory, so a hundred of them fit in the margin.
_SHARE_BETWEEN_READINGS = 0.001
_FRESH = 1.0
_FRESH_WHEN_FULL = 0.1
_FRESH_SETTINGS = 60.0
# A process that adds much must notice sooner that a limit has been set.
_BYTES_BETWEEN_SETTINGS = 2**20
# While Redis takes a request in, it holds the bytes in its input buffer, in Lua and in the data.
COPIES = 3


class Reading:
    """One server's memory, as INFO last gave it. A server that refuses INFO seems to have no limit."""

    def __init__(self, info: dict[str, str], *, allow_eviction: bool) -> None:
        self.taken_at = monotonic()
        self.used = int(info.get("used_memory", 0)) - int(info.get("mem_not_counted_for_evict", 0))
        self.maxmemory = int(info.get("maxmemory", 0))
        self.policy = info.get("maxmemory_policy", "noeviction")
        self.guarded = bool(self.maxmemory) and self.policy != "noeviction" and not allow_eviction
        """Whether soloq must refuse writes, because Redis would evict instead."""
        margin = max(self.maxmemory * _MARGIN_SHARE, min(_LEAST_MARGIN, self.maxmemory / 3))
        self.limit = self.maxmemory - margin if self.guarded else self.maxmemory or inf
        self.added = 0

    def lacks_room_for(self, size: int) -> bool:
        return self.used + self.added + size * (COPIES if self.guarded else 1) > self.limit

    def is_fresh_for(self, size: int) -> bool:
        """Whether it is recent enough to judge a write of `size` bytes."""
        age = monotonic() - self.taken_at
        if not self.maxmemory:
            return age < _FRESH_SETTINGS and self.added + size < _BYTES_BETWEEN_SETTINGS
        if self.used > self.limit:
            return age < _FRESH_WHEN_FULL
        return age < _FRESH and self.added + size < self.maxmemory * _SHARE_BETWEEN_READINGS


class MemoryGauge:
    def __init__(self, link: Link, *, allow_eviction: bool) -> None:
        self._link = link
        self.allow_eviction = allow_eviction
        self._readings: dict[Node | None, Reading] = {}
        self.unguarded_until = -inf
        """Until then, the one server is known not to evict."""
        self.report: tuple[float, str] = (-inf, "")
        """When it was last worked out what holds the memory, and the answer."""

    def is_full(self, key: str, adding: int, *, only_if_guarded: bool = False) -> Operation[bool]:
        """Whether the server of `key` lacks room for `adding` more bytes. If not, they count as added.

        `only_if_guarded` is for a write that Redis itself refuses at maxmemory, unless it evicts.
        """
        node = (yield from self.node_of(key)) if self._link.topology.sharded else None
        reading = self._readings.get(node)
        if reading is None or (
            not reading.is_fresh_for(adding)
            if reading.guarded or not only_if_guarded
            else monotonic() - reading.taken_at > _FRESH_SETTINGS
        ):
            reading = self._readings[node] = yield from self.read(key)
            if not self._link.topology.sharded:
                self.unguarded_until = -inf if reading.guarded else reading.taken_at + _FRESH_SETTINGS
        if only_if_guarded and not reading.guarded:
            return False
        if reading.lacks_room_for(adding):
            return True
        reading.added += adding
        return False

    def read(self, key: str) -> Operation[Reading]:
        (reply,) = yield from self._link.request(key, [("INFO", "memory")])
        info = {} if type(reply) is ErrorReply else read_info(reply)
        return Reading(info, allow_eviction=self.allow_eviction)

    def node_of(self, key: str) -> Operation[Node | None]:
        with suppress(ConnectionLost):
            return (yield from self._link.topology.locate(key, monotonic() + self._link.timeout / 4))
        return None
