"""An app's outbox: make rows, send them after the commit, and relay what is left."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import md5
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from soloq.app.app import App
from soloq.client.handle import TaskHandle
from soloq.client.prepare import handle_for, run_enqueue_hooks
from soloq.errors import StoreError
from soloq.features.outbox import store as redis
from soloq.features.outbox.sending import Run, Sender, log
from soloq.features.outbox.table import MAX_ROWS, Database, NewRow, Table
from soloq.model.task import Task
from soloq.store.ids import new_id
from soloq.store.operations.enqueue import EnqueueConflict
from soloq.store.operations.fail_fast import fail_fast

_SLOW_FAILURE = 0.5
_PAUSE_AFTER_SLOW_FAILURE = 5.0
_WARN_EVERY = 60.0
_CLEAN_UP_EVERY = 1000
_STALE_AFTER = 60


class Staged(NamedTuple):
    """A task and its row."""

    task: Task
    task_id: str
    row: NewRow


class OutboxStatus(NamedTuple):
    """The rows of one database's outbox table that Redis does not have yet, whichever app they are for."""

    database: str
    unsent: int
    failing: int
    """The unsent rows that Redis has refused, or that cannot be read."""
    oldest_age: float
    """In seconds. 0 if nothing is unsent."""


_outboxes: WeakKeyDictionary[App, list[Outbox]] = WeakKeyDictionary()
"""An outbox must not refer to its app, which could then never be collected."""


