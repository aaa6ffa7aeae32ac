"""Validate the inspector's arguments. Names are checked loosely, since Go can store any name."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from soloq.errors import UsageError
from soloq.info import TaskState
from soloq.model import validation
from soloq.model.task_filter import ALL_TASKS, TaskFilter

LARGEST_PAGE = 10_000
_LAST_POSITION = 2**52


def name(what: str, value: object) -> str:
    try:
        if isinstance(value, str) and value.encode():
            return str.__str__(value)
    except UnicodeEncodeError:
        pass
    raise UsageError(f"{what} must be valid text that is not empty, not {validation.brief(value)}")


def optional_name(what: str, value: object) -> str | None:
    return None if value is None else name(what, value)


def names(what: str, given: object) -> list[str]:
    if isinstance(given, str | bytes) or not hasattr(given, "__iter__"):
        raise UsageError(f"expected a list in which each is {what}, not {validation.brief(given)}")
    return list(dict.fromkeys(name(what, each) for each in given))


def choice(what: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        hint = validation.spelling_hint(str(value), map(str, choices))
        raise UsageError(f"{validation.brief(value)} is not {what}. {hint}")
    return value


def state(value: object, group: object) -> TaskState:
    checked = TaskState(choice("a state", value, list(TaskState)))
    if optional_name("group", group) and checked is not TaskState.AGGREGATING:
        raise UsageError(f"only aggregating tasks are listed by group, not {checked} ones: drop the group")
    return checked


def state_or_any(value: object, group: object, where: TaskFilter) -> TaskState | None:
    """Only a tag or a fair key finds tasks in every state at once."""
    if value is not None:
        return state(value, group)
    if not where.spans_states or group is not None:
        raise UsageError("name a state. Only with a tag or a fair key, and no group, can it be left out.")
    return None


def task_filter(where: object, type: str | None = None, tag: str | None = None) -> TaskFilter:
    """`type=` and `tag=` are short for a filter's fields of those names."""
    where = ALL_TASKS if where is None else where
    if not isinstance(where, TaskFilter):
        raise UsageError(
            f"where= must be a TaskFilter, such as TaskFilter(text=...), not {validation.brief(where)}"
        )
    short = {name: value for name, value in (("type", type), ("tag", tag)) if value is not None}
    for name in short.keys() & where.conditions():
        raise UsageError(f"{name}= and where= both name a {name}: give one")
    return replace(where, **short) if short else where


def page_size(size: object) -> int:
    return validation.count("size", size, least=1, most=LARGEST_PAGE)


def page_start(page: object, size: object, cursor: object) -> int:
    if cursor is None:
        return (validation.count("page", page, least=1) - 1) * page_size(size)
    if page != 1:
        raise UsageError("page= and cursor= both say where to start: give one")
    page_size(size)
    return validation.count("cursor", cursor, most=_LAST_POSITION)
