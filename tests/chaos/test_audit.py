"""Each check of the audit can fail, and each excuse covers no more than it should."""

import pytest

from soloq import Task
from tests.chaos import audit
from tests.chaos.ledger import (
    Absence,
    Alive,
    Burst,
    Cancel,
    Cancelled,
    ClockStep,
    End,
    Fault,
    Kill,
    QuickStart,
    Request,
    Result,
    RunResult,
    Settings,
    Skipped,
    Start,
    Told,
)
from tests.chaos.workload import KINDS, SHARED, result_of, tenancy_of


def request(number, kind="plain", outcome="created", key=0, **more):
    return Request(number, kind, key, number, number + 0.5, outcome, **more)


def attempt(subject, began, ended, kind="plain", *, worker=1, how="done", claimed=None, id=None, key=0):
    """Each worker has one process, whose pid is the worker's number."""
    name, fence = hash((str(subject), began)), round((claimed or began) * 1e6)
    start = Start(worker, name, began, worker, worker, kind, subject, id or f"id{subject}", fence)
    start.tenancy = tenancy_of(kind, key, subject) if kind in KINDS else None
    return [start, End(worker, name, ended, how) if how else Alive(worker, ended)]


def runs(kind, *spans, **first):
    """A request and an attempt for each span, each on its own worker. `first` is for the first one."""
    entries = []
    for number, span in enumerate(spans, 1):
        entries += [request(number, kind), *attempt(number, *span, kind, worker=number, **first)]
        first = {}
    return entries


def twice(kind="plain", after="done", **second):
    return [*runs(kind, (10, 11), how=after), *attempt(1, 70, 71, kind, worker=2, **second)]


def away(how, began, ended, worker=1):
    return Absence(how, began, ended, how, worker)


def batch(numbers, id, began=10):
    return attempt(numbers, began, began + 1, "batch", id=id)


def tick(moment, id, began=None):
    return attempt(moment, began or moment, (began or moment) + 0.1, "tick", id=id)


def kept(fence, progress=None):
    return Result(1, result_of(1, fence * 10**6), str((progress or fence) * 10**6))


def money(kind, id, began, **more):
    """A charge with an undo, or that undo."""
    return attempt(
        [[0, 0, 0, 0], "step" if kind == "charge" else "undo"], began, began + 1, kind, id=id, **more
    )


def failed(moment):
    return Told(moment, "run_failed", [[0, 0], []])


def in_turn(*order):
    """Fair tasks that all waited, as (number, key) in the order of their starts. Number 2 has a priority."""
    entries = []
    for place, (number, key) in enumerate(order):
        entries += [request(number, "fair", key=key), *attempt(number, 100 + place, 200, "fair", key=key)]
    return entries


def step(number, place, began, **more):
    return attempt([number, place], began, began + 1, "step", **more)


def ended(number, *steps):
    """`steps` are the place, the value and the start of each."""
    return RunResult(number, "run", [[place, value, began * 10**6] for place, value, began in steps])


# The number of a run decides its shape: 3 waits for a signal, and 2 shares a step.
SIGNALLED = [request(3, "run"), *step(3, 0, 10)]
SHARING = [request(2, "run"), *step(2, 0, 10), *attempt(0, 0.5, 1, "shared_step", id="a")]
SHARING += attempt(0, 1.5, 3, "shared_step", id="b")
HOGGING = in_turn((1, 0), (4, 0), (5, 0), (6, 0), (9, 1))
KILL = Kill("kill", 15, 15, [1])
STEP_BACK = ClockStep(50, -65)
TOGETHER = runs("serial", (10, 80), (60, 81))
THREE_AT_ONCE = runs("concurrent", (10, 80), (60, 80), (61, 80))
BURST = runs("rate", (10, 11), (10.05, 11), (10.1, 11))
THAWED = [*runs("plain", (70, 71), claimed=10), *attempt(1, 30, 31, worker=2)]
COOLING = [*runs("once_per", (1.6, 2.4)), request(2, "once_per"), *attempt(2, 10, 11, "once_per")]

