"""What the archive keeps, and every way to it once it has outgrown the set that Go shares."""

import logging
import os
import random
from datetime import timedelta

import pytest

from soloq import QueueNotEmptyError, Task, TaskIDConflictError, UsageError
from soloq.snapshots import ArchiveLimits
from soloq.store.operations.maintenance import forward
from tests.support.handlers import reaches

Q, BASE, DAY = "default", "asynq:{default}:", 86400
SHARED = 5000
# Past Go's limit by more than its script can unpack.
LARGE = int(os.environ.get("SOLOQ_ARCHIVE_TASKS", "18500"))


def archive(inspector, client, count, action="archive", name="t", **options):
    ids = [f"{name}{n:06}" for n in range(count)]
    client.enqueue_many(Task(name, task_id=id, **options) for id in ids)
    assert inspector.apply_all(action, Q, "pending").done == count
    return ids


def listed(inspector, **filters):
    """In the order of archiving. The inspector lists the newest first."""
    return [task.id for task in inspector.iter_tasks(Q, "archived", **filters)][::-1]


def drops(inspector):
    info = inspector.queue_info(Q)
    return info.dropped_by_age, info.dropped_by_count, info.dropped_cancelled


def fail(client, hand, count, name="f"):
    ids = [f"{name}{n:06}" for n in range(count)]
    client.enqueue_many(Task(name, task_id=id) for id in ids)
    for attempt in hand.claim():
        hand.archive(attempt)
    return ids


def test_a_large_archive_is_whole_and_survives_a_go_server_and_inspector(inspector, client, go, redis):
    ids = archive(inspector, client, LARGE)
    info = inspector.queue_info(Q)
    assert (info.archived, info.size, drops(inspector)) == (LARGE, LARGE, (0, 0, 0))
    assert go.GetQueueInfo(Q).Archived == SHARED
    assert go.GetTaskInfo(Q, ids[0]).State == "archived"

    # Within one second, the archive is in the order of the ids.
    go.ArchiveTask(Q, go.enqueue("by hand", delay=600, task_id="z1").ID)
    failed = client.enqueue(Task("bad"), task_id="z2")
    go.serve(handlers={"bad": "skip"})
    reaches(failed, "archived")
    go.shutdown()

    assert inspector.queue_info(Q).archived == LARGE + 2
    assert go.GetQueueInfo(Q).Failed == 1
    # This page crosses from Go's set to the older tasks. The two that were just added come before it.
    page = [task.id for task in inspector.tasks(Q, "archived", cursor=SHARED - 10)]
    assert page == ids[::-1][SHARED - 12 :][:30]
    assert inspector.delete_queue(Q, force=True) == LARGE + 2
    assert redis.keys(BASE + "archive*") == []


def test_what_go_archives_is_moved_out_of_its_reach(inspector, client, go, hand, advance):
    for round in range(3):
        client.enqueue_many(Task("t") for _ in range(3500))
        assert go.ArchiveAllPendingTasks(Q) == 3500
        hand.run_maintenance()
        assert inspector.queue_info(Q).archived == 3500 * (round + 1)
    assert go.GetQueueInfo(Q).Archived == SHARED


def test_a_worker_does_not_leave_that_to_the_next_round_of_maintenance(inspector, client, go, redis, advance):
    for _ in range(3):
        client.enqueue_many(Task("t") for _ in range(3500))
        assert go.ArchiveAllPendingTasks(Q) == 3500
        while client.store.run(forward(client.store, Q)).next_due == 0:
            pass
    assert (inspector.queue_info(Q).archived, redis.zcard(BASE + "archived")) == (10_500, SHARED)
    advance(2)
    assert client.store.run(forward(client.store, Q)).next_due is None


def test_a_worker_looks_again_soon_while_the_archive_grows(inspector, client, redis):
    archive(inspector, client, 500)
    now = redis.time()[0]
    redis.zadd(BASE + "archived", {f"t{n:06}": now + n for n in range(500)})
    assert client.store.run(forward(client.store, Q)).next_due == 0.05


