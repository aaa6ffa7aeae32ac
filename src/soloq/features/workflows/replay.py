"""Answer a body's awaits from the journal, and note what it asks for next. There is no I/O here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from soloq.errors import PayloadError, RunHeldError, TaskFailedError, TaskLostError, UsageError
from soloq.features.streams import values as stream_values
from soloq.features.workflows import records
from soloq.features.workflows.blame import Blame
from soloq.features.workflows.journal import Entry, Journal, error_of
from soloq.features.workflows.matching import Matcher, describe, identity_of
from soloq.features.workflows.records import Asked, Done, Kind, Record, Signal, Status
from soloq.features.workflows.step import Awaited, Cancelled, DeadlineExceeded, Restart, Step, Wait
from soloq.features.workflows.values import signal_crc
from soloq.model.task import Task
from soloq.store.constants import ANY_SIGNAL, MAX_BATCH, MAX_BATCH_BYTES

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
_MOST_AWAITS_WHILE_CLOSING = 1_000

Awaiting: TypeAlias = Generator[Any, None, Any]


class Aborted(BaseException):
    """Unwinds a body that cannot go on. Catching it changes nothing."""


class Restarting(BaseException):
    def __init__(self, task: Task) -> None:
        self.task = task


class Outgoing(NamedTuple):
    """A record that is not stored yet."""

    record: Record
    next: int
    """The number of the step after it."""
    steps: Sequence[Step[Any]] = ()
    """The tasks to start for an Asked, or the one to store in an Undo."""
    is_joined: bool = True
    """Whether it must be stored together with the record before it."""


class Waiting(NamedTuple):
    """What wakes a suspended run."""

    spare: int = 0
    """When no more than this many of its tasks are open. -1 for never."""
    until: int = 0
    signal: int = 0
    """The `signal_crc` of a name, or ANY_SIGNAL."""
    only: Entry | None = None
    """The step, if it waits for nothing else."""


class Replay:
    now_ms = 0
    waiting = Waiting()
    abort: Exception | None = None
    """Why the run cannot go on. The body gets no chance to catch it."""
    outer_error: BaseException | None = None
    """What the body's caller is handling, if anything."""
    is_shielded = False
    """Whether the body waits for its clean-up, which a cancel must not stop."""
    is_quiet = False
    closing = 0
    held_bytes = 0
    _kept_bytes = 0
    _emitted = 0
    _work = 0

    def __init__(self, type: str, journal: Journal, max_payload: int) -> None:
        self.type = type
        self.journal = journal
        self.max_payload = max_payload
        self.matcher = Matcher(journal)
        self.blame = Blame()
        self.outgoing: list[Outgoing] = []
        self.events: list[bytes] = []
        self.starters_read: list[int] = []
        self.unawaited: dict[int, str] = {}
        self.dropped: list[tuple[str, int]] = []
        """What was thrown away unawaited, each with the id of the error that was handled when it was made."""
        self.started: dict[int, Step[Any]] = {}
        """By their ids, the steps of `flow.start` that the body has not awaited."""
        self.members: Sequence[Awaited[Any]] = ()
        """Those of the current await."""

    @property
    def is_repeating(self) -> bool:
        return self.closing > 0 or self.is_quiet or self.matcher.unasked > 0

    # Misuse and limits.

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

    def _may_ask(self, kind: Kind, name: str, count: int, detail: object = "") -> None:
        if self.matcher.unasked:
            did = f"asked for {describe(kind, name)}"
            raise self.fail(self.matcher.mismatch(did, f"asked for {detail}" if detail != "" else ""))
        if len(self.journal.order) + count > MAX_STEPS:
            raise self.past_limit(f"{MAX_STEPS:,} steps")
        if self.journal.size > self.max_payload:
            raise self.fail(size_error(self.max_payload))

    # Writing.

    def add(self, record: Record, steps: Sequence[Step[Any]] = (), *, is_joined: bool = True) -> None:
        self.journal.apply(record)
        self.outgoing.append(Outgoing(record, len(self.journal.numbered), steps, is_joined))

    def _end(self, entry: Entry, status: Status, data: bytes = b"", at: int = 0) -> None:
        self.add(Done(entry.number, status, at or self.now_ms, "", data))

    def _ask_one(
        self, kind: Kind, name: str, group: int | None = None, earlier: Entry | None = None, until: int = 0
    ) -> Entry:
        number = len(self.journal.numbered)
        repeats = None if earlier is None else [earlier.number]
        if earlier is not None:
            self.matcher.release(earlier)
        self.add(
            Asked(
                number,
                number if group is None else group,
                self.now_ms,
                kind,
                name,
                "",
                [b""],
                None,
                until,
                repeats,
            )
        )
        entry = self.journal.numbered[number]
        return entry if kind == "marker" else self.matcher.take(entry)

    def _ask_steps(self, steps: Sequence[Step[Any]], queue: str, group: int, *, sends: bool) -> None:
        """They have one name and queue, and are all new or all repeated."""
        journal, matcher, first = self.journal, self.matcher, steps[0]
        number, arguments, repeats = len(journal.numbered), None, None
        if first.entry is None:
            arguments = [
                p if len(p := step.task.payload) <= _LONGEST_ARGUMENTS_KEPT else b"" for step in steps
            ]
            self._kept_bytes += sum(map(len, arguments))
            if journal.size + self._kept_bytes > self.max_payload // 8:
                arguments = None
        else:
            repeats = [step.entry.number for step in steps if step.entry]
            for earlier in repeats:
                matcher.release(journal.numbered[earlier])
        identities = list(map(identity_of, steps))
        asked = Asked(
            number, group, self.now_ms, first.kind, first.name, queue, identities, arguments, 0,
            repeats, id(first) in self.started, sys.exception() is not self.outer_error,
        )  # fmt: skip
        self.add(asked, steps if sends else (), is_joined=False)
        for index, step in enumerate(steps, number):
            step.entry = matcher.take(journal.numbered[index])
            if not sends:
                self._end(step.entry, "cancelled")
            elif type(step.undo) is Step:
                self._plan_undo(step, step.undo, is_joined=True)

    def _ask(self, members: Sequence[Awaited[Any]], group: int, *, sends: bool = True) -> Awaiting:
        batch: list[Step[Any]] = []
        size, alike = 0, ("", "", False)
        for member in members:
            if isinstance(member, Step):
                entry = member.entry
                # A step that has begun stays in its queue, where its record is.
                queue = entry.asked.queue if entry and entry.began else member.task.options.queue
                key = member.name, queue, entry is None
                if batch and (key != alike or len(batch) == MAX_BATCH // 2 or size > MAX_BATCH_BYTES):
                    self._ask_steps(batch, alike[1], group, sends=sends)
                    if self._is_tired(len(batch)):
                        yield PAUSE
                    batch, size = [], 0
                batch.append(member)
                size, alike = size + len(member.task.payload), key
                continue
            if batch:
                self._ask_steps(batch, alike[1], group, sends=sends)
                batch, size = [], 0
            assert isinstance(member, Wait)
            until = 0 if member.delay_ms is None else self.now_ms + member.delay_ms
            member.entry = self._ask_one(member.kind, member.name, group, member.entry, until)
        if batch:
            self._ask_steps(batch, alike[1], group, sends=sends)

    def _plan_undo(self, step: Step[Any], undo: Step[Any], *, is_joined: bool) -> None:
        entry, step.undo = step.entry, None
        if entry is not None and entry.undo is None:
            record = records.Undo(
                len(self.journal.numbered), entry.number, undo.name, undo.task.options.queue
            )
            self.add(record, (undo,), is_joined=is_joined)

    def plan_undos(self, members: Iterable[Awaited[Any]]) -> None:
        """Those that needed the result, and those that a deploy has added to a past step."""
        for step in members:
            if not isinstance(step, Step) or (undo := step.undo) is None or (entry := step.entry) is None:
                continue
            if entry.undo is None and not isinstance(undo, Step):
                if entry.status != "ok":
                    continue
                undo = undo(self._read(step, entry))
                if not isinstance(undo, Step):
                    raise self.misuse(
                        f"the undo of step {step.name!r} must return a step, such as refund.run(...)"
                    )
                self.unawaited.pop(id(undo), None)
            self._plan_undo(step, undo, is_joined=False)  # type: ignore[arg-type]

    def drop(self, entries: Iterable[Entry], *, lost_race: bool = False) -> None:
        if numbers := [
            entry.number for entry in entries if entry.status == "open" and not entry.told_to_stop
        ]:
            self.add(records.Dropped(numbers, lost_race))

    # Waiting.

    def _is_tired(self, work: int) -> bool:
        self._work += work
        if self._work < SLICE:
            return False
        self._work = 0
        return True

    def suspend(self, waiting: Waiting) -> Awaiting:
        self.waiting, self._work, self._kept_bytes = waiting, 0, 0
        yield self

    def _enter(self) -> Awaiting:
        """For an await of a body that has been aborted, or is being closed. It starts nothing."""
        if self.closing and self.closing < _MOST_AWAITS_WHILE_CLOSING:
            self.closing += 1
            raise Aborted
        while True:
            yield self

    def _await(
        self, members: Sequence[Awaited[Any]], race: Sequence[str] = (), *, waits: bool = True
    ) -> Awaiting:
        """Returns when the members have ended, or with the entry of a race once that is decided."""
        if self.closing or self.abort:
            yield from self._enter()
        journal, matcher, handled = self.journal, self.matcher, sys.exception()
        cleans_up = handled is not self.outer_error
        if cleans_up:
            if is_from_asyncio(handled):
                raise self.misuse(WRONG_AWAIT)
            self.blame.note_handling(handled)
        if self.dropped:
            self.check_dropped(handled)
        own = self._own(members)
        is_shielded = cleans_up and not race and all(type(member) is Step for member in members)
        head_kind: Kind | None = (
            "race" if race else "join" if not own and any(m.is_shared for m in members) else None
        )
        head, head_name, unmatched = None, "\n".join(race), own
        self.members, self._emitted = members, 0
        while True:
            # After each wait, since another worker may have gone on from here.
            if head_kind and head is None:
                head = matcher.find(head_kind, (head_name,))
            if unmatched:
                unmatched = yield from self._match(unmatched)
            if wrong_order := matcher.wrong_order():
                raise self.fail(wrong_order)
            entries = [member.entry for member in members if member.entry]
            marks = (
                [head]
                if head
                else [member.entry for member in own if member.entry] or (entries if not head_kind else [])
            )
            if any(entry.interrupted for entry in marks):
                self._raise_stop(members, marks)
            if race and head and head.status == "ok" and not head.repeats:
                break
            due = unmatched
            if any(entry.repeats for entry in entries):
                due = list({id(m): m for m in members if m.entry is None or m.entry.repeats}.values())
            asks_head = head_kind is not None and (head is None or head.repeats)
            is_stopped = journal.stop_is_pending and not is_shielded
            if is_stopped and matcher.unasked and not unmatched and not asks_head:
                due = []
            if unmatched or (head_kind and head is None):
                first = unmatched[0] if unmatched else None
                if first is None or race:
                    self._may_ask(head_kind or "join", head_name, 1 + len(unmatched))
                else:
                    self._may_ask(first.kind, first.name, len(unmatched), first)
            if not is_stopped or not (due or asks_head):
                if due or asks_head:
                    head, unmatched = (yield from self._ask_await(head_kind, head_name, head, due, marks)), []
                if not waits or (
                    self._decide(members, race, head, is_stopped)
                    if race
                    else self._is_over(members, is_stopped)
                ):
                    break
                if not is_stopped:
                    self.is_shielded = is_shielded
                    yield from self.suspend(self._waiting_for(members, bool(race)))
                    self.is_shielded = False
                    continue
            self._drop_steps()
            if journal.open:
                yield from self.suspend(Waiting())
                continue
            head = yield from self._ask_await(head_kind, head_name, head, due, marks, sends=False)
            marks = [head] if head else [member.entry for member in own or members if member.entry]
            for entry in (*marks, *(member.entry for member in members)):
                if entry and entry.status == "open":
                    self._end(entry, "cancelled")
            self.add(records.Interrupted([marks[0].number]))
            self._raise_stop(members, marks)
        self.members = ()
        self.blame.note_asked(own, head)
        self.plan_undos(members)
        if self._is_tired(1):
            yield PAUSE
        return head

    def _own(self, members: Sequence[Awaited[Any]]) -> list[Awaited[Any]]:
        """The members that no earlier await has asked for."""
        own: dict[int, Awaited[Any]] = {}
        for member in members:
            if member.replay is not self:
                raise self.misuse(f"{member} was made by another run. Make it in the body that awaits it.")
            if member.entry is None:
                own[id(member)] = member
                self.unawaited.pop(id(member), None)
            elif member.entry.status == "outrun":
                raise self.misuse(
                    f"{member} has lost a race, and no longer waits. Make a new one for each race."
                )
        return list(own.values())

    def _match(self, members: Sequence[Awaited[Any]]) -> Awaiting:
        """Gives each member its entry. Returns those that have none."""
        find, unmatched = self.matcher.find, []
        for index, member in enumerate(members, 1):
            if isinstance(member, Step):
                member.entry = find(member.kind, member.names, member)
            else:
                member.entry = find(member.kind, (member.name,))
            if member.entry is None:
                unmatched.append(member)
            if index % SLICE == 0:
                yield PAUSE
        return unmatched

    def _ask_await(
        self, kind: Kind | None, name: str, head: Entry | None, due: Sequence[Awaited[Any]],
        marks: Sequence[Entry], *, sends: bool = True,
    ) -> Awaiting:  # fmt: skip
        group = marks[0].asked.group if marks else len(self.journal.numbered)
        if kind and (head is None or head.repeats):
            head = self._ask_one(kind, name, group, head)
        yield from self._ask(due, group, sends=sends)
        return head

    def _raise_stop(self, members: Sequence[Awaited[Any]], marks: Sequence[Entry]) -> NoReturn:
        self.members = ()
        self.blame.note_asked(members, marks[0] if marks else None)
        self.plan_undos((*members, *self.started.values()))
        self.started.clear()
        raise self.raised(self.stop_error(), [])

    def stop_error(self) -> Cancelled:
        stop = self.journal.last_stop
        if stop and stop.reason == "deadline":
            return DeadlineExceeded("the run's deadline has passed")
        return Cancelled("the run was cancelled")

    def raised(self, error: BaseException, entries: list[Entry]) -> BaseException:
        """If the error goes uncaught, running the run again repeats these steps."""
        # The error skips the awaits of any steps that are already made.
        self.unawaited.clear()
        self.blame.note_raised(error, entries)
        return error

    def _next_signal(self, wait: Wait[Any], entry: Entry, is_stopped: bool) -> Signal | None:
        """The signal that the wait would take. Those before it that have the wrong type are set aside."""
        journal, until = self.journal, entry.asked.until
        while unread := journal.signals.get(wait.name):
            signal = unread[0]
            if (until and signal.at > until) or (
                is_stopped
                and journal.stop
                and (signal.position > journal.signals_before_stop or signal.at > journal.stop.at)
            ):
                break
            try:
                wait.value = wait.read(signal.value)
            except PayloadError as error:
                self._note_read(signal)
                self.add(records.SetAside(wait.name, str(error)[:500]))
            except UsageError as error:
                raise self.fail(error) from None
            else:
                return signal
        return None

    def _note_read(self, signal: Signal) -> None:
        if signal.starter:
            self.starters_read.append(signal.starter)

    def _ends_at(self, member: Awaited[Any], is_stopped: bool) -> int | None:
        """When a member ended, or None if it has not. After a cancel, only what came before that counts."""
        entry, stop = member.entry, self.journal.stop
        assert entry is not None
        if entry.status != "open":
            return None if entry.repeats or (is_stopped and entry.late) else entry.ended_at
        if not isinstance(member, Wait):
            return None
        if member.kind == "signal" and (signal := self._next_signal(member, entry, is_stopped)):
            return signal.at
        until = entry.asked.until
        return until if 0 < until <= (stop.at if is_stopped and stop else self.now_ms) else None

    def _end_wait(self, member: Awaited[Any], is_stopped: bool) -> None:
        entry = member.entry
        if isinstance(member, Wait) and entry and entry.status == "open":
            if member.kind == "signal" and (signal := self._next_signal(member, entry, is_stopped)):
                self._note_read(signal)
                self._end(entry, "ok")
            else:
                self._end(entry, "ok" if member.kind == "sleep" else "timed_out", at=entry.asked.until)

    def _is_over(self, members: Sequence[Awaited[Any]], is_stopped: bool) -> bool:
        is_over = True
        for member in members:
            if self._ends_at(member, is_stopped) is None:
                is_over = False
            elif type(member) is Wait:
                self._end_wait(member, is_stopped)
        return is_over

    def _decide(
        self, members: Sequence[Awaited[Any]], names: Sequence[str], race: Entry | None, is_stopped: bool
    ) -> bool:
        assert race is not None
        times = [(self._ends_at(member, is_stopped), index) for index, member in enumerate(members)]
        if not (ended := [(max(at, race.asked.at), index) for at, index in times if at is not None]):
            return False
        _, winner = min(ended)
        self._end_wait(members[winner], is_stopped)
        self._end(race, "ok", names[winner].encode())
        for member in members:
            if isinstance(member, Wait) and member.entry and member.entry.status == "open":
                self._end(member.entry, "outrun")
        self.drop((m.entry for m in members if m.entry and id(m) not in self.started), lost_race=True)
        return True

    def _waiting_for(self, members: Sequence[Awaited[Any]], is_race: bool) -> Waiting:
        tasks, untils, names = set(), [], set()
        for member in members:
            if (entry := member.entry) and entry.status == "open":
                if type(member) is not Wait:
                    tasks.add(entry.number)
                    continue
                if entry.asked.until:
                    untils.append(entry.asked.until)
                if member.kind == "signal":
                    names.add(member.name)
        spare = len(self.journal.open) - (1 if is_race else len(tasks)) if tasks else -1
        signal = 0 if not names else signal_crc(names.pop()) if len(names) == 1 else ANY_SIGNAL
        only = members[0].entry if len(members) == 1 and tasks and not is_race else None
        return Waiting(spare, min(untils, default=0), signal, only)

    # Results.

    def _read(self, member: Any, entry: Entry) -> Any:
        try:
            return member.read(entry.data)
        except PayloadError as error:
            if not entry.unreadable and (self.matcher.unasked or isinstance(member, Wait)):
                what = describe(entry.asked.kind, entry.asked.name)
                text = f"the code can no longer read step {entry.number} of the run's journal: {error}"
                raise self.fail(RunHeldError(text, f"the result of {what} no longer decodes")) from None
            if not entry.unreadable:
                self.add(records.Unreadable(entry.number))
            raise self.raised(error, []) from None

    def _outcome(self, member: Awaited[Any]) -> tuple[Any, Exception | None]:
        entry = member.entry
        assert entry is not None
        if self.started:
            self.started.pop(id(member), None)
        if entry.status == "ok":
            return (member.value if hasattr(member, "value") else self._read(member, entry)), None
        if entry.status == "timed_out":
            waited = (entry.asked.until - entry.asked.at) / 1000
            return None, TimeoutError(f"signal {member.name!r} did not come within {waited:g} s")
        if entry.status == "too_large":
            self.blame.note_raised(error := size_error(self.max_payload), [entry])
            raise self.fail(error)
        if entry.status == "cooling" and isinstance(member, Step) and not member.returns_value:
            return None, None
        task_id, queue, (reason, traceback) = self.journal.id_of(entry), entry.asked.queue, error_of(entry)
        if entry.status not in ("lost", "deleted", "cooling"):
            return None, TaskFailedError(task_id, queue, reason or "it was cancelled", traceback)
        if entry.status == "cooling":
            reason = "it ran within its once_per period, and its result is no longer stored"
        return None, TaskLostError(task_id, queue, f"{reason}, so step {member.name!r} has no result", None)

    # What a body calls.

    def one(self, member: Awaited[Any]) -> Awaiting:
        yield from self._await((member,))
        value, error = self._outcome(member)
        if error is not None:
            raise self.raised(error, _failed((member,)))
        return value

    def all(self, members: Sequence[Awaited[Any]], *, returns_errors: bool = False) -> Awaiting:
        if members:
            yield from self._await(members)
        failed, values, errors = _failed(members), [], []
        if any(entry.status == "too_large" for entry in failed):
            self.blame.note_raised(too_large := size_error(self.max_payload), failed)
            raise self.fail(too_large)
        for index, member in enumerate(members, 1):
            value, error = self._outcome(member)
            values.append(value if error is None else error)
            if error is not None:
                errors.append(error)
            if index % SLICE == 0:
                yield PAUSE
        if errors and not returns_errors:
            raise self.raised(errors[0], failed)
        for error in errors:
            self.blame.note_raised(error, failed)
        return values

    def first(self, named: dict[str, Awaited[Any]]) -> Awaiting:
        members = list(named.values())
        race = yield from self._await(members, list(named))
        for member in members:
            member.is_shared = True
        name = race.data.decode()
        value, error = self._outcome(named[name])
        if error is not None:
            raise self.raised(error, [race, *_failed(members)])
        return name, value

    def start(self, step: Step[Any], *, detach: bool) -> Awaiting:
        if step.entry is not None:
            raise self.misuse(f"{step} has already been started or awaited")
        if detach:
            step.kind = "detached"
        self.started[id(step)] = step
        yield from self._await((step,), waits=False)
        step.is_shared = True
        return None if detach else step

    def restart(self, restart: Restart) -> Generator[Any, None, NoReturn]:
        self.unawaited.pop(id(restart), None)
        if self.closing or self.abort:
            yield from self._enter()
        if self.journal.stop is not None:
            if self.journal.stop_is_pending:
                yield from self.stop_steps()
                self.add(records.Interrupted([]))
            self._raise_stop((), ())
        raise Restarting(restart.task)

    def _drop_steps(self) -> None:
        self.drop([entry for entry in self.journal.open.values() if entry.asked.kind == "task"])

    def stop_steps(self) -> Awaiting:
        self._drop_steps()
        while self.journal.open:
            yield from self.suspend(Waiting())

    def value(self, name: str, make: Callable[[], bytes]) -> bytes:
        """What `make` gave when the run first came here."""
        if self.closing or self.abort:
            return make()
        self._emitted = 0
        if (entry := self.matcher.find("value", (name,))) is None:
            self._may_ask("value", name, 1)
            self._end(entry := self._ask_one("value", name), "ok", make())
        self.blame.note_asked((), entry)
        return entry.data

    def changed(self, name: str) -> bool:
        if (entry := self.journal.markers.get(name)) is None:
            if self.closing:
                return False
            self._end(entry := self._ask_one("marker", name), "ok", b"" if self.matcher.unasked else b"1")
        return bool(entry.data)

    def emit(self, value: Any) -> None:
        self._emitted += 1
        if not self.is_repeating and self.abort is None and self._emitted > self.journal.emitted:
            self.events.append(stream_values.encode(value))
            if self.outgoing and isinstance(self.outgoing[-1].record, records.Emitted):
                self.outgoing.pop()
            self.add(records.Emitted(self._emitted))


def _failed(members: Iterable[Awaited[Any]]) -> list[Entry]:
    return [member.entry for member in members if member.entry and member.entry.status != "ok"]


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


def is_from_asyncio(error: BaseException | None) -> bool:
    """A task group and `asyncio.timeout` fail so, before they touch the loop."""
    return type(error) is RuntimeError and ("parent task" in str(error) or "inside a task" in str(error))
