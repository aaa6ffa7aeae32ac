"""One pass through a workflow's body, answered from the journal until it has to wait."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from itertools import groupby
from typing import Any, NoReturn

from soloq.client.prepare import REPLAY
from soloq.errors import HandlerNotFoundError, TaskFailedError, TaskLostError, UsageError
from soloq.features.workflows.journal import (
    FAILURES,
    Asked,
    Done,
    Entry,
    Journal,
    Kind,
    Record,
    Started,
    Status,
    error_of,
)
from soloq.features.workflows.step import Cancelled, Step, identity_of

MAX_STEPS = 100_000
MAX_WAKES = 1_000
_MOST_AWAITS_WHILE_CLOSING = 1_000
_SPLIT = "Split the work among child workflows, each of which has limits of its own"
WRONG_AWAIT = (
    "a workflow's body can await only steps, since it is replayed and has no event loop. In place of "
    "asyncio.sleep use flow.sleep, and in place of gather or a task group use flow.all. For a time limit, "
    "give timeout= to the step or to flow.signal. Do any I/O in a task, and await its .run(...)."
)


class _NoEventLoop:
    """Stands in for the running loop, so that asyncio fails at once and starts nothing on the real one."""

    def __getattr__(self, name: str) -> NoReturn:
        raise UsageError(WRONG_AWAIT)


_NO_LOOP: Any = _NoEventLoop()


def silence_replayed_logs() -> None:
    """Give the records of code that has run before a level that no handler lets through."""
    make = logging.getLogRecordFactory()
    if getattr(make, "silences_replays", False):
        return

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if (replay := REPLAY.get()) is not None and replay.is_repeating:
            record.levelno = -1
        return record

    make_record.silences_replays = True  # type: ignore[attr-defined]
    logging.setLogRecordFactory(make_record)


class Replay:
    """It does no I/O. What it decides goes into `records`, `new` and `timer`, for the driver to store."""

    suspended = False
    abort: Exception | None = None
    """Why the run cannot go on. The body gets no chance to catch it."""
    timer: Entry | None = None
    """The sleep or the signal that it waits for."""
    _closing = 0

    def __init__(self, journal: Journal, now_ms: int, max_payload: int) -> None:
        self.journal = journal
        self.now_ms = now_ms
        self.max_payload = max_payload
        self.records: list[Record] = []
        self.new: Sequence[Step[Any]] = ()
        """The steps to start. Each has its identity, and its earlier entry if it is repeated."""
        self.members: Sequence[Step[Any]] = ()
        """All steps of the await at which it is suspended."""
        self.unawaited: dict[Step[Any], None] = {}
        self.raised: list[tuple[BaseException | None, list[Entry]]] = []
        """The failures that the body was given, each with the exception that it got, if any."""
        self._counts: dict[bytes, int] = {}
        self._asked: set[int] = set()
        self._unasked = journal.required

    @property
    def is_repeating(self) -> bool:
        return self._unasked > 0 or self._closing > 0

    def run(self, body: Coroutine[Any, Any, Any]) -> Any:
        """Returns what the body did, unless it is then `suspended`."""
        loop, token = asyncio._get_running_loop(), REPLAY.set(self)
        asyncio._set_running_loop(_NO_LOOP)
        try:
            if body.send(None) is not self:
                self.abort = UsageError(WRONG_AWAIT)
            self._close(body)
        except BaseException as error:
            if self.abort is not None:
                raise self.abort from None
            if type(error) is StopIteration:
                return self._returned(error.value)
            if _is_from_asyncio(error):
                raise UsageError(WRONG_AWAIT) from error
            raise
        finally:
            asyncio._set_running_loop(loop)
            REPLAY.reset(token)
        if self.abort is not None:
            raise self.abort
        self.suspended = True
        return None

    def _returned(self, value: Any) -> Any:
        if self.unawaited and not self.raised:
            raise UsageError(
                f"{next(iter(self.unawaited))} was never awaited, so it did not run. "
                "Write `await task.run(...)`, or pass it to `await flow.all(...)`."
            ) from None
        return value

    def _close(self, body: Coroutine[Any, Any, Any]) -> None:
        """`finally` and `with` run now, but the run is not over, so nothing that they do or raise counts."""
        self._closing = 1
        try:
            body.close()
        except (Exception, Cancelled):
            return

    def _is_closing(self) -> bool:
        if not self._closing and self.abort is None:
            return False
        if not self._closing or self._closing > _MOST_AWAITS_WHILE_CLOSING:
            return True
        self._closing += 1
        raise GeneratorExit

    def _find(self, identity: bytes) -> tuple[bytes, Entry | None]:
        """Adds the count of equal calls before this one. Returns that identity, and any entry for it."""
        count = self._counts.get(identity, 0)
        self._counts[identity] = count + 1
        if count:
            identity += b"%d" % count
        entry = self.journal.entries.get(identity)
        if entry is not None:
            self._unasked -= entry.required
            self._asked.add(entry.number)
        return identity, entry

    def _may_ask(self, what: object, count: int, *, suspends: bool) -> bool:
        journal = self.journal
        if self._unasked:
            skipped = next(e for e in journal.entries.values() if e.required and e.number not in self._asked)
            self.abort = HandlerNotFoundError(
                f"the workflow asked for {what}, which is new, but not for step {skipped.number} of its "
                f"journal, {_describe(skipped)}. Its code has changed or is not deterministic. Put the old "
                "code back, guard the edit with flow.changed, or use flow.now and flow.uuid for what varies"
            )
        elif len(journal.entries) + count > MAX_STEPS:
            self.refuse(f"{MAX_STEPS:,} steps")
        elif suspends and journal.wakes >= MAX_WAKES:
            self.refuse(f"{MAX_WAKES:,} wakes", "Use flow.all for steps that can run together")
        return self.abort is None

    def refuse(self, limit: str, remedy: str | None = None) -> None:
        self.abort = UsageError(
            f"the run is past its limit of {limit}. {remedy + '. ' if remedy else ''}{_SPLIT}."
        )

    def misuse(self, text: str) -> BaseException:
        """Ends the run with this text, even if the body catches what this returns for raising."""
        self.abort = self.abort or UsageError(text)
        return _Aborted()

    def refuse_size(self) -> None:
        self.refuse(
            f"{self.max_payload:,} bytes of journal",
            "Have steps return ids in place of data, or raise max_payload=",
        )

    def add(self, record: Record) -> None:
        self.records.append(record)
        self.journal.apply(record)

    def start(self, record: Started) -> None:
        self.add(record)
        self._unasked = self.journal.required

    def _ask(self, identity: bytes, kind: Kind, name: str, queue: str = "", until: int = 0) -> Entry:
        number = len(self.journal.numbered)
        self.add(Asked(number, number, self.now_ms, kind, name, queue, [identity], until))
        return self.journal.numbered[number]

    def _end(self, entry: Entry, status: Status, data: bytes = b"", at: int = 0) -> None:
        self.add(Done(entry.number, status, at or self.now_ms, "", data))

    def wait_for_one(self, step: Step[Any]) -> Entry | None:
        """The step's entry once it has ended. None if the body has to suspend."""
        return step.entry if self.wait_for_all((step,)) else None

    def wait_for_all(self, steps: Sequence[Step[Any]]) -> bool:
        """Whether the await is over. If not, the body has to suspend."""
        if (self._closing or self.abort) and self._is_closing():
            return False
        new, is_open, is_cancelled = [], False, False
        for step in steps:
            if step in self.unawaited:
                del self.unawaited[step]
                step.identity, step.entry = self._find(step.identity)
                if step.entry is None or step.entry.repeats:
                    new.append(step)
                    continue
            if step.entry is not None and step.entry.status != "ok":
                is_open |= step.entry.status == "open"
                is_cancelled |= step.entry.status == "cancelled"
        if is_cancelled or not (new or is_open):
            return self._fits(steps)
        if new and not self._may_ask(new[0], sum(step.entry is None for step in new), suspends=True):
            return False
        if new and self.journal.cancel_is_pending:
            first = new[0]
            first.entry = self._ask(first.identity, "task", first.task.type, first.task.options.queue)
            self._end(first.entry, "cancelled")
            return True
        self.new, self.members = new, steps
        return False

    def _fits(self, steps: Sequence[Step[Any]]) -> bool:
        for step in steps:
            if step.entry is not None and step.entry.status == "too_large":
                self.refuse_size()
                self.raised.append((self.abort, _failed(steps)))
                return False
        return True

    def number(self, steps: Sequence[Step[Any]], *, suspends: bool) -> None:
        """Journals the intent to start these of `new`, and gives each its entry."""
        journal = self.journal
        group = next(
            (s.entry.asked.group for s in self.members if s.entry is not None), len(journal.numbered)
        )
        for (type, queue), alike in groupby(steps, lambda step: (step.task.type, step.task.options.queue)):
            members, first = list(alike), len(journal.numbered)
            identities = [step.identity for step in members]
            self.add(Asked(first, group, self.now_ms, "task", type, queue, identities, 0, suspends))
            for step, entry in zip(members, journal.numbered[first:], strict=True):
                step.entry = entry
            suspends = False

    def results(self, steps: Sequence[Step[Any]], *, returns_errors: bool) -> list[Any]:
        """For an await that is over."""
        values, errors = [], []
        for step in steps:
            entry = step.entry
            if entry is not None and entry.status == "ok":
                values.append(step.read(entry.data))
            elif entry is None or entry.status in ("cancelled", "abandoned") or entry.repeats:
                raise self.blame(Cancelled("the run was cancelled"), _failed(steps))
            elif entry.status == "cooling" and not step.returns_value:
                values.append(None)
            else:
                values.append(error := self._error_of(entry))
                errors.append(error)
        if errors:
            if not returns_errors:
                raise self.blame(errors[0], _failed(steps))
            failed = _failed(steps)
            self.raised += [(error, failed) for error in errors]
        return values

    def blame(self, error: BaseException, entries: list[Entry]) -> BaseException:
        """If the error goes uncaught, running the run again repeats these steps."""
        self.raised.append((error, entries))
        return error

    def _error_of(self, entry: Entry) -> TaskFailedError:
        id, queue = self.journal.id_of(entry), entry.asked.queue
        if entry.status == "failed":
            return TaskFailedError(id, queue, *error_of(entry))
        reason = error_of(entry)[0]
        if entry.status == "cooling":
            reason = "it ran within its once_per period, and its result is no longer stored"
        return TaskLostError(id, queue, f"{reason}, so step {entry.asked.name!r} has no result", None)

    def wait(self, kind: Kind, name: str, delay_ms: int | None) -> Entry | None:
        """The entry of a sleep or a signal once that has ended. None if the body has to suspend."""
        if self._is_closing():
            return None
        identity, entry = self._find(identity_of(b"", kind.encode(), name.encode()))
        signals, is_new = self.journal.signals.get(name), False
        if entry is None or entry.repeats:
            suspends = not signals and delay_ms != 0
            if not self._may_ask(_call_text(kind, name), entry is None, suspends=suspends):
                return None
            entry = self._ask(identity, kind, name, until=0 if delay_ms is None else self.now_ms + delay_ms)
            entry.asked.suspends, is_new = suspends, True
        if entry.status == "open":
            until = entry.asked.until
            if is_new and self.journal.cancel_is_pending:
                self._end(entry, "cancelled")
            elif signals and (not until or signals[0].at <= until):
                self._end(entry, "ok")
            elif until and until <= self.now_ms:
                self._end(entry, "ok" if kind == "sleep" else "timed_out", at=until)
            else:
                self.timer = entry
                return None
        if entry.status == "cancelled":
            raise self.blame(Cancelled("the run was cancelled"), [entry])
        if entry.status == "timed_out":
            waited = (entry.asked.until - entry.asked.at) / 1000
            raise self.blame(TimeoutError(f"signal {name!r} did not come within {waited:g} s"), [entry])
        return entry

    def value(self, name: str, make: Callable[[], bytes]) -> bytes:
        """What `make` gave when the run first came here."""
        if self._closing:
            return make()
        identity, entry = self._find(identity_of(b"", b"value", name.encode()))
        if entry is None:
            if not self._may_ask(_call_text("value", name), 1, suspends=False):
                # A plain call cannot suspend the body, so this ends it. `abort` stands even if it is caught.
                raise _Aborted
            self._end(entry := self._ask(identity, "value", name), "ok", make())
        return entry.data

    def changed(self, name: str) -> bool:
        identity = identity_of(b"", b"marker", name.encode())
        if (entry := self.journal.entries.get(identity)) is None:
            if self._closing:
                return False
            self._end(entry := self._ask(identity, "marker", name), "ok", b"" if self._unasked else b"1")
        return bool(entry.data)

    def to_repeat(self, error: BaseException) -> list[int]:
        """The failed steps behind an uncaught error. Those that the body had dealt with are not repeated."""
        chain: set[int] = set()
        causes: list[BaseException | None] = [error]
        while causes:
            if (cause := causes.pop()) is not None and id(cause) not in chain:
                chain.add(id(cause))
                causes += [cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ())]
        blamed = [each for each in self.raised if id(each[0]) in chain]
        # With none, the body raised an error of its own, perhaps because of a failure that it was told of.
        blamed = blamed or [each for each in self.raised if isinstance(each[0], TaskFailedError)]
        awaits = {id(entries): entries for raised, entries in blamed if not isinstance(raised, Cancelled)}
        entries = [entry for its in awaits.values() for entry in its]
        # If a step failed while it cleaned up after a cancel or a timeout, only the clean-up is repeated.
        tasks = [entry for entry in entries if entry.asked.kind == "task"]
        return sorted({entry.number for entry in tasks or entries})


class _Aborted(BaseException):
    pass


def _is_from_asyncio(error: BaseException) -> bool:
    """A task group wraps our error. On some versions of Python, it and `timeout` fail before that."""
    if isinstance(error, ExceptionGroup):
        return any(str(each) == WRONG_AWAIT for each in error.exceptions)
    return type(error) is RuntimeError and ("parent task" in str(error) or "inside a task" in str(error))


def _failed(steps: Iterable[Step[Any]]) -> list[Entry]:
    entries = (step.entry for step in steps)
    return [entry for entry in entries if entry and (entry.status in FAILURES or entry.status == "cooling")]


def _call_text(kind: Kind, name: str) -> str:
    return {"sleep": "flow.sleep", "signal": f"flow.signal({name!r})"}.get(kind, f"flow.{name}")


def _describe(entry: Entry) -> str:
    asked = entry.asked
    return f"a call of {asked.name!r}" if asked.kind == "task" else _call_text(asked.kind, asked.name)