def test_every_action_reaches_the_older_tasks(inspector, client, hand, redis):
    ids = archive(inspector, client, 20, name="a") + archive(inspector, client, SHARED, name="b")
    assert redis.zcard(BASE + "archived:older") == 20
    assert listed(inspector) == ids
    assert listed(inspector, type="a") == ids[:20]
    assert inspector.count(Q, "archived") == len(ids)
    assert sum(group.count for group in inspector.error_groups(Q, "archived")) == len(ids)
    assert [found for found in inspector.diagnose() if found.repairable] == []

    inspector.run_task(Q, ids[0])
    inspector.delete_task(Q, ids[1])
    inspector.update_payload(Q, ids[2], b"edited")
    with pytest.raises(TaskIDConflictError):
        client.enqueue(Task("a"), task_id=ids[3])
    client.enqueue(Task("a"), task_id=ids[3], reuse_id=True)
    assert [attempt.id for attempt in hand.claim()] == [ids[0], ids[3]]
    assert inspector.task(Q, ids[2]).payload == b"edited"

    assert inspector.apply_all("delete", Q, "archived", type="b").done == SHARED
    with pytest.raises(QueueNotEmptyError, match="still has tasks"):
        inspector.delete_queue(Q)
    assert inspector.apply_all("run", Q, "archived").done == 17
    assert [attempt.id for attempt in hand.claim()] == [ids[2], *ids[4:20]]


def test_a_bulk_action_reaches_tasks_that_move_while_it_runs(inspector, client):
    client.enqueue_many(Task("ab"[n % 2]) for n in range(SHARED + 600))
    inspector.apply_all("archive", Q, "pending")

    def archive_more(*_):
        handles = client.enqueue_many(Task("c") for _ in range(300))
        inspector.apply("archive", Q, [handle.id for handle in handles])

    result = inspector.apply_all("run", Q, "archived", type="a", progress=archive_more)
    assert result.done == SHARED / 2 + 300


def test_cancelled_tasks_have_their_own_bound_and_push_out_no_failure(inspector, client, hand, caplog):
    caplog.set_level(logging.INFO, "soloq.archive")
    (failure,) = fail(client, hand, 1)
    cancelled = archive(inspector, client, 10_500, "cancel")
    info = inspector.queue_info(Q)
    assert (info.archived, info.cancelled, drops(inspector)) == (10_001, 10_000, (0, 0, 500))
    assert [task.id for task in inspector.tasks(Q, "archived", cursor=9_999)] == [cancelled[500], failure]
    assert caplog.messages == ["dropped 500 cancelled tasks over max_cancelled (10000) from queue 'default'"]


def test_a_count_drops_the_oldest_failures_and_a_worker_logs_it(inspector, client, hand, advance, caplog):
    inspector.set_archive_limits(Q, max_count=3)
    cancelled = archive(inspector, client, 700, "cancel", name="c")
    failures = []
    for name in "zyx":
        advance(1)
        failures += fail(client, hand, 2, name)
    hand.run_maintenance()
    assert listed(inspector) == cancelled + failures[3:]
    assert drops(inspector) == (0, 3, 0)
    advance(1)
    newest = fail(client, hand, 1)
    assert listed(inspector) == cancelled + failures[4:] + newest
    for _ in range(2):
        hand.run_maintenance()
    assert caplog.messages == [
        f"dropped {count} archived tasks over max_count (3) from queue 'default'" for count in (3, 1)
    ]


def test_a_dropped_task_takes_its_timed_lock_with_it(inspector, client, redis):
    client.enqueue_many(Task("t", b"%d" % n, unique=600) for n in range(1300))
    inspector.apply_all("archive", Q, "pending")
    inspector.set_archive_limits(Q, max_count=10)
    assert inspector.queue_info(Q).archived == len(redis.keys(BASE + "unique:*")) == 10


@pytest.mark.parametrize("days", [None, 1, 365])
def test_tasks_go_at_their_age_and_no_sooner(inspector, client, hand, advance, redis, caplog, days):
    inspector.set_archive_limits(Q, max_age=days and timedelta(days=days))
    archive(inspector, client, 600)
    archive(inspector, client, 1, "cancel", name="c")
    advance((days or 90) * DAY - 60)
    hand.run_maintenance()
    assert inspector.queue_info(Q).archived == 601
    # Go would drop them from its set at 90 days.
    assert redis.zcard(BASE + "archived") == (0 if days == 365 else 601)
    advance(61)
    hand.run_maintenance()
    assert (inspector.queue_info(Q).archived, drops(inspector)) == (0, (601, 0, 0))
    assert redis.keys(BASE + "archived*") == []
    assert f"dropped 601 archived tasks older than max_age ({days or 90} days)" in caplog.text


