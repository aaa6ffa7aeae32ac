"""Fleet-wide limits on how many tasks run at once, and on how often they start."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from math import ceil, isfinite
from typing import Any, NamedTuple, TypeAlias

import msgspec

from soloq.app.arguments import UnfitPayloadError
from soloq.errors import UsageError
from soloq.features.limits.values import HIGHEST_BUDGET, HIGHEST_RATE, digest_and_label
from soloq.model import encoding, validation
from soloq.model.key_function import KeyFunction
from soloq.model.task import Task
from soloq.model.validation import Duration

MOST_LIMITS = 8
"""On one task. Each costs every attempt a round trip."""

COST_REPORTER: ContextVar[Callable[[str, int], object] | None] = ContextVar("soloq.cost", default=None)
"""Takes a limit's name and a cost. It is set while a handler with limits runs."""

Numbers: TypeAlias = Mapping[str, int]
ByValue: TypeAlias = Mapping[Any, Numbers] | Callable[..., Numbers | None]


class Value(NamedTuple):
    """One value of a limit's by=, with the numbers that `by_value` gives it."""

    digest: str = ""
    label: str = ""
    concurrent: int | None = None
    rate: int | None = None


ONLY_VALUE = Value()
"""The one value of a limit without by=."""


class Limit:
    """A limit that holds across all workers, for every task type and queue that uses the same `name`.

    Args:
        name: Limits of one name are one limit. Operators see it under this name.
        concurrent: At most this many attempts run at once. By default any number.
        rate: At most this many attempts start in any stretch of `per`. With `cost`, it is the budget
            that their costs add up to. By default any number.
        per: The period of `rate`, one second by default.
        by: Parameter names, or for a raw task, fields of its JSON payload. Each value then has a limit
            of its own. By default all tasks share one.
        cost: How much of `rate` an attempt uses: a number, a parameter's name, or a function of the
            arguments. It is 1 by default, and fractions are rounded up.
        by_value: Other numbers for some values of `by`, such as `{"acme": {"concurrent": 20}}`, or a
            function that takes the value and returns such numbers, or None for the usual ones.
    """

    __slots__ = ("_by_digest", "by", "by_value", "concurrent", "cost", "name", "per", "rate")

    def __init__(
        self,
        name: str,
        *,
        concurrent: int | None = None,
        rate: int | None = None,
        per: Duration | None = None,
        by: str | Iterable[str] = (),
        cost: float | str | Callable[..., float] | None = None,
        by_value: ByValue | None = None,
    ) -> None:
        self.name = validation.without_braces("limit", validation.visible_name("a limit's name", name))
        if rate is None and (concurrent is None or per is not None or cost is not None):
            companion = "per=" if per is not None else "cost=" if cost is not None else None
            wanted = f"rate= to go with {companion}" if companion else "concurrent= or rate="
            raise UsageError(f"limit {name!r} needs {wanted}")
        self.cost = _checked_cost(cost)
        self.concurrent = None if concurrent is None else self._checked_number("concurrent", concurrent)
        self.rate = None if rate is None else self._checked_number("rate", rate)
        self.per = validation.seconds("per", 1 if per is None else per, positive=True)
        self.by = validation.field_names(by)
        self.by_value = by_value
        self._by_digest = self._checked_by_value(by_value)
        if isinstance(self.cost, int) and self.rate and self.cost > self.rate and by_value is None:
            raise UsageError(f"limit {name!r} has cost={cost}, above its rate={rate}, so no task could start")

    def report_cost(self, cost: float) -> None:
        """In a handler, say how much of `rate` this attempt really used, in place of its estimated `cost`.

        The rest returns to the budget at once, and an overrun is charged. A later call replaces an earlier
        one. It does not block, and does nothing unless the running task has this limit.
        """
        if self.rate is None:
            raise UsageError(f"limit {self.name!r} has no rate=, so it counts no costs")
        if (units := _units(cost)) is None:
            raise UsageError(f"a cost must be a number from 0 up, not {validation.brief(cost)}")
        if report := COST_REPORTER.get():
            report(self.name, min(units, HIGHEST_BUDGET))

    def _checked_number(self, name: str, number: object) -> int:
        if name == "concurrent":
            return validation.count(name, number, least=1)
        return validation.count(
            name, number, least=1, most=HIGHEST_RATE if self.cost is None else HIGHEST_BUDGET
        )

    def _checked_numbers(self, numbers: object) -> dict[str, int]:
        declared = [name for name in ("concurrent", "rate") if getattr(self, name)]
        if not isinstance(numbers, Mapping) or not all(name in declared for name in numbers):
            raise UsageError(
                f"by_value= of limit {self.name!r} must give a dict with {' or '.join(map(repr, declared))}, "
                f"not {validation.brief(numbers)}"
            )
        return {name: self._checked_number(name, number) for name, number in numbers.items()}

    def _checked_by_value(self, by_value: object) -> dict[str, dict[str, int]]:
        if by_value is None:
            return {}
        if not self.by:
            raise UsageError(f"limit {self.name!r} needs by= to go with by_value=")
        if callable(by_value) and not inspect.iscoroutinefunction(by_value):
            return {}
        if not isinstance(by_value, Mapping):
            raise UsageError(f"by_value= takes a dict or a plain function, not {validation.brief(by_value)}")
        checked = {}
        for value, numbers in by_value.items():
            values = [value] if len(self.by) == 1 else value
            if not isinstance(values, list | tuple) or len(values) != len(self.by):
                raise UsageError(
                    f"by_value= needs tuples of {', '.join(self.by)}, not {validation.brief(value)}"
                )
            checked[digest_and_label(values)[0]] = self._checked_numbers(numbers)
            checked.setdefault(_digest_as_text(values), self._checked_numbers(numbers))
        return checked

    def _value_for(self, values: Sequence[object]) -> Value:
        digest, label = digest_and_label(values)
        if callable(self.by_value):
            given = self.by_value(*values)
            numbers = {} if given is None else self._checked_numbers(given)
        else:
            numbers = self._by_digest.get(digest, {})
            if self._by_digest and digest not in self._by_digest:
                numbers = self._by_digest.get(_digest_as_text(values), {})
        return Value(digest, label, numbers.get("concurrent"), numbers.get("rate"))

    def _agrees_with(self, other: Limit) -> bool:
        def numbers(limit: Limit) -> tuple[object, ...]:
            return limit.concurrent, limit.rate, limit.per, len(limit.by), limit.by_value

        return numbers(self) == numbers(other)

    def __repr__(self) -> str:
        given = {
            "concurrent": self.concurrent,
            "rate": self.rate,
            "per": self.rate and self.per,
            "by": self.by,
            "by_value": self.by_value,
        }
        shown = ", ".join(f"{name}={validation.brief(value)}" for name, value in given.items() if value)
        return f"Limit({self.name!r}, {shown})"


