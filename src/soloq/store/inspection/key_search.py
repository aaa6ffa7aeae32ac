"""Search held, cooling and timed uniqueness keys together, in small batches."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from soloq.model import encoding
from soloq.model.task import key_name
from soloq.snapshots import KeyInfo, KeyKind
from soloq.store.connection.operation import Operation
from soloq.store.inspection import SCAN_COUNT, keys
from soloq.store.inspection.batches import BatchedSearch, KeyScan
from soloq.store.inspection.filters import text_request, unquoted
from soloq.store.store import Store


class KeySearch(BatchedSearch):
    """The held keys of each queue come from its index, and those that expire from a scan of Redis.

    text: looked for in a key's text and type and in its holder's payload, in any letter case. A key that was
        made from exactly this text is found however long it is, and so is one with this name or holder.
    type: the whole type, or a prefix as in "image:*".
    keep: how many of the matches to remember. All of them if None.
    kind: only "cooling" or only "timed" keys.
    """

    def __init__(
        self,
        store: Store,
        queues: Sequence[str],
        text: str | None,
        type: str | None,
        keep: int | None = None,
        *,
        kind: KeyKind | None = None,
    ) -> None:
        self._store, self._queues, self._keep = store, queues, keep
        self._kind, self._type, self._cursor = kind, type, 0
        self._wanted = text_request(text) | {"digests": _digests_of(text)} if text else None
        self._found: dict[tuple[str, str], KeyInfo | None] = {}
        self._held_left = [] if self._kind else list(self._queues)
        # This matches both `cooling:` and `unique:`.
        self._expiring = KeyScan(self._store, self._queues, f"[cu][on]*:{keys.name_pattern(type)}")

    @property
    def count(self) -> int:
        """How many keys match so far."""
        return len(self._found)

    @property
    def keys(self) -> list[KeyInfo]:
        """The kept matches, by type and text."""
        kept = filter(None, self._found.values())
        return sorted(kept, key=lambda key: (key.type, key.text or key.preview or "", key.queue, key.name))

    def next_batch(self) -> Operation[None]:
        """Check the next thousand keys or so."""
        for queue, names in (yield from self._next_names()).items():
            self.searched += len(names)
            for key in (yield from keys.describe(self._store, queue, names, self._wanted)):
                self._consider(key)
        self.complete = not self._held_left and self._expiring.complete

    def _next_names(self) -> Operation[dict[str, list[bytes]]]:
        if not self._held_left:
            kinds = [self._kind] if self._kind else keys.PREFIXES
            starts = tuple(keys.PREFIXES[kind].encode() for kind in kinds)
            page = {} if self._expiring.complete else (yield from self._expiring.next_page())
            return {q: [key.partition(b":")[2] for key in page[q] if key.startswith(starts)] for q in page}
        queue, pattern = self._held_left[-1], keys.name_pattern(self._type)
        self._cursor, names = yield from keys.scan(
            self._store, queue, "held", pattern, self._cursor, SCAN_COUNT
        )
        if not self._cursor:
            self._held_left.pop()
        return {queue: names}

    def _consider(self, key: KeyInfo) -> None:
        fits = keys.has_type(key, self._type) and (self._kind is None or keys.is_of_kind(key, self._kind))
        if fits and (key.queue, key.name) not in self._found:
            self._found[key.queue, key.name] = key if self._keep is None or self.count < self._keep else None


def _digests_of(typed: str) -> dict[str, bool]:
    materials = [typed.encode(), unquoted(typed).encode()]
    with suppress(*encoding.DECODE_ERRORS):
        # Keys that are made from arguments use canonical JSON, which nobody types.
        materials.append(encoding.encode(msgspec.json.decode(materials[1])))
    return {key_name("", material)[1:]: True for material in materials}
