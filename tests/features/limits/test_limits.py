import asyncio
import json
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from soloq import App, Limit, Snooze, Task, Unique, UsageError, current
from soloq.features.limits import store as limits
from soloq.store.operations import leases
from tests.support.periodic import now, tasks
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.workers import burst, serving

ONE = Limit("one", concurrent=1)


class Gauge:
    """Counts what is inside it, across threads."""

    def __init__(self):
        self.lock, self.inside, self.most, self.done = threading.Lock(), Counter(), Counter(), []

    @contextmanager
    def __call__(self, item, *keys):
        with self.lock:
            self.inside.update(("all", *keys))
            self.most |= self.inside
        yield
        with self.lock:
            self.inside.subtract(("all", *keys))
            self.done.append(item)


@pytest.fixture
def holder(app):
    """`with holder():` serves the app while one task holds the permit of ONE."""
    entered, release = threading.Event(), threading.Event()

    @app.task(limit=ONE)
    def hold():
        entered.set()
        release.wait(60)

    @contextmanager
    def holding(**options):
        with serving(app, **options) as worker:
            worker.held, worker.release = hold.enqueue(), release.set
            assert entered.wait(30)
            try:
                yield worker
            finally:
                release.set()

    return holding


def wait_until_waiting(app, count, queue="default"):
    wait_for(
        lambda: sum(task.waits_for_limit for task in tasks(app, "scheduled", queue)) == count,
        f"{count} tasks to wait",
    )


def recorder(app, name="t", limit=ONE, **options):
    ran = []

    @app.task(name=name, limit=limit, **options)
    async def record(n: int = 0):
        ran.append(n)

    return record, ran


def test_concurrency_is_shared_among_workers_types_and_queues(new_app):
    gauge, full = Gauge(), threading.Event()

    async def work(task):
        with gauge(task.payload):
            if gauge.most["all"] == 3:
                full.set()
            while not full.is_set():
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.001)

    with ExitStack() as stack:
        for app in new_app(), new_app():
            for name in "ab":
                app.handler(name, queue=name, limit=Limit("shared", concurrent=3))(work)
            stack.enter_context(serving(app))
        app.client.enqueue_many(
            Task("ab"[n % 2], b"%d" % n, queue="ab"[n % 2], max_retry=0) for n in range(200)
        )
        wait_for(lambda: len(gauge.done) == 200, "all tasks")
    assert (gauge.most["all"], len(set(gauge.done))) == (3, 200)


def test_each_value_of_by_has_its_own_limit_whatever_the_parameter_is_called(app):
    gauge = Gauge()

    async def work(user):
        with gauge(user, user):
            while gauge.most["all"] < 3:
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.001)

    @app.task(name="typed", limit=Limit("user", concurrent=1, by="user_id"))
    async def typed(user_id: int = 0):
        await work(user_id)

    @app.handler("raw", limit=Limit("user", concurrent=1, by="uid"))
    async def raw(task):
        await work(json.loads(task.payload)["uid"])

    app.client.enqueue_many(
        [*map(typed.task, range(3)), Task("typed", b"{}"), Task.json("raw", {"uid": 1})] * 5
    )
    burst(app)
    assert (gauge.most, len(gauge.done)) == ({"all": 3, 0: 1, 1: 1, 2: 1}, 25)


@pytest.mark.parametrize("payload", [b"{}", b"[1]", b"\xff"])
def test_a_payload_without_the_field_is_archived_at_once(app, payload):
    app.handler("raw", limit=Limit("user", concurrent=1, by="uid"))(lambda task: None)
    app.client.enqueue(Task("raw", payload))
    burst(app)
    (task,) = tasks(app, "archived")
    assert "uid" in task.last_error


