"""Which tasks a listing, a search or a bulk action is about."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from soloq.errors import UsageError
from soloq.info import WaitReason
from soloq.model import tenancy, validation

_LONGEST_VALUE = 10_000
EXACT_FIELDS = ("type", "fair_key")
"""The fields whose outer spaces count."""


def _condition(phrase: str, help: str) -> Any:
    return field(default=None, metadata={"phrase": phrase, "help": help})


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskFilter:
    """Selects the tasks that meet all of these conditions.

    A filter with no conditions matches every task, and is falsy.

    Args:
        type: The exact type, or a prefix as in "image:*".
        tag: One of the task's tags. Tags have an index, so only the tasks with this tag are read.
        fair_key: The exact fair key.
        text: Text in the payload or in the last error, in any letter case. Secrets are left out.
        error: Text in the last error, in any letter case.
        error_like: An error that the last error equals, apart from numbers, ids and email addresses.
        waits_for: A `WaitReason`, such as "key" or "limit". Only scheduled tasks have one.
    """

    # A new field is a CLI option and a dashboard parameter at once. Match it in lua/inspect/filter.lua.
    type: str | None = _condition("of type", 'Only this task type, or those with a prefix: "image:*".')
    tag: str | None = _condition("with the tag", "Only tasks with this tag.")
    fair_key: str | None = _condition("with the fair key", "Only tasks with exactly this fair key.")
    text: str | None = _condition("containing", "Only tasks with this text in the payload or the error.")
    error: str | None = _condition("whose error contains", "Only tasks with this text in the error.")
    error_like: str | None = _condition("with an error like", "Only tasks of this error group.")
    waits_for: str | None = _condition(
        "waiting for their", f"Only scheduled tasks that wait for this: {', '.join(WaitReason)}."
    )

    def __post_init__(self) -> None:
        if self.fair_key is not None and not isinstance(self.fair_key, str):
            # An int or a UUID stands for its text, as it does in an enqueue.
            object.__setattr__(self, "fair_key", tenancy.fair_key(self.fair_key))
        for name, value in self.conditions().items():
            if not _is_text(value):
                raise UsageError(
                    f"{name} must be valid text that is not empty, not {validation.brief(value)}"
                )
            if len(value) > _LONGEST_VALUE:
                raise UsageError(f"{name} is longer than {_LONGEST_VALUE:,} characters: give a part of it")
        if self.waits_for not in (None, *WaitReason):
            raise UsageError(
                f"waits_for must be one of {', '.join(WaitReason)}, not {validation.brief(self.waits_for)}"
            )

    def __bool__(self) -> bool:
        return bool(self.conditions())

    @property
    def spans_states(self) -> bool:
        """Whether it has a tag or a fair key, with which a listing or an action needs no state."""
        return bool(self.tag or self.fair_key)

    @classmethod
    def from_input(cls, typed: Mapping[str, Any]) -> Self:
        """The filter that a person typed. Other names, blank values and outer spaces are ignored.

        A type or a fair key keeps its spaces, which may be part of it: see `looser`.
        """
        given = {name: typed[name] for name in FILTER_FIELDS if (typed.get(name) or "").strip()}
        return cls(
            **{name: value if name in EXACT_FIELDS else value.strip() for name, value in given.items()}
        )

    def conditions(self) -> dict[str, str]:
        """The fields that are set, by name."""
        return {name: value for name in FILTER_FIELDS if (value := getattr(self, name)) is not None}

    def looser(self) -> Self | None:
        """What was probably meant if nothing matches: the type without outer spaces, and then as a prefix."""
        # An error group's type was not typed.
        if self.type is None or self.error_like or not (trimmed := self.type.strip()):
            return None
        if trimmed != self.type:
            return replace(self, type=trimmed)
        return None if trimmed.endswith("*") else replace(self, type=f"{trimmed}*")


FILTER_FIELDS: dict[str, Mapping[str, str]] = {each.name: each.metadata for each in fields(TaskFilter)}
"""Each field's `help`, and the `phrase` that puts its value in a sentence."""
ALL_TASKS = TaskFilter()


def _is_text(value: object) -> bool:
    try:
        return isinstance(value, str) and bool(value.encode())
    except UnicodeEncodeError:
        return False