def _digest_as_text(values: Sequence[object]) -> str:
    """As in a fair key, an int stands for its text: settings and JSON often have only strings as keys."""
    texts = [
        str(int(each)) if isinstance(each, int) and not isinstance(each, bool) else each for each in values
    ]
    return "text:" + digest_and_label(texts)[0]


def _checked_cost(cost: Any) -> int | str | KeyFunction | None:
    if cost is None or isinstance(cost, str):
        return None if cost is None else validation.name("cost=", cost)
    if callable(cost):
        return KeyFunction("cost", cost)
    if (units := _units(cost)) is None:
        raise UsageError(
            f"cost= takes a number from 0 up, a parameter's name or a function, not {validation.brief(cost)}"
        )
    return units


def _units(cost: object) -> int | None:
    """A cost as a whole number that Lua can hold, or None if it is not a number from 0 up."""
    if isinstance(cost, bool) or not isinstance(cost, int | float | Decimal):
        return None
    if not (isinstance(cost, int) or isfinite(cost)) or cost < 0:
        return None
    return min(ceil(cost), 2**53)


_read_json = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(frozen=True, slots=True)
class AppliedLimits:
    """A route's limits, in the order in which every task acquires them."""

    limits: tuple[Limit, ...]
    read_arguments: Callable[[bytes, str | None], Mapping[str, Any]] | None = None
    """None for a raw task."""

    @property
    def is_constant(self) -> bool:
        """Whether `values_and_costs` is the same for every task."""
        return not any(limit.by or isinstance(limit.cost, str | KeyFunction) for limit in self.limits)

    def values_and_costs(self, task: Task) -> list[tuple[Value, int]]:
        """For each limit. Only values count, so that types may call the same thing by different names."""
        arguments = None
        if self.read_arguments and not self.is_constant:
            arguments = self.read_arguments(task.payload, task.shape)
        return [
            (
                limit._value_for(_fields(limit, limit.by, task, arguments)) if limit.by else ONLY_VALUE,
                _cost(limit, task, arguments),
            )
            for limit in self.limits
        ]


