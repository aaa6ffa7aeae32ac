"""The inspector's methods for uniqueness keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias, get_args
from uuid import UUID

from soloq.errors import UsageError
from soloq.inspector import checks
from soloq.inspector.operation import operation
from soloq.inspector.paging import across_pages
from soloq.inspector.scoped import Scoped
from soloq.model import encoding, validation
from soloq.model.canonical import encode as encode_canonical
from soloq.model.task import Task, key_name
from soloq.model.unique import Unique
from soloq.snapshots import KeyInfo, KeyKind, Page
from soloq.store.connection.operation import Operation
from soloq.store.inspection import keys
from soloq.store.store import Store

KeyText: TypeAlias = str | int | UUID | bytes | Mapping[str, Any]
"""What `key=` gave, the values of the `by=` fields, or the whole payload."""


def _locate(
    store: Store, key: Task | str, text: KeyText | None, queue: str | None
) -> Operation[tuple[str, str]]:
    """The key's queue, and the name that it goes by."""
    queue, canonical = checks.optional_name("queue", queue), None
    if isinstance(key, Task):
        if text is not None:
            raise UsageError("a Task says what its key is: drop the text, or pass the task's type with it")
        queue, (name, _, canonical) = queue or key.options.queue, key.key_names()
    else:
        queue, name = queue or "default", checks.name("a key's name or type", key)
        if text is None:
            return queue, name
        if isinstance(text, Mapping):
            canonical = key_name(name, encode_canonical(dict(text)))
            text = encoding.encode(dict(text))
        elif not isinstance(text, bytes):
            # The policy spells the key, since `str` would give an enum member's name in place of its value.
            text = str(Unique(key=text).key).encode()
        name = key_name(name, text)
    return queue, (yield from keys.name_in_use(store, queue, name, canonical or name))


class KeyMethods(Scoped):
    @operation
    def key(
        self, key: Task | str, text: KeyText | None = None, *, queue: str | None = None
    ) -> Operation[KeyInfo | None]:
        """Read a uniqueness key: who holds it, and who waits for it. Returns None if it is free.

        Args:
            key: A `Task` that would have the key. Or a task type, together with `text`. Or a `KeyInfo.name`.
            text: What `key=` gave, or the values of the `by=` fields, or the whole payload.
            queue: The key's queue. By default, that of the `Task`, or else "default".
        """
        queue, name = yield from _locate(self.store, key, text, queue)
        return next(iter((yield from keys.describe(self.store, queue, [name.encode()]))), None)

    @operation
    def keys(
        self,
        queue: str,
        kind: KeyKind = "held",
        *,
        type: str | None = None,
        size: int = 30,
        cursor: int | None = None,
    ) -> Operation[Page[KeyInfo]]:
        """List one page of a queue's uniqueness keys, in no fixed order.

        Args:
            queue: The queue's name.
            kind: "held" (by a task, under a policy), "followed" (held, with tasks waiting behind), "cooling"
                or "timed". The last two have no index, so a page scans Redis until it is full.
            type: Only this task type, or a prefix as in "image:*".
            size: About how many keys to return.
            cursor: The previous page's `next_cursor`.
        """
        checks.choice("a kind of key", kind, get_args(KeyKind))
        type, size = checks.optional_name("type", type), checks.page_size(size)
        cursor = validation.count("cursor", cursor or 0, most=2**64 - 1)
        return (yield from keys.page(self.store, (yield from self._known(queue)), kind, type, cursor, size))

    def iter_keys(self, queue: str, kind: KeyKind = "held", *, type: str | None = None) -> Iterator[KeyInfo]:
        """Iterate over all pages of `keys`. A key that exists throughout is seen at least once."""
        return across_pages(partial(self.keys, queue, kind, type=type))

    @operation
    def cancel_key(
        self,
        key: Task | str,
        text: KeyText | None = None,
        *,
        queue: str | None = None,
        version: str | None = None,
    ) -> Operation[int]:
        """Cancel the task that holds a key, and all that wait behind it. Returns how many.

        A running holder keeps the key until it has stopped.

        Args:
            key: As for the method `key`.
            text: As for the method `key`.
            queue: As for the method `key`.
            version: A `KeyInfo.version`. If the key has changed since, raise KeyChangedError.
        """
        version = checks.optional_name("version", version)
        queue, name = yield from _locate(self.store, key, text, queue)
        return (yield from keys.cancel(self.store, queue, name, version))

    @operation
    def free_key(
        self,
        key: Task | str,
        text: KeyText | None = None,
        *,
        queue: str | None = None,
        version: str | None = None,
    ) -> Operation[bool]:
        """End a key's cooling period or timed lock. Returns False if it was already free.

        No task is changed. If a live task holds the key under a policy, it raises TaskStateError: use
        `cancel_key` instead. The arguments are the same.
        """
        version = checks.optional_name("version", version)
        queue, name = yield from _locate(self.store, key, text, queue)
        return (yield from keys.free(self.store, queue, name, version))
