"""A worker's client for one limit. It batches the permit requests of attempts, and wakes waiting tasks."""

from __future__ import annotations

import asyncio
from typing import TypeVar

from soloq.errors import StoreError
from soloq.features.limits import store as limits
from soloq.features.limits.declaration import Limit
from soloq.features.limits.local_queue import Acquisition, LocalQueue
from soloq.features.limits.store import PermitReply, PermitRequest, UnusedPermit
from soloq.features.limits.values import parse_label
from soloq.store.constants import GRANTED, MAX_BATCH, WAIT_LOCALLY, WAIT_LOCALLY_RESERVED
from soloq.worker.background import Background
from soloq.worker.service import ServiceContext

RETRY_IN_OUTAGE = 1.0
_SHORTEST_POLL = 0.005

T = TypeVar("T")


class Limiter:
    """It has one request to the limit in flight at a time, and one to the waiters' queues."""

    def __init__(self, context: ServiceContext, limit: Limit) -> None:
        self._store = context.app.client.store
        self._limit = limit
        self._health = context.health
        self._background = Background(context.on_crash)
        self._loop = asyncio.get_running_loop()
        self._local = LocalQueue(limit.concurrent or 0, self._request_soon)
        self._new: list[Acquisition] = []
        self._selected: list[Acquisition] = []
        self._released: dict[str, int] = {}
        self._unsent = PermitRequest.to(limit)
        self._unsent.checks = False
        self._to_check: list[str] = []
        self._give_back_futures: list[asyncio.Future[None]] = []
        self._last_number = self._pauses = 0
        self._requesting: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._has_unsent = False
        self._timer: asyncio.TimerHandle | None = None
        self._polls = True
        self._is_unreachable = False
        self.is_one_of_several = False
        """Whether a task has other limits too. Waiting in the worker, it would keep their permits idle."""
        self._last_label = ""

    @property
    def has_text_values(self) -> bool | None:
        """Whether the last value was a string, which tells what an operator's 42 means. None before any."""
        return isinstance(parse_label(self._last_label), str) if self._last_label else None

    def acquire(self, acquisition: Acquisition) -> asyncio.Future[None]:
        """Ask for a permit. The future is done once its `place` has the answer."""
        self._last_number = acquisition.number = self._last_number + 1
        acquisition.answered = self._loop.create_future()
        if self._is_unreachable:
            # The task must not keep a slot from others, whose queue may be on a shard that answers.
            acquisition.answered.set_result(None)
            self.check_soon()
            return acquisition.answered
        if self._limit.concurrent and not self.is_one_of_several:
            acquisition.local_wait = self._local.local_wait(acquisition)
        self._new.append(acquisition)
        self._request_soon()
        return acquisition.answered

    def is_current(self, acquisition: Acquisition) -> bool:
        """Whether Redis knew of all this worker's pauses when it made the grant."""
        return acquisition.pauses_sent == self._pauses

    def release(self, acquisition: Acquisition, run_time: float) -> None:
        """Release the permit of an attempt that has ended."""
        if self._limit.concurrent:
            self._local.note_run_time(run_time)
            self._release_permit(acquisition)

    def _release_permit(self, acquisition: Acquisition) -> None:
        digest = acquisition.value.digest
        self._unsent.release.append(acquisition.permit)
        self._released[digest] = self._released.get(digest, 0) + 1
        self._request_soon()

    def give_back(
        self, acquisition: Acquisition, *, stands_aside: bool = False, keeps_room: bool = False
    ) -> None:
        """Return an unused permit. `stands_aside` means that its task now waits for a later limit."""
        lane = acquisition.params.lane if stands_aside and acquisition.params else None
        self._unsent.give_back.append(
            UnusedPermit(acquisition.permit, acquisition.start, acquisition.cost, lane, keeps_room)
        )
        acquisition.place = None
        self._release_permit(acquisition)

    def report_cost(self, acquisition: Acquisition, cost: int) -> None:
        """Charge a granted attempt this much, in place of what it has been charged so far."""
        if cost != acquisition.cost:
            self._unsent.costs.append((acquisition.value.digest, acquisition.start, acquisition.cost, cost))
            acquisition.reported_cost = cost
            self._request_soon()

    def cancel_reservation(self, acquisition: Acquisition) -> None:
        """Cancel any reservation of a task that an earlier limit has refused."""
        self._unsent.cancel.append(acquisition.permit)
        self._request_soon()

    def given_back(self) -> asyncio.Future[None]:
        """Done once Redis has answered, or failed, for all that has been given back so far."""
        self._give_back_futures.append(future := self._loop.create_future())
        self._request_soon()
        return future

    def pause(self, digest: str, milliseconds: int) -> None:
        """Start no task of this value for a while, in any worker."""
        self._pauses += 1
        self._unsent.pauses[digest] = max(milliseconds, self._unsent.pauses.get(digest, 0))
        self._request_soon()

    def check_soon(self) -> None:
        """Make the next request also wake waiters whose time has come, and check old permits."""
        self._set_timer(None)
        self._unsent.checks = True
        self._request_soon()

    async def run_due(self) -> None:
        """Release the permits of finished attempts, and wake the tasks whose turn has come."""
        self.check_soon()
        await self._finish()

    async def _finish(self) -> None:
        while busy := self._requesting or self._checking:
            await asyncio.wait([busy])

    def stop_polling(self) -> None:
        """From now on, call Redis only for this worker's own attempts."""
        self._polls = False
        self._set_timer(None)

    def _set_timer(self, seconds: float | None) -> None:
        """Set the timer, unless it is already set for an earlier time. None clears it."""
        moment = self._loop.time() + max(seconds or 0, _SHORTEST_POLL)
        if self._timer is not None and (seconds is None or moment < self._timer.when()):
            self._timer.cancel()
            self._timer = None
        if self._timer is None and seconds is not None and self._polls:
            self._timer = self._loop.call_at(moment, self.check_soon)

    async def close(self) -> None:
        """Release the last permits, and stop."""
        self.stop_polling()
        # A permit that is not released comes back by itself, so an outage need not hold up the exit.
        await asyncio.wait([self._background.spawn(self._finish())], timeout=RETRY_IN_OUTAGE)
        await self._background.cancel()
        self._local.close()

    def _request_soon(self) -> None:
        self._has_unsent = True
        if self._requesting is None:
            self._requesting = self._background.spawn(self._request_loop())

    async def _request_loop(self) -> None:
        try:
            while self._has_unsent:
                self._has_unsent = False
                request, acquisitions = self._next_request()
                served = [] if self._unsent.give_back else _take_batch(self._give_back_futures)
                self._has_unsent |= bool(self._give_back_futures)
                returns = request.release or request.give_back or request.cancel or request.gone
                if acquisitions or returns or request.checks or request.pauses or request.costs:
                    await self._send(request, acquisitions)
                for future in served:
                    if not future.done():
                        future.set_result(None)
        finally:
            self._requesting = None

    def _next_request(self) -> tuple[PermitRequest, list[Acquisition]]:
        unsent = self._unsent
        request = PermitRequest(
            unsent.concurrent, unsent.rate, unsent.per, checks=unsent.checks, pauses=unsent.pauses
        )
        unsent.checks, unsent.pauses = False, {}
        request.release, request.gone = _take_batch(unsent.release), _take_batch(unsent.gone)
        request.cancel, request.costs = _take_batch(unsent.cancel), _take_batch(unsent.costs)
        request.reserves_ahead = bool(request.release) and self._local.is_quick and not self.is_one_of_several
        if not unsent.release:
            request.give_back = _take_batch(unsent.give_back)
        # An attempt may ask again for the permit that it gave back, so acquisitions go last.
        if unsent.release or unsent.gone or unsent.cancel or unsent.give_back or unsent.costs:
            request.checks |= not request.release
            self._has_unsent = True
            return request, []
        self._selected += self._local.select(self._new, self._released)
        self._new, self._released = [], {}
        acquisitions = [
            acquisition for acquisition in _take_batch(self._selected) if not acquisition.answered.done()
        ]
        self._has_unsent = bool(self._selected)
        request.acquire, request.local_wait = (
            [acquisition.permit for acquisition in acquisitions],
            [acquisition.local_wait for acquisition in acquisitions],
        )
        request.tasks = {
            index: acquisition.params
            for index, acquisition in enumerate(acquisitions, 1)
            if acquisition.params
        }
        for value in {acquisition.value for acquisition in acquisitions}:
            request.values[value.digest] = value[1:]
            self._last_label = value.label
        return request, acquisitions

    async def _send(self, request: PermitRequest, acquisitions: list[Acquisition]) -> None:
        pauses = self._pauses
        try:
            reply = await self._store.arun(limits.send(self._store, self._limit.name, request))
        except StoreError as error:
            self._health.failed(error)
            self._unsent.pauses = request.pauses | self._unsent.pauses
            for acquisition in acquisitions:
                # It may have been granted.
                self.release(acquisition, float("inf"))
            for acquisition in (*acquisitions, *self._selected, *self._new):
                if not acquisition.answered.done():
                    acquisition.answered.set_result(None)
            self._is_unreachable, self._selected, self._new = True, [], []
            self._set_timer(RETRY_IN_OUTAGE)
            return
        self._is_unreachable = False
        self._answer(acquisitions, reply, pauses)
        if reply.permits_to_check:
            self._to_check += reply.permits_to_check
            self._checking = self._checking or self._background.spawn(self._check_loop())
        if reply.again_in:
            self._set_timer(reply.again_in)
        else:
            self.check_soon()

    def _answer(self, acquisitions: list[Acquisition], reply: PermitReply, pauses: int) -> None:
        for index in reply.overtaken:
            acquisitions[index - 1].was_overtaken = True
        for index, (acquisition, place) in enumerate(zip(acquisitions, reply.places, strict=True), 1):
            if place == GRANTED:
                acquisition.start, acquisition.pauses_sent = f"{reply.time}:{index}", pauses
            elif place in (WAIT_LOCALLY, WAIT_LOCALLY_RESERVED):
                self._local.keep(acquisition, place)
                continue
            else:
                acquisition.is_paused = acquisition.value.digest in reply.paused
                self._local.note_line(acquisition.value.digest)
            if not acquisition.answered.done():
                acquisition.place = place
                acquisition.answered.set_result(None)
            elif place == GRANTED:
                self.give_back(acquisition)

    async def _check_loop(self) -> None:
        try:
            while self._to_check:
                permits, self._to_check = self._to_check, []
                for permit in await self._store.arun(limits.wake_and_check(self._store, permits)):
                    self._unsent.add_unused(permit)
                    self._request_soon()
        except StoreError as error:
            self._health.failed(error)
        finally:
            self._checking = None


def _take_batch(items: list[T]) -> list[T]:
    batch = items[:MAX_BATCH]
    del items[:MAX_BATCH]
    return batch
