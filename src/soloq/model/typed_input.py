"""Numbers, durations and times as people type them, in a command or a form."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime

from soloq.errors import UsageError
from soloq.model.durations import NUMBER, UNITS, seconds_in
from soloq.model.validation import brief, spelling_hint

_UNITS = {**UNITS, "d": 86400}
# A separator counts only before three digits: in much of the world, 1,5 is one and a half.
_WHOLE_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,30}|[1-9][0-9]{0,2}(?:[,_ ][0-9]{3}){1,9})")


def whole_number(text: str) -> int:
    """Takes 1500 and 1,500."""
    if not _WHOLE_NUMBER.fullmatch(text.strip()):
        raise UsageError(f"{brief(text)} is not a whole number: write it like 15 or 1,500")
    return int(re.sub("[,_ ]", "", text))


def choice(text: str, choices: Sequence[str]) -> str:
    """`text`, if it is one of the choices."""
    if text not in choices:
        raise UsageError(f"{brief(text)} is not a choice. {spelling_hint(text[:80], choices)}")
    return text


def flag(text: str) -> bool:
    """Takes what a checkbox, a template or a script sends."""
    yes, no = ("1", "true", "on", "yes"), ("0", "false", "off", "no")
    return choice(text.lower(), yes + no) in yes


def duration(text: str) -> float:
    """Seconds, from Go's spelling or from a bare number."""
    if re.fullmatch(NUMBER, text):
        return float(text)
    if (seconds := seconds_in(text, _UNITS)) is None:
        raise UsageError(f"{brief(text)} is not a duration: write it like 90, 1.5s, 10m, 1h30m or 7d")
    return seconds


def moment(text: str) -> datetime:
    """A time in RFC 3339."""
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        raise UsageError(f"{brief(text)} is not a time: write it like 2030-01-31T09:00:00Z") from None
    if parsed.tzinfo is None:
        raise UsageError(f"{brief(text)} has no time zone: end it with Z, or an offset such as +02:00")
    return parsed
