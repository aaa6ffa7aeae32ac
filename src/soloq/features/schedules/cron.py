"""When a schedule ticks: Asynq's cron syntax, and `@every`. Moments are Unix times in milliseconds."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import TypeAlias
from zoneinfo import ZoneInfo, available_timezones

from soloq.errors import UsageError
from soloq.features.schedules import cron_fields
from soloq.model import validation
from soloq.model.durations import UNITS, duration_text, seconds_in
from soloq.store.constants import LAST_PRINTABLE_TIME

SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_UNITS = {**UNITS, "d": 86400, "w": 7 * 86400}
_UNIT_WORDS = re.compile(r"(?:sec(?:ond)?|min(?:ute)?|h(?:ou)?r|day|week)s?")
NEVER = LAST_PRINTABLE_TIME * 1000
"""The next tick of a schedule that has ended, and the end of a pause that has none."""
_HOUR_MS = 3_600_000
# The rarest date that a spec can name, such as the fifth Monday of February, comes within 40 years.
_LONGEST_GAP_DAYS = 40 * 366


@dataclass(frozen=True, slots=True)
class Every:
    """A fixed interval. It counts from 1970, so that all workers agree whenever they started."""

    period: int

    @property
    def is_frequent(self) -> bool:
        """Whether it is an interval of less than an hour."""
        return self.period < _HOUR_MS

    def after(self, moment: int) -> int:
        """The first tick after `moment`."""
        return self.latest(moment) + self.period

    def latest(self, moment: int) -> int:
        """The last tick up to and including `moment`."""
        return moment - moment % self.period

    def count(self, start: int, end: int) -> int:
        """How many ticks come after `start`, up to and including `end`."""
        return max(end // self.period - start // self.period, 0)


@dataclass(frozen=True, slots=True, eq=False)
class Cron:
    """A five-field spec in a time zone."""

    minutes: frozenset[int]
    hours: frozenset[int]
    days: tuple[cron_fields.DayTest, ...]
    months: frozenset[int]
    weekdays: tuple[cron_fields.DayTest, ...]
    either_day: bool
    is_interval: bool
    """Whether it follows real time through a change of the clocks, rather than naming times of day."""
    zone: tzinfo

    @property
    def is_frequent(self) -> bool:
        """Whether it is an interval of less than an hour."""
        return self.is_interval and len(self.minutes) > 1

    def after(self, moment: int) -> int:
        """The first tick after `moment`."""
        for ticks in self._days_from(moment, 1):
            if ticks[-1] > moment:
                return ticks[bisect_right(ticks, moment)]
        raise ValueError("no such date exists")

    def latest(self, moment: int) -> int:
        """The last tick up to and including `moment`."""
        for ticks in self._days_from(moment, -1):
            if ticks[0] <= moment:
                return ticks[bisect_right(ticks, moment) - 1]
        return 0

    def count(self, start: int, end: int) -> int:
        """How many ticks come after `start`, up to and including `end`."""
        total = 0
        for ticks in self._days_from(start, 1):
            if ticks[0] > end:
                break
            total += max(bisect_right(ticks, end) - bisect_right(ticks, start), 0)
            # Two days can share a tick when a change of the clocks pushes one over midnight.
            start = max(start, ticks[-1])
        return total

    def _days_from(self, moment: int, step: int) -> Iterator[list[int]]:
        # A change of the clocks can push a tick over midnight.
        start = datetime.fromtimestamp(moment / 1000, self.zone).toordinal() - step
        for day in map(date.fromordinal, range(start, start + step * _LONGEST_GAP_DAYS, step)):
            if day.month in self.months:
                matches = (any(test(day) for test in tests) for tests in (self.days, self.weekdays))
                if (any if self.either_day else all)(matches) and (ticks := _ticks_on(self, day)):
                    yield ticks


@dataclass(frozen=True, slots=True)
class Bounded:
    """The ticks of `timing` from `start` up to, but not including, `end`."""

    timing: Every | Cron
    start: int
    end: int

    @property
    def is_frequent(self) -> bool:
        """Whether it is an interval of less than an hour."""
        return self.timing.is_frequent

    def after(self, moment: int) -> int:
        """The first tick after `moment`, or NEVER."""
        tick = self.timing.after(max(moment, self.start - 1))
        return tick if tick < self.end else NEVER

    def latest(self, moment: int) -> int:
        """The last tick up to and including `moment`, or 0."""
        tick = self.timing.latest(min(moment, self.end - 1))
        return tick if tick >= self.start else 0

    def count(self, start: int, end: int) -> int:
        """How many ticks come after `start`, up to and including `end`."""
        return self.timing.count(max(start, self.start - 1), min(end, self.end - 1))


Timing: TypeAlias = Every | Cron | Bounded


@lru_cache(1024)
def ticks_around(timing: Timing, moment: int) -> tuple[int, int, int]:
    """The last two ticks up to `moment`, and the next. Many schedules share a spec and are due together."""
    tick = timing.latest(moment)
    return tick and timing.latest(tick - 1), tick, timing.after(moment)


@lru_cache(1024)
def _ticks_on(cron: Cron, day: date) -> list[int]:
    ticks = set()
    for hour in cron.hours:
        for minute in cron.minutes:
            wall = datetime(day.year, day.month, day.day, hour, minute, tzinfo=cron.zone)
            # These differ only when the clocks change: a repeated time has first < second, a skipped one not.
            first, second = wall.timestamp(), wall.replace(fold=1).timestamp()
            if not cron.is_interval:
                ticks.add(first)
            elif first <= second:
                ticks.update((first, second))
    return sorted(round(tick * 1000) for tick in ticks)


def zone_of(tz: object) -> tzinfo:
    """The time zone that a name or a tzinfo stands for."""
    if isinstance(tz, ZoneInfo | timezone):
        return tz
    # Other kinds of zone, such as pytz's, stand for their names.
    name = validation.name("a time zone", str(tz) if isinstance(tz, tzinfo) else tz)
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        known = _zones_by_lower_case()
    if spelled := known.get(name.strip().lower()):
        return UTC if spelled == "UTC" else ZoneInfo(spelled)
    city = "/" + name.strip().lower().replace(" ", "_")
    example = next((known[each] for each in sorted(known) if each.endswith(city)), "Europe/Paris")
    remedy = f"use an IANA name such as {example!r}" if known else "install the package tzdata"
    raise UsageError(f"unknown time zone {validation.brief(name)}: {remedy}")


@lru_cache(1)
def _zones_by_lower_case() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def split_spec(spec: object) -> tuple[str, tzinfo | None]:
    """The spec in one spelling, and the zone that its prefix names."""
    if isinstance(spec, timedelta):
        return f"@every {duration_text(validation.seconds('a schedule of @every', spec))}", None
    if not isinstance(spec, str):
        raise UsageError(
            "a schedule's spec must be a string, such as '0 3 * * *' or '@every 5m', or a timedelta, "
            f"not {validation.brief(spec)}"
        )
    words = validation.name("a schedule's spec", " ".join(spec.split())).split()
    if words[0].startswith(("CRON_TZ=", "TZ=")):
        return " ".join(words[1:]), zone_of(words[0].partition("=")[2])
    return " ".join(words), None


def _every(text: str) -> Every:
    # Only the space after a unit or before one goes, so that "1 5m" is not read as 15m.
    compact = _UNIT_WORDS.sub(lambda word: word[0][0], re.sub(r"(?<=[a-z]) | (?=[a-z])", "", text))
    if (seconds := seconds_in(compact, _UNITS)) is None:
        raise ValueError("@every takes a duration in w, d, h, m and s, such as 90s, 1h30m or 1d")
    if not 1 <= seconds <= validation.LONGEST_DURATION:
        raise ValueError("@every takes from one second to 100 years")
    return Every(round(seconds * 1000))


@lru_cache(4096)
def _cron(spec: str, zone: tzinfo) -> Cron:
    if spec.startswith("@") and spec not in SHORTHANDS:
        raise ValueError(validation.spelling_hint(spec, [*SHORTHANDS, "@every 1h"]).rstrip("."))
    words = re.sub(" ?, ?", ",", SHORTHANDS.get(spec, spec)).split()
    if len(words) != 5:
        raise ValueError("give five fields (minute, hour, day, month, weekday), or for seconds '@every 30s'")
    minute, hour, day, month, weekday = words
    hours = cron_fields.HOUR.parse(hour)
    cron = Cron(
        minutes=cron_fields.MINUTE.parse(minute),
        hours=hours,
        days=tuple(map(cron_fields.day_of_month_test, day.split(","))),
        months=cron_fields.MONTH.parse(month),
        weekdays=tuple(map(cron_fields.day_of_week_test, weekday.split(","))),
        either_day=not any(re.fullmatch(r"[*?](/0*1)?", term) for term in f"{day},{weekday}".split(",")),
        is_interval=len(hours) == 24 or minute[0] in "*?",
        zone=zone,
    )
    cron.after(0)
    return cron


@lru_cache(4096)
def parse(spec: str, zone: tzinfo) -> Every | Cron:
    """Read a spec that `split_spec` has returned. Raises UsageError with the reason."""
    try:
        if spec.lower().startswith("@every"):
            # A unit keeps its case: 1M may be meant as a month.
            return _every(spec[len("@every") :].strip())
        return _cron(spec.lower(), zone)
    except ValueError as error:
        raise UsageError(f"cannot use the schedule {spec!r}: {error}") from None