def test_a_backlog_takes_no_slot_spends_no_retry_is_not_claimed_again_and_keeps_its_order(
    app, holder, advance
):
    record, ran = recorder(app, max_retry=0)
    free, ran_free = recorder(app, "free", None)
    with holder(concurrency=2) as worker:
        app.client.enqueue_many(map(record.task, range(300)))
        free.enqueue()
        wait_for(lambda: ran_free, "the task behind the backlog")
        claimed = worker.engine.exchanger.claimed
        for _ in range(3):
            advance(3)
            free.enqueue()
        wait_for(lambda: len(ran_free) == 4, "the other tasks")
        assert (ran, worker.engine.exchanger.claimed) == ([], claimed + 3)
        worker.release()
        wait_for(lambda: len(ran) == 300, "the backlog")
        assert worker.engine.exchanger.claimed == claimed + 3 + 300
    assert ran == list(range(300))
    assert app.inspector.queue_info("default").processed_total == 305


def test_no_stretch_of_the_period_has_more_starts_than_the_rate(app, advance):
    record, ran = recorder(app, limit=Limit("api", rate=3, per=40))
    started = []
    for seconds, more in (0, 1), (30, 9), (9, 0), (1, 0), (29, 0), (1, 0), (40, 0):
        advance(seconds)
        app.client.enqueue_many([record.task()] * more)
        burst(app)
        started.append(len(ran))
    assert started[0:2] == [1, 3] and started[3] == 4 and started[5:] == [6, 9]


