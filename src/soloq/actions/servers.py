"""Quiet or stop a worker, with all of its processes."""

from __future__ import annotations

from collections.abc import Callable

from soloq.actions import Actions, Done, Question
from soloq.errors import UsageError
from soloq.presentation import servers as words
from soloq.snapshots import ServerInfo


class ServerActions(Actions):
    """`soloq server`, and `act/server`."""

    def quiet(self, id: str) -> Done:
        """Tell workers to take no more tasks. Name each by its id, or as HOST:PID."""
        return self._order("quiet", self.inspector.quiet_server, id)

    def stop(self, id: str) -> Done:
        """Tell workers to finish their running tasks and exit. Name each by its id, or as HOST:PID."""
        return self._order("stop", self.inspector.stop_server, id)

    def _order(self, order: str, give: Callable[[str], ServerInfo], name: str) -> Done:
        found = [server for server in self.inspector.servers() if name in words.names(server)]
        if len({server.control_id for server in found}) > 1:
            raise UsageError(f"several workers are {name!r}. Name one by its id, from `soloq server list`.")
        if found and found[0].control_id:
            title = f"{order.title()} {words.name(found[0])}?"
            self.ask(Question(order.title(), title, words.effect(order, found[0])))
        server = give((found[0].control_id or found[0].id) if found else name)
        return Done(words.report(order, server), server)
