"""One value of one annotation, to JSON and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import partial
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec
from msgspec import inspect

from soloq.app.arguments import classes, notes
from soloq.app.arguments.hints import Annotation
from soloq.app.arguments.unknown import dropped_fields
from soloq.errors import PayloadError
from soloq.model import encoding, models, secrets

_SETS = inspect.SetType, inspect.FrozenSetType
_TIMES = inspect.DateTimeType, inspect.TimeType
_DICTS = inspect.DictType, inspect.TypedDictType, inspect.AnyType, inspect.CustomType
_AS_GIVEN = (
    *(inspect.IntType, inspect.StrType, inspect.BoolType, inspect.BytesType, inspect.NoneType),
    *(inspect.AnyType, inspect.UnionType, inspect.ListType, inspect.DictType, inspect.CustomType),
)
_MODELS = inspect.StructType, inspect.DataclassType, inspect.TypedDictType, inspect.CustomType


class _Loader(type):
    """A class that only tells the decoder which function to call. That may return anything."""

    def __instancecheck__(cls, value: object) -> bool:
        return True


def _loaded_by(load: Callable[[Any], Any]) -> Any:
    return _Loader("Loaded", (), {"__soloq_load__": staticmethod(load)})


def _refuse(reason: str, value: Any) -> Any:
    raise TypeError(reason)


def _best_member(decoders: Sequence[Callable[[bytes], Any]], stored: Any) -> Any:
    """The first member of a union that writes the same JSON, or else that keeps all of it, or else fits."""
    data, fits, errors = msgspec.json.encode(stored), [], []
    for decode in decoders:
        try:
            value = decode(data)
        except msgspec.ValidationError as error:
            errors.append(error)
            continue
        if encoding.encode_in_order(value) == data:
            return value
        fits.append((value, decode))
    if not fits:
        text = f"No member of the union fits: {'; '.join(map(str, errors))}"
        raise ValueError(text) from ExceptionGroup("its members' errors", errors)
    return min(fits, key=lambda fit: any(dropped_fields(data, *fit)))[0]


def _one_of(choices: Sequence[Any], stored: Any) -> Any:
    """msgspec has no Literal of an enum's members. The error is worded as its own, for `is_new_value`."""
    for choice in choices:
        if encoding.encode(choice) == encoding.encode(stored):
            return choice
    raise ValueError(f"Invalid enum value {stored!r}")


def _is_readable(hint: Any) -> bool:
    try:
        encoding.decoder(hint)
    except TypeError:
        return False
    return True


def _readable(hint: Any, aliases: tuple[Any, ...] = ()) -> Any:
    """`hint`, with a loader in the place of each union whose members msgspec cannot tell apart."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is None and hasattr(hint, "__value__"):
        # msgspec cannot read an alias that holds itself, as one for JSON does.
        return Any if hint in aliases else _readable(hint.__value__, (*aliases, hint))
    if origin is Annotated:
        return Annotated[(_readable(arguments[0], aliases), *arguments[1:])]
    if origin is Literal and any(isinstance(each, Enum) for each in arguments):
        return _loaded_by(partial(_one_of, arguments))
    if origin in (None, Literal):
        return hint
    parts = tuple(_readable(each, aliases) for each in arguments)
    if origin not in (Union, UnionType):
        return hint if parts == arguments else origin[parts]
    if _is_readable(union := Union[parts]):  # noqa: UP007
        return union
    return _loaded_by(partial(_best_member, [encoding.decoder(member).decode for member in parts]))


def _within(kind: inspect.Type, seen: set[int]) -> Iterator[inspect.Type]:
    """Every type that `kind` is made of."""
    parts = [getattr(kind, name, None) for name in ("type", "item_type", "key_type", "value_type")]
    parts += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    for part in parts + [field.type for field in getattr(kind, "fields", ())]:
        if part is not None and id(part) not in seen:
            seen.add(id(part))
            yield part
            yield from _within(part, seen)


class Written(NamedTuple):
    data: bytes
    note: notes.Note | None


class Codec:
    """`problem` says why no value can be read as the annotation, if so."""

    def __init__(self, hint: Any) -> None:
        self.problem = ""
        try:
            self.type = _readable(hint)
            encoding.decoder(self.type)
            top = inspect.type_info(self.type)
        except (NameError, TypeError, ValueError, RecursionError) as error:
            self.problem = str(error)
            self.type = _loaded_by(partial(_refuse, f"its annotation cannot be used: {error}"))
            top = inspect.type_info(self.type)
        self.annotation = Annotation(hint)
        self.decode = encoding.decoder(self.type).decode
        kinds = [top, *_within(top, set())]
        sets = [kind for kind in kinds if isinstance(kind, _SETS)]
        self.has_models = any(isinstance(kind, _MODELS) for kind in kinds)
        self.has_dicts = any(isinstance(kind, _DICTS) for kind in kinds)
        self.has_sets = bool(sets)
        custom = [kind.cls for kind in kinds if isinstance(kind, inspect.CustomType)]
        # A pydantic model sorts its own sets, and has already made floats of its ints.
        has_other = not all(map(models.is_pydantic, custom))
        self._sorts_sets = self.has_sets or has_other
        self.has_any = any(isinstance(kind, inspect.AnyType) for kind in kinds)
        self.respells = has_other or not all(isinstance(kind, _AS_GIVEN) for kind in kinds)
        """Whether what comes back may be written differently, as 1 is for a float."""
        self.nests_sets = any(isinstance(inner, _SETS) for outer in sets for inner in _within(outer, set()))
        self.has_custom = bool(custom)
        self.is_exact = not custom and not any(isinstance(kind, _TIMES) for kind in kinds)
        """Whether `==` is proof that a value came back whole."""

    def encode(self, value: Any) -> bytes:
        return secrets.marking(self._encode, value) if self.has_custom else self._encode(value)

    def _encode(self, value: Any) -> bytes:
        if self.has_dicts:
            return encoding.encode_in_order(value, sort_sets=self._sorts_sets)
        return encoding.encode_nested_sets(value) if self.nests_sets else encoding.encode(value)

    def is_same(self, value: Any, back: Any) -> bool:
        """A quick proof that a value came back whole and needs no note."""
        return self.is_exact and value == back and (not self.has_any or classes.has_only_builtins(value))

    def write(self, value: Any, *, is_result: bool = False) -> Written:
        """Raises PayloadError if the value does not fit, and notes.Changed if it would arrive as another."""
        try:
            back, note = self.decode(data := self.encode(value)), None
            if not self.is_same(value, back):
                if self.has_any and not self._sorts_sets:
                    # There may be sets after all, where the annotation leaves the type open.
                    data = secrets.marking(partial(encoding.encode_in_order, sort_sets=True), value)
                    back = self.decode(data)
                note = notes.compare(value, back, self.annotation, is_result=is_result)
            return Written(self.encode(back) if self.respells else data, note)
        except (TypeError, *encoding.DECODE_ERRORS) as error:
            # NaN is written as null, which is all that the decoder could complain of.
            encoding.encode_finite(value, self.encode)
            raise PayloadError(str(error)) from None

    def restore(self, value: Any, note: notes.Note) -> Any:
        """Raises ValueError if the note does not fit the value, as after an edit."""
        try:
            return notes.restore(value, note, self.annotation)
        except (AttributeError, LookupError, TypeError, *encoding.DECODE_ERRORS) as error:
            raise ValueError(f"{encoding.NOTES} does not fit the value: {error}") from None
