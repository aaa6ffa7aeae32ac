"""Which server holds a key. The base class is a single server."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Any

from soloq.errors import StoreError
from soloq.store.connection.operation import Command, ConnectionLost, ErrorReply, Node, Operation, Send


class Topology:
    sharded = False
    """Whether a script may touch only keys that share a hash tag."""
    alone_until = -inf
    """Until then there is one server and no replica to wait for, so a request can skip `locate`."""
    waits_for_replicas = False
    greedy_tags: bool | None = None
    """See hash_tags.py. None until the server has been asked."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def locate(self, key: str, deadline: float) -> Operation[Node]:
        """The primary for `key`. Raises ConnectionLost if it cannot be found by `deadline` (monotonic)."""
        return self.node
        yield

    def primaries(self, deadline: float) -> Operation[list[Node]]:
        return [(yield from self.locate("", deadline))]

    def replicas_to_await(self, node: Node, deadline: float) -> Operation[int]:
        """How many replicas must have a write before it counts as stored."""
        return 0
        yield

    def doubt(self, node: Node, refusal: ErrorReply | None) -> None:
        """Called when `node` did not answer, or redirected a request. What is cached of it may be stale."""
        if refusal is not None and refusal.code == "MOVED":
            raise StoreError(f"{node} is part of a Redis Cluster. Use a redis-cluster:// URL.")


def ask(node: Node, commands: Sequence[Command], deadline: float) -> Operation[list[Any]]:
    """Send commands to one node, with a short timeout that leaves time to try others."""
    patience = min(max((deadline - monotonic()) / 5, 0.1), 2.0)
    give_up_at = monotonic() + patience
    # Try twice: the first connection may be an idle one that a failover has closed.
    for _ in range(2):
        try:
            replies: list[Any] = yield Send(node, commands, patience)
            return replies
        except ConnectionLost as broken:
            cause = str(broken)
        if monotonic() >= give_up_at:
            break
    # These commands only ask, so the caller's own request is still unsent.
    raise ConnectionLost(cause, sent=False)


def read_info(reply: bytes) -> dict[str, str]:
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)
