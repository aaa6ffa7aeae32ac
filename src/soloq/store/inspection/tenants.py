"""Fair keys and tags: whose tasks fill a queue, and holding one tenant's tasks during an action."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import TypeVar

from soloq.model.task_filter import TaskFilter
from soloq.snapshots import FairKeyInfo
from soloq.store.connection.operation import Operation
from soloq.store.operations.reading import text
from soloq.store.script import Script
from soloq.store.store import Store

R = TypeVar("R")

_FAIR_KEYS = Script("inspect/fair_keys", writes=False)
_HOLD = Script("inspect/hold")


def largest(store: Store, queue: str, limit: int) -> Operation[list[FairKeyInfo]]:
    is_estimate, *rows = yield from store.call(_FAIR_KEYS, store.queue_key(queue), {"limit": limit})
    found = [
        FairKeyInfo(text(key) or None, pending, blocked, bool(is_estimate and blocked), max(ms, 0) / 1000)
        for key, pending, blocked, ms in rows
        if pending or blocked
    ]
    return sorted(found, key=lambda each: (-each.pending - each.blocked, -each.oldest_age))[:limit]


def holding(
    store: Store, queue: str, where: TaskFilter, act: Callable[[str | None], Operation[R]]
) -> Operation[R]:
    """Start none of the tasks of the filter's tag or fair key while `act` runs. See fairness/holds.lua.

    `act` gets the hold, to renew it as `hold` in each request to inspect/walk.lua. A filter with further
    conditions gets none, since a hold would also stop the tasks that those leave out.
    """
    if not where or where.conditions().keys() - {"tag", "fair_key"}:
        return (yield from act(None))
    hold = f"{where.tag or ''}\n{where.fair_key or ''}\n{secrets.token_hex(4)}"
    yield from store.call(_HOLD, store.queue_key(queue), {"hold": hold})
    result = yield from act(hold)
    yield from store.call(_HOLD, store.queue_key(queue), {"hold": hold, "ends": True})
    return result
