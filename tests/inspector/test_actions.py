import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from soloq import DuplicateTaskError, Task, TaskNotFoundError, TaskStateError, Unique, UsageError
from soloq.model.task_actions import STATES_FOR
from tests.inspector.states import BASE, STATES, Q, fill, ids, put
from tests.support.servers import wait_for
from tests.support.workers import serving

AFTER = {"run": "pending", "archive": "archived", "cancel": "archived", "delete": None}


@pytest.mark.parametrize("state", STATES)
def test_each_action_moves_a_task_or_names_the_state_that_forbids_it(inspector, client, hand, redis, state):
    for action, after in AFTER.items():
        redis.flushall()
        id, act = put(client, hand, state), getattr(inspector, f"{action}_task")
        if state in STATES_FOR[action]:
            act(Q, id, state=state if state == "completed" else None)
        else:
            with pytest.raises(TaskStateError, match=f"cannot {action} .* it is {state}"):
                act(Q, id)
        expected = after if state in STATES_FOR[action] and state != "active" else state
        assert [task.state for task in inspector.find(id)] == [expected] * bool(expected)
        assert [d for d in inspector.diagnose() if d.repairable] == []


def test_a_running_task_that_is_cancelled_stops_and_is_not_retried(inspector, app):
    @app.task(unique=True)
    async def forever():
        await asyncio.Event().wait()

    id = forever.enqueue().id
    with serving(app):
        wait_for(lambda: inspector.task(Q, id).state == "active", "the start")
        assert inspector.apply_all("cancel", Q, "active", type="other").done == 0
        assert inspector.apply_all("cancel", Q, "active").done == 1
        wait_for(lambda: inspector.task(Q, id).state == "archived", "the end")
    assert "cancelled" in inspector.task(Q, id).last_error
    assert inspector.key(forever.task()) is None


@pytest.mark.parametrize("position", [0, 1400, 1600, 2999])
def test_a_task_is_taken_from_anywhere_in_a_long_queue(inspector, client, position):
    expected = fill(client, 3000)
    inspector.delete_task(Q, expected.pop(position))
    assert ids(inspector.iter_tasks(Q, "pending")) == expected


def test_a_selection_gives_the_reason_for_each_task_that_was_skipped(inspector, client, hand):
    active, many = put(client, hand, "active"), fill(client, 700)
    steps = []
    result = inspector.apply(
        "delete", Q, ["nobody", active, *many, many[0]], progress=lambda *n: steps.append(n)
    )
    assert (result.done, result.skipped) == (700, 2)
    assert {id: type(e) for id, e in result.errors.items()} == {
        "nobody": TaskNotFoundError,
        active: TaskStateError,
    }
    assert len(steps) > 1 and steps[-1] == (702, 702)


@pytest.mark.parametrize(
    "state, after", [("pending", "scheduled"), ("scheduled", "scheduled"), ("retry", "retry")]
)
def test_a_rescheduled_task_runs_at_its_new_time_and_not_before(
    inspector, client, hand, advance, state, after
):
    id = put(client, hand, state)
    inspector.reschedule_task(Q, id, delay=100.25)
    assert inspector.task(Q, id).state == after
    advance(90)
    assert hand.claim() == []
    advance(10.3)
    assert len(hand.claim()) == 1


def test_a_time_in_the_past_makes_a_task_pending_or_sends_it_to_its_group(inspector, client):
    alone, grouped = (client.enqueue(Task("t"), delay=60, group=group).id for group in (None, "g"))
    for id in alone, grouped:
        inspector.reschedule_task(Q, id, at=datetime.now(UTC) - timedelta(days=1))
    assert [inspector.task(Q, id).state for id in (alone, grouped)] == ["pending", "aggregating"]


def test_a_timed_lock_is_put_off_with_its_task(inspector, client):
    task = Task("t", b"x", unique=60)
    inspector.reschedule_task(Q, client.enqueue(task).id, delay=3600)
    assert inspector.key(task).frees_at.timestamp() - time.time() > 3600


def test_a_grouped_task_that_is_run_by_hand_stays_out_of_its_group(inspector, client, hand, advance):
    inspector.run_task(Q, put(client, hand, "aggregating"))
    hand.retry(*hand.claim())
    advance(11)
    assert len(hand.claim()) == 1


def test_a_completed_task_that_runs_again_has_no_old_result(inspector, client, hand, redis):
    id = put(client, hand, "completed")
    redis.hset(f"{BASE}t:{id}", "result", "old")
    inspector.run_task(Q, id, state="completed")
    task = inspector.task(Q, id)
    assert (task.result, task.completed_at, task.payload) == (None, None, b"x")


@pytest.mark.parametrize("unique", [True, Unique.latest(), Unique.once_per(60)])
def test_an_archived_task_does_not_run_beside_its_twin(inspector, client, hand, unique):
    archived = put(client, hand, "archived", unique=unique)
    twin = client.enqueue(Task("t", b"x"), unique=unique).id
    with pytest.raises(DuplicateTaskError) as refusal:
        inspector.run_task(Q, archived)
    assert (refusal.value.task_id, refusal.value.state) == (twin, "pending")
    inspector.delete_task(Q, twin)
    inspector.run_task(Q, archived)
    assert inspector.key("t", b"x").holder == archived


def test_an_archived_serial_task_runs_again_at_the_end_of_its_line(inspector, client, hand):
    archived = put(client, hand, "archived", unique=Unique.serial())
    holder = put(client, hand, "active", unique=Unique.serial())
    inspector.run_task(Q, archived)
    key = inspector.key("t", b"x")
    assert (key.holder, key.followers) == (holder, [archived])


