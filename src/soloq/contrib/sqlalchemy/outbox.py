"""The outbox table in a SQLAlchemy schema."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import LONGBLOB

from soloq.app.app import App
from soloq.client.client import Client
from soloq.contrib.deferred import add_relay
from soloq.errors import UsageError
from soloq.features.outbox.declaration import Outbox
from soloq.features.outbox.table import DIALECTS, TABLE_NAME, Table
from soloq.model import validation

T = TypeVar("T")

# Their outboxes keep them alive, for as long as the app lives.
_databases: WeakKeyDictionary[Client, list[ref[OutboxDatabase]]] = WeakKeyDictionary()


def add_outbox(
    app: App, engine: Any, metadata: sa.MetaData, *, name: str = "default", primary: bool = False
) -> sa.Table:
    """Add the table `soloq_outbox` to your schema, and its relay to the app's workers. Returns the table.

    Call it where both producers and workers import it, once for each database.

    Args:
        app: The app whose tasks `enqueue_on_commit` will write to the table.
        engine: An Engine or an AsyncEngine for the database's primary. Workers relay through it.
        metadata: Your schema, such as `Base.metadata`, so that `create_all` and Alembic create the table.
        name: Tells this app's rows from another's. Apps that share a table but not a Redis need a name each.
        primary: Relay even if the server replicates another, as each of two MySQL primaries does.
    """
    sync_engine = getattr(engine, "sync_engine", engine)
    if not (
        isinstance(app, App) and isinstance(sync_engine, sa.Engine) and isinstance(metadata, sa.MetaData)
    ):
        given = ", ".join(type(each).__name__ for each in (app, engine, metadata))
        raise UsageError(f"write add_outbox(app, engine, Base.metadata). It was given {given}")
    if sync_engine.dialect.name not in DIALECTS:
        raise UsageError(f"the outbox works on {', '.join(DIALECTS)}, not on {sync_engine.dialect.name}")
    table = _define_table(metadata)
    name, known = validation.name("an outbox's name", name), databases_of(app.client)
    if not any(each.engine is sync_engine for each in known):
        database = OutboxDatabase(app.client, sync_engine, table, name, is_primary=primary)
        if any(each.name == database.name for each in known):
            # Prometheus would drop one of two series that have the same labels.
            database.name += f" #{len(known) + 1}"
        add_relay(app, database.outbox)
        _databases.setdefault(app.client, []).append(ref(database))
    return table


def databases_of(client: Client) -> list[OutboxDatabase]:
    return [database for each in _databases.get(client, ()) if (database := each())]


def _define_table(metadata: sa.MetaData) -> sa.Table:
    for table in metadata.tables.values():
        if (table.name, table.schema) == (TABLE_NAME, metadata.schema):
            return table
    return sa.Table(
        TABLE_NAME,
        metadata,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("token", sa.String(36), nullable=False, unique=True),
        sa.Column("destination", sa.String(255), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("task_type", sa.Text(), nullable=False),
        sa.Column("order_key", sa.String(32), index=True),
        sa.Column("entry", sa.LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb"), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("committed_at", sa.Double()),
        sa.Column("sent", sa.Boolean(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("retry_at", sa.Double(), nullable=False),
        sa.Column("error", sa.Text(), nullable=False),
        mysql_charset="utf8mb4",
        mariadb_charset="utf8mb4",
    )


def _schema_of(table: sa.Table, bind: sa.Engine | sa.Connection) -> str | None:
    translated = bind.get_execution_options().get("schema_translate_map") or {}
    return translated.get(table.schema, table.schema)


def _address(engine: sa.Engine) -> tuple[object, ...]:
    """The parameters of a URL may name the server too, as they do for a socket."""
    url, query = engine.url, engine.url.query
    host = query.get("unix_socket") or query.get("host") or url.host
    return engine.dialect.name, host, str(query.get("port") or url.port), url.database


def _in_drivers_style(sql: str, paramstyle: str) -> str:
    if paramstyle in ("format", "pyformat"):
        return sql
    *parts, last = sql.split("%s")
    marks = (f"${n}" if paramstyle == "numeric_dollar" else "?" for n in range(1, len(parts) + 1))
    return "".join(part + mark for part, mark in zip(parts, marks, strict=True)) + last


class BoundTable(Table):
    """On a connection it joins that connection's transaction. On an engine each statement has its own."""

    def __init__(self, database: OutboxDatabase, bind: sa.Engine | sa.Connection) -> None:
        # Not the schema of `bind`, which may be a tenant's that no relay reads.
        quote = bind.dialect.identifier_preparer.quote
        name = ".".join(quote(part) for part in (database.schema, TABLE_NAME) if part)
        super().__init__(name, bind.dialect.name, is_primary=database.is_primary)
        self._database = database
        self._bind = bind

    @property
    def in_transaction(self) -> bool:
        return isinstance(self._bind, sa.Connection) and self._bind.in_transaction()

    def exists(self) -> bool:
        if not (database := self._database).has_table:
            database.has_table = self._call(
                lambda each: sa.inspect(each).has_table(TABLE_NAME, database.schema)
            )
        return database.has_table

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Sequence[Any]]:
        def run(connection: sa.Connection) -> Sequence[Sequence[Any]]:
            # With text(), each size of batch would be compiled, and take a place in the app's own cache.
            statement = _in_drivers_style(sql, connection.dialect.paramstyle)
            result = connection.exec_driver_sql(statement, tuple(params))
            return result.all() if result.returns_rows else ()

        return self._call(run)

    def _call(self, work: Callable[[sa.Connection], T]) -> T:
        if isinstance(self._bind, sa.Engine):
            with self._bind.connect() as connection:
                if connection.dialect.driver in ("psycopg", "psycopg2"):
                    # It saves two round trips. For other drivers it costs more, or upsets PgBouncer.
                    connection.execution_options(isolation_level="AUTOCOMMIT")
                with connection.begin():
                    return work(connection)
        with nullcontext() if self.in_transaction else self._bind.begin():
            return work(self._bind)


