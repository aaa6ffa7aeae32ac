"""The outbox table in a SQLAlchemy schema."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import sqlalchemy as sa

from soloq.app.app import App
from soloq.client.client import Client
from soloq.errors import UsageError
from soloq.features.outbox.outbox import Outbox
from soloq.features.outbox.table import DIALECTS, TABLE_NAME, Table, TableCheck
from soloq.model import validation

T = TypeVar("T")

# The app keeps them alive, through its services.
_databases: WeakKeyDictionary[Client, list[ref[OutboxDatabase]]] = WeakKeyDictionary()


def add_outbox(app: App, engine: Any, metadata: sa.MetaData, *, name: str = "default") -> sa.Table:
    """Add the table `soloq_outbox` to your schema, and its relay to the app's workers. Returns the table.

    Call it where both producers and workers import it, once for each database.

    Args:
        app: The app whose tasks `enqueue_on_commit` will write to the table.
        engine: An Engine or an AsyncEngine for the database. Workers relay through it.
        metadata: Your schema, such as `Base.metadata`, so that `create_all` and Alembic create the table.
        name: Tells this app's rows from another's. Apps that share a table but not a Redis need a name each.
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
    if not any(each.engine is sync_engine for each in databases_of(app.client)):
        database = OutboxDatabase(app, sync_engine, table, validation.name("an outbox's name", name))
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
        sa.Column("entry", sa.LargeBinary(2**32 - 1), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("committed_at", sa.Double()),
        sa.Column("sent", sa.Boolean(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("retry_at", sa.Double(), nullable=False),
        sa.Column("error", sa.Text(), nullable=False),
    )


class BoundTable(Table):
    """On a connection it joins that connection's transaction. On an engine each statement has its own."""

    def __init__(self, table: sa.Table, bind: sa.Engine | sa.Connection) -> None:
        self._bind = bind
        self._table = table
        translated = bind.get_execution_options().get("schema_translate_map") or {}
        self._schema = translated.get(table.schema, table.schema)
        quote = bind.dialect.identifier_preparer.quote
        self.name = ".".join(quote(part) for part in (self._schema, table.name) if part)

    @property
    def in_transaction(self) -> bool:
        return isinstance(self._bind, sa.Connection) and self._bind.in_transaction()

    def exists(self) -> bool:
        return self._call(lambda connection: sa.inspect(connection).has_table(self._table.name, self._schema))

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Sequence[Any]]:
        named = {f"p{index}": value for index, value in enumerate(params)}
        statement = sa.text(sql % tuple(f":{name}" for name in named))

        def run(connection: sa.Connection) -> Sequence[Sequence[Any]]:
            result = connection.execute(statement, named)
            return result.all() if result.returns_rows else ()

        return self._call(run)

    def _call(self, work: Callable[[sa.Connection], T]) -> T:
        if isinstance(self._bind, sa.Engine):
            with self._bind.begin() as connection:
                return work(connection)
        with nullcontext() if self.in_transaction else self._bind.begin():
            return work(self._bind)


class _TableOnOwnLoop(BoundTable):
    """For a plain thread that uses an async engine."""

    def __init__(self, table: sa.Table, engine: Any, runner: asyncio.Runner) -> None:
        super().__init__(table, engine.sync_engine)
        self._engine = engine
        self._runner = runner

    def _call(self, work: Callable[[sa.Connection], T]) -> T:
        async def call() -> Any:
            async with self._engine.begin() as connection:
                return await connection.run_sync(work)

        return self._runner.run(call())  # type: ignore[no-any-return]


class OutboxDatabase:
    """One call of `add_outbox`."""

    def __init__(self, app: App, engine: sa.Engine, table: sa.Table, name: str) -> None:
        self.engine = engine
        self.table = table
        self.name = engine.url.set(query={}).render_as_string(hide_password=True)
        self.outbox = Outbox(app, lambda: name, lambda: [self])
        self._check = TableCheck()

    def is_behind(self, bind: sa.Engine | sa.Connection) -> bool:
        """Also true of another engine for the same database, such as a sync one beside an async one."""
        ours, theirs = self.engine, bind.engine
        if ours.pool is theirs.pool:
            return True
        first, second = ((e.dialect.name, e.url.host, e.url.port, e.url.database) for e in (ours, theirs))
        return first == second and first[3] not in (None, "", ":memory:")

    def has_table(self, table: BoundTable) -> bool:
        if self._check.should_ask():
            self._check.answer(table.exists())
        return self._check.exists

    @contextmanager
    def open(self) -> Iterator[Table | None]:
        # A StaticPool has one connection, on which a relay would commit another thread's transaction.
        if isinstance(self.engine.pool, sa.StaticPool) or not (
            self._check.exists or self._check.should_ask()
        ):
            yield None
            return
        with self._private_table() as table:
            yield table if self.has_table(table) else None

    @contextmanager
    def _private_table(self) -> Iterator[BoundTable]:
        if not self.engine.dialect.is_async:
            yield BoundTable(self.table, self.engine)
            return
        from sqlalchemy.ext.asyncio import create_async_engine

        # An async pool's connections belong to one event loop, so this thread needs a pool of its own.
        options = self.engine.get_execution_options()
        engine = create_async_engine(
            self.engine.url, pool=self.engine.pool.recreate(), execution_options=options
        )
        with asyncio.Runner() as runner:
            try:
                yield _TableOnOwnLoop(self.table, engine, runner)
            finally:
                runner.run(engine.dispose())
