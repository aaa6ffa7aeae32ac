"""Attempts by day, from the counters that workers keep in Redis."""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import date
from functools import lru_cache

from soloq.inspector.inspector import Inspector
from soloq.snapshots import QueueInfo
from soloq.web import charts


class History:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        # Past days do not change, and reading them is most of an overview's cost.
        self._past = lru_cache(maxsize=16)(self._read_past)

    def chart(self, infos: Sequence[QueueInfo], days: int) -> charts.Chart:
        today, minute = infos[0].timestamp.date(), int(time.monotonic() / 60)
        sums = self._past(tuple(info.queue for info in infos), days, today, minute) | {
            today: (sum(info.processed for info in infos), sum(info.failed for info in infos))
        }
        return charts.bars(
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
