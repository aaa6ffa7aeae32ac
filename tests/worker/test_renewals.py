"""Nothing delays a renewal, and an attempt that must run alone stops before a lease that it cannot renew."""

import threading
import time

import pytest

from soloq import App, Limit, Task, Unique, UsageError, Worker, current
from soloq.store.operations.exchange import exchange
from soloq.store.script import Script
from tests.support.handlers import counters, each_kind, gate, handle_until, logged, reaches
from tests.support.servers import ClusterSet, wait_for
from tests.support.workers import Hand, burst, serving


def seconds_left(redis, task):
    score = redis.zscore(f"asynq:{{{task.queue}}}:lease", task.id)
    seconds, microseconds = redis.time()
    return score - seconds - microseconds / 1e6


def stays_leased(redis, task, seconds):
    """Until the lease has been renewed for that much longer."""
    key = f"asynq:{{{task.queue}}}:lease"
    until = redis.zscore(key, task.id) + seconds
    while redis.zscore(key, task.id) < until:
        assert seconds_left(redis, task) > 0
        time.sleep(0.02)


@pytest.mark.parametrize(("lease", "plain", "exclusive"), [({}, 15, 45), ({"lease": 100}, 100, 300)])
def test_a_key_or_a_permit_has_three_times_the_lease_from_its_claim_on(
    app, client, redis, lease, plain, exclusive
):
    at_start = {}

    def note(task):
        at_start[task.payload] = seconds_left(redis, current())
        go_on.wait(30)

    app.handler("t")(note)
    app.handler("limited:*", limit=Limit("permits", concurrent=5))(note)
    app.handler("rated", limit=Limit("rate", rate=5))(note)
    wanted = {b"plain": plain, b"timed": plain, b"rate": plain, b"key": exclusive, b"permit": exclusive}
    tasks = [Task("t", b"plain"), Task("t", b"timed", unique=60), Task("rated", b"rate")]
    tasks = client.enqueue_many([*tasks, Task("t", b"key", unique=True), Task("limited:x", b"permit")])
    with serving(app, **lease) as worker, gate() as go_on:
        wait_for(lambda: len(at_start) == 5, "all to start")
        client.store.run(worker.engine._services[0].renewer.renew("default"))
        renewed = dict(zip(wanted, (seconds_left(redis, task) for task in tasks), strict=True))
    assert at_start == pytest.approx(wanted, abs=5)
    assert renewed == pytest.approx(wanted, abs=5)
    assert counters(redis) == (5, 0)


@pytest.mark.parametrize("lease", [0.5, -1, 10**6, "15", None])
def test_a_bad_lease_is_refused(app, lease):
    with pytest.raises(UsageError, match="lease must be"):
        Worker(app, lease=lease)


@pytest.mark.long
def test_reports_and_many_queues_do_not_delay_renewals_on_a_slow_link(remote, proxy, client, redis):
    started, queues = [], [f"q{n}" for n in range(50)]

    @remote.handler("t")
    def reports(task):
        started.append(task)
        current().write_result(b"x" * 100_000)
        while not go_on.wait(0.2):
            current().progress(len(started))

    go_on = threading.Event()
    tasks = [client.enqueue(Task("t"), queue=queue) for queue in queues * 2]
    with serving(remote, queues=queues, concurrency=100, lease=2):
        try:
            wait_for(lambda: len(started) == 100, "all to start")
            proxy.delay = 0.1
            stays_leased(redis, tasks[-1], 2.5)
            assert min(seconds_left(redis, task) for task in tasks) > 0
            wait_for(lambda: all(task.info().progress for task in tasks), "all progress")
        finally:
            proxy.delay = 0
            go_on.set()
    assert len(started) == 100


def test_a_result_is_not_sent_again_with_each_progress(app, client, redis):
    @app.handler("t")
    def reports(task):
        current().write_result(b"x" * 1_000_000)
        handle = client.handle(current().id)
        for done in range(1, 5):
            current().progress(done)
            wait_for(lambda done=done: (now := handle.info().progress) and now.done == done, "the progress")
        assert len(handle.info().result) == 1_000_000

    client.enqueue(Task("t"))
    before = redis.info("stats")["total_net_input_bytes"]
    burst(app)
    assert counters(redis) == (1, 0)
    assert redis.info("stats")["total_net_input_bytes"] - before < 2_000_000