class Outbox:
    """Making one adds a relay to the app's workers.

    Args:
        app: The app whose store gets the tasks.
        name: Returns the name that tells this app's rows from those of another app in the same table.
        databases: Returns the databases to relay from.
    """

    def __init__(
        self, app: App, name: Callable[[], str], databases: Callable[[], Sequence[Database]]
    ) -> None:
        self.client = app.client
        self.databases = databases
        self._store = app.client.store
        self._name = name
        self._paused_until = 0.0
        self._warn_at: dict[str, float] = {}
        self._sent_since_clean_up = 0
        _outboxes.setdefault(app, []).append(self)
        app.services.append(self._relay_service)

    def _relay_service(self, context: Any) -> Any:
        # A producer has no use for the worker's modules.
        from soloq.features.outbox.service import RelayService

        return RelayService(self, context)

    @property
    def destination(self) -> str:
        """The outbox's name with the key prefix, since a stored message is valid for only one prefix."""
        return f"{self._name()}:{self._store.session.prefix}"[-255:]

    def stage(self, task: Task) -> Staged:
        """Enqueue hooks run now, while the caller's trace and request are current."""
        with run_enqueue_hooks(self.client.enqueue_hooks, [task]) as batch:
            entry = redis.Entry.of(self._store, task := batch.tasks[0])
        destination, queue, order_key = self.destination, task.options.queue, None
        if name := entry.params.get("canonical") or entry.params.get("name"):
            order_key = md5(f"{destination}\n{queue}\n{name}".encode(), usedforsecurity=False).hexdigest()
        row = NewRow(
            new_id(), destination, queue, task.type, order_key, redis.encode_entry(entry), time.time()
        )
        return Staged(task, entry.params["id"], row)

    def send_committed(
        self, table: Table, rows: Sequence[NewRow], run: Run
    ) -> dict[str, EnqueueConflict | None]:
        """Returns the outcomes by token. It never raises: a row that is not sent now is left to a relay."""
        outcomes: dict[str, EnqueueConflict | None] = {}
        by_queue = defaultdict(list)
        for row in rows:
            by_queue[row.queue].append(row)
        committed_at = time.time()
        for queue, its_rows in by_queue.items():
            for start in range(0, len(its_rows), MAX_ROWS):
                chunk, sender = its_rows[start : start + MAX_ROWS], Sender(self._store, run, table, queue)
                if monotonic() >= self._paused_until:
                    self._try_to_send(sender, table, chunk, run)
                outcomes |= sender.outcomes
                if left := [r.token for r in chunk if r.token not in outcomes and not r.committed_at]:
                    with suppress(Exception):
                        table.note_commit(committed_at, left)
        return outcomes

    def _try_to_send(self, sender: Sender, table: Table, rows: Sequence[NewRow], run: Run) -> None:
        began = monotonic()
        try:
            sender.send([(row.token, row.order_key) for row in rows])
            self._sent_since_clean_up += len(sender.outcomes)
            if table.in_transaction and (own := [row.token for row in rows if row.token in sender.outcomes]):
                # A test's outer transaction. No relay can see these rows, and a rollback will remove them.
                sender.remove(own)
            elif self._sent_since_clean_up >= _CLEAN_UP_EVERY:
                # Relays do this. It keeps the table small while none runs.
                self._sent_since_clean_up = 0
                self._remove_sent(table, rows[0].queue, run, most=2 * _CLEAN_UP_EVERY)
        except Exception as error:
            if isinstance(error, StoreError) and monotonic() - began > _SLOW_FAILURE:
                # A Redis that hangs must not make every request wait.
                self._paused_until = monotonic() + _PAUSE_AFTER_SLOW_FAILURE
            self.warn("send", "Tasks are saved in the outbox, and a worker will send them later: %s", error)

    def handle(self, staged: Staged, outcomes: dict[str, EnqueueConflict | None]) -> TaskHandle[Any] | None:
        """For a committed row, given what `send_committed` returned. None if Redis does not have it yet."""
        row = staged.row
        found = [outcomes[row.token]] if row.token in outcomes else []
        if not found and monotonic() >= self._paused_until:
            with suppress(StoreError):
                lookup = redis.outcome_of(self._store, row.queue, row.token)
                found = self._store.run(fail_fast(self._store, lookup))
        if not found:
            return None
        return handle_for(self._store, staged.task, (staged.task_id, None, b"", None, None, None), found[0])

    def relay(self, table: Table) -> bool:
        """Send a batch of each queue's unsent rows, and remove sent ones. Returns whether more are due."""
        destination, run = self.destination, self._store.run
        backlogs = [each for each in table.backlogs() if each.destination == destination]
        unsent = [each for each in backlogs if not each.sent]
        if not backlogs:
            return False
        # On a read replica this write fails, before a row that the primary has sent could be sent again.
        table.note_commit(time.time())
        if unsent and (age := time.time() - min(each.oldest for each in unsent)) > _STALE_AFTER:
            self.warn("age", "The oldest unsent row of table %s has waited %d s.", table.name, age)
        more = False
        for queue in sorted({each.queue for each in backlogs}):
            try:
                if due := table.due(destination, queue, time.time()):
                    Sender(self._store, run, table, queue).send(due)
                more |= self._remove_sent(table, queue, run, most=2 * MAX_ROWS) or len(due) == MAX_ROWS
            except StoreError as error:
                # On a Cluster, other queues may be on a server that is up.
                self.warn("relay", "Outbox rows for queue %r wait for Redis: %s", queue, error)
        return more

    def _remove_sent(self, table: Table, queue: str, run: Run, most: int) -> bool:
        """Returns whether some may be left."""
        for _ in range(most // MAX_ROWS):
            if tokens := table.sent(self.destination, queue):
                Sender(self._store, run, table, queue).remove(tokens)
            if len(tokens) < MAX_ROWS:
                return False
        return True

    def warn(self, subject: str, message: str, *values: object) -> None:
        """At most once a minute for each subject."""
        if monotonic() >= self._warn_at.get(subject, 0):
            self._warn_at[subject] = monotonic() + _WARN_EVERY
            log.warning(message, *values)


def outbox_status(app: App) -> list[OutboxStatus]:
    """Read each of the app's outbox tables. It blocks, so call it on a thread in async code.

    Args:
        app: A Django project's `get_app()`, or an app that was given to `add_outbox`.
    """
    found = []
    for database in [database for outbox in _outboxes.get(app, ()) for database in outbox.databases()]:
        with database.open() as table:
            if table is not None:
                unsent = [each for each in table.backlogs() if not each.sent]
                age = max([0.0, *(time.time() - each.oldest for each in unsent)])
                rows, failing = sum(each.rows for each in unsent), sum(each.failing for each in unsent)
                found.append(OutboxStatus(database.name, rows, failing, age))
    return found
