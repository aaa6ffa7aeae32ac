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


def timeline(run: Timeline) -> list[RenderableType]:
    grid = Grid.grid(padding=(0, 3))
    for stage in run.stages:
        state, tone, outcome = runs.summary(stage)
        grid.add_row(
            cell(runs.title(stage), "bold"),
            cell(state, COLOURS[tone]),
            cell(runs.took(stage)),
            cell(outcome, "dim"),
        )
    notes = [cell(sentence, COLOURS["retry"], 600) for sentence in runs.stalls(run)]
    if run.earlier_stages:
        notes.append(cell(f"{display.count(run.earlier_stages, 'earlier stage')} not shown", "dim"))
    return [Text.assemble(("\nSteps  ", "bold"), cell(runs.standing(run), "dim")), *notes, grid]
