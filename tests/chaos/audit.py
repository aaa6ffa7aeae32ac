"""Hold the ledgers, and what is left in Redis, against the promises."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

from tests.chaos import feature_audit, money_audit, tenant_audit, workflow_audit
from tests.chaos.history import History, precedes
from tests.chaos.ledger import STORED, UNSURE, Cancelled, Fault, RunResult
from tests.chaos.workload import KINDS, ONCE_PER, ORDER_QUEUES, REFUSING, REPLACING
from tests.support import audit as store_audit
from tests.support.workflow_audit import leftovers

# Redis keeps due times in milliseconds.
_ROUNDING = 0.002
_LEFTOVER = re.compile(
    r"\}:(pending|active|lease|scheduled|retry|due|keys|lines|groups|(line|unique|g|held):.*)$", re.DOTALL
)


@dataclass
class Report:
    problems: list = field(default_factory=list)
    outcomes: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    attempts: Counter = field(default_factory=Counter)
    reruns: Counter = field(default_factory=Counter)
    """Attempts that no handler asked for, by the fault that explains them."""
    overlaps: Counter = field(default_factory=Counter)
    kept_ids: set = field(default_factory=set)
    """The tasks that were meant to fail, be cancelled or keep a result."""

    def add(self, what, *evidence):
        self.problems.append(f"{what}: {' and '.join(map(str, evidence))}")


def of_ledgers(entries):
    history = History(entries)
    report = _Audit(history).report
    for check in (*feature_audit.CHECKS, *tenant_audit.CHECKS, *workflow_audit.CHECKS, *money_audit.CHECKS):
        for finding in check(history):
            report.add(*finding)
    return report


def of_store(client, kept_ids):
    """Nothing is stuck, and no key is left but the counters and the tasks that were meant to stay."""
    problems = store_audit.problems(client) + [f"left behind: {key}" for key in leftovers(client)]
    for key in map(bytes.decode, client.keys()):
        if _LEFTOVER.search(key):
            problems.append(f"left behind: {key}")
        elif "}:t:" in key and key.partition("}:t:")[2] not in kept_ids:
            state, message = client.hmget(key, "state", "msg")
            if state in (b"archived", b"completed") and key.split("{")[1].split("}")[0] in ORDER_QUEUES:
                continue
            if state != b"archived" or not re.search(b"fault:(poison|stuck)", message):
                problems.append(f"stuck: {key} is {state}: {message[-200:]}")
    return problems


def _key_of(attempt, task):
    """What it must have to itself."""
    if attempt.kind == "shared_step":
        return attempt.subject
    has_key = attempt.request and (KINDS[attempt.kind].unique or attempt.kind == "task_id")
    return attempt.request.key if has_key else task


class _Audit:
    def __init__(self, history):
        self.history = history
        self.report = report = Report(
            outcomes=Counter(request.outcome for request in history.requests.values()),
            faults=Counter(fault.name for fault in history.of[Fault]),
            attempts=Counter(attempt.kind for attempt in history.attempts),
        )
        report.attempts.update(money_audit.counts(history))
        self.cancelled = {entry.number for entry in history.of[Cancelled]}
        report.kept_ids.update(entry.task_id for entry in (*history.of[Cancelled], *history.of[RunResult]))
        by_task, self.by_key = defaultdict(list), defaultdict(list)
        for attempt in history.attempts:
            if attempt.kind in money_audit.KINDS:
                continue
            kind, request = KINDS.get(attempt.kind), attempt.request
            if kind and request is None:
                report.add("invented", attempt)
                continue
            task = request.number if request else attempt.task_id
            by_task[task].append(attempt)
            self.by_key[attempt.kind, _key_of(attempt, task)].append(attempt)
            if attempt.how == "fatal" or (kind and kind.retention):
                report.kept_ids.add(attempt.task_id)
        for request in history.requests.values():
            self._check_request(request, by_task.get(request.number, []))
        for attempts in by_task.values():
            if len(attempts) > 1:
                self._check_reruns(attempts)
        for (kind, _), attempts in self.by_key.items():
            if len(attempts) == 1:
                continue
            self._check_overlaps(attempts)
            self._check_fences(attempts)
            if kind in REFUSING:
                self._check_duplicates(attempts, ONCE_PER if kind == "once_per" else 0)
            elif kind == "serial":
                self._check_order(attempts)

    def _check_request(self, request, attempts):
        if request.kind in ("member", "run"):
            return
        if request.outcome in STORED and not self._was_served(request, attempts):
            self.report.add("lost", request)
        if not attempts:
            return
        first = attempts[0]
        if request.outcome not in (*STORED, *UNSURE):
            self.report.add("ran though refused", first)
        if len({attempt.task_id for attempt in attempts}) > 1:
            self.report.add("stored twice", *attempts)
        early_by = request.sent + request.delay - _ROUNDING - first.began
        if early_by > 0 and early_by > self.history.skipped_between(request.sent, first.began):
            self.report.add("early", first)

    def _was_served(self, request, attempts):
        if request.number in self.cancelled:
            return True
        if request.kind not in REPLACING:
            return any(attempt.how in ("done", "fatal") for attempt in attempts)
        # The last change is never missed: the key's last success had these arguments, or newer ones.
        runs = reversed(self.by_key.get((request.kind, request.key), []))
        last = next((attempt for attempt in runs if attempt.how == "done"), None)
        return last is not None and last.began >= request.sent and not precedes(last.request, request)

    def _check_reruns(self, attempts):
        for earlier, later in pairwise(self.history.in_claim_order(attempts)):
            if earlier.how == "again":
                continue
            if cause := self.history.why_lost(earlier, later.began):
                self.report.reruns[cause] += 1
            else:
                self.report.add("unexplained rerun", earlier, later)

    def _check_overlaps(self, attempts):
        """Of two that overlap, the one with the lower fence must have been frozen."""
        running = []
        for attempt in attempts:
            running = [other for other in running if other.ended > attempt.began]
            for other in running:
                old, new = self.history.in_claim_order([other, attempt])
                if cause := self.history.why_frozen(old, new.began):
                    self.report.overlaps[cause] += 1
                else:
                    self.report.add("overlap", old, new)
            running.append(attempt)

    def _check_fences(self, attempts):
        """Each is higher than all before it, unless a freeze came between its claim and its start."""
        highest, seen = attempts[0], {attempts[0].fence}
        for attempt in attempts[1:]:
            if attempt.fence > highest.fence or not self.history.fences_rise(highest, attempt):
                highest = attempt
            elif attempt.fence in seen or not self.history.why_frozen(attempt, highest.began):
                self.report.add("fence did not rise", highest, attempt)
            seen.add(attempt.fence)

    def _finishes(self, attempts):
        """Each request's attempt that finished first, in that order."""
        firsts = {}
        for attempt in sorted(attempts, key=lambda attempt: attempt.ended):
            if attempt.how in ("done", "fatal"):
                firsts.setdefault(attempt.request.number, attempt)
        return list(firsts.values())

    def _check_duplicates(self, attempts, period):
        for earlier, later in pairwise(self._finishes(attempts)):
            admitted_by = inf if later.request.outcome in UNSURE else later.request.answered
            cools = earlier.how == "done" and not self.history.skipped_between(earlier.ended, admitted_by)
            if admitted_by < earlier.ended + (period if cools else 0) - _ROUNDING:
                self.report.add("duplicate admitted", earlier, later)

    def _check_order(self, attempts):
        for earlier, later in pairwise(self._finishes(attempts)):
            if precedes(later.request, earlier.request):
                self.report.add("out of order", earlier, later)
