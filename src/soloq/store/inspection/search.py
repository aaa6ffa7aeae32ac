"""Search a whole state in small batches: count the tasks that match, and group them by error."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from soloq.info import TaskInfo, TaskState
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import ErrorGroup, Page
from soloq.store.connection.operation import Operation
from soloq.store.inspection import given, listing
from soloq.store.inspection.filters import filter_request
from soloq.store.messages import as_datetime
from soloq.store.operations.reading import text
from soloq.store.script import Script
from soloq.store.store import Store

_SEARCH = Script("inspect/search", writes=False)


class TaskSearch:
    """Call `next_batch` until it is `complete`. It checks every task that stays in the state.

    keep: how many of the matches' ids to remember, for `page`.
    by_error: also sort the matches into `error_groups`.
    loosen: if nothing matches, search again with `TaskFilter.looser`. `where` is the filter in use.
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
        loosen: bool = False,
    ) -> None:
        self._store, self._queue, self._state, self._group = store, queue, state, group
        self._keep, self._by_error, self._loosen = keep, by_error, loosen
        self._start(where)

    def _start(self, where: TaskFilter) -> None:
        self.where, self._filter = where, filter_request(where)
        self.complete = False
        self.count = self.searched = self.total = 0
        self.ids: list[bytes] = []
        self._errors: dict[tuple[bytes, bytes], ErrorGroup] = {}
        self._groups_left: list[str | None] | None = None
        self._cursor: list[bytes] = []

    def next_batch(self) -> Operation[None]:
        """Check the next few hundred tasks."""
        if self._groups_left is None:
            sizes = yield from listing.sizes(
                self._store, self._queue, self._state, self._group, self.where.tag
            )
            self._groups_left, self.total = list(reversed(sizes)), sum(sizes.values())
        if self._groups_left:
            yield from self._search(self._groups_left)
        if self._groups_left:
            return
        if self._loosen and self.total and not self.count and (looser := self.where.looser()):
            self._start(looser)
        else:
            self.complete = True

    def _search(self, groups_left: list[str | None]) -> Operation[None]:
        request = given(
            state=self._state and self._state.value,
            group=groups_left[-1],
            filter=self._filter,
            keep=self._keep - len(self.ids),
            by_error=self._by_error,
        )
        base = self._store.queue_key(self._queue)
        cursor, searched, count, ids, errors = yield from self._store.call(
            _SEARCH, base, request, self._cursor
        )
        self.searched += searched
        self.total = max(self.total, self.searched)
        self.count += count
        self.ids += ids
        for row in errors:
            self._add_errors(*row)
        self._cursor = [cursor] if cursor else []
        if not cursor:
            groups_left.pop()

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
