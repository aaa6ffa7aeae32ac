"""The limits of a queue's archive: reading, changing and applying them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from soloq.snapshots import ArchiveLimits
from soloq.store.connection.operation import Operation
from soloq.store.constants import ARCHIVE_MAX_AGE, ARCHIVE_MAX_CANCELLED
from soloq.store.script import Script
from soloq.store.store import Store

log = logging.getLogger("soloq.archive")

DEFAULT_LIMITS = ArchiveLimits(ARCHIVE_MAX_AGE, None, ARCHIVE_MAX_CANCELLED)
KEYS_TO_TRIM = "archived", "archived:older", "archived:cancelled", "archive:unlogged"
"""While any of these exists, the queue needs `trim`."""

_TRIM = Script("trim_archive")
_CHANGE = Script("trim_archive", replicated=True)


def read_limits(store: Store, queue: str) -> Operation[ArchiveLimits]:
    key = store.queue_key(queue, "archive")
    age, count, cancelled = yield from store.command("HMGET", key, "max_age", "max_count", "max_cancelled")
    return ArchiveLimits(
        int(age or ARCHIVE_MAX_AGE), count and int(count), int(cancelled or ARCHIVE_MAX_CANCELLED)
    )


def change_limits(store: Store, queue: str, changes: Mapping[str, int | None]) -> Operation[None]:
    """Store the limits, where None restores the default, and apply them."""
    request = {
        "set": {name: value for name, value in changes.items() if value is not None},
        "unset": [name for name, value in changes.items() if value is None],
    }
    yield from _trim(store, queue, _CHANGE, request)


def trim(store: Store, queue: str) -> Operation[int]:
    """Drop all that is past a limit. Logs the drops that nobody has logged yet, and returns their number."""
    return _trim(store, queue, _TRIM, {})


def _trim(store: Store, queue: str, script: Script, request: dict[str, Any]) -> Operation[int]:
    more = True
    while more:
        more, age, count, cancelled, unlogged = yield from store.call(script, store.queue_key(queue), request)
        script, request = _TRIM, {}
    causes = {
        b"age": f"archived tasks older than max_age ({age / 86400:g} days)",
        b"count": f"archived tasks over max_count ({count})",
        b"cancelled": f"cancelled tasks over max_cancelled ({cancelled})",
    }
    drops = dict(zip(unlogged[::2], map(int, unlogged[1::2]), strict=True))
    for reason, dropped in drops.items():
        level = logging.INFO if reason == b"cancelled" else logging.WARNING
        log.log(level, "dropped %d %s from queue %r", dropped, causes[reason], queue)
    return sum(drops.values())