def test_a_follow_up_cannot_be_run_past_its_holder_but_can_be_put_off(inspector, client, hand, advance):
    task = Task("t", b"x", unique=Unique.latest())
    holder = client.enqueue(task).id
    (attempt,) = hand.claim()
    follower = client.enqueue(task).id
    with pytest.raises(TaskStateError, match=f"behind task '{holder}'"):
        inspector.run_task(Q, follower)
    inspector.reschedule_task(Q, follower, delay=0)
    assert hand.claim() == []
    inspector.reschedule_task(Q, follower, delay=60)
    hand.settle(attempt)
    assert hand.claim() == []
    advance(61)
    assert len(hand.claim()) == 1


@pytest.mark.parametrize("state", ["pending", "scheduled", "retry", "aggregating", "archived"])
def test_an_edit_changes_the_payload_and_nothing_else(inspector, client, hand, state):
    id = put(client, hand, state, headers={"a": "b"}, max_retry=3)
    before = inspector.task(Q, id)
    inspector.update_payload(Q, id, b"\xff" * 300)
    after = inspector.task(Q, id)
    assert after.payload == b"\xff" * 300
    for field in "state", "headers", "max_retry", "retried", "last_error", "group":
        assert getattr(after, field) == getattr(before, field)


def test_a_running_task_is_never_edited(inspector, client, hand):
    with pytest.raises(TaskStateError, match="it is active"):
        inspector.update_payload(Q, put(client, hand, "active"), b"y")


def order(number, unique, note="x"):
    return Task.json("t", {"order": number, "note": note}, unique=unique)


@pytest.mark.parametrize(
    "unique", [60, True, Unique(by="order"), Unique.latest(by="order"), Unique.once_per(9)]
)
def test_the_key_follows_an_edited_payload(inspector, client, hand, unique):
    first, second = (client.enqueue(order(number, unique)).id for number in (1, 2))
    with pytest.raises(DuplicateTaskError) as refusal:
        inspector.update_payload(Q, first, order(2, unique).payload)
    assert refusal.value.task_id == second
    assert inspector.task(Q, first).payload == order(1, unique).payload
    inspector.update_payload(Q, first, order(3, unique).payload)
    assert inspector.key(order(1, unique)) is None
    assert inspector.key(order(3, unique)).holder == first
    attempts = hand.claim()
    assert ids(attempts) == [first, second]
    hand.settle(attempts[0])
    key = inspector.key(order(3, unique))
    assert key is None or key.cooling


def test_an_edit_moves_a_task_from_one_serial_line_to_another(inspector, client):
    serial = Unique.serial(by="order")
    a1, a2, a3, b1 = (client.enqueue(order(number, serial)).id for number in (1, 1, 1, 2))
    inspector.update_payload(Q, a1, order(2, serial).payload)
    inspector.update_payload(Q, a3, order(3, serial).payload)
    keys = [inspector.key(order(number, serial)) for number in (1, 2, 3)]
    assert [(key.holder, key.followers) for key in keys] == [(a2, []), (b1, [a1]), (a3, [])]
    assert set(ids(inspector.tasks(Q, "pending"))) == {a2, b1, a3}


def test_an_edited_archived_task_is_admitted_under_its_new_key(inspector, client, hand):
    id = put(client, hand, "archived", order(1, True))
    client.enqueue(order(1, True))
    inspector.update_payload(Q, id, order(2, True).payload)
    assert inspector.key(order(2, True)) is None
    inspector.run_task(Q, id)
    assert inspector.key(order(2, True)).holder == id


def test_a_key_from_a_function_needs_a_task_to_follow_and_a_fixed_key_stays(inspector, app):
    @app.task(unique=Unique(key=lambda user: f"u{user}"))
    def sync(user: int): ...

    id = sync.enqueue(1).id
    with pytest.raises(UsageError, match="pass a Task"):
        inspector.update_payload(Q, id, b'{"user":2}')
    inspector.update_payload(Q, id, sync.task(2))
    assert inspector.key(sync.task(2)).text == "u2"
    fixed = app.client.enqueue(Task("t", b"1"), unique=Unique(key="fixed")).id
    inspector.update_payload(Q, fixed, b"2")
    assert inspector.key("t", "fixed").holder == fixed


def test_pausing_holds_tasks_back_and_resuming_wakes_workers(inspector, client, hand, redis):
    assert (inspector.pause(Q), inspector.pause(Q), inspector.queue_info(Q).paused) == (True, False, True)
    client.enqueue(Task("t"))
    assert hand.claim() == []
    with redis.pubsub() as events:
        events.subscribe(BASE + "events")
        events.get_message(timeout=10)
        assert (inspector.resume(Q), inspector.resume(Q)) == (True, False)
        assert events.get_message(timeout=10)["data"] == b"look"
    assert len(hand.claim()) == 1


def test_an_edit_renames_the_lock_of_a_unique_task_that_waits_in_an_older_policys_line(
    inspector, client, redis
):
    client.enqueue(Task("t", b"old", unique=Unique.serial()))
    follower = client.enqueue(Task("t", b"old", unique=True))
    inspector.update_payload(Q, follower.id, b"new")
    message, lock = redis.hmget(f"{BASE}t:{follower.id}", "msg", "unique_key")
    # A Go server frees the lock that the message names.
    assert redis.get(lock) == follower.id.encode() and lock in message
