"""Find the journal's entry for what a body asks for, and notice when the two no longer match."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from soloq.errors import RunHeldError
from soloq.features.workflows.entry import Entry
from soloq.features.workflows.journal import Journal
from soloq.features.workflows.records import Kind
from soloq.features.workflows.step import Step

_REMEDY = "Put the old code back, or guard the edit with flow.changed"
_VARIES = (
    "If the code has not changed, the body is not deterministic: use flow.now and flow.uuid for what varies, "
    "and sort any set that you made before you loop over it"
)


def describe(kind: Kind, name: str) -> str:
    if kind in ("task", "detached"):
        return f"a call of {name!r}"
    if kind == "race":
        return f"flow.first({', '.join(name.splitlines())})"
    if kind == "join":
        return "the await of a started step"
    return {"signal": f"flow.signal({name!r})", "sleep": "flow.sleep"}.get(kind, f"flow.{name}")


class Matcher:
    """An equal call matches the earliest entry that the body has not yet asked for."""

    last_effect = 0
    """The number of the newest step that the body had begun when it last cleaned up."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._matched = 0
        """How many of the required entries."""
        self._next = self._next_ordered = self._indexed = 0
        self._index: dict[tuple[str, str, bytes], deque[Entry]] = {}
        self._furthest: Entry | None = None
        """Of the entries that this await has matched out of turn."""

    @property
    def unasked(self) -> int:
        """How many required entries the body has not reached. While there are any, it repeats its past."""
        return self._journal.required - self._matched

    def take(self, entry: Entry) -> Entry:
        entry.matched = True
        if entry.required:
            self._matched += 1
        return entry

    def release(self, entry: Entry) -> None:
        """Call it before an entry is asked for again, and `take` after."""
        self._matched -= entry.required

    def find(self, kind: Kind, names: Sequence[str], step: Step[Any] | None = None) -> Entry | None:
        entry = self._find(kind, names, step)
        # A run that was resumed after its clean-up, and has done more since, must clean up anew.
        while entry and entry.number < self.last_effect and entry.asked.cleans_up and entry.status == "ok":
            entry = self._find(kind, names, step)
        return entry

    def _find(self, kind: Kind, names: Sequence[str], step: Step[Any] | None) -> Entry | None:
        order, position = self._journal.order, self._next
        count = len(order)
        while position < count and order[position].matched:
            position += 1
        self._next = position
        if position == count:
            return None
        identity, entry = b"" if step is None else step.identity, order[position]
        if entry.identity == identity and entry.asked.name in names and entry.asked.kind == kind:
            return self.take(entry)
        digests = [identity[:8], identity[8:] or identity]
        if step is not None:
            digests += step.old_digests
        found = self._search([(kind, name, digest) for name in names for digest in digests])
        if found is None:
            return None
        if found.required and found.ordered and found.position > (self._furthest or entry).position:
            self._furthest = found
        return self.take(found)

    def _search(self, keys: Sequence[tuple[str, str, bytes]]) -> Entry | None:
        order, index, best = self._journal.order, self._index, None
        for entry in order[max(self._indexed, self._next) :]:
            for digest in {entry.identity[:8], entry.identity[8:] or entry.identity}:
                index.setdefault((entry.asked.kind, entry.asked.name, digest), deque()).append(entry)
        self._indexed = len(order)
        for key in keys:
            entries = index.get(key)
            while entries and entries[0].matched:
                entries.popleft()
            if entries and (best is None or entries[0].position < best.position):
                best = entries[0]
        return best

    def wrong_order(self) -> RunHeldError | None:
        """After the members of one await are matched. Among themselves they may come in any order."""
        if (furthest := self._furthest) is None:
            return None
        order, position, self._furthest = self._journal.order, self._next_ordered, None
        while position < furthest.position and (
            order[position].matched or not (order[position].required and order[position].ordered)
        ):
            position += 1
        self._next_ordered = position
        if position >= furthest.position:
            return None
        return self.mismatch(
            f"asked for {describe(furthest.asked.kind, furthest.asked.name)}", skipped=order[position]
        )

    def mismatch(self, did: str, detail: str = "", skipped: Entry | None = None) -> RunHeldError:
        """The body `did` something while the journal has steps that it has not asked for."""
        skipped = skipped or next(e for e in self._journal.order if e.required and not e.matched)
        expected = describe(skipped.asked.kind, skipped.asked.name)
        return RunHeldError(
            f"the code no longer matches the run's journal. It {detail or did} before step {skipped.number}, "
            f"{expected}. {_REMEDY}. {_VARIES}.",
            f"it {did} before {expected}",
        )
