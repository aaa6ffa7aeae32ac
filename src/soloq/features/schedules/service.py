"""Run an app's schedules in each of its workers, and the stored schedules of their queues."""

from __future__ import annotations

from soloq.features.schedules.scheduler import Scheduler
from soloq.worker.service import Service, ServiceContext


class ScheduleService(Service):
    """A worker's Scheduler."""

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self._scheduler = Scheduler(context.app, context.health, queues=context.queue_names)

    async def run(self) -> None:
        await self._scheduler.serve()

    async def run_due(self) -> int:
        return await self._scheduler.run_due()