@pytest.mark.long
def test_a_frozen_shard_does_not_delay_renewals_on_another(tmp_path):
    with ClusterSet(tmp_path, "cluster-require-full-coverage no", shards=2, node_timeout=60000) as cluster:
        (slow, behind), (healthy, ahead) = {cluster.primary(name): name for name in "abcd"}.items()
        app, started = App(cluster.url), []
        app.handler("t")(lambda task: (started.append(task), go_on.wait(30)))
        with app.client, serving(app, queues=[behind, ahead], lease=2), gate() as go_on:
            app.client.enqueue(Task("t"), queue=behind)
            task = app.client.enqueue(Task("t"), queue=ahead)
            wait_for(lambda: len(started) == 2, "both to start")
            slow.freeze()
            try:
                stays_leased(healthy.client(), task, 2.5)
            finally:
                slow.thaw()


@each_kind
def test_a_partition_stops_keys_and_permits_before_their_leases_end(remote, proxy, client, redis, kind):
    left, ends = {}, threading.Event()

    def is_over():
        if current().cancelled:
            left.setdefault(current().type, seconds_left(redis, current()))
        return ends.is_set() or current().type in left

    @remote.middleware
    def noting(task):
        try:
            yield
        finally:
            is_over()

    limits = {"plain": None, "key": None, "permit": Limit("one", concurrent=1)}
    started = [handle_until(remote, kind, type, is_over, limit=limit) for type, limit in limits.items()]
    tasks = [Task("plain"), Task("key", unique=Unique.serial()), Task("permit")]
    tasks = [client.enqueue(task, retention=60) for task in tasks]
    with serving(remote, lease=1):
        assert all(event.wait(30) for event in started)
        with proxy.partitioned():
            wait_for(lambda: len(left) == 2, "the two to stop")
            assert (left.keys(), min(left.values()) > 0) == ({"key", "permit"}, True)
            ends.set()
        assert [reaches(task, "completed").retried for task in tasks[1:]] == [0, 0]


@pytest.mark.long
def test_an_outage_of_two_leases_interrupts_nothing(remote, proxy, client, redis, caplog):
    over = threading.Event()
    started = handle_until(remote, "async def", "t", over.is_set)
    task = client.enqueue(Task("t"), unique=True)
    with serving(remote, lease=1.5):
        assert started.wait(30)
        with proxy.partitioned():
            time.sleep(3)
        stays_leased(redis, task, 4)
        over.set()
    assert counters(redis) == (1, 0)
    assert not [line for line in logged(caplog) if "stopping" in line]


def test_a_claim_whose_reply_was_lost_keeps_its_lease_and_its_fence(remote, proxy, client, redis):
    seen = []
    remote.handler("t", limit=Limit("one", concurrent=1))(
        lambda task: seen.append(
            (current().is_exclusive, seconds_left(redis, current()) > 40, current().fence)
        )
    )
    client.enqueue(Task("t"))
    redis.script_load(Script("exchange").source)
    proxy.drop_next_reply(Script("exchange").sha)
    burst(remote)
    assert (proxy.dropped, counters(redis)) == (1, (1, 0))
    assert seen == [(True, True, int(redis.get("asynq:{default}:fence")))]


def test_the_fence_rises_across_attempts_and_tasks_of_a_key_even_if_its_record_is_lost(client, redis):
    hand, fences = Hand(client.store), []
    for _ in range(2):
        client.enqueue(Task("t"), unique=True)
        fences += [hand.claim()[0].fence]
        hand.crash()
        (attempt,) = hand.claim()
        fences += [attempt.fence]
        hand.settle(attempt)
        assert redis.ttl("asynq:{default}:fence") > 0
        redis.delete("asynq:{default}:fence")
    assert fences == sorted(set(fences))


def test_a_plain_tasks_fence_is_the_time_of_its_claim(client, hand):
    client.enqueue(Task("t"))
    before = time.time()
    (first,) = hand.claim()
    hand.settle(first, "requeue")
    assert before * 1e6 < first.fence < hand.claim()[0].fence < time.time() * 1e6


def test_a_last_try_that_was_claimed_for_a_worker_already_gone_is_not_spent(app, client, hand, advance):
    ran = []
    app.handler("t")(ran.append)
    task = client.enqueue(Task("t"), max_retry=0, retention=60)
    client.store.run(exchange(client.store, "default", "gone", [], 1, wait=1))
    advance(16)
    burst(app)
    assert (len(ran), task.info().state, task.info().retried) == (1, "completed", 0)


def test_a_last_try_that_has_begun_is_never_run_again(app, client, redis):
    over = threading.Event()
    started = handle_until(app, "def", "t", over.is_set)
    with serving(app) as worker:
        wait_for(lambda: redis.info("clients")["blocked_clients"], "the worker to block")
        task = client.enqueue(Task("t"), max_retry=0)
        assert started.wait(30)
        # The worker is alive, so it may renew the lease between its end and its recovery.
        worker.quiet()
        wait_for(lambda: Hand(client.store, worker=worker.config.id).crash().leases, "the recovery")
        assert task.info().state == "archived"
        over.set()
