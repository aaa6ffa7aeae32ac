"""The orders that move money, as a worker under faults runs them. Each restart of a worker is a deploy."""

import asyncio
import os
import random

from soloq.features.workflows import bodies
from tests.chaos.recording import WORKER, app, recorded
from tests.chaos.workload import ORDER_PACE, ORDER_QUEUES
from tests.features.workflows.ledger_orders import Code, declare


class _Effects:
    async def charge(self, path, undo):
        await self._take_effect("charge", path, undo, risk=0.08)

    async def refund(self, path, by):
        await self._take_effect("refund", path, by, risk=0.05 * (by == "undo"))

    async def _take_effect(self, kind, *subject, risk):
        with recorded(kind, subject, random.random(), fails=random.random() < risk):
            await asyncio.sleep(random.choice([0, 0.01, 0.2]))


def serve():
    life = int(os.environ.get("SOLOQ_CHAOS_LIFE", "0"))
    # One worker keeps all bodies alive, one evicts them all the time, and one keeps none.
    bodies.MOST_BODIES = [bodies.MOST_BODIES, 2, 0][WORKER % 3]
    code = Code(swaps_queues=(WORKER + life) % 2 == 1, new_step_every=10 * (WORKER == 1))
    declare(app, ORDER_QUEUES, _Effects(), code, ORDER_PACE)
