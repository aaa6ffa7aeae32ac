"""Keep a worker listed, and take operators' orders, while its supervisor has no process that serves."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from time import time
from typing import TYPE_CHECKING, Literal

from soloq.errors import StoreError

if TYPE_CHECKING:
    from soloq.store.store import Store

_BEAT_EVERY = 1.0


class StandIn:
    """It writes a heartbeat with no slots. `status` gives the supervisor's own."""

    def __init__(
        self, control_id: str, status: Callable[[], str], obey: Callable[[Literal["quiet", "stop"]], None]
    ) -> None:
        self._control_id, self._status, self._obey = control_id, status, obey
        self._beating: asyncio.Task[None] | None = None
        self._relieved = asyncio.Event()

    def begin(self, store: Store, queues: dict[str, int]) -> None:
        self._relieved.clear()
        if self._beating is None or self._beating.done():
            self._beating = asyncio.create_task(self._beat(store, queues))

    def end(self) -> None:
        self._relieved.set()

    async def close(self) -> None:
        self.end()
        if self._beating is not None:
            await self._beating

    async def _beat(self, store: Store, queues: dict[str, int]) -> None:
        # Imported late, since the Redis library would double the memory of every supervisor.
        from soloq.store.operations.fail_fast import fail_fast
        from soloq.store.operations.heartbeat import Details, Heartbeat, read_order

        heartbeat, started = Heartbeat(store, self._control_id, concurrency=0, strict=False), time()
        details = Details(self._control_id, os.getpid(), [])
        while not self._relieved.is_set():
            status = "restarting" if self._status() == "active" else self._status()
            with suppress(StoreError):
                await store.arun(fail_fast(store, heartbeat.beat(status, started, queues, [], details)))
                if order := await store.arun(read_order(store, self._control_id)):
                    self._obey(order)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._relieved.wait(), _BEAT_EVERY)
            if self._relieved.is_set():
                with suppress(StoreError):
                    await store.arun(fail_fast(store, heartbeat.clear()))
