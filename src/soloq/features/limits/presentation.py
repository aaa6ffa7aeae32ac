"""Words for limits, shared by the command line and the dashboard."""

from __future__ import annotations

from soloq.features.limits.values import LimitInfo, LimitValueInfo
from soloq.presentation import display


def concurrency_use(row: LimitInfo | LimitValueInfo) -> str:
    """As in "3 of 5". Empty if concurrency is not limited."""
    return _use(row, row.running, row.concurrent)


def rate_use(row: LimitInfo | LimitValueInfo, per: float) -> str:
    """As in "40 of 100 per 1m". Empty if the rate is not limited."""
    return _use(row, row.rate_used, row.rate, f" per {display.duration(per)}")


def _use(row: LimitInfo | LimitValueInfo, used: int, allowed: int | None, period: str = "") -> str:
    if allowed is None:
        return ""
    if isinstance(row, LimitInfo) and row.by:
        return f"{used:,} ({allowed:,}{period} each)"
    return f"{used:,} of {allowed:,}{period}"


def limit_status(row: LimitInfo | LimitValueInfo, limit: LimitInfo) -> list[str]:
    """What operators and handlers have done to a limit and its values, or to one value of `limit`."""
    said = ["limit paused"] if limit.paused and row is not limit else []
    if row.paused:
        said.append(f"paused, resumes {display.relative(row.paused_until)}" if row.paused_until else "paused")
    if row.overridden:
        said.append("overridden")
    for word in "paused", "overridden":
        if isinstance(row, LimitInfo) and (count := sum(getattr(value, word) for value in row.values)):
            said.append(f"{display.count(count, 'value')} {word}")
    return said