BROKEN = {
    "lost": runs("plain", (10, 11), how="again"),
    "lost: the last change": [*runs("latest", (10, 11)), request(2, "latest", "replaced")],
    "invented": attempt(1, 10, 11),
    "ran though refused": [request(1, outcome="unwritten"), *attempt(1, 10, 11)],
    "stored twice": [*twice(id="other"), KILL],
    "early": [request(1, delay=10), *attempt(1, 10, 11)],
    "early: by more than the step": [request(1, delay=60), *attempt(1, 10, 11), ClockStep(5, 30)],
    "unexplained rerun": twice(),
    "unexplained rerun: another process was killed": [*twice(), Kill("kill", 15, 15, [3])],
    "unexplained rerun: the kill came later": [*twice(), Kill("kill", 75, 75, [1])],
    "unexplained rerun: a lost reply": [*twice(), Fault("drop", 9, 12)],
    "unexplained rerun: a step of the clock": [*twice(), ClockStep(10.5, 3600)],
    "unexplained rerun: an outage of 30 s": [*twice(), away("outage", 10, 40, None)],
    "unexplained rerun: a short partition": [*twice(), away("partition", 10, 19)],
    "unexplained rerun: two, far apart": [*twice(), away("partition", 10, 19), away("partition", 25, 34)],
    "unexplained rerun: another worker's partition": [*twice(), away("partition", 10, 60, 2)],
    "unexplained rerun: with a key, a partition of 30 s": [*twice("unique"), away("partition", 10, 40)],
    "overlap": TOGETHER,
    "overlap: a kill": [*TOGETHER, KILL],
    "overlap: a partition of any length": [*TOGETHER, away("partition", 11, 79)],
    "overlap: a partition after a brief freeze": [
        *TOGETHER,
        away("frozen", 10, 11),
        away("partition", 11, 79),
    ],
    "overlap: with a key, a freeze of 30 s": [*TOGETHER, away("frozen", 40, 70)],
    "overlap: the frozen one has the higher fence": [*TOGETHER, away("frozen", 11, 79, 2)],
    "overlap: killed too late": [
        *runs("unique", (10, 65), how=None),
        *attempt(1, 60, 61, "unique", worker=2),
        away("partition", 11, 79),
    ],
    "fence did not rise": [*runs("serial", (10, 11), (20, 21), claimed=30)],
    "fence did not rise: a freeze excuses no equal one": [*twice(claimed=10), away("frozen", 10, 60, None)],
    "fence did not rise: with a key, a step back": [
        *runs("serial", (10, 11), (60, 61), claimed=70),
        STEP_BACK,
    ],
    "fence did not rise: before a step back": [*runs("task_id", (1, 2), (20, 21), claimed=30), STEP_BACK],
    "duplicate admitted": runs("unique", (10, 11), (12, 13)),
    "duplicate admitted: while cooling": COOLING,
    "out of order": runs("serial", (12, 13), (10, 11)),
    "wrong result": [*runs("result", (10, 11)), kept(10), Result(1, None)],
    "wrong result: an earlier attempt's": [*twice("result"), KILL, kept(10, progress=70)],
    "wrong progress": [*twice("result"), KILL, kept(70, progress=10)],
    "result lost": runs("result", (10, 11)),
    "concurrency limit exceeded": THREE_AT_ONCE,
    "concurrency limit exceeded: a partition": [*THREE_AT_ONCE, away("partition", 11, 79)],
    "rate limit exceeded": BURST,
    "rate limit exceeded: the step came later": [*BURST, ClockStep(20, 30)],
    "rate limit exceeded: by costs": runs("two_limits", (10, 11), (10.1, 11)),
    "concurrency limit exceeded: across queues": [
        *THREE_AT_ONCE[:6],
        request(3, "two_limits"),
        *attempt(3, 61, 80, "two_limits"),
    ],
    "member lost": [request(1, "member"), request(2, "member"), *batch([1], "a")],
    "member invented": [request(1, "member", "unwritten"), *batch([1], "a")],
    "member aggregated twice": [request(1, "member"), *batch([1], "a"), *batch([1], "b", 20)],
    "unexplained rerun: of a batch": [request(1, "member"), *batch([1], "a"), *batch([1], "a", 20)],
    "tick enqueued twice": [*tick(10, "a"), *tick(10, "b", 20)],
    "tick enqueued twice: not one that was repeated": [
        *tick(10, "a"),
        *tick(10, "b", 60),
        ClockStep(50, -30),
    ],
    "wrong fair key, priority or tags": [request(1, "fair", key=1), *attempt(1, 10, 11, "fair", key=2)],
    "turn skipped": HOGGING,
    "overtaken: by a later task": in_turn((4, 0), (1, 0)),
    "overtaken: by a lower priority": in_turn((1, 0), (2, 0)),
    "ran though cancelled": [*runs("tagged", (10, 11)), Cancel(0, 5, 6)],
    "cancelled unasked": [request(1, "tagged"), Cancelled(1, "id1"), Cancel(1, 5, 6)],
    "lost: neither run nor archived by a cancel": [request(1, "tagged"), Cancel(0, 5, 6)],
    "run did not end": SIGNALLED,
    "run did not end: though it started": [request(3, "run", "unknown"), *step(3, 0, 10)],
    "ran though refused: a run": [request(3, "run", "unwritten"), *step(3, 0, 10), ended(3, (0, 6, 10))],
    "invented: a step": step(3, 0, 10),
    "wrong result of a run": [*SIGNALLED, ended(3, (0, 5, 10))],
    "step did not run": [request(3, "run"), ended(3, (0, 6, 10))],
    "step ran after its result": [*SIGNALLED, *step(3, 0, 20), KILL, ended(3, (0, 6, 10))],
    "step created twice": [*SIGNALLED, *step(3, 0, 20, id="other"), ended(3, (0, 6, 20))],
    "step did not inherit": [
        request(16, "run", "unknown"),
        *step(16, 0, 10),
        ended(16, (SHARED, 0, 20), (0, 16, 10), (SHARED, 0, 20)),
        *attempt(0, 20, 21, "shared_step", id="c"),
    ],
    "stale result of a shared step": [*SHARING, ended(2, (SHARED, 0, 0.5), (0, 2, 10), (SHARED, 0, 1.5))],
    "overlap: of a shared step": [*attempt(0, 1, 5, "shared_step", id="a"), *attempt(0, 2, 3, "shared_step")],
    "tick lost": [*tick(10, "a"), *tick(13, "b"), Skipped(1)],
    "ran again after its success": [*money("charge", "a", 10), *money("charge", "a", 20, worker=2)],
    "charged twice: which no kill excuses": [*money("charge", "a", 10), *money("charge", "b", 20), KILL],
    "not refunded": [*money("charge", "a", 10, how=None), KILL, failed(30)],
    "not refunded: until too late": [*money("charge", "a", 10), failed(30), *money("refund", "u", 40)],
    "archived before it began": [Burst(["a", "b"], ["a", "b"]), QuickStart("a")],
    "quick task ran twice": [QuickStart("a"), QuickStart("a")],
    "quick task lost": [Burst(["a"], [])],
}

