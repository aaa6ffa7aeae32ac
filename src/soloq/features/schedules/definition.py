"""A schedule as Redis stores it, so that a process without the app's code can enqueue its task.

What only that code can work out, the uniqueness key and the fair key, is stored ready-made.
"""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from soloq.errors import UsageError
from soloq.features.schedules import cron
from soloq.features.schedules.schedule import Schedule
from soloq.model.options import DEFAULTS, Options
from soloq.model.task import Task, trusted_task
from soloq.model.unique import Unique

_pack = msgspec.msgpack.Encoder(order="sorted").encode


class _Definition(msgspec.Struct, omit_defaults=True, gc=False):
    spec: str
    zone: str | float
    """A name, or seconds ahead of UTC."""
    type: str
    payload: bytes
    options: bytes
    """Those that differ from their defaults, as a MessagePack map."""
    shape: str | None = None
    key: tuple[str, str, str | None] | None = None
    grace: float | None = None
    start: float | None = None
    end: float | None = None
    jitter: float = 0


_unpack = msgspec.msgpack.Decoder(_Definition).decode


class _KeyedTask(Task):
    """A task whose uniqueness key was worked out when its schedule was stored."""

    __slots__ = ("key",)

    key: tuple[str, str, str | None]

    def key_names(self) -> tuple[str, str, str | None]:
        return self.key

    def with_options(self, options: Options) -> Task:
        task = super().with_options(options)
        return _keyed(task, self.key) if _key_source(options) == _key_source(self.options) else task


def _keyed(task: Task, key: tuple[str, str, str | None]) -> Task:
    keyed = object.__new__(_KeyedTask)
    for field in Task.__slots__:
        setattr(keyed, field, getattr(task, field))
    keyed.key = key
    return keyed


def _key_source(options: Options) -> tuple[object, object]:
    return (options.unique.by, options.unique.key) if isinstance(options.unique, Unique) else (None, None)


def _stored_key_function(task: Task) -> str:
    raise UsageError(f"the key function of {task.type!r} is not stored with its schedule: give unique= again")


def _pack_options(task: Task) -> bytes:
    options = msgspec.structs.replace(task.options, fair=None, fair_key=task.fair_key)
    fields = {
        name: float(value) if type(value) is int and name not in ("max_retry", "priority") else value
        for name, value in msgspec.structs.asdict(options).items()
        if value != getattr(DEFAULTS, name)
    }
    if isinstance(unique := options.unique, Unique):
        key = True if callable(unique.key) else unique.key
        fields["unique"] = unique.policy, float(unique.period), float(unique.at_most or 0), unique.by, key
    return _pack(fields)


@lru_cache(256)
def _unpack_options(packed: bytes) -> Options:
    fields: dict[str, Any] = msgspec.msgpack.decode(packed)
    if isinstance(fields.get("unique"), list):
        policy, period, at_most, by, key = fields["unique"]
        fields["unique"] = unique = Unique(by=by, key=_stored_key_function if key is True else key)
        unique.policy, unique.period, unique.at_most = policy, period, at_most or None
    fields["tags"] = tuple(fields.get("tags", ()))
    return Options(**fields)


def encode(schedule: Schedule) -> bytes:
    """The same bytes for equal schedules. The name is not among them."""
    task, zone = schedule.task, schedule.tz or UTC
    return _pack(
        _Definition(
            schedule.spec,
            str(zone)
            if isinstance(zone, ZoneInfo)
            else (zone.utcoffset(None) or timedelta()).total_seconds(),
            task.type,
            task.payload,
            _pack_options(task),
            task.shape,
            task.key_names() if task.options.unique else None,
            schedule.grace and float(schedule.grace),
            schedule.start.timestamp() if schedule.start else None,
            schedule.end.timestamp() if schedule.end else None,
            float(schedule.jitter) or 0,
        )
    )


@lru_cache(1024)
def _zone(zone: str | float) -> Any:
    return cron.zone_of(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone))


def decode(name: str, packed: bytes) -> Schedule:
    """Raises UsageError if it is damaged, or names a time zone that this machine lacks."""
    schedule = object.__new__(Schedule)
    try:
        stored = _unpack(packed)
        task = trusted_task(stored.type, stored.payload, _unpack_options(stored.options), None, stored.shape)
        schedule.tz = _zone(stored.zone)
        cron.parse(stored.spec, schedule.tz)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise UsageError(f"cannot read the schedule {name!r}: {error}") from None
    schedule.name, schedule.is_named, schedule.spec = name, True, stored.spec
    schedule.task = _keyed(task, stored.key) if stored.key else task
    schedule.grace, schedule.jitter = stored.grace, stored.jitter
    schedule.start = datetime.fromtimestamp(stored.start, UTC) if stored.start else None
    schedule.end = datetime.fromtimestamp(stored.end, UTC) if stored.end else None
    return schedule


def timing_text(schedule: Schedule) -> str:
    """Text that changes when, and only when, the schedule's ticks do."""
    timing, text = schedule.timing, f"{schedule.tz} {schedule.spec}"
    return f"{text} {timing.start} {timing.end}" if isinstance(timing, cron.Bounded) else text
