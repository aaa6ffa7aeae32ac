"""A transaction's tasks, until they are written to the outbox or rolled back."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakValueDictionary

from sqlalchemy import Connection, Engine, event

from soloq.contrib.sqlalchemy.internals import savepoints_of
from soloq.contrib.sqlalchemy.outbox import BoundTable, OutboxDatabase
from soloq.errors import UsageError
from soloq.features.outbox.table import NewRow

Place: TypeAlias = tuple[OutboxDatabase, Engine | Connection]
"""An outbox, and how the session reaches its database."""


@dataclass(eq=False)
class Batch:
    """The tasks that are committed or rolled back with one transaction or savepoint of a session."""

    engines: list[Engine]
    """Those that the whole transaction has used so far."""
    unflushed: set[str]
    """The tokens of tasks that came after changes which have yet to reach a connection of the user's."""
    waiting: list[tuple[Place, NewRow]] = field(default_factory=list)
    written: dict[Place, list[NewRow]] = field(default_factory=lambda: defaultdict(list))
    commits_begun: int = 0
    """Its own commit, and those of the transactions around it that began while it was open."""
    committed: bool = False
    outlives_session_on: set[Engine] = field(default_factory=set)
    """Where it has no savepoint, so that what it has flushed stays if the session is closed."""
    followers: set[JoinedConnection] = field(default_factory=set)

    def write(self, connect: Callable[[Engine | Connection], Engine | Connection]) -> None:
        """Insert the waiting rows, through what `connect` gives for each bind."""
        self._drop_rolled_back()
        by_place: dict[Place, list[NewRow]] = defaultdict(list)
        for place, row in self.waiting:
            # On a connection of the user's, the real commit may come later, or never.
            by_place[place].append(
                row._replace(committed_at=time.time()) if isinstance(place[1], Engine) else row
            )
        for (database, bind), rows in by_place.items():
            table = BoundTable(database, connect(bind))
            if not table.exists():
                raise UsageError(
                    f"enqueue_on_commit needs the table {table.name}, which {database.name} lacks. "
                    "Create it: generate and run an Alembic migration, or call "
                    "Base.metadata.create_all(engine)."
                )
            table.insert(rows)
            self.written[database, bind] += rows
            # If a later place fails and the caller tries the commit again, only the rest is written.
            self.waiting = [each for each in self.waiting if each[0] != (database, bind)]

    def merge_into(self, outer: Batch) -> None:
        """Its savepoint was released."""
        outer.waiting += self.waiting
        outer.commits_begun += self.commits_begun - 1
        for joined in self.followers:
            joined.follow(outer)
        self.leave_connections()

    def abandon(self) -> None:
        """It has ended with no commit. Tasks stay if the data that was flushed before them does."""
        self.waiting = [
            ((database, bind), row)
            for (database, bind), row in self.waiting
            if isinstance(bind, Connection)
            and bind.engine in self.outlives_session_on
            and bind.in_transaction()
            if row.token not in self.unflushed
        ]
        if not self.waiting:
            self.leave_connections()

    def leave_connections(self) -> None:
        for joined in self.followers:
            joined.batches.pop(self, None)

    def take_flushed(self, connection: Connection) -> Batch:
        """Remove and return the tasks that share the fate of the connection's transaction."""
        self._drop_rolled_back()
        waiting, self.waiting, taken = self.waiting, [], Batch([], set())
        for place, row in waiting:
            is_flushed = place[1] is connection and row.token not in self.unflushed
            (taken if is_flushed else self).waiting.append((place, row))
        return taken

    def _drop_rolled_back(self) -> None:
        for joined in self.followers:
            self.waiting = [
                (place, row) for place, row in self.waiting if row.token not in joined.rolled_back
            ]


# By the id of the connection, whose listeners alone keep each alive.
_joined: WeakValueDictionary[int, JoinedConnection] = WeakValueDictionary()


class JoinedConnection:
    """A connection of the user's. It saves or drops the tasks that its sessions did not commit."""

    def __init__(self, connection: Connection) -> None:
        self.batches: dict[Batch, None] = {}
        """They outlive a session that is closed or dropped, as what it has flushed does."""
        self._enqueued_in: dict[str, list[tuple[str, Batch]]] = defaultdict(list)
        """The tokens of the tasks that were enqueued in each savepoint, by its name."""
        self.rolled_back: set[str] = set()
        """The tokens of tasks whose savepoint was rolled back."""
        for name in "commit", "prepare_twophase", "commit_twophase":
            event.listen(connection, name, self._before_commit)
        for name in "rollback", "rollback_twophase":
            event.listen(connection, name, self._end_transaction)
        event.listen(connection, "rollback_savepoint", self._on_rollback_to_savepoint)

    @classmethod
    def of(cls, connection: Connection) -> JoinedConnection:
        return _joined.get(id(connection)) or _joined.setdefault(id(connection), cls(connection))

    def add(self, connection: Connection, batch: Batch, row: NewRow) -> None:
        self.follow(batch)
        for name in savepoints_of(connection):
            self._enqueued_in[name].append((row.token, batch))

    def follow(self, batch: Batch) -> None:
        self.batches[batch] = None
        batch.followers.add(self)

    def _before_commit(self, connection: Connection, *_: object) -> None:
        try:
            for batch in self._end_transaction(connection):
                batch.write(lambda bind: bind)
        except BaseException:
            # SQLAlchemy takes the transaction for ended, so a later commit would save the data alone.
            if not connection.invalidated:
                connection.connection.rollback()
            raise

    def _end_transaction(self, connection: Connection, *_: object) -> list[Batch]:
        taken = [batch.take_flushed(connection) for batch in self.batches]
        self.batches = {batch: None for batch in self.batches if batch.waiting}
        self._enqueued_in.clear()
        self.rolled_back.clear()
        return taken

    def _on_rollback_to_savepoint(self, _: Connection, name: str, *__: object) -> None:
        enqueued = self._enqueued_in.pop(name, ())
        self.rolled_back.update(token for token, batch in enqueued if token not in batch.unflushed)
