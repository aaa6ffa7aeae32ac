"""Aggregate one batch of a group, and remove the members that make the aggregator fail."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, TypeAlias

import msgspec

from soloq.app.app import App
from soloq.app.error_log import log_error
from soloq.client.prepare import conflict_error, handle_for, run_enqueue_hooks
from soloq.errors import LeaseExpiredError, StoreError, UsageError
from soloq.features.groups.declaration import Aggregator
from soloq.features.groups.store import Group, Member, MemberFailure, Reservation
from soloq.model import validation
from soloq.model.options import DEFAULTS
from soloq.model.task import Task
from soloq.model.unique import Unique
from soloq.store.operations.enqueue import PreparedTask, milliseconds, prepare_task
from soloq.worker.execution.hooks import call
from soloq.worker.execution.outcomes import asynq_back_off, unreadable_error
from soloq.worker.execution.tracebacks import summary_of
from soloq.worker.service import OnArchived

log = logging.getLogger("soloq.worker")

_RENEW_EVERY = 5.0
_TIMEOUT = 120
# Once this many members have failed alone and nothing has worked, the aggregator itself seems broken.
_FAILURES_TO_BLAME_AGGREGATOR = 4
# After this many failures in a row, about five minutes, a batch lets the members behind it go first.
_FAILURES_TO_POSTPONE = 10
_POSTPONED_MS = 60_000
# A single crash may have been caused by any other task.
_SUSPICIOUS_CRASHES = 2

_Failure: TypeAlias = tuple[Member, Exception]


class _Aggregate(NamedTuple):
    members: list[Member]
    task: Task
    prepared: PreparedTask


class BatchAggregation:
    """Aggregates the batches of one group, one after another."""

    def __init__(self, app: App, group: Group, aggregator: Aggregator, on_archived: OnArchived) -> None:
        self._app = app
        self._store = app.client.store
        self._group = group
        self._aggregator = aggregator
        self._on_archived = on_archived
        self._order: list[bytes] = []
        self.payloads = b""
        """Those of the latest batch. One member's error may have the whole batch's as its context."""

    async def next_batch(self, reservation: Reservation) -> bool:
        """Returns whether it enqueued an aggregate. Raises if the group must back off."""
        arun, group, size = self._store.arun, self._group, self._aggregator.max_size
        if reservation.batch_limit:
            size = min(size, reservation.batch_limit)
            if reservation.crashes:
                log.warning(
                    "group %r crashed its aggregator: using batches of %d for a day", group.name, size
                )
        order = self._order if len(self._order) >= size else await arun(group.first_arrivals(size))
        self._order = []
        # Half, so that an aggregate that joins the payloads is within the limit.
        count, members, unreadable = await arun(group.read(order[:size], self._app.client.max_payload // 2))
        self.payloads = b"".join(member.task.payload for member in members)
        if unreadable:
            error = unreadable_error()
            await self._remove_members(
                {MemberFailure(id, summary_of(error), unreadable=True): error for id in unreadable}
            )
        if not members or len(members) < count:
            return False
        renewing = asyncio.create_task(self._keep_renewing())
        try:
            aggregate = await self._aggregate_or_isolate(members, reservation)
        finally:
            renewing.cancel()
        if aggregate is None:
            return False
        with run_enqueue_hooks(self._app.client.enqueue_hooks, [aggregate.task], group=group.name) as batch:
            if batch.tasks[0] is not aggregate.task:
                aggregate = self._prepared(aggregate.members, batch.tasks[0])
            done, conflict = await arun(group.finish(aggregate.members, aggregate.prepared))
            if done or conflict:
                batch.handles.append(handle_for(self._store, aggregate.task, aggregate.prepared, conflict))
        if conflict is not None:
            raise conflict_error(aggregate.task, group.queue, conflict)
        if done:
            self._order = order[len(aggregate.members) :]
        return done

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_EVERY)
            with suppress(StoreError):
                await self._store.arun(self._group.renew())

    async def _aggregate_or_isolate(
        self, members: list[Member], reservation: Reservation
    ) -> _Aggregate | None:
        """The aggregate of all members, or else of the first few. None if some had to leave instead."""
        if reservation.crashes >= _SUSPICIOUS_CRASHES and (
            culprit := await self._isolate_crash(members, reservation.suspect)
        ):
            await self._fail_members(
                [(culprit, LeaseExpiredError("the worker died or stalled while aggregating this task"))]
            )
            return None
        try:
            return await self._aggregate(members)
        except Exception as error:
            if not reservation.failures:
                raise
            is_stuck = reservation.failures >= _FAILURES_TO_POSTPONE
            working, failures = await self._bisect(members, error, thorough=is_stuck)
            if working is None:
                if is_stuck:
                    await self._postpone_members(failures)
                raise
        if failures:
            await self._fail_members(failures)
            return None
        return working

    async def _bisect(
        self, members: list[Member], error: Exception, *, thorough: bool
    ) -> tuple[_Aggregate | None, list[_Failure]]:
        """Halve a failed batch. Returns the first part that works, and the members that fail alone."""
        working, failures, ends_at = None, list[_Failure](), monotonic() + _TIMEOUT
        parts = [members]
        while parts and not (failures and monotonic() > ends_at):
            part = parts.pop()
            try:
                if part is not members:
                    aggregate = await self._aggregate(part)
                    working = working or aggregate
                    continue
            except Exception as raised:
                error = raised
            if len(part) > 1:
                parts += part[len(part) // 2 :], part[: len(part) // 2]
                continue
            failures.append((part[0], error))
            if len(failures) == _FAILURES_TO_BLAME_AGGREGATOR and not working and not thorough:
                break
        return working, failures

    async def _isolate_crash(self, members: list[Member], suspect: bytes | None) -> Member | None:
        """Returns the member that the last worker died on, if that is known.

        Otherwise it tries each member alone, and then batches of doubling size. Each trial is noted in Redis
        first, so that the next worker knows what killed this one.
        """
        for member in members:
            if member.id == suspect:
                return member
        for member in members:
            await self._store.arun(self._group.suspect(member.id))
            with suppress(Exception):
                await self._aggregate([member])
        size = 1
        while size < len(members):
            await self._store.arun(self._group.note_safe_size(size))
            size *= 2
            with suppress(Exception):
                await self._aggregate(members[:size])
        await self._store.arun(self._group.note_safe_size(None))
        return None

    async def _aggregate(self, members: list[Member]) -> _Aggregate:
        group, tasks = self._group, [member.task for member in members]
        task = await call(self._app, self._aggregator.function, group.name, tasks, timeout=_TIMEOUT)
        if not isinstance(task, Task):
            raise UsageError(f"an aggregator must return a Task, not {validation.brief(task)}")
        return self._prepared(members, task)

    def _prepared(self, members: list[Member], task: Task) -> _Aggregate:
        self._app.client.check(task)
        group, options = self._group, task.options
        if options.queue not in (group.queue, DEFAULTS.queue, self._app.defaults.queue):
            raise UsageError(
                f"the aggregate names the queue {options.queue!r}, but it can only take its members' place "
                f"in {group.queue!r}: drop its queue=, or enqueue the members there"
            )
        if isinstance(options.unique, Unique) and options.unique.policy in ("latest", "debounce"):
            raise UsageError(
                f"an aggregate cannot use Unique.{options.unique.policy}: it would replace a waiting batch "
                "and lose its members. Use Unique.serial() to run batches one at a time, or unique=None"
            )
        if options.group == group.name:
            raise UsageError("the aggregate would join the group that it came from: give it group=None")
        task = task.with_options(msgspec.structs.replace(options, queue=group.queue))
        return _Aggregate(members, task, prepare_task(self._store, task))

    async def _fail_members(self, failures: list[_Failure]) -> None:
        """Retry or archive the members that made the aggregator fail."""
        errors = {}
        for member, error in failures:
            delay = (
                milliseconds(asynq_back_off(member.retried)) if member.retried < member.max_retry else None
            )
            said = summary_of(error, member.task.payload)
            errors[MemberFailure(member.id, said, delay, at_fault=True)] = error
            if delay is not None:
                text = "task %r failed in its aggregator and will be retried"
                log_error(error, self.payloads, text, member.id, level=logging.WARNING)
        await self._remove_members(errors)

    async def _postpone_members(self, failures: list[_Failure]) -> None:
        """Postpone members in order, without using a retry, since the aggregator itself may be broken."""
        await self._remove_members(
            {
                MemberFailure(member.id, summary_of(error, member.task.payload), _POSTPONED_MS + place): error
                for place, (member, error) in enumerate(failures)
            }
        )

    async def _remove_members(self, errors: dict[MemberFailure, Exception]) -> None:
        group, by_id = self._group, {failure.id: failure for failure in errors}
        for id, message in await self._store.arun(group.fail_members(list(errors))):
            error = errors[by_id[id]]
            text = "task %r of group %r is archived: %s"
            log_error(error, self.payloads, text, id, group.name, by_id[id].error)
            self._on_archived(group.queue, id, message, error)
