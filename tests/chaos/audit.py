"""Hold the ledgers, and what is left in Redis, against the promises."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

from tests.chaos.ledger import STORED, End, Fault, Request, Start
from tests.chaos.policies import KINDS, ONCE_PER, REFUSING, REPLACING
from tests.support import audit as store_audit

# Redis keeps due times in milliseconds.
_ROUNDING = 0.002
_LEFTOVER = re.compile(r"\}:(pending|active|lease|scheduled|retry|due|keys|lines|line:.*|unique:.*)$")


@dataclass(slots=True)
class Attempt:
    request: Request
    task_id: str
    pid: int
    began: float
    ended: float
    """If it was killed, the last sign of life of its process."""
    how: str


@dataclass
class Report:
    problems: list = field(default_factory=list)
    outcomes: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    reruns: Counter = field(default_factory=Counter)
    """Attempts that no handler asked for, by the fault that explains them."""
    overlaps: Counter = field(default_factory=Counter)
    attempts: int = 0
    fatal_ids: set = field(default_factory=set)


def of_ledgers(entries):
    return _Audit(entries).report


def of_store(client, fatal_ids):
    """Nothing is stuck, and no key is left but the counters and the tasks that were meant to fail."""
    problems = store_audit.problems(client)
    for key in map(bytes.decode, client.keys()):
        if _LEFTOVER.search(key):
            problems.append(f"left behind: {key}")
        elif "}:t:" in key and key.partition("}:t:")[2] not in fatal_ids:
            state, message = client.hmget(key, "state", "msg")
            if state != b"archived" or not re.search(b"fault:(poison|stuck)", message):
                problems.append(f"stuck: {key} is {state}: {message[-200:]}")
    return problems


def _precedes(one, other):
    """Whether Redis certainly admitted `one` first."""
    in_order = one.batch is not None and one.batch == other.batch and one.number < other.number
    return one.outcome != "unknown" and (one.answered < other.sent or in_order)


class _Audit:
    def __init__(self, entries):
        by_type = defaultdict(list)
        for entry in entries:
            by_type[type(entry)].append(entry)
        self.requests = {request.number: request for request in by_type[Request]}
        self.faults = by_type[Fault]
        self.report = Report(
            outcomes=Counter(request.outcome for request in self.requests.values()),
            faults=Counter(fault.name for fault in self.faults),
            attempts=len(by_type[Start]),
        )
        self.by_number, self.by_key = defaultdict(list), defaultdict(list)
        for attempt in self._attempts(by_type[Start], by_type[End]):
            request = attempt.request
            self.by_number[request.number].append(attempt)
            self.by_key[request.kind, request.key if KINDS[request.kind].keys else request.number].append(
                attempt
            )
            if attempt.how == "fatal":
                self.report.fatal_ids.add(attempt.task_id)
        for request in self.requests.values():
            self._check_request(request, self.by_number.get(request.number, []))
        for (kind, _), attempts in self.by_key.items():
            self._check_overlaps(attempts)
            if kind in REFUSING:
                self._check_twins(attempts, ONCE_PER if kind == "once_per" else 0)
            elif kind == "serial":
                self._check_order(attempts)

    def _attempts(self, starts, ends):
        last_seen = defaultdict(float)
        for entry in (*starts, *ends):
            last_seen[entry.pid] = max(last_seen[entry.pid], entry.time)
        ends = {(end.pid, end.attempt): end for end in ends}
        for start in sorted(starts, key=lambda start: start.time):
            if start.number not in self.requests:
                self._problem("invented", start)
                continue
            end = ends.get((start.pid, start.attempt)) or End(0, 0, last_seen[start.pid], "killed")
            yield Attempt(
                self.requests[start.number], start.task_id, start.pid, start.time, end.time, end.how
            )

    def _problem(self, what, *evidence):
        self.report.problems.append(f"{what}: {' and '.join(map(str, evidence))}")

    def _excuse(self, earlier, later, *effects):
        """A fault that hit the process of `earlier` between its start and that of `later`."""
        for fault in self.faults:
            in_time = earlier.began <= fault.ended + 1 and fault.began <= later.began
            if in_time and any(earlier.pid in getattr(fault, effect) for effect in effects):
                return fault
        return None

    def _check_request(self, request, attempts):
        if request.outcome in STORED and not self._was_served(request, attempts):
            self._problem("lost", request)
        if not attempts:
            return
        if request.outcome not in (*STORED, "unknown"):
            self._problem("ran though refused", attempts[0])
        if attempts[0].began < request.sent + request.delay - _ROUNDING:
            self._problem("early", attempts[0])
        for earlier, later in pairwise(attempts):
            if earlier.how == "again":
                continue
            if fault := self._excuse(earlier, later, "killed", "stalled") or self._stale(later):
                self.report.reruns[fault.name] += 1
            else:
                self._problem("unexplained rerun", earlier, later)

    def _was_served(self, request, attempts):
        if request.kind not in REPLACING:
            return any(attempt.how in ("done", "fatal") for attempt in attempts)
        # The last change is never missed: the key's last success had these arguments, or newer ones.
        runs = reversed(self.by_key.get((request.kind, request.key), []))
        last = next((attempt for attempt in runs if attempt.how == "done"), None)
        return last is not None and last.began >= request.sent and not _precedes(last.request, request)

    def _check_overlaps(self, attempts):
        running = []
        for attempt in attempts:
            running = [other for other in running if other.ended > attempt.began]
            for other in running:
                fault = self._excuse(other, attempt, "stalled") or self._stale(attempt)
                if fault:
                    self.report.overlaps[fault.name] += 1
                else:
                    self._problem("overlap", other, attempt)
            running.append(attempt)

    def _stale(self, attempt):
        """The fault after which it may have started on a claim that no longer held."""
        thawed = (
            f for f in self.faults if attempt.pid in f.stalled and f.began <= attempt.began <= f.ended + 1
        )
        return next(thawed, None)

    def _finishes(self, attempts):
        """Each request's attempt that finished first, in that order."""
        firsts = {}
        for attempt in sorted(attempts, key=lambda attempt: attempt.ended):
            if attempt.how in ("done", "fatal"):
                firsts.setdefault(attempt.request.number, attempt)
        return list(firsts.values())

    def _check_twins(self, attempts, period):
        for earlier, later in pairwise(self._finishes(attempts)):
            free_at = earlier.ended + (period if earlier.how == "done" else 0)
            admitted_by = inf if later.request.outcome == "unknown" else later.request.answered
            if admitted_by < free_at - _ROUNDING:
                self._problem("twin admitted", earlier, later)

    def _check_order(self, attempts):
        for earlier, later in pairwise(self._finishes(attempts)):
            if _precedes(later.request, earlier.request):
                self._problem("out of order", earlier, later)
