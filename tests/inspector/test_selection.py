"""An action on all tasks can be limited to those that were counted."""

import pytest

from soloq import Task, TaskFilter, TaskStateError, Unique, UsageError
from tests.inspector.states import BASE, STATES, Q, fill, put


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("where", [None, TaskFilter(type="t"), TaskFilter(tag="a")])
def test_a_task_that_arrives_after_the_count_is_left(inspector, client, hand, redis, state, where):
    action, task = "cancel" if state == "active" else "delete", Task("t", tags=["a"])
    put(client, hand, state, task)
    counted = inspector.select(action, Q, state, where=where)
    late = put(client, hand, state, task)
    result = inspector.apply_all(action, Q, state, where=where, only=counted)
    assert (counted.count, result.done, result.skipped) == (1, 1, 0)
    assert [task.id for task in inspector.iter_tasks(Q, state, tag="a") if not task.cancel_requested] == [
        late
    ]
    assert redis.keys(f"{BASE}selected*") == []


def test_a_newer_request_that_has_taken_a_counted_id_is_left(inspector, client):
    def request(key, payload):
        return client.enqueue(Task("t", payload), unique=Unique.latest(key=key)).id

    replaced, _ = request("a", b"old"), request("b", b"old")
    counted = inspector.select("delete", Q, "pending")
    assert request("a", b"new") == replaced
    result = inspector.apply_all("delete", Q, "pending", only=counted)
    assert (counted.count, result.done, result.moved) == (2, 1, 1)
    assert [task.payload for task in inspector.iter_tasks(Q, "pending")] == [b"new"]


def test_in_every_state_a_counted_task_is_reached_wherever_it_has_moved(inspector, client, hand):
    fill(client, 3, tags=["a"])
    counted = inspector.select("delete", Q, where=TaskFilter(tag="a"))
    succeeds, fails = hand.claim(2)
    hand.settle(succeeds)
    hand.retry(fails)
    client.enqueue(Task("late", tags=["a"]))
    result = inspector.apply_all("delete", Q, tag="a", only=counted)
    assert (result.done, result.moved, inspector.queue_info(Q).size) == (2, 1, 1)


def test_a_task_that_starts_and_fails_during_the_count_is_counted(inspector, client, hand):
    client.enqueue(Task("t"), fair_key="acme")
    calls = []

    def fail_it_late(done, total):
        calls.append(done)
        # By now the active tasks and the retries have been read.
        if len(calls) == 2:
            hand.retry(*hand.claim(), seconds=600)

    counted = inspector.select("cancel", Q, where=TaskFilter(fair_key="acme"), progress=fail_it_late)
    assert inspector.apply_all("cancel", Q, where=TaskFilter(fair_key="acme"), only=counted).done == 1


def test_a_count_serves_one_action_and_an_empty_one_reaches_nothing(inspector, client):
    client.enqueue(Task("t"), delay=600)
    none, one = (inspector.select("archive", Q, state) for state in ("pending", "scheduled"))
    client.enqueue(Task("t"))
    assert inspector.apply_all("archive", Q, "pending", only=none).done == 0
    assert inspector.apply_all("archive", Q, "scheduled", only=one).done == 1
    with pytest.raises(TaskStateError, match="nothing was done"):
        inspector.apply_all("archive", Q, "scheduled", only=one)
    with pytest.raises(UsageError, match="select"):
        inspector.apply_all("archive", Q, "pending", only=["a"])


def test_large_counts_that_nobody_confirms_do_not_pile_up(inspector, client, redis):
    fill(client, 10_001)
    first, second = (inspector.select("delete", Q, "pending") for _ in range(2))
    assert len(redis.keys(f"{BASE}selected:*")) == 1
    with pytest.raises(TaskStateError, match="too old"):
        inspector.apply_all("delete", Q, "pending", only=first)
    assert inspector.apply_all("delete", Q, "pending", only=second).done == 10_001


def test_a_completed_task_runs_again_only_if_that_state_is_named(inspector, client, hand):
    id = put(client, hand, "completed")
    with pytest.raises(TaskStateError, match='state="completed"'):
        inspector.run_task(Q, id)
    assert inspector.apply("run", Q, [id]).skipped == 1
    inspector.run_task(Q, id, state="completed")
    assert inspector.task(Q, id).state == "pending"
