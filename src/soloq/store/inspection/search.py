"""Search a whole state in small batches: count the tasks that match, and group them by error."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from soloq.info import TaskInfo, TaskState
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import ErrorGroup, Page
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.inspection import given, listing, queues
from soloq.store.inspection.batches import BatchedSearch
from soloq.store.inspection.filters import filter_request
from soloq.store.messages import as_datetime
from soloq.store.operations.reading import text
from soloq.store.script import Script
from soloq.store.store import Store

_SEARCH = Script("inspect/search", writes=False)
_COUNT_TAG = Script("inspect/count_tag", writes=False)


class TaskSearch(BatchedSearch):
    """It checks every task that stays in the state.

    keep: how many of the matches' ids to remember, for `page`.
    by_error: also sort the matches into `error_groups`.
    by_index: with a tag, go through its tasks, and not through those of the state.
    """

    def __init__(
        self,
        store: Store,
        queue: str,
        state: TaskState | None,
        group: str | None,
        where: TaskFilter,
        *,
        keep: int = 0,
        by_error: bool = False,
        by_index: bool = True,
    ) -> None:
        self._store, self._queue, self._state, self._group = store, queue, state, group
        self._keep, self._by_error, self._by_index = keep, by_error, by_index
        # The archive is walked from its oldest task, and listed from its newest.
        self._newest_first = state is TaskState.ARCHIVED
        self.where, self._filter = where, filter_request(where)
        self.count = 0
        self.ids: list[bytes] = []
        self._errors: dict[tuple[bytes, bytes], ErrorGroup] = {}
        self._may_count_by_index = self._by_index and where.conditions().keys() == {"tag"}
        self._places_left: list[tuple[TaskState | None, str | None]] | None = None
        self._cursor: list[bytes] = []

    def next_batch(self) -> Operation[None]:
        """Check the next few hundred tasks."""
        if self._places_left is None:
            tag = self.where.tag if self._by_index else None
            sizes = yield from listing.places(self._store, self._queue, self._state, self._group, tag)
            self._places_left, self.total = list(reversed(sizes)), sum(sizes.values())
        needs_tasks = (
            self._by_error or self._group or len(self.ids) < self._keep or (self._newest_first and self._keep)
        )
        if self._may_count_by_index and not needs_tasks:
            self._may_count_by_index = False
            if (count := (yield from self._count_by_index())) is not None:
                self.count, self.searched, self._places_left = max(count, len(self.ids)), self.total, []
        if self._places_left:
            yield from self._search(self._places_left)
        self.complete = not self._places_left

    def _count_by_index(self) -> Operation[int | None]:
        """How many tasks have the tag, if there is a quicker way to tell than reading them.

        Those in the queue's largest state are the ones that are in no other, so a backlog is never read.
        """
        store, queue = self._store, self._queue
        tagged: int | None = yield from store.call(_COUNT_TAG, store.queue_key(queue), self._filter)
        if tagged is None or self._state is None:
            return tagged
        (info,) = yield from queues.stats(store, [queue], memory=False)
        is_largest = self._state is max(TaskState, key=info.count)
        scanned = [state for state in TaskState if (state is self._state) != is_largest and info.count(state)]
        if sum(map(info.count, scanned)) >= tagged - self.searched:
            return None
        found = 0
        for state in scanned:
            search = TaskSearch(store, queue, state, None, self.where, by_index=False)
            found += (yield from search.finish()).count
        return max(0, tagged - found) if is_largest else found

    def _search(self, places_left: list[tuple[TaskState | None, str | None]]) -> Operation[None]:
        state, group = places_left[-1]
        request = given(
            state=state and state.value,
            group=group,
            filter=self._filter,
            keep=MAX_BATCH if self._newest_first and self._keep else self._keep - len(self.ids),
            by_error=self._by_error,
            unindexed=not self._by_index,
        )
        base = self._store.queue_key(self._queue)
        reply = yield from self._store.call(_SEARCH, base, request, self._cursor)
        cursor, searched, count, ids, errors = reply
        self.searched += searched
        self.total = max(self.total, self.searched)
        self.count += count
        if self._newest_first:
            self.ids[:0] = reversed(ids)
            del self.ids[self._keep :]
        else:
            self.ids += ids
        for row in errors:
            self._add_errors(*row)
        self._cursor = [cursor] if cursor else []
        if not cursor:
            places_left.pop()

    def _add_errors(self, type: bytes, pattern: bytes, count: int, failed_at: Any, id: bytes) -> None:
        group = ErrorGroup(text(type), text(pattern), count, as_datetime(failed_at), text(id))
        if known := self._errors.get((type, pattern)):
            group = replace(max(group, known, key=_recency), count=known.count + count)
        self._errors[type, pattern] = group

    @property
    def error_groups(self) -> list[ErrorGroup]:
        """The group with the latest failure first."""
        return sorted(self._errors.values(), key=lambda group: (_recency(group), group.count), reverse=True)

    def page(self, start: int, size: int) -> Operation[Page[TaskInfo]]:
        """Some of the kept matches, as they are now. Those that have left the state are left out."""
        ids = list(dict.fromkeys(self.ids[start : start + size]))
        tasks = yield from listing.by_ids(self._store, self._queue, self._state, ids)
        return Page(tasks, self.count, start + size if start + size < self.count else None)


def _recency(group: ErrorGroup) -> float:
    return group.last_failed_at.timestamp() if group.last_failed_at else 0
