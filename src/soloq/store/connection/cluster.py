"""Find the primary that holds a key's slot in a Redis Cluster."""

from __future__ import annotations

import random
from binascii import crc_hqx
from bisect import bisect_right
from operator import itemgetter
from time import monotonic

from soloq.errors import StoreError
from soloq.store.connection.operation import ConnectionLost, ErrorReply, Node, Operation
from soloq.store.connection.replicas import FRESH, Replicas
from soloq.store.connection.topology import Topology, ask

_SLOTS = 16384
_MAP_VALID_FOR = 10.0


def slot_of(key: str) -> int:
    tag, closed, _ = key.partition("{")[2].partition("}")
    return crc_hqx((tag if tag and closed else key).encode(errors="surrogateescape"), 0) % _SLOTS


class Cluster(Topology):
    sharded = True

    def __init__(self, seeds: list[Node], *, wait_for_replicas: bool = True) -> None:
        self.waits_for_replicas = wait_for_replicas
        self._seeds = seeds
        self._members: list[Node] = []
        self._ranges: list[tuple[int, int, Node]] = []
        self._stale = True
        self._read_at = 0.0
        self._unreachable: set[Node] = set()
        self._known_replicas: dict[Node, list[Node]] = {}
        self._replicas: dict[Node, Replicas] = {}
        self._counted_until: dict[Node, float] = {}

    def locate(self, key: str, deadline: float) -> Operation[Node]:
        if self._stale:
            yield from self._read_map(deadline)
        slot, ranges = slot_of(key), self._ranges
        position = bisect_right(ranges, slot, key=itemgetter(0)) - 1
        if position < 0 or ranges[position][1] < slot:
            self._stale = True
            raise ConnectionLost(f"no node of the cluster serves slot {slot}", sent=False)
        return ranges[position][2]

    def primaries(self, deadline: float) -> Operation[list[Node]]:
        yield from self._read_map(deadline)
        return list(dict.fromkeys(node for _, _, node in self._ranges))

    def replicas_to_await(self, node: Node, deadline: float) -> Operation[int]:
        if not self.waits_for_replicas:
            return 0
        counted_until = self._counted_until.get(node)
        if counted_until is not None and monotonic() < counted_until:
            return (yield from self._replicas[node].to_await(deadline))
        if counted_until is not None:
            # Other callers use the cached count while this one refreshes it.
            self._counted_until[node] = monotonic() + FRESH
        replicas, known = self._replicas.setdefault(node, Replicas(node)), self._known_replicas.get(node, [])
        valid_for = yield from replicas.count(known, deadline)
        # The map lists the replicas, and they may have changed.
        if monotonic() - self._read_at > (FRESH if replicas.in_sync != len(known) else _MAP_VALID_FOR):
            self._stale = True
        self._counted_until[node] = monotonic() + valid_for
        return (yield from replicas.to_await(deadline))

    def doubt(self, node: Node, refusal: ErrorReply | None) -> None:
        self._counted_until.pop(node, None)
        if refusal is None:
            self._unreachable.add(node)
        # During a migration the slot stays where it is, and MOVED tells when that is over.
        if refusal is None or refusal.code not in ("ASK", "TRYAGAIN"):
            self._stale = True

    def _read_map(self, deadline: float) -> Operation[None]:
        # In a random order, so that one node with an old view cannot mislead every attempt.
        members = random.sample(self._members, len(self._members))
        cause = ""
        for node in sorted(dict.fromkeys([*members, *self._seeds]), key=self._unreachable.__contains__):
            try:
                (reply,) = yield from ask(node, [("CLUSTER", "SLOTS")], deadline)
            except ConnectionLost as broken:
                self._unreachable.add(node)
                cause = str(broken)
                continue
            self._unreachable.discard(node)
            if isinstance(reply, ErrorReply) and reply.code in ("ERR", "NOPERM"):
                raise StoreError(
                    f"{node} refused CLUSTER SLOTS ({reply.text}). For a single server, use a redis:// URL."
                )
            if isinstance(reply, ErrorReply) or not reply:
                cause = f"{node} knows of no slots yet"
                continue
            shards = [
                (first, last, [_member(node, *s[:2]) for s in servers]) for first, last, *servers in reply
            ]
            self._members = list({member for _, _, servers in shards for member in servers})
            self._ranges = sorted(
                ((first, last, nodes[0]) for first, last, nodes in shards), key=itemgetter(0)
            )
            self._known_replicas = {primary: replicas for _, _, (primary, *replicas) in shards}
            self._stale, self._read_at = False, monotonic()
            return
        raise ConnectionLost(cause, sent=False)


def _member(asked: Node, host: bytes | None, port: int) -> Node:
    # No host means the one that was asked.
    return asked._replace(host=host.decode() if host else asked.host, port=port)
