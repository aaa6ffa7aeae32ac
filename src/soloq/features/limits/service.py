"""Apply limits to a worker's attempts, and release the tasks whose limit a deploy has removed."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from soloq.app.middleware import AsyncMiddleware
from soloq.app.routes import Route
from soloq.errors import StoreError, StoreFullError
from soloq.features.limits import dropped
from soloq.features.limits import inspection as registry
from soloq.features.limits.declaration import Limit
from soloq.features.limits.dropped import LimitedType
from soloq.features.limits.gate import Gate
from soloq.features.limits.limiter import Limiter
from soloq.worker.service import Service, ServiceContext

log = logging.getLogger("soloq.worker")

_CHECK_EVERY = 10.0
# A limit applies while any worker declares it, so old code cannot undo a deploy that adds one.
_DROPPED_AFTER = 3 * _CHECK_EVERY


class LimitService(Service):
    """Holds a worker's limiters."""

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self._app = context.app
        self._store = context.app.client.store
        self._limiters: dict[str, Limiter] = {}
        self._unsaved: set[LimitedType] = set()

    def gates(self, route: Route) -> Sequence[AsyncMiddleware]:
        if route.limits is None:
            return ()
        limiters = [self._limiter(limit) for limit in route.limits.limits]
        return [Gate(route.limits, limiters, self.context.worker_id, self._unsaved.add).run]

    def _limiter(self, limit: Limit) -> Limiter:
        if limit.name not in self._limiters:
            self._limiters[limit.name] = Limiter(self.context, limit)
        return self._limiters[limit.name]

    async def run(self) -> None:
        for limit in self._app.limits.values():
            self._limiter(limit).check_soon()
        try:
            with suppress(StoreError):
                await self._register()
            await asyncio.sleep(_CHECK_EVERY)
            await self.context.health.repeat(self._release_dropped_limits, _CHECK_EVERY)
        finally:
            for limiter in self._limiters.values():
                limiter.stop_polling()

    async def run_due(self) -> None:
        await self._release_dropped_limits()
        for limit in self._app.limits.values():
            await self._limiter(limit).run_due()

    def on_clock_moved(self) -> None:
        for limiter in self._limiters.values():
            limiter.check_soon()

    async def _release_dropped_limits(self) -> None:
        """Mark this app's limits as in use. Release the waiters of any that no worker has marked lately."""
        store, in_use, unused = self._store, [], []
        await self._save()
        for limited, age in await store.arun(dropped.limited_types(store, self.context.queue_names())):
            if (route := self._app.routes.find(limited.type)) is None:
                continue
            if route.limits and any(limit.name == limited.limit for limit in route.limits.limits):
                in_use.append(limited)
            elif age > _DROPPED_AFTER:
                unused.append(limited)
        await store.arun(dropped.mark_in_use(store, in_use, add=False))
        for limited in unused:
            if count := await store.arun(dropped.release_waiters(store, limited)):
                log.info(
                    "limit %r no longer applies to %r: released %d waiting tasks",
                    limited.limit,
                    limited.type,
                    count,
                )

    async def _save(self) -> None:
        types = list(self._unsaved)
        await self._store.arun(dropped.mark_in_use(self._store, types, add=True))
        self._unsaved.difference_update(types)
        await self._register()

    async def _register(self) -> None:
        """Tell the inspector of the app's limits."""
        declared = [
            registry.Declaration(
                limit.name,
                limit.concurrent,
                limit.rate,
                limit.per,
                limit.by,
                limit.cost is not None,
                self._limiter(limit).has_text_values,
            )
            for limit in self._app.limits.values()
        ]
        with suppress(StoreFullError):
            await self._store.arun(registry.register(self._store, declared))

    async def close(self) -> None:
        await asyncio.gather(self._save_briefly(), *(limiter.close() for limiter in self._limiters.values()))

    async def _save_briefly(self) -> None:
        # The tasks would ask again by themselves, so an outage need not hold up the exit.
        with suppress(StoreError, TimeoutError):
            await asyncio.wait_for(self._save(), 1)
