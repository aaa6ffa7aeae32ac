"""A quick proof that a value came back from JSON exactly as it was, so that `notes.compare` need not look."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from operator import eq, is_
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from soloq.model import encoding, models

_SETTLED_BY_EQUALITY = encoding.SCALARS | {bytes, UUID, Decimal, date, timedelta}


def is_identical(given: Any, back: Any) -> bool:
    """False proves nothing."""
    kind: Any = type(given)
    return type(given) is type(back) and _test_for(kind)(given, back)


@cache
def _test_for(kind: Any) -> Callable[[Any, Any], bool]:
    if kind in _SETTLED_BY_EQUALITY:
        return eq
    if kind in (list, tuple):
        return _same_items
    if kind in (datetime, time):
        return _same_time
    if kind is dict:
        return _same_dict
    if models.field_defaults(kind) is None or issubclass(kind, Enum):
        return is_
    return _same_pydantic_model if models.is_pydantic(kind) else _same_model


def _same_items(given: Any, back: Any) -> bool:
    return len(given) == len(back) and all(map(is_identical, given, back))


def _same_time(given: Any, back: Any) -> bool:
    return given == back and not given.fold and not isinstance(given.tzinfo, ZoneInfo)


def _same_dict(given: Any, back: Any) -> bool:
    return _same_items([*given], [*back]) and all(map(is_identical, given.values(), back.values()))


def _same_fields(given: Any, back: Any) -> bool:
    # Unlike `==`, marshal tells a set from a frozenset, and it refuses any class that is not built in.
    try:
        return marshal.dumps(given, 2) == marshal.dumps(back, 2)
    except ValueError:
        return _same_dict(given, back)


def _same_model(given: Any, back: Any) -> bool:
    return _same_fields(models.fields_of(given), models.fields_of(back))


def _same_pydantic_model(given: Any, back: Any) -> bool:
    return (
        given.__pydantic_fields_set__ == back.__pydantic_fields_set__
        and given.__pydantic_private__ == back.__pydantic_private__
        and not (given.__pydantic_extra__ or back.__pydantic_extra__)
        and _same_fields(given.__dict__, back.__dict__)
    )
