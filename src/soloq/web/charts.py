"""Charts. Templates draw them as SVG, in a box of 100 by 100 that stretches to fit."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache

from soloq.inspector.inspector import Inspector
from soloq.presentation import display
from soloq.snapshots import QueueInfo

Values = Sequence[float | None]
"""None is a gap."""


@dataclass(frozen=True, slots=True)
class Trace:
    name: str
    line: str
    area: str


@dataclass(frozen=True, slots=True)
class Chart:
    traces: list[Trace]
    levels: list[str]
    """The labels of the top, middle and bottom of the scale."""
    readings: str
    """JSON for the tooltip: the traces' names, then for each point its place, label and values."""


def lines(
    places: Sequence[float],
    labels: Sequence[str | float],
    series: Mapping[str, Values],
    unit: Callable[[float], str] = display.compact,
) -> Chart:
    """`places` run from 0 to 100. A label that is a number is a Unix time."""
    top = _top(series, unit)
    traces = []
    for name, values in series.items():
        runs: list[list[tuple[float, float]]] = [[]]
        for x, value in zip(places, values, strict=True):
            if value is None:
                runs.append([])
            else:
                runs[-1].append((x, 100 - 100 * value / top))
        line = area = ""
        for run in filter(None, runs):
            points = " ".join(f"{x:.1f},{y:.1f}" for x, y in run)
            line += f"M{points}h0"
            area += f"M{run[0][0]:.1f},100 {points}V100z"
        traces.append(Trace(name, line, area))
    return Chart(traces, _levels(top, unit), _readings(places, labels, series, unit))


def bars(labels: Sequence[str], series: Mapping[str, Sequence[int]]) -> Chart:
    """One bar for each label, with the series stacked from the bottom up."""
    top = _top({"sum": [sum(stack) for stack in zip(*series.values(), strict=True)]}, display.compact)
    step = 100 / len(labels)
    width = min(step * 0.7, 7)
    places = [step * (index + 0.5) for index in range(len(labels))]
    floors, traces = [100.0] * len(labels), []
    for name, values in series.items():
        area = ""
        for index, value in enumerate(values):
            if height := 100 * value / top:
                area += f"M{places[index] - width / 2:.2f},{floors[index]:.2f}"
                area += f"v-{height:.2f}h{width:.2f}v{height:.2f}z"
                floors[index] -= height
        traces.append(Trace(name, "", area))
    return Chart(traces, _levels(top, display.compact), _readings(places, labels, series, "{:,.0f}".format))


def _top(series: Mapping[str, Values], unit: Callable[[float], str]) -> float:
    """A round number at or above every value, whose half is round too."""
    highest = max((value or 0 for values in series.values() for value in values), default=0)
    sizes = (86400, 3600, 60) if unit is display.duration else ()
    size = next((size for size in sizes if highest > size), 1)
    highest = max(highest / size, 1.01)
    magnitude = 10.0 ** math.floor(math.log10(highest))
    steps = (2, 4, 6, 8, 10) if magnitude == 1 else (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)
    return size * next(step * magnitude for step in steps if step * magnitude >= highest)


def _levels(top: float, unit: Callable[[float], str]) -> list[str]:
    return [unit(top), unit(top / 2), "0"]


def _readings(
    places: Sequence[float],
    labels: Sequence[str | float],
    series: Mapping[str, Values],
    unit: Callable[[float], str],
) -> str:
    points = [
        [round(x, 1), label, *map(unit, values)]
        for x, label, *values in zip(places, labels, *series.values(), strict=True)
        if None not in values
    ]
    return json.dumps([list(series), *points], separators=(",", ":"))


class History:
    """Attempts by day, from the counters that workers keep in Redis."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        # Past days do not change, and reading them is most of an overview's cost.
        self._past = lru_cache(maxsize=16)(self._read_past)

    def chart(self, infos: Sequence[QueueInfo], days: int) -> Chart:
        today, minute = infos[0].timestamp.date(), int(time.monotonic() / 60)
        sums = self._past(tuple(info.queue for info in infos), days, today, minute) | {
            today: (sum(info.processed for info in infos), sum(info.failed for info in infos))
        }
        return bars(
            [f"{day:%b} {day.day}" for day in sums],
            {
                "succeeded": [max(processed - failed, 0) for processed, failed in sums.values()],
                "failed": [failed for _, failed in sums.values()],
            },
        )

    def _read_past(
        self, queues: tuple[str, ...], days: int, today: date, _minute: int
    ) -> dict[date, tuple[int, int]]:
        histories = self._inspector.histories(queues, days).values()
        return {
            day[0].date: (sum(each.processed for each in day), sum(each.failed for each in day))
            for day in reversed(list(zip(*histories, strict=True)))
            if day[0].date < today
        }
