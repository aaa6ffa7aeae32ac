"""The inspector's methods for limits on concurrency and rate."""

from __future__ import annotations

from dataclasses import replace
from types import EllipsisType

from soloq.errors import LimitNotFoundError, UsageError
from soloq.features.limits import inspection
from soloq.features.limits.inspection import Declaration, StoredValue
from soloq.features.limits.values import (
    ALL_VALUES,
    HIGHEST_BUDGET,
    HIGHEST_RATE,
    LimitInfo,
    LimitValueInfo,
    LimitWaiter,
    digest_and_label,
    parse_label,
)
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.model.validation import Duration
from soloq.store.connection.operation import Operation
from soloq.store.operations.reading import now
from soloq.store.store import Store


class TypedValue(str):
    """A value as a person typed it, where 42 may mean a number or a string."""


class LimitMethods(Scoped):
    """`value` is a value of the limit's `by=`, a tuple if it has several fields, or a `LimitValueInfo`.

    Without `value`, a change applies to the whole limit. Workers follow it from their next start, and tasks
    that it lets in are woken within about 3 seconds.
    """

    @operation
    def limits(self) -> Operation[list[LimitInfo]]:
        """List the limits that workers have declared in the last week, with their use and waiters."""
        declared = yield from inspection.declarations(self.store)
        moment, found = (yield from now(self.store)) if declared else 0, []
        for limit in declared.values():
            if moment - limit.seen_at < inspection.LISTED_FOR:
                found.append((yield from inspection.usage(self.store, limit, moment)))
        return found

    @operation
    def limit(self, name: str, value: object = ...) -> Operation[LimitInfo]:
        """Read one limit. Raises LimitNotFoundError if no worker has declared it.

        With `value`, its `values` and its counts are of that value alone, whether or not it is in use.
        """
        limit = yield from self._declared(name)
        stored = yield from _stored(self.store, limit, value)
        only = None if value is ... else stored.digest
        info = yield from inspection.usage(self.store, limit, (yield from now(self.store)), only)
        return replace(info, values=[replace(info.values[0], label=stored.label)]) if stored.label else info

    @operation
    def limit_waiters(
        self, name: str, value: object = ..., *, size: int = 30
    ) -> Operation[list[LimitWaiter]]:
        """The first tasks in a limit's line, at most 100. A deleted one stays until the line reaches it.

        Args:
            name: The limit's name.
            value: Only those of this value, as for `set_limit`. By default, of the values with the most.
            size: How many to return.
        """
        validation.count("size", size, least=1, most=100)
        info = yield from self.limit.operation(name, value)
        digests = [each.digest for each in info.values[:size] if each.waiting] if info.by else [""]
        return (yield from inspection.waiters(self.store, (yield from self._declared(name)), digests, size))

    @operation
    def set_limit(
        self, name: str, value: object = ..., *, concurrent: int | None = None, rate: int | None = None
    ) -> Operation[None]:
        """Override a limit's numbers in all workers, until `reset_limit`.

        Tasks that now have room start within about 3 seconds.

        Args:
            name: The limit's name.
            value: Change only this value of the limit's `by=`. Pass a tuple for several fields, or a
                `LimitValueInfo`. By default, the whole limit changes.
            concurrent: How many attempts may run at once. By default, it stays as it is.
            rate: How many may start in each period. By default, it stays as it is.
        """
        limit = yield from self._declared(name)
        highest = {"concurrent": 2**31 - 1, "rate": HIGHEST_BUDGET if limit.has_costs else HIGHEST_RATE}
        numbers = {}
        for field, number in ("concurrent", concurrent), ("rate", rate):
            if number is None:
                continue
            if getattr(limit, field) is None:
                raise UsageError(f"limit {name!r} has no {field}= to override: declare one in the code first")
            if number == 0:
                raise UsageError(f"{field} must be at least 1. To start no tasks, pause the limit")
            numbers[field] = validation.count(field, number, least=1, most=highest[field])
        if not numbers:
            raise UsageError("give a new number for concurrent or rate")
        stored = yield from _stored(self.store, limit, value)
        yield from inspection.change(self.store, name, stored, numbers)

    @operation
    def reset_limit(self, name: str, value: object = ...) -> Operation[None]:
        """Undo `set_limit` for one value or for the whole limit, whose values keep their overrides."""
        limit = yield from self._declared(name)
        stored = yield from _stored(self.store, limit, value)
        yield from inspection.change(self.store, name, stored, {"concurrent": None, "rate": None})

    @operation
    def pause_limit(
        self, name: str, value: object = ..., *, duration: Duration | None = None
    ) -> Operation[None]:
        """Stop a limit's tasks from starting. Running tasks continue.

        Args:
            name: The limit's name.
            value: Pause only this value, as for `set_limit`. By default, the whole limit is paused.
            duration: How long to pause. By default, until `resume_limit`.
        """
        pause = True if duration is None else validation.seconds("duration", duration, positive=True)
        limit = yield from self._declared(name)
        stored = yield from _stored(self.store, limit, value)
        yield from inspection.change(self.store, name, stored, {}, pause)

    @operation
    def resume_limit(self, name: str, value: object = ...) -> Operation[None]:
        """End an operator's or a handler's pause. Resuming the whole limit leaves each value's own pause."""
        limit = yield from self._declared(name)
        stored = yield from _stored(self.store, limit, value)
        yield from inspection.change(self.store, name, stored, {}, False)

    def _declared(self, name: str) -> Operation[Declaration]:
        declared = yield from inspection.declarations(self.store)
        if checks.name("a limit's name", name) not in declared:
            raise LimitNotFoundError(
                f"there is no limit {name!r}: one is listed once a worker that has it has started. "
                + validation.spelling_hint(name, declared)
            )
        return declared[name]


def _stored(store: Store, limit: Declaration, value: object) -> Operation[StoredValue]:
    if isinstance(value, EllipsisType) or value == StoredValue(ALL_VALUES):
        return StoredValue(ALL_VALUES)
    if not limit.by:
        raise UsageError(f"limit {limit.name!r} has no by=, so it has no values: leave the value out")
    if isinstance(value, LimitValueInfo | StoredValue):
        return StoredValue(value.digest, value.label)
    if isinstance(value, TypedValue):
        is_text = value.isdecimal() and (
            limit.has_text_values
            or (yield from inspection.is_in_use(store, limit.name, digest_and_label([str(value)])[0]))
        )
        value = str(value) if is_text else parse_label(str(value))
    values = [value] if len(limit.by) == 1 else value
    if not isinstance(values, list | tuple) or len(values) != len(limit.by):
        raise UsageError(
            f"a value of limit {limit.name!r} is a list of {', '.join(limit.by)}, "
            f"not {validation.brief(value)}"
        )
    return StoredValue(*digest_and_label(values))
