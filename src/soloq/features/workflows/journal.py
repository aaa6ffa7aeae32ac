"""A workflow run's journal: its records, and what they add up to. See features/workflows/lua/journal.lua."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from struct import Struct
from typing import Any, Literal, TypeAlias

import msgspec

Status: TypeAlias = Literal[
    "open", "ok", "failed", "lost", "cooling", "too_large", "again", "timed_out", "cancelled", "abandoned"
]
Kind: TypeAlias = Literal["task", "sleep", "signal", "value", "marker"]

# The token, chunks, records, size, limit, signals and cancels. Lua alone reads the rest.
_HEADER = Struct(">16s6I22x")
_ARRAY = Struct(">BI")
FAILURES = "failed", "lost", "timed_out", "too_large", "cancelled"


class _Record(msgspec.Struct, array_like=True, gc=False):
    """Times are in milliseconds."""


class Started(_Record, tag="started"):
    """The steps before it belong to an earlier run of the same task."""

    at: int
    payload_crc: int
    keeps_results: bool = False
    """Whether they still answer a replay that asks for them."""


class Asked(_Record, tag="asked"):
    """New steps, numbered from `first`. Those of one await share `group`."""

    first: int
    group: int
    at: int
    kind: Kind
    name: str
    queue: str
    identities: list[bytes]
    until: int = 0
    suspends: bool = False


class Attached(_Record, tag="attached"):
    """A step whose task does not have the step's default id."""

    number: int
    how: Literal["created", "joined", "replaced"]
    task_id: str


class Done(_Record, tag="done"):
    """`data` is a result, or an error and its traceback with a NUL between them."""

    number: int
    status: Status
    at: int
    task_id: str = ""
    data: bytes = b""


class Signal(_Record, tag="signal"):
    at: int
    name: str
    value: bytes


class Cancel(_Record, tag="cancel"):
    at: int


class Repeat(_Record, tag="repeat"):
    """The steps to do again if the run is retried or run again."""

    numbers: list[int]


class Ended(_Record, tag="ended"):
    at: int
    outcome: str


Record: TypeAlias = Started | Asked | Attached | Done | Signal | Cancel | Repeat | Ended
_decode = msgspec.msgpack.Decoder(list[Record]).decode
_encode = msgspec.msgpack.Encoder().encode


def pack(records: Iterable[Record]) -> bytes:
    return b"".join(map(_encode, records))


class Entry(msgspec.Struct, gc=False):
    """One step, with all that the journal says of it."""

    number: int
    asked: Asked
    status: Status = "open"
    data: bytes = b""
    ended_at: int = 0
    task_id: str = ""
    how: Literal["created", "joined", "replaced"] = "created"
    repeats: bool = False
    """Whether a replay that asks for it starts it again."""
    required: bool = True
    """Whether a replay must ask for it before any new step."""


