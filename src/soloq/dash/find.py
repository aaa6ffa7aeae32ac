"""The screen that finds tasks by id, and uniqueness keys by their text."""

from __future__ import annotations

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Input, Static

from soloq.dash.screen import BACK, COLOURS, LiveScreen, Table, cell
from soloq.dash.tasks import TaskScreen
from soloq.info import TaskInfo
from soloq.inspector.inspector import Inspector
from soloq.presentation import display
from soloq.snapshots import KeyInfo

_MOST_SHOWN = 200


class FindScreen(LiveScreen):
    """It searches once for each entry, since that scans Redis."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [BACK]

    def __init__(self, inspector: Inspector, pace: float) -> None:
        super().__init__(inspector, pace, "Find")
        self._wanted = ""
        self._targets: list[tuple[str, str]] = []

    def body(self) -> ComposeResult:
        yield Input(placeholder="A task's id, whole or shortened, or the text of a uniqueness key", id="find")
        yield Table()
        yield Static(id="hint")

    async def read(self) -> None:
        if not self._wanted:
            return
        self.say("hint", cell("Searching…"))
        tasks = await self.inspector.find.aio(self._wanted)
        keys = [] if tasks else await self.inspector.search_keys.aio(self._wanted)
        self._wanted = ""
        self._show(tasks, keys[:_MOST_SHOWN])
        found = f"{display.count(len(tasks), 'task') if tasks else display.count(len(keys), 'key')} found"
        self.say("hint", cell(found + f", the first {_MOST_SHOWN} shown" * (len(keys) > _MOST_SHOWN)))

    def _show(self, tasks: list[TaskInfo], keys: list[KeyInfo]) -> None:
        self._targets = [(t.queue, t.id) for t in tasks] + [(k.queue, k.holder) for k in keys]
        rows = [(t.queue, t.type, str(t.state), t.id, display.preview(t.payload)) for t in tasks]
        rows += [
            (k.queue, k.type, display.key_status(k), k.holder, k.text or k.preview or k.name) for k in keys
        ]
        names = display.distinct_names([name for row in rows for name in row[:2]], 32)
        cells = {
            str(place): [
                cell(names[queue]),
                cell(names[type], "bold"),
                cell(state, COLOURS.get(state, "")),
                cell(display.short_id(id), COLOURS["pending"]),
                cell(text, "dim"),
            ]
            for place, (queue, type, state, id, text) in enumerate(rows)
        }
        titles = ["Queue", "Type", "State", *(("Id", "Payload") if tasks else ("Holder", "Key"))]
        self.query_one(Table).show(list(map(cell, titles)), cells)
        if rows:
            self.query_one(Table).focus()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._wanted = event.value.strip()
        self.reload()

    def on_data_table_row_selected(self, event: Table.RowSelected) -> None:
        self.app.push_screen(TaskScreen(self.inspector, self.pace, *self._targets[event.cursor_row]))
