"""Which steps a failed run repeats, and whether its body has cleaned up since they failed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from soloq.errors import TaskFailedError
from soloq.features.workflows.entry import Entry
from soloq.features.workflows.journal import Journal
from soloq.features.workflows.records import Repeat
from soloq.features.workflows.step import Awaited, Cancelled


class _Raised(NamedTuple):
    error: BaseException | None
    failed: list[Entry]
    asked_before: int


class Blame:
    """Follows the errors that a body is given, and what it asks for after each."""

    _looked_at = _last_effect = 0

    def __init__(self) -> None:
        self.asked: list[Entry] = []
        self.raised: list[_Raised] = []

    def note_asked(self, members: Iterable[Awaited[Any]], head: Entry | None) -> None:
        if head is not None:
            self.asked.append(head)
        self.asked += [member.entry for member in members if member.entry]

    def note_raised(self, error: BaseException, failed: list[Entry]) -> None:
        self.raised.append(_Raised(error, failed, len(self.asked)))

    def note_handling(self, error: BaseException | None) -> None:
        """The body awaits while it handles this error, which may be one of its own."""
        if not self.raised or self.raised[-1].error is not error:
            self.raised.append(_Raised(error, [], len(self.asked)))

    def last_effect(self) -> int:
        """The number of the newest step so far that may have had an effect, other than a clean-up."""
        for entry in self.asked[self._looked_at :]:
            if entry.began and entry.asked.kind == "task" and not entry.asked.cleans_up:
                # A step that fails again has its old id, so its effect is not new.
                is_new = entry.status == "ok" and not entry.asked.started
                number = entry.number if is_new else entry.began_as or entry.first_number
                self._last_effect = max(self._last_effect, number)
        self._looked_at = len(self.asked)
        return self._last_effect

    def forget(self) -> None:
        """An error's traceback leads back to the body."""
        self.raised.clear()

    def repeat_for(self, error: BaseException, journal: Journal) -> Repeat:
        """For an uncaught error. Failures that the body had dealt with are not repeated."""
        chain = _chain(error)
        blamed = [each for each in self.raised if id(each.error) in chain]
        if not any(each.failed or isinstance(each.error, Cancelled) for each in blamed):
            # The body raised an error of its own, perhaps because of a failure that it was told of.
            blamed += [each for each in self.raised if isinstance(each.error, TaskFailedError)]
        failed = [
            entry
            for entries in {id(each.failed): each.failed for each in blamed}.values()
            for entry in entries
        ]
        # A step that lost a race may have succeeded since.
        failed = [entry for entry in failed if entry.status != "ok" or entry.asked.kind == "race"]
        # If a step failed while it cleaned up after a timeout, only the clean-up is repeated.
        if any(entry.asked.kind == "task" for entry in failed):
            failed = [entry for entry in failed if entry.status != "timed_out"]
        since = self.asked[min((each.asked_before for each in blamed), default=len(self.asked)) :]
        first = min(failed, key=lambda entry: entry.position, default=None)
        # A loop that tries the failed call again has cleaned up nothing.
        retried = first and first not in since and (first.asked.name, first.identity)
        cleaned_up = any(
            entry.began
            and entry.asked.kind in ("task", "detached")
            and (entry.asked.name, entry.identity) != retried
            for entry in since
        )
        cancels = [each.asked_before for each in self.raised if isinstance(each.error, Cancelled)]
        keeps_stop = bool(cancels and failed) and not isinstance(error, Cancelled)
        if not cancels:
            failed += [e for e in journal.order if e.told_to_stop and not e.lost_race and e.status != "ok"]
        optional_from = min((entry.position for entry in (*failed, *since[:1])), default=len(journal.order))
        return Repeat(sorted({entry.number for entry in failed}), cleaned_up, optional_from, keeps_stop)


def _chain(error: BaseException) -> set[int]:
    """The ids of an error, its causes, and the members of its groups."""
    chain: set[int] = set()
    causes: list[BaseException | None] = [error]
    while causes:
        if (cause := causes.pop()) is not None and id(cause) not in chain:
            chain.add(id(cause))
            causes += [cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ())]
    return chain
