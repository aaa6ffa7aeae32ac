"""The inspector's methods for queues, and for the processes around them."""

from __future__ import annotations

from collections.abc import Iterable

from soloq import values
from soloq.client import StoreUser
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.snapshots import (
    DailyStats,
    DedupCount,
    Diagnosis,
    GroupInfo,
    OnProgress,
    Page,
    QueueInfo,
    QueueLocation,
    ScheduleEntry,
    ScheduleEvent,
    ServerInfo,
)
from soloq.store import settings
from soloq.store.inspection import doctor, processes, queues, removal, require_queue
from soloq.store.steps import Steps

DAYS_KEPT = 90


class Scoped(StoreUser):
    def _known(self, queue: str) -> Steps[str]:
        queue = checks.name("queue", queue)
        yield from require_queue(self.store, queue)
        return queue

    def _chosen(self, given: Iterable[str] | None) -> Steps[list[str]]:
        chosen = None if given is None else checks.names("a queue's name", given)
        listed = yield from queues.names(self.store)
        if chosen is None:
            return listed
        for queue in set(chosen).difference(listed):
            yield from require_queue(self.store, queue)
        return chosen


class QueueMethods(Scoped):
    @operation
    def queues(self) -> Steps[list[str]]:
        """The names of all queues, sorted."""
        return queues.names(self.store)

    @operation
    def queue_info(self, queue: str) -> Steps[QueueInfo]:
        """One queue's figures, with its memory use."""
        return (yield from queues.stats(self.store, [(yield from self._known(queue))], memory=True))[0]

    @operation
    def stats(self, names: Iterable[str] | None = None, *, memory: bool = False) -> Steps[list[QueueInfo]]:
        """The figures of these queues, or of all. With `memory`, tasks are sampled to estimate its use."""
        return (yield from queues.stats(self.store, (yield from self._chosen(names)), memory=bool(memory)))

    @operation
    def history(self, queue: str, days: int = 10) -> Steps[list[DailyStats]]:
        """Attempts on each of the last `days` days (UTC), today first."""
        return (yield from self.histories.steps([queue], days))[queue]

    @operation
    def histories(
        self, names: Iterable[str] | None = None, days: int = 10
    ) -> Steps[dict[str, list[DailyStats]]]:
        """The history of these queues, or of all, by queue."""
        values.count("days", days, least=1, most=DAYS_KEPT)
        return (yield from queues.history(self.store, (yield from self._chosen(names)), days))

    @operation
    def groups(self, queue: str) -> Steps[list[GroupInfo]]:
        """The groups in which tasks wait to be aggregated, by name."""
        return (yield from queues.groups(self.store, (yield from self._known(queue))))

    @operation
    def deduplicated(self, names: Iterable[str] | None = None) -> Steps[list[DedupCount]]:
        """How many of soloq's enqueues were refused or replaced, for each type in these queues or in all."""
        return (yield from queues.deduplicated(self.store, (yield from self._chosen(names))))

    @operation
    def pause(self, queue: str) -> Steps[bool]:
        """Stop workers from starting the queue's tasks. Returns False if it was paused already."""
        return queues.set_paused(self.store, checks.name("queue", queue), True)

    @operation
    def resume(self, queue: str) -> Steps[bool]:
        """Returns False if it was not paused."""
        return queues.set_paused(self.store, checks.name("queue", queue), False)

    @operation
    def delete_queue(
        self, queue: str, *, force: bool = False, progress: OnProgress | None = None
    ) -> Steps[int]:
        """Remove a queue with its keys, counters and completed tasks. Returns how many tasks went with it.

        Any other task is a QueueNotEmptyError, unless `force`. A running one always is.
        """
        queue = yield from self._known(queue)
        return (yield from removal.remove(self.store, queue, force=force, progress=progress))

    @operation
    def servers(self) -> Steps[list[ServerInfo]]:
        """The worker processes that are alive, with what each was running at its last heartbeat."""
        return processes.servers(self.store)

    @operation
    def schedules(self) -> Steps[list[ScheduleEntry]]:
        """The schedules that living processes run."""
        return processes.schedules(self.store)

    @operation
    def schedule_history(
        self, entry_id: str, *, page: int = 1, size: int = 30, cursor: int | None = None
    ) -> Steps[Page[ScheduleEvent]]:
        """What a schedule has enqueued, newest first."""
        start = checks.page_start(page, size, cursor)
        return processes.schedule_history(self.store, checks.name("entry_id", entry_id), start, size)

    @operation
    def redis_info(self) -> Steps[dict[str, dict[str, str]]]:
        """Redis's INFO, for each primary by address."""
        return processes.redis_info(self.store)

    @operation
    def locations(self, names: Iterable[str] | None = None) -> Steps[list[QueueLocation]]:
        """The slot and the nodes of these queues, or of all. Empty unless Redis is a Cluster."""
        return (yield from processes.locations(self.store, (yield from self._chosen(names))))

    @operation
    def check_server(self) -> Steps[list[Diagnosis]]:
        """What is wrong with Redis's version or settings."""
        findings = yield from settings.check_server(self.store)
        return [Diagnosis(level=finding.level, code="server", text=finding.text) for finding in findings]

    @operation
    def diagnose(
        self, names: Iterable[str] | None = None, *, repair: bool = False, progress: OnProgress | None = None
    ) -> Steps[list[Diagnosis]]:
        """Check Redis's settings, and every task and key of these queues or of all. Safe under traffic.

        Nothing is written unless `repair`.
        """
        found = yield from self.check_server.steps()
        if any(diagnosis.level == "error" for diagnosis in found):
            return found
        only = None if names is None else (yield from self._chosen(names))
        return found + (yield from doctor.examine(self.store, only, repair=bool(repair), progress=progress))