def _fields(limit: Limit, names: Sequence[str], task: Task, arguments: Mapping[str, Any] | None) -> list[Any]:
    try:
        fields = _read_json(task.payload) if arguments is None else arguments
        return [fields[name] for name in names]
    except (KeyError, *encoding.DECODE_ERRORS):
        raise UnfitPayloadError(
            f"limit {limit.name!r} needs a payload that is a JSON object with the fields " + ", ".join(names)
        ) from None


def _cost(limit: Limit, task: Task, arguments: Mapping[str, Any] | None) -> int:
    cost = limit.cost
    if cost is None or isinstance(cost, int):
        return 1 if cost is None else cost
    given = _fields(limit, [cost], task, arguments)[0] if isinstance(cost, str) else cost(task, arguments)
    if (units := _units(given)) is None:
        raise UnfitPayloadError(
            f"a cost for limit {limit.name!r} must be a number from 0 up, not {validation.brief(given)}"
        )
    return units


class Limits(dict[str, Limit]):
    """An app's limits, by name."""

    def add(self, given: object, type: str, parameters: Collection[str] | None = None) -> tuple[Limit, ...]:
        """Check the limit= of a task type, and register it."""
        limits: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if len(limits) > MOST_LIMITS:
            raise UsageError(f"task {type!r} has {len(limits)} limits, and the most is {MOST_LIMITS}")
        for limit in limits:
            self._check(limit, type, parameters)
        if len({limit.name for limit in limits}) < len(limits):
            raise UsageError(f"task {type!r} has two limits of one name: drop one, or rename it")
        for limit in limits:
            self.setdefault(limit.name, limit)
        # One order for all tasks rules out deadlock. With the limits of each value first, a tenant's backlog
        # waits in that tenant's own line.
        ordered = sorted(limits, key=lambda limit: (not limit.by, limit.name))
        return tuple(ordered)

    def _check(self, limit: object, type: str, parameters: Collection[str] | None) -> None:
        if not isinstance(limit, Limit):
            raise UsageError(
                f"limit= takes one Limit(name, ...) or a list of them, not {validation.brief(limit)}"
            )
        if parameters is not None:
            needed = [("by", name) for name in limit.by]
            if isinstance(limit.cost, str):
                needed.append(("cost", limit.cost))
            elif isinstance(limit.cost, KeyFunction):
                needed += [("cost", name) for name in limit.cost.names_needed(parameters)]
            for option, name in needed:
                if name not in parameters:
                    raise UsageError(
                        f"{option}= of limit {limit.name!r} uses {name!r}, which is not a parameter of task "
                        f"{type!r}. {validation.spelling_hint(name, parameters)}"
                    )
        if not limit._agrees_with(first := self.get(limit.name, limit)):
            raise UsageError(f"{limit!r} disagrees with {first!r}: give them the same numbers, or rename one")
