"""The SQL side of the outbox, written once for every database library.

Two rules hold for every statement. A read takes no locks, and a write locks only the committed rows that it
names, so nothing here waits for a user's open transaction. And only `due` scans the table, once for many
rows, so a backlog costs linear time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")

TABLE_NAME = "soloq_outbox"
DIALECTS = "postgresql", "sqlite", "mysql", "mariadb"
"""Those that understand the SQL below."""

MAX_ROWS = 250
"""For one statement, and for one call to Redis."""
FAILURES_TO_SET_ASIDE = 3
"""After this many, a row no longer holds up the later rows of its key."""
_INLINE_BYTES = 16 * 1024
_LONGEST_ERROR = 2000
# A retry time further away than an hour is corrupt, or from a wrong clock. It takes the present time twice.
_WAITS_FOR_RETRY = "(retry_at > %s AND retry_at - 3600 < %s)"


class NewRow(NamedTuple):
    """The columns that a producer writes, in the order of the INSERT."""

    token: str
    destination: str
    queue: str
    task_type: str
    order_key: str | None
    entry: bytes
    created_at: float
    committed_at: float | None = None


class Row(NamedTuple):
    """An unsent row. A large entry is None, and is read when its turn comes."""

    token: str
    order_key: str | None
    committed_at: float | None
    failures: int
    entry: bytes | None


def chunks(items: Sequence[T], size: int = MAX_ROWS) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _marks(values: Collection[object]) -> str:
    return f"({', '.join(['%s'] * len(values))})"


class Table(ABC):
    """The outbox table, on one connection. Rows are named by token, as a database may reuse an id.

    Args:
        name: Quoted, with its schema.
        dialect: One of DIALECTS.
        is_primary: Whether the app is known to write here, even if the server also replicates another.
    """

    def __init__(self, name: str, dialect: str, *, is_primary: bool) -> None:
        self.name = name
        self._is_mysql = dialect in ("mysql", "mariadb")
        self._is_postgres = dialect == "postgresql"
        self._is_primary = is_primary

    @abstractmethod
    def execute(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Sequence[Any]]:
        """Run a statement with %s placeholders. Outside the user's transaction, it commits by itself."""

    @property
    @abstractmethod
    def in_transaction(self) -> bool:
        """Whether the user's transaction is open."""

    def destinations(self, destination: str) -> list[str]:
        """The values of `destination` whose rows a relay may change here. None of them on a replica."""
        return [] if self.is_read_only() or self.is_copy() else [destination]

    def is_read_only(self) -> bool:
        """MySQL lets an administrator write even so, which would stop its replication."""
        if self._is_mysql:
            return self.execute("SELECT @@global.read_only")[0][0] not in (0, "OFF")
        return self._is_postgres and bool(self.execute("SELECT pg_is_in_recovery()")[0][0])

    def is_copy(self) -> bool:
        """Whether the table follows another server's, though it may take writes. A failover changes that."""
        if self._is_primary or not (self._is_mysql or self._is_postgres):
            return False
        subscribed = "SELECT 1 FROM pg_subscription_rel WHERE srrelid = to_regclass(%s)", [self.name]
        # A user may lack the right to ask. The second try tells that from a lost connection.
        for _ in range(2):
            with suppress(Exception):
                return bool(self.execute(*subscribed if self._is_postgres else ("SHOW REPLICA STATUS", ())))
        return False

    def insert(self, rows: Sequence[NewRow]) -> None:
        for chunk in chunks(rows, 100):
            values = ", ".join([_marks(range(len(NewRow._fields) + 4))] * len(chunk))
            self.execute(
                f"INSERT INTO {self.name} ({', '.join(NewRow._fields)}, sent, failures, retry_at, error) "
                f"VALUES {values}",
                [value for row in chunk for value in (*row, False, 0, 0.0, "")],
            )

    def is_empty(self) -> bool:
        return not self.execute(f"SELECT id FROM {self.name} LIMIT 1")

    def backlog(self) -> Sequence[Any]:
        """How many rows are unsent, how many of those are failing, and the oldest one's time."""
        return self.execute(
            "SELECT COUNT(*), COUNT(NULLIF(failures, 0)), MIN(COALESCE(committed_at, created_at)) "
            f"FROM {self.name} WHERE sent = %s",
            [False],
        )[0]

    def due(
        self, destinations: Collection[str], skipped_queues: Collection[str], now: float, limit: int
    ) -> Sequence[Sequence[Any]]:
        """The token, queue, `sent` and commit time of the first rows that a relay has work for.

        It is one statement, so a row never comes without the earlier rows of its key.
        """
        skip = f"AND {self._exact('queue')} NOT IN {_marks(skipped_queues)} " if skipped_queues else ""
        held_keys = (
            f"SELECT order_key FROM {self.name} WHERE order_key IS NOT NULL AND sent = %s "
            f"AND failures < {FAILURES_TO_SET_ASIDE} AND {_WAITS_FOR_RETRY}"
        )
        return self.execute(
            f"SELECT token, queue, sent, committed_at FROM {self.name} "
            f"WHERE {self._exact('destination')} IN {_marks(destinations)} {skip}AND NOT {_WAITS_FOR_RETRY} "
            f"AND (order_key IS NULL OR order_key NOT IN ({held_keys})) ORDER BY id LIMIT {limit}",
            [*destinations, *skipped_queues, now, now, False, now, now],
        )

    def unsent(
        self, tokens: Collection[str], order_keys: Collection[str], now: float, limit: int
    ) -> list[Row]:
        """These rows and all others of these keys, oldest first, so a key's rows have no gap."""
        same_key = f" OR order_key IN {_marks(order_keys)}" if order_keys else ""
        found = self.execute(
            "SELECT id, token, order_key, committed_at, failures, "
            f"CASE WHEN LENGTH(entry) <= {_INLINE_BYTES} THEN entry END FROM {self.name} "
            f"WHERE sent = %s AND (failures < {FAILURES_TO_SET_ASIDE} OR NOT {_WAITS_FOR_RETRY}) "
            f"AND (token IN {_marks(tokens)}{same_key})"
            # With ORDER BY and LIMIT a database may walk the whole primary key, so only keys get them.
            + (f" ORDER BY id LIMIT {limit}" if order_keys else ""),
            [False, now, now, *tokens, *order_keys],
        )
        return [Row(*row[1:]) for row in sorted(found, key=lambda row: row[0])]

    def entry(self, token: str) -> bytes | None:
        found = self.execute(f"SELECT entry FROM {self.name} WHERE token = %s AND sent = %s", [token, False])
        return found[0][0] if found else None

    def sent(self, destination: str, queue: str, limit: int) -> list[str]:
        found = self.execute(
            f"SELECT token FROM {self.name} WHERE sent = %s AND {self._exact('destination')} = %s "
            f"AND {self._exact('queue')} = %s LIMIT {limit}",
            [True, destination, queue],
        )
        return [token for (token,) in found]

    def note_commit(self, tokens: Sequence[str], now: float) -> None:
        """Rows that can be seen have committed by now."""
        self._change(tokens, "committed_at = COALESCE(committed_at, %s)", [now])

    def mark_sent(self, tokens: Sequence[str], *, durably: bool) -> None:
        """A mark that is not durable may be lost in a crash, and spares PostgreSQL a flush to disk."""
        if durably or not self._is_postgres or self.in_transaction:
            self._change(tokens, "sent = %s", [True])
        else:
            self._change(tokens, "sent = (set_config('synchronous_commit', 'off', true) IS NOT NULL)")

    def mark_failed(self, token: str, failures: int, error: str, retry_at: float) -> None:
        # Whatever the table's character set, it can hold ASCII.
        text = error.replace("\0", "").encode("ascii", "backslashreplace").decode()[:_LONGEST_ERROR]
        self._change([token], "failures = %s, error = %s, retry_at = %s", [failures, text, retry_at])

    def delete(self, tokens: Sequence[str]) -> None:
        self._change(tokens, None)

    def _change(self, tokens: Sequence[str], assignments: str | None, values: Sequence[Any] = ()) -> None:
        """Update these rows, or with no assignments delete them. Locks go in id order, against deadlocks."""
        for chunk in chunks(tokens):
            update, delete = f"UPDATE {self.name}", f"DELETE FROM {self.name}"
            where, params = f"token IN {_marks(chunk)}", list(chunk)
            if self._is_mysql:
                # InnoDB locks every row that a write looks at, and it likes to scan a small table.
                if not (
                    ids := [id for (id,) in self.execute(f"SELECT id FROM {self.name} WHERE {where}", chunk)]
                ):
                    continue
                where, params = f"id IN {_marks(ids)} AND {where}", [*ids, *chunk]
                by_id = f"{self.name} FORCE INDEX (PRIMARY)"
                update, delete = f"UPDATE {by_id}", f"DELETE {self.name} FROM {by_id}"
            elif self._is_postgres and len(chunk) > 1:
                where = f"id = ANY(ARRAY(SELECT id FROM {self.name} WHERE {where} ORDER BY id FOR UPDATE))"
            verb = f"{update} SET {assignments}" if assignments else delete
            self.execute(f"{verb} WHERE {where}", [*values, *params])

    def _exact(self, column: str) -> str:
        """MySQL's default collations ignore case and accents."""
        return f"CAST(CONVERT({column} USING utf8mb4) AS BINARY)" if self._is_mysql else column


class Database(Protocol):
    """A database that may hold an outbox table."""

    @property
    def name(self) -> str:
        """For logs and metrics. It holds no password."""

    def open(self) -> AbstractContextManager[Table | None]:
        """For one thread that runs no event loop. None if there is no table to relay from."""
