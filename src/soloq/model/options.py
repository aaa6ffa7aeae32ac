"""A task's options, checked where they are given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal, TypedDict
from uuid import UUID

import msgspec

from soloq.errors import PayloadError, UsageError
from soloq.model import celery_names, tenancy, validation
from soloq.model.tenancy import FairKey, FairRule
from soloq.model.unique import Unique
from soloq.model.validation import Duration

RESERVED_HEADER_PREFIX = "soloq-"
LARGEST_HEADERS = 64 * 1024
LARGEST_SIGNAL = 2**20


class TaskOptions(TypedDict, total=False):
    """The keywords of `Task`, `Client.enqueue`, `@app.task` and `using`.

    None restores an option's default. Durations are seconds or a `timedelta`, and a `datetime` needs a time
    zone.
    """

    queue: str | None
    """The queue to wait in. By default, "default"."""
    task_id: str | int | UUID | None
    """The task's id, which no other task in the queue may have. By default, a random UUID."""
    reuse_id: bool | None
    """Whether to replace an archived or completed task that has this `task_id`. By default, False."""
    unique: bool | Duration | Unique | None
    """Refuse or merge duplicates: True, a `Unique` policy, or a duration for Asynq's timed lock."""
    if_duplicate: Literal["raise", "return"] | None
    """On a duplicate key or id, "raise" an error (the default) or "return" the other task's handle."""
    delay: Duration | None
    """Run no sooner than this long after the enqueue."""
    at: datetime | None
    """Run no sooner than this time. It cannot be given together with `delay`."""
    max_retry: int | None
    """How many retries may follow the first attempt. By default, 25. Then the task is archived."""
    timeout: Duration | None
    """The time limit of each attempt. By default, 30 minutes, or none if there is a `deadline`."""
    deadline: datetime | None
    """The time limit of all attempts. After it, the task is stopped or not started, and archived."""
    retention: Duration | None
    """How long to keep the task and its result after success. By default, 0. `result()` needs it."""
    group: str | None
    """The group in which the task waits to be aggregated."""
    headers: Mapping[str, str] | None
    """Strings by name, for `current().headers` and middleware. They do not count for uniqueness."""
    fair: str | Callable[..., FairKey | None] | None
    """A parameter's name, or a function of the arguments. Its values take turns within the queue."""
    fair_key: FairKey | None
    """The fair key itself, such as a customer's id. It cannot be given together with `fair`."""
    priority: int | None
    """From -100 to 100, by default 0. Among the tasks of one fair key, higher runs first."""
    tags: str | Iterable[str] | None
    """Text by which you can find, count and cancel the task."""
    signal: tuple[str, Any] | tuple[str, Any, str | int | UUID | None] | None
    """For a workflow, a name, a value and perhaps an id, as for `handle.signal`. It starts the run with
    that signal, or signals the run that holds its key or id."""


class Options(msgspec.Struct, frozen=True, gc=False):
    """Checked options. Durations are seconds and moments are Unix times."""

    queue: str = "default"
    task_id: str | None = None
    reuse_id: bool = False
    unique: Unique | float | None = None
    if_duplicate: str = "raise"
    delay: float = 0
    at: float | None = None
    max_retry: int = 25
    timeout: float | None = None
    deadline: float | None = None
    retention: float = 0
    group: str | None = None
    headers: Mapping[str, str] | None = None
    fair: FairRule | None = None
    fair_key: str | None = None
    """It overrides `fair`."""
    priority: int = 0
    tags: tuple[str, ...] = ()
    scheduled_for: float | None = None
    """The tick that a schedule enqueued the task for. Users do not set it."""
    signal: tuple[str, int, str, str | None] | None = None
    """The name, its CRC, the value as JSON, and the signal's id."""

    def updated(self, given: Mapping[str, Any]) -> Options:
        changes = {}
        for option, value in given.items():
            if option not in _CHECKS:
                hint = _SPELT_OTHERWISE.get(option) or validation.spelling_hint(option, _CHECKS)
                raise UsageError(f"unknown option {option!r}. {hint}")
            changes[option] = getattr(DEFAULTS, option) if value is None else _CHECKS[option](value)
        if given.get("delay") is not None:
            if given.get("at") is not None:
                raise UsageError("delay= and at= both say when to run: give one")
            changes["at"] = None
        elif given.get("at") is not None:
            changes["delay"] = 0
        if given.get("fair") is not None:
            if given.get("fair_key") is not None:
                raise UsageError("fair= and fair_key= both set the fair key: give one")
            changes["fair_key"] = None
        options = msgspec.structs.replace(self, **changes)
        if options.signal and options.group:
            raise UsageError(
                "signal= does not combine with group=, since a group's member never runs: drop one"
            )
        unique = options.unique
        if isinstance(unique, Unique) and unique.policy != "unique" and (options.task_id or options.group):
            raise UsageError(
                f"{'task_id' if options.task_id else 'group'}= does not combine with Unique.{unique.policy}: "
                "drop it, or use unique=True or unique=<duration>"
            )
        return options