@pytest.mark.parametrize("by_go", [False, True])
def test_a_cancelled_task_that_is_run_again_and_fails_is_a_failure(
    inspector, client, hand, go, advance, by_go
):
    inspector.set_archive_limits(Q, max_cancelled=1)
    advance(-5)
    (id,) = archive(inspector, client, 1, "cancel")
    advance(5)
    if by_go:
        go.RunTask(Q, id)
        go.ArchiveTask(Q, id)
    else:
        inspector.run_task(Q, id)
        hand.archive(*hand.claim())
    advance(1)
    later = archive(inspector, client, 2, "cancel", name="c")
    assert listed(inspector) == [id, later[1]]


def test_nothing_is_left_of_cancelled_tasks_that_are_deleted(inspector, client, hand, go, redis):
    archive(inspector, client, 2, "cancel")
    inspector.apply_all("delete", Q, "archived")
    assert redis.keys(BASE + "archive*") == []
    archive(inspector, client, 2, "cancel")
    go.DeleteQueue(Q, True)
    hand.run_maintenance()
    assert (redis.keys(BASE + "archive*"), inspector.queues()) == ([], [])


def test_doctor_repairs_the_older_tasks_too(inspector, client, hand, advance, redis):
    inspector.set_archive_limits(Q, max_age=365 * DAY)
    ids = archive(inspector, client, 4)
    advance(61 * DAY)
    hand.run_maintenance()
    redis.delete(f"{BASE}t:{ids[0]}")
    redis.zrem(BASE + "archived:older", ids[1])
    found = {each.code: each.examples for each in inspector.diagnose(repair=True) if each.repairable}
    assert found == {"ghost": [ids[0]], "unlisted": [ids[1]]}
    assert sorted(listed(inspector)) == ids[1:]


@pytest.mark.parametrize("seed", range(3))
def test_a_random_history_keeps_what_the_limits_say(inspector, client, hand, advance, seed):
    chance, kept, dropped = random.Random(seed), {}, 0
    limits = {"max_count": 200, "max_cancelled": 200}
    inspector.set_archive_limits(Q, **limits)
    for step in range(30):
        # Sometimes many share a second. Ids rise, so their order is that of archiving either way.
        advance(chance.choice([0, 0, 2]))
        action = chance.choice(["archive", "archive", "cancel", "cancel", "delete", "limit"])
        if action == "limit":
            limits[chance.choice(list(limits))] = chance.choice([1, 30, 200])
            inspector.set_archive_limits(Q, **limits)
        elif action == "delete":
            ids = chance.sample(list(kept), len(kept) // 3)
            assert not ids or inspector.apply("delete", Q, ids).done == len(ids)
            kept = {id: kept[id] for id in kept if id not in ids}
        else:
            kept |= dict.fromkeys(
                archive(inspector, client, chance.choice([1, 9, 120]), action, f"{step:02}-"), action
            )
        hand.run_maintenance()
        for kind, most in ("archive", limits["max_count"]), ("cancel", limits["max_cancelled"]):
            for id in [id for id in kept if kept[id] == kind][:-most]:
                del kept[id]
                dropped += 1
        assert not kept or (listed(inspector), sum(drops(inspector))) == (list(kept), dropped)


def test_limits_are_shared_and_change_one_at_a_time(inspector, new_app):
    assert inspector.archive_limits(Q) == ArchiveLimits(90 * DAY, None, 10_000)
    inspector.set_archive_limits(Q, max_age=0.5, max_count=7)
    assert inspector.set_archive_limits(Q, max_cancelled=5, max_count=None) == ArchiveLimits(1, None, 5)
    assert new_app().inspector.archive_limits(Q) == ArchiveLimits(1, None, 5)
    assert inspector.archive_limits("other").max_age == 90 * DAY


@pytest.mark.parametrize(
    "limits", [{"max_count": 0}, {"max_age": 0}, {"max_age": "30d"}, {"max_cancelled": 1.5}, {"max_size": 5}]
)
def test_a_bad_limit_changes_nothing(inspector, redis, limits):
    with pytest.raises(UsageError, match=next(iter(limits))):
        inspector.set_archive_limits(Q, **{"max_cancelled": 5} | limits)
    assert redis.keys() == []
