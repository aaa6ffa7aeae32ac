"""The screen of one queue's tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Static

from soloq import presentation
from soloq.dash.screen import COLOURS, LiveScreen, Table, cell, error_and_payload, figure
from soloq.dash.task import TaskScreen
from soloq.info import TaskInfo, TaskState, WaitReason
from soloq.inspector.inspector import Inspector
from soloq.inspector.live_search import MATCHES_KEPT, LiveSearch
from soloq.inspector.search import FAILED_STATES
from soloq.model.task_filter import ALL_TASKS, FILTER_FIELDS, TaskFilter
from soloq.presentation import blockers, display
from soloq.presentation.actions import conditions
from soloq.snapshots import ErrorGroup, QueueInfo
from soloq.store.inspection.search import TaskSearch

_PAGE = 50
_Standing = Callable[[TaskInfo], str]


class _Listing(NamedTuple):
    titles: list[Text]
    rows: dict[str, list[Text]]
    total: int
    note: str = ""


class TasksScreen(LiveScreen):
    """Aggregating tasks are reached through the list of their groups."""

    AUTO_FOCUS = "Table"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,backspace", "back", "Back"),
        Binding("left,h", "turn(-1)", "State", key_display="←→", priority=True),
        Binding("right,l", "turn(1)", show=False, priority=True),
        Binding("n", "next", "Next"),
        Binding("p", "previous", "Previous"),
        Binding("slash", "filter('type')", "Type"),
        Binding("t", "filter('tag')", "Tag"),
        Binding("F", "filter('fair_key')", "Fair key"),
        Binding("s", "filter('text')", "Search"),
        Binding("w", "waiting", "Waits for"),
        Binding("e", "by_error", "By error"),
        Binding("c", "clear", "Clear"),
    ]

    def __init__(self, inspector: Inspector, pace: float, queue: str, state: str = "pending") -> None:
        super().__init__(inspector, pace, "Queues", queue)
        self._queue = queue
        self._state = state
        self._group: str | None = None
        self._where = ALL_TASKS
        self._editing = "type"
        self._by_error = False
        self._error_groups: dict[str, ErrorGroup] = {}
        self._search: LiveSearch[TaskSearch] | None = None
        self._start = self._total = 0

    def body(self) -> ComposeResult:
        yield Static(id="states")
        yield Input(max_length=1000)
        yield Table()
        yield Static(id="why")
        yield Static(id="hint")

    @property
    def _lists_groups(self) -> bool:
        return self._state == "aggregating" and self._group is None and not self._where

    @property
    def _lists_errors(self) -> bool:
        return self._by_error and self._state in FAILED_STATES

    async def read(self) -> None:
        info = await self.inspector.queue_info.aio(self._queue)
        standing = partial(blockers.standing, info=info, servers=await self.inspector.servers_of.aio(info))
        if self._lists_groups:
            listing = await self._read_groups()
        elif self._where or self._lists_errors:
            listing = await self._read_matches(standing)
        else:
            page = await self.inspector.tasks.aio(
                self._queue, self._state, group=self._group, size=_PAGE, cursor=self._start
            )
            listing = _task_listing(page.items, standing, page.total or 0)
        self.query_one(Table).show(listing.titles, listing.rows)
        self.say("states", self._tabs(info))
        start, total = self._start, listing.total
        self._total = total
        none = "No groups" if self._lists_groups else f"No {self._state} tasks"
        said = [
            f"{start + 1:,} to {min(start + _PAGE, total):,} of {total:,}" if total > start else none,
            self._group and f"group {self._group}",
            listing.note,
            info.paused and "paused",
            self._state == "archived" and info.dropped and f"dropped {display.archive_drops(info)}",
            f"latency {display.duration(info.latency)}",
            info.memory_usage and f"about {display.byte_size(info.memory_usage)}",
        ]
        self.say("hint", cell(" · ".join(str(part) for part in said if part)))
        largest = await self.inspector.fair_keys.aio(self._queue, 5) if self._state == "pending" else []
        self.explain(display.fair_keys(largest), *(blocker.text for blocker in blockers.of_queue(info)))

    async def _read_groups(self) -> _Listing:
        groups = await self.inspector.groups.aio(self._queue, limit=presentation.GROUPS_LISTED)
        rows = {g.group: [cell(g.group), figure(f"{g.size:,}")] for g in groups[self._start :][:_PAGE]}
        return _Listing([cell("Group"), figure("Tasks")], rows, len(groups))

    async def _read_matches(self, standing: _Standing) -> _Listing:
        store = self.inspector.store
        if self._search is None:
            place = store, self._queue, TaskState(self._state), self._group, self._where
            self._search = LiveSearch(
                partial(TaskSearch, *place, keep=MATCHES_KEPT, by_error=self._lists_errors)
            )
        search = await store.arun(self._search.advance())
        self.searching = not search.complete
        note = f"{display.count(search.count, 'task')}{conditions(search.where)}"
        note += "" if search.complete else f" so far: searched {search.searched:,} of {search.total:,}"
        if not self._lists_errors:
            page = await store.arun(search.page(self._start, _PAGE))
            return _task_listing(page.items, standing, len(search.ids), note)
        groups = search.error_groups
        self._error_groups = {f"{g.type}\n{g.error}": g for g in groups[self._start :][:_PAGE]}
        types = display.distinct_names([g.type for g in self._error_groups.values()], 32)
        rows = {key: _error_row(group, types[group.type]) for key, group in self._error_groups.items()}
        titles = [figure("Tasks"), cell("Type"), cell("Last failure"), cell("Error")]
        return _Listing(titles, rows, len(groups), note)

    def _tabs(self, info: QueueInfo) -> Text:
        # Spaces that do not break keep each tab in one piece on a narrow terminal.
        return Text(" ").join(
            Text(
                f" {state.title()} {display.state_count(info, state)} ".replace(" ", "\N{NO-BREAK SPACE}"),
                f"bold reverse {COLOURS[state]}" if state == self._state else COLOURS[state],
            )
            for state in display.STATES
        )

    def _start_over(self) -> None:
        self._search = None
        self._go_to(0)

    def _go_to(self, start: int) -> None:
        self._start = start
        self.query_one(Table).clear()
        self.reload()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "turn" or not isinstance(self.focused, Input)

    def action_turn(self, step: int) -> None:
        self._state = display.STATES[(display.STATES.index(self._state) + step) % len(display.STATES)]
        self._group = None
        self._start_over()

    def action_next(self) -> None:
        if self._start + _PAGE < self._total:
            self._go_to(self._start + _PAGE)

    def action_previous(self) -> None:
        self._go_to(max(self._start - _PAGE, 0))

    def action_by_error(self) -> None:
        self._by_error = not self._lists_errors
        self._where = replace(self._where, error_like=None)
        if self._state not in FAILED_STATES:
            self._state, self._group = "archived", None
        self._start_over()

    def action_waiting(self) -> None:
        """Go through the reasons for waiting, and then back to all scheduled tasks."""
        reasons = [None, *map(str, WaitReason)]
        following = reasons[(reasons.index(self._where.waits_for) + 1) % len(reasons)]
        self._where, self._state, self._group = replace(self._where, waits_for=following), "scheduled", None
        self._start_over()

    def action_clear(self) -> None:
        self._where = ALL_TASKS
        self._start_over()

    def action_filter(self, field: str) -> None:
        self._editing = field
        self.query_one(Input).value = self._where.conditions().get(field, "")
        self.query_one(Input).placeholder = f"{FILTER_FIELDS[field]['help']} Empty shows all."
        self.query_one(Input).display = True
        self.query_one(Input).focus()

    def action_back(self) -> None:
        if self.query_one(Input).display:
            self._close_filter()
        elif self._group is not None:
            self._group = None
            self._start_over()
        else:
            self.app.pop_screen()

    def _close_filter(self) -> None:
        self.query_one(Input).display = False
        self.query_one(Table).focus()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._where = TaskFilter.from_input(self._where.conditions() | {self._editing: event.value})
        self._close_filter()
        self._start_over()

    def on_data_table_row_selected(self, event: Table.RowSelected) -> None:
        chosen = str(event.row_key.value)
        if self._lists_groups:
            self._group = chosen
            self._start_over()
        elif self._lists_errors:
            group = self._error_groups[chosen]
            self._where = replace(self._where, type=group.type, error_like=group.error)
            self._by_error = False
            self._start_over()
        else:
            self.app.push_screen(TaskScreen(self.inspector, self.pace, self._queue, chosen))


def _task_listing(tasks: list[TaskInfo], standing: _Standing, total: int, note: str = "") -> _Listing:
    titles = [cell("Id"), cell("Type"), cell("Status"), figure("Retries"), cell("Error and payload")]
    types = display.distinct_names([task.type for task in tasks], 32)
    ids = display.distinct_names([display.short_id(task.id) for task in tasks], 24)
    rows = {
        task.id: _row(task, ids[display.short_id(task.id)], types[task.type], standing(task))
        for task in tasks
    }
    return _Listing(titles, rows, total, note)


def _error_row(group: ErrorGroup, type: str) -> list[Text]:
    when = display.relative(group.last_failed_at) if group.last_failed_at else ""
    return [
        figure(f"{group.count:,}"),
        cell(type, "bold"),
        cell(when),
        cell(group.error, COLOURS["archived"]),
    ]


def _row(task: TaskInfo, id: str, type: str, status: str) -> list[Text]:
    return [
        cell(id, COLOURS["pending"]),
        cell(type, "bold"),
        cell(status),
        figure(f"{task.retried}/{task.max_retry}"),
        error_and_payload(task),
    ]
