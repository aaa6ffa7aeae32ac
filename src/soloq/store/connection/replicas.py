"""Count the replicas that a write must reach, so that no failover loses it.

Each write waits for every replica that is in sync, so whichever of them is promoted has the write. An old
primary can still accept writes, but its promoted replica no longer confirms them, so they are resent to the
new primary. A replica that crashed stops counting. Its replication id tells it from one that was promoted.
"""

from __future__ import annotations

from time import monotonic

from soloq.errors import StoreError
from soloq.store.connection.operation import TRANSIENT_ERRORS, ConnectionLost, ErrorReply, Node, Operation
from soloq.store.connection.topology import Topology, ask, read_info

FRESH = 1.0
"""For how many seconds a count holds."""
# A replica must be counted before it can be promoted, which takes at least this long.
_FRESH_WHILE_JOINING = 0.1
# Replicas report once a second, and the primary counts their silence in whole seconds.
_MOST_LAG = 2
_FRESH_IF_NEVER_REPLICATED = 10.0
# One failure to reach a replica proves nothing. After an old one, only one caller at a time may even connect.
_DEAD_AFTER = 1.0
WAIT_PROBE = "WAIT", 0, 1


def is_forbidden(reply: object) -> bool:
    return isinstance(reply, ErrorReply) and reply.code not in TRANSIENT_ERRORS


class Replicas:
    """The replicas of one primary."""

    def __init__(self, primary: Node, *, needs_info: bool = False) -> None:
        self._primary = primary
        self._needs_info = needs_info
        self._hanging: set[Node] = set()
        self._counted_at = float("-inf")
        self._silent_since: float | None = None
        self.in_sync = 0
        self.allows_wait: bool | None = None
        """Whether the server accepts WAIT. None until it has had a replica."""

    def to_await(self, deadline: float) -> Operation[int]:
        """The replicas in sync at the last count, or 0 if the server forbids WAIT."""
        if self.in_sync and self.allows_wait is None:
            (reply,) = yield from ask(self._primary, [WAIT_PROBE], deadline)
            self.allows_wait = not is_forbidden(reply)
        return self.in_sync if self.allows_wait else 0

    def count(self, known: list[Node], deadline: float) -> Operation[float]:
        """Update `in_sync`, and return for how many seconds it holds. `known` are those thought to be up."""
        info = yield from _replication(self._primary, deadline)
        if not info and self._needs_info:
            raise StoreError(
                f"with Sentinel, soloq needs INFO on the data nodes, and {self._primary} refuses it."
            )
        if not info:
            # Without INFO every known replica counts, so a dead one holds up writes until declared down.
            self.in_sync = len(known)
            return FRESH
        if info["role"] != "master":
            raise ConnectionLost(f"{self._primary} is not a primary now", sent=False)
        in_sync = _count_in_sync(info)
        # Check after counting. A replica promoted earlier is found here, and one promoted later was counted.
        if in_sync < len(known):
            yield from self._rule_out_promotion(info["master_replid"], in_sync, known, deadline)
        self.in_sync, self._counted_at, self._silent_since = in_sync, monotonic(), None
        return _FRESH_WHILE_JOINING if in_sync < len(known) else FRESH

    def _rule_out_promotion(
        self, replication_id: str, in_sync: int, known: list[Node], deadline: float
    ) -> Operation[None]:
        """Raises during a failover. A promoted replica has the primary's replication id as its former one."""
        # A replica that hangs would delay every check. Skip it until the count drops, or has grown old.
        if monotonic() - self._counted_at >= 3 * FRESH or in_sync < self.in_sync:
            self._hanging = set()
        for replica in set(known) - self._hanging:
            asked_at = monotonic()
            try:
                info = yield from _replication(replica, deadline)
            except ConnectionLost as lost:
                self._silent_since = self._silent_since or monotonic()
                if in_sync < self.in_sync and monotonic() - self._silent_since < _DEAD_AFTER:
                    raise ConnectionLost(
                        f"replica {replica} may have been promoted: {lost}", sent=False
                    ) from None
                if monotonic() - asked_at > _FRESH_WHILE_JOINING:
                    self._hanging.add(replica)
            else:
                if info.get("master_replid2") == replication_id:
                    raise ConnectionLost(f"a failover from {self._primary} is under way", sent=False)


class SingleAddress(Topology):
    """A primary that may have replicas, as a hosted service has behind its one name."""

    waits_for_replicas = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._replicas = Replicas(node)
        self._to_await = 0
        self._counted_until = float("-inf")

    def replicas_to_await(self, node: Node, deadline: float) -> Operation[int]:
        if monotonic() >= self._counted_until:
            replicas, info = self._replicas, (yield from _replication(node, deadline))
            # If this is a replica, let it refuse the write: that closes the connections to it.
            replicas.in_sync = _count_in_sync(info) if info.get("role") == "master" else 0
            self._to_await = yield from replicas.to_await(deadline)
            self._counted_until = monotonic() + (
                FRESH if replicas.allows_wait else _FRESH_IF_NEVER_REPLICATED
            )
            self.alone_until = float("-inf") if replicas.allows_wait else self._counted_until
        return self._to_await

    def doubt(self, node: Node, refusal: ErrorReply | None) -> None:
        if self._replicas.allows_wait:
            self._counted_until = float("-inf")
        super().doubt(node, refusal)


def _replication(node: Node, deadline: float) -> Operation[dict[str, str]]:
    """Empty if INFO is forbidden."""
    (reply,) = yield from ask(node, [("INFO", "replication")], deadline)
    if not isinstance(reply, ErrorReply):
        return read_info(reply)
    if reply.code == "BUSY":
        raise ConnectionLost(f"BUSY: {node} is running a long script", sent=False)
    return {}


def _count_in_sync(info: dict[str, str]) -> int:
    lines = [line for name, line in info.items() if name.removeprefix("slave").isdigit()]
    replicas = [dict(field.partition("=")[::2] for field in line.split(",")) for line in lines]
    return sum(each.get("state") == "online" and int(each.get("lag", 0)) <= _MOST_LAG for each in replicas)
