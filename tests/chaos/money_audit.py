"""The two rules of workflows, and claiming ahead. A check yields a finding and its evidence."""

from collections import Counter
from itertools import pairwise

from tests.chaos.ledger import Burst, QuickKill, QuickStart, Told
from tests.features.workflows.ledger import Ledger, is_under

KINDS = "charge", "refund"


def _as_tuples(value):
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _calls_of_attempts(history, kind):
    """Yields the time, the method and the arguments of each call that the ledger of effects gets."""
    for id, attempts in history.group(kind, lambda attempt: attempt.task_id).items():
        for attempt, later in pairwise([*history.in_claim_order(attempts), None]):
            is_lost = history.why_lost(attempt, later.began if later else attempt.ended + 3 * history.lease)
            succeeded, (path, undo) = attempt.how == "done", _as_tuples(attempt.subject)
            ended, stored = attempt.began if is_lost else attempt.ended, succeeded and not is_lost
            if kind == "charge":
                yield attempt.began, "step_began", (path, id, undo)
                yield ended, "step_ended", (path, id, succeeded, stored)
            else:
                yield attempt.began, "undo_began", (path, id, undo)
                if succeeded:
                    yield ended, "undo_succeeded", (path, id, undo, stored)


def check_money(history):
    calls = [call for kind in KINDS for call in _calls_of_attempts(history, kind)]
    calls += [(told.time, told.method, _as_tuples(told.arguments)) for told in history.of[Told]]
    ledger = Ledger()
    ledger.code_has_changed = True
    for _, method, arguments in sorted(calls, key=lambda call: call[0]):
        getattr(ledger, method)(*arguments)
    # A process that was frozen past its lease may begin an attempt at any later time. Fences are for that.
    late = [a for a in history.attempts if a.kind in KINDS and history.why_frozen(a, a.began)]
    excused = {tuple(attempt.subject[0]) for attempt in late}
    return [each for each in ledger.findings if not any(is_under(each.path, path) for path in excused)]


def check_quick_tasks(history):
    began = {start.id for start in history.of[QuickStart]}
    # Only a lost lease can bring a task back to the same process, and that spends a retry.
    starts = Counter((start.id, start.pid, start.retried) for start in history.of[QuickStart])
    yield from (("quick task ran twice", start) for start, count in starts.items() if count > 1)
    for burst in history.of[Burst]:
        for id in sorted(set(burst.ids) - began):
            yield "archived before it began" if id in burst.archived else "quick task lost", id


def counts(history):
    """What shows that the checks had something to judge."""
    found = Counter(f"operator: {told.method.replace('_', ' ')}" for told in history.of[Told])
    return found + Counter("claimed ahead at a kill" for kill in history.of[QuickKill] for _ in kill.ids)


CHECKS = [check_money, check_quick_tasks]