class _TableOnOwnLoop(BoundTable):
    """For a plain thread that uses an async engine."""

    def __init__(self, database: OutboxDatabase, engine: Any, runner: asyncio.Runner) -> None:
        super().__init__(database, engine.sync_engine)
        self._engine = engine
        self._runner = runner

    def _call(self, work: Callable[[sa.Connection], T]) -> T:
        async def call() -> Any:
            async with self._engine.begin() as connection:
                return await connection.run_sync(work)

        return self._runner.run(call())  # type: ignore[no-any-return]


class OutboxDatabase:
    """One call of `add_outbox`."""

    def __init__(
        self, client: Client, engine: sa.Engine, table: sa.Table, name: str, *, is_primary: bool
    ) -> None:
        self.engine = engine
        self.table = table
        self.insert = table.insert()
        self.is_primary = is_primary
        self.schema = _schema_of(table, engine)
        self.name = engine.url.set(query={}).render_as_string(hide_password=True)
        if self.schema != table.schema:
            self.name += f" ({self.schema})"
        self.outbox = Outbox(client, lambda: name, lambda: [self])
        self.has_table = False
        """Once it has been seen, it is not looked for again."""

    def shares_schema_with(self, bind: sa.Engine | sa.Connection) -> bool:
        return self.schema == _schema_of(self.table, bind)

    def is_behind(self, bind: sa.Engine | sa.Connection) -> bool:
        """Also true of another engine for the same database, such as a sync one beside an async one."""
        ours, theirs = self.engine, bind.engine
        is_named = ours.url.database not in (None, "", ":memory:")
        return ours.pool is theirs.pool or (is_named and _address(ours) == _address(theirs))

    @contextmanager
    def open(self) -> Iterator[Table | None]:
        # A StaticPool has one connection, on which a relay would commit another thread's transaction.
        if isinstance(self.engine.pool, sa.StaticPool):
            yield None
            return
        with self._private_table() as table:
            yield table if table.exists() else None

    @contextmanager
    def _private_table(self) -> Iterator[BoundTable]:
        if not self.engine.dialect.is_async:
            yield BoundTable(self, self.engine)
            return
        from sqlalchemy.ext.asyncio import create_async_engine

        # An async pool's connections belong to one event loop, so this thread needs a pool of its own.
        options = self.engine.get_execution_options()
        engine = create_async_engine(
            self.engine.url, pool=self.engine.pool.recreate(), execution_options=options
        )
        with asyncio.Runner() as runner:
            try:
                yield _TableOnOwnLoop(self, engine, runner)
            finally:
                runner.run(engine.dispose())
