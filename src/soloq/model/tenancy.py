"""The options `fair`, `fair_key`, `priority` and `tags`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, TypeAlias
from uuid import UUID

import msgspec

from soloq.errors import PayloadError, UsageError
from soloq.model import encoding, secrets, validation
from soloq.model.key_function import KeyFunction

FairKey: TypeAlias = str | int | UUID

TOP_PRIORITY = 100
LONGEST_KEY = 255
"""Of a fair key or a tag, in characters."""
MOST_TAGS = 16


def _short(what: str, text: str) -> str:
    if len(text) > LONGEST_KEY:
        raise UsageError(f"{what} has {len(text):,} characters: shorten it to {LONGEST_KEY}")
    return text


def fair_key(value: object) -> str:
    """An int or a UUID stands for its text, and a member of an enum for its value."""
    if type(value) is int:
        value = str(value)
    if type(value) is str and len(value) <= LONGEST_KEY and value.isprintable() and value.strip():
        return value
    if isinstance(value, Enum):
        return fair_key(value.value)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise UsageError(f"a fair key must be text, an int or a UUID, not {validation.brief(value)}")
    text = value if isinstance(value, str) else str(value)
    return validation.name("a fair key", _short("a fair key", text))


def priority(value: object) -> int:
    return int(validation.count("priority", value, least=-TOP_PRIORITY, most=TOP_PRIORITY))


def tag(value: object) -> str:
    return validation.visible_name("a tag", _short("a tag", value) if isinstance(value, str) else value)


def tags(value: object) -> tuple[str, ...]:
    """One tag or several, without repeats."""
    if not isinstance(value, Iterable) or isinstance(value, bytes | Mapping):
        raise UsageError(f'tags must be strings, as in tags=["customer:42"], not {validation.brief(value)}')
    found: dict[str, None] = {}
    for each in [value] if isinstance(value, str) else value:
        found[tag(each)] = None
        if len(found) > MOST_TAGS:
            raise UsageError(f"a task can have at most {MOST_TAGS} tags: put the rest in its payload")
    return tuple(found)


@lru_cache(256)
def _field_decoder(name: str) -> Callable[[bytes], Any]:
    """Reads one field of a JSON object, and skips the others."""
    holder = msgspec.defstruct("Payload", [("value", Any, msgspec.UNSET)], rename={"value": name}, gc=False)
    return msgspec.json.Decoder(holder).decode


class FairRule:
    """What `fair=` gave: where a task's fair key comes from."""

    def __init__(self, source: object) -> None:
        self.source = source
        self._function = KeyFunction("fair", source) if callable(source) else None
        if self._function is None and not (isinstance(source, str) and source.strip()):
            raise UsageError(
                f"fair= takes a parameter's name or a function, not {validation.brief(source)}. "
                "To give the value itself, use fair_key=."
            )

    def check_fits(self, function: str, parameters: Collection[str]) -> None:
        """Refuse a rule that names what `function` does not take."""
        for name in self._function.names_needed(parameters) if self._function else [str(self.source)]:
            if name not in parameters:
                raise UsageError(
                    f"fair= names {name!r}, which is not a parameter of {function}. "
                    f"{validation.spelling_hint(name, parameters)} To give the value itself, use fair_key=."
                )

    def key_of(self, task: Any) -> str | None:
        """None or empty text means that the task has no fair key."""
        value = self._function(task, _arguments(task)) if self._function else self._field_of(task)
        if value is None or value == "":
            return None
        return fair_key(
            secrets.concealed(str(value), task.payload) if secrets.MARK in task.payload else value
        )

    def _field_of(self, task: Any) -> object:
        name = str(self.source)
        try:
            value = _field_decoder(name)(task.payload).value
        except encoding.DECODE_ERRORS:
            value = msgspec.UNSET
        if value is msgspec.UNSET:
            value = (_arguments(task) or {}).get(name, value)
        if value is msgspec.UNSET:
            raise PayloadError(
                f"fair= names {name!r}, but the payload of {task.type!r} is not a JSON object with that "
                "field. To give the value itself, use fair_key=."
            )
        return value

    def __eq__(self, other: object) -> bool:
        return self.source == other.source if isinstance(other, FairRule) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.source)

    def __repr__(self) -> str:
        return repr(self.source)


def _arguments(task: Any) -> Mapping[str, Any] | None:
    return task.origin.read_arguments(task.payload, task.shape) if task.origin else None
