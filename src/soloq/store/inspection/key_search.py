"""Search held, cooling and timed uniqueness keys together, in small batches."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from soloq.model import encoding
from soloq.model.task import key_name
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import KeyInfo
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import Operation
from soloq.store.inspection import SCAN_COUNT, keys, processes
from soloq.store.inspection.filters import stored_spellings
from soloq.store.operations.reading import glob_escaped, text
from soloq.store.store import Store


class _Scan(NamedTuple):
    """The index of one queue's held keys, or all expiring keys on the server of some queues."""

    queues: list[str]
    held: bool


class KeySearch:
    """Call `next_batch` until it is `complete`.

    text: looked for in a key's text, preview and type, in any letter case. A key that was made from
        exactly this text is found however long it is, and so is one with this name or holder.
    type: the whole type, or a prefix as in "image:*".
    keep: how many of the matches to remember. All of them if None.
    loosen: if nothing matches, search again with a looser `type`, as `TaskFilter.looser` gives it.
    """

    def __init__(
        self,
        store: Store,
        queues: Sequence[str],
        text: str | None,
        type: str | None,
        keep: int | None = None,
        *,
        loosen: bool = False,
    ) -> None:
        self._store, self._queues, self._keep = store, queues, keep
        self.type, self._loosen = type, loosen
        self._spellings = stored_spellings(text) if text else []
        self._digests = _digests_of(text) if text else ()
        self._scans: list[_Scan] | None = None
        self._cursor = 0
        self._found: dict[tuple[str, str], KeyInfo | None] = {}
        self.complete = False
        self.searched = 0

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
        if self._scans is None:
            servers = yield from processes.queues_by_server(self._store, self._queues)
            self._scans = [_Scan(on, False) for on in servers] + [_Scan([q], True) for q in self._queues]
        if self._scans:
            cursor, names = yield from self._scan(self._scans[-1])
            for queue, found in names.items():
                for key in (yield from keys.describe(self._store, queue, found)):
                    self._consider(key)
            self._cursor = cursor
            if not cursor:
                self._scans.pop()
        if self._scans:
            return
        if self._loosen and not self._found and (looser := TaskFilter(type=self.type).looser()):
            self.type, self._scans, self.searched = looser.type, None, 0
        else:
            self.complete = True

    def _scan(self, scan: _Scan) -> Operation[tuple[int, dict[str, list[bytes]]]]:
        store, first, pattern = self._store, scan.queues[0], keys.name_pattern(self.type)
        if scan.held:
            cursor, found = yield from keys.scan(store, first, "held", pattern, self._cursor, SCAN_COUNT)
            return cursor, {first: found}
        # One pass through the server serves all its queues, and both `cooling:` and `unique:`.
        match = f"{glob_escaped(store.global_key('{'))}*}}:[cu][on]*:{pattern}"
        command = ("SCAN", str(self._cursor), "MATCH", match, "COUNT", SCAN_COUNT)
        following, stored = raise_on_error(
            (yield from store.link.request(store.queue_key(first), [command]))[0]
        )
        names: dict[str, list[bytes]] = {}
        for queue in scan.queues if stored else ():
            for kind in keys.PREFIXES.values():
                prefix = store.queue_key(queue, kind).encode()
                if own := [key.removeprefix(prefix) for key in stored if key.startswith(prefix)]:
                    names.setdefault(queue, []).extend(own)
        return int(following), names

    def _consider(self, key: KeyInfo) -> None:
        self.searched += 1
        if (key.queue, key.name) not in self._found and keys.has_type(key, self.type) and self._has_text(key):
            self._found[key.queue, key.name] = key if self._keep is None or self.count < self._keep else None

    def _has_text(self, key: KeyInfo) -> bool:
        if not self._spellings or key.name.endswith(self._digests):
            return True
        shown = text(f"{key.text or key.preview or ''}\n{key.type}".encode().lower())
        # A part of a digest or of a random id would match by chance.
        ids = key.name.lower(), key.holder.lower()
        return any(spelling in shown or spelling in ids for spelling in self._spellings)


def _digests_of(typed: str) -> tuple[str, ...]:
    materials = [typed.encode()]
    with suppress(*encoding.DECODE_ERRORS):
        # Keys that are made from arguments use canonical JSON, which nobody types.
        materials.append(encoding.encode(msgspec.json.decode(typed)))
    return tuple(key_name("", material) for material in materials)
