"""Search held, cooling and timed uniqueness keys together, in small batches."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from soloq.model import encoding
from soloq.model.task import key_name
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import KeyInfo, KeyKind
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import Operation
from soloq.store.inspection import SCAN_COUNT, keys, processes
from soloq.store.inspection.filters import stored_spellings
from soloq.store.operations.reading import glob_escaped
from soloq.store.store import Store


class _Scan(NamedTuple):
    """The index of one queue's held keys, or all expiring keys on the server of some queues."""

    queues: list[str]
    held: bool


class KeySearch:
    """Call `next_batch` until it is `complete`.

    text: looked for in a key's text and type and in its holder's payload, in any letter case. A key that was
        made from exactly this text is found however long it is, and so is one with this name or holder.
    type: the whole type, or a prefix as in "image:*".
    keep: how many of the matches to remember. All of them if None.
    kind: only "cooling" or only "timed" keys.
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
        kind: KeyKind | None = None,
        loosen: bool = False,
    ) -> None:
        self._store, self._queues, self._keep = store, queues, keep
        self.type, self._kind, self._loosen = type, kind, loosen
        self._wanted = {"text": stored_spellings(text), "digests": _digests_of(text)} if text else None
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
            self._scans = [_Scan(on, False) for on in servers]
            self._scans += [] if self._kind else [_Scan([queue], True) for queue in self._queues]
        if self._scans:
            cursor, names = yield from self._scan(self._scans[-1])
            for queue, found in names.items():
                self.searched += len(found)
                for key in (yield from keys.describe(self._store, queue, found, self._wanted)):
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
            for kind in [keys.PREFIXES[self._kind]] if self._kind else keys.PREFIXES.values():
                prefix = store.queue_key(queue, kind).encode()
                if own := [key.removeprefix(prefix) for key in stored if key.startswith(prefix)]:
                    names.setdefault(queue, []).extend(own)
        return int(following), names

    def _consider(self, key: KeyInfo) -> None:
        fits = keys.has_type(key, self.type) and (self._kind is None or keys.is_of_kind(key, self._kind))
        if fits and (key.queue, key.name) not in self._found:
            self._found[key.queue, key.name] = key if self._keep is None or self.count < self._keep else None


def _digests_of(typed: str) -> dict[str, bool]:
    materials = [typed.encode()]
    with suppress(*encoding.DECODE_ERRORS):
        # Keys that are made from arguments use canonical JSON, which nobody types.
        materials.append(encoding.encode(msgspec.json.decode(typed)))
    return {key_name("", material)[1:]: True for material in materials}
