"""The relay: each worker sends the outbox rows that their producers did not, and deletes the sent ones."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from soloq.errors import OutcomeUnknownError, StoreError, StoreUnavailableError
from soloq.features.outbox.declaration import Outbox, outboxes
from soloq.features.outbox.sending import Sender
from soloq.features.outbox.table import Database, Table, chunks
from soloq.worker.service import Service, ServiceContext

POLL_EVERY = 1.0
_RECHECK_MISSING_TABLE = 10.0
_WAIT_AT_CLOSE = 0.5
_STALE_AFTER = 60
# Each read of the table may scan it. So reads grow while a backlog lasts, and stay small during an outage.
FIRST_READ, LARGEST_READ = 1000, 64_000


def relay(outbox: Outbox, table: Table, is_stopping: Callable[[], bool] = bool) -> None:
    """Send every row that is due, and delete those that Redis has."""
    if table.is_empty():
        return
    if not (destinations := table.destinations(outbox.destination)):
        if not table.is_read_only():
            remedy = "Give add_outbox the primary's engine, or primary=True if the app does write here."
            outbox.warn("replica", "Table %s is on a replica, so it is not relayed. %s", table.name, remedy)
        return
    store, now, limit = outbox.client.store, time.time(), FIRST_READ
    unreachable: set[str] = set()
    while due := table.due(destinations, unreachable, now, limit):
        by_queue = defaultdict(list)
        for row in due:
            by_queue[row[1]].append(row)
        since = next((at for _, _, sent, at in due if not sent and isinstance(at, float)), now)
        if (age := now - since) > _STALE_AFTER:
            outbox.warn("age", "The oldest unsent row of table %s has waited %d s.", table.name, age)
        for queue, rows in by_queue.items():
            try:
                _relay_queue(Sender(store, store.run, table, queue), rows, is_stopping)
            except StoreError as error:
                outbox.warn("relay", "Outbox rows for queue %r wait for Redis: %s", queue, error)
                # On a Cluster, other queues may be on a server that is up.
                is_down = isinstance(error, StoreUnavailableError | OutcomeUnknownError)
                is_outage = is_down and not store.link.topology.sharded
                undated = [token for token, _, sent, at in (due if is_outage else rows) if not (sent or at)]
                table.note_commit(undated, time.time())
                if is_outage:
                    return
                unreachable.add(queue)
        if len(due) < limit or is_stopping():
            return
        limit = min(limit * 8, LARGEST_READ)


def _relay_queue(sender: Sender, rows: Sequence[Sequence[Any]], is_stopping: Callable[[], bool]) -> None:
    for chunk in chunks(rows):
        if is_stopping():
            return
        sender.send([token for token, _, sent, _ in chunk if not sent])
        sender.remove([token for token, _, sent, _ in chunk if sent or token in sender.outcomes])


class OutboxService(Service):
    """Each database has a thread, so that one that hangs holds up neither the others nor the worker."""

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    async def run(self) -> None:
        self._threads = self._start_threads(once=False)
        try:
            await asyncio.Event().wait()
        finally:
            self._stop.set()

    async def run_due(self) -> None:
        # A test's rows are in a transaction that no other thread can see, or even wait for.
        if not self.context.in_test_kit:
            await _ended(self._start_threads(once=True))

    async def close(self) -> None:
        self._stop.set()
        try:
            await asyncio.wait_for(_ended(self._threads), _WAIT_AT_CLOSE)
        except TimeoutError:
            return  # It is safe to abandon a relay at any step.

    def _start_threads(self, *, once: bool) -> list[threading.Thread]:
        threads = [
            threading.Thread(target=self._run, args=(outbox, each, once), name="soloq-outbox", daemon=True)
            for outbox in outboxes.get(self.context.app, ())
            for each in outbox.databases()
        ]
        for thread in threads:
            thread.start()
        return threads

    def _run(self, outbox: Outbox, database: Database, once: bool) -> None:
        while True:
            try:
                with database.open() as table:
                    while table is not None:
                        relay(outbox, table, self._stop.is_set)
                        if once or self._stop.wait(POLL_EVERY):
                            return
                pause = _RECHECK_MISSING_TABLE
            except Exception as error:
                message = "Cannot relay the outbox of database %r. The worker keeps trying: %s"
                outbox.warn(f"database {database.name}", message, database.name, error)
                pause = POLL_EVERY
            if once or self._stop.wait(pause):
                return


async def _ended(threads: list[threading.Thread]) -> None:
    while any(thread.is_alive() for thread in threads):
        await asyncio.sleep(0.005)
