"""Which task a worker takes, and when."""

import asyncio
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from soloq import Task, current
from soloq.worker.claiming.ahead import Pace
from tests.support.handlers import counters, each_kind, gate, handle, handle_until, reaches
from tests.support.servers import wait_for
from tests.support.workers import burst, serving


@pytest.fixture
def ran(app):
    """The queue of each task of type "t" that was run."""
    queues = []
    handle(app, "async def", "t", lambda task: queues.append(current().queue))
    return queues


def fill(client, count, *queues):
    client.enqueue_many(Task("t", queue=queue) for queue in queues for _ in range(count))


@pytest.mark.parametrize(("concurrency", "ahead"), [(1, 0), (10, 0), (4, 6)])
def test_queues_are_served_in_proportion_to_their_weights(app, client, ran, monkeypatch, concurrency, ahead):
    # Shares are exact to within a batch, and the size of that would otherwise depend on this machine's speed.
    monkeypatch.setattr(Pace, "note_reply", lambda pace, _: vars(pace).update(ahead=ahead, quick_types=["t"]))
    fill(client, 400, "low", "mid", "high")
    burst(app, queues={"low": 1, "mid": 3, "high": 6}, concurrency=concurrency, max_tasks=400)
    assert Counter(ran) == pytest.approx({"low": 40, "mid": 120, "high": 240}, abs=12)


@pytest.mark.parametrize("queues", [{"low": 1, "high": 9, "mid": 2}, ["high", "mid", "low"]])
def test_strict_priority_empties_the_heavier_queue_first(app, client, ran, queues):
    fill(client, 20, "low", "mid", "high")
    burst(app, queues=queues, strict=True, concurrency=1)
    assert ran == ["high"] * 20 + ["mid"] * 20 + ["low"] * 20


def test_an_urgent_task_overtakes_a_backlog(app, client, ran):
    @app.handler("first")
    def first(task):
        client.enqueue(Task("t"), queue="high")

    client.enqueue(Task("first"), queue="low")
    fill(client, 2000, "low")
    with serving(app, queues=["high", "low"], strict=True, concurrency=1):
        wait_for(lambda: "high" in ran, "the urgent task")
    assert ran.index("high") < 1000


def test_a_worker_serves_the_queues_that_its_app_names(app, client, ran):
    app.task(name="job", queue="jobs")(lambda: None)
    app.handler("raw", queue="tenant:*")(print)
    fill(client, 1, "default", "jobs", "tenant:1", "other")
    burst(app)
    assert sorted(ran) == ["default", "jobs", "tenant:1"]


def test_a_wildcard_finds_queues_that_appear_later(app, client, ran, advance):
    with serving(app, queues=["tenant[1]:*"]):
        fill(client, 1, "tenant[1]:a", "tenant1:b")
        advance(0)
        wait_for(lambda: ran, "the new queue")
    assert ran == ["tenant[1]:a"]


@pytest.mark.parametrize("step", [1, -1])
def test_the_most_specific_pattern_gives_a_queue_its_weight(app, client, ran, step):
    weights = [("*", 2), ("*:eu", 3), ("vip*", 1), ("vip:*", 4), ("vip:*:eu", 5), ("vip:old:eu", 1)]
    fill(client, 1, "other", "a:eu", "vip:a", "vip:a:eu", "vip:old:eu")
    burst(app, queues=dict(weights[::step]), strict=True, concurrency=1)
    assert ran == ["vip:a:eu", "vip:a", "a:eu", "other", "vip:old:eu"]


def test_a_paused_queue_waits_while_others_go_on(app, client, redis, ran, advance):
    redis.set("asynq:{paused}:paused", 1)
    delayed = client.enqueue(Task("t"), queue="paused", delay=0.01)
    with serving(app, queues=["paused", "open"], strict=True):
        reaches(delayed, "pending")
        fill(client, 1, "open")
        assert wait_for(lambda: ran, "the open queue") == ["open"]
        redis.delete("asynq:{paused}:paused")
        advance(0)
        wait_for(lambda: len(ran) == 2, "the resumed queue")


