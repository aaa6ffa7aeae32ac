"""Start tasks with limits in the order in which Redis gave them out.

Two exchanges are in flight at a time, and their replies can overtake each other. A limit's line has the order
in which its tasks start, so it would keep that mistake however long they wait.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Collection
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from soloq.app.app import App
from soloq.store.operations.exchange import Exchanged

if TYPE_CHECKING:
    from soloq.worker.claiming.exchanger import ExchangeRequest

_LONGEST_WAIT = 1.0
# A request that waits for a task may have found none, and then no reply is on its way.
_LONGEST_WAIT_IF_BLOCKING = 0.02


class ClaimOrder:
    """Holds a reply back until the earlier ones of its queue have been applied."""

    def __init__(self, types: Collection[str]) -> None:
        # Go and Python both write a message's type first, after its length.
        starts = b"|".join(re.escape(type.removesuffix("*").encode()) for type in types)
        self._may_have_limit = re.compile(rb"\n[\x80-\xff]*.(?:%b)" % starts, re.DOTALL).match
        self._changed = asyncio.Event()

    @classmethod
    def of(cls, app: App) -> ClaimOrder | None:
        """None for an app with no limits."""
        types = [each for each in app.routes.patterns() if (route := app.routes.find(each)) and route.limits]
        return cls(types) if types else None

    async def wait_for_turn(
        self, request: ExchangeRequest, exchanged: Exchanged, in_flight: Collection[ExchangeRequest]
    ) -> None:
        """Call `notify` whenever a request leaves `in_flight`."""
        if not any(map(self._may_have_limit, exchanged.messages)):
            return
        # The token is the end of the lease, so it rises with Redis's time.
        request.claimed_at, arrived = float(exchanged.token), monotonic()
        self.notify()
        with suppress(TimeoutError):
            while earlier := [
                each
                for each in in_flight
                if each.queue is request.queue and each.wanted and not each.stands_by
                if 0 < each.sent_at < arrived and each.claimed_at < request.claimed_at
            ]:
                may_be_blocked = all(each.blocks and not each.claimed_at for each in earlier)
                longest = _LONGEST_WAIT_IF_BLOCKING if may_be_blocked else _LONGEST_WAIT
                async with asyncio.timeout(arrived + longest - monotonic()):
                    await self._changed.wait()

    def notify(self) -> None:
        """Have the replies that wait look again."""
        self._changed.set()
        self._changed.clear()
