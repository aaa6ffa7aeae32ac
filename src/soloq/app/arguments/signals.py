"""A signal's value, to JSON and back. The sender has no annotation, so the value's own classes stand in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import msgspec

from soloq.app.arguments import notes, results
from soloq.app.arguments.codec import Codec
from soloq.app.arguments.notes import Note
from soloq.app.arguments.sorted_sets import with_sorted_sets
from soloq.errors import PayloadError, UsageError
from soloq.model import encoding, models, secrets, validation

_cached_codec = lru_cache(512)(Codec)
_encode = partial(encoding.encode_in_order, sort_sets=True)


def _codec(hint: Any) -> Codec:
    try:
        return _cached_codec(hint)
    except TypeError:
        return Codec(hint)  # An Annotated can hold what has no hash.


def _note_of(value: Any) -> Note | None:
    kind: Any = type(value)
    if models.fields_of(value) is None and not hasattr(value, "_fields"):
        try:
            return _codec(Any).write(value).note
        except notes.Changed:
            if (parts := notes.parts_of(value)) is not None:
                # It holds a model. Its own note is that of a copy with nothing in it.
                shell = dict.fromkeys(value) if isinstance(value, Mapping) else kind()
                inner = {label: note for label, part in parts.items() if (note := _note_of(part))}
                return (_codec(Any).write(shell).note or {}) | {"in": inner}
    codec = _codec(kind)
    return {"as": kind.__name__} | ({} if codec.problem else codec.write(value).note or {})


def _write(value: Any) -> bytes:
    data = encoding.encode_finite(value, _encode)
    try:
        return results.with_note(data, None if type(value) in encoding.SCALARS else _note_of(value), value)
    except notes.Changed as error:
        raise PayloadError(f"the signal's value would not come back as it went in: {error}") from None


def write_signal(value: Any) -> bytes:
    return secrets.marking(_write, value)


def read_signal(hint: Any, data: bytes) -> Any:
    """Raises PayloadError if the value does not fit. With no type, a model comes back as plain JSON."""
    if (codec := _codec(hint)).problem:
        raise UsageError(f"a signal cannot be read as type={validation.brief(hint)}: {codec.problem}")
    try:
        data, note = results.without_note(data)
        value = codec.decode(data)
        if not note and data.lstrip().startswith(b'"') and codec.annotation.names(str):
            # In a union with a Decimal or bytes, those would have had a note.
            return msgspec.json.decode(data)
        if note:
            value = codec.restore(value, notes.applicable(note, value, codec.annotation))
    except (AttributeError, TypeError, ValueError, *encoding.DECODE_ERRORS) as error:
        raise PayloadError(f"the signal's value does not fit: {error}") from None
    return with_sorted_sets(value) if note or codec.has_sets or codec.has_custom else value
