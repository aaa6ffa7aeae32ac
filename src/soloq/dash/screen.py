"""What the screens share: reading at a steady pace, and tables that keep their place."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.css.query import NoMatches
from textual.screen import Screen
from textual.widgets import DataTable, Footer, Static

from soloq.errors import SoloqError, StoreError
from soloq.info import TaskInfo
from soloq.inspector.inspector import Inspector
from soloq.presentation import display

COLOURS = {
    "active": "#7dcfff",
    "pending": "#9d97ff",
    "scheduled": "#d895f5",
    "retry": "#e0af68",
    "aggregating": "#4fd0da",
    "archived": "#f7768e",
    "completed": "#9ece6a",
}
BACK = Binding("escape,backspace", "app.pop_screen", "Back")


def cell(text: str, style: str = "", most: int = 200) -> Text:
    """Textual would read a plain string as markup."""
    return Text(display.one_line(text, most), style, no_wrap=True)


def figure(text: str, style: str = "") -> Text:
    return Text(text, "dim" if text in ("0", "0s", "0%") else style, justify="right")


def error_and_payload(task: TaskInfo) -> Text:
    error = display.last_error(task)
    lead = cell(f"{error}  ", COLOURS["archived"], 60) if error and task.state != "completed" else Text()
    return Text.assemble(lead, cell(display.preview(task.payload), "dim"))


class Table(DataTable[Text]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "select_cursor", "Open"),
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="renderable")

    def show(self, titles: Sequence[Text], rows: Mapping[str, Sequence[Text]]) -> None:
        """Replace the content. The cursor stays with its row, or where that row was."""
        before, place, x, y = self.ordered_rows, self.cursor_row, self.scroll_x, self.scroll_y
        chosen = str(before[place].key.value) if before else ""
        self.clear(columns=True)
        widths = [
            max(text.cell_len for text in column) for column in zip(titles, *rows.values(), strict=True)
        ]
        # The last column takes the room that is left, less the cells' padding and a scroll bar.
        widths[-1] = max(self.screen.size.width - sum(widths[:-1]) - 2 * len(widths) - 1, titles[-1].cell_len)
        for title, width in zip(titles, widths, strict=True):
            self.add_column(title, width=width)
        for key, row in rows.items():
            row[-1].truncate(widths[-1], overflow="ellipsis")
            self.add_row(*row, key=key)
        self.move_cursor(row=list(rows).index(chosen) if chosen in rows else place, scroll=False)
        self.scroll_to(x, y, animate=False, immediate=True)


class LiveScreen(Screen[None]):
    def __init__(self, inspector: Inspector, pace: float, *trail: str) -> None:
        super().__init__()
        self.inspector = inspector
        self.pace = pace
        self._trail = trail
        self.searching = False

    def body(self) -> ComposeResult:
        raise NotImplementedError

    async def read(self) -> None:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        steps = [cell(f" › {display.cut_middle(step, 48)}") for step in self._trail]  # noqa: RUF001
        yield Static(
            Text.assemble(("soloq", "bold"), *steps, cell(f"   {self.inspector.name}", "dim")), id="trail"
        )
        yield Static(id="problem")
        yield from self.body()
        yield Footer()

    def on_screen_resume(self) -> None:
        self.reload()

    def on_screen_suspend(self) -> None:
        self.workers.cancel_node(self)

    def say(self, id: str, text: Text) -> None:
        self.query_one(f"#{id}", Static).update(text)

    def explain(self, *lines: str) -> None:
        """Say why nothing is happening, in the screen's `#why`. Empty lines are left out."""
        self.say("why", Text("\n".join(display.one_line(line, 600) for line in lines if line)))
        self.query_one("#why").display = any(lines)

    @work(exclusive=True)
    async def reload(self) -> None:
        """Read now, and then at the pace. A `read` that sets `searching` is repeated at once."""
        while True:
            problem, self.searching = "", False
            try:
                await self.read()
            except StoreError as error:
                problem = display.outage(error)
            except SoloqError as error:
                problem = display.sentence(error)
            except NoMatches:
                if self.app.is_running:
                    raise
            if not self.app.is_running:
                # On the way out, the widgets go before this worker is cancelled.
                return
            self.say("problem", Text(display.visible(problem)))
            self.query_one("#problem").display = bool(problem)
            await asyncio.sleep(0 if self.searching else self.pace)
