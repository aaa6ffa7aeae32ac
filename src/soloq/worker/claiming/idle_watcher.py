"""Block in Redis while a queue is empty, so that its next task starts at once."""

from __future__ import annotations

import asyncio
from time import monotonic

from soloq.errors import StoreError
from soloq.store.operations.exchange import await_pending
from soloq.store.store import Store
from soloq.worker.background import Health
from soloq.worker.claiming.exchanger import REST_SECONDS, Exchanger
from soloq.worker.claiming.queues import Queue

_BLOCK_SECONDS = 2.0
# Ending a blocked claim early costs a connection, so after that there is none for this long.
_NO_BLOCKED_CLAIM_SECONDS = 60


class IdleWatcher:
    """Redis wakes every worker that blocks on a queue. So one that then finds the task gone stands by until
    another takes a task: see lua/lib/lifecycle/standby.lua.
    """

    def __init__(self, store: Store, exchanger: Exchanger, health: Health) -> None:
        self._store = store
        self._exchanger = exchanger
        self._health = health
        self._blocked_claim: asyncio.Timeout | None = None
        self._may_block_claims_at = 0.0
        self._stands_by = False

    async def watch(self, queue: Queue, *, claims: bool) -> None:
        """Until cancelled. With `claims`, the request that blocks also claims the first task."""
        while True:
            await queue.drained.wait()
            if queue.failing:
                refused = True
            elif claims and self._exchanger.may_claim and monotonic() >= self._may_block_claims_at:
                refused = await self._block_and_claim(queue)
            else:
                refused = await self._await_pending(queue)
            await asyncio.sleep(REST_SECONDS if refused else 0)

    def wake_for_turns(self, queue: Queue) -> None:
        """Tasks that wait for their turn are not in the list on which a blocked claim waits with a slot."""
        self._may_block_claims_at = monotonic() + _NO_BLOCKED_CLAIM_SECONDS
        if self._blocked_claim and not self._blocked_claim.expired():
            self._blocked_claim.reschedule(0)
        self._exchanger.wake(queue)

    async def _block_and_claim(self, queue: Queue) -> bool:
        """Returns whether Redis refused."""
        stands_by, self._stands_by = self._stands_by, False
        try:
            async with asyncio.timeout(None) as self._blocked_claim:
                exchanged = await self._exchanger.claim_next(queue, _BLOCK_SECONDS, stands_by=stands_by)
        except TimeoutError:
            return False
        finally:
            self._blocked_claim = None
        if exchanged is None:
            return True
        self._stands_by = exchanged.lost_claim_race
        return exchanged.wait_refused

    async def _await_pending(self, queue: Queue) -> bool:
        """Returns whether Redis refused."""
        try:
            found = await self._store.arun(await_pending(self._store, queue.name, _BLOCK_SECONDS))
        except StoreError as error:
            self._health.failed(error)
            return True
        if found is not False:
            self._exchanger.wake(queue)
        return found is None
