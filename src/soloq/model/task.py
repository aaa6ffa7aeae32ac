"""A task as Asynq knows it: a type, bytes and options."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from hashlib import md5
from types import MappingProxyType
from typing import Any, Protocol, Unpack

from soloq.errors import PayloadError
from soloq.model import encoding, secrets, validation
from soloq.model.options import DEFAULTS, Options, TaskOptions
from soloq.model.unique import Unique


class Origin(Protocol):
    """The task function that made a task."""

    @property
    def first_type(self) -> str:
        """The oldest of its names."""

    @property
    def payload_is_key(self) -> bool:
        """Whether both `key_forms` of a whole payload are always the payload itself."""

    def check_key(self, unique: Unique) -> None: ...
    def key_forms(self, payload: bytes, by: Collection[str] | None) -> tuple[bytes, bytes]: ...
    def read_arguments(self, payload: bytes, shape: str | None = None) -> Mapping[str, Any]: ...
    def read_result(self, result: bytes) -> Any: ...


class Task:
    """A task that is ready to enqueue: a type, a payload and options.

    For a task function, build one with its `.task(...)`. For a JSON payload, use `Task.json`.

    Args:
        type: The name that tells a worker which handler to call.
        payload: Any bytes. None is Go's nil payload, which differs from `b""` only in its uniqueness key.
        **options: `TaskOptions`.
    """

    __slots__ = ("_key_bytes", "options", "origin", "payload", "shape", "type")

    type: str
    payload: bytes
    options: Options
    origin: Origin | None
    shape: str | None
    """How a task function's call was written. It is stored in a header, and is no part of a key."""

    def __init__(self, type: str, payload: bytes | None = None, **options: Unpack[TaskOptions]) -> None:
        if payload is not None and not isinstance(payload, bytes | bytearray | memoryview):
            raise PayloadError(
                f"a payload must be bytes, not {validation.brief(payload)}: encode it, or use Task.json"
            )
        self.type = validation.visible_name("a task's type", type)
        self.payload = bytes(payload or b"")
        self.options = DEFAULTS.updated(options) if options else DEFAULTS
        self.origin = None
        self.shape = None
        self._key_bytes = None if payload is None else self.payload

    @staticmethod
    def json(type: str, value: Any, **options: Unpack[TaskOptions]) -> Task:
        """Build a task with a JSON payload.

        Args:
            type: The name that tells a worker which handler to call.
            value: The payload. Its keys are sorted, so their order does not affect uniqueness.
            **options: `TaskOptions`.
        """
        in_sorted_order = encoding.encode_finite(value)
        task = Task(type, secrets.marking(encoding.encode_for_others, value), **options)
        task._key_bytes = in_sorted_order
        return task

    @property
    def headers(self) -> Mapping[str, str]:
        """The task's headers, read-only. To change them, call `using(headers=...)`."""
        return MappingProxyType(self.options.headers or {})

    @property
    def fair_key(self) -> str | None:
        """The task's fair key: `fair_key=`, or else the value that `fair=` finds in its arguments."""
        options = self.options
        return options.fair_key or (options.fair.key_of(self) if options.fair else None)

    def using(self, **options: Unpack[TaskOptions]) -> Task:
        """Return a copy with these `TaskOptions` on top of its own."""
        return self.with_options(self.options.updated(options))

    def with_options(self, options: Options) -> Task:
        """Return a copy with exactly these options, which are already checked."""
        if self.origin is not None and isinstance(options.unique, Unique):
            self.origin.check_key(options.unique)
        task = trusted_task(self.type, self.payload, options, self.origin, self.shape)
        task._key_bytes = self._key_bytes
        return task

    def unique_key(self) -> tuple[str, str]:
        """The name of its uniqueness key within a queue, and the text that stands for the payload, if any."""
        return self.key_names()[:2]

    def key_names(self) -> tuple[str, str, str | None]:
        """`unique_key`, then the key's canonical name, which all equal calls share, if that is another."""
        unique, origin = self.options.unique, self.origin
        by, key = (unique.by, unique.key) if isinstance(unique, Unique) else (None, None)
        if by is None and key is None and (origin is None or origin.payload_is_key):
            return key_name(self.type, self._key_bytes), "", None
        if origin is not None and key is None:
            spelt, canonical = origin.key_forms(self.payload, by)
            text = "" if by is None else spelt.decode()
        else:
            assert isinstance(unique, Unique)
            arguments = origin.read_arguments(self.payload, self.shape) if origin and callable(key) else None
            # A key function of a raw task may well read the payload as bytes.
            keyed = self if origin else trusted_task(self.type, self.sorted_payload(), self.options)
            text = unique.key_text(keyed, arguments)
            spelt = canonical = text.encode()
        text = secrets.concealed(text, self.payload)
        if origin is None or (spelt == canonical and origin.first_type == self.type):
            return key_name(self.type, spelt), text, None
        return key_name(self.type, spelt), text, key_name(origin.first_type, canonical)

    def sorted_payload(self) -> bytes:
        """Its payload, without the order of the dicts that it was made from."""
        return self.origin.key_forms(self.payload, None)[0] if self.origin else self._key_bytes or b""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Task):
            return NotImplemented
        return (self.type, self.payload, self.options) == (other.type, other.payload, other.options)

    def __hash__(self) -> int:
        return hash((self.type, self.payload))

    def __repr__(self) -> str:
        return f"Task({self.type!r}, {validation.brief(secrets.masked(self.payload[:100]))})"


_new_task: Callable[[type[Task]], Task] = object.__new__


def trusted_task(
    type: str, payload: bytes, options: Options, origin: Origin | None = None, shape: str | None = None
) -> Task:
    """A task from parts that are already checked, or that come from the store."""
    task = _new_task(Task)
    task.type = type
    task.payload = payload
    task.options = options
    task.origin = origin
    task.shape = shape
    task._key_bytes = payload
    return task


def key_name(type: str, material: bytes | None) -> str:
    """Asynq's name for a lock, less its queue prefix. Every policy names its keys the same way."""
    return f"{type}:{'' if material is None else md5(material, usedforsecurity=False).hexdigest()}"