def test_a_burst_leaves_what_is_paused_or_not_due_and_runs_what_its_tasks_enqueue(app, client, redis, ran):
    app.handler("parent")(lambda task: client.enqueue(Task("t"), queue="children"))
    redis.set("asynq:{paused}:paused", 1)
    client.enqueue_many([Task("t", queue="paused"), Task("t", delay=60), Task("parent")])
    burst(app, queues=["default", "paused", "children"])
    assert ran == ["children"]


def test_delayed_tasks_never_start_early(app, client):
    starts = []
    handle(app, "async def", "t", lambda task: starts.append((float(task.payload), time.time())))
    with serving(app, concurrency=1):
        first = datetime.now(UTC) + timedelta(seconds=0.1)
        moments = [first + timedelta(seconds=0.0073 * step) for step in range(30)]
        client.enqueue_many(Task("t", b"%f" % at.timestamp(), at=at) for at in reversed(moments))
        wait_for(lambda: len(starts) == 30, "all to start")
    assert all(due <= started for due, started in starts)


def test_a_delay_is_kept_to_the_millisecond(client, redis, hand, advance):
    due = datetime.now(UTC).replace(microsecond=1000) + timedelta(seconds=60)
    task = client.enqueue(Task("t"), at=due)
    assert redis.zscore("asynq:{default}:scheduled", task.id) == int(due.timestamp()) + 1
    advance(50)
    assert hand.claim() == []
    advance(due.timestamp() - time.time() - 50 + 0.001)
    assert len(hand.claim()) == 1


def test_a_backlog_of_due_tasks_is_forwarded_in_order_of_time(client, hand, advance):
    start = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=60)
    steps = [(step * 7) % 1300 for step in range(1300)]
    client.enqueue_many(Task("t", b"%d" % step, at=start + timedelta(seconds=step / 4)) for step in steps)
    advance(400)
    claimed = [int(attempt.message.payload) for _ in range(3) for attempt in hand.claim()]
    assert claimed == list(range(1300))


def test_a_task_says_whether_it_waits_for_a_limit_or_for_its_time(client, hand, advance):
    task = client.enqueue(Task("t"))
    for kind in "limited", "snooze":
        hand.settle(*hand.claim(), kind, delay=60_000)
        assert (task.info().state, task.info().waits_for_limit) == ("scheduled", kind == "limited")
        advance(61)


@each_kind
def test_a_worker_fills_its_slots_and_holds_no_more(app, client, redis, kind):
    with gate() as go_on:
        handle_until(app, kind, "t", go_on.is_set)
        fill(client, 20, "default")
        with serving(app, concurrency=7):
            wait_for(lambda: redis.llen("asynq:{default}:active") >= 7, "full slots")
            time.sleep(0.03)
            assert redis.llen("asynq:{default}:pending") == 13
            go_on.set()
            wait_for(lambda: counters(redis) == (20, 0), "the rest")


def test_short_tasks_do_not_wait_behind_a_long_one(app, client, ran):
    with gate() as go_on:
        handle_until(app, "def", "long", go_on.is_set)
        client.enqueue(Task("long"))
        fill(client, 50, "default")
        with serving(app, concurrency=1), serving(app, concurrency=1):
            wait_for(lambda: len(ran) == 50, "the short tasks")
            go_on.set()


def test_three_workers_run_each_task_once(app, client, redis):
    runs, lock = Counter(), threading.Lock()

    def count(task):
        with lock:
            runs[task.payload] += 1

    @app.handler("async")
    async def later(task):
        await asyncio.sleep(0.001)
        count(task)

    app.handler("sync")(count)
    with serving(app, concurrency=3), serving(app, concurrency=50), serving(app, concurrency=1200):
        client.enqueue_many(
            Task("async" if n % 10 else "sync", b"%d" % n, unique=n % 2 == 0) for n in range(4000)
        )
        wait_for(lambda: counters(redis) == (4000, 0), "all to run")
    assert Counter(runs.values()) == {1: 4000}
