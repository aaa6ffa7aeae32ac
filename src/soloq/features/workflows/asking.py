"""What a body adds to its journal, and the limits and misuses that end it. There is no I/O here."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeAlias

import msgspec

from soloq.errors import UsageError
from soloq.features.workflows import records
from soloq.features.workflows.entry import Entry
from soloq.features.workflows.journal import Journal
from soloq.features.workflows.matching import Matcher, describe
from soloq.features.workflows.records import Asked, Done, Kind, Record, Status
from soloq.features.workflows.step import Awaited, Step, Wait
from soloq.store.constants import MAX_BATCH, MAX_BATCH_BYTES

MAX_STEPS = 100_000
MAX_ARGUMENT_BYTES = 128 * 2**20
"""For the steps that a body holds at one time."""
WRONG_AWAIT = (
    "a workflow's body can await only steps, since it is replayed and has no event loop. In place of "
    "asyncio.sleep use flow.sleep, and in place of gather or a task group use flow.all. For a time limit, "
    "use flow.first or give timeout= to the step. Do any I/O in a task, and await its .run(...)."
)
PAUSE = object()
"""A body yields this in long work, so that the worker's other tasks get a turn."""
SLICE = 250
_LONGEST_ARGUMENTS_KEPT = 2048

Awaiting: TypeAlias = Generator[Any, None, Any]


class Aborted(BaseException):
    """Unwinds a body that cannot go on. Catching it changes nothing."""


class Outgoing(msgspec.Struct):
    """A record that is not stored yet."""

    record: Record
    next: int
    """The number of the step after it."""
    steps: Sequence[Step[Any]] = ()
    """The tasks to start for an Asked, or the one to store in an Undo."""
    is_joined: bool = True
    """Whether it must be stored together with the record before it."""


class Waiting(msgspec.Struct, frozen=True, gc=False):
    """What wakes a suspended run. By default, the end of all its tasks."""

    spare: int = 0
    """When no more than this many of its tasks are open. -1 for never."""
    until: int = 0
    signal: int = 0
    """The `signal_crc` of a name, or ANY_SIGNAL."""
    only: Entry | None = None
    """The step, if it waits for nothing else."""