def test_a_running_worker_starts_tasks_as_the_rate_allows(app):
    starts = []

    @app.task(limit=Limit("api", rate=10, per=0.05, concurrent=4))
    async def note():
        starts.append(now(app))

    app.client.enqueue_many([note.task()] * 50)
    begun = now(app)
    with serving(app):
        wait_for(lambda: len(starts) == 50, "all tasks")
    assert all(start >= begun + n // 10 * 0.05 for n, start in enumerate(starts))


@pytest.mark.parametrize("error", [ValueError(), Snooze(999)], ids=["failure", "snooze"])
def test_a_task_that_waits_for_another_reason_holds_no_permit(app, error):
    @app.task(limit=ONE)
    def leave():
        raise error

    record, ran = recorder(app)
    app.client.enqueue_many([leave.task(), record.task()])
    burst(app)
    assert ran == [0]


def test_a_cancelled_thread_keeps_its_permit_until_it_has_really_stopped(app, holder, advance):
    record, ran = recorder(app)
    with holder() as worker:
        worker.held.cancel()
        wait_for(lambda: any(a.cancelled for a in list(worker.engine.exchanger.held)), "the cancellation")
        advance(5)
        record.enqueue()
        wait_until_waiting(app, 1)
        assert ran == []
        worker.release()
        wait_for(lambda: ran, "the next task")


@pytest.mark.parametrize("action", ["cancel", "delete", "archive"])
def test_waiters_that_are_gone_leave_the_line_in_bulk(app, holder, monkeypatch, action):
    requests, send = [], limits.send
    monkeypatch.setattr(limits, "send", lambda *args: requests.append(None) or send(*args))
    (gone, ran_gone), (kept, ran) = recorder(app, "gone"), recorder(app, "kept")
    with holder(concurrency=200) as worker:
        for count in 1, 2:
            app.client.enqueue_many([gone.task()] * 400)
            wait_until_waiting(app, 401 * count - 1)
            kept.enqueue(count)
            wait_until_waiting(app, 401 * count)
        assert app.inspector.apply_all(action, "default", "scheduled", type="gone").done == 800
        requests.clear()
        worker.release()
        wait_for(lambda: len(ran) == 2, "the tasks behind them")
    assert (ran, ran_gone) == ([1, 2], []) and len(requests) < 40


def test_a_rate_holds_and_goes_on_after_the_clock_steps_back(app, advance):
    record, ran = recorder(app, limit=Limit("api", rate=1, per=10))
    advance(3600)
    for n in range(3):
        record.enqueue(n)
    burst(app, concurrency=1)
    advance(-3600)
    burst(app)
    assert ran == [0]
    for expected in [0, 1], [0, 1, 2]:
        advance(10.1)
        burst(app)
        assert ran == expected


def take_permit_by_hand(app, hand):
    app.client.enqueue(Task("held", queue=hand.queue))
    (attempt,) = hand.claim()
    store = app.client.store
    permit = limits.permit_for("", hand.queue, attempt.id, hand.worker, attempt.token)
    request = limits.PermitRequest.to(ONE)
    request.acquire.append(permit)
    assert store.run(limits.send(store, ONE.name, request)).places == [0]
    return attempt


def test_a_permit_lasts_as_long_as_its_holders_lease_and_then_comes_back(app, hand, advance):
    hand.queue = "unserved"
    take_permit_by_hand(app, hand)
    record, ran = recorder(app)
    record.enqueue()
    for seconds in 10, 6, 10, 6:
        assert ran == []
        advance(seconds)
        burst(app)
    assert ran == [0]


def test_a_holder_that_renews_after_an_outage_keeps_its_permit(app, hand, advance):
    hand.queue = "unserved"
    attempt, store = take_permit_by_hand(app, hand), app.client.store
    record, ran = recorder(app)
    record.enqueue()
    advance(40)
    burst(app)
    store.run(leases.renew(store, hand.worker, {hand.queue: [attempt]}))
    advance(10)
    burst(app)
    assert ran == []


def test_a_task_whose_permit_cannot_be_had_is_put_back_with_no_retry_spent(app, redis, advance):
    record, ran = recorder(app, max_retry=0)
    record.enqueue()
    redis.set("asynq:limit:{one}:checks", "of the wrong type")
    burst(app)
    assert ran == []
    redis.delete("asynq:limit:{one}:checks")
    advance(1)
    burst(app)
    assert ran == [0]


def test_a_running_worker_notices_that_a_holder_was_recovered(app, hand, advance):
    hand.queue = "unserved"
    take_permit_by_hand(app, hand)
    record, ran = recorder(app)
    with serving(app):
        record.enqueue()
        wait_until_waiting(app, 1)
        hand.crash()
        advance(3)
        wait_for(lambda: ran, "the permit to come back", timeout=10)


def test_cancelled_and_rescheduled_waiters_are_passed_over_and_not_run_early(app, holder):
    record, ran = recorder(app)
    with holder() as worker:
        handles = app.client.enqueue_many(map(record.task, range(4)))
        wait_until_waiting(app, 4)
        handles[0].cancel()
        app.inspector.delete_task("default", handles[1].id)
        app.inspector.reschedule_task("default", handles[2].id, delay=999)
        worker.release()
        wait_for(lambda: ran, "the last waiter", timeout=4)
    assert ran == [3]


def test_a_waiter_is_archived_at_its_deadline(app, holder, advance):
    record, ran = recorder(app)
    # With one queue, a claim that was sent before the clock moved would be waiting in Redis.
    with holder(queues=["default", "other"]):
        record.using(deadline=datetime.now(UTC) + timedelta(seconds=8)).enqueue()
        wait_until_waiting(app, 1)
        advance(8)
        (task,) = wait_for(lambda: tasks(app, "archived"), "the archiving", timeout=7)
    assert ran == [] and "deadline" in task.last_error


@pytest.mark.parametrize(
    ("unique", "expected"),
    [(Unique(by=()), [0]), (Unique.latest(by=()), [2]), (Unique.serial(by=()), [0, 1, 2])],
    ids=str,
)
def test_a_waiter_keeps_its_key_and_its_policy(app, holder, unique, expected):
    record, ran = recorder(app, unique=unique, if_duplicate="return")
    with holder() as worker:
        record.enqueue(0)
        wait_until_waiting(app, 1)
        record.enqueue(1)
        record.enqueue(2)
        # A replaced task asks again, and would run as it is if it found the permit free.
        wait_until_waiting(app, 1)
        worker.release()
        wait_for(lambda: app.inspector.queue_info("default").size == 0, "all tasks")
    assert ran == expected


def test_a_paused_queues_backlog_does_not_starve_another_queue(app, holder, advance):
    stuck, ran_stuck = recorder(app, "stuck", queue="paused")
    record, ran = recorder(app)
    with holder() as worker:
        app.client.enqueue_many(map(stuck.task, range(20)))
        wait_until_waiting(app, 20, "paused")
        app.client.enqueue_many(map(record.task, range(20)))
        wait_until_waiting(app, 20)
        app.inspector.pause("paused")
        worker.release()
        wait_for(lambda: tasks(app, "pending", "paused"), "the paused queue's turn")
        advance(5)
        wait_for(lambda: len(ran) == 20, "the other queue", timeout=10)
        app.inspector.resume("paused")
        wait_for(lambda: len(ran_stuck) == 20, "the resumed queue")


def test_a_turn_that_comes_before_the_wait_is_stored_is_not_missed(app, hand):
    app.client.enqueue(Task("t"))
    (attempt,) = hand.claim()
    assert app.client.store.run(limits.wake_and_check(app.client.store, [f"\ndefault\n\n{attempt.id}"])) == []
    hand.settle(attempt, "limited", delay=60_000)
    assert len(tasks(app, "pending")) == 1


def test_a_grant_whose_reply_is_lost_counts_once(new_app, server):
    with Proxy(server.port) as proxy:
        record, ran = recorder(
            app := new_app(f"redis://127.0.0.1:{proxy.port}"), limit=Limit("a", rate=1, per=99)
        )
        handle = record.enqueue()
        proxy.drop_next_reply(containing=f"\n{handle.id}".encode())
        burst(app)
    assert ran == [0]


def test_middleware_and_hooks_do_not_see_a_task_that_is_turned_back(app, holder):
    seen = []
    app.on_error(lambda task, error: seen.append(error))

    @app.middleware
    async def note(task, call_next):
        seen.append(current().type)
        return await call_next(task)

    record, _ = recorder(app)
    with holder():
        record.enqueue()
        wait_until_waiting(app, 1)
        assert len(seen) == 1


def test_nothing_is_left_of_a_limit_whose_tasks_are_done(app, redis):
    record, ran = recorder(app, limit=Limit("user", concurrent=1, by="n"))
    app.client.enqueue_many(record.task(n % 3) for n in range(30))
    burst(app)
    assert (len(ran), [key for key in redis.keys("asynq:limit:*") if b":receipt:" not in key]) == (30, [])


def test_go_lists_a_waiter_and_running_it_by_hand_does_not_get_past_the_limit(app, holder, go):
    record, ran = recorder(app)
    with holder() as worker:
        handle = record.enqueue()
        wait_until_waiting(app, 1)
        assert [task.ID for task in go.ListScheduledTasks("default")] == [handle.id]
        go.RunTask("default", handle.id)
        wait_until_waiting(app, 1)
        assert ran == []
        worker.release()
        wait_for(lambda: ran, "the waiter")


@pytest.mark.parametrize(
    ("declare", "hint"),
    [
        (lambda app: Limit("a"), "concurrent= or rate="),
        (lambda app: Limit("a", concurrent=1, per=5), "to go with per="),
        (lambda app: Limit("a", concurrent=0), "concurrent"),
        (lambda app: Limit("a", rate=0.5), "whole number"),
        (lambda app: Limit("a", rate=1, per=0), "per"),
        (lambda app: Limit("{a}", rate=1), "brace"),
        (lambda app: Limit("a", rate=1, by=len), "by="),
        (lambda app: recorder(app, limit=5), "takes one Limit"),
        (lambda app: recorder(app, limit=Limit("a", rate=1, by="m")), "not a parameter"),
        (lambda app: [recorder(app, f"t{n}", Limit("a", rate=n)) for n in (1, 2)], "disagrees"),
    ],
)
def test_a_bad_declaration_is_refused(declare, hint):
    with pytest.raises(UsageError, match=hint):
        declare(App())