DEFAULTS = Options()
_WHOLE_PAYLOAD = Unique()
_SPELT_OTHERWISE = {
    **celery_names.OPTIONS,
    **dict.fromkeys(
        ["retry_delay", "retry_on", "limit"], "Workers apply it: give it to @app.task or @app.handler."
    ),
}


def task_id(value: object) -> str:
    """An int or a UUID stands for its text."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(int(value))
    return validation.name("task_id", str(value) if isinstance(value, UUID) else value)


def _delay(value: object) -> float:
    """`moment - now` falls just below zero when the moment has only now passed."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return 0 if isinstance(seconds, float) and -1 < seconds < 0 else validation.seconds("delay", value)


def _unique(value: object) -> Unique | float | None:
    if isinstance(value, Unique):
        return value
    if isinstance(value, bool):
        return _WHOLE_PAYLOAD if value else None
    if isinstance(value, str):
        raise UsageError(f"unique= takes True, a duration or a policy such as Unique.latest(), not {value!r}")
    if callable(value):
        raise UsageError("unique= got a function: call the policy, as in Unique.latest() or Unique(key=...)")
    return validation.seconds("unique", value, positive=True)


def _one_of(option: str, choices: tuple[object, ...], value: object) -> object:
    if value not in choices:
        raise UsageError(f"{option} must be {' or '.join(map(repr, choices))}, not {validation.brief(value)}")
    return value


def _headers(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise UsageError(f"headers must map strings to strings, not be {validation.brief(value)}")
    size = 0
    for header, text in value.items():
        if validation.name("a header's name", header).startswith(RESERVED_HEADER_PREFIX):
            raise UsageError(f"header {header!r} starts with {RESERVED_HEADER_PREFIX!r}, which is reserved")
        try:
            size += len(header) + len(str.encode(text))
        except (TypeError, UnicodeEncodeError):
            raise UsageError(f"header {header!r} must be valid text, not {validation.brief(text)}") from None
    if size > LARGEST_HEADERS:
        raise UsageError(f"headers take {size} bytes, past the limit of {LARGEST_HEADERS}: use the payload")
    return dict(value)


def _signal(given: object) -> tuple[str, int, str, str | None]:
    from soloq.features.workflows.values import encode_signal, signal_crc, signal_id_text

    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise UsageError(
            'signal= takes a name and a value, and perhaps an id, as in ("paid", amount, event_id), '
            f"not {validation.brief(given)}"
        )
    name, data = validation.visible_name("a signal's name", given[0]), encode_signal(given[1])
    if len(data) > LARGEST_SIGNAL:
        raise PayloadError(
            f"signal {name!r} has {len(data):,} bytes, past the limit of {LARGEST_SIGNAL:,} for signal=. "
            "Store the data elsewhere and send its id."
        )
    return name, signal_crc(name), data.decode(), signal_id_text(*given[2:])


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "queue": validation.queue_name,
    "task_id": task_id,
    "reuse_id": partial(_one_of, "reuse_id", (True, False)),
    "unique": _unique,
    "if_duplicate": partial(_one_of, "if_duplicate", ("raise", "return")),
    "delay": _delay,
    "at": partial(validation.timestamp, "at"),
    "max_retry": partial(validation.count, "max_retry"),
    "timeout": partial(validation.seconds, "timeout", positive=True),
    "deadline": partial(validation.timestamp, "deadline"),
    "retention": partial(validation.seconds, "retention"),
    "group": partial(validation.visible_name, "group"),
    "headers": _headers,
    "fair": FairRule,
    "fair_key": tenancy.fair_key,
    "priority": tenancy.priority,
    "tags": tenancy.tags,
    "signal": _signal,
}
