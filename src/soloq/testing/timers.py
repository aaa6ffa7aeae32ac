"""Find when an isolated app next has something to do."""

from __future__ import annotations

import time
from math import inf

from soloq.app.app import App
from soloq.features.groups import store as groups
from soloq.store.connection.operation import Operation
from soloq.store.operations import maintenance
from soloq.store.store import Store


def store_time(store: Store) -> float:
    """The private store is on this machine, so it has this clock."""
    return time.time() + store.session.clock.offset_us / 1e6


def next_timer(app: App) -> Operation[float]:
    """In how many seconds a task is due, a group is ready, or a limit has room again. It may be infinite."""
    store, waits = app.client.store, [inf]
    queues = yield from maintenance.queue_names(store)
    for queue in queues:
        forwarded = yield from maintenance.forward(store, queue)
        if forwarded.moved:
            return 0
        if forwarded.next_due is not None:
            waits.append(forwarded.next_due)
    for queue, group in (yield from groups.scan(store, queues, None)) if app.aggregators else ():
        if aggregator := app.aggregators.find(queue, group.group):
            wait = min(aggregator.grace_period - group.newest, (aggregator.max_delay or inf) - group.oldest)
            # Groups count in whole seconds.
            waits.append(max(wait, 1))
    for limit in app.limits.values():
        for name in "timers", "pauses":
            key = store.global_key(f"limit:{{{limit.name}}}:{name}")
            if first := (yield from store.command("ZRANGE", key, 0, 0, "WITHSCORES")):
                waits.append(float(first[1]) / 1000 - store_time(store))
    return min(waits)
