"""A payload and a shape, back to the call. They may come from another version of the function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from zlib import crc32

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import astuple

from soloq.app.arguments import unknown
from soloq.app.arguments.notes import Note
from soloq.app.arguments.shape import Shape, read_shape
from soloq.app.arguments.signature import Signature
from soloq.app.arguments.sorted_sets import with_sorted_sets
from soloq.model import encoding
from soloq.store.messages import shape_of

_MOST_SHAPES = 64
_read_notes = msgspec.json.Decoder(dict[str, Note]).decode


class _Shortcut(NamedTuple):
    """How to make the calls of one shape from a struct of all the arguments."""

    positional: int
    keywords: tuple[str, ...]
    omitted: tuple[tuple[str, Any], ...]
    """The parameters that are not passed, and the defaults that the payload must have for them."""


class CallReader:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._function = signature.function
        codecs = signature.codecs
        self._has_models = any(codec.has_models for codec in codecs.values())
        # In the payload's order, so that `dropped_fields` can mostly compare bytes.
        fields: list[Any] = [
            (name, codecs[name].type, UNSET) if name in signature.optional else (name, codecs[name].type)
            for name in sorted(codecs)
        ]
        stored = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        self._decode = encoding.decoder(stored).decode
        # Most calls can be made straight from one struct.
        self._decode_call = encoding.decoder(signature.struct or Any).decode
        self._has_shortcuts = (
            signature.struct is not None and not self._has_models and self._has_plain_defaults()
        )
        is_plain = (
            self._has_shortcuts and not signature.sees_shape and all(c.is_exact for c in codecs.values())
        )
        # Where a type is left open, the shape may name a value's class.
        self._ignores_shape = is_plain and not any(codec.has_any for codec in codecs.values())
        self._all_by_position = is_plain and not signature.layout.keyword_only
        self._shortcut = lru_cache(_MOST_SHAPES)(self._find_shortcut)

    def _has_plain_defaults(self) -> bool:
        """Whether each default is a scalar that JSON gives back as it is. A list would be a copy."""
        signature = self._signature
        kinds = {name: type(signature.parameters[name].default) for name in signature.defaults}
        return all(
            kind in encoding.SCALARS and kind is type(signature.codecs[name].decode(signature.defaults[name]))
            for name, kind in kinds.items()
        )

    def _find_shortcut(self, text: str | None) -> _Shortcut | None:
        signature, shape = self._signature, read_shape(text)
        # With no shape, only the payload can tell a decorator which arguments were passed.
        if shape.notes or (not text and signature.optional and signature.sees_shape):
            return None
        omitted = {
            name: signature.parameters[name].default for name in signature.defaults if name in shape.defaults
        }
        passed = [name for name in signature.parameters if name not in omitted]
        args, kwargs = signature.layout.arrange(dict(zip(passed, passed, strict=True)), shape)
        if len(args) + len(kwargs) != len(passed):
            return None
        return _Shortcut(len(args), tuple(kwargs), tuple(omitted.items()))

    def sort_sets(self) -> None:
        """For a workflow, whose arguments must have one order in every process."""
        function = self._function
        if any(c.has_sets or c.has_custom or c.has_any for c in self._signature.codecs.values()):
            self._function = lambda *args, **kwargs: function(
                *with_sorted_sets(args), **with_sorted_sets(kwargs)
            )

    def call_instead(self, function: Callable[..., Any]) -> None:
        """For a test's patch, which gets the arguments as the caller wrote them."""
        self._function, self._has_shortcuts = function, False

    def call(self, task: Any) -> Any:
        """Make the call that a Task, or a stored message, stands for."""
        if self._has_shortcuts:
            try:
                struct = self._decode_call(task.payload)
            except encoding.DECODE_ERRORS:
                pass
            else:
                shape = None if self._ignores_shape else shape_of(task)
                if self._all_by_position and not shape:
                    return self._function(*astuple(struct))
                if shortcut := self._shortcut(shape):
                    positional, keywords, omitted = shortcut
                    for name, default in omitted:
                        if (value := getattr(struct, name)) != default or type(value) is not type(default):
                            break
                    else:
                        kwargs = {name: getattr(struct, name) for name in keywords}
                        return self._function(*astuple(struct)[:positional], **kwargs)
        args, kwargs = self.read_call(task.payload, read_shape(shape_of(task)))
        return self._function(*args, **kwargs)

    def read_call(self, payload: bytes, shape: Shape) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as the caller wrote them."""
        signature, values = self._signature, self._restored(payload, shape, strict=True)
        for name in shape.defaults:
            # If the default has changed since, or the payload was edited, the payload's value stands.
            if name in values and signature.codecs[name].encode(values[name]) == signature.defaults.get(name):
                del values[name]
        return signature.layout.arrange(values, shape)

    def read(self, payload: bytes, shape: str | None = None) -> dict[str, Any]:
        """Every parameter's value. Unknown fields are left out: only a call has to refuse them."""
        layout, values = self._signature.layout, self._restored(payload, read_shape(shape), strict=False)
        empty: dict[str | None, Any] = {layout.args: (), layout.kwargs: {}}
        parameters = self._signature.parameters
        return {name: values.get(name, empty.get(name, each.default)) for name, each in parameters.items()}

    def _restored(self, payload: bytes, shape: Shape, *, strict: bool) -> dict[str, Any]:
        details = shape.notes if shape.notes and shape.crc == crc32(payload) else {}
        values, notes = self.values(payload, shape.defaults, details, strict=strict)
        try:
            for name, note in notes.items():
                if name in values:
                    values[name] = self._signature.codecs[name].restore(values[name], note)
        except ValueError as error:
            raise unknown.error_for(self._signature.name, error) from None
        return values

    def values(
        self, payload: bytes, unpassed: Collection[str], details: Mapping[str, Note], *, strict: bool
    ) -> tuple[dict[str, Any], Mapping[str, Note]]:
        """The arguments that the payload has, as JSON gives them, and all their notes."""
        signature, notes, payload = self._signature, details, payload or b"{}"
        try:
            try:
                struct = self._decode(payload)
                is_misplaced = signature.layout.kwargs and self._has_parameter_in_kwargs(struct)
            except msgspec.ValidationError:
                is_misplaced = True
            if is_misplaced:
                payload, notes = self._rearranged(payload, unpassed, details, strict)
                struct = self._decode(payload)
        except encoding.DECODE_ERRORS as error:
            raise unknown.error_for(signature.name, error) from None
        if self._has_models and strict:
            for place in unknown.dropped_fields(payload, struct, self._decode):
                if not unknown.was_unset(place, {"in": notes}):
                    raise unknown.unknown_field(signature.name, place)
        values = {name: value for name in signature.codecs if (value := getattr(struct, name)) is not UNSET}
        return values, notes

    def _has_parameter_in_kwargs(self, struct: Any) -> bool:
        layout = self._signature.layout
        extra = getattr(struct, layout.kwargs or "")
        return extra is not UNSET and not layout.keywords.keys().isdisjoint(extra)

    def _rearranged(
        self, payload: bytes, unpassed: Collection[str], details: Mapping[str, Note], strict: bool
    ) -> tuple[bytes, dict[str, Note]]:
        """The payload with only this version's fields, and its notes."""
        layout, fields = self._signature.layout, encoding.split_fields(payload)
        notes = {**details, **_read_notes(fields.pop(encoding.NOTES, b"{}"))}
        others = {name: fields.pop(name) for name in list(fields) if name not in self._signature.parameters}
        others = {name: raw for name, raw in others.items() if name not in unpassed}
        if layout.kwargs:
            # A keyword moves into **kwargs when its parameter is removed, and out when one is added.
            extra = encoding.split_fields(fields.pop(layout.kwargs, b"{}")) | others
            inner = notes.get(layout.kwargs, {}).get("in", {}) | {n: notes[n] for n in others if n in notes}
            for name in extra.keys() & layout.keywords.keys():
                fields[name] = extra.pop(name)
                notes |= {name: inner.pop(name)} if name in inner else {}
            if extra:
                fields[layout.kwargs] = Raw(msgspec.json.encode(extra))
                notes |= {layout.kwargs: {"in": inner}} if inner else {}
        elif others and strict:
            raise unknown.unknown_field(self._signature.name, (min(others),))
        return msgspec.json.encode(fields), notes
