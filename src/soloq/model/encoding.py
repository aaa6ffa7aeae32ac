"""Values to and from JSON. Whatever the hash seed, a value has the same bytes: sets are sorted."""

from __future__ import annotations

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MappingView, Sequence
from datetime import date
from pathlib import PurePath
from typing import Any, get_args, get_origin

import msgspec

from soloq.errors import PayloadError
from soloq.model import models, secrets

DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
NOTES = "$soloq"
"""The field that says what JSON cannot say of the values beside it."""
SCALARS = frozenset({str, int, float, bool, type(None)})
split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_BASES: dict[type, Callable[[Any], Any]] = {str: str.__str__, int: int.__int__, float: float.__float__}


def _repair(dumped: Any, original: Any) -> Any:
    """`dumped` has sets as lists in hash order, and secrets as stars. `original` shows where."""
    if hasattr(original, "get_secret_value"):
        return _dump_other(original)
    if isinstance(dumped, list) and isinstance(original, set | frozenset):
        return sorted(map(_repair, dumped, original), key=encode)
    if isinstance(dumped, list | tuple) and isinstance(original, list | tuple | deque):
        return list(map(_repair, dumped, original)) if len(dumped) == len(original) else dumped
    if isinstance(dumped, dict) and isinstance(original, dict) and len(dumped) == len(original):
        return dict(zip(dumped, map(_repair, dumped.values(), original.values()), strict=True))
    if isinstance(dumped, dict) and (fields := models.fields_of(original)):
        if isinstance(original, msgspec.Struct):
            fields = dict(zip(original.__struct_encode_fields__, fields.values(), strict=True))
        return {name: _repair(value, fields.get(name)) for name, value in dumped.items()}
    return dumped


def _dump_pydantic(value: Any, by_alias: bool) -> Any:
    dumped = value.model_dump(mode="json", by_alias=by_alias, round_trip=True)
    kind: Any = type(value)
    if models.may_hold_sets_or_secrets(kind):
        return _repair(dumped, value.model_dump(by_alias=by_alias, round_trip=True))
    return dumped


def _dump_other(value: Any) -> Any:
    """The JSON form of what msgspec has none for."""
    kind: Any = type(value)
    if models.is_pydantic(kind):
        return _dump_pydantic(value, by_alias=True)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, date):
        return value.isoformat()
    for base, as_base in _BASES.items():
        if isinstance(value, base):
            return as_base(value)
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == () and type(value.item()) in SCALARS:
        return value.item()
    if hasattr(value, "get_secret_value"):
        return secrets.reveal(value, encode_in_order)
    if models.is_pydantic_type(kind):
        return models.adapter(kind).dump_python(value, mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range | deque | MappingView):
        return list(value)  # type: ignore[arg-type]
    if (kind.__module__, kind.__name__) == ("django.utils.functional", "__proxy__"):
        # Only the caller knows whose language is meant.
        raise TypeError("a lazy string of Django's has no JSON form, so pass str() of it")
    raise TypeError(f"the type {kind.__qualname__} has no JSON form")


def _dump_readably(value: Any) -> Any:
    """As `_dump_other`, but a model that would not read its own aliases is written by its fields' names."""
    kind: Any = type(value)
    if models.is_pydantic(kind):
        return _dump_pydantic(value, by_alias=not models.has_one_way_alias(kind))
    return _dump_other(value)


def _load_other(kind: Any, value: Any) -> Any:
    if kind is object:
        return value
    if load := getattr(kind, "__soloq_load__", None):
        return load(value)
    if models.is_pydantic(kind):
        by_name = {"by_name": True} if models.has_one_way_alias(kind) else {}
        return kind.model_validate_json(_encode_as_is(value), **by_name)
    origin: Any = get_origin(kind) or kind
    if models.is_pydantic_type(origin):
        return models.adapter(kind).validate_json(_encode_as_is(value))
    if origin in (Iterable, deque):
        items = convert(value, list[(*get_args(kind), Any)[0]])  # type: ignore[misc]
        return deque(items) if origin is deque else items
    if origin in (Counter, OrderedDict, defaultdict):
        keys, values, *_ = *get_args(kind), Any, Any
        entries = convert(value, dict[keys, values])  # type: ignore[valid-type]
        return defaultdict(None, entries) if origin is defaultdict else origin(entries)
    for base in (PurePath, *_BASES):
        if base in getattr(origin, "__mro__", ()):
            return origin(convert(value, str if base is PurePath else base))
    raise TypeError(f"the type {getattr(kind, '__qualname__', kind)} cannot be read from JSON")


def decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_load_other)


def convert(value: Any, kind: Any) -> Any:
    """What the JSON of `value` gives when it is read as a `kind`."""
    return msgspec.json.decode(_encode_as_is(value), type=kind, dec_hook=_load_other)


_encode_as_is = msgspec.json.Encoder(enc_hook=_dump_readably).encode
_encode_by_alias = msgspec.json.Encoder(enc_hook=_dump_other).encode
encode_sortable = msgspec.json.Encoder(order="sorted", enc_hook=_dump_other).encode
"""A quicker `encode`, for string keys and sets whose members have an order. It raises as msgspec does."""


def _unwritable(error: Exception) -> PayloadError:
    return PayloadError(
        f"cannot write this as JSON: {error}. Use JSON's own types, a dataclass, or a msgspec or "
        "pydantic model; for anything else, pass its id."
    )


def _sortable(value: Any) -> Any:
    try:
        return msgspec.to_builtins(value, order="sorted", str_keys=True, enc_hook=_dump_other)
    except TypeError:
        return _sorted_by_json(value)


def _sorted_by_json(value: Any) -> Any:
    return _repair(msgspec.to_builtins(value, str_keys=True, enc_hook=_dump_other), value)


def encode(value: Any) -> bytes:
    """JSON with sorted keys. Uniqueness keys are named after it, so its bytes must never change."""
    try:
        try:
            return encode_sortable(value)
        except TypeError:
            return encode_sortable(_sortable(value))
    except Exception as error:
        raise _unwritable(error) from None


def encode_nested_sets(value: Any) -> bytes:
    """`encode` for sets of sets. They compare by inclusion, so sorting leaves them in hash order."""
    return encode(_sorted_by_json(value))


def key_text(key: Any) -> str:
    """A dict's key as JSON has it."""
    if type(key) is str:
        return key
    written = _builtins(key)
    if isinstance(written, Sequence | dict) and not isinstance(written, str):
        raise TypeError(f"a {type(key).__qualname__} cannot be the key of a JSON object")
    return written if isinstance(written, str) else _encode_as_is(written).decode()


def _builtins(value: Any) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, dict):
        return {key_text(key): _builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_builtins, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_builtins, value), key=encode)
    return _repair(msgspec.to_builtins(value, str_keys=True, enc_hook=_dump_readably), value)


def encode_in_order(value: Any, *, sort_sets: bool = False) -> bytes:
    """JSON whose keys keep their order. `sort_sets` takes a walk in Python, so it is left to the caller."""
    try:
        try:
            return _encode_as_is(_builtins(value) if sort_sets else value)
        except TypeError:
            return _encode_as_is(_builtins(value))
    except Exception as error:
        raise _unwritable(error) from None


def encode_for_others(value: Any) -> bytes:
    """As `encode_in_order`, but every model is written by its aliases, as another program expects."""
    try:
        return _encode_by_alias(value)
    except TypeError:
        return _encode_by_alias(_sorted_by_json(value))


def encode_finite(value: Any, encode: Callable[[Any], bytes] = encode) -> bytes:
    """For a value that no round trip checks. `encode` would turn NaN and infinity into null."""
    encoded = encode(value)
    if b"null" in encoded:
        try:
            json.dumps(msgspec.to_builtins(value, str_keys=True, enc_hook=_dump_other), allow_nan=False)
        except ValueError:
            raise PayloadError(
                "JSON cannot hold NaN or infinity: use None or a string in its place"
            ) from None
        except TypeError:
            pass  # Only msgspec.Raw is left, and that is JSON already.
    return encoded
