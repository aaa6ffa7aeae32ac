"""Write a cron spec in the plain dialect that Sentry reads, with the library cronsim."""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import groupby

from soloq.features.schedules import cron
from soloq.features.schedules.cron_fields import DAY, HOUR, MINUTE, MONTH, WEEKDAY, Field


def plain_crontab(spec: str, timing: cron.Cron) -> str:
    """In numbers, as dialects read names and steps differently. Raises ValueError if it cannot be said."""
    _, _, day, _, weekday = re.sub(" ?, ?", ",", cron.SHORTHANDS.get(spec.lower(), spec.lower())).split()
    minutes = _numbers(MINUTE, timing.minutes, star=timing.is_interval)
    if timing.is_interval and len(timing.hours) < 24 and not minutes.startswith("*"):
        # A leading star is what makes it follow real time when the clocks change. This one adds minute 0.
        minutes = f"*/60,{minutes}"
    hours, months = _numbers(HOUR, timing.hours, star=len(timing.hours) == 24), _numbers(MONTH, timing.months)
    return " ".join([minutes, hours, _days(DAY, day), months, _days(WEEKDAY, weekday)])


def _days(field: Field, text: str) -> str:
    """A leading star would make both fields have to match, so only a field that was a star gets one."""
    numbers: set[int] = set()
    special = []
    for term in text.split(","):
        if re.fullmatch(r"[*?](/0*1)?", term):
            return "*"
        if field is WEEKDAY and (match := re.fullmatch(r"(\w+?)(?:#?l|(#[1-5]))", term)):
            special.append(f"{WEEKDAY.number(match[1]) % 7}{match[2] or 'L'}")
        elif field is DAY and term in ("l", "lw"):
            special.append(term.upper())
        elif field is DAY and re.search("[lw]", term):
            raise ValueError(f"Sentry's cron has no {term.upper()}")
        else:
            numbers |= field.parse(term)
    return ",".join(filter(None, [_numbers(field, numbers, star=False), *special]))


def _numbers(field: Field, numbers: Collection[int], *, star: bool = True) -> str:
    ordered = sorted(numbers)
    step = ordered[1] - ordered[0] if len(ordered) > 1 else 0
    if step and star and ordered == list(range(field.first, field.last + 1, step)):
        return "*" if step == 1 else f"*/{step}"
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
