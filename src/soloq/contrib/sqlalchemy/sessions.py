"""Follow a session's transactions: write tasks to the outbox before the commit, and send them after it."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeAlias, Unpack, overload
from weakref import WeakKeyDictionary, WeakValueDictionary

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DBAPIError, UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction

from soloq.app.function import Enqueuer
from soloq.client.client import Client
from soloq.contrib.deferred import defer
from soloq.contrib.sqlalchemy.internals import await_in_session
from soloq.contrib.sqlalchemy.outbox import BoundTable, OutboxDatabase, databases_of
from soloq.errors import UsageError
from soloq.features.outbox.table import NewRow
from soloq.model import validation
from soloq.model.options import TaskOptions
from soloq.model.task import Task
from soloq.store.connection.operation import Operation
from soloq.store.store import Store

log = logging.getLogger("soloq")

P = ParamSpec("P")

# Importing SQLAlchemy's async half needs greenlet, which sync users may lack.
AnySession: TypeAlias = Any
_Place: TypeAlias = tuple[OutboxDatabase, Engine | Connection]
"""An outbox, and how the session reaches its database."""


@overload
def enqueue_on_commit(
    session: AnySession, function: Enqueuer[P, Any], /, *args: P.args, **kwargs: P.kwargs
) -> None: ...
@overload
def enqueue_on_commit(
    session: AnySession, client: Client, task: Task, /, **options: Unpack[TaskOptions]
) -> None: ...
def enqueue_on_commit(session: AnySession, target: Any, /, *args: Any, **kwargs: Any) -> None:
    """Enqueue exactly once if the session commits, and never if it or the present savepoint rolls back.

    The task is saved in the table of `add_outbox`, in the session's transaction. Bad arguments raise now,
    and a missing table makes the commit raise. A duplicate is dropped without an error.

    Args:
        session: A Session or an AsyncSession, scoped or not.
        target: A task function, followed by its arguments. Or a Client, followed by a Task and options.
    """
    deferred = defer(target, args, kwargs)
    session = _sync_session(session)
    transaction = _innermost(session) or session.begin()
    batch = _batch_of(transaction)
    place = _place_for(session, batch, deferred.client)
    row = place[0].outbox.stage(deferred.task).row
    batch.waiting.append((place, row))
    if isinstance(connection := place[1], Connection):
        (_joined.get(id(connection)) or _JoinedConnection(connection)).follow(batch)
        if batch.unflushed or session.new or session.deleted or session.dirty:
            batch.unflushed.add(row.token)
    if transaction.is_active:
        _write_if_committing(session, transaction)


@dataclass(eq=False)
class _Batch:
    """The tasks that are committed or rolled back with one transaction or savepoint."""

    engines: list[Engine]
    """Those that the whole transaction has used so far."""
    unflushed: set[str]
    """The tokens of tasks that came after changes which have yet to reach a connection of the user's."""
    waiting: list[tuple[_Place, NewRow]] = field(default_factory=list)
    written: dict[_Place, list[NewRow]] = field(default_factory=lambda: defaultdict(list))
    commits_begun: int = 0
    """Its own commit, and those of the transactions around it that began while it was open."""
    committed: bool = False
    followers: set[_JoinedConnection] = field(default_factory=set)

    def take_flushed(self, connection: Connection) -> _Batch:
        """Remove the tasks that share the fate of this connection's transaction, and return them."""
        waiting, self.waiting, taken = self.waiting, [], _Batch([], set())
        for place, row in waiting:
            is_flushed = place[1] is connection and row.token not in self.unflushed
            (taken if is_flushed else self).waiting.append((place, row))
        return taken


class _JoinedConnection:
    """A connection of the user's, whose transaction may end while its sessions are still open."""

    def __init__(self, connection: Connection) -> None:
        self.batches: dict[_Batch, None] = {}
        """Outermost first. They outlive a session that is dropped, as what it has flushed does."""
        event.listen(connection, "commit", self._before_commit)
        event.listen(connection, "rollback", self._take_flushed)
        _joined[id(connection)] = self

    def follow(self, batch: _Batch) -> None:
        self.batches[batch] = None
        batch.followers.add(self)

    def _before_commit(self, connection: Connection) -> None:
        try:
            for batch in self._take_flushed(connection):
                _write(batch, lambda bind: bind)
        except BaseException:
            # SQLAlchemy takes the transaction for ended, so a later commit would save the data alone.
            if not connection.invalidated:
                connection.connection.rollback()
            raise

    def _take_flushed(self, connection: Connection) -> list[_Batch]:
        taken = [batch.take_flushed(connection) for batch in self.batches]
        self.batches = {batch: None for batch in self.batches if batch.waiting}
        return taken


# Not in `session.info`, which belongs to the user, who may copy or clear it.
_batches: WeakKeyDictionary[SessionTransaction, _Batch] = WeakKeyDictionary()
# By the id of the connection, whose listeners alone keep each alive.
_joined: WeakValueDictionary[int, _JoinedConnection] = WeakValueDictionary()


def _sync_session(session: AnySession) -> Session:
    if hasattr(session, "session_factory"):  # A scoped session.
        session = session()
    inner = getattr(session, "sync_session", session)
    if not isinstance(inner, Session):
        raise UsageError(
            f"enqueue_on_commit takes a Session or an AsyncSession first, not {validation.brief(session)}"
        )
    return inner


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


