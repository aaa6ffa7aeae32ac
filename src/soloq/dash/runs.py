"""A workflow run's timeline, for the screen of its task."""

from __future__ import annotations

from rich.console import RenderableType
from rich.table import Table as Grid
from rich.text import Text

from soloq.dash.screen import COLOURS, cell
from soloq.features.workflows import presentation as runs
from soloq.features.workflows.timeline import Timeline
from soloq.presentation import display

STAGES_SHOWN = 100
_SIGNALS_SHOWN = 5


def timeline(run: Timeline) -> list[RenderableType]:
    grid = Grid.grid(padding=(0, 3))
    for stage in run.stages:
        state, tone, outcome = runs.summary(stage)
        grid.add_row(
            Text.assemble(
                cell(runs.title(stage), "bold"), *(cell(f" ({m})", "dim") for m in runs.stage_marks(stage))
            ),
            cell(state, COLOURS[tone]),
            cell(runs.took(stage)),
            cell(outcome, "dim"),
        )
    aside = [f"Set aside: signal {runs.set_aside(signal)}" for signal in run.set_aside[-_SIGNALS_SHOWN:]]
    warnings = filter(None, [runs.advice(run), *runs.stalls(run), *aside])
    notes = [Text(display.one_line(sentence, 600), COLOURS["retry"]) for sentence in warnings]
    if run.restarts:
        notes.append(cell(f"It has restarted {display.count(run.restarts, 'time')}", "dim"))
    if run.earlier_stages:
        notes.append(cell(f"{display.count(run.earlier_stages, 'earlier stage')} not shown", "dim"))
    return [Text("\nSteps", "bold"), *notes, grid]
