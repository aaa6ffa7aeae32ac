"""Renews leases from a thread that does nothing else, so that neither handlers nor other traffic delay them.

It also learns of cancellations, and stops exclusive attempts before a lease that it cannot renew runs out.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from soloq.errors import StoreError
from soloq.store.connection.operation import Operation
from soloq.store.operations import leases
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.store import Store
from soloq.worker.background import Background, Health, wait_for_event
from soloq.worker.claiming.queues import Queues
from soloq.worker.execution.attempt import Attempt, Stop
from soloq.worker.lease_terms import LeaseTerms

log = logging.getLogger("soloq.worker")

# So that a burst of cancellations shares a renewal.
_ROUND_SPACING = 0.05


class LeaseRenewer:
    """Each round sends one request to each server. None waits for an earlier round, or another server."""

    def __init__(
        self,
        store: Store,
        worker_id: str,
        terms: LeaseTerms,
        queues: Queues,
        held: Collection[Attempt],
        health: Health,
    ) -> None:
        self._store = store
        self._worker_id = worker_id
        self._terms = terms
        self._queues = queues
        self._held = held
        self._health = health
        self._worker_loop = asyncio.get_running_loop()
        self._worker_loop_answered = True
        self._wake: Callable[[], object] = lambda: None
        self._closing = False
        self._crash: BaseException | None = None
        self._confirmed_at = 0.0

    def renew_soon(self) -> None:
        """Safe from any thread, like `close`."""
        with suppress(RuntimeError):
            self._wake()

    def close(self) -> None:
        self._closing = True
        self.renew_soon()

    def renew(self, queue: str) -> Operation[None]:
        """One queue's leases, for any thread to run."""
        return self._renew({queue: [attempt for attempt in list(self._held) if attempt.queue == queue]})

    def run(self) -> None:
        """Until closed."""
        asyncio.run(self._run())
        if self._crash is not None:
            raise self._crash

    async def _run(self) -> None:
        woken, requests, every = asyncio.Event(), Background(self._on_crash), self._terms.renew_every
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        due_at = spare_until = monotonic() + every
        while not self._closing:
            await wait_for_event(woken, max(due_at - monotonic(), 0))
            if self._closing:
                break
            now = monotonic()
            if now > due_at + every:
                # The whole process was frozen, and its supervisor may have renewed the leases meanwhile.
                spare_until = now + every
            held = list(self._held)
            if held:
                requests.spawn(self._bounded(self._renew_all(held, requests)))
            if now >= due_at:
                self._cover_for_the_worker_loop(requests)
            is_behind = any(now - attempt.renewed_at > 2 * every for attempt in held)
            due_at = now + (every / 2 if is_behind else every)
            due_at = min(due_at, self._stop_unrenewed(held, spare_until) if is_behind else due_at)
            await asyncio.sleep(_ROUND_SPACING)
        await requests.cancel()

    def _on_crash(self, error: BaseException) -> None:
        self._crash = error
        self.close()

    async def _bounded(self, request: Coroutine[Any, Any, None]) -> None:
        sent_at = monotonic()
        try:
            async with asyncio.timeout(min(self._terms.seconds, 6 * self._terms.renew_every)):
                await request
        except TimeoutError:
            pass
        except StoreError as error:
            if self._confirmed_at < sent_at:
                self._health.failed(error)

    async def _renew_all(self, held: list[Attempt], requests: Background) -> None:
        store, by_queue = self._store, dict[str, list[Attempt]]()
        for attempt in held:
            by_queue.setdefault(attempt.claim.queue, []).append(attempt)
        for queues in await store.arun(leases.by_server(store, by_queue)):
            requests.spawn(self._bounded(store.arun(self._renew({q: by_queue[q] for q in queues}))))
            if not store.link.topology.sharded or len(queues) == 1:
                continue
            # One queue whose slot is being migrated holds up the reply for all on its server.
            behind = monotonic() - 2 * self._terms.renew_every
            for queue in (queue for queue in queues if any(a.renewed_at < behind for a in by_queue[queue])):
                alone = fail_fast(store, self._renew({queue: by_queue[queue]}))
                requests.spawn(self._bounded(store.arun(alone)))

    def _renew(self, by_queue: dict[str, list[Attempt]]) -> Operation[None]:
        sent_at = monotonic()
        renewed = yield from leases.renew(self._store, self._worker_id, by_queue)
        for attempt in renewed.held:
            attempt.lease_renewed(sent_at)
        for attempt in renewed.lost:
            attempt.tell_to_stop(Stop.LOST)
        for attempt in renewed.cancelled:
            attempt.tell_to_stop(Stop.CANCEL)
        if renewed.error is not None:
            raise renewed.error
        self._confirmed_at = monotonic()

    def _stop_unrenewed(self, held: Iterable[Attempt], spare_until: float) -> float:
        """Returns when the next one would have to stop."""
        now, next_at, stopped = monotonic(), float("inf"), 0
        for attempt in held:
            if not attempt.is_exclusive or attempt.ended or attempt.cut_off_at is not None:
                continue
            if (stop_at := max(attempt.renewed_at + self._terms.stop_after, spare_until)) > now:
                next_at = min(next_at, stop_at)
                continue
            attempt.cut_off_at = now
            attempt.tell_to_stop(Stop.CUT_OFF)
            stopped += 1
        if stopped:
            log.warning(
                "stopping %d tasks that hold a uniqueness key or a permit: their leases could not be renewed "
                "for %g s. They will run again.",
                *(stopped, self._terms.stop_after),
            )
        return next_at

    def _cover_for_the_worker_loop(self, requests: Background) -> None:
        """A blocked loop may have claims waiting in a socket, which only Redis can name."""
        if not self._worker_loop_answered:
            names = list(self._queues.by_name)
            requests.spawn(self._bounded(self._renew_unknown_claims(names)))
            return
        self._worker_loop_answered = False
        with suppress(RuntimeError):
            self._worker_loop.call_soon_threadsafe(setattr, self, "_worker_loop_answered", True)

    async def _renew_unknown_claims(self, queues: list[str]) -> None:
        await leases.renew_by_owner(self._store, queues, self._worker_id)
