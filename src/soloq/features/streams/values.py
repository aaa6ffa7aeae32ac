"""A stream's events, and their stored form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from soloq.errors import PayloadError
from soloq.model import encoding, secrets
from soloq.store.constants import STREAM_MAX_EVENT_BYTES

T = TypeVar("T", covariant=True)


@dataclass(frozen=True, slots=True)
class DataEvent(Generic[T]):
    """A value that was given to `emit`."""

    cursor: str
    """Pass it as `after=` to read on from here."""
    task_id: str
    """The task that emitted it. In a workflow's stream, that may be a step."""
    value: T
    kind: Literal["data"] = field(default="data", init=False)


@dataclass(frozen=True, slots=True)
class RetryEvent:
    """The task `task_id` has started again. Discard the data that it emitted before."""

    cursor: str
    task_id: str
    value: None = None
    kind: Literal["retry"] = field(default="retry", init=False)


@dataclass(frozen=True, slots=True)
class EndEvent:
    """The last event. Its value says how the task ended."""

    cursor: str
    task_id: str
    value: Literal["succeeded", "failed", "cancelled", "deleted"]
    kind: Literal["end"] = field(default="end", init=False)


StreamEvent: TypeAlias = DataEvent[T] | RetryEvent | EndEvent
"""What `handle.stream()` yields. Its `kind` is "data", "retry" or "end"."""


def _as_json(value: Any) -> bytes:
    return encoding.encode_finite(value, encoding.encode_in_order)


def encode(value: Any) -> bytes:
    """The JSON of an emitted value."""
    data = secrets.marking(_as_json, value)
    if len(data) > STREAM_MAX_EVENT_BYTES:
        raise PayloadError(
            f"the event has {len(data):,} bytes, past the limit of {STREAM_MAX_EVENT_BYTES:,}. Emit it in "
            "parts, or store it elsewhere and emit its id."
        )
    return data


def event_of(entry: bytes, cursor: str, own_id: str, decode: Callable[[bytes], T]) -> StreamEvent[T]:
    """From an entry as lua/log.lua stores it."""
    start = entry.index(b":") + 1
    end = start + int(entry[1 : start - 1])
    kind, task_id, data = entry[:1], entry[start:end].decode(errors="replace") or own_id, entry[end:]
    if kind == b"r":
        return RetryEvent(cursor, task_id)
    if kind == b"e":
        return EndEvent(cursor, task_id, data.decode())  # type: ignore[arg-type]
    try:
        return DataEvent(cursor, task_id, decode(data))
    except encoding.DECODE_ERRORS as error:
        raise PayloadError(
            f"the event at cursor {cursor!r} does not fit type=: {error}. Give a type that fits all events, "
            "or skip this one with after=."
        ) from None
