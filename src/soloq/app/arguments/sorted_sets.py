"""Sets for a workflow's body. A plain set's order depends on the hash seed, which differs by process."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from typing import Any

from soloq.model import encoding, models

_MAKE_SETS = (
    *("__and__", "__or__", "__sub__", "__xor__", "__rand__", "__ror__", "__rsub__", "__rxor__"),
    *("copy", "difference", "intersection", "symmetric_difference", "union"),
)


def _in_order(members: Iterable[Any]) -> Iterator[Any]:
    found = list(members)
    kinds = set(map(type, found))
    found.sort(key=None if kinds <= {int, float} or kinds == {str} else _json_of)
    return iter(found)


def _json_of(member: Any) -> bytes:
    return encoding.encode_in_order(member, sort_sets=True)


class SortedSet(set[Any]):
    """A set that iterates in sorted order, as do the sets that its operators and methods make."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return _in_order(super().__iter__())

    def __repr__(self) -> str:
        return f"{{{repr(list(self))[1:-1]}}}" if self else "set()"

    def pop(self) -> Any:
        """Remove and return the first member."""
        if not self:
            raise KeyError("pop from an empty set")
        self.remove(first := next(iter(self)))
        return first


class SortedFrozenSet(frozenset[Any]):
    """The same, frozen."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return _in_order(super().__iter__())

    def __repr__(self) -> str:
        return f"frozenset({SortedSet(self) or ''})"


def _keeping_order(make: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        made = make(self, *others)
        return (
            made
            if made is NotImplemented
            else (SortedSet if isinstance(made, set) else SortedFrozenSet)(made)
        )

    return method


for _name in _MAKE_SETS:
    setattr(SortedSet, _name, _keeping_order(getattr(set, _name)))
    setattr(SortedFrozenSet, _name, _keeping_order(getattr(frozenset, _name)))


def with_sorted_sets(value: Any) -> Any:
    """`value`, with each set in it replaced by a sorted one. It may change `value` in place."""
    kind: Any = type(value)
    if kind in encoding.SCALARS:
        return value
    if kind in (set, frozenset):
        return (SortedSet if kind is set else SortedFrozenSet)(map(with_sorted_sets, value))
    if isinstance(value, tuple):
        items = list(map(with_sorted_sets, value))
        return value if all(map(is_, items, value)) else getattr(kind, "_make", kind)(items)
    if isinstance(value, dict | list | deque):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (made := with_sorted_sets(item)) is not item:
                value[key] = made
    elif not models.is_pydantic(kind) or models.may_hold_sets_or_secrets(kind):
        for name, item in (models.fields_of(value) or {}).items():
            if (made := with_sorted_sets(item)) is not item:
                models.set_field(value, name, made)
    return value
