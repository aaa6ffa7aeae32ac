import time
from enum import Enum
from uuid import UUID

import pytest

from soloq import DuplicateTaskError, Task, TaskStateError, Unique
from soloq.snapshots import DedupCount
from tests.inspector.states import BASE, Q, ids, put


def test_a_key_tells_its_holder_and_who_waits_however_it_is_named(inspector, app, hand):
    @app.task(name="sync", queue="low", unique=Unique.serial(by="user"))
    def sync(user: int, note: str = ""): ...

    holder, *followers = ids(sync.enqueue(7, str(n)) for n in range(25))
    key = inspector.key(sync.task(7))
    assert (key.queue, key.type, key.text, key.policy) == ("low", "sync", '{"user":7}', "serial")
    assert (key.holder, key.state, key.waiting, key.followers) == (holder, "pending", 24, followers[:20])
    assert abs(key.since.timestamp() - time.time()) < 60
    assert inspector.key("sync", {"user": 7}, queue="low") == inspector.key(key.name, queue="low") == key
    assert inspector.key(sync.task(8)) is None
    info = inspector.queue_info("low")
    assert (info.keys_held, info.waiting_for_key) == (1, 24)


@pytest.mark.parametrize(
    "text",
    [
        7,
        UUID(int=7),
        "line\nbreak" * 500,
        Enum("Plan", {"PRO": "pro"}, type=str).PRO,
        Enum("Tier", "ONE", type=int).ONE,
    ],
    ids=["int", "uuid", "long", "text enum", "int enum"],
)
def test_a_key_is_found_by_whatever_its_function_gave(inspector, client, text):
    id = client.enqueue(Task("t", unique=Unique(key=lambda task: text))).id
    assert inspector.key("t", text).holder == id


def test_each_kind_of_key_is_listed_apart(inspector, client, hand):
    put(client, hand, "completed", Task("cool", unique=Unique.once_per(600)))
    client.enqueue(Task("lock", unique=600))
    client.enqueue(Task("only", unique=True))
    client.enqueue_many([Task("line", unique=Unique.serial())] * 2)
    kinds = {k: [key.type for key in inspector.keys(Q, k)] for k in ("held", "followed", "cooling", "timed")}
    assert kinds == {"held": ["line", "only"], "followed": ["line"], "cooling": ["cool"], "timed": ["lock"]}
    for key in inspector.key(Task("cool")), inspector.key(Task("lock")):
        assert 500 < key.frees_at.timestamp() - time.time() < 601
    assert (inspector.key(Task("cool")).period, inspector.key(Task("cool")).cooling) == (600, True)


@pytest.mark.parametrize("kind, unique", [("held", True), ("timed", 600)])
def test_pages_of_keys_cover_them_all_and_can_be_narrowed_by_type(inspector, client, kind, unique):
    client.enqueue_many(Task(["a", "a:b", "a[", "c"][n % 4], b"%d" % n, unique=unique) for n in range(1200))
    assert 30 <= len(inspector.keys(Q, kind)) < 200
    assert len({key.name for key in inspector.iter_keys(Q, kind)}) == 1200
    for type, count in ("a", 300), ("a[", 300), ("a*", 900):
        assert len({key.name for key in inspector.iter_keys(Q, kind, type=type)}) == count


def test_cancelling_a_key_starts_none_of_its_line(inspector, client, hand):
    task = Task("t", unique=Unique.serial())
    client.enqueue_many([task] * 700)
    assert inspector.cancel_key(task) == 700
    assert (inspector.key(task), hand.claim(), inspector.queue_info(Q).archived) == (None, [], 700)
    assert inspector.cancel_key(task) == 0


def test_a_cancelled_key_stays_held_until_its_running_task_has_stopped(inspector, client, hand):
    task = Task("t", unique=Unique.latest())
    holder = client.enqueue(task).id
    (attempt,) = hand.claim()
    client.enqueue(task)
    assert inspector.cancel_key(task) == 2
    assert (inspector.key(task).holder, inspector.key(task).waiting) == (holder, 0)
    hand.retry(attempt)
    assert (inspector.key(task), inspector.task(Q, holder).state) == (None, "archived")


def test_cancelling_a_timed_lock_archives_its_holder(inspector, client):
    task = Task("t", unique=600)
    id = client.enqueue(task).id
    assert inspector.cancel_key(task) == 1
    assert (inspector.key(task), inspector.task(Q, id).state) == (None, "archived")


@pytest.mark.parametrize(
    "state, unique", [("completed", Unique.once_per(600)), ("archived", 600), ("pending", 600)]
)
def test_freeing_lets_the_next_request_in_and_touches_no_task(inspector, client, hand, state, unique):
    task = Task("t", unique=unique)
    id = put(client, hand, state, task)
    with pytest.raises(DuplicateTaskError):
        client.enqueue(task)
    assert (inspector.free_key(task), inspector.free_key(task)) == (True, False)
    assert client.enqueue(task).outcome == "created"
    assert inspector.task(Q, id).state == state


@pytest.mark.parametrize("unique", [True, Unique.latest()])
def test_a_key_is_not_freed_under_a_live_task(inspector, client, unique):
    task = Task("t", unique=unique)
    id = client.enqueue(task).id
    with pytest.raises(TaskStateError, match="Cancel"):
        inspector.free_key(task)
    assert inspector.key(task).holder == id


def test_a_lock_that_has_lost_its_record_and_its_task_can_be_freed(inspector, redis):
    redis.set(BASE + "unique:t:", "nobody")
    assert (inspector.key(Task("t")).state, inspector.free_key(Task("t"))) == (None, True)


def test_refusals_and_replacements_are_counted_by_queue_and_type(inspector, client):
    client.enqueue_many([Task("a:b", unique=True)] * 3 + [Task("c", unique=Unique.latest(), queue="low")] * 5)
    assert inspector.deduplicated() == [DedupCount(Q, "a:b", 2, 0), DedupCount("low", "c", 0, 4)]
    assert inspector.deduplicated(["low"]) == [DedupCount("low", "c", 0, 4)]
