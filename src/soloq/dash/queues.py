"""The screen of all queues."""

from __future__ import annotations

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Sparkline, Static

from soloq.dash.find import FindScreen
from soloq.dash.run_list import RunsScreen
from soloq.dash.screen import COLOURS, LiveScreen, Table, cell, figure
from soloq.dash.tasks import TasksScreen
from soloq.inspector.inspector import Inspector
from soloq.presentation import blockers, display
from soloq.presentation.recorder import SPANS, Recorder
from soloq.snapshots import QueueInfo

_TRENDS = {"size": "Size {}", "processed": "Throughput {}/s", "failed": "Failures {}/s"}
_SHORT = {"scheduled": "Sched.", "aggregating": "Aggr.", "archived": "Arch.", "completed": "Done"}
_BAR = 12
_WIDE = 125
_MOST_EXPLAINED = 4


def _bar(info: QueueInfo, largest: int) -> Text:
    bar, so_far = Text(), 0
    for state in display.STATES:
        so_far += info.count(state)
        bar.append("━" * (round(_BAR * so_far / largest) - len(bar)), COLOURS[state])
    return bar


def _blocked(infos: list[QueueInfo], names: dict[str, str]) -> list[str]:
    """A line for each of the first blocked queues, those with a fault first."""
    found = [(names[info.queue], each) for info in infos if (each := blockers.of_queue(info))]
    found.sort(key=lambda pair: not any(blocker.is_fault for blocker in pair[1]))
    lines = [f"{name}: {', '.join(blocker.label for blocker in each)}" for name, each in found]
    more = len(lines) - _MOST_EXPLAINED
    return lines[:_MOST_EXPLAINED] + ([f"and {more:,} more"] if more > 0 else [])


class QueuesScreen(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "find", "Search"),
        Binding("w", "runs", "Workflows"),
    ]

    def __init__(self, inspector: Inspector, pace: float) -> None:
        super().__init__(inspector, pace, "Queues")
        self._recorder = Recorder()
        self._opens_on: dict[str, str] = {}

    def body(self) -> ComposeResult:
        yield Horizontal(*(Sparkline(id=name) for name in _TRENDS), id="trends")
        yield Table()
        yield Static(id="why")
        yield Static(id="hint")

    async def read(self) -> None:
        overview = await self.inspector.overview.aio()
        infos = overview.queues
        self._opens_on |= {info.queue: blockers.first_state(info) for info in infos}
        self._recorder.record_all(infos)
        series = self._recorder.series(None, SPANS["5m"])
        for name, title in _TRENDS.items():
            trend = self.query_one(f"#{name}", Sparkline)
            values = [value or 0 for value in series[name]] or [0]
            width = max(trend.content_size.width, 2)
            # It scales from the least value, so a zero at the start keeps heights in proportion.
            trend.data = [0, *([0] * width + values)[1 - width :]]
            trend.border_title = title.format(display.compact(round(values[-1], 1)))
        largest, wide = max((info.size for info in infos), default=0) or 1, self.size.width >= _WIDE
        states = [state.title() if wide else _SHORT.get(state, state.title()) for state in display.STATES]
        names = display.distinct_names([info.queue for info in infos], 32)
        rows = {
            info.queue: [
                cell(names[info.queue], "bold")
                + cell(" paused" * info.paused, f"not bold {COLOURS['retry']}"),
                *(figure(display.state_count(info, state), COLOURS[state]) for state in display.STATES),
                figure(display.duration(info.latency)),
                figure(f"{info.processed:,}"),
                figure(display.percent(info.failed, info.processed)),
                _bar(info, largest),
            ]
            for info in infos
        }
        titles = [cell("Queue"), *map(figure, [*states, "Latency", "Today", "Failed"]), cell("Size")]
        self.query_one(Table).show(titles, rows)
        held = display.count(sum(info.keys_held for info in infos), "uniqueness key")
        summary = f"{display.count(len(infos), 'queue')} · {held} held"
        is_empty = not infos and not overview.shards_down
        self.say("hint", cell("No queues yet. A queue appears with its first task." if is_empty else summary))
        self.explain(blockers.partial_outage(overview), *_blocked(infos, names))

    def action_find(self) -> None:
        self.app.push_screen(FindScreen(self.inspector, self.pace))

    def action_runs(self) -> None:
        self.app.push_screen(RunsScreen(self.inspector, self.pace))

    def on_data_table_row_selected(self, event: Table.RowSelected) -> None:
        queue = str(event.row_key.value)
        self.app.push_screen(TasksScreen(self.inspector, self.pace, queue, self._opens_on[queue]))
