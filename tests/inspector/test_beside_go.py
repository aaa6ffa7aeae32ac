from datetime import UTC, datetime

import pytest

from soloq import DuplicateTaskError, Task, TaskStateError, Unique
from tests.inspector.states import BASE, STATES, Q, ids, put, put_one_of_each
from tests.interop.go import GoError
from tests.support.servers import wait_for


def go_list(go, state):
    return getattr(go, f"List{state.title()}Tasks")(Q, *["g"] * (state == "aggregating"))


def assert_same_view(go, inspector):
    ours, theirs = inspector.queue_info(Q), go.GetQueueInfo(Q)
    for field in *STATES, "size", "groups", "paused", "processed_total", "failed_total":
        assert getattr(ours, field) == getattr(theirs, field.title().replace("_", "")), field
    for state in STATES:
        listed = inspector.tasks(Q, state, group="g" if state == "aggregating" else None)
        # Go lists the archive's oldest first.
        listed = listed.items[:: -1 if state == "archived" else 1]
        assert [(t.id, t.type, t.payload, t.state, t.retried, t.last_error or "") for t in listed] == [
            (t.ID, t.Type, t.Payload, t.State, t.Retried, t.LastErr) for t in go_list(go, state)
        ]


def test_both_inspectors_see_the_same_of_gos_work(go, inspector):
    for type in "fail", "skip", "hang", "echo":
        go.enqueue(type, b"\xff" + type.encode(), retention=600, headers={"from": "go"})
    go.serve(handlers={type: type for type in ("fail", "skip", "hang", "echo")}, concurrency=4)
    wait_for(lambda: inspector.queue_info(Q).processed_total == 3 and len(go.runs()) == 4, "Go's attempts")
    go.PauseQueue(Q)
    for options in {}, {}, {"delay": 600}, {"group": "g"}:
        go.enqueue("t", b"x", **options)
    assert_same_view(go, inspector)
    (completed,) = inspector.tasks(Q, "completed")
    assert (completed.result, completed.headers) == (b"\xffecho", {"from": "go"})
    assert [(d.date, d.processed, d.failed) for d in inspector.history(Q, 3)] == [
        (d.Date.date(), d.Processed, d.Failed) for d in go.History(Q, 3)
    ]
    assert inspector.queue_info(Q).memory_usage == pytest.approx(go.GetQueueInfo(Q).MemoryUsage, rel=0.3)
    assert [d for d in inspector.diagnose() if d.repairable] == []
    go.release()


def test_go_can_read_the_store_after_each_of_our_actions(go, inspector, client, hand):
    made = put_one_of_each(client, hand)
    for act in (
        lambda: inspector.update_payload(Q, made["retry"], b"edited"),
        lambda: inspector.reschedule_task(Q, made["pending"], delay=100.5),
        lambda: inspector.run_task(Q, made["completed"], state="completed"),
        lambda: inspector.apply_all("cancel", Q, "aggregating"),
        lambda: inspector.apply_all("run", Q, "archived"),
        lambda: inspector.apply_all("archive", Q, "scheduled"),
        lambda: inspector.pause(Q),
    ):
        act()
        assert_same_view(go, inspector)


def test_a_go_server_is_listed_and_its_running_task_can_be_cancelled(go, inspector):
    id = go.enqueue("t", b"x", max_retry=0).ID
    go.serve(handlers={"t": "hang"}, concurrency=3, queues={Q: 2, "low": 1}, strict=True)
    go.wait_for_runs(1)
    (server,), (theirs,) = wait_for(inspector.servers, "Go's heartbeat"), go.Servers()
    assert (server.id, server.host, server.pid) == (theirs.ID, theirs.Host, go.process.pid)
    assert (server.concurrency, server.queues, server.strict_priority) == (3, {Q: 2, "low": 1}, True)

    def cancelled():
        return inspector.apply("cancel", Q, [id]).skipped

    wait_for(cancelled, "Go to stop the task")
    assert inspector.task(Q, id).state == "archived"
    inspector.run_task(Q, id)
    assert not inspector.task(Q, id).cancel_requested
    go.release()


def test_gos_schedules_and_their_history_are_read(go, inspector, redis):
    id = go.schedule("@every 1s", "tick", b"x", queue="low", max_retry=3)
    (entry,) = wait_for(lambda: [e for e in inspector.schedules() if e.prev], "a tick")
    assert (entry.id, entry.spec, entry.type, entry.payload) == (id, "@every 1s", "tick", b"x")
    assert sorted(entry.options) == ["MaxRetry(3)", 'Queue("low")']
    assert entry.prev < entry.next and abs((entry.prev - datetime.now(UTC)).total_seconds()) < 60
    redis.zadd(f"asynq:scheduler_history:{id}", {b"\xff": 0})
    events = wait_for(lambda: inspector.schedule_history(id).items, "the history")
    assert events[-1].task_id == inspector.tasks("low", "pending").items[0].id


@pytest.mark.parametrize("options", [{}, {"group": "g"}, {"delay": 60}])
def test_gos_locks_follow_edits_and_go_with_their_tasks(go, inspector, options):
    id = go.enqueue("t", b"old", unique=600, **options).ID
    assert (inspector.key("t", b"old").holder, inspector.key("t", b"old").policy) == (id, "timed")
    inspector.update_payload(Q, id, b"new")
    with pytest.raises(GoError, match="duplicate"):
        go.enqueue("t", b"new", unique=600)
    other = go.enqueue("t", b"old", unique=600).ID
    with pytest.raises(DuplicateTaskError):
        inspector.update_payload(Q, other, b"new")
    inspector.apply_all("delete", Q, inspector.task(Q, id).state)
    go.enqueue("t", b"new", unique=600)


def test_names_that_only_go_allows_can_be_read_and_removed(go, inspector):
    names = ["a", "a}:b", "line\nbreak", "{x}*"]
    for queue in names:
        go.enqueue("\x1b[2J", queue=queue, task_id="id with\ttab")
    assert [(info.queue, info.pending) for info in inspector.stats()] == [(name, 1) for name in names]
    assert [d for d in inspector.diagnose() if d.repairable] == []
    while names:
        assert ids(inspector.tasks(names[0], "pending", type="\x1b[2J")) == ["id with\ttab"]
        assert inspector.delete_queue(names.pop(0), force=True) == 1
        assert [task.queue for task in inspector.find("id with\ttab")] == names


def test_a_follower_is_started_when_go_has_deleted_its_holder(go, inspector, client):
    holder, follower = ids(client.enqueue_many([Task("t", unique=Unique.serial())] * 2))
    go.DeleteTask(Q, holder)
    inspector.run_task(Q, follower)
    assert ids(inspector.tasks(Q, "pending")) == [follower]


@pytest.mark.spoils_store
def test_a_member_that_a_go_aggregator_has_taken_is_left_alone(inspector, client, hand, redis):
    id = put(client, hand, "aggregating")
    redis.rename(BASE + "g:g", BASE + "g:g:set-id")
    redis.zadd(BASE + "aggregation_sets", {BASE + "g:g:set-id": 2**31})
    redis.delete(BASE + "groups")
    with pytest.raises(TaskStateError, match="aggregator"):
        inspector.delete_task(Q, id)
    assert [d for d in inspector.diagnose() if d.repairable] == []
