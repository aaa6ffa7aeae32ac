"""The screen that searches every queue and state."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Input, Static

from soloq.dash.screen import BACK, COLOURS, LiveScreen, Table, cell, error_and_payload
from soloq.dash.task import TaskScreen
from soloq.inspector.inspector import Inspector
from soloq.inspector.live_search import LiveSearch
from soloq.presentation import display
from soloq.snapshots import Findings
from soloq.store.inspection.everywhere import EverywhereSearch

_MOST_SHOWN = 100


class FindScreen(LiveScreen):
    """It searches once for each entry, since that reads every task."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [BACK]

    def __init__(self, inspector: Inspector, pace: float) -> None:
        super().__init__(inspector, pace, "Find")
        self._search: LiveSearch[EverywhereSearch] | None = None
        self._targets: list[tuple[str, str]] = []

    def body(self) -> ComposeResult:
        placeholder = "An id, or text in a payload, error, tag, fair key, group or key"
        yield Input(placeholder=placeholder, id="find", max_length=1000)
        yield Table()
        yield Static(id="hint")

    async def read(self) -> None:
        if (live := self._search) is None:
            return
        search = await self.inspector.store.arun(live.advance())
        found = await self.inspector.store.arun(search.findings())
        self._show(found)
        self.searching = not search.complete
        rest = f" so far: searched {search.searched:,} of {search.total:,}"
        if search.complete:
            self._search, rest = None, f". {display.not_searched(found)}"
        self.say("hint", Text(display.visible(display.found(found) + rest)))

    def _show(self, found: Findings) -> None:
        rows = [(*display.match_row(match), error_and_payload(match.task)) for match in found.matches]
        for key in found.keys:
            status, text = display.key_status(key), cell(display.key_text(key) or key.name, "dim")
            rows.append((key.queue, key.holder, key.type, status, "", "uniqueness key", text))
        had_rows, self._targets = bool(self._targets), [row[:2] for row in rows]
        names = display.distinct_names([name for row in rows for name in (row[0], row[2])], 24)
        cells = {
            f"{queue}\n{id}\n{place >= len(found.matches) and place}": [
                cell(names[queue]),
                cell(names[type], "bold"),
                cell(state, COLOURS.get(state, "")),
                cell(display.short_id(id), COLOURS["pending"], 24),
                cell(status),
                cell(part),
                text,
            ]
            for place, (queue, id, type, state, status, part, text) in enumerate(rows)
        }
        titles = ["Queue", "Type", "State", "Id", "Status", "Found in", "Error and payload, or key"]
        self.query_one(Table).show(list(map(cell, titles)), cells)
        if rows and not had_rows:
            self.query_one(Table).focus()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        start = partial(EverywhereSearch, self.inspector.store, event.value, None, _MOST_SHOWN)
        self._search, self._targets = LiveSearch(start) if event.value.strip() else None, []
        self.reload()

    def on_data_table_row_selected(self, event: Table.RowSelected) -> None:
        self.app.push_screen(TaskScreen(self.inspector, self.pace, *self._targets[event.cursor_row]))
