"""Follow a session's transactions: write tasks to the outbox before the commit, and send them after it."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeAlias, Unpack, overload
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction

from soloq.app.function import Enqueuer
from soloq.client.client import Client
from soloq.contrib.deferred import defer
from soloq.contrib.sqlalchemy.batches import Batch, JoinedConnection, Place
from soloq.contrib.sqlalchemy.internals import await_in_session, binds_of
from soloq.contrib.sqlalchemy.outbox import BoundTable, databases_of
from soloq.errors import UsageError
from soloq.model import validation
from soloq.model.options import TaskOptions
from soloq.model.task import Task
from soloq.store.connection.operation import Operation
from soloq.store.store import Store

P = ParamSpec("P")

# Importing SQLAlchemy's async half needs greenlet, which sync users may lack.
AnySession: TypeAlias = Any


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
        JoinedConnection.of(connection).add(connection, batch, row)
        if batch.unflushed or session.new or session.deleted or any(map(session.is_modified, session.dirty)):
            batch.unflushed.add(row.token)
    if transaction.is_active:
        _write_if_committing(session, transaction)


# Not in `session.info`, which belongs to the user, who may copy or clear it.
_batches: WeakKeyDictionary[SessionTransaction, Batch] = WeakKeyDictionary()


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


def _batch_of(transaction: SessionTransaction) -> Batch:
    if transaction not in _batches:
        outer = _batch_of(transaction.parent) if transaction.parent else None
        _batches[transaction] = Batch(outer.engines, outer.unflushed) if outer else Batch([], set())
    return _batches[transaction]


def _place_for(session: Session, batch: Batch, client: Client) -> Place:
    """The session's own database. If it has several, the first with an outbox that the transaction used."""
    databases = databases_of(client)
    binds: list[Engine | Connection] = [*batch.engines, *(each.engine for each in databases)]
    for database in databases[:1]:
        with suppress(UnboundExecutionError):
            binds = [session.get_bind(clause=database.insert)]
    for bind in binds:
        if found := [database for database in databases if database.is_behind(bind)]:
            # A session that has a bind for each model names none for the outbox's table.
            joined = (
                each for each in binds_of(session) if isinstance(each, Connection) and each.engine is bind
            )
            chosen = next(joined, bind)
            return next((each for each in found if each.shares_schema_with(chosen)), found[0]), chosen
    raise UsageError(
        "the task's app has no outbox in the session's database. Call add_outbox(app, engine, Base.metadata) "
        "with the session's engine, and create its table. For a raw Task, pass that app's app.client."
    )


def _write_if_committing(session: Session, transaction: SessionTransaction) -> None:
    batch = _batch_of(transaction)
    if batch.commits_begun and batch.waiting and not transaction.nested:
        batch.write(lambda bind: session.connection(bind_arguments={"bind": bind}))


# These listen on every session, since a task may be enqueued from a listener, when it is too late to add one.
@event.listens_for(Session, "after_begin")
def _on_begin(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.parent is None:
        batch, mode = _batch_of(transaction), session.join_transaction_mode
        batch.engines.append(connection.engine)
        if mode == "rollback_only" or (
            mode == "conditional_savepoint" and not connection.in_nested_transaction()
        ):
            batch.outlives_session_on.add(connection.engine)


@event.listens_for(Session, "after_flush_postexec")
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
    if not batch.committed:
        batch.abandon()
    elif not transaction.nested:
        batch.leave_connections()
        _send(session, batch)
    elif outer := _innermost(session):
        batch.merge_into(_batch_of(outer))
        _write_if_committing(session, outer)


def _send(session: Session, batch: Batch) -> None:
    # What an after_commit listener enqueued gets a transaction of its own.
    batch.write(lambda bind: bind)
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
