"""Time-outs, cancellation, lost leases and shutdown. An attempt keeps what it holds until its code stops."""

import asyncio
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from soloq import DuplicateTaskError, Snooze, Task, TaskFailedError, Worker, current
from soloq.worker import lease_terms
from soloq.worker.execution.attempt import attempts_of
from tests.support.handlers import counters, each_kind, gate, handle, handle_until, reaches
from tests.support.servers import wait_for
from tests.support.workers import burst, serving

LEASES = "asynq:{default}:lease"


def told_to_stop():
    return current().cancelled


@pytest.fixture
def quick_renewal(monkeypatch):
    monkeypatch.setattr(lease_terms, "_LONGEST_RENEWAL_INTERVAL", 0.02)


@each_kind
def test_a_time_out_of_under_a_second_is_honoured(app, client, kind):
    handle_until(app, kind, "t", told_to_stop if kind == "def" else lambda: False)
    task = client.enqueue(Task("t"), timeout=0.05)
    burst(app)
    assert (task.info().state, task.info().retried) == ("retry", 1)
    assert task.info().last_error == "TaskTimeoutError: the attempt ran past its time limit of 0.05 s"


def test_a_deadline_that_passes_during_the_run_ends_the_retries(app, client):
    handle_until(app, "async def", "t", lambda: False)
    with serving(app):
        task = client.enqueue(Task("t"), deadline=datetime.now(UTC) + timedelta(seconds=0.2))
        assert reaches(task, "archived").retried == 0


@pytest.mark.parametrize("kind", ["def", "async def", "to_thread", "def under middleware"])
def test_a_handler_that_ignores_its_time_out_keeps_its_slot_and_its_key(app, client, kind):
    runs, overdue, go_on = [], threading.Event(), threading.Event()

    def stubborn(task):
        runs.append(task.payload)
        if len(runs) == 1:
            wait_for(told_to_stop, "the time-out")
            overdue.set()
            go_on.wait(30)

    async def shielded(task):
        work = asyncio.ensure_future(asyncio.to_thread(stubborn, task))
        try:
            await asyncio.shield(work)
        finally:
            await work

    async def unshielded(task):
        await asyncio.to_thread(stubborn, task)

    async def through(task, call_next):
        return await call_next(task)

    if "middleware" in kind:
        app.middleware(through)
    app.handler("t", retry_delay=0)({"async def": shielded, "to_thread": unshielded}.get(kind, stubborn))
    task = Task("t", b"slow", timeout=0.2, unique=True, retention=60)
    slow, _ = client.enqueue_many([task, Task("t", b"next")])
    with serving(app, concurrency=1):
        assert overdue.wait(30)
        time.sleep(0.05)
        assert (runs, slow.info().state) == ([b"slow"], "active")
        with pytest.raises(DuplicateTaskError):
            client.enqueue(task)
        go_on.set()
        assert reaches(slow, "completed").retried >= 1
    assert runs[:3] == [b"slow", b"next", b"slow"]


@pytest.mark.parametrize("unique", [True, 60])
@pytest.mark.parametrize("state", ["pending", "scheduled", "retry", "aggregating"])
def test_a_waiting_task_is_cancelled_at_once(client, hand, state, unique):
    options = {"scheduled": {"delay": 60.5}, "aggregating": {"group": "g"}}.get(state, {})
    task = client.enqueue(Task("t"), unique=unique, retention=60, **options)
    if state == "retry":
        hand.retry(*hand.claim())
    assert task.info().state == state
    assert (task.cancel(), asyncio.run(task.acancel())) == (True, False)
    with pytest.raises(TaskFailedError, match="cancelled"):
        task.result()
    assert client.enqueue(Task("t"), unique=unique).outcome == "created"


@each_kind
def test_a_running_task_is_cancelled_and_not_retried(app, client, kind):
    started = handle_until(app, kind, "t", told_to_stop if kind == "def" else lambda: False)
    heard = []
    app.on_archive(lambda task, error: heard.append(type(error).__name__))
    task = client.enqueue(Task("t"), unique=60, retention=60)
    with serving(app):
        assert started.wait(30)
        assert task.cancel()
        with pytest.raises(TaskFailedError, match="cancelled"):
            task.result(30)
    assert (task.info().retried, heard) == (0, ["TaskCancelledError"])
    assert client.enqueue(Task("t"), unique=60).outcome == "created"


@pytest.mark.parametrize("outcome", ["retry", "requeue", "crash"])
def test_a_cancel_that_the_worker_never_heard_of_still_holds(client, hand, outcome):
    task = client.enqueue(Task("t"))
    (attempt,) = hand.claim()
    assert task.cancel()
    assert (task.info().state, task.info().cancel_requested) == ("active", True)
    hand.crash() if outcome == "crash" else hand.settle(attempt, outcome, error="failed")
    errors = {"retry": "failed", "requeue": "soloq: task cancelled", "crash": "asynq: task lease expired"}
    assert (task.info().ended, task.info().last_error) == ("cancelled", errors[outcome])