class Asking(msgspec.Struct, eq=False):
    """The state of one body."""

    type: str
    journal: Journal
    matcher: Matcher
    max_payload: int
    now_ms: int
    outgoing: list[Outgoing] = []
    events: list[bytes] = []
    starters_read: list[int] = []
    members: Sequence[Awaited[Any]] = ()
    """Those of the current await."""
    waiting: Waiting = Waiting()
    is_shielded: bool = False
    """Whether the body waits for its clean-up, which a cancel must not stop."""
    started: dict[int, Step[Any]] = {}
    """By their ids, the steps of `flow.start` that the body has not awaited."""
    unawaited: dict[int, tuple[str, int]] = {}
    """By id, the name of each, and the id of the error that was handled when it was made."""
    dropped: list[tuple[str, int]] = []
    """The same for what was thrown away unawaited."""
    abort: Exception | None = None
    """Why the run cannot go on. The body gets no chance to catch it."""
    outer_error: BaseException | None = None
    """What the body's caller is handling, if anything."""
    closing: int = 0
    """While the body is being closed, one more than the awaits that it has tried since."""
    is_quiet: bool = False
    has_undos: bool = False
    held_bytes: int = 0
    _kept_bytes: int = 0

    @property
    def is_repeating(self) -> bool:
        return self.closing > 0 or self.is_quiet or self.matcher.unasked > 0

    def fail(self, error: Exception) -> BaseException:
        """Ends the body with this error, even if it catches what this returns for raising."""
        if self.abort is None and not self.closing:
            self.abort = error
        return Aborted()

    def misuse(self, text: str) -> BaseException:
        return self.fail(UsageError(text))

    def past_limit(self, limit: str, remedy: str = "") -> BaseException:
        return self.fail(limit_error(limit, remedy))

    def hold(self, size: int) -> None:
        """For each step that is made, so that an endless fan-out is refused before it fills the memory."""
        self.held_bytes += size
        if len(self.unawaited) > MAX_STEPS:
            raise self.past_limit(f"{MAX_STEPS:,} steps")
        if self.held_bytes > MAX_ARGUMENT_BYTES and self.held_bytes > 2 * self.max_payload:
            most = max(MAX_ARGUMENT_BYTES, 2 * self.max_payload)
            raise self.past_limit(
                f"{most:,} bytes of arguments in the steps that it holds at once",
                "Pass ids in place of data. ",
            )

    def check_dropped(self, error: BaseException | None) -> None:
        """An error that unwinds a half-built list of steps drops them too, and that is no mistake."""
        dropped, self.dropped = self.dropped, []
        for what, handled in dropped:
            if error is self.outer_error or handled == id(error):
                raise self.misuse(never_awaited(what))

    def may_ask(self, kind: Kind, name: str, count: int, member: object = None) -> None:
        """Before the body asks for steps that the journal does not have."""
        if self.matcher.unasked:
            did = f"asked for {describe(kind, name)}"
            raise self.fail(self.matcher.mismatch(did, "" if member is None else f"asked for {member}"))
        if len(self.journal.order) + count > MAX_STEPS:
            raise self.past_limit(f"{MAX_STEPS:,} steps")
        if self.journal.size > self.max_payload:
            raise self.fail(size_error(self.max_payload))

    def add(self, record: Record, steps: Sequence[Step[Any]] = (), is_joined: bool = True) -> None:
        self.journal.apply(record)
        self.outgoing.append(Outgoing(record, len(self.journal.numbered), steps, is_joined))

    def end(self, entry: Entry, status: Status, data: bytes = b"", at: int = 0) -> None:
        self.add(Done(entry.number, status, at or self.now_ms, "", data))

    def ask_one(
        self, kind: Kind, name: str, group: int | None = None, earlier: Entry | None = None, until: int = 0
    ) -> Entry:
        """For anything but a task. `earlier` is its entry if it is repeated."""
        number, repeats = len(self.journal.numbered), None
        if earlier is not None:
            self.matcher.release(earlier)
            repeats = [earlier.number]
        group = number if group is None else group
        self.add(Asked(number, group, self.now_ms, kind, name, "", [b""], None, until, repeats))
        entry = self.journal.numbered[number]
        return entry if kind == "marker" else self.matcher.take(entry)

    def ask_step(self, step: Step[Any]) -> Entry:
        """The short form of `ask`, for a new step with no undo that is awaited alone."""
        journal, payload = self.journal, step.payload
        number = len(journal.numbered)
        keeps = len(payload) <= _LONGEST_ARGUMENTS_KEPT and journal.size < self.max_payload // 8
        asked = Asked(
            number, number, self.now_ms, "task", step.name, step.options.queue, [step.identity],
            [payload] if keeps else None,
        )  # fmt: skip
        self.add(asked, (step,), False)
        return self.matcher.take(journal.numbered[number])

    def _ask_steps(self, steps: Sequence[Step[Any]], queue: str, group: int, unsent: Status | None) -> None:
        """They have one name and queue, and are all new or all repeated."""
        journal, matcher, first = self.journal, self.matcher, steps[0]
        number, arguments, repeats = len(journal.numbered), None, None
        if first.entry is None:
            arguments = [p if len(p := step.payload) <= _LONGEST_ARGUMENTS_KEPT else b"" for step in steps]
            self._kept_bytes += sum(map(len, arguments))
            if journal.size + self._kept_bytes > self.max_payload // 8:
                arguments = None
        else:
            repeats = [step.entry.number for step in steps if step.entry]
            for earlier in repeats:
                matcher.release(journal.numbered[earlier])
        identities = [step.identity for step in steps]
        asked = Asked(
            number, group, self.now_ms, first.kind, first.name, queue, identities, arguments, 0,
            repeats, id(first) in self.started, sys.exception() is not self.outer_error,
        )  # fmt: skip
        self.add(asked, () if unsent else steps, is_joined=False)
        for index, step in enumerate(steps, number):
            step.entry = matcher.take(journal.numbered[index])
            if unsent:
                self.end(step.entry, unsent)
            elif type(step.undo) is Step:
                self.plan_undo(step, step.undo, is_joined=True)

    def ask(self, members: Sequence[Awaited[Any]], group: int, unsent: Status | None = None) -> Awaiting:
        """Gives each member an entry. With `unsent`, the steps do not start, and end with that status."""
        batch: list[Step[Any]] = []
        size, alike, self._kept_bytes = 0, ("", "", False), 0
        for member in members:
            if isinstance(member, Step):
                entry = member.entry
                # A step that has begun stays in its queue, where its record is.
                queue = entry.asked.queue if entry and entry.began else member.options.queue
                key = member.name, queue, entry is None
                if batch and (key != alike or len(batch) == MAX_BATCH // 2 or size > MAX_BATCH_BYTES):
                    self._ask_steps(batch, alike[1], group, unsent)
                    if len(batch) > SLICE // 2:
                        yield PAUSE
                    batch, size = [], 0
                batch.append(member)
                size, alike = size + len(member.payload), key
                continue
            if batch:
                self._ask_steps(batch, alike[1], group, unsent)
                batch, size = [], 0
            assert isinstance(member, Wait)
            until = 0 if member.delay_ms is None else max(1, self.now_ms + member.delay_ms)
            member.entry = self.ask_one(member.kind, member.name, group, member.entry, until)
        if batch:
            self._ask_steps(batch, alike[1], group, unsent)

    def plan_undo(self, step: Step[Any], undo: Step[Any], *, is_joined: bool) -> None:
        entry, step.undo = step.entry, None
        if entry is not None and entry.undo is None:
            record = records.Undo(len(self.journal.numbered), entry.number, undo.name, undo.options.queue)
            self.add(record, (undo,), is_joined=is_joined)

    def drop(self, entries: Iterable[Entry], *, lost_race: bool = False) -> None:
        """Tell the open ones to stop."""
        numbers = [entry.number for entry in entries if entry.status == "open" and not entry.told_to_stop]
        if numbers:
            self.add(records.Dropped(numbers, lost_race))

    def drop_all(self) -> None:
        self.drop([entry for entry in self.journal.open.values() if entry.asked.kind == "task"])


def never_awaited(what: str) -> str:
    return f"{what} was never awaited, so it did nothing. Put `await` before it."


def limit_error(limit: str, remedy: str = "") -> UsageError:
    return UsageError(
        f"the run is past its limit of {limit}. {remedy}Restart it with `await workflow.restart(...)`, "
        "or split the work among child workflows, each of which has limits of its own."
    )


def size_error(limit: int) -> UsageError:
    return limit_error(
        f"{limit:,} bytes of journal", "Have steps return ids in place of data, or raise max_payload=. "
    )
