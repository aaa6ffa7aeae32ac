"""A group, as the inspector returns it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GroupInfo:
    """A group, and how many tasks wait in it."""

    group: str
    size: int