def test_only_the_attempt_that_holds_a_task_can_settle_it(client, redis, hand):
    task = client.enqueue(Task("t"), unique=True)
    (frozen,) = hand.claim()
    hand.crash()
    (rerun,) = hand.claim()
    assert (hand.settle(frozen), hand.archive(frozen)) == (False, False)
    assert (task.info().state, task.info().retried, counters(redis)) == ("active", 1, (1, 1))
    assert hand.settle(rerun)


def test_a_crash_spends_a_retry_and_the_last_one_reaches_on_archive(app, client, hand, advance):
    heard = []
    app.handler("t")(lambda task: None)
    app.on_archive(lambda task, error: heard.append((current().id, type(error).__name__)))
    last, again = client.enqueue_many([Task("t", max_retry=0), Task("t", retention=60)])
    hand.claim()
    advance(16)
    burst(app)
    assert heard == [(last.id, "LeaseExpiredError")]
    assert (again.info().state, again.info().retried) == ("completed", 1)


@pytest.mark.usefixtures("quick_renewal")
def test_leases_are_renewed_while_a_handler_blocks_the_event_loop(app, client, redis, hand, advance):
    runs = []

    @app.handler("t")
    async def blocking(task):
        runs.append(task)
        go_on.wait(30)

    client.enqueue_many([Task("t")] * 2)
    with gate() as go_on, serving(app):
        wait_for(lambda: runs, "the first run")
        for passed in range(5, 50, 5):
            advance(5)
            floor = time.time() + passed + 14
            wait_for(
                lambda floor=floor: redis.zcount(LEASES, floor, "inf") == redis.zcard(LEASES), "a renewal"
            )
        go_on.set()
        wait_for(lambda: counters(redis) == (2, 0), "both to succeed")
    assert len(runs) == 2


@each_kind
@pytest.mark.usefixtures("quick_renewal")
def test_a_handler_is_told_when_its_task_has_passed_to_another(app, client, redis, kind):
    started = handle_until(app, kind, "t", told_to_stop)
    task = client.enqueue(Task("t"))
    with serving(app) as worker:
        assert started.wait(30)
        redis.zadd(LEASES, {task.id: int(time.time()) + 30})
        wait_for(lambda: not worker.engine.exchanger.held, "the handler to give up")
    assert (task.info().state, counters(redis)) == ("active", (0, 0))


@each_kind
def test_a_shutdown_lets_running_tasks_finish_and_claims_no_more(app, client, kind):
    started = handle_until(app, kind, "t", lambda: current().stopping)
    running, waiting = client.enqueue_many([Task("t", retention=60)] * 2)
    with serving(app, concurrency=1):
        assert started.wait(30)
    assert (running.info().state, waiting.info().state) == ("completed", "pending")


@each_kind
def test_what_outlasts_a_shutdown_runs_next_with_no_retry_spent(app, client, redis, hand, kind):
    started = handle_until(app, kind, "t", told_to_stop if kind == "def" else lambda: False)
    running, _ = client.enqueue_many([Task("t", max_retry=0)] * 2)
    with serving(app, concurrency=1, shutdown_timeout=0.02):
        assert started.wait(30)
    (attempt,) = hand.claim(1)
    assert (attempt.id, attempt.retried, counters(redis)) == (running.id, 0, (0, 0))


def test_a_handler_can_hand_its_task_on_at_shutdown(app, client):
    @app.handler("t")
    def job(task):
        wait_for(lambda: current().stopping, "the shutdown")
        raise Snooze(0)

    task = client.enqueue(Task("t"))
    with serving(app):
        wait_for(lambda: task.info().state == "active", "the claim")
        time.sleep(0.02)
    assert (task.info().state, task.info().retried) == ("pending", 0)


def test_cancelling_a_worker_puts_its_tasks_back(app, client):
    started = handle_until(app, "async def", "t", lambda: False)
    task = client.enqueue(Task("t"))

    async def main():
        job = asyncio.create_task(Worker(app).serve())
        await asyncio.to_thread(started.wait, 30)
        job.cancel()
        await asyncio.wait([job])
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
    assert task.info().state == "pending"


@each_kind
def test_a_claim_that_went_stale_before_its_start_is_put_back_unrun(app, client, kind, monkeypatch):
    runs, claims = [], []

    def frozen_after_the_first(*arguments):
        claims.extend(attempts := attempts_of(*arguments))
        claims[0].claim.local_time -= 20
        return attempts

    monkeypatch.setattr("soloq.worker.claiming.exchanger.attempts_of", frozen_after_the_first)
    handle(app, kind, "t", lambda task: runs.append(current()))
    task = client.enqueue(Task("t"), retention=60)
    burst(app)
    assert (runs, task.info().state, task.info().retried) == (claims[1:], "completed", 0)
    assert len(claims) == 2
