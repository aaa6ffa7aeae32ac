"""The samples of a run, with what they were measured on, as JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Self

from benchmarks.environments import BenchError


@dataclass
class Cell:
    """One contender in one row."""

    scale: float
    samples: list[float] = field(default_factory=list)
    error: str = ""

    @property
    def median(self) -> float | None:
        """None after any failure: the rounds that went well do not make up for a lost task."""
        return median(self.samples) if self.samples and not self.error else None

    @property
    def spread(self) -> float:
        """Half the range of the samples, as a share of the median."""
        return (max(self.samples) - min(self.samples)) / 2 / abs(self.median) if self.median else 0


@dataclass
class Results:
    machine: str = ""
    date: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    rows: dict[str, dict[str, Cell]] = field(default_factory=dict)

    def cell(self, row: str, contender: str, scale: float) -> Cell:
        return self.rows.setdefault(row, {}).setdefault(contender, Cell(scale))

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def merged(cls, paths: list[Path]) -> Self:
        """Where two files hold the same contender in the same row, the later one counts."""
        results = cls()
        for path in paths:
            try:
                part = cls(**json.loads(path.read_text()))
                for row, cells in part.rows.items():
                    results.rows.setdefault(row, {}).update({n: Cell(**c) for n, c in cells.items()})
            except (OSError, ValueError, TypeError) as error:
                raise BenchError(f"{path} is not the JSON of a benchmark run: {error}") from error
            if results.machine not in ("", part.machine):
                raise BenchError(f"{path} comes from another machine or server: it does not compare.")
            results.machine, results.date = part.machine, max(results.date, part.date)
            results.versions |= part.versions
        return results
