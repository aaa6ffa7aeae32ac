"""An app's outbox, as a producer uses it: make rows, and send them after the commit."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import md5
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from soloq.client.client import Client
from soloq.client.handle import TaskHandle
from soloq.client.prepare import handle_for, run_enqueue_hooks
from soloq.errors import StoreError
from soloq.features.outbox import store as redis
from soloq.features.outbox.sending import Run, Sender, log
from soloq.features.outbox.table import Database, NewRow, Table
from soloq.model.task import Task
from soloq.store.ids import new_id
from soloq.store.operations.enqueue import EnqueueConflict
from soloq.store.operations.fail_fast import fail_fast

_SLOW_FAILURE = 0.5
_PAUSE_AFTER_SLOW_FAILURE = 5.0
_WARN_EVERY = 60.0
_CLEAN_UP_EVERY = 1000

outboxes: WeakKeyDictionary[object, list[Outbox]] = WeakKeyDictionary()
"""By app. An outbox must not refer to its app, which could then never be collected."""


class Staged(NamedTuple):
    """A task and its row."""

    task: Task
    task_id: str
    row: NewRow


def with_suffix(destination: str, suffix: str) -> str:
    return (destination + suffix)[-255:]


class Outbox:
    """Where one app's tasks wait for Redis.

    Args:
        client: Its store gets the tasks.
        name: Returns the name that tells this app's rows from those of another app in the same table.
        databases: Returns the databases to relay from.
    """

    def __init__(
        self, client: Client, name: Callable[[], str], databases: Callable[[], Sequence[Database]]
    ) -> None:
        self.client = client
        self.databases = databases
        self._store = client.store
        self._name = name
        self._paused_until = 0.0
        self._warn_at: dict[str, float] = {}
        self._sent_since_clean_up = 0

    @property
    def destination(self) -> str:
        """The outbox's name with the key prefix, since a stored message is valid for only one prefix."""
        return with_suffix(self._name(), f":{self._store.session.prefix}")

    def stage(self, task: Task, suffix: str = "") -> Staged:
        """Enqueue hooks run now, while the caller's trace and request are current."""
        with run_enqueue_hooks(self.client.enqueue_hooks, [task]) as batch:
            entry = redis.Entry.of(self._store, task := batch.tasks[0])
        destination, queue, order_key = self.destination, task.options.queue, None
        # Signals to one run keep their order too.
        run_id = task.options.signal and task.options.task_id
        if name := entry.params.get("canonical") or entry.params.get("name") or run_id:
            order_key = md5(f"{destination}\n{queue}\n{name}".encode(), usedforsecurity=False).hexdigest()
        destination = with_suffix(destination, suffix)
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
            if monotonic() >= self._paused_until:
                self._try_to_send(sender := Sender(self._store, run, table, queue), table, its_rows)
                outcomes |= sender.outcomes
        if undated := [row.token for row in rows if row.token not in outcomes and not row.committed_at]:
            with suppress(Exception):
                table.note_commit(undated, committed_at)
        return outcomes

    def _try_to_send(self, sender: Sender, table: Table, rows: Sequence[NewRow]) -> None:
        began = monotonic()
        try:
            try:
                sender.send_own(rows)
            finally:
                table.mark_sent(list(sender.outcomes), durably=False)
            self._sent_since_clean_up += len(sender.outcomes)
            if table.in_transaction:
                # A test's outer transaction. No relay can see these rows, and a rollback will remove them.
                sender.remove([row.token for row in rows if row.token in sender.outcomes])
            elif (count := self._sent_since_clean_up) >= _CLEAN_UP_EVERY:
                # Relays do this. It keeps the table small while none runs.
                self._sent_since_clean_up = 0
                sender.remove(table.sent(rows[0].destination, rows[0].queue, 2 * count))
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

    def warn(self, subject: str, message: str, *values: object) -> None:
        """At most once a minute for each subject."""
        if monotonic() >= self._warn_at.get(subject, 0):
            self._warn_at[subject] = monotonic() + _WARN_EVERY
            log.warning(message, *values)
