"""Large payloads and results: bounded batches, narrow links and a full Redis."""

import threading
import time
from contextlib import contextmanager

import pytest

from soloq import Task, Unique
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.operations import leases, maintenance
from soloq.store.operations.exchange import exchange, settle_all
from tests.support.handlers import counters, logged
from tests.support.servers import RedisServer, wait_for
from tests.support.workers import burst, serving

MB = 2**20


@pytest.fixture
def server(tmp_path):
    """A new one for each test. An earlier test's buffers would count as used memory, and then be freed."""
    with RedisServer(tmp_path) as server:
        yield server


def claim_all(hand):
    return [attempt for batch in iter(hand.claim, []) for attempt in batch]


def test_a_claim_takes_about_a_megabyte_and_keeps_the_order(client, hand):
    sizes = [3 * MB, 10, MB // 2, MB // 2, 10, 10]
    handles = client.enqueue_many([Task("t", bytes(size)) for size in sizes])
    batches = list(iter(hand.claim, []))
    assert [len(batch) for batch in batches] == [1, 3, 2]
    assert [attempt.id for batch in batches for attempt in batch] == [handle.id for handle in handles]


@pytest.mark.parametrize(
    ("payload", "result", "outcome"),
    [
        (0, MB // 2, AttemptOutcome("complete", retention=60)),
        (MB // 2, 1, AttemptOutcome("complete", retention=60)),
        (MB // 2, 1, AttemptOutcome("archive", error="failed")),
        (MB // 2, 1, AttemptOutcome("retry", error="failed", delay=60_000)),
        (MB // 2, 1, AttemptOutcome("cancel")),
    ],
)
def test_a_settlement_stops_at_about_a_megabyte_and_claims_only_for_the_slots_it_freed(
    client, hand, payload, result, outcome
):
    store, handles = client.store, client.enqueue_many([Task("t", bytes(payload))] * 5)
    attempts = claim_all(hand)
    client.enqueue_many([Task("t")] * 5)
    for number, attempt in enumerate(attempts):
        attempt.outcome, attempt.result = outcome, bytes([number]) * result
    exchanged = store.run(exchange(store, "default", "hand", attempts, 5))
    assert (exchanged.settled, len(exchanged.ids)) == (2, 2)
    assert [handle.info().state == "active" for handle in handles] == [False] * 2 + [True] * 3
    store.run(settle_all(store, "default", "hand", attempts[2:]))
    assert [handle.info().result for handle in handles] == [attempt.result for attempt in attempts]


def test_a_settlement_counts_the_follow_ups_that_it_absorbs(client, hand):
    def enqueue(payload):
        client.enqueue_many([Task("t", payload, unique=Unique.latest(key=f"k{n}")) for n in range(3)])

    enqueue(b"")
    attempts = hand.claim()
    enqueue(bytes(MB))
    for attempt in attempts:
        attempt.outcome = AttemptOutcome("requeue")
    assert client.store.run(exchange(client.store, "default", "hand", attempts, 0)).settled == 1


def test_large_tasks_are_recovered_one_by_one_and_in_order(client, hand):
    store, handles = client.store, client.enqueue_many([Task("t", bytes(MB), task_id=id) for id in "abc"])
    claim_all(hand)
    store.run(leases.by_owner(store, "default", "hand", ends=True))
    assert [store.run(leases.recover(store, "default")).leases for _ in range(4)] == [1, 1, 1, 0]
    assert [attempt.id for attempt in claim_all(hand)] == [handle.id for handle in handles]


@pytest.mark.parametrize("kind", ["complete", "archive", "cancel"])
def test_maintenance_deletes_large_records_in_several_steps(client, hand, redis, advance, kind):
    store, handles = client.store, client.enqueue_many([Task("t")] * 6)
    for attempt, handle in zip(hand.claim(), handles, strict=True):
        hand.settle(attempt, kind, retention=1, error="failed")
        redis.hset(f"asynq:{{default}}:t:{handle.id}", "result", bytes(11 * MB))
    advance(91 * 86400)
    left, steps = [], maintenance.run_maintenance(store, "default", force=True)

    def watched():
        reply = None
        while True:
            left.append(len(redis.keys("asynq:{default}:t:*")))
            try:
                reply = yield steps.send(reply)
            except StopIteration:
                return

    store.run(watched())
    assert list(dict.fromkeys(left)) == [6, 3, 0]


def test_a_worker_settles_large_failures_and_results_among_small_tasks(app, client, redis):
    heard = []
    app.handler("echo")(lambda task: task.payload)
    app.handler("fail")(lambda task: 1 / 0)
    app.on_archive(lambda task, error: heard.append(task.payload))
    payloads = [bytes([n]) * (MB // 3 if n % 3 else 1) for n in range(20)]
    echoes = client.enqueue_many([Task("echo", payload, retention=60) for payload in payloads])
    client.enqueue_many([Task("fail", payload, max_retry=0) for payload in payloads])
    burst(app, concurrency=16)
    assert [handle.info().result for handle in echoes] == payloads == sorted(heard)
    assert counters(redis) == (40, 20)


def test_a_task_that_is_slow_to_arrive_keeps_its_lease_and_is_fetched_once(remote, proxy, client, redis):
    ran = []
    remote.handler("t")(lambda task: ran.append(len(task.payload)))
    handle = client.enqueue(Task("t", bytes(MB)))
    proxy.bandwidth = MB // 2

    def lease():
        return redis.zscore("asynq:{default}:lease", handle.id)

    with serving(remote, lease=2) as worker:
        first = wait_for(lease, "the claim")
        wait_for(lambda: lease() != first, "a renewal")
        assert not worker.engine.exchanger.held and not ran
        assert wait_for(lambda: ran, "the task") == [MB]


@contextmanager
def room_for(redis, size, policy="noeviction"):
    limit = redis.info("memory")["used_memory"] + size
    redis.config_set("maxmemory-policy", policy)
    redis.config_set("maxmemory", limit)
    try:
        yield limit
    finally:
        redis.config_set("maxmemory", 0)
        redis.config_set("maxmemory-policy", "noeviction")


def test_large_results_wait_for_room_while_other_tasks_run_and_none_is_lost(
    app, client, redis, advance, caplog
):
    ran, plain = [], []
    app.handler("large")(lambda task: (ran.append(task.payload), bytes(100_000))[1])
    app.handler("plain")(plain.append)
    client.enqueue_many([Task("large", b"%d" % n, retention=3600) for n in range(150)] + [Task("plain")] * 5)
    with room_for(redis, 4 * MB) as limit:
        burst(app, concurrency=4)
        # Redis's own buffers, scripts and statistics grow too. All the results would pass it by 11 MB.
        assert redis.info("memory")["used_memory"] < limit + 5 * MB
        assert len(plain) == 5 and 10 < len(ran) < 60
        assert any("postponed until there is room" in line for line in logged(caplog))
        while (before := len(ran)) < 150:
            advance(3601)
            client.store.run(maintenance.run_maintenance(client.store, "default", force=True))
            burst(app, concurrency=4)
            assert len(ran) > before
    assert sorted(map(int, ran)) == list(range(150))
    assert counters(redis) == (155, 0)


@pytest.mark.parametrize("ending", ["room", "room during a stop", "stop"])
def test_results_that_would_make_redis_evict_wait_in_the_worker(app, client, redis, ending):
    ran, plain, all_started = [], [], threading.Barrier(10)
    app.handler("large")(lambda task: (ran.append(task.payload), all_started.wait(30), bytes(MB))[2])
    app.handler("plain")(plain.append)
    handles = client.enqueue_many([Task("large", b"%d" % n, retention=3600) for n in range(10)])
    client.enqueue_many([Task("plain")] * 5)
    evicted = redis.info("stats")["evicted_keys"]
    options = {"concurrency": 10, "shutdown_timeout": 0 if ending == "stop" else 30}
    with room_for(redis, 5 * MB, "allkeys-lru"), serving(app, **options) as worker:
        wait_for(lambda: len(plain) == 5 and len(ran) == 10, "the other tasks")
        assert redis.zcard("asynq:{default}:completed") < 5
        if ending == "room during a stop":
            worker.stop()
            wait_for(lambda: worker.engine.worker_context.stopping, "the stop")
            looks = redis.info("commandstats")["cmdstat_zcard"]["calls"]
            wait_for(lambda: redis.info("commandstats")["cmdstat_zcard"]["calls"] > looks, "another look")
        if ending != "stop":
            redis.config_set("maxmemory", 100 * MB)
            wait_for(lambda: counters(redis) == (15, 0), "the results")
    assert (redis.info("stats")["evicted_keys"], len(ran)) == (evicted, 10)
    unfinished = {handle.info().state for handle in handles} - {"completed"}
    assert unfinished == ({"pending"} if ending == "stop" else set())


def test_a_full_redis_does_not_keep_results_from_expiring_in_any_queue(app, client, redis, advance):
    app.handler("t")(lambda task: None)
    for queue in "abc":
        client.enqueue_many([Task("t", retention=60), Task("t", retention=86400)], queue=queue)
    burst(app, queues="*")
    advance(120)
    with room_for(redis, -500_000), serving(app, queues="*"):
        wait_for(lambda: [redis.zcard(f"asynq:{{{q}}}:completed") for q in "abc"] == [1] * 3, "the expiry", 5)


def test_a_redis_that_stays_full_still_lets_results_through_as_earlier_ones_expire(
    app, client, redis, advance
):
    ran = []
    app.handler("large")(lambda task: (ran.append(task), bytes(100_000))[1])
    client.enqueue_many([Task("large", retention=60)] * 24)
    with room_for(redis, -100_000), serving(app, concurrency=2):
        wait_for(lambda: redis.zcard("asynq:{default}:scheduled"), "the first to be postponed")
        wait_for(lambda: len(ran) == 24 or advance(61) or time.sleep(0.05), "all of them")


def test_a_full_redis_keeps_an_error_without_its_traceback(new_app, client, redis):
    app = new_app()
    app.handler("t")(lambda task: 1 / 0)
    handle = client.enqueue(Task("t"))
    with room_for(redis, -500_000):
        burst(app)
    assert (handle.info().last_error, handle.info().traceback) == (
        "ZeroDivisionError: division by zero",
        None,
    )
