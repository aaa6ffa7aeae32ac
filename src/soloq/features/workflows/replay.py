"""What a body calls: each await gives a value or an error, from the journal or after a wait."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NoReturn, cast

import msgspec

from soloq.errors import PayloadError, RunHeldError, TaskFailedError, TaskLostError
from soloq.features.streams import values as stream_values
from soloq.features.workflows import records
from soloq.features.workflows.asking import (
    PAUSE,
    SLICE,
    WRONG_AWAIT,
    Aborted,
    Asking,
    Awaiting,
    Waiting,
    size_error,
)
from soloq.features.workflows.awaits import Await
from soloq.features.workflows.blame import Blame
from soloq.features.workflows.entry import Entry, error_of
from soloq.features.workflows.matching import describe
from soloq.features.workflows.step import Awaited, Cancelled, DeadlineExceeded, Restart, Step, Wait
from soloq.model.task import Task

_MOST_AWAITS_WHILE_CLOSING = 1_000


class Restarting(BaseException):
    def __init__(self, task: Task) -> None:
        self.task = task


class Replay(Asking):
    blame: Blame = msgspec.field(default_factory=Blame)
    _emitted: int = 0
    """Since the last await or value."""
    _awaits: int = 0

    def one(self, member: Awaited[Any]) -> Awaiting:
        journal, own = self.journal, None
        is_usual = not (self.closing or self.abort or self.dropped or journal.last_stop or member.entry)
        if (
            is_usual
            and type(member) is Step
            and member.undo is None
            and sys.exception() is self.outer_error
            and member.replay is self
        ):
            # The short form of `_await`, for most steps.
            self.unawaited.pop(id(member), None)
            self._emitted, own = 0, (member,)
            if (entry := self.matcher.find("task", member.names, member)) is None:
                self.may_ask("task", member.name, 1, member)
                entry = self.ask_step(member)
            elif wrong_order := self.matcher.wrong_order():
                raise self.fail(wrong_order)
            member.entry, self._awaits = entry, self._awaits + 1
            if entry.status == "open":
                self.members, self.waiting, self._awaits = own, Waiting(len(journal.open) - 1, 0, 0, entry), 0
                yield self
            elif self._awaits % SLICE == 0:
                yield PAUSE
            if entry.status == "ok" and not (journal.last_stop or entry.repeats):
                self.blame.asked.append(entry)
                return self._read(member, entry)
        yield from self._await((member,), own=own)
        value, error = self._outcome(member)
        if error is not None:
            raise self.raised(error, _failed((member,)))
        return value

    def _refuse_await(self) -> Awaiting:
        """For a body that has been aborted, or is being closed. It starts nothing."""
        if self.closing and self.closing < _MOST_AWAITS_WHILE_CLOSING:
            self.closing += 1
            raise Aborted
        while True:
            yield self

    def _await(
        self, members: Sequence[Awaited[Any]], race: Sequence[str] = (), *,
        own: Sequence[Awaited[Any]] | None = None, waits: bool = True,
    ) -> Awaiting:  # fmt: skip
        """Returns when the members have ended, or with the entry of a race once that is decided."""
        if self.closing or self.abort:
            yield from self._refuse_await()
        handled = sys.exception()
        if cleans_up := own is None and handled is not self.outer_error:
            if is_from_asyncio(handled):
                raise self.misuse(WRONG_AWAIT)
            self.blame.note_handling(handled)
            if self.journal.epoch:
                self.matcher.last_effect = self.blame.last_effect()
        if self.dropped:
            self.check_dropped(handled)
        if own is None:
            own = yield from self._own(members)
        self.members, self._emitted, self._awaits = members, 0, self._awaits + 1
        current = Await(self, members, own, race, cleans_up=cleans_up)
        yield from current.until_over(waits=waits)
        self.members = ()
        self.blame.note_asked(own, current.head)
        if current.is_interrupted:
            self._raise_stop(members)
        self.plan_undos(members)
        if self._awaits % SLICE == 0:
            yield PAUSE
        return current.head

    def _own(self, members: Sequence[Awaited[Any]]) -> Generator[Any, None, Sequence[Awaited[Any]]]:
        """The members that no earlier await has asked for."""
        own = []
        for index, member in enumerate(members, 1):
            if member.replay is not self:
                raise self.misuse(f"{member} was made by another run. Make it in the body that awaits it.")
            if member.entry is None:
                own.append(member)
                self.unawaited.pop(id(member), None)
            elif member.entry.status == "outrun":
                raise self.misuse(
                    f"{member} has lost a race, and no longer waits. Make a new one for each race."
                )
            if index % (8 * SLICE) == 0:
                yield PAUSE
        return members if len(own) == len(members) else own

    def plan_undos(self, members: Iterable[Awaited[Any]]) -> None:
        """Those that needed the result, and those that a deploy has added to a past step."""
        for step in members if self.has_undos else ():
            if not isinstance(step, Step) or (undo := step.undo) is None or (entry := step.entry) is None:
                continue
            if entry.undo is None and not isinstance(undo, Step):
                if entry.status != "ok":
                    continue
                undo = self._make_undo(step, entry, undo)
            self.plan_undo(step, undo, is_joined=False)  # type: ignore[arg-type]

    def _make_undo(self, step: Step[Any], entry: Entry, make: Callable[[Any], Any]) -> Step[Any]:
        """If that fails, the run is held: it must neither go on nor end while it cannot undo the step."""
        try:
            if isinstance(undo := make(step.read(entry.data)), Step):
                self.unawaited.pop(id(undo), None)
                return undo
            problem = "it must return a step, such as refund.run(...)"
        except (Exception, Aborted) as error:
            cause, self.abort = self.abort or error, None
            problem = f"{type(cause).__name__}: {cause}"
        summary = f"the undo function of {step.name!r} fails"
        raise self.fail(
            RunHeldError(f"{summary} for step {entry.number}: {problem}. Fix it and deploy.", summary)
        )

    def _raise_stop(self, members: Sequence[Awaited[Any]]) -> NoReturn:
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
        if entry.status == "ok" and member.kind == "detached":
            return None, None
        if entry.status == "ok":
            return (
                member.taken[0] if type(member) is Wait and member.taken else self._read(member, entry)
            ), None
        if entry.status == "timed_out":
            waited = max(0, entry.asked.until - entry.asked.at) / 1000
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

    @property
    def may_restart(self) -> bool:
        """A cancel that has not been raised goes along, unless the body would only restart again."""
        journal = self.journal
        return journal.stop is None or (journal.stop_is_pending and bool(journal.order))

    def restart(self, restart: Restart) -> Generator[Any, None, NoReturn]:
        self.unawaited.pop(id(restart), None)
        if self.closing or self.abort:
            yield from self._refuse_await()
        if not self.may_restart:
            if self.journal.stop_is_pending:
                yield from self.stop_steps()
                self.add(records.Interrupted([]))
            self._raise_stop(())
        raise Restarting(cast(Task, restart.task))

    def stop_steps(self) -> Awaiting:
        self.drop_all()
        yield from self.wait_for_open_steps()

    def wait_for_open_steps(self) -> Awaiting:
        while self.journal.open:
            self.waiting = Waiting()
            yield self

    def value(self, name: str, make: Callable[[], bytes]) -> bytes:
        """What `make` gave when the run first came here."""
        if self.closing or self.abort:
            return make()
        self._emitted = 0
        if (entry := self.matcher.find("value", (name,))) is None:
            self.may_ask("value", name, 1)
            self.end(entry := self.ask_one("value", name), "ok", make())
        self.blame.note_asked((), entry)
        return entry.data

    def changed(self, name: str) -> bool:
        if (entry := self.journal.markers.get(name)) is None:
            if self.closing:
                return False
            self.end(entry := self.ask_one("marker", name), "ok", b"" if self.matcher.unasked else b"1")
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


def is_from_asyncio(error: BaseException | None) -> bool:
    """A task group and `asyncio.timeout` fail so, before they touch the loop."""
    return type(error) is RuntimeError and ("parent task" in str(error) or "inside a task" in str(error))
