"""Enqueue a task when a Django transaction commits."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeAlias, Unpack, overload
from weakref import WeakValueDictionary

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import DEFAULT_DB_ALIAS, transaction

from soloq.app.function import Enqueuer
from soloq.client.client import Client
from soloq.client.handle import TaskHandle
from soloq.contrib.deferred import Deferred, defer
from soloq.contrib.django.internals import is_in_atomic
from soloq.contrib.django.outbox import DjangoTable, outbox_for
from soloq.contrib.django.project import HAS_DJANGO_TASKS, backend_of
from soloq.errors import UsageError
from soloq.features.outbox.declaration import Outbox, Staged
from soloq.features.outbox.table import NewRow
from soloq.model.options import TaskOptions
from soloq.model.task import Task
from soloq.store.operations.enqueue import EnqueueConflict

if TYPE_CHECKING or HAS_DJANGO_TASKS:
    from django.tasks import Task as DjangoTask

P = ParamSpec("P")
_Announce: TypeAlias = Callable[[TaskHandle[Any]], object]


@dataclass(frozen=True)
class _OnDatabase:
    database: str | None = None

    def using(self, database: str) -> Self:
        """The same, for the transaction of another database."""
        return type(self)(database)


class EnqueueOnCommit(_OnDatabase):
    """Enqueue exactly once if the transaction commits, and never if it or a savepoint rolls back.

    The task is saved in the outbox table, in the same transaction. With no transaction, it is enqueued now.
    Bad arguments, and a missing table, raise now. A duplicate is dropped without an error.
    """

    @overload
    def __call__(self, function: Enqueuer[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None: ...
    @overload
    def __call__(self, client: Client, task: Task, /, **options: Unpack[TaskOptions]) -> None: ...
    @overload
    def __call__(self, django_task: DjangoTask, /, *args: Any, **kwargs: Any) -> None: ...
    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> None:
        alias = self.database or DEFAULT_DB_ALIAS
        if not (HAS_DJANGO_TASKS and isinstance(target, DjangoTask)):
            _on_commit(alias, defer(target, args, kwargs), None)
        elif (backend := backend_of(target.backend)) is not None:
            deferred = defer(backend.app.client, [backend.prepare(target, args, kwargs)], {})
            _on_commit(alias, deferred, partial(backend.announce, target, deferred.task))
        else:
            transaction.on_commit(partial(target.enqueue, *args, **kwargs), alias)


class AsyncEnqueueOnCommit(_OnDatabase):
    """`enqueue_on_commit` for async code. Like the async ORM, it uses the request's database thread."""

    @overload
    async def __call__(self, function: Enqueuer[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None: ...
    @overload
    async def __call__(self, client: Client, task: Task, /, **options: Unpack[TaskOptions]) -> None: ...
    @overload
    async def __call__(self, django_task: DjangoTask, /, *args: Any, **kwargs: Any) -> None: ...
    async def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> None:
        await sync_to_async(partial(EnqueueOnCommit(self.database), target, *args, **kwargs))()


enqueue_on_commit = EnqueueOnCommit()
aenqueue_on_commit = AsyncEnqueueOnCommit()


def _on_commit(alias: str, deferred: Deferred, announce: _Announce | None) -> None:
    if (outbox := outbox_for(deferred.client)) is None:
        raise UsageError("enqueue_on_commit needs the client of an App, whose workers relay its tasks.")
    table = DjangoTable(alias)
    try:
        table.require()
        in_transaction = table.in_transaction
    except SynchronousOnlyOperation:
        raise SynchronousOnlyOperation(
            "enqueue_on_commit uses the database. In async code, write `await aenqueue_on_commit(task, ...)`."
        ) from None
    staged = outbox.stage(deferred.task, table.suffix)
    if not in_transaction:
        staged = staged._replace(row=staged.row._replace(committed_at=time.time()))
    # If the insert fails, this makes the user's transaction roll back.
    with transaction.atomic(alias, savepoint=False) if in_transaction else nullcontext():
        table.insert([staged.row])
    if in_transaction and not is_in_atomic(table.connection):
        return  # Django does not tell of a manual commit, so a relay sends the row.
    batch = _batches.setdefault((id(table.connection), id(outbox)), _Batch(outbox, table))
    batch.rows.append(staged.row)
    transaction.on_commit(partial(batch.send, staged, announce), alias)


@dataclass
class _Batch:
    """A transaction's rows. Each has a callback, and the first one that runs sends them all."""

    outbox: Outbox
    table: DjangoTable
    rows: list[NewRow] = field(default_factory=list)
    outcomes: dict[str, EnqueueConflict | None] = field(default_factory=dict)
    tried: set[str] = field(default_factory=set)

    def send(self, staged: Staged, announce: _Announce | None) -> None:
        if staged.row.token not in self.tried:
            _batches.pop((id(self.table.connection), id(self.outbox)), None)
            # Earlier rows were rolled back, or a test chose not to run their callbacks.
            first = self.rows.index(staged.row)
            self.rows, rows = self.rows[:first], self.rows[first:]
            self.tried.update(row.token for row in rows)
            self.outcomes |= self.outbox.send_committed(self.table, rows, self.outbox.client.store.run)
        if announce:
            options = staged.task.options
            # A task that Redis cannot refuse is as good as enqueued, even if it still waits in the outbox.
            if not (options.unique or options.task_id):
                self.outcomes[staged.row.token] = None
            if handle := self.outbox.handle(staged, self.outcomes):
                announce(handle)


# Only its callbacks keep a batch alive, so a rollback discards it.
_batches: WeakValueDictionary[tuple[int, int], _Batch] = WeakValueDictionary()
