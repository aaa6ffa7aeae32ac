"""The inspector's methods for workers and for Redis itself."""

from collections.abc import Iterable

from soloq.errors import ServerNotFoundError, UsageError
from soloq.features.limits.blockers import with_limits_named
from soloq.info import TaskInfo
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.presentation import blockers
from soloq.snapshots import Blocker, Diagnosis, OnProgress, QueueInfo, QueueLocation, ServerInfo
from soloq.store.connection import server_checks
from soloq.store.connection.operation import Operation
from soloq.store.inspection import doctor, processes, queues
from soloq.store.operations import heartbeat


class FleetMethods(Scoped):
    @operation
    def servers(self) -> Operation[list[ServerInfo]]:
        """The worker processes that are alive, with what each was running at its last heartbeat."""
        return processes.servers(self.store)

    @operation
    def servers_of(self, info: QueueInfo) -> Operation[list[ServerInfo]]:
        """The processes that `info.workers` counts, without their running tasks."""
        found = (yield from processes.servers(self.store, with_attempts=False)) if info.workers else []
        return [server for server in found if server.serves(info.queue)]

    @operation
    def quiet_server(self, id: str) -> Operation[ServerInfo]:
        """Tell a worker to take no more tasks. It returns before the worker has received the order."""
        return self._order(id, "quiet")

    @operation
    def stop_server(self, id: str) -> Operation[ServerInfo]:
        """Tell a worker to drain and exit, as TERM does. It gets the order within 3 seconds.

        If the process has a supervisor, the order goes to that, and so to all of its processes.
        """
        return self._order(id, "stop")

    def _order(self, id: str, order: heartbeat.Order) -> Operation[ServerInfo]:
        id, found = checks.name("id", id), (yield from processes.servers(self.store, with_attempts=False))
        server = next((each for each in found if id in (each.id, each.control_id)), None)
        if server is None:
            raise ServerNotFoundError(
                f"no running worker has the id {validation.brief(id)}. `soloq server list` shows the ids."
            )
        if server.control_id is None:
            raise UsageError(
                f"the worker with pid {server.pid} on {server.host} is Go's, and takes "
                f"no orders through Redis. Send it the signal {'TSTP' if order == 'quiet' else 'TERM'}."
            )
        yield from heartbeat.give_order(self.store, server.control_id, order)
        return server

    @operation
    def blockers(self, subject: str | TaskInfo) -> Operation[list[Blocker]]:
        """Explain why tasks do not start. Pass a queue's name, or one task's `TaskInfo`."""
        queue = subject.queue if isinstance(subject, TaskInfo) else (yield from self._known(subject))
        (info,) = yield from queues.stats(self.store, [queue], memory=False, workers=True)
        if isinstance(subject, TaskInfo):
            found = blockers.of_task(subject, info, (yield from self.servers_of.operation(info)))
            return (yield from with_limits_named(self.store, subject, found))
        return blockers.of_queue(info)

    @operation
    def redis_info(self) -> Operation[dict[str, dict[str, str]]]:
        """Redis's INFO, for each primary by address. One that is down or refuses has only an "error"."""
        return processes.redis_info(self.store)

    @operation
    def locations(self, names: Iterable[str] | None = None) -> Operation[list[QueueLocation]]:
        """The slot and the nodes of these queues, or of all. Empty unless Redis is a Cluster."""
        return (yield from processes.locations(self.store, (yield from self._chosen(names))))

    @operation
    def check_server(self) -> Operation[list[Diagnosis]]:
        """Check Redis's version and settings, and return the problems."""
        findings = yield from server_checks.check_server(self.store)
        return [Diagnosis(level=finding.level, code="server", text=finding.text) for finding in findings]

    @operation
    def diagnose(
        self, names: Iterable[str] | None = None, *, repair: bool = False, progress: OnProgress | None = None
    ) -> Operation[list[Diagnosis]]:
        """Check Redis's settings, and every task and key, as `soloq doctor` does. It is safe under load.

        A queue that has tasks and no worker counts as an error, unless it is paused.

        Args:
            names: The queues to check. By default, all.
            repair: Also repair the damage. Otherwise nothing is written.
            progress: Called after each batch with the number of items checked, and the total.
        """
        found = yield from self.check_server.operation()
        if any(diagnosis.level == "error" for diagnosis in found):
            return found
        only = None if names is None else (yield from self._chosen(names))
        found += yield from doctor.examine(self.store, only, repair=bool(repair), progress=progress)
        infos = yield from queues.stats(
            self.store, (yield from self._chosen(only)), memory=False, workers=True
        )
        return found + [
            Diagnosis(level="error", code="no_worker", queue=info.queue, text=blocker.text)
            for info in infos
            for blocker in blockers.of_queue(info)
            if blocker.reason == "no_worker" and not info.paused
        ]
