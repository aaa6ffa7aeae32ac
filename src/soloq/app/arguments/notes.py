"""What a value loses on its trip through JSON, as a note from which the reader restores it.

A note is a JSON object. docs/stored-format.md lists its fields.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, MappingView
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from soloq.app.arguments import classes
from soloq.app.arguments.hints import Annotation
from soloq.app.arguments.identical import is_identical
from soloq.app.arguments.sorted_sets import SortedFrozenSet, SortedSet
from soloq.model import encoding, models, validation
from soloq.model.secrets import STARS

Note: TypeAlias = dict[str, Any]

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
# Stored data can name these classes, and those in the function's annotations. It can name no other.
_LEAVES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (str, int, float, bool, type(None), bytes, bytearray, UUID, Decimal)},
    **{kind.__name__: kind for kind in (datetime, date, time, timedelta, PurePosixPath, PureWindowsPath)},
    "Path": Path,
}
_NAMES = {kind: name for name, kind in (_CONTAINERS | _LEAVES).items()} | {type(Path()): "Path"}
_SETS = set, frozenset
_SEQUENCES = list, tuple, deque, range, MappingView
_DETAILS = "zone", "fold", "unset", "class", "key_classes"
"""Fields of a note that a reader may ignore, and still get an equal value."""


class Changed(ValueError):
    """A value would arrive as another, and no note can prevent that."""

    def __init__(self, given: Any, back: Any) -> None:
        # What comes back of a secret is its plain text.
        other = f"a plain {type(back).__name__}" if STARS in repr(given) else validation.brief(back)
        super().__init__(f"{validation.brief(given)} would arrive as {other}")


class UnknownTypeError(ValueError):
    """A note names a type that this version of the code does not have there."""


def _sorted(members: Iterable[Any]) -> list[Any]:
    return sorted(members, key=lambda member: encoding.encode_in_order(member, sort_sets=True))


def parts_of(whole: Any, *, as_set: bool = False) -> dict[str, Any] | None:
    """What a model or a container holds, by label: a field's name, a key's text or an index."""
    if (fields := models.fields_of(whole)) is not None:
        return fields
    if isinstance(whole, Mapping):
        return {encoding.key_text(key): item for key, item in whole.items()}
    if as_set or isinstance(whole, _SETS):
        whole = _sorted(whole)
    return {str(index): item for index, item in enumerate(whole)} if isinstance(whole, _SEQUENCES) else None  # type: ignore[arg-type]


def _as(name: str, value: Any, annotation: Annotation) -> Any:
    kind = annotation.member(name) or _LEAVES.get(name)
    if kind is None:
        raise UnknownTypeError(f"the type `{name}`")
    return encoding.convert(value, kind)


def _key_as(name: str, key: Any) -> Any:
    text = encoding.key_text(key)
    is_json = name in ("int", "float", "bool", "NoneType")
    return encoding.convert(msgspec.Raw(text) if is_json else text, _LEAVES[name])


def compare(given: Any, back: Any, annotation: Annotation, *, is_result: bool = False) -> Note | None:
    """The note that makes `given` of `back`, or None if it needs none. Raises Changed if no note can.

    A result is there already and cannot be refused, so its note says what was lost.
    """
    if type(given) in (SortedSet, SortedFrozenSet):
        given = set(given) if isinstance(given, set) else frozenset(given)
    kind = type(given)
    is_plain = kind in encoding.SCALARS or (annotation.is_open and classes.has_only_builtins(given))
    if (is_plain and given == back) or is_identical(given, back):
        return None
    try:
        note: Note = {}
        if kind is not type(back):
            if annotation.names(kind) or (kind in _NAMES and annotation.allows(_NAMES[kind])):
                note["as"] = name = _NAMES.get(kind, kind.__name__)
                back = back if name in _CONTAINERS else _as(name, back, annotation)
            elif not _stands_for(back, given, annotation):
                if is_result and not annotation.is_open and not issubclass(kind, type(back)):
                    return None
                raise Changed(given, back)
        if kind is defaultdict is type(back) or (annotation.is_open and kind is not type(back)):
            note |= {"class": name} if (name := _class_name(given, back)) else {}
        return note | _compare_alike(given, back, annotation, is_result) or None
    except (Changed, *encoding.DECODE_ERRORS) as error:
        changed = error if isinstance(error, Changed) else Changed(given, back)
        if not is_result:
            raise changed from None
        return {"lost": str(changed)}


def _class_name(given: Any, back: Any) -> str:
    try:
        return classes.name_of(given) or ""
    except LookupError:
        raise Changed(given, back) from None


def _stands_for(back: Any, given: Any, annotation: Annotation) -> bool:
    """Whether `back`, though of another class, is what the annotation asks to be made of `given`."""
    if models.fields_of(given) is not None:
        return False
    if isinstance(given, Mapping):
        return isinstance(back, dict) and not classes.hides_values(given)
    if isinstance(given, _SETS):
        return isinstance(back, _SETS) or (isinstance(back, list) and annotation.takes_set_as_list())
    if isinstance(given, _SEQUENCES):
        is_list = isinstance(given, list) and isinstance(back, list)
        return is_list or (isinstance(back, _SEQUENCES) and not annotation.is_open)
    return bool(given == back)


def _compare_alike(given: Any, back: Any, annotation: Annotation, is_result: bool) -> Note:
    if isinstance(given, datetime | time):
        return _compare_times(given, back)
    if isinstance(given, deque) and given.maxlen is not None:
        raise Changed(given, back)
    if (ours := parts_of(given)) is None:
        if given != back:
            raise Changed(given, back)
        return {}
    theirs = parts_of(back, as_set=isinstance(given, _SETS))
    if theirs is None or ours.keys() != theirs.keys():
        raise Changed(given, back)
    note: Note = {}
    if isinstance(given, Mapping) and given.keys() != back.keys():
        note["keys"] = _compare_keys(given, back)
    if isinstance(given, Mapping) and not encoding.SCALARS.issuperset(map(type, given)):
        if annotation.has_open_keys and (names := _key_classes(given, back)):
            note["key_classes"] = names
    elif models.is_pydantic(type(given)):
        if given.__pydantic_private__ != back.__pydantic_private__:
            raise Changed(given, back)
        if unset := back.model_fields_set - given.model_fields_set:
            note["unset"] = sorted(unset)
    annotation_of, inner = annotation.parts(type(back)), {}
    for label, part in ours.items():
        other = theirs[label]
        if part is other or (type(part) in encoding.SCALARS and part == other):
            continue
        if found := compare(part, other, annotation_of(label), is_result=is_result):
            inner[label] = found
    return note | {"in": inner} if inner else note


def _compare_times(given: Any, back: Any) -> Note:
    # In the hour that daylight saving repeats, Python calls no two zones' times equal.
    is_instant = isinstance(given, datetime) and given.tzinfo and back.tzinfo
    if given != back and not (is_instant and given.timestamp() == back.timestamp()):
        raise Changed(given, back)
    if isinstance(given.tzinfo, ZoneInfo) and given.tzinfo.key:
        return {"zone": given.tzinfo.key}
    return {"fold": 1} if given.fold and given.tzinfo is None else {}


def _key_classes(given: Mapping[Any, Any], back: Any) -> dict[str, str]:
    return {encoding.key_text(key): name for key in given if (name := _class_name(key, back))}


def _compare_keys(given: Mapping[Any, Any], back: Mapping[Any, Any]) -> str | dict[str, str]:
    """The type of all keys, or that of each key which changed."""
    changed = [key for key in given if key not in back]
    names = {encoding.key_text(key): _NAMES.get(type(key), "") for key in changed}
    if len(given) != len(back) or not _LEAVES.keys() >= set(names.values()):
        raise Changed(given, back)
    if [_key_as(name, text) for text, name in names.items()] != changed:
        raise Changed(given, back)
    kinds = set(names.values())
    return kinds.pop() if len(kinds) == 1 and len(names) == len(given) else names


def restore(value: Any, note: Note, annotation: Annotation) -> Any:
    """What was given, from what its JSON gave and its note. It may change `value` in place."""
    name = note.get("as")
    if name and name not in _CONTAINERS:
        value = _as(name, value, annotation)
    if inner := note.get("in"):
        value = _restore_parts(value, inner, annotation, as_set=name in ("set", "frozenset"))
    if name in _CONTAINERS:
        value = _CONTAINERS[name](encoding.convert(value, list) if type(value) in (str, dict) else value)
    if keys := note.get("keys"):
        names = {key: keys if isinstance(keys, str) else keys.get(encoding.key_text(key)) for key in value}
        _replace_keys(value, [_key_as(kind, key) if kind else key for key, kind in names.items()])
    if keys := note.get("key_classes"):
        _replace_keys(value, [classes.restore(key, keys.get(encoding.key_text(key), "")) for key in value])
    if "class" in note:
        value = classes.restore(value, note["class"])
    if "fold" in note and isinstance(value, datetime | time):
        value = value.replace(fold=1)
    if "unset" in note and models.is_pydantic(type(value)):
        value.model_fields_set.difference_update(note["unset"])
    if "zone" in note and isinstance(value, datetime | time):
        # A machine that does not know the zone still has the right instant.
        with suppress(KeyError, OverflowError):
            value = _in_zone(value, ZoneInfo(note["zone"]))
    return value


def applicable(note: Note, value: Any, annotation: Annotation) -> Note:
    """A note that was written without this annotation, less the parts that would break it."""
    name, is_open = note.get("as", ""), annotation.is_open
    if annotation.member(name) and name not in _CONTAINERS:
        return note
    if name and is_open and name not in _NAMES.values():
        return {}
    fits = {"as": annotation.allows(name), "class": is_open, "in": False}
    fits |= dict.fromkeys(("keys", "key_classes"), annotation.has_open_keys)
    parts, annotation_of = parts_of(value) or {}, annotation.parts(type(value))
    inner = {
        label: applicable(each, parts[label], annotation_of(label))
        for label, each in note.get("in", {}).items()
        if label in parts
    }
    return {field: part for field, part in note.items() if fits.get(field, True)} | {"in": inner}


def _replace_keys(mapping: dict[Any, Any], keys: list[Any]) -> None:
    """In place, so that it keeps its class."""
    items = list(zip(keys, mapping.values(), strict=True))
    mapping.clear()
    for key, item in items:
        mapping[key] = item


def _in_zone(moment: Any, zone: ZoneInfo) -> Any:
    if isinstance(moment, time):
        return moment.replace(tzinfo=zone)
    # `astimezone` alone would move a time that daylight saving skips.
    same_clock = (moment.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    return next((each for each in same_clock if each.utcoffset() == moment.utcoffset()), None) or (
        moment.astimezone(zone)
    )


def _restore_parts(whole: Any, notes: Mapping[str, Note], annotation: Annotation, *, as_set: bool) -> Any:
    if (parts := parts_of(whole, as_set=as_set)) is None:
        return whole
    kind: Any = type(whole)
    annotation_of, is_model = annotation.parts(kind), models.field_defaults(kind) is not None
    for label in notes.keys() & parts.keys():
        parts[label] = restore(parts[label], notes[label], annotation_of(label))
        if is_model:
            models.set_field(whole, label, parts[label])
    if is_model:
        return whole
    if isinstance(whole, dict):
        # A Counter's `update` would add.
        for key, part in zip(list(whole), parts.values(), strict=True):
            whole[key] = part
        return whole
    return getattr(kind, "_make", kind)(parts.values())


def essence(note: Note | None) -> Note:
    """The note without its details. If it is empty, the JSON alone gives an equal value."""
    kept = {field: part for field, part in (note or {}).items() if field != "in" and field not in _DETAILS}
    inner = {label: part for label, each in (note or {}).get("in", {}).items() if (part := essence(each))}
    return kept | {"in": inner} if inner else kept
