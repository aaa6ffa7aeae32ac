"""Follow a session's transactions: write tasks to the outbox before the commit, and send them after it."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeAlias, Unpack, overload
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import await_only

from soloq.app.function import Enqueuer
from soloq.client.client import Client
from soloq.contrib.deferred import Deferred, after_the_commit, by_client, defer, warn_of_no_outbox
from soloq.contrib.sqlalchemy.outbox import BoundTable, OutboxDatabase, databases_of
from soloq.errors import UsageError
from soloq.features.outbox.table import NewRow
from soloq.model import validation
from soloq.model.options import TaskOptions
from soloq.model.task import Task
from soloq.store.connection.operation import Operation
from soloq.store.store import Store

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

    The task is saved in the table of `add_outbox`, in the session's transaction. Bad arguments raise now.
    A duplicate is dropped without an error.

    Args:
        session: A Session or an AsyncSession, scoped or not.
        target: A task function, followed by its arguments. Or a Client, followed by a Task and options.
    """
    deferred = defer(target, args, kwargs)
    session = _sync_session(session)
    transaction = _innermost(session) or session.begin()
    batch = _batch_of(transaction)
    place = _place_for(session, batch, deferred.client)
    row = place[0].outbox.stage(deferred.task).row if place else None
    batch.waiting.append(_Waiting(deferred, place, row))
    # Inside an after_commit listener it is too late to listen for the commit, and nothing public tells of it.
    if not transaction.is_active and transaction._state.name == "COMMITTED":
        batch.committed = True
    elif transaction.is_active:
        _write_if_committing(session, transaction)


@dataclass
class _Waiting:
    deferred: Deferred
    place: _Place | None
    row: NewRow | None


@dataclass
class _Batch:
    """The tasks that are committed or rolled back with one transaction or savepoint."""

    engines: list[Engine]
    """Those that the whole transaction has used so far."""
    waiting: list[_Waiting] = field(default_factory=list)
    written: dict[_Place, list[NewRow]] = field(default_factory=lambda: defaultdict(list))
    without_outbox: list[Deferred] = field(default_factory=list)
    commits_begun: int = 0
    """Its own commit, and those of the transactions around it that began while it was open."""
    committed: bool = False


# Not in `session.info`, which belongs to the user, who may copy or clear it.
_batches: WeakKeyDictionary[SessionTransaction, _Batch] = WeakKeyDictionary()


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
        _batches[transaction] = _Batch(_batch_of(transaction.parent).engines if transaction.parent else [])
    return _batches[transaction]


def _place_for(session: Session, batch: _Batch, client: Client) -> _Place | None:
    """The session's own database. If it has several, the first with an outbox that the transaction used."""
    databases = databases_of(client)
    binds: list[Engine | Connection] = [*batch.engines, *(each.engine for each in databases)]
    for database in databases[:1]:
        with suppress(UnboundExecutionError):
            binds = [session.get_bind(clause=database.table.insert())]
    for bind in binds:
        for database in databases:
            if database.is_behind(bind):
                return database, bind
    warn_of_no_outbox("Call add_outbox(app, engine, Base.metadata) with the session's engine.")
    return None


def _write_if_committing(session: Session, transaction: SessionTransaction) -> None:
    batch = _batch_of(transaction)
    if batch.commits_begun and batch.waiting and not transaction.nested:
        _write(batch, lambda bind: session.connection(bind_arguments={"bind": bind}))


def _write(batch: _Batch, connect: Any) -> None:
    waiting, batch.waiting = batch.waiting, []
    by_place: dict[_Place | None, list[_Waiting]] = defaultdict(list)
    for each in waiting:
        by_place[each.place].append(each)
    try:
        for place, tasks in list(by_place.items()):
            table = BoundTable(place[0].table, connect(place[1])) if place else None
            if place and table and place[0].has_table(table):
                rows = [each.row._replace(committed_at=time.time()) for each in tasks if each.row]
                table.insert(rows)
                batch.written[place] += rows
            else:
                if place:
                    warn_of_no_outbox(
                        f"Create the table {place[0].table.fullname}, with Alembic or create_all."
                    )
                batch.without_outbox += [each.deferred for each in tasks]
            del by_place[place]
    finally:
        # If the caller tries the commit again, these must not be missing from it.
        batch.waiting[:0] = [each for tasks in by_place.values() for each in tasks]


# These listen on every session, since a task may be enqueued from a listener, when it is too late to add one.
@event.listens_for(Session, "after_begin")
def _on_begin(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.parent is None:
        _batch_of(transaction).engines.append(connection.engine)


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
    if (transaction := _innermost(session)) and (batch := _batches.get(transaction)):
        batch.committed = True


# Sending waits for this event, since the session is usable again by then, whatever Redis does.
@event.listens_for(Session, "after_transaction_end")
def _on_end(session: Session, transaction: SessionTransaction) -> None:
    batch = _batches.pop(transaction, None)
    if batch is None or not batch.committed:
        return
    if not transaction.nested:
        _send(session, batch)
    elif outer := _innermost(session):
        _batch_of(outer).waiting += batch.waiting
        _batch_of(outer).commits_begun += batch.commits_begun - 1
        _write_if_committing(session, outer)


def _send(session: Session, batch: _Batch) -> None:
    # What an after_commit listener enqueued gets a transaction of its own.
    _write(batch, lambda bind: bind)
    for (database, bind), rows in batch.written.items():
        store = database.outbox.client.store
        run = partial(_run_on_loop, store) if bind.dialect.is_async else store.run
        database.outbox.send_committed(BoundTable(database.table, bind), rows, run)
    with after_the_commit():
        for client, tasks in by_client(batch.without_outbox):
            if _is_async(session):
                await_only(client.aenqueue_many(tasks))
            else:
                client.enqueue_many(tasks)


def _run_on_loop(store: Store, operation: Operation[Any]) -> Any:
    return await_only(store.arun(operation))


def _is_async(session: Session) -> bool:
    """Whether an AsyncSession drives it. ORM events and `run_sync` hand out only the inner session."""
    async_half = sys.modules.get("sqlalchemy.ext.asyncio")
    return async_half is not None and async_half.async_session(session) is not None
