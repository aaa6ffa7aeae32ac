"""The screen of the workflow runs in all queues."""

from __future__ import annotations

from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from soloq.dash.screen import BACK, COLOURS, LiveScreen, Table, cell, figure
from soloq.dash.task import TaskScreen
from soloq.features.workflows import presentation as runs
from soloq.features.workflows import run_lists
from soloq.features.workflows.rows import Row, rows
from soloq.inspector.inspector import Inspector
from soloq.presentation import display

_PAGE = 50


class RunsScreen(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        BACK,
        Binding("left,h", "turn(-1)", "List", key_display="←→", priority=True),
        Binding("right,l", "turn(1)", show=False, priority=True),
        Binding("n", "page(1)", "Next"),
        Binding("p", "page(-1)", "Previous"),
    ]

    def __init__(self, inspector: Inspector, pace: float) -> None:
        super().__init__(inspector, pace, "Workflows")
        self._which: Any = "live"
        self._page = 1

    def body(self) -> ComposeResult:
        yield Static(id="states")
        yield Table()
        yield Static(id="hint")

    async def read(self) -> None:
        counts, store = (await self.inspector.run_counts.aio()).values(), self.inspector.store
        totals = {name: sum(its[name] for its in counts) for name in run_lists.LISTS}
        pages = max(-(-totals[self._which] // _PAGE), 1)
        self._page = min(max(self._page, 1), pages)
        found = await self.inspector.runs.aio(None, self._which, page=self._page, size=_PAGE)
        shown = {
            f"{row.task.queue}\n{row.task.id}": _cells(row)
            for row in await store.arun(rows(store, found.items))
        }
        titles = [
            *map(cell, ("Id", "Workflow", "Queue")),
            figure("Steps"),
            *map(cell, ("Status", "Error or payload")),
        ]
        self.query_one(Table).show(titles, shown)
        tabs = [
            (f" {runs.LISTS[name]} {n:,} ", "bold reverse" * (name == self._which))
            for name, n in totals.items()
        ]
        self.say("states", Text.assemble(*tabs))
        self.say("hint", cell(f"Page {self._page:,} of {pages:,}" if shown else f"No {self._which} runs."))

    def action_turn(self, step: int) -> None:
        lists = run_lists.LISTS
        self._which, self._page = lists[(lists.index(self._which) + step) % len(lists)], 1
        self.reload()

    def action_page(self, step: int) -> None:
        self._page += step
        self.reload()

    def on_data_table_row_selected(self, event: Table.RowSelected) -> None:
        queue, _, id = str(event.row_key.value).partition("\n")
        self.app.push_screen(TaskScreen(self.inspector, self.pace, queue, id))


def _cells(row: Row) -> list[Text]:
    task = row.task
    error = runs.error_line(display.last_error(task)) if task.state in ("archived", "retry") else ""
    return [
        cell(display.short_id(task.id), COLOURS["pending"]),
        cell(display.cut_middle(task.type, 32), "bold"),
        cell(display.cut_middle(task.queue, 20)),
        figure(runs.progress(task)),
        cell(row.standing, most=60),
        cell(error, COLOURS["archived"]) if error else cell(display.preview(task.payload), "dim"),
    ]
