"""The screen of one task."""

from __future__ import annotations

from typing import ClassVar

from rich.console import Group, RenderableType
from rich.highlighter import JSONHighlighter
from rich.table import Table as Grid
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from soloq.dash import runs
from soloq.dash.screen import BACK, COLOURS, LiveScreen, cell
from soloq.errors import TaskNotFoundError
from soloq.features.streams import presentation as stream_text
from soloq.features.streams import store as streams
from soloq.features.workflows.presentation import RUN_TONES, run_ids, run_state, standing
from soloq.inspector.inspector import Inspector
from soloq.presentation import blockers, display

_EVENTS_READ = 500
_STREAM_LINES = 8


class TaskScreen(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [BACK]

    def __init__(self, inspector: Inspector, pace: float, queue: str, id: str) -> None:
        super().__init__(inspector, pace, "Queues", queue, id)
        self._queue, self._task_id = queue, id

    def body(self) -> ComposeResult:
        yield Static(id="why")
        yield VerticalScroll(Static(id="detail"))
        yield Static(id="stream")

    async def read(self) -> None:
        try:
            await self._show()
        except TaskNotFoundError:
            self.explain(f"This task has ended. {display.NO_RECORD}")
        # A stream outlives its task.
        await self._show_stream()

    async def _show_stream(self) -> None:
        store = self.inspector.store
        page = await store.arun(streams.read(store, self._queue, self._task_id, None, last=_EVENTS_READ))
        rows = stream_text.rows(page)[-_STREAM_LINES:]
        lines: list[Text] = []
        for event, text in rows:
            emitter = f" of step {event.task_id}" * (event.task_id != page.id)
            row = Text.assemble(cell(f"{event.kind}{emitter}  ", "dim"), text)
            lines += row.wrap(self.app.console, self.size.width - 4)
        self.say("stream", Text("\n").join([Text("Stream", "bold"), *lines[-_STREAM_LINES:]]))
        # Every task that has ended has an "end", though it emitted nothing.
        self.query_one("#stream").display = any(event.kind != "end" for event, _ in rows)

    async def _show(self) -> None:
        task = await self.inspector.task.aio(self._queue, self._task_id)
        (info,) = await self.inspector.stats.aio([self._queue], workers=True)
        servers = await self.inspector.servers_of.aio(info)
        run = None
        if await self.inspector.is_run.aio(task.queue, task.id):
            run = await self.inspector.timeline.aio(task.queue, task.id, last=runs.STAGES_SHOWN)
        # A run's timeline says better what it waits for.
        why = blockers.of_task(task, info, servers)
        self.explain(*(blocker.text for blocker in why if blocker.reason != "workflow"))
        facts = Grid.grid(padding=(0, 3))
        facts.add_column(style="dim")
        facts.add_column(overflow="fold")
        for name, value in [
            *display.facts(task, standing(run) if run else blockers.standing(task, info, servers)),
            *task.headers.items(),
        ]:
            facts.add_row(cell(name, most=30), cell(value, most=2000))
        state = run_state(run) if run else task.state
        title = Text.assemble(cell(task.type, "bold"), (f"  {state}\n", COLOURS[RUN_TONES.get(state, state)]))
        parts: list[RenderableType] = [title, facts, *(runs.timeline(run) if run else ())]
        if watchers := await self.inspector.runs_of.aio(task.queue, task.id):
            facts.add_row(cell("Step of"), cell(run_ids(watchers), most=2000))
        if task.failures:
            lines = [Text(display.failure(each), COLOURS["retry"]) for each in reversed(task.failures)]
            parts += [Text("\nFailed attempts", "bold"), *lines]
        if last_error := display.last_error(task):
            error = Text(display.visible(last_error[:4000]), COLOURS["archived"])
            parts += [Text("\nLast error", "bold"), error]
        if task.traceback:
            parts.append(Text(display.visible(task.traceback), "dim"))
        parts += _data("Payload", task.payload) + (_data("Result", task.result) if task.result else [])
        self.query_one("#detail", Static).update(Group(*parts))


def _data(title: str, data: bytes) -> list[RenderableType]:
    shown = display.render(data)
    about = f"  {shown.kind}, {display.byte_size(shown.size)}{', only the start is shown' * shown.cut}"
    text = JSONHighlighter()(shown.text) if shown.kind == "JSON" else Text(shown.text)
    return [Text.assemble((f"\n{title}", "bold"), (about, "dim")), text]
