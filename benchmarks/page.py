"""The rows that the benchmarks page shows, and how its marked parts are filled from results."""

import re
from pathlib import Path

from benchmarks import chart
from benchmarks.environments import BenchError, catalog
from benchmarks.report import Line, figure, lines, number, table
from benchmarks.results import Results
from benchmarks.rows import GO, NODE, PYTHON

LEAD = "compare.drain-def-10-1ms"
FEATURES = "plain unique once-per debounce serial-line fair tag result failing limit"
SHOWN = {
    LEAD: " ".join(catalog()),
    "compare.drain-10-1ms": "asynq blitzq ardiq mayu mayu-nogil",
    "compare.drain-5ms-1ms": "dramatiq mayu-nogil",
    "compare.enqueue-sync-1ms": "asynq dramatiq mayu",
    "compare.drain-def-10": "asynq blitzq mayu mayu-nogil",
    "compare.drain-100": "asynq bullmq blitzq ardiq mayu-nogil",
    "compare.idle-p50": "asynq blitzq mayu-nogil",
    "workflows.chains": "bullmq",
    "workflows.fan-out": "bullmq",
    **{f"features.{name}-drain": "" for name in FEATURES.split()},
}
"""A row, with those that are measured along with it, and its rivals. All take the first row, and the
fastest take the others, so that three rounds need only a few minutes."""


def publish(results: Results, page: Path) -> None:
    picture = page.with_suffix(".svg")
    parts = {
        "chart": f"![Tasks a second for each queue; the tables below hold the figures]({picture.name})",
        "lead": lead(results),
        "compare": comparison(results),
        "behind": behind(results) or "None among the rows measured.",
        "features": features(results),
        "setup": setup(results),
    }
    text = page.read_text()
    for name, part in parts.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        if not (found := re.search(f"{opening}.*{closing}", text, re.DOTALL)):
            raise BenchError(f"{page} has lost its {opening} and {closing} marks.")
        text = text.replace(found[0], f"{opening}\n\n{compact(part) or 'Not measured.'}\n\n{closing}")
    picture.write_text(chart.draw(results))
    page.write_text(text)


def compact(markdown: str) -> str:
    """Without the padding that lines up columns in a terminal, a new figure changes only its own line."""
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}\|", " |", markdown))


def _compared(results: Results) -> list[Line]:
    """Over a network first."""
    shown = [line for line in lines(results) if line.row.suite in ("compare", "workflows")]
    return sorted(shown, key=lambda line: not line.row.id.endswith("-1ms"))


def lead(results: Results) -> str:
    body = [
        [chart.NAMES_SHOWN.get(name, name), figure(line.cells[name]), line.against(name) * (name != "soloq")]
        for line in lines(results)
        if line.row.id == LEAD
        for name in line.medians
    ]
    return table(["Queue", "Tasks a second", "soloq's ratio"], body)


def comparison(results: Results) -> str:
    body = [
        [
            f"{line.label} ({line.row.unit})",
            *(figure(line.cells.get(name)) for name in ("soloq", GO, NODE)),
            f"{figure(line.cells.get(line.best_python))} {line.best_python}".strip(),
            line.against(PYTHON),
        ]
        for line in _compared(results)
    ]
    return table(["Work", "soloq", "Go Asynq", "BullMQ", "Best other Python", "Ratio to it"], body)


def behind(results: Results) -> str:
    body = [
        [f"{line.label} ({line.row.unit})", number(line.medians["soloq"]), ", ".join(line.rivals_ahead)]
        for line in _compared(results)
        if line.rivals_ahead
    ]
    return table(["Work", "soloq", "Better"], body)


def features(results: Results) -> str:
    body, shown = [], [line for line in lines(results, "features") if "soloq" in line.medians]
    for enqueue, drain in zip(shown[::2], shown[1::2], strict=True):
        share = drain.advantage(shown[1].row)
        figures = figure(enqueue.cells["soloq"]), figure(drain.cells["soloq"]), f"{share:.0%}"
        body.append([drain.label.replace(": drain", ""), *figures])
    return table(["Feature", "Enqueued a second", "Drained a second", "Share of the first drain"], body)


def setup(results: Results) -> str:
    body = [
        [name, results.versions[name], contender.settings]
        for name, contender in catalog().items()
        if name in results.versions
    ]
    rounds = max(len(cell.samples) for cells in results.rows.values() for cell in cells.values())
    where = f"Measured on {results.date} in {rounds} round{'s' * (rounds != 1)}, on {results.machine}."
    return f"{where}\n\n{table(['Queue', 'Version', 'Settings'], body)}"
