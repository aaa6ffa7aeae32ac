"""A call, to its payload and its shape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any
from zlib import crc32

import msgspec

from soloq.app.arguments import classes, notes
from soloq.app.arguments.codec import Written
from soloq.app.arguments.identical import is_identical
from soloq.app.arguments.shape import Shape
from soloq.app.arguments.signature import Signature
from soloq.errors import PayloadError
from soloq.model import encoding
from soloq.model.options import TaskOptions


def _is_default(value: Any, default: Any) -> bool:
    with suppress(Exception):
        return value is default or (type(value) is type(default) and bool(value == default))
    return False


class CallWriter:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        codecs = signature.codecs.values()
        # Most calls need no notes. One struct then binds, writes and checks them, all in C.
        self._struct = signature.struct if not any(c.has_custom or c.has_sets for c in codecs) else None
        self._decode = encoding.decoder(self._struct or Any).decode
        self._encode = self._encode_in_order if any(c.has_dicts for c in codecs) else encoding.encode_sortable
        self._respells = any(codec.respells for codec in codecs)
        open_names = [name for name, codec in signature.codecs.items() if codec.has_any]
        self._open_values = attrgetter(*open_names) if open_names else None
        timed_names = [name for name, codec in signature.codecs.items() if not codec.is_exact]
        self._timed_values = attrgetter(*timed_names) if timed_names else None
        self._has_shapes = bool(signature.optional) or signature.sees_shape
        self._shapes: dict[object, str | None] = {}
        self._sorted_names = sorted(signature.parameters)

    def write(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[bytes, str | None]:
        """The call's payload, and the text of its shape if the worker needs one."""
        if self._struct is not None:
            try:
                given = self._struct(*args, **kwargs)
                payload = self._encode(given)
                back = self._decode(payload)
                open_values, timed_values = self._open_values, self._timed_values
                if (
                    given == back
                    and (not open_values or classes.has_only_builtins(open_values(given)))
                    and (not timed_values or is_identical(timed_values(given), timed_values(back)))
                ):
                    if self._respells:
                        payload = self._encode(back)
                    if not self._has_shapes:
                        return payload, None
                    return payload, self._shapes[(len(args), *kwargs) if kwargs else len(args)]
            except Exception:
                pass  # The long way finds the notes or the shape, or explains the fault.
        payload, shape = self.write_in_full(args, kwargs)
        text = shape.text()
        if self._struct is not None and not shape.notes:
            self._shapes[(len(args), *kwargs) if kwargs else len(args)] = text
        return payload, text

    def _encode_in_order(self, struct: Any) -> bytes:
        return encoding.encode_in_order({name: getattr(struct, name) for name in self._sorted_names})

    def write_in_full(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, plain_payload: bool = False
    ) -> tuple[bytes, Shape]:
        """With `plain_payload`, all notes go in the shape, and not only those that a worker may ignore."""
        signature, passed = self._signature, self._bind(args, kwargs)
        fields = {name: data for name, data in signature.defaults.items() if name not in passed}
        defaults = tuple(fields)
        details: dict[str, notes.Note] = {}
        essential: dict[str, notes.Note] = {}
        for name, value in passed.items():
            if name in signature.defaults or not _is_default(value, signature.parameters[name].default):
                fields[name], note = self._write_one(name, value)
                if note:
                    (essential if notes.essence(note) and not plain_payload else details)[name] = note
        if essential:
            # A worker that knows nothing of notes takes this for a new parameter, and puts the task back.
            fields[encoding.NOTES] = encoding.encode(essential)
        payload = encoding.encode({name: msgspec.Raw(data) for name, data in fields.items()})
        shape = Shape(defaults=defaults, notes=details, crc=crc32(payload) if details else 0)
        is_usual = signature.layout.is_usual(len(args), kwargs) and passed.keys() <= fields.keys()
        if signature.sees_shape and not is_usual:
            shape = msgspec.structs.replace(shape, positional=len(args), keywords=tuple(kwargs))
        return payload, shape

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        signature = self._signature
        if not kwargs and len(args) == len(signature.layout.positional) == len(signature.parameters):
            return dict(zip(signature.parameters, args, strict=True))
        try:
            return signature.declared.bind(*args, **kwargs).arguments
        except TypeError as error:
            options = (kwargs.keys() & TaskOptions.__optional_keys__) - signature.parameters.keys()
            hint = f". Options go first: .using({min(options)}=...).enqueue()" if options else ""
            if not hint and hasattr(signature.function, "__wrapped__"):
                hint = (
                    ". If a decorator supplies an argument, give that parameter a default. "
                    "If it takes one, name it in the wrapper as keyword-only"
                )
            raise PayloadError(
                f"the arguments do not fit {signature.name}{signature.declared}: {error}{hint}"
            ) from None

    def _write_one(self, name: str, value: Any) -> Written:
        task, codec = self._signature.name, self._signature.codecs[name]
        if codec.annotation.names(Iterable) and isinstance(value, Iterator):
            value = list(value)
        try:
            return codec.write(value)
        except PayloadError as error:
            reason, _, path = str(error).partition(" - at `$")
            raise PayloadError(
                f"the arguments do not fit task {task!r}: {reason} - at `$.{name}{path or '`'}"
            ) from None
        except notes.Changed as error:
            raise PayloadError(
                f"argument {name!r} of task {task!r} would not come back as it went in: {error}. "
                "Pass the type that the annotation names, or annotate the type that you pass."
            ) from None
