"""Tell a payload from a newer version of the code (put back) from an invalid one (archived)."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec

from soloq.app.arguments import notes
from soloq.app.arguments.hints import OPEN
from soloq.errors import HandlerNotFoundError, PayloadError
from soloq.model import encoding

Place: TypeAlias = tuple[str | int, ...]

_PROBE = "\0probe"
# pydantic's types for each refusal, and msgspec's wording, since its errors have only their text.
_NEW_VALUE = {"literal_error", "enum", "union_tag_invalid"}, re.compile(r"Invalid (enum )?value ")
_NEW_FIELD = {"extra_forbidden"}, re.compile(r"Object contains unknown field ")


class UnfitPayloadError(PayloadError):
    """A stored payload does not fit its handler, so running it again cannot help."""


def _refuses(error: BaseException, types: set[str], wording: re.Pattern[str]) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(_refuses(member, types, wording) for member in error.exceptions)
    if hasattr(error, "error_count"):
        return any(detail["type"] in types for detail in error.errors())  # type: ignore[attr-defined]
    return _refuses(error.__cause__, types, wording) if error.__cause__ else bool(wording.match(str(error)))


def is_new_value(error: Exception) -> bool:
    """Whether a newer version of the code may well accept the value that `error` refuses."""
    return isinstance(error, notes.UnknownTypeError) or _refuses(error, *_NEW_VALUE)


def error_for(task: str, error: Exception) -> PayloadError | HandlerNotFoundError:
    """A worker puts a task back for a HandlerNotFoundError, and archives it for an UnfitPayloadError."""
    if is_new_value(error) or _refuses(error, *_NEW_FIELD):
        return HandlerNotFoundError(f"task {task!r} does not know all that the payload holds: {error}")
    return UnfitPayloadError(f"the payload does not fit task {task!r}: {error}")


def unknown_field(task: str, place: Place) -> HandlerNotFoundError:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    return HandlerNotFoundError(f"task {task!r} does not know the payload's field `${path}`")


def _absent(stored: Any, kept: Any, place: Place = ()) -> Iterator[tuple[dict[str, Any], Place]]:
    if isinstance(stored, dict) and isinstance(kept, dict):
        for key, value in stored.items():
            if key not in kept:
                yield stored, (*place, key)
            elif isinstance(value, dict | list):
                yield from _absent(value, kept[key], (*place, key))
    elif isinstance(stored, list) and isinstance(kept, list):
        for index, pair in enumerate(zip(stored, kept, strict=False)):
            yield from _absent(*pair, (*place, index))


def dropped_fields(payload: bytes, value: Any, decode: Callable[[bytes], Any]) -> Iterator[Place]:
    """The places of the fields of `payload` that `decode` ignored when it made `value`."""
    if (kept := encoding.encode_in_order(value)) == payload:
        return
    stored, written = msgspec.json.decode(payload), msgspec.json.decode(kept)
    if stored == written:
        return
    ignored: dict[Place, bool] = {}
    for holder, place in _absent(stored, written):
        field = tuple(part for part in place if isinstance(part, str))
        if field not in ignored:
            # A model may read a field that it does not write, such as one at its default. Changing it tells.
            key = field[-1]
            before, holder[key] = holder[key], _PROBE
            try:
                notes.compare(value, decode(msgspec.json.encode(stored)), OPEN)
                ignored[field] = True
            except (notes.Changed, *encoding.DECODE_ERRORS):
                ignored[field] = False
            holder[key] = before
        if ignored[field]:
            yield place


def was_unset(place: Place, note: notes.Note) -> bool:
    """Whether the field is one of a pydantic model that its maker did not set."""
    for part in place[:-1]:
        note = note.get("in", {}).get(str(part), {})
    return place[-1] in note.get("unset", ())
