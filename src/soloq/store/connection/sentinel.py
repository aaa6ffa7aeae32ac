"""Follow the primary that a set of sentinels names."""

from __future__ import annotations

from time import monotonic
from typing import Any

from soloq.errors import StoreError
from soloq.store.connection.operation import ConnectionLost, ErrorReply, Node, Operation
from soloq.store.connection.replicas import FRESH, Replicas
from soloq.store.connection.topology import Topology, ask

_FRESH_WITHOUT_SENTINELS = 10.0


class Sentinel(Topology):
    waits_for_replicas = True

    def __init__(self, sentinels: list[Node], master: str, template: Node) -> None:
        self._sentinels = sentinels
        self._master = master
        self._template = template
        self._primary: Node | None = None
        self._known_replicas: list[Node] = []
        self._replicas: dict[Node, Replicas] = {}
        self._stale = True
        self._fresh_until = float("-inf")

    def locate(self, key: str, deadline: float) -> Operation[Node]:
        primary = self._primary
        if primary is not None and not self._stale and monotonic() < self._fresh_until:
            return primary
        # Other callers use the cached primary while this one refreshes it.
        self._fresh_until = monotonic() + FRESH
        try:
            return (yield from self._resolve(deadline))
        except ConnectionLost:
            self._stale = True
            self._sentinels = [*self._sentinels[1:], self._sentinels[0]]
            raise

    def replicas_to_await(self, node: Node, deadline: float) -> Operation[int]:
        return self._replicas[node].to_await(deadline)

    def doubt(self, node: Node, refusal: ErrorReply | None) -> None:
        self._stale = True

    def _resolve(self, deadline: float) -> Operation[Node]:
        try:
            primary, replicas = yield from self._ask_sentinels(deadline)
            fresh = None
        except ConnectionLost:
            if self._primary is None:
                raise
            primary, replicas, fresh = self._primary, self._known_replicas, _FRESH_WITHOUT_SENTINELS
        # INFO is needed, because sentinels list a former primary as a replica long before it is one.
        counter = self._replicas.setdefault(primary, Replicas(primary, needs_info=True))
        valid_for = yield from counter.count(replicas, deadline)
        self._primary, self._known_replicas = primary, replicas
        self._stale, self._fresh_until = False, monotonic() + (fresh or valid_for)
        return primary

    def _ask_sentinels(self, deadline: float) -> Operation[tuple[Node, list[Node]]]:
        questions = [("SENTINEL", verb, self._master) for verb in ("GET-MASTER-ADDR-BY-NAME", "REPLICAS")]
        sentinels = self._sentinels
        unreachable, bad_answer = None, ""
        for position, sentinel in enumerate(sentinels):
            try:
                address, listed = yield from ask(sentinel, questions, deadline)
            except ConnectionLost as broken:
                unreachable = broken
                continue
            if not isinstance(address, list) or not isinstance(listed, list):
                refusal = address if isinstance(address, ErrorReply) else listed
                bad_answer = f"{sentinel} answered: {refusal.text}"
                continue
            self._sentinels = sentinels[position:] + sentinels[:position]
            replicas = [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in listed]
            alive = [self._node(r[b"ip"], r[b"port"]) for r in replicas if b"s_down" not in r[b"flags"]]
            return self._node(*address), alive
        if unreachable is not None:
            raise ConnectionLost(f"no sentinel answers for {self._master!r}: {unreachable}", sent=False)
        raise StoreError(
            f"no sentinel names a primary for {self._master!r} ({bad_answer}). "
            "Check master=, and that the URL lists sentinels rather than data nodes."
        )

    def _node(self, host: Any, port: Any) -> Node:
        return self._template._replace(host=host.decode(), port=int(port))
