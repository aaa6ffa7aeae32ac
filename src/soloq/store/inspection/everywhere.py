"""Search every queue and state for a text, in small batches.

It scans Redis's keys instead of walking the states, so a task that changes state meanwhile is still found.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from heapq import nsmallest

from soloq.info import TaskInfo
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import Findings, Match
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.inspection import given, listing, queues
from soloq.store.inspection.batches import BatchedSearch, KeyScan
from soloq.store.inspection.filters import id_ends, text_request, unquoted
from soloq.store.inspection.key_search import KeySearch
from soloq.store.operations.reading import text
from soloq.store.script import Script
from soloq.store.store import Store

_FIND = Script("inspect/find", writes=False)
# As in lua/inspect/text.lua. A task that has the text as its id goes before all those.
_BY_ID, _WHOLE, _WORD, _WORDS_APART = 0, 1, 2, 3
_DERIVED = {"payload": ("uniqueness key", "steps"), "result": ("steps",)}
_ALWAYS_LEFT_OUT = (
    "tasks that were deleted, or succeeded and have no retention left",
    "secrets, headers and tracebacks",
)


class EverywhereSearch(BatchedSearch):
    """Searches the tasks, and then the uniqueness keys.

    names: the queues to search. All of them if None.
    keep: how many of the closest matches to remember.
    hidden: "payload", "result" or both, to search neither these nor what is made from them.
    """

    def __init__(
        self, store: Store, typed: str, names: Sequence[str] | None, keep: int, hidden: Collection[str] = ()
    ) -> None:
        self._store, self._typed, self._names, self._keep, self._hidden = store, typed, names, keep, hidden
        self.text = unquoted(typed)
        TaskFilter(text=self.text)  # Refuses text that is empty or too long.
        skip = {name: True for part in hidden for name in (part, *_DERIVED[part])}
        self._request = given(**text_request(typed), id_ends=id_ends(self.text.lower()), skip=skip)
        self._scan: KeyScan | None = None
        self._unread: dict[str, list[bytes]] = {}
        self._best: dict[tuple[str, bytes], tuple[int, str]] = {}
        self._counted: set[int] = set()
        self._keys: KeySearch | None = None
        self._left_out: list[str] = []
        self.by_id: list[TaskInfo] = []

    @property
    def count(self) -> int:
        """How many tasks match so far."""
        return len(self._counted)

    def next_batch(self) -> Operation[None]:
        """Check the next few hundred tasks or keys."""
        if self._scan is None:
            return (yield from self._begin())
        # A call serves one queue, so ids wait until there are enough for one.
        enough = 1 if self._scan.complete else MAX_BATCH
        if queue := next((queue for queue, ids in self._unread.items() if len(ids) >= enough), None):
            yield from self._check(queue, self._unread[queue])
        elif not self._scan.complete:
            yield from self._read_keys(self._scan)
        elif self._keys and not self._keys.complete:
            yield from self._keys.next_batch()
        else:
            self.complete, self.total = True, self.searched

    def _begin(self) -> Operation[None]:
        store = self._store
        if self._names is None:
            overview = yield from queues.overview(store, memory=False)
            infos = overview.queues
            if overview.shards_down:
                which = ", ".join(overview.unreachable) if overview.has_all_names else "any"
                down = ", ".join(overview.shards_down)
                self._left_out.append(f"queues on Redis at {down}, which does not answer ({which or 'none'})")
        else:
            infos = yield from queues.stats(store, self._names, memory=False)
            self._left_out.append(f"queues other than {', '.join(self._names)}")
        self._left_out += [f"{part}s, which format_{part} hides" for part in self._hidden]
        names, self.total = [info.queue for info in infos], sum(info.size for info in infos)
        # These need no scan, so they are shown at once.
        self.by_id = yield from listing.find(store, self._typed, names)
        for task in self.by_id:
            self._add(task.queue, task.id.encode(), "id", _BY_ID)
        if "payload" not in self._hidden:
            self._keys = KeySearch(store, names, self._typed, None, self._keep)
        self._scan = KeyScan(store, names, "t:*")

    def _read_keys(self, scan: KeyScan) -> Operation[None]:
        for queue, keys in (yield from scan.next_page()).items():
            self._unread.setdefault(queue, []).extend(key[2:] for key in keys if key.startswith(b"t:"))

    def _check(self, queue: str, ids: list[bytes]) -> Operation[None]:
        base = self._store.queue_key(queue)
        taken, *matches = yield from self._store.call(_FIND, base, self._request, ids[:MAX_BATCH])
        del ids[:taken]
        self.searched += taken
        self.total = max(self.total, self.searched)
        for id, part, closeness in matches:
            self._add(queue, id, text(part), closeness)
        if len(self._best) > 2 * self._keep:
            self._best = dict(self._closest())

    def _add(self, queue: str, id: bytes, part: str, closeness: int) -> None:
        # A scan may return a key twice. Hashes take less memory than a million ids.
        self._counted.add(hash((queue, id)))
        self._best.setdefault((queue, id), (closeness, part))

    def _closest(self) -> list[tuple[tuple[str, bytes], tuple[int, str]]]:
        return nsmallest(self._keep, self._best.items(), key=lambda item: item[1][0])

    def findings(self) -> Operation[Findings]:
        """The closest matches so far, as they are now."""
        by_queue: dict[str, dict[bytes, tuple[int, str]]] = {}
        for (queue, id), how in self._closest():
            by_queue.setdefault(queue, {})[id] = how
        ranked = []
        for queue, found in by_queue.items():
            for task in (yield from listing.by_ids(self._store, queue, None, list(found))):
                closeness, part = found.get(task.id.encode(), (_WHOLE, "id"))
                moment = task.changed_at
                rank = closeness != _BY_ID, max(closeness, _WORD), -moment.timestamp() if moment else 0
                ranked.append((rank, Match(task, part, closeness <= _WORDS_APART)))
        matches = [match for _, match in sorted(ranked, key=lambda each: each[0])]
        keys, left_out = self._keys, [*self._left_out, *_ALWAYS_LEFT_OUT]
        key_count = keys.count if keys else 0
        return Findings(matches, self.count, keys.keys if keys else [], key_count, self.searched, left_out)
