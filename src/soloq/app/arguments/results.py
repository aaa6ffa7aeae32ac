"""A task function's result, to JSON and back. The stored bytes and the annotation are all that it takes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from soloq.app.arguments import hints, notes
from soloq.app.arguments.codec import Codec
from soloq.app.arguments.notes import Note
from soloq.app.arguments.sorted_sets import with_sorted_sets
from soloq.errors import PayloadError
from soloq.model import encoding, secrets
from soloq.model.encoding import NOTES
from soloq.model.signatures import signature_of

_VALUE = "$value"
_MARK = f'"{NOTES}"'.encode()


def _embed(stored: Any, note: Note, value: Any) -> Any:
    """Put the note where it least disturbs another reader: as one more field of an object, if it can."""
    inner = note.get("in", {})
    if note.keys() == {"in"} and isinstance(value, list | tuple | deque) and isinstance(stored, list):
        for label, part in inner.items():
            stored[int(label)] = _embed(stored[int(label)], part, value[int(label)])
        return stored
    # One more field would be one more entry to a reader that expects a map of objects.
    if isinstance(value, Mapping) and note.keys() == {"in"} and not notes.essence(note):
        for key, item in value.items():
            if (label := encoding.key_text(key)) in inner:
                stored[label] = _embed(stored[label], inner[label], item)
        return stored
    if isinstance(stored, dict):
        return stored | {NOTES: note}
    # This zone behaves as its offset does, so it is not worth changing the JSON that other readers expect.
    return stored if note == {"zone": "UTC"} else {NOTES: note, _VALUE: stored}


def _extract(stored: Any) -> tuple[Any, Note]:
    """Undo `_embed`."""
    if isinstance(stored, dict) and isinstance(stored.get(NOTES), dict):
        note = stored.pop(NOTES)
        return stored[_VALUE] if stored.keys() == {_VALUE} else stored, note
    inner = {}
    for key in range(len(stored)) if isinstance(stored, list) else stored if isinstance(stored, dict) else ():
        stored[key], note = _extract(stored[key])
        if note:
            inner[str(key)] = note
    return stored, {"in": inner} if inner else {}


def with_note(data: bytes, note: Note | None, value: Any) -> bytes:
    if _MARK in data or (note and f'"{_VALUE}"'.encode() in data):
        return msgspec.json.encode({NOTES: note or {}, _VALUE: msgspec.Raw(data)})
    return msgspec.json.encode(_embed(msgspec.json.decode(data), note, value)) if note else data


def without_note(data: bytes) -> tuple[bytes, Note]:
    if _MARK not in data:
        return data, {}
    stored, note = _extract(msgspec.json.decode(data))
    return msgspec.json.encode(stored), note


def _first_loss(note: Note) -> str | None:
    return note.get("lost") or next(filter(None, map(_first_loss, note.get("in", {}).values())), None)


class Results:
    """Writes and reads the results of one function."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        hint = hints.resolve(signature_of(function).return_annotation, function)
        # A function that returns nothing may still call write_result.
        self._codec = Codec(Any if hint in (None, type(None)) else hint)

    def write(self, value: Any) -> bytes:
        """Raises PayloadError only for a value with no JSON form. Any other fault is raised by `read`."""
        if type(value) in encoding.SCALARS and self._codec.is_exact:
            return encoding.encode_finite(value, encoding.encode_in_order)
        return secrets.marking(self._write, value)

    def _write(self, value: Any) -> bytes:
        data = encoding.encode_finite(value, encoding.encode_in_order)
        codec, note = self._codec, None
        try:
            if not (codec.is_exact and not codec.has_sets and codec.is_same(value, codec.decode(data))):
                data, note = codec.write(value, is_result=True)
        except Exception:
            pass  # It does not fit the annotation, or a validator has failed. `read` will find the same.
        return with_note(data, note, value)

    def read_for_body(self, data: bytes) -> Any:
        """As `read`, but its sets have one order in every process."""
        value, codec = self.read(data), self._codec
        return with_sorted_sets(value) if codec.has_sets or codec.has_custom or _MARK in data else value

    def read(self, data: bytes) -> Any:
        try:
            if _MARK not in data:
                return self._codec.decode(data)
            data, note = without_note(data)
            if not (loss := _first_loss(note)):
                return self._codec.restore(self._codec.decode(data), note)
        except (ValueError, *encoding.DECODE_ERRORS) as error:
            raise PayloadError(
                f"the result of task {self._name!r} does not fit its return annotation: {error}"
            ) from None
        raise PayloadError(
            f"the result of task {self._name!r} cannot come back as it was returned: {loss}. "
            "Name its type in the function's return annotation. `info().result` has its JSON."
        )