def _batch_of(transaction: SessionTransaction) -> _Batch:
    if transaction not in _batches:
        outer = _batch_of(transaction.parent) if transaction.parent else None
        _batches[transaction] = _Batch(outer.engines, outer.unflushed) if outer else _Batch([], set())
    return _batches[transaction]


def _place_for(session: Session, batch: _Batch, client: Client) -> _Place:
    """The session's own database. If it has several, the first with an outbox that the transaction used."""
    databases = databases_of(client)
    binds: list[Engine | Connection] = [*batch.engines, *(each.engine for each in databases)]
    for database in databases[:1]:
        with suppress(UnboundExecutionError):
            binds = [session.get_bind(clause=database.insert)]
    for bind in binds:
        if found := [database for database in databases if database.is_behind(bind)]:
            return next((each for each in found if each.shares_schema_with(bind)), found[0]), bind
    raise UsageError(
        "the task's app has no outbox in the session's database. Call add_outbox(app, engine, Base.metadata) "
        "with the session's engine, and create its table. For a raw Task, pass that app's app.client."
    )


def _write_if_committing(session: Session, transaction: SessionTransaction) -> None:
    batch = _batch_of(transaction)
    if batch.commits_begun and batch.waiting and not transaction.nested:
        _write(batch, lambda bind: session.connection(bind_arguments={"bind": bind}))


def _write(batch: _Batch, connect: Callable[[Engine | Connection], Engine | Connection]) -> None:
    by_place: dict[_Place, list[NewRow]] = defaultdict(list)
    for place, row in batch.waiting:
        # On a connection of the user's, the real commit may come later, or never.
        by_place[place].append(
            row._replace(committed_at=time.time()) if isinstance(place[1], Engine) else row
        )
    for (database, bind), rows in by_place.items():
        table = BoundTable(database, connect(bind))
        if not table.exists():
            raise UsageError(
                f"enqueue_on_commit needs the table {table.name}, which {database.name} lacks. Create it: "
                "generate and run an Alembic migration, or call Base.metadata.create_all(engine)."
            )
        table.insert(rows)
        batch.written[database, bind] += rows
        # If a later place fails and the caller tries the commit again, only the rest is written.
        batch.waiting = [each for each in batch.waiting if each[0] != (database, bind)]


# These listen on every session, since a task may be enqueued from a listener, when it is too late to add one.
@event.listens_for(Session, "after_begin")
def _on_begin(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.parent is None:
        _batch_of(transaction).engines.append(connection.engine)


@event.listens_for(Session, "after_flush")
def _on_flush(session: Session, _: object) -> None:
    if transaction := session.get_transaction():
        _batch_of(transaction).unflushed.clear()


@event.listens_for(Session, "before_commit")
def _before_commit(session: Session) -> None:
    if transaction := _innermost(session):
        batch = _batch_of(transaction)
        if batch.waiting and not transaction.nested:
            # The flush takes the locks on the user's rows, so that outbox ids follow the order of commits.
            session.flush()
        batch.commits_begun += 1
        _write_if_committing(session, transaction)


@event.listens_for(Session, "after_commit")
def _on_commit(session: Session) -> None:
    if transaction := _innermost(session):
        _batch_of(transaction).committed = True


# Sending waits for this event, since the session is usable again by then, whatever Redis does.
@event.listens_for(Session, "after_transaction_end")
def _on_end(session: Session, transaction: SessionTransaction) -> None:
    batch = _batches.pop(transaction, None)
    if batch is None:
        return
    for joined in batch.followers:
        joined.batches.pop(batch, None)
    if not batch.committed:
        if batch.waiting and not transaction.nested:
            _leave_to_outer_transaction(session, batch)
    elif not transaction.nested:
        _send(session, batch)
    elif outer := _innermost(session):
        for joined in batch.followers:
            joined.follow(_batch_of(outer))
        _batch_of(outer).waiting += batch.waiting
        _batch_of(outer).commits_begun += batch.commits_begun - 1
        _write_if_committing(session, outer)


def _leave_to_outer_transaction(session: Session, batch: _Batch) -> None:
    """Closing a session does not undo what it flushed in a transaction that it joined, so its tasks stay."""
    mode = session.join_transaction_mode
    batch.waiting = [
        ((database, bind), row)
        for (database, bind), row in batch.waiting
        if isinstance(bind, Connection) and bind.engine in batch.engines and bind.in_transaction()
        if row.token not in batch.unflushed
        if mode == "rollback_only" or (mode == "conditional_savepoint" and not bind.in_nested_transaction())
    ]
    try:
        _write(batch, lambda bind: bind)
    except DBAPIError as error:
        # Raising it would hide the error that broke the transaction, and closed the session.
        log.warning("a session was closed with no commit, and its tasks were not saved: %s", error.orig)


def _send(session: Session, batch: _Batch) -> None:
    # What an after_commit listener enqueued gets a transaction of its own.
    _write(batch, lambda bind: bind)
    for (database, bind), rows in batch.written.items():
        store, table = database.outbox.client.store, BoundTable(database, bind)
        # SQLAlchemy does not tell when an outer transaction has committed, so a relay sends its rows.
        # A test's outer transaction never commits.
        if table.in_transaction and not store.is_redirected:
            continue
        run = partial(_run_on_loop, store) if bind.dialect.is_async else store.run
        database.outbox.send_committed(table, rows, run)


def _run_on_loop(store: Store, operation: Operation[Any]) -> Any:
    return await_in_session(store.arun(operation))
