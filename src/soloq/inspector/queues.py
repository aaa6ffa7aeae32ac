"""The inspector's methods for queues."""

from collections.abc import Iterable

from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.snapshots import DailyStats, DedupCount, OnProgress, Overview, QueueInfo
from soloq.store.connection.operation import Operation
from soloq.store.inspection import queues, removal

_DAYS_KEPT = 90


class QueueMethods(Scoped):
    @operation
    def queues(self) -> Operation[list[str]]:
        """The names of all queues, sorted."""
        return queues.names(self.store)

    @operation
    def queue_info(self, queue: str) -> Operation[QueueInfo]:
        """One queue's counts and statistics, with its memory use and its workers."""
        return (
            yield from queues.stats(self.store, [(yield from self._known(queue))], memory=True, workers=True)
        )[0]

    @operation
    def stats(
        self, names: Iterable[str] | None = None, *, memory: bool = False, workers: bool = False
    ) -> Operation[list[QueueInfo]]:
        """The counts and statistics of several queues.

        Args:
            names: The queues. By default, all.
            memory: Also estimate each queue's memory use, from a sample of its tasks.
            workers: Also count each queue's workers, from their heartbeats.
        """
        chosen = yield from self._chosen(names)
        return (yield from queues.stats(self.store, chosen, memory=bool(memory), workers=bool(workers)))

    @operation
    def overview(self, *, memory: bool = False) -> Operation[Overview]:
        """The statistics and workers of all queues. It names and skips Cluster shards that are down."""
        return queues.overview(self.store, memory=bool(memory))

    @operation
    def history(self, queue: str, days: int = 10) -> Operation[list[DailyStats]]:
        """Count a queue's attempts on each of the last `days` days (UTC), today first."""
        return (yield from self.histories.operation([queue], days))[queue]

    @operation
    def histories(
        self, names: Iterable[str] | None = None, days: int = 10
    ) -> Operation[dict[str, list[DailyStats]]]:
        """Like `history`, for the queues in `names` or for all, by queue name."""
        validation.count("days", days, least=1, most=_DAYS_KEPT)
        return (yield from queues.history(self.store, (yield from self._chosen(names)), days))

    @operation
    def deduplicated(self, names: Iterable[str] | None = None) -> Operation[list[DedupCount]]:
        """How many of soloq's enqueues were refused or replaced, for each type in these queues or in all."""
        return (yield from queues.deduplicated(self.store, (yield from self._chosen(names))))

    @operation
    def pause(self, queue: str) -> Operation[bool]:
        """Stop workers from starting the queue's tasks. Returns False if it was paused already."""
        queue = checks.name("queue", queue)
        # Pausing creates a queue that does not exist yet.
        if validation.look_alike_fault(queue) and queue not in (yield from queues.names(self.store)):
            validation.visible_name("queue", queue)
        return (yield from queues.set_paused(self.store, queue, True))

    @operation
    def resume(self, queue: str) -> Operation[bool]:
        """Let workers start the queue's tasks again. Returns False if it was not paused."""
        return queues.set_paused(self.store, checks.name("queue", queue), False)

    @operation
    def delete_queue(
        self, queue: str, *, force: bool = False, progress: OnProgress | None = None
    ) -> Operation[int]:
        """Delete a queue with its keys, counters and completed tasks. Returns how many tasks it deleted.

        Args:
            queue: The queue's name.
            force: Delete its other tasks too. Otherwise they raise QueueNotEmptyError, as a running task
                always does.
            progress: Called after each batch with the number of tasks deleted, and the total.
        """
        queue = yield from self._known(queue)
        return (yield from removal.remove(self.store, queue, force=force, progress=progress))
