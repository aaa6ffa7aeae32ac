"""A limit as the inspector returns it, the names of the values of its by=, and the bounds of its numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from hashlib import md5

import msgspec

from soloq.model import canonical, secrets

ALL_VALUES = "*"
"""In place of a digest, it stands for the whole limit."""
HIGHEST_RATE = 1_000_000
"""Redis keeps the time of each start for one period."""
HIGHEST_BUDGET = 2_000_000_000
"""The highest rate of a limit with costs, where one start uses many units."""
_LONGEST_LABEL = 200


@dataclass(frozen=True, slots=True)
class LimitValueInfo:
    """One value of a limit's `by=`, with the numbers that apply to it."""

    label: str
    """The value as text: a string as it is, and anything else as JSON. It is cut at 200 characters."""
    digest: str
    """Its name in Redis's keys."""
    concurrent: int | None
    rate: int | None
    running: int
    """Attempts that hold a permit. Only a limit with `concurrent` counts them."""
    rate_used: int
    """The starts of the last period, or their total cost."""
    waiting: int
    """Tasks in line. One that was cancelled or deleted counts until the line reaches it."""
    paused: bool
    """Whether this value has a pause of its own, whether or not the whole limit is paused."""
    paused_until: datetime | None
    """None if it is not paused, or is paused until an operator resumes it."""
    overridden: bool
    """Whether an operator has set its numbers."""


@dataclass(frozen=True, slots=True)
class LimitInfo:
    """A limit. Its counts are totals over its values, and mean the same as in `LimitValueInfo`."""

    name: str
    by: tuple[str, ...]
    concurrent: int | None
    """With `by`, this and `rate` apply to each value that has no numbers of its own."""
    rate: int | None
    per: float
    declared_concurrent: int | None
    """This and `declared_rate` are the numbers in the code, which an operator may have overridden."""
    declared_rate: int | None
    running: int
    rate_used: int
    waiting: int
    paused: bool
    paused_until: datetime | None
    overridden: bool
    values: list[LimitValueInfo]
    """Those that are in use, paused or overridden, with the most waiters first. Empty without `by`."""


@dataclass(frozen=True, slots=True)
class LimitWaiter:
    """A task that waits in a limit's line."""

    limit: str
    value: str
    """The label of its value of `by=`. Empty if the limit has none."""
    queue: str
    task_id: str


def digest_and_label(values: Sequence[object]) -> tuple[str, str]:
    """The name of these values in Redis's keys, and the text that people see. Equal values share both."""
    encode = partial(canonical.encode, by_class=False)
    marked = secrets.marking(encode, list(values))
    encoded = encode(list(values)) if secrets.MARK in marked else marked
    text = secrets.concealed(encoded.decode(), marked)
    if len(values) == 1:
        text = text[1:-1]
        if text.startswith('"') and parse_label(bare := msgspec.json.decode(text)) == bare != "":
            text = bare if bare.isprintable() else text
    label = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."
    return md5(encoded, usedforsecurity=False).hexdigest(), label


def parse_label(label: str) -> object:
    """The value that a label stands for: JSON, or else the text itself."""
    try:
        return msgspec.json.decode(label)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return label
