"""A workflow run's timeline, for the screen of its task."""

from __future__ import annotations

from rich.console import RenderableType
from rich.table import Table as Grid
from rich.text import Text

from soloq.dash.screen import COLOURS, cell
from soloq.features.workflows import presentation as runs
from soloq.features.workflows.timeline import Timeline


def timeline(run: Timeline) -> list[RenderableType]:
    grid = Grid.grid(padding=(0, 3))
    for stage in run.stages:
        step, is_fan_out = stage.steps[0], stage.size > 1
        state = runs.state_name(stage.state) if is_fan_out else runs.step_state(step)
        grid.add_row(
            cell(runs.title(stage), "bold"),
            cell(state, COLOURS[runs.TONES[stage.state]]),
            cell(runs.took(stage)),
            cell(runs.counts(stage) if is_fan_out else runs.outcome(step), "dim"),
        )
    return [Text.assemble(("\nSteps  ", "bold"), cell(runs.standing(run), "dim")), grid]
