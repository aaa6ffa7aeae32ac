"""The short run, and proof that its audit can fail."""

import pytest

from soloq import Task
from tests.chaos import audit, plans, stage
from tests.chaos.ledger import End, Fault, Request, Start


def test_every_promise_holds_through_one_of_each_quick_fault(tmp_path):
    (plan,) = plans.SHORT
    report = stage.run(plan, 1, tmp_path / "run")
    assert not report.problems, "\n".join(report.problems)
    assert report.outcomes["created"] >= plan.tasks
    assert min(report.outcomes[outcome] for outcome in ("replaced", "duplicate", "id_conflict")) > 0
    assert len(report.faults) == len(plan.faults)


def test_the_audit_notices_when_redis_loses_its_data(tmp_path):
    report = stage.run(plans.SABOTAGE[0], 1, tmp_path / "run")
    assert any(problem.startswith("lost") for problem in report.problems)


def request(number, kind="plain", outcome="created", **more):
    return Request(number, kind, 0, number, number + 0.5, outcome, **more)


def attempt(number, began, ended, pid=1, how="done"):
    return Start(began, pid, began, number, f"id{number}"), End(began, pid, ended, how)


TWICE = [request(1), *attempt(1, 10, 11), *attempt(1, 20, 21, pid=2)]
TOGETHER = [request(1, "latest"), request(2, "latest"), *attempt(1, 10, 30), *attempt(2, 20, 21, pid=2)]
LEDGERS = {
    "lost": [request(1), *attempt(1, 10, 11, how="again")],
    "lost: the last change": [request(1, "latest"), request(2, "latest", "replaced"), *attempt(1, 10, 11)],
    "invented": attempt(1, 10, 11),
    "ran though refused": [request(1, outcome="unwritten"), *attempt(1, 10, 11)],
    "early": [request(1, "delayed", delay=10), *attempt(1, 10, 11)],
    "unexplained rerun": TWICE,
    "unexplained rerun: another process was killed": [*TWICE, Fault("kill", 15, 15, killed=[3])],
    "unexplained rerun: the kill came later": [*TWICE, Fault("kill", 25, 25, killed=[1])],
    "unexplained rerun: a lost reply is no reason": [*TWICE, Fault("drop", 9, 12)],
    "overlap": TOGETHER,
    "overlap: a kill is no reason": [*TOGETHER, Fault("kill", 15, 15, killed=[1])],
    "twin admitted": [request(1, "unique"), request(2, "unique"), *attempt(1, 10, 11), *attempt(2, 12, 13)],
    "out of order": [request(1, "serial"), request(2, "serial"), *attempt(2, 10, 11), *attempt(1, 12, 13)],
}


@pytest.mark.parametrize("name", LEDGERS)
def test_the_audit_finds_each_broken_promise(name):
    found = [problem.partition(":")[0] for problem in audit.of_ledgers(LEDGERS[name]).problems]
    assert found == [name.partition(":")[0]]


def test_a_fault_explains_a_rerun_or_an_overlap_in_the_process_that_it_hit():
    assert audit.of_ledgers([*TWICE, Fault("kill", 15, 15, killed=[1])]).problems == []
    assert audit.of_ledgers([*TOGETHER, Fault("freeze", 11, 29, stalled=[1])]).problems == []


def test_the_audit_finds_a_stuck_task_and_a_key_left_behind(client, redis):
    client.enqueue(Task("t"), unique=600)
    found = " ".join(audit.of_store(redis, set()))
    assert "stuck: asynq:{default}:t:" in found
    assert "left behind: asynq:{default}:unique:" in found
