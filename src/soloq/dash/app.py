"""The terminal app, which starts at the list of queues."""

from __future__ import annotations

from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from soloq.dash.queues import QueuesScreen
from soloq.inspector.inspector import Inspector


class Dash(App[None]):
    CSS_PATH = "dash.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, inspector: Inspector, refresh: float = 2) -> None:
        super().__init__()
        self._inspector = inspector
        self._pace = refresh

    def on_mount(self) -> None:
        self.theme = "tokyo-night"
        self.push_screen(QueuesScreen(self._inspector, self._pace))
