"""What the searches share: working in small batches, and scanning Redis's keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from soloq.snapshots import OnProgress
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import Operation
from soloq.store.inspection import SCAN_COUNT, processes
from soloq.store.operations.reading import glob_escaped
from soloq.store.store import Store


class BatchedSearch:
    """Call `next_batch` until it is `complete`, or call `finish`."""

    complete = False
    searched = total = 0

    def next_batch(self) -> Operation[None]:
        raise NotImplementedError

    def finish(self, progress: OnProgress | None = None) -> Operation[Self]:
        while not self.complete:
            yield from self.next_batch()
            if progress:
                progress(self.searched, self.total)
        return self


class KeyScan:
    """One pass through each server, for the keys of these queues that match `pattern` after their prefix."""

    def __init__(self, store: Store, queues: Sequence[str], pattern: str) -> None:
        self._store, self._match = store, f"{glob_escaped(store.global_key('{'))}*}}:{pattern}"
        self._by_prefix = {store.queue_key(queue).encode(): queue for queue in queues}
        self._servers: list[list[str]] = []
        self._cursor = b"0"
        self.complete = not queues

    def next_page(self) -> Operation[dict[str, list[bytes]]]:
        """By queue, what follows the prefix in some of the keys."""
        store, found = self._store, dict[str, list[bytes]]()
        if not self._servers:
            self._servers = yield from processes.queues_by_server(store, list(self._by_prefix.values()))
        command = ("SCAN", self._cursor, "MATCH", self._match, "COUNT", SCAN_COUNT)
        (reply,) = yield from store.link.request(store.queue_key(self._servers[-1][0]), [command])
        self._cursor, keys = raise_on_error(reply)
        if self._cursor == b"0":
            self._servers.pop()
            self.complete = not self._servers
        for key in keys:
            end = 0
            # Go allows a queue's name to contain the end of a prefix.
            while (end := key.find(b"}:", end) + 2) > 1:
                if (queue := self._by_prefix.get(key[:end])) is not None:
                    found.setdefault(queue, []).append(key[end:])
                    break
        return found
