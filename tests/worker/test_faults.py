"""Lost replies, and data that another program has spoilt."""

import asyncio
import threading

import pytest

from soloq import Client, DuplicateTaskError, Task
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.connection.session import Sender
from soloq.store.operations import leases
from soloq.store.operations.exchange import exchange
from soloq.store.script import Script
from tests.support.handlers import counters, logged, reaches
from tests.support.servers import wait_for
from tests.support.workers import burst, serving

Q = "asynq:{default}:"


@pytest.fixture(autouse=True)
def _no_grace_for_other_workers(monkeypatch):
    monkeypatch.setattr("soloq.worker.maintenance.recovery_delay._AT_START", 0)


@pytest.mark.parametrize("options", [{}, {"unique": 60}, {"unique": True}, {"task_id": "x"}], ids=str)
@pytest.mark.parametrize("is_async", [False, True])
def test_an_enqueue_whose_reply_is_lost_runs_once_even_if_it_has_finished(
    remote, proxy, redis, hand, options, is_async
):
    def finish_before_the_resend():
        lost.wait(30)
        hand.settle(*hand.claim())
        proxy.cut()

    lost = proxy.drop_next_reply(b"marked", cut=False)
    worker = threading.Thread(target=finish_before_the_resend)
    worker.start()
    task, client = Task("t", b"marked", **options), remote.client
    handle = asyncio.run(client.aenqueue(task)) if is_async else client.enqueue(task)
    worker.join()
    assert (handle.outcome, proxy.dropped, counters(redis), hand.claim()) == ("created", 1, (1, 0), [])


def test_a_lost_reply_gives_the_first_outcomes_of_a_batch_and_of_a_refusal(remote, proxy, redis):
    tasks = [Task("t", b"marked", unique=60)] * 2 + [Task("t")]
    proxy.drop_next_reply(b"marked")
    handles = remote.client.enqueue_many(tasks)
    assert [handle.outcome for handle in handles] == ["created", "duplicate", "created"]
    proxy.drop_next_reply(b"marked")
    with pytest.raises(DuplicateTaskError) as refused:
        remote.client.enqueue(tasks[0])
    assert (refused.value.task_id, refused.value.state) == (handles[0].id, "pending")
    assert (proxy.dropped, redis.llen(Q + "pending")) == (2, 2)


def test_a_reply_that_never_comes_is_asked_for_again_within_the_time_limit(proxy, redis):
    proxy.drop_next_reply(b"marked", cut=False)
    with Client(proxy.url, redis_timeout=3) as client:
        assert client.enqueue(Task("t", b"marked"), unique=60).outcome == "created"
    assert (proxy.dropped, redis.llen(Q + "pending")) == (1, 1)


def test_a_call_that_arrives_after_its_senders_next_is_refused(client, redis):
    sender, store = Sender(), client.store

    def send(number):
        sender.number = number
        request = [f"id{number}"], False
        store.run(store.call(Script("enqueue", adds_tasks=True), Q, request, [b"\n\x01t"], sender=sender))

    send(2)
    with pytest.raises(Exception, match="STALE"):
        send(1)
    assert redis.lrange(Q + "pending", 0, -1) == [b"id2"]


@pytest.mark.parametrize("lost", [Script("exchange").sha, b"marked"], ids=["claim", "settle"])
def test_a_lost_reply_to_a_worker_costs_no_rerun_and_no_lease(remote, proxy, client, redis, caplog, lost):
    runs, archived = [], []
    remote.handler("t")(lambda task: runs.append(task.payload) or 1 / int(task.payload))
    remote.on_archive(lambda task, error: archived.append(task.payload))
    client.enqueue_many(Task("t", b"%d" % n, task_id=f"marked{n}", max_retry=0) for n in range(6))
    redis.script_load(Script("exchange").source)
    proxy.drop_next_reply(lost)
    burst(remote, concurrency=2)
    assert (proxy.dropped, sorted(map(int, runs))) == (1, list(range(6)))
    assert (archived, counters(redis), logged(caplog)) == ([b"0"], (6, 1), [])


def test_a_claims_receipt_outlasts_a_handler_that_blocks_for_the_default_time_out(redis, hand):
    hand.claim()
    assert [redis.ttl(key) > 1800 for key in redis.scan_iter(Q + "receipt:*")] == [True]


def test_a_lost_reply_to_a_cancel_gives_the_first_answer(remote, proxy):
    task = remote.client.enqueue(Task("t"))
    proxy.drop_next_reply(task.id.encode())
    assert (task.cancel(), proxy.dropped) == (True, 1)