class Journal:
    """The state of a run. `entries` has the latest entry for each step's identity."""

    # What most runs never change stays on the class.
    token = ""
    chunks = 0
    size = 0
    signal_count = 0
    cancel_count = 0
    started: Started | None = None
    ended: Ended | None = None
    cancel_is_pending = False
    """Whether a cancel came between two awaits, and has not been raised."""
    wakes = 0
    tasks = 0
    required = 0

    def __init__(self, stored: bytes | None) -> None:
        """`stored` is the field `journal`. Call `read` next."""
        self.entries: dict[bytes, Entry] = {}
        self.numbered: list[Entry] = []
        self.signals: dict[str, deque[Signal]] = {}
        """Those that no wait has taken yet."""
        self._stored = stored
        if stored:
            token, self.chunks, self._count, self.size, _, self.signal_count, self.cancel_count = (
                _HEADER.unpack_from(stored)
            )
            self.token = token.decode().strip()

    def read(self, chunks: Sequence[bytes] = ()) -> None:
        if self._stored:
            parts = _ARRAY.pack(0xDD, self._count), *chunks, self._stored[_HEADER.size :]
            for record in _decode(b"".join(parts)):
                _APPLY[type(record)](self, record)

    def apply(self, record: Record) -> None:
        _APPLY[type(record)](self, record)

    def id_of(self, entry: Entry) -> str:
        """The id of a step's task."""
        return entry.task_id or f"{self.token}-{entry.number}"

    def _started(self, record: Started) -> None:
        self.started, self.ended = record, None
        if record.keeps_results:
            for entry in self.entries.values():
                self._excuse(entry)
        elif self.entries:
            self.entries = {}
            self.wakes = self.tasks = self.required = 0

    def _asked(self, record: Asked) -> None:
        entries, numbered, kind = self.entries, self.numbered, record.kind
        required, before = kind != "marker", len(entries)
        for identity in record.identities:
            entry = Entry(len(numbered), record, required=required)
            numbered.append(entry)
            if (earlier := entries.get(identity)) is not None:
                self._excuse(earlier)
            entries[identity] = entry
        self.required += required and len(record.identities)
        self.tasks += kind == "task" and len(entries) - before
        self.wakes += record.suspends
        if self.ended is not None:
            self.ended = None

    def _attached(self, record: Attached) -> None:
        entry = self.numbered[record.number]
        entry.how, entry.task_id = record.how, entry.task_id or record.task_id

    def _done(self, record: Done) -> None:
        entry, status = self.numbered[record.number], record.status
        if entry.status != "open":
            return
        entry.status, entry.data, entry.ended_at = status, record.data, record.at
        if record.task_id:
            entry.task_id = record.task_id
        if status == "ok":
            if entry.asked.kind == "signal":
                signal = self.signals[entry.asked.name].popleft()
                entry.data, entry.ended_at = signal.value, max(signal.at, entry.asked.at)
        elif status == "cancelled":
            self.cancel_is_pending = False
        elif status == "again":
            entry.repeats = True

    def _signal(self, record: Signal) -> None:
        self.signals.setdefault(record.name, deque()).append(record)

    def _close_open(self, status: Status, at: int) -> list[Entry]:
        found = [entry for entry in self.entries.values() if entry.status == "open"]
        for entry in found:
            entry.status, entry.ended_at = status, at
        return found

    def _cancel(self, record: Cancel) -> None:
        last = self.numbered[-1] if self.numbered else None
        wait = last.asked if last and last.status == "open" and last.asked.kind != "task" else None
        # A wait that was over before the cancel came keeps its outcome.
        was_over = wait is not None and bool(self.signals.get(wait.name) or 0 < wait.until <= record.at)
        self.cancel_is_pending = was_over or not self._close_open("cancelled", record.at)

    def _excuse(self, entry: Entry) -> None:
        self.required -= entry.required
        entry.required = False

    def _repeat(self, record: Repeat) -> None:
        for number in record.numbers:
            self.numbered[number].repeats = True
        # What the body did about the failure, it will not do if the steps now succeed.
        first = min(record.numbers, default=len(self.numbered))
        for entry in self.entries.values():
            if entry.number >= first:
                self._excuse(entry)

    def _ended(self, record: Ended) -> None:
        self.ended, self.cancel_is_pending = record, False
        again = self._close_open("abandoned", record.at)
        if record.outcome == "cancelled":
            again += [entry for entry in self.entries.values() if entry.status == "cancelled"]
        self._repeat(Repeat([entry.number for entry in again]))


_APPLY: dict[type, Any] = {
    Done: Journal._done,
    Asked: Journal._asked,
    Started: Journal._started,
    Attached: Journal._attached,
    Signal: Journal._signal,
    Cancel: Journal._cancel,
    Repeat: Journal._repeat,
    Ended: Journal._ended,
}


def error_of(entry: Entry) -> tuple[str, str | None]:
    """A failed step's error, and its traceback if the journal has it."""
    error, _, traceback = entry.data.decode(errors="replace").partition("\0")
    return error, traceback or None
