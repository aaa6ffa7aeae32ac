"""Acquire the permits of all of a task's limits before its handler runs."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import md5
from time import monotonic
from typing import Any, cast

from soloq.app.arguments import UnfitPayloadError
from soloq.app.context import CURRENT
from soloq.app.middleware import CallNext
from soloq.errors import Snooze, UsageError
from soloq.features.limits.declaration import COST_REPORTER, AppliedLimits, Value
from soloq.features.limits.dropped import LimitedType
from soloq.features.limits.limiter import RETRY_IN_OUTAGE, Limiter
from soloq.features.limits.local_queue import Acquisition
from soloq.features.limits.store import LONGEST_FALLBACK, WaiterParams, permit_for
from soloq.features.limits.values import ALL_VALUES
from soloq.model import validation
from soloq.model.task import Task
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.constants import GRANTED, TOO_COSTLY
from soloq.store.messages import deadline_of
from soloq.store.operations.enqueue import milliseconds
from soloq.worker.execution.attempt import Attempt
from soloq.worker.execution.outcomes import EndAttempt, find_error

# A waiter is woken in its turn. In case it is not, it asks again after a second for each place in line,
# within these bounds.
_ASK_AGAIN_AFTER = 60, LONGEST_FALLBACK


class Gate:
    """The middleware of one task type. It calls `on_wait` for each task that joins a line.

    A task acquires its limits one after another, in an order that all tasks share. If one refuses it, it
    releases its earlier permits, but keeps its place. If an earlier limit is full when it comes back, it was
    "overtaken", and next time its permit there stays reserved. Otherwise two full limits could starve it.
    """

    def __init__(
        self,
        applied: AppliedLimits,
        limiters: Sequence[Limiter],
        worker_id: str,
        on_wait: Callable[[LimitedType], None],
    ) -> None:
        self._applied = applied
        self._limiters = limiters
        self._worker_id = worker_id
        self._on_wait = on_wait
        self._constant = applied.values_and_costs(Task("any")) if applied.is_constant else None
        self._loop = asyncio.get_running_loop()
        for limiter in limiters:
            limiter.is_one_of_several |= len(limiters) > 1

    async def run(self, task: Task, call_next: CallNext) -> Any:
        """Run the attempt with its permits, or end it so that its task waits in line."""
        attempt = cast(Attempt, CURRENT.get())
        acquisitions, limiters = (
            self._acquisitions(attempt, self._constant or self._applied.values_and_costs(task)),
            self._limiters,
        )
        began = None
        try:
            while began is None:
                for limiter, acquisition in zip(limiters, acquisitions, strict=True):
                    await limiter.acquire(acquisition)
                    if acquisition.place != GRANTED:
                        refusal = self._refuse(
                            attempt, acquisitions, index := acquisitions.index(acquisition)
                        )
                        # Wait until Redis has them back, or the task's next attempt could block its own lane.
                        for earlier in limiters[:index]:
                            await earlier.given_back()
                        raise refusal
                # A handler in this worker may have paused a limit while the grant was on its way.
                if all(map(Limiter.is_current, limiters, acquisitions)):
                    began = monotonic()
                else:
                    for limiter, acquisition in zip(limiters, acquisitions, strict=True):
                        limiter.give_back(acquisition)
            COST_REPORTER.set(partial(self._report_cost, acquisitions))
            try:
                return await call_next(task)
            except Exception as error:
                if (snooze := find_error(error, Snooze)) and snooze.pause_limit:
                    self._pause(snooze, acquisitions)
                raise
        finally:
            for limiter, acquisition in zip(limiters, acquisitions, strict=True):
                if acquisition.place == GRANTED and began is None:
                    limiter.give_back(acquisition)
                elif acquisition.place == GRANTED:
                    limiter.release(acquisition, monotonic() - cast(float, began))

    def _acquisitions(
        self, attempt: Attempt, values_and_costs: Sequence[tuple[Value, int]]
    ) -> list[Acquisition]:
        fair_key, priority = (attempt.fair_key, attempt.priority) if attempt.message.headers else (None, 0)
        acquisitions = []
        for index, (value, cost) in enumerate(values_and_costs, 1):
            params = None
            if fair_key or priority or cost != 1 or index < len(values_and_costs):
                further = zip(self._applied.limits[index:], values_and_costs[index:], strict=True)
                lane = _lane(fair_key, [f"{limit.name}}}{each.digest}" for limit, (each, _) in further])
                params = WaiterParams(lane, max(-100, min(priority, 100)), cost)
            permit = permit_for(value.digest, attempt.claim.queue, attempt.id, self._worker_id, attempt.token)
            acquisitions.append(Acquisition(permit, value, params))
        return acquisitions

    def _refuse(self, attempt: Attempt, acquisitions: Sequence[Acquisition], index: int) -> Exception:
        refused, name = acquisitions[index], self._applied.limits[index].name
        waits = refused.place is not None and refused.place > 0
        for limiter, acquisition in zip(self._limiters[:index], acquisitions, strict=False):
            limiter.give_back(
                acquisition,
                stands_aside=waits,
                keeps_room=acquisition.was_overtaken and not refused.is_paused,
            )
        for limiter, acquisition in zip(self._limiters[index + 1 :], acquisitions[index + 1 :], strict=True):
            limiter.cancel_reservation(acquisition)
        if refused.place is None:
            return Snooze(RETRY_IN_OUTAGE)
        if refused.place == TOO_COSTLY:
            return UnfitPayloadError(
                f"the task costs {refused.cost:,}, which is more than the whole rate of limit {name!r}, so "
                "it could never start. Split the work, or raise the rate and run the task again."
            )
        self._on_wait(LimitedType(attempt.queue, attempt.type, name))
        return EndAttempt(
            AttemptOutcome("limited", delay=milliseconds(_fallback_delay(attempt, refused.place)))
        )

    def _report_cost(self, acquisitions: Sequence[Acquisition], name: str, cost: int) -> None:
        for limit, limiter, acquisition in zip(
            self._applied.limits, self._limiters, acquisitions, strict=True
        ):
            if limit.name == name:
                self._loop.call_soon_threadsafe(limiter.report_cost, acquisition, cost)

    def _pause(self, snooze: Snooze, acquisitions: Sequence[Acquisition]) -> None:
        names = [limit.name for limit in self._applied.limits]
        chosen = getattr(snooze.pause_limit, "name", snooze.pause_limit)
        if chosen is not True and chosen not in names:
            raise UsageError(
                f"Snooze(pause_limit={validation.brief(chosen)}) names none of this task's limits. "
                + validation.spelling_hint(str(chosen), names)
            )
        length = milliseconds(validation.seconds("Snooze's delay", snooze.delay))
        for name, limiter, acquisition in zip(names, self._limiters, acquisitions, strict=True):
            if chosen in (True, name):
                limiter.pause(
                    ALL_VALUES
                    if snooze.all_values or not acquisition.value.digest
                    else acquisition.value.digest,
                    length,
                )


def _lane(fair_key: str | None, further_limits: Sequence[str]) -> str:
    if not fair_key and not further_limits:
        return ""
    return md5("\n".join([fair_key or "", *further_limits]).encode(), usedforsecurity=False).hexdigest()[:16]


def _fallback_delay(attempt: Attempt, place: int) -> float:
    least, most = _ASK_AGAIN_AFTER
    seconds = min(max(place, least), most) * random.uniform(0.75, 1)
    if deadline := deadline_of(attempt.message):
        store_time = attempt.claim.store_time + monotonic() - attempt.claim.local_time
        return min(seconds, max(deadline - store_time, 0))
    return seconds
