"""Read a queue's groups and their sizes."""

from __future__ import annotations

from itertools import islice

from soloq.features.groups.values import GroupInfo
from soloq.store.connection.operation import Operation
from soloq.store.operations.reading import text
from soloq.store.script import Script
from soloq.store.store import Store

_GROUPS = Script("groups/list", writes=False)


def groups(store: Store, queue: str, *, limit: int | None = None) -> Operation[list[GroupInfo]]:
    """A queue's groups by name. With `limit`, only that many, in whatever order Redis finds them first."""
    sizes: dict[bytes, int] = {}
    cursor = None
    while cursor != b"0" and (limit is None or len(sizes) < limit):
        request = {"cursor": text(cursor or b"0")}
        cursor, page = yield from store.call(_GROUPS, store.queue_key(queue), request)
        sizes.update(page)
    return [GroupInfo(text(group), size) for group, size in sorted(islice(sizes.items(), limit))]
