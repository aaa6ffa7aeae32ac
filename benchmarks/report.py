"""Judges results against their targets, and lays them out as Markdown tables."""

from dataclasses import dataclass
from math import inf

from benchmarks.environments import BEFORE
from benchmarks.results import Cell, Results
from benchmarks.rows import GO, NODE, PYTHON, Row, Times, Under
from benchmarks.suites import ROWS


def number(value: float) -> str:
    """Three significant digits, which is more than the noise allows."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def figure(cell: Cell | None) -> str:
    if cell is None:
        return ""
    if cell.median is None:
        return "failed"
    return number(cell.median) + (f" ±{cell.spread:.0%}" if len(cell.samples) > 1 else "")


@dataclass
class Line:
    """A row with its results."""

    row: Row
    results: Results

    @property
    def cells(self) -> dict[str, Cell]:
        return self.results.rows.get(self.row.id, {})

    @property
    def medians(self) -> dict[str, float]:
        """The best first."""
        known = [(name, cell.median) for name, cell in self.cells.items() if cell.median is not None]
        return dict(sorted(known, key=lambda pair: pair[1], reverse=self.row.higher_is_better))

    @property
    def label(self) -> str:
        scales = sorted({cell.scale for cell in self.cells.values()} - {1})
        return self.row.label + "".join(f" (scale {scale:g})" for scale in scales)

    @property
    def best_python(self) -> str:
        return next((name for name in self.medians if name not in ("soloq", GO, NODE)), "")

    def advantage(self, baseline: str | Row) -> float | None:
        """How many times as good as the baseline soloq is."""
        ours = self.medians.get("soloq")
        if isinstance(baseline, Row):
            theirs = Line(baseline, self.results).medians.get("soloq")
        else:
            theirs = self.medians.get(self.best_python if baseline == PYTHON else baseline)
        if ours is None or theirs is None:
            return None
        more, less = (ours, theirs) if self.row.higher_is_better else (theirs, ours)
        return 1 if more == less else more / less if less > 0 else inf

    def meets(self, target: Times | Under) -> bool | None:
        if "soloq" not in self.medians:
            return False if "soloq" in self.cells else None
        if isinstance(target, Under):
            return self.medians["soloq"] <= target.limit
        advantage = self.advantage(target.baseline)
        return None if advantage is None else advantage >= target.factor

    def verdict(self, target: Times | Under) -> str:
        outcome = {True: "met", False: "**missed**", None: "not compared"}[self.meets(target)]
        if isinstance(target, Under):
            return f"at most {number(target.limit)}: {outcome}"
        if isinstance(target.baseline, str):
            rival = {GO: "Go", NODE: "BullMQ", PYTHON: "Python"}[target.baseline]
            return f"{number(target.factor)}x {rival}: {outcome}"
        advantage = self.advantage(target.baseline)
        cost = f"{number(1 / advantage)}x " if advantage else ""
        return f"{cost}the cost of `{target.baseline.id}`, at most {number(1 / target.factor)}x: {outcome}"

    @property
    def verdicts(self) -> str:
        return "; ".join(map(self.verdict, self.row.targets))

    def against(self, baseline: str) -> str:
        advantage = self.advantage(baseline)
        return "" if advantage in (None, 0, inf) else f"{number(advantage)}x"

    @property
    def rivals_ahead(self) -> list[str]:
        ahead = [name for name in self.medians if "soloq" in self.medians and self.advantage(name) < 1]
        return [f"{name} ({number(self.medians[name])})" for name in ahead]


def lines(results: Results, suite: str = "") -> list[Line]:
    return [Line(row, results) for row in ROWS if row.id in results.rows and suite in ("", row.suite)]


def table(head: list[str], body: list[list[str]]) -> str:
    if not body:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in (head, rule, *body))


def _beside_rivals(shown: list[Line]) -> str:
    rivals = list(dict.fromkeys(name for line in shown for name in line.cells if name != "soloq"))
    body = [
        [
            f"`{line.row.id}`",
            line.label,
            line.row.unit,
            *(figure(line.cells.get(name)) for name in ("soloq", *rivals)),
            line.verdicts,
        ]
        for line in shown
    ]
    return table(["Row", "Work", "Unit", "soloq", *rivals, "Target"], body)


def suite_table(results: Results, suite: str) -> str:
    if suite == "workflows":
        return _beside_rivals(lines(results, suite))
    if suite != "compare":
        body = [
            [f"`{line.row.id}`", line.label, line.row.unit, figure(line.cells["soloq"]), line.verdicts]
            for line in lines(results, suite)
        ]
        return table(["Row", "Work", "Unit", "soloq", "Target"], body)
    head = [
        "Work",
        "Unit",
        "soloq",
        "Go Asynq",
        "Ratio",
        "BullMQ",
        "Ratio",
        "Best other Python",
        "Ratio",
        "Target",
    ]
    body = [
        [
            line.label,
            line.row.unit,
            figure(line.cells.get("soloq")),
            figure(line.cells.get(GO)),
            line.against(GO),
            figure(line.cells.get(NODE)),
            line.against(NODE),
            f"{figure(line.cells.get(line.best_python))} {line.best_python}".strip(),
            line.against(PYTHON),
            line.verdicts,
        ]
        for line in lines(results, suite)
    ]
    return table(head, body)


def rivals_table(results: Results) -> str:
    names = [name for name in results.versions if name not in ("soloq", GO, NODE)]
    body = [
        [line.label, line.row.unit, *(figure(line.cells.get(name)) for name in names)]
        for line in lines(results, "compare")
        if line.cells.keys() & names
    ]
    return table(["Work", "Unit", *names], body)


def changes_table(results: Results) -> str:
    body = [
        [
            f"`{line.row.id}`",
            line.row.unit,
            *map(figure, map(line.cells.get, (BEFORE, "soloq"))),
            line.against(BEFORE),
        ]
        for line in lines(results)
    ]
    return table(["Row", "Unit", "Before", "Now", "Times as good"], body)


def failures(results: Results) -> list[str]:
    return [
        f"{row} failed for {name}: {cell.error.splitlines()[0]}"
        for row, cells in results.rows.items()
        for name, cell in cells.items()
        if cell.error
    ]


def summary(results: Results) -> str:
    if BEFORE in results.versions:
        return "\n\n".join(filter(None, [changes_table(results), "\n".join(failures(results))]))
    suites = [suite_table(results, suite) for suite in dict.fromkeys(row.suite for row in ROWS)]
    return "\n\n".join(filter(None, [rivals_table(results), *suites, "\n".join(failures(results))]))
