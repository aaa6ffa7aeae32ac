"""Count, list and search runs. Each queue has a sorted set of runs for each list, scored by time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import product
from typing import Literal, NamedTuple, TypeAlias

from soloq.errors import UsageError
from soloq.features.workflows.timeline import Watcher
from soloq.info import TaskInfo
from soloq.model import validation
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import Page
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.inspection import listing
from soloq.store.inspection.filters import filter_request
from soloq.store.operations.reading import text
from soloq.store.script import Script
from soloq.store.store import Store

RunList: TypeAlias = Literal["live", "held", "failed", "undo_failed", "completed", "all"]
LISTS = "live", "held", "failed", "undo_failed", "completed"
DISJOINT = "live", "failed", "completed"
"""Each run is in one of these. A held run is also live, and one whose undo failed is also failed."""
_SEARCH = Script("workflows/search_runs", writes=False)
_STEP_ID = re.compile("([0-9a-f]{16})-([0-9]{1,9})")
_RUNS_SEARCHED = 2000


class Period(NamedTuple):
    """In milliseconds, with both ends included."""

    oldest: int = 0
    newest: int = 2**46


ANY_TIME = Period()


def period_of(since: datetime | None, until: datetime | None) -> Period:
    oldest = ANY_TIME.oldest if since is None else round(1000 * validation.timestamp("since", since))
    newest = ANY_TIME.newest if until is None else round(1000 * validation.timestamp("until", until))
    if oldest > newest:
        raise UsageError("since is later than until, so no run can match: swap them")
    return Period(oldest, newest)


class Listed(NamedTuple):
    at: int
    queue: str
    id: bytes


def _sources(queues: Iterable[str], which: str) -> list[tuple[str, str]]:
    return list(product(queues, DISJOINT if which == "all" else [which]))


def _sizes(store: Store, sources: Sequence[tuple[str, str]], period: Period) -> Operation[list[int]]:
    return store.scatter([("ZCOUNT", store.queue_key(q, f"runs:{name}"), *period) for q, name in sources])


def counts(
    store: Store, queues: Sequence[str], period: Period = ANY_TIME
) -> Operation[dict[str, dict[str, int]]]:
    sizes = iter((yield from _sizes(store, list(product(queues, LISTS)), period)))
    found = {queue: {which: next(sizes) for which in LISTS} for queue in queues}
    return {queue: its for queue, its in found.items() if any(its.values())}


def newest(
    store: Store, queues: Sequence[str], which: str, start: int, size: int, period: Period = ANY_TIME
) -> Operation[Page[Listed]]:
    """A page of the queues' lists, merged by time."""
    sources = _sources(queues, which)
    sizes = yield from _sizes(store, sources, period)
    sources, total = [source for source, its in zip(sources, sizes, strict=True) if its], sum(sizes)
    # For a far page, find its time by bisection, so as not to read all the runs before it.
    low, high, skipped = *period, 0
    while start - skipped > MAX_BATCH and low < high:
        middle = (low + high) // 2
        newer = sum((yield from _sizes(store, sources, Period(middle + 1, period.newest))))
        low, high, skipped = (low, middle, newer) if newer <= start else (middle + 1, high, skipped)
    first, window = start - skipped, (high, period.oldest, "WITHSCORES", "LIMIT", 0, start - skipped + size)
    pages = yield from store.scatter(
        [("ZREVRANGEBYSCORE", store.queue_key(queue, f"runs:{name}"), *window) for queue, name in sources]
    )
    found = [
        Listed(int(score), queue, id)
        for (queue, _), page in zip(sources, pages, strict=True)
        for id, score in zip(page[::2], page[1::2], strict=True)
    ]
    stop = start + size
    return Page(sorted(found, reverse=True)[first:][:size], total, stop if stop < total else None)


def described(store: Store, page: Page[Listed]) -> Operation[Page[TaskInfo]]:
    """The runs as they are now. Those that have gone are left out."""
    found: dict[tuple[str, str], TaskInfo] = {}
    for queue in {run.queue for run in page}:
        infos = yield from listing.by_ids(store, queue, None, [run.id for run in page if run.queue == queue])
        found |= {(queue, info.id): info for info in infos}
    items = [info for run in page if (info := found.pop((run.queue, text(run.id)), None))]
    return Page(items, page.total, page.next_cursor)


def creator(store: Store, queues: Sequence[str], task_id: str) -> Operation[Watcher | None]:
    """A step's id starts with its run's token. No index leads from that to the run, so it is searched for."""
    if not (step := _STEP_ID.fullmatch(task_id)):
        return None
    found, left = (yield from counts(store, queues)), _RUNS_SEARCHED
    for which, queue in product(("failed", "live", "completed"), found):
        if size := min(found[queue][which], MAX_BATCH, left):
            left -= size
            ids = yield from store.command("ZREVRANGE", store.queue_key(queue, f"runs:{which}"), 0, size - 1)
            tokens = yield from store.scatter(
                [("HGET", store.queue_key(queue, f"t:{text(id)}"), "run") for id in ids]
            )
            if step[1].encode() in tokens:
                return Watcher(queue, text(ids[tokens.index(step[1].encode())]), int(step[2]))
    return None


class RunSearch:
    """Call `next_batch` until it is `complete`. It remembers the newest `keep` matches."""

    def __init__(
        self, store: Store, queues: Sequence[str], which: str, where: TaskFilter, period: Period, keep: int
    ) -> None:
        self._store, self._filter, self._period, self._keep = store, filter_request(where) or {}, period, keep
        self._sources = _sources(queues, which)
        self._resume_at: list[tuple[bytes, int]] = []
        self._last_found: set[Listed] = set()
        self.matches: list[Listed] = []
        self.count = self.searched = self.total = 0
        self.complete = False

    def next_batch(self) -> Operation[None]:
        """Check the next few hundred runs."""
        if not self.total:
            sizes = yield from _sizes(self._store, self._sources, self._period)
            self._sources = [source for source, size in zip(self._sources, sizes, strict=True) if size]
            self.total = sum(sizes)
        if self._sources:
            yield from self._search(*self._sources[0])
        self.complete = not self._sources

    def _search(self, queue: str, which: str) -> Operation[None]:
        request, ids = {"list": which, "filter": self._filter, **self._period._asdict()}, []
        for id, score in self._resume_at:
            request["newest"], ids = score, [id]
        looked_at, found, *self._resume_at = yield from self._store.call(
            _SEARCH, self._store.queue_key(queue), request, ids
        )
        self.searched += looked_at
        self.total = max(self.total, self.searched)
        # Runs of one millisecond may be read twice. See lua/search_runs.lua.
        new = {Listed(score, queue, id) for id, score in found} - self._last_found
        self._last_found = {run for run in self._last_found | new if run.at <= request["newest"]}
        self.count += len(new)
        self.matches += new
        if len(self.matches) > 2 * self._keep:
            self.matches = sorted(self.matches, reverse=True)[: self._keep]
        if not self._resume_at:
            del self._sources[0]
            self._last_found.clear()

    def page(self, start: int, size: int) -> Operation[Page[TaskInfo]]:
        """Some of the matches so far, newest first."""
        stop = start + size
        chosen = sorted(self.matches, reverse=True)[start:stop]
        return described(self._store, Page(chosen, self.count, stop if stop < self.count else None))
