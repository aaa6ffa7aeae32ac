"""What the records of a run's journal add up to."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import msgspec

from soloq.features.workflows import records
from soloq.features.workflows.entry import Entry
from soloq.features.workflows.records import Asked, Header, Record, Signal, Status, Stop

TASK_KINDS = "task", "detached", "undo"
_NEVER_BEGAN = frozenset({"unstarted", "deleted", "cancelled", "outrun"})


class Journal(msgspec.Struct, eq=False):
    """The state of a run."""

    header: Header = Header()
    """As it was last read."""
    token: str = ""
    size: int = 0
    count: int = 0
    """Of its records. Like `size`, it includes those that were sent since the header was read."""
    order: list[Entry] = []
    """The steps that count now, as the body first asked for them. Undos and markers are not here."""
    numbered: list[Entry] = []
    open: dict[int, Entry] = {}
    """The tasks that have not ended."""
    open_queues: dict[str, int] = {}
    markers: dict[str, Entry] = {}
    signals: dict[str, deque[Signal]] = {}
    """Those that no wait has taken yet."""
    set_aside: list[tuple[Signal, str]] = []
    started: records.Started | None = None
    ended: records.Ended | None = None
    stop: Stop | None = None
    last_stop: Stop | None = None
    """It outlasts the run's end."""
    stop_is_pending: bool = False
    """Whether the body has yet to be told of `stop`."""
    failing: records.Failing | None = None
    choice: records.Choice | None = None
    cleaned_up: bool = False
    """Whether its body began a task after the failure that ended it."""
    tasks: int = 0
    required: int = 0
    undos: int = 0
    emitted: int = 0
    epoch: int = 0
    """It rises when a body that has read the earlier records cannot go on from them."""
    signals_read: int = 0
    signals_before_stop: int = 0
    signals_before_end: int = 0
    steps_before_end: int = 0
    _failure: records.Repeat | None = None
    _by_old_identity: dict[bytes, Entry] | None = None

    @property
    def signal_count(self) -> int:
        return self.header.signals

    @property
    def restarts(self) -> int:
        return self.started.restarts if self.started else 0

    @property
    def has_old_identities(self) -> bool:
        return self._by_old_identity is not None

    @property
    def needs_choice(self) -> bool:
        """Whether going on is unsafe until an operator chooses to resume or to rewind."""
        if self.choice is not None or self.failing is not None:
            return False
        return self.cleaned_up or any(
            entry.repeats and entry.status in ("cleaned_up", "forgotten") for entry in self.order
        )

    def id_of(self, entry: Entry) -> str:
        """The id of a step's task."""
        return entry.task_id or f"{self.token}-{entry.first_number}"

    def next_undos(self) -> tuple[list[Entry], Entry | None]:
        """The undos to start together next, and one that has failed since the run was last run again.

        Children whose own undoing failed come first.
        """
        if children := [entry for entry in self.order if entry.status == "undo_failed"]:
            return children, next(
                (child for child in children if child.number >= self.steps_before_end), None
            )
        owed = [entry for entry in reversed(self.order) if entry.undo and entry.began and not entry.is_undone]
        newest = takewhile(lambda entry: entry.asked.group == owed[0].asked.group, owed)
        undos = [self.numbered[entry.undo.number] for entry in newest if entry.undo]
        return undos, next((undo for undo in undos if undo.status != "planned" and not undo.repeats), None)

    def finishes_undoing(self, entry: Entry) -> bool:
        """Whether an open step is a child that was run again only for that, and so must be waited for."""
        return bool(self.failing and self.ended and entry.was_run)

    def rewind_position(self, number: int | None) -> int | None:
        """Where the run starts anew: at step `number` or the first that was undone, whichever is earlier."""
        undone = next((entry for entry in self.order if entry.undo_entry), None) if self.undos else None
        chosen = None if number is None else self.numbered[number]
        if not (positions := [entry.position for entry in (undone, chosen) if entry]):
            return None
        position, order = min(positions), self.order
        group = order[position].asked.group
        if (race := self.numbered[group]).asked.kind == "race":
            position = min(position, race.position)
        # A flow.uuid() just before the step is probably its idempotency key.
        while position and order[position - 1].asked.kind == "value":
            position -= 1
        return position

    def load(self, header: Header, chunks: Sequence[bytes] = ()) -> list[Record]:
        """Takes a whole stored journal. The caller applies the records."""
        self.header, self.token, self.size, self.count = header, header.token, header.size, header.records
        return records.unpack(b"".join((*chunks, header.tail)), header.records) if header.records else []

    def apply(self, record: Record) -> None:
        _APPLY[type(record)](self, record)

    def apply_all(self, found: Iterable[Record]) -> None:
        for record in found:
            _APPLY[type(record)](self, record)

    def _started(self, record: records.Started) -> None:
        if self.started is not None:
            self.epoch += 1
            if record.keeps_results:
                self._make_optional(0)
            else:
                self._close_open("abandoned", record.at)
                self._forget_from(0)
                self.ended, self.cleaned_up = None, False
                self._by_old_identity = None
        self.started = record

    def _asked(self, record: Asked) -> None:
        kind, numbered, order = record.kind, self.numbered, self.order
        is_task = kind in TASK_KINDS
        for index, identity in enumerate(record.identities):
            number = len(numbered)
            if record.repeats:
                entry = self._ask_again(numbered[record.repeats[index]], number, record)
            elif kind == "marker":
                entry = self.markers[record.name] = Entry(number, record, b"", number, len(order))
            else:
                entry = Entry(number, record, identity, number, len(order))
                order.append(entry)
                self.required += 1
                self.tasks += is_task
                if kind in ("value", "join"):
                    entry.ordered, entry.status = False, "ok" if kind == "join" else "open"
            if record.arguments:
                entry.arguments = record.arguments[index]
            numbered.append(entry)
            if is_task:
                self.open[number] = entry
        if is_task:
            queues = self.open_queues
            queues[record.queue] = queues.get(record.queue, 0) + len(record.identities)
        if self.emitted:
            self.emitted = 0

    def _ask_again(self, entry: Entry, number: int, record: Asked) -> Entry:
        if record.kind == "task" and self.failing:
            # A child is run again only to finish its undoing. To the body it is still the step that failed.
            entry.number, entry.status = number, "open"
            return entry
        if not entry.began:
            entry.began_as = number
        if record.kind == "undo":
            self.numbered[entry.position].undo_entry = entry
        else:
            self.required += not entry.required
            entry.required, entry.ordered = True, False
        entry.number, entry.asked, entry.status, entry.data, entry.how = (
            number,
            record,
            "open",
            b"",
            "created",
        )
        entry.repeats = entry.told_to_stop = entry.lost_race = entry.interrupted = entry.unreadable = False
        return entry

    def _old_asked(self, old: records.OldAsked) -> None:
        known = self._by_old_identity = self._by_old_identity or {}
        for identity in old.identities:
            earlier = known.get(identity) if old.kind != "marker" else None
            number, digest = len(self.numbered), identity[:8] if old.kind == "task" else b""
            repeats = [earlier.number] if earlier else None
            self._asked(
                Asked(
                    number,
                    old.group,
                    old.at,
                    old.kind,
                    old.name,
                    old.queue,
                    [digest],
                    None,
                    old.until,
                    repeats,
                )
            )
            entry = known[identity] = self.numbered[number]
            # Format 1 let a body ask in any order, and gave a repeated step a new id.
            entry.first_number, entry.task_id, entry.ordered = number, "", False
        self.ended, self._failure, self.cleaned_up = None, None, False

    def _attached(self, record: records.Attached) -> None:
        entry = self.numbered[record.number]
        entry.how = record.how
        if entry.status == "open" or not entry.task_id:
            entry.task_id = record.task_id
        if entry.status not in ("open", "ok"):
            self._note_earlier_task(entry)

    def _note_earlier_task(self, entry: Entry) -> None:
        is_void = entry.status == "again" or entry.how == "after"
        entry.repeats |= is_void and not entry.told_to_stop
        entry.earlier_task = "" if is_void or entry.status in ("cooling", "forgotten") else self.id_of(entry)
        entry.was_run = bool(entry.earlier_task) and entry.status in (
            "run_failed",
            "undo_failed",
            "cleaned_up",
        )

    def _close(self, entry: Entry, status: Status, at: int) -> None:
        entry.status, entry.ended_at = status, at
        if self.open.pop(entry.number, None) is not None:
            queues, queue = self.open_queues, entry.asked.queue
            queues[queue] -= 1
            if not queues[queue]:
                del queues[queue]

    def _done(self, record: records.Done) -> None:
        entry, status = self.numbered[record.number], record.status
        if entry.status != "open" or entry.number != record.number:
            return
        self._close(entry, status, record.at)
        entry.data = record.data
        if record.task_id:
            entry.task_id = record.task_id
        if record.failures:
            entry.failures = record.failures
        if status == "ok":
            entry.began, entry.repeats = True, False
            if entry.late and self.stop and record.at <= self.stop.at:
                entry.late = False
            if entry.asked.kind == "signal":
                signal = self.signals[entry.asked.name].popleft()
                entry.data, entry.ended_at = signal.value, max(signal.at, entry.asked.at)
                entry.signal_id = signal.id
        elif status == "cancelled":
            entry.interrupted, self.stop_is_pending = True, False
        elif entry.asked.kind in TASK_KINDS:
            entry.began |= status not in _NEVER_BEGAN
            # The child's undos are now this run's to finish.
            self.undos += status == "undo_failed"
            self._note_earlier_task(entry)

    def _unreadable(self, record: records.Unreadable) -> None:
        self.numbered[record.number].unreadable = True

    def _signal(self, record: Signal) -> None:
        record.position = self.signals_read = self.signals_read + 1
        self.signals.setdefault(record.name, deque()).append(record)

    def _set_aside(self, record: records.SetAside) -> None:
        self.set_aside.append((self.signals[record.name].popleft(), record.error))

    def _emitted(self, record: records.Emitted) -> None:
        self.emitted = record.count

    def _undo(self, record: records.Undo) -> None:
        number = record.number
        asked = Asked(number, number, 0, "undo", record.name, record.queue, [b""])
        # An undo's position is the number of its step.
        self.numbered.append(Entry(number, asked, b"", number, record.of, status="planned"))
        self.numbered[record.of].undo = record
        self.undos += 1

    def _stop(self, record: Stop) -> None:
        self.stop = self.last_stop = record
        self.stop_is_pending, self.signals_before_stop = True, self.signals_read
        for entry in () if record.spares else self.open.values():
            entry.told_to_stop = entry.late = True

    def _close_open(self, status: Status, at: int) -> list[Entry]:
        found = [entry for entry in self.order if entry.status == "open"]
        for entry in found:
            self._close(entry, status, at)
            entry.began, entry.earlier_task = True, self.id_of(entry)
        return found

    def _old_cancel(self, record: records.OldCancel) -> None:
        last = self.numbered[-1] if self.numbered else None
        wait = last.asked if last and last.status == "open" and last.asked.kind != "task" else None
        self._stop(Stop(record.at, "cancel", spares=True))
        # A wait that was over before the cancel came keeps its outcome.
        if wait is None or not (self.signals.get(wait.name) or 0 < wait.until <= record.at):
            for entry in self._close_open("cancelled", record.at):
                entry.interrupted, self.stop_is_pending = True, False

    def _interrupted(self, record: records.Interrupted) -> None:
        self.stop_is_pending = False
        for number in record.numbers:
            self.numbered[number].interrupted = True

    def _dropped(self, record: records.Dropped) -> None:
        for number in record.numbers:
            entry = self.numbered[number]
            entry.told_to_stop, entry.lost_race = True, record.lost_race

    def _make_optional(self, position: int) -> None:
        for entry in self.order[position:]:
            self.required -= entry.required
            entry.required = False

    def _repeat(self, record: records.Repeat) -> None:
        self.epoch += 1
        entries = [self.numbered[number] for number in record.numbers]
        for entry in entries:
            entry.repeats = True
        if record.cleaned_up is None:
            position = min((entry.position for entry in entries), default=len(self.order))
            record = records.Repeat([], self._began_after(position), position, keeps_stop=True)
        self._failure, self.cleaned_up = record, bool(record.cleaned_up)
        self._make_optional(record.optional_from)

    def _began_after(self, position: int) -> bool:
        """Whether a later await than this step's began a task."""
        later = self.order[position:]
        return any(
            e.began and e.asked.kind == "task" and e.asked.group != later[0].asked.group for e in later
        )

    def _failing(self, record: records.Failing) -> None:
        self.failing = record
        for entry in self.open.values():
            entry.told_to_stop |= entry.asked.kind != "undo"

    def _undone(self, record: records.Undone) -> None:
        self.failing = None

    def _ended(self, record: records.Ended) -> None:
        self.epoch += 1
        self.ended, self.choice, self.signals_before_end = record, None, self.signals_read
        self.stop, self.stop_is_pending, self.steps_before_end = None, False, len(self.numbered)
        if record.passed_on:
            self._keep_signals(lambda signal: not signal.starter)
        if not record.keeps_open:
            self._close_open("abandoned", record.at)
        failure, first = self._failure, len(self.order)
        keeps_stop = (
            failure is not None
            and failure.keeps_stop
            and (record.keeps_open or record.outcome != "cancelled")
        )
        for entry in self.order:
            if entry.status == "open" and entry.asked.kind not in TASK_KINDS:
                self._close(entry, "abandoned", record.at)
            entry.told_to_stop |= entry.status == "open"
            is_stopped = entry.interrupted or (entry.told_to_stop and not entry.lost_race)
            if entry.status == "abandoned" or (is_stopped and not keeps_stop):
                first = min(first, entry.position)
                entry.repeats, entry.interrupted = entry.status != "ok", False
                entry.told_to_stop &= entry.status != "ok"
            entry.late = False
            if (undo := entry.undo_entry) is not None and not entry.is_undone:
                undo.repeats = True
        self._make_optional(first)
        if failure is None or not record.keeps_open:
            # It ended with no word from its body, which may have been cleaning up.
            last = next((e for e in reversed(self.order) if e.asked.kind == "task"), None)
            self.cleaned_up |= bool(last and last.asked.cleans_up) or (
                not record.keeps_open and self._began_after(first)
            )

    def _choice(self, record: records.Choice) -> None:
        self.choice = record

    def _keep_signals(self, keeps: Any) -> None:
        self.signals = {name: deque(filter(keeps, unread)) for name, unread in self.signals.items()}

    def _forget_from(self, position: int) -> None:
        self._make_optional(position)
        del self.order[position:]
        self.markers = {name: entry for name, entry in self.markers.items() if entry.position < position}
        kinds = Counter(entry.asked.kind for entry in self.order)
        self.tasks, self.emitted = kinds["task"] + kinds["detached"], 0
        self.undos = sum(entry.undo is not None or entry.status == "undo_failed" for entry in self.order)

    def _resumed(self, record: records.Resumed) -> None:
        self.ended, self.choice, self._failure, self.cleaned_up = None, None, None, False
        if record.rewind_to is not None:
            self._forget_from(record.rewind_to)
            self._keep_signals(lambda signal: signal.position > self.signals_before_end)


_APPLY: dict[type, Any] = {
    records.Started: Journal._started,
    records.Asked: Journal._asked,
    records.OldAsked: Journal._old_asked,
    records.Attached: Journal._attached,
    records.Done: Journal._done,
    records.Unreadable: Journal._unreadable,
    records.Signal: Journal._signal,
    records.SetAside: Journal._set_aside,
    records.Emitted: Journal._emitted,
    records.Undo: Journal._undo,
    records.Stop: Journal._stop,
    records.OldCancel: Journal._old_cancel,
    records.Interrupted: Journal._interrupted,
    records.Dropped: Journal._dropped,
    records.Repeat: Journal._repeat,
    records.Failing: Journal._failing,
    records.Undone: Journal._undone,
    records.Ended: Journal._ended,
    records.Choice: Journal._choice,
    records.Resumed: Journal._resumed,
}
