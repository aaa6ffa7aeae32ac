"""The inspector's methods that search all of a state, or all keys, and so take a while."""

from __future__ import annotations

from collections.abc import Iterable

from soloq.errors import UsageError
from soloq.info import TaskInfo, TaskState
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import ErrorGroup, FairKeyInfo, Findings, KeyInfo, OnProgress, Page
from soloq.store.connection.operation import Operation
from soloq.store.inspection import listing, tenants
from soloq.store.inspection.everywhere import EverywhereSearch
from soloq.store.inspection.key_search import KeySearch
from soloq.store.inspection.search import TaskSearch

FAILED_STATES = ("retry", "archived")
"""The states whose tasks can be grouped by error."""


class SearchMethods(Scoped):
    """Searches work in small batches, so that Redis can serve other clients meanwhile."""

    @operation
    def search_all(
        self,
        text: str,
        names: Iterable[str] | None = None,
        *,
        limit: int = 100,
        progress: OnProgress | None = None,
    ) -> Operation[Findings]:
        """Find a text in every queue and state, in any letter case. It reads every task once.

        It looks in ids, types, payloads, results, errors, tags, fair keys, groups, the steps of runs, and
        uniqueness keys.

        Args:
            text: Such as an order's number, or an id as it was pasted: in quotes, capitals or shortened.
                Several words may stand apart in a task, unless they are in quotes.
            names: The queues to search. By default, all.
            limit: The most tasks, and the most keys, to return. Exact matches come first.
            progress: Called after each batch with the number of tasks checked, and the total.
        """
        limit = validation.count("limit", limit, least=1, most=checks.LARGEST_PAGE)
        chosen = None if names is None else (yield from self._chosen(names))
        search = EverywhereSearch(self.store, checks.name("text", text), chosen, limit)
        yield from search.finish(progress)
        return (yield from search.findings())

    @operation
    def search(
        self,
        queue: str,
        state: TaskState | str | None,
        where: TaskFilter,
        *,
        group: str | None = None,
        page: int = 1,
        size: int = 30,
        progress: OnProgress | None = None,
    ) -> Operation[Page[TaskInfo]]:
        """Search all tasks in a state, and return one page of the matches. `total` counts them all.

        Args:
            queue: The queue's name.
            state: The tasks' state. If the filter has a tag or a fair key, None means any state.
            where: The filter. If it has a tag, only the tasks with that tag are read.
            group: Only the aggregating tasks of this group.
            page: The page's number, from 1.
            size: The most tasks on a page.
            progress: Called after each batch with the number of tasks checked, and the total.
        """
        where = checks.task_filter(where)
        state = checks.state_or_any(state, group, where)
        start = checks.page_start(page, size, None)
        search = TaskSearch(
            self.store, (yield from self._known(queue)), state, group, where, keep=start + size
        )
        yield from search.finish(progress)
        return (yield from search.page(start, size))

    @operation
    def count(
        self,
        queue: str,
        state: TaskState | str | None = None,
        where: TaskFilter | None = None,
        *,
        group: str | None = None,
        tag: str | None = None,
        progress: OnProgress | None = None,
    ) -> Operation[int]:
        """Count the tasks in a state, or those that match.

        Without a filter it reads no task, and with only a tag it does not read a backlog. With only a fair
        key it reads one field of each task, except of those that wait for their turn.

        The arguments are as for `search`. `tag=` is short for a filter with that tag, and needs no state.
        """
        where = checks.task_filter(where, tag=tag)
        state = checks.state_or_any(state, group, where)
        queue = yield from self._known(queue)
        if not where:
            return sum((yield from listing.places(self.store, queue, state, group)).values())
        return (yield from TaskSearch(self.store, queue, state, group, where).finish(progress)).count

    @operation
    def fair_keys(self, queue: str, limit: int = 10) -> Operation[list[FairKeyInfo]]:
        """The fair keys with the most pending or blocked tasks, and their longest waits.

        It does not read each task, so a key that has less than a 500th of them may be missed.

        Args:
            queue: The queue's name.
            limit: How many keys to return, up to 100.
        """
        limit = validation.count("limit", limit, least=1, most=100)
        return (yield from tenants.largest(self.store, (yield from self._known(queue)), limit))

    @operation
    def error_groups(
        self,
        queue: str,
        state: TaskState | str,
        where: TaskFilter | None = None,
        *,
        progress: OnProgress | None = None,
    ) -> Operation[list[ErrorGroup]]:
        """Count failed tasks by type and error. The group with the latest failure comes first.

        Args:
            queue: The queue's name.
            state: "retry" or "archived".
            where: Only tasks that match this filter.
            progress: Called after each batch with the number of tasks checked, and the total.
        """
        state, where = checks.state(state, None), checks.task_filter(where)
        if state not in FAILED_STATES:
            raise UsageError(
                f"{state} tasks are not grouped by error. Choose from: {', '.join(FAILED_STATES)}."
            )
        search = TaskSearch(self.store, (yield from self._known(queue)), state, None, where, by_error=True)
        return (yield from search.finish(progress)).error_groups

    @operation
    def search_keys(
        self, text: str | None = None, names: Iterable[str] | None = None, *, type: str | None = None
    ) -> Operation[list[KeyInfo]]:
        """Find uniqueness keys that are held, cooling or under a timed lock.

        Args:
            text: Text in the key or in its holder's payload, in any letter case. By default, all keys match.
            names: The queues to search. By default, all.
            type: Only this task type, or a prefix as in "image:*".
        """
        text, type = checks.optional_name("text", text), checks.optional_name("type", type)
        search = KeySearch(self.store, (yield from self._chosen(names)), text, type)
        return (yield from search.finish()).keys
