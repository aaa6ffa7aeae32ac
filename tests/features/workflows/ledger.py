"""A ledger of what steps did to the outside world, audited by the two rules. It uses none of soloq's code.

1. A step whose success is stored never runs again, unless it was undone or someone rewound the run past it.
2. A run that does not succeed cleans up, however it ends, unless someone forces it not to.

A step is known by its path: its order, the order's count of restarts, and then a stage and a place in that
stage for each level of children. A run's path is the start of its steps' paths. A task's id is the
idempotency key of its effect, so a new id is a new charge, and an old id is no charge at all.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple


class Finding(NamedTuple):
    what: str
    path: tuple
    id: str


@dataclass
class Charge:
    path: tuple
    id: str
    undo: str | None
    """What takes it back: an undo that is a "step" or a "function", the run's "body", or nothing."""
    running: int = 0
    succeeded: bool = False
    stored: bool = False
    refunded_by: str | None = None
    may_repeat: bool = False
    """Whether the run was undone or rewound past it."""
    written_off: bool = False
    """Whether an operator has chosen to let it stand as it is."""

    @property
    def is_owed(self):
        had_effect = self.stored if self.undo == "function" else self.undo is not None
        return had_effect and not self.refunded_by and not self.written_off


def is_under(path, run):
    return path[: len(run)] == run


class Ledger:
    def __init__(self):
        self.findings = []
        self.code_has_changed = False
        """An undo that is a function needs its body. A held run goes on to older undos without it."""
        self._charges = defaultdict(dict)
        self._stored_undos = set()
        self._forced = set()
        self._once_forced = set()
        self._unknown = set()

    def under(self, run):
        return [charge for charge in self._charges[run[0]].values() if is_under(charge.path, run)]

    def _from(self, step):
        """The charges of this step, and of all that its run asked for after it."""
        return [charge for charge in self.under(step[:-2]) if charge.path[: len(step)] >= step]

    def _find(self, what, charge, *, even_if_forced=False):
        # The steps of a child that was forced are on their own. A run that was forced can still be run again.
        forced = [run for run in self._forced if is_under(charge.path, run)]
        if charge.path[0] in self._unknown:
            return
        if not forced or (even_if_forced and all(len(run) == 1 for run in forced)):
            self.findings.append(Finding(what, charge.path, charge.id))

    def step_began(self, path, id, undo):
        charges = self._charges[path[0]]
        if charge := charges.get(id):
            if charge.stored:
                self._find("ran again after its success", charge, even_if_forced=True)
            elif charge.refunded_by == "undo":
                self._find("ran after its undo", charge)
            elif charge.refunded_by == "body" and not charge.written_off:
                self._find("ran after the body's clean-up", charge)
        else:
            for earlier in self.under(path):
                if not earlier.may_repeat:
                    self._find("charged twice", earlier, even_if_forced=True)
                elif earlier.is_owed:
                    self._find("charged again before the refund", earlier)
            charge = charges[id] = Charge(path, id, undo)
        charge.running += 1

    def step_ended(self, path, id, succeeded, stored):
        charge = self._charges[path[0]][id]
        charge.running -= 1
        charge.succeeded |= succeeded
        charge.stored |= stored

    def undo_began(self, path, id, by):
        """`by` is "undo" for the step or child at `path`, or "body" for the clean-up of the run there."""
        if id in self._stored_undos:
            self._find("an undo ran again after its success", Charge(path, id, None), even_if_forced=True)
        for charge in self.under(path):
            if charge.running and charge.undo:
                self._find("undone while it ran", charge)
        if by == "undo":
            for charge in self._from(path):
                charge.may_repeat = True
                is_newer = len(charge.path) == len(path) and charge.path[-2] > path[-2]
                if is_newer and charge.is_owed and not (charge.undo == "function" and self.code_has_changed):
                    self._find("an older step was undone first", charge)

    def undo_succeeded(self, path, id, by, stored):
        if stored:
            self._stored_undos.add(id)
        for charge in self.under(path):
            if charge.undo:
                charge.refunded_by = charge.refunded_by or by

    def forced(self, run):
        self._forced.add(run)
        self._once_forced.add(run[0])

    def lost_track(self, order):
        """An operator does not know whether its action took effect."""
        self._unknown.add(order)

    def find(self, what, order):
        self._find(what, Charge((order,), "", None), even_if_forced=True)

    def run_vanished(self, order):
        """One that never started has nothing to keep."""
        if self._charges[order]:
            self.find("its record has gone", order)

    def ran_again(self, order):
        self._forced.discard((order,))

    def resumed(self, order):
        """The operator has seen the body's clean-up, and goes on regardless."""
        for charge in self.under((order,)):
            charge.written_off |= charge.refunded_by == "body"

    def rewound(self, step):
        self.resumed(step[0])
        for charge in self._from(step):
            charge.may_repeat = charge.written_off = True

    def run_succeeded(self, order, ids):
        """`ids` are the steps whose results it went by."""
        for id in ids:
            charge = self._charges[order].get(id) or Charge((order,), id, None)
            if not charge.succeeded:
                self._find("succeeded without its step", charge, even_if_forced=True)
            elif charge.refunded_by == "undo" or (charge.refunded_by and not charge.written_off):
                self._find("succeeded though refunded", charge, even_if_forced=True)

    def run_failed(self, run, unfinished=()):
        """`unfinished` are the runs, this one or its children, that are archived as "undo failed"."""
        # A run that is run again may skip the steps that force stopped, so changed code is not held at them.
        may_miss_step = self.code_has_changed and run[0] in self._once_forced
        for charge in self.under(run):
            if charge.running:
                self._find("ended while its step ran", charge)
            elif may_miss_step and charge.undo != "step":
                continue
            elif charge.is_owed and not any(is_under(charge.path, each) for each in unfinished):
                self._find("not refunded", charge)
