"""One await of a body: match its members, ask for the new ones, and decide when it is over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from soloq.errors import PayloadError, UsageError
from soloq.features.workflows import records
from soloq.features.workflows.asking import PAUSE, SLICE, Asking, Awaiting, Waiting
from soloq.features.workflows.entry import Entry
from soloq.features.workflows.records import Kind, Signal, Status
from soloq.features.workflows.step import Awaited, Step, Wait
from soloq.features.workflows.values import signal_crc
from soloq.store.constants import ANY_SIGNAL


class Await:
    """`own` are the members that no earlier await has asked for. `race` has the members' names in a race.

    A race has an entry of its own, its `head`, and so has an await with no new member. So every await has an
    entry on which the journal can say that a cancel was raised there.
    """

    head: Entry | None = None
    is_interrupted = False
    _is_stopped = False
    """Whether a cancel has come that this await must raise, unless it was over before."""

    def __init__(
        self, body: Asking, members: Sequence[Awaited[Any]], own: Sequence[Awaited[Any]],
        race: Sequence[str] = (), *, cleans_up: bool,
    ) -> None:  # fmt: skip
        self._body = body
        self._journal = body.journal
        self._members = members
        self._own = own
        self._race = race
        self._is_shielded = cleans_up and not race and all(type(member) is Step for member in members)
        is_join = not own and any(member.is_shared for member in members)
        self._head_kind: Kind | None = "race" if race else "join" if is_join else None
        self._head_name = "\n".join(race)

    def until_over(self, *, waits: bool = True) -> Awaiting:
        body, journal = self._body, self._journal
        while True:
            # Again after each wait, since another worker may have gone on from here.
            due, asks_head = yield from self._match()
            if journal.last_stop and any(entry.interrupted for entry in self._own_entries()):
                self.is_interrupted = True
                return
            if self._race and self.head and self.head.status == "ok" and not asks_head:
                return
            self._is_stopped = journal.stop_is_pending and not self._is_shielded
            if self._is_stopped and body.matcher.unasked:
                # The cancel belongs to a later await. Until then no step is started again.
                due, asks_head = [], False
            if not (self._is_stopped and (due or asks_head)):
                if due or asks_head:
                    yield from self._ask(due, asks_head)
                    due, asks_head = [], False
                if not waits or (waiting := self._decide() if self._race else self._all_ended()) is None:
                    return
                if not self._is_stopped:
                    body.waiting, body.is_shielded = waiting, self._is_shielded
                    yield body
                    body.is_shielded = False
                    continue
            body.drop_all()
            if journal.open:
                body.waiting = Waiting()
                yield body
            else:
                yield from self._interrupt(due, asks_head)

    def _own_entries(self) -> list[Entry]:
        if self._head_kind:
            return [self.head] if self.head else []
        return [member.entry for member in self._own or self._members if member.entry]

    def _match(self) -> Awaiting:
        """Returns the members to ask for, as new or repeated steps, and whether to ask for the head."""
        body, kind, due, new = self._body, self._head_kind, {}, []
        find = body.matcher.find
        if kind and self.head is None:
            self.head = find(kind, (self._head_name,))
        for index, member in enumerate(self._members, 1):
            if member.entry is None and id(member) not in due:
                is_step = type(member) is Step
                step = cast("Step[Any]", member)
                member.entry = (
                    find(step.kind, step.names, step) if is_step else find(member.kind, (member.name,))
                )
                if member.entry is None:
                    new.append(member)
            if member.entry is None or member.entry.repeats:
                due[id(member)] = member
            if index % (4 * SLICE) == 0:
                yield PAUSE
        if kind and self.head is None:
            body.may_ask(kind, self._head_name, 1 + len(new))
        if wrong_order := body.matcher.wrong_order():
            raise body.fail(wrong_order)
        if new:
            body.may_ask(new[0].kind, new[0].name, len(new), new[0])
        return list(due.values()), kind is not None and (self.head is None or self.head.repeats)

    def _ask(self, due: Sequence[Awaited[Any]], asks_head: bool, unsent: Status | None = None) -> Awaiting:
        known = self._own_entries()
        group = known[0].asked.group if known else len(self._journal.numbered)
        if asks_head and self._head_kind:
            self.head = self._body.ask_one(self._head_kind, self._head_name, group, self.head)
        if self._race and not unsent:
            # If the race is over already, its steps need not start.
            yield from self._body.ask([member for member in due if type(member) is Wait], group)
            due = [member for member in due if type(member) is not Wait]
            unsent = (
                "outrun" if any(member.entry and self._end_of(member) for member in self._members) else None
            )
        yield from self._body.ask(due, group, unsent)

    def _interrupt(self, due: Sequence[Awaited[Any]], asks_head: bool) -> Awaiting:
        yield from self._ask(due, asks_head, "cancelled")
        for entry in (self.head, *(member.entry for member in self._members)):
            if entry and entry.status == "open":
                self._body.end(entry, "cancelled")
        self._body.add(records.Interrupted([self._own_entries()[0].number]))

    def _next_signal(self, wait: Wait[Any], entry: Entry) -> Signal | None:
        """The signal that the wait would take. Those before it that have the wrong type are set aside."""
        journal, until = self._journal, entry.asked.until
        stop = journal.stop if self._is_stopped else None
        while unread := journal.signals.get(wait.name):
            signal = unread[0]
            if 0 < until < signal.at or (
                stop and (signal.position > journal.signals_before_stop or signal.at > stop.at)
            ):
                break
            try:
                wait.taken = (wait.read(signal.value),)
            except PayloadError as error:
                self._note_read(signal)
                self._body.add(records.SetAside(wait.name, str(error)[:500]))
            except UsageError as error:
                raise self._body.fail(error) from None
            else:
                return signal
        return None

    def _note_read(self, signal: Signal) -> None:
        if signal.starter:
            self._body.starters_read.append(signal.starter)

    def _end_of(self, member: Awaited[Any]) -> tuple[int, Signal | None] | None:
        """When a member ended, and with what signal. After a cancel, only what came before counts."""
        entry, stop = cast(Entry, member.entry), self._journal.stop if self._is_stopped else None
        if entry.status != "open":
            is_out = entry.repeats or entry.status == "outrun" or (stop and entry.late)
            return None if is_out else (entry.ended_at, None)
        if type(member) is not Wait:
            return None
        if member.kind == "signal" and (signal := self._next_signal(member, entry)):
            return signal.at, signal
        return (
            (entry.asked.until, None)
            if 0 < entry.asked.until <= (stop.at if stop else self._body.now_ms)
            else None
        )

    def _end_wait(self, member: Awaited[Any], at: int, signal: Signal | None) -> None:
        entry = cast(Entry, member.entry)
        if signal is not None:
            self._note_read(signal)
            self._body.end(entry, "ok")
        elif entry.status == "open":
            self._body.end(entry, "ok" if member.kind == "sleep" else "timed_out", at=max(at, entry.asked.at))

    def _all_ended(self) -> Waiting | None:
        """None if they have, and otherwise what to wait for."""
        left, is_stopped = [], self._is_stopped
        for member in self._members:
            if type(member) is Wait or is_stopped:
                if (end := self._end_of(member)) is None:
                    left.append(member)
                else:
                    self._end_wait(member, *end)
            elif member.entry.status == "open":  # type: ignore[union-attr]
                left.append(member)
        return self._waiting_for(left) if left else None

    def _decide(self) -> Waiting | None:
        """None if the race now has a winner, and otherwise what to wait for."""
        body, members, race = self._body, self._members, cast(Entry, self.head)
        ends = {index: end for index, member in enumerate(members) if (end := self._end_of(member))}
        if not ends:
            return self._waiting_for(members)
        winner = min(ends, key=lambda index: ends[index][0])
        if ends[winner][1]:
            # Signals can come within one millisecond.
            arrivals = {index: signal.position for index, (_, signal) in ends.items() if signal}
            winner = min(arrivals, key=arrivals.__getitem__)
        self._end_wait(members[winner], *ends[winner])
        body.end(race, "ok", self._race[winner].encode())
        for member in members:
            if type(member) is Wait and member.entry and member.entry.status == "open":
                body.end(member.entry, "outrun")
        body.drop(
            (each.entry for each in members if each.entry and id(each) not in body.started), lost_race=True
        )
        return None

    def _waiting_for(self, left: Sequence[Awaited[Any]]) -> Waiting:
        waits = [member for member in left if type(member) is Wait]
        tasks = len(set(map(id, left))) - len(set(map(id, waits)))
        spare = len(self._journal.open) - (1 if self._race else tasks) if tasks else -1
        until = min(
            (each.entry.asked.until for each in waits if each.entry and each.entry.asked.until), default=0
        )
        names = {wait.name for wait in waits if wait.kind == "signal"}
        signal = 0 if not names else signal_crc(names.pop()) if len(names) == 1 else ANY_SIGNAL
        return Waiting(
            spare,
            until,
            signal,
            left[0].entry if tasks == len(self._members) == 1 and not self._race else None,
        )
