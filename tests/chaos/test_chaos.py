"""The short run, and a run that breaks promises on purpose. The ledgers stay in `tmp_path`."""

import pytest

from tests.chaos import plans, stage
from tests.chaos.workload import KINDS

# A busy machine starts processes slowly, and each wait of a run has a limit of its own.
pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def test_every_promise_holds_through_one_of_most_faults(tmp_path):
    report = stage.run(plans.SHORT, 1, tmp_path / "run")
    assert not report.problems, "\n".join([f"see {tmp_path}", *report.problems])
    assert report.outcomes["created"] >= plans.SHORT.tasks
    assert report.outcomes.keys() >= {"replaced", "duplicate", "id_conflict", "interrupted"}
    assert report.attempts.keys() >= KINDS.keys() - {"filler", "member", "run"} | {"batch", "tick", "step"}
    assert report.attempts.keys() >= {"charge", "refund", "claimed ahead at a kill"}
    assert len(report.faults) == len(plans.SHORT.faults)


def test_the_audit_notices_lost_data_ignored_limits_and_a_schedule_for_each_worker(tmp_path):
    report = stage.run(plans.SABOTAGE, 1, tmp_path / "run")
    found = {problem.partition(":")[0] for problem in report.problems}
    assert found >= {
        "lost",
        "member lost",
        "result lost",
        "concurrency limit exceeded",
        "tick enqueued twice",
    }