EXCUSED = {
    "a rerun after a kill": [*twice(), KILL],
    "a rerun after a partition": [*twice(), away("partition", 10, 30)],
    "a rerun after a partition and an outage": [
        *twice(),
        away("partition", 10, 16),
        away("outage", 17, 26, None),
    ],
    "a rerun with a key after a long outage": [*twice("unique"), away("outage", 10, 60, None)],
    "an overlap after a freeze": [*TOGETHER, away("frozen", 11, 79)],
    "a start on a claim from before a freeze": [*THAWED, away("frozen", 10, 70)],
    "with no key, a fence that a step back lowers": [*twice(claimed=5, after="again"), STEP_BACK],
    "a frozen attempt's permit": [*THREE_AT_ONCE, away("frozen", 11, 79)],
    "starts that a slow link has bunched": runs("rate", (10, 11), (10.05, 11), (10.1, 11), claimed=9.8),
    "a delay that a step has cut short": [request(1, delay=20), *attempt(1, 10, 11), ClockStep(5, 30)],
    "a period that a step has cut short": [*COOLING, ClockStep(2.45, 30)],
    "the last attempt's result": [*twice("result"), KILL, kept(70)],
    "a tick that a step back repeats": [*tick(40, "a"), *tick(40, "b", 70), ClockStep(50, -30)],
    "ticks that were counted as skipped": [*tick(10, "a"), *tick(13, "b"), Skipped(2)],
    "turns and priorities": in_turn((2, 0), (9, 1), (1, 0), (4, 0), (5, 0), (6, 0)),
    "a turn that a dead worker took": [*HOGGING, Kill("kill", 101, 101, [2])],
    "a cancelled task": [request(1, "tagged"), Cancelled(1, "id1"), Cancel(0, 5, 6)],
    "a step that a kill repeats": [*SIGNALLED, *step(3, 0, 20), KILL, ended(3, (0, 6, 20))],
    "a shared step that was running": [*SHARING, ended(2, (SHARED, 0, 1.5), (0, 2, 10), (SHARED, 0, 1.5))],
    "a charge that a kill repeats": [*money("charge", "a", 10), *money("charge", "a", 20, worker=2), KILL],
    "a refund": [*money("charge", "a", 10), *money("refund", "u", 20), failed(30)],
    "a forced end": [*money("charge", "a", 10), Told(20, "forced", [[0]]), failed(30)],
    "an interrupted enqueue, stored or not": [
        *(request(number, outcome="interrupted") for number in (1, 2)),
        *attempt(1, 10, 11),
    ],
}


def findings(entries):
    return [problem.partition(":")[0] for problem in audit.of_ledgers([Settings(15), *entries]).problems]


@pytest.mark.parametrize("name", BROKEN)
def test_the_audit_finds_each_broken_promise(name):
    assert findings(BROKEN[name]) == [name.partition(":")[0]]


@pytest.mark.parametrize("name", EXCUSED)
def test_the_audit_accepts_what_the_promises_allow(name):
    assert findings(EXCUSED[name]) == []


def test_the_audit_finds_a_stuck_task_and_keys_left_behind(client, redis):
    client.enqueue(Task("t"), unique=600)
    client.enqueue(Task("t"), group="g")
    redis.sadd("asynq:limit:{l}:held:", "permit")
    redis.hset("asynq:{default}:outbox:runs", "step", "outcome")
    found = " ".join(audit.of_store(redis, set()))
    redis.flushdb()
    assert "stuck: asynq:{default}:t:" in found
    for key in "{default}:unique:", "{default}:g:g", "{default}:outbox:", "limit:{l}:held:":
        assert f"left behind: asynq:{key}" in found
