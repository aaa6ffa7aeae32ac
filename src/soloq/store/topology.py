"""Which server holds a key. The base class is a single server."""

from __future__ import annotations

from soloq.store.steps import Node, Refusal, Steps


class Topology:
    sharded = False
    """Whether a script may touch only keys that share a hash tag."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def locate(self, key: str, deadline: float) -> Steps[Node]:
        """The primary for `key`. Raises Broken if it cannot be found by `deadline` (monotonic)."""
        return self.node
        yield

    def primaries(self, deadline: float) -> Steps[list[Node]]:
        return [(yield from self.locate("", deadline))]

    def replicas_to_await(self, node: Node) -> int:
        """How many replicas must have an enqueue before it counts as stored."""
        return 0

    def doubt(self, node: Node, refusal: Refusal | None) -> None:
        """`node` did not answer, or said that it is not the one to ask."""
