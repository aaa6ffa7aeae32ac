"""Policies as people type them, and the types of options."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import click

from soloq.errors import UsageError
from soloq.model.durations import NUMBER
from soloq.model.typed_input import duration as duration
from soloq.model.typed_input import moment as moment
from soloq.model.unique import Unique
from soloq.model.validation import brief

_POLICIES: dict[str, tuple[Callable[..., Unique], range]] = {
    "true": (Unique, range(1)),
    "once_per": (Unique.once_per, range(1, 2)),
    "latest": (Unique.latest, range(2)),
    "debounce": (Unique.debounce, range(1, 3)),
    "serial": (Unique.serial, range(1)),
}
POLICY_HELP = "a duration, true, once_per:PERIOD, latest[:MIN_INTERVAL], debounce:QUIET[:AT_MOST] or serial"


def uniqueness(text: str, by: list[str] | None = None, key: str | None = None) -> Unique | float:
    name, *periods = text.split(":")
    if name in _POLICIES and len(periods) in _POLICIES[name][1]:
        return _POLICIES[name][0](*map(duration, periods), by=by, key=key)
    if not re.match(NUMBER, text):
        raise UsageError(f"unique must be {POLICY_HELP}, not {brief(text)}")
    if by is not None or key is not None:
        raise UsageError("a timed lock is always on the whole payload: drop by and key, or use a policy")
    return duration(text)


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value)
        except UsageError as error:
            self.fail(str(error), param, ctx)


DURATION = Parsed("duration", duration)
TIME = Parsed("time", moment)