def test_work_goes_on_after_the_scripts_are_flushed(app, client, redis):
    app.handler("t")(lambda task: b"ran")
    with serving(app):
        for _ in range(2):
            assert client.enqueue(Task("t"), retention=60).result(30) == b"ran"
            redis.script_flush()


@pytest.mark.parametrize(
    "spoilt", [b"\xff\xff", b"", b"\n\x01\xff(\x19"], ids=["garbage", "empty", "not UTF-8"]
)
@pytest.mark.parametrize("crashed", [False, True])
def test_a_corrupt_message_is_set_aside_and_the_rest_goes_on(
    app, client, redis, hand, advance, caplog, spoilt, crashed
):
    heard = []
    app.handler("*")(lambda task: None)
    app.on_archive(lambda task, error: heard.append(task.type))
    bad, good = client.enqueue_many([Task("t", unique=True), Task("t", retention=60)])
    redis.hset(Q + "t:" + bad.id, "msg", spoilt)
    assert bad.info().type == "soloq:unreadable"
    if crashed:
        hand.claim()
        advance(46)
    burst(app)
    assert (bad.info().state, good.info().state, heard) == ("archived", "completed", ["soloq:unreadable"])
    assert redis.hget(Q + "t:" + bad.id, "unreadable_msg").startswith(spoilt)
    assert len(logged(caplog, "ERROR")) == 1
    assert client.enqueue(Task("t", unique=True)).outcome == "created"


def test_running_a_corrupt_task_again_keeps_the_original_bytes(app, client, redis):
    bad = client.enqueue(Task("t"))
    redis.hset(Q + "t:" + bad.id, "msg", b"\xff")
    burst(app)
    redis.pipeline().delete(Q + "archived").hset(Q + "t:" + bad.id, "state", "pending").lpush(
        Q + "pending", bad.id
    ).execute()
    burst(app)
    assert (bad.info().state, redis.hget(Q + "t:" + bad.id, "unreadable_msg")) == ("archived", b"\xff")


def test_ids_with_no_task_are_dropped_and_an_id_listed_twice_runs_once(app, client, redis, caplog):
    runs = []
    app.handler("t")(runs.append)
    redis.lpush(Q + "pending", "ghost", b"\xff")
    redis.lpush(Q + "pending", client.enqueue(Task("t")).id)
    redis.zadd(Q + "scheduled", {"scheduled ghost": 1})
    redis.zadd(Q + "lease", {"leased ghost": 1})
    burst(app)
    assert (len(runs), len(logged(caplog))) == (1, 4)


def test_an_active_task_with_no_lease_is_recovered(app, client, redis, hand):
    app.handler("t")(lambda task: None)
    task = client.enqueue(Task("t"), retention=60)
    hand.claim()
    redis.delete(Q + "lease")
    with serving(app):
        assert reaches(task, "completed").retried == 1


def test_spoilt_progress_reads_as_none(client, redis):
    task = client.enqueue(Task("t"))
    redis.hset(Q + "t:" + task.id, "progress", "{")
    assert task.info().progress is None


def test_a_spoilt_counter_never_stops_a_settlement(app, client, redis):
    app.handler("t")(lambda task: 1 / 0)
    redis.mset({Q + "processed": 2**63 - 1, Q + "failed": "many"})
    client.enqueue(Task("t"))
    burst(app)
    assert counters(redis) == (1, 1)


def test_a_full_redis_is_drained(app, client, redis):
    app.handler("t")(lambda task: 1 / len(task.payload))
    client.enqueue_many([Task("t", b"x", retention=60), Task("t", b"x", delay=0.01), Task("t")])
    redis.config_set("maxmemory", 1)
    try:
        with serving(app):
            wait_for(lambda: counters(redis) == (3, 1), "all three")
    finally:
        redis.config_set("maxmemory", 0)


def test_prefixes_keep_stores_apart(url, redis):
    for prefix in "a", "b":
        assert Client(url, prefix=prefix).enqueue(Task("t"), unique=60, task_id="x").outcome == "created"
    assert {key[:2] for key in redis.scan_iter()} == {b"a:", b"b:"}


def test_an_ending_that_never_reached_redis_can_be_carried_out_as_a_verdict(client, hand):
    store, task = client.store, client.enqueue(Task("t"))
    (attempt,) = hand.claim()
    attempt.result, attempt.outcome = b"partial", AttemptOutcome("archive", error="failed")
    next(exchange(store, "default", "hand", [attempt], 0))
    store.run(
        leases.by_owner(store, "default", "hand", ends=True, outcomes={attempt.raw_id: attempt.outcome})
    )
    store.run(leases.recover(store, "default"))
    assert task.info().state == "archived"
