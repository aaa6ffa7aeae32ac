"""The promises of fair turns, priorities and tags. A check yields a finding and its evidence."""

from bisect import bisect_left, bisect_right
from collections import defaultdict

from tests.chaos.history import precedes
from tests.chaos.ledger import STORED, Cancel, Cancelled, GivenBack
from tests.chaos.workload import tenancy_of

# A key that has just had its turn, or has just joined, waits for one round more.
_EXTRA_TURNS = 2


def check_tenancy(history):
    """A task keeps its fair key, priority and tags through retries, limits and replacement."""
    for attempt in history.attempts:
        request = attempt.request
        if request and attempt.tenancy != tenancy_of(request.kind, request.key, request.number):
            yield "wrong fair key, priority or tags", attempt


def check_turns(history):
    """Only calm waits are judged. Others can pass a task while a worker holds it, and then gives it back."""
    given_back = {id for entry in history.of[GivenBack] for id in entry.ids}
    by_key = history.group("fair", lambda attempt: attempt.request.key)
    for attempts in by_key.values():
        attempts.sort(key=history.claimed_after)
    claims = {key: list(map(history.claimed_after, attempts)) for key, attempts in by_key.items()}
    firsts = {id(each[0]) for each in history.group("fair", lambda attempt: attempt.subject).values()}
    for key, attempts in by_key.items():
        for attempt, claimed in zip(attempts, claims[key], strict=True):
            request = attempt.request
            is_first = id(attempt) in firsts and not attempt.retried and request.outcome in STORED
            if (
                not is_first
                or attempt.task_id in given_back
                or claimed <= request.answered
                or not history.is_calm(request.sent, attempt.began)
            ):
                continue
            spans = {
                k: (bisect_right(c, request.answered), bisect_left(c, claimed)) for k, c in claims.items()
            }
            own = bisect_right(claims[key], claimed) - spans[key][0]
            if (most := max(last - first for first, last in spans.values())) > own + _EXTRA_TURNS:
                yield "turn skipped", attempt, f"another key had {most} turns to its {own}"
            ahead = (other for other in attempts[slice(*spans[key])] if _outranks(attempt, other))
            if other := next((other for other in ahead if id(other) in firsts), None):
                yield "overtaken", attempt, other


def _outranks(one, other):
    mine, theirs = one.tenancy[1], other.tenancy[1]
    return mine > theirs or (mine == theirs and precedes(one.request, other.request))


def check_cancels(history):
    """A tag's cancel catches every task that had the tag, and no other."""
    cancels = defaultdict(list)
    for cancel in history.of[Cancel]:
        cancels[cancel.key].append(cancel)
    for key, attempts in history.group("tagged", lambda attempt: attempt.request.key).items():
        for attempt in (attempt for attempt in attempts if attempt.request.outcome in STORED):
            for cancel in cancels[key]:
                if attempt.request.answered < cancel.began and cancel.ended < history.claimed_after(attempt):
                    yield "ran though cancelled", attempt, cancel
    for entry in history.of[Cancelled]:
        request = history.requests[entry.number]
        if not any(request.sent < cancel.ended for cancel in cancels[request.key]):
            yield "cancelled unasked", request


CHECKS = [check_tenancy, check_turns, check_cancels]
