"""Redis's clock steps, for real, while workers run and die."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from soloq import App, Client, Limit, OutcomeUnknownError, StoreUnavailableError, Task, current
from soloq.features.limits import store as limits
from soloq.store.connection.session import Sender
from soloq.store.constants import GRANTED, LOCAL_WAIT_IF_FIRST
from soloq.store.operations import leases, maintenance
from soloq.store.operations.exchange import exchange
from soloq.worker.maintenance import recovery_delay
from soloq.worker.maintenance.clock_watch import ClockReading, ClockWatch
from tests.support import audit
from tests.support.clock import server_clock
from tests.support.handlers import gate, logged
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer, wait_for
from tests.support.workers import Hand, burst, serving

LEASES, CLOCK = "asynq:{default}:lease", "asynq:{default}:clock"


@pytest.fixture
def stepped(tmp_path):
    with server_clock(tmp_path) as clock, RedisServer(tmp_path) as server:
        clock.server, clock.redis, clock.app = server, server.client(), App(server.url)
        with clock.app.client:
            yield clock
        assert audit.problems(clock.redis) == []


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(recovery_delay, "_AT_START", 0)


def claim_and_die(store, lease):
    store.run(exchange(store, "default", "dead", [], 10, lease=lease))


def lead_now(stepped, behind=0):
    """What a worker on this machine would store. With `behind`, one elsewhere with a clock that is ahead."""
    seconds, microseconds = stepped.redis.time()
    lead = ClockReading(seconds + microseconds / 1e6, 0, time.monotonic()).lead()
    return lead._replace(over_wall=lead.over_wall - behind, boot_id="elsewhere") if behind else lead


def realignments(caplog):
    return sum("clock jumped" in line for line in logged(caplog))


@pytest.mark.usefixtures("no_grace")
@pytest.mark.parametrize("steps", [[30], [3600, -3600]], ids=str)
def test_a_step_takes_no_task_or_permit_even_from_a_worker_that_cannot_renew_just_then(
    stepped, caplog, steps
):
    runs = []

    def handler(task):
        runs.append(task.payload)
        go_on.wait(30)

    with Proxy(stepped.server.port) as proxy:
        holder, other = App(proxy.url), stepped.app
        for app in holder, other:
            app.handler("t")(handler)
            app.handler("limited", limit=Limit("one", concurrent=1))(handler)
        tasks = [Task("t", b"plain"), Task("t", b"key", unique=True), Task("limited", b"permit")]
        tasks = other.client.enqueue_many(tasks)
        with holder.client, serving(holder), gate() as go_on:
            wait_for(lambda: len(runs) == 3, "all to start")
            waiter = other.client.enqueue(Task("limited", b"waiter"))
            wait_for(lambda: waiter.info().state == "scheduled", "the limit to turn it back")
            with serving(other) as worker, proxy.partitioned():
                wait_for(lambda: worker.engine.exchanger.allowance, "the first poll")
                for count, step in enumerate(steps, 1):
                    stepped.step(step)
                    wait_for(lambda count=count: realignments(caplog) >= count, "the step to be noticed")
                time.sleep(0.3)
                assert [(task.info().state, task.info().retried) for task in tasks] == [("active", 0)] * 3
                assert len(runs) == 3


@pytest.mark.usefixtures("no_grace")
@pytest.mark.parametrize(("before", "after"), [(0, 30), (0, 3600), (3600, -3600)])
def test_a_dead_workers_task_is_recovered_neither_early_nor_late(stepped, before, after):
    app, ran = stepped.app, []
    app.handler("t")(lambda task: ran.append(time.monotonic()))
    stepped.step(before)
    app.client.enqueue(Task("t"))
    died_at = time.monotonic()
    claim_and_die(app.client.store, lease=1)
    with serving(app) as worker:
        wait_for(lambda: worker.engine.exchanger.allowance, "the first poll")
        stepped.step(after)
        wait_for(lambda: ran, "the recovery")
    assert ran[0] - died_at >= 1


@pytest.mark.parametrize("step", [30, 3600])
@pytest.mark.parametrize("host_steps_too", [False, True] if sys.platform == "linux" else [False])
def test_a_worker_that_starts_after_a_step_forward_ends_no_lease_early(
    stepped, no_grace, step, host_steps_too
):
    app, store, ran = stepped.app, stepped.app.client.store, []
    app.handler("t")(lambda task: ran.append(time.monotonic()))
    app.client.enqueue(Task("t"), unique=True)
    cut_off_at = time.monotonic()
    claim_and_die(store, lease=0.3)
    lead = lead_now(stepped)
    # To a later worker, a step of its own wall clock looks as if the earlier lead had been that much greater.
    store.run(maintenance.forward(store, "default", lead._replace(over_wall=step if host_steps_too else 0)))
    stepped.step(step)
    with serving(app):
        wait_for(lambda: ran, "the recovery")
    assert ran[0] - cut_off_at >= 0.9


def test_workers_that_start_on_a_host_with_a_slow_clock_put_off_a_recovery_only_once(stepped, caplog):
    app, store, ends = stepped.app, stepped.app.client.store, []
    task = app.client.enqueue(Task("t"))
    claim_and_die(store, lease=600)
    stepped.step(300)
    for count in 1, 2:
        # As a worker on another host, whose clock is 10 s ahead of this one's, would note.
        store.run(maintenance.forward(store, "default", lead_now(stepped, behind=10)))
        with serving(app):
            wait_for(lambda count=count: realignments(caplog) == count, "the step to be suspected")
            wait_for(lambda: stepped.redis.hexists(CLOCK, "suspected"), "the leases to move")
        ends.append(stepped.redis.zscore(LEASES, task.id))
    assert ends[0] == ends[1]


def test_a_worker_that_starts_after_a_step_back_recovers_tasks_and_permits(stepped, no_grace):
    app, store, ran = stepped.app, stepped.app.client.store, []
    limit = Limit("one", concurrent=1, rate=1, per=0.5)
    app.handler("t", limit=limit)(ran.append)
    stepped.step(3600)
    task = app.client.enqueue(Task("t"))
    token = float(store.run(exchange(store, "default", "dead", [], 1, lease=1)).token)
    permit = limits.permit_for("", "default", task.id, "dead", token)
    request = limits.PermitRequest.to(limit)
    request.acquire.append(permit)
    assert store.run(limits.send(store, limit.name, request)).places == [GRANTED]
    stepped.step(-3600)
    with serving(app):
        wait_for(lambda: ran, "the recovery")


@pytest.mark.parametrize("step", [10, 30, 3600, -3600])
def test_leases_move_once_however_many_workers_notice(stepped, step):
    client = stepped.app.client
    client.enqueue_many([Task("t"), Task("t", unique=True)])
    claim_and_die(client.store, lease=15)
    stepped.step(20)
    before = [score for _, score in stepped.redis.zrange(LEASES, 0, -1, withscores=True)]
    stepped.step(step)
    for _ in range(3):
        client.store.run(leases.realign(client.store, "default", leases.ClockStep(step, step, moved=0)))
    after = [score - step for _, score in stepped.redis.zrange(LEASES, 0, -1, withscores=True)]
    assert after == pytest.approx(before, abs=0.01)


def test_a_burst_that_starts_just_after_a_step_lets_others_renew(stepped, monkeypatch):
    monkeypatch.setattr(recovery_delay, "_AT_START", 1)
    app, runs = stepped.app, []
    app.handler("t")(lambda task: runs.append(task) or len(runs) > 1 or go_on.wait(30))
    app.client.enqueue(Task("t"))
    with serving(app, lease=3) as holder, gate() as go_on:
        wait_for(lambda: runs, "the start")
        holder.quiet()
        stepped.step(30)
        burst(app)
    assert len(runs) == 1


def test_a_step_ends_no_lease_of_a_go_server(stepped):
    client = stepped.app.client
    task = client.enqueue(Task("t"))
    claim_and_die(client.store, lease=15)
    stepped.redis.zadd(LEASES, {task.id: int(time.time()) + 30})
    stepped.step(3600)
    assert client.store.run(leases.recover(client.store, "default")).leases == 0


def test_the_fence_rises_through_steps(stepped):
    app, fences = stepped.app, []
    app.handler("t")(lambda task: fences.append(current().fence))
    with serving(app):
        for step in 0, 3600, -3600, -3600, 0:
            stepped.step(step)
            app.client.enqueue(Task("t", b"%d" % len(fences)), unique=True, retention=10**5).result(30)
    assert (len(fences), fences) == (5, sorted(set(fences)))


def test_the_fence_rises_through_a_failover_to_a_replica_whose_clock_is_behind(stepped, server, redis):
    fences = []

    def run_one(client):
        client.enqueue(Task("t"), unique=True)
        (attempt,) = Hand(client.store).claim()
        Hand(client.store).settle(attempt)
        fences.append(attempt.fence)

    stepped.step(3600)
    redis.replicaof(stepped.server.host, stepped.server.port)
    try:
        run_one(stepped.app.client)
        wait_for(lambda: redis.get("asynq:{default}:processed"), "the replica")
    finally:
        redis.replicaof("NO", "ONE")
    with App(server.url).client as promoted:
        run_one(promoted)
    assert fences[1] > fences[0]


def test_a_worker_that_missed_two_steps_applies_the_second_though_another_applied_the_first(stepped):
    store = stepped.app.client.store
    stepped.app.client.enqueue(Task("t", unique=True))
    claim_and_die(store, lease=15)
    ((_, before),) = stepped.redis.zrange(LEASES, 0, -1, withscores=True)

    stepped.step(30)
    store.run(leases.realign(store, "default", leases.ClockStep(30, 30, moved=0)))
    stepped.step(30)
    store.run(leases.realign(store, "default", leases.ClockStep(60, 60, moved=0)))

    ((_, after),) = stepped.redis.zrange(LEASES, 0, -1, withscores=True)
    assert after == pytest.approx(before + 60, abs=0.01)


def lease_left(stepped):
    ((_, end),) = stepped.redis.zrange(LEASES, 0, -1, withscores=True)
    return end - stepped.redis.time()[0]


def test_a_step_is_not_lost_with_a_worker_that_saw_it_and_died(stepped, caplog):
    store = stepped.app.client.store
    stepped.app.client.enqueue(Task("t"))
    claim_and_die(store, lease=600)
    lead = lead_now(stepped)
    store.run(maintenance.forward(store, "default", lead))
    stepped.step(3600)
    store.run(maintenance.forward(store, "default", lead))

    with serving(stepped.app):
        wait_for(lambda: lease_left(stepped) > 500, "the lease to move")


def test_a_new_worker_that_sees_a_step_also_applies_one_from_before_its_start():
    now = time.monotonic()
    watch = ClockWatch(ClockReading(time.time() + 30, now, now))

    step = watch.step_before(ClockReading(time.time() + 60, now, now, moved=0), leases.ClockLead(0, 0, ""))

    assert step.least == pytest.approx(60, abs=5)


def test_a_step_is_applied_later_if_moving_the_leases_fails(stepped, monkeypatch):
    app, failures, realign = stepped.app, [StoreUnavailableError("cut off")], leases.realign

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return realign(*arguments)

    monkeypatch.setattr(leases, "realign", fail_once)
    app.client.enqueue(Task("t"))
    claim_and_die(app.client.store, lease=600)
    with serving(app):
        wait_for(lambda: stepped.redis.exists(CLOCK), "the first look")
        stepped.step(3600)
        wait_for(lambda: not failures and lease_left(stepped) > 500, "the lease to move")


def test_an_enqueue_is_not_stored_again_after_the_clock_has_leapt_past_its_receipt_and_back(stepped):
    store, pending = stepped.app.client.store, "asynq:{default}:pending"
    with Proxy(stepped.server.port) as proxy, Client(proxy.url) as client, ThreadPoolExecutor() as pool:
        client.enqueue(Task("t"))
        proxy.drop_next_reply(b"EVALSHA", cut=False)
        sending = pool.submit(client.enqueue, Task("t"))
        wait_for(lambda: stepped.redis.llen(pending) == 2, "the first copy")
        (receipt,) = stepped.redis.keys("*:receipt:*")
        stepped.step(3600)
        wait_for(lambda: not stepped.redis.exists(receipt), "the receipt to end")
        store.run(leases.realign(store, "default", leases.ClockStep(3600, 3600, moved=0)))
        stepped.step(-3600)
        proxy.cut()
        with pytest.raises(OutcomeUnknownError):
            sending.result()
        client.enqueue(Task("t"))
    assert stepped.redis.llen(pending) == 3


def permit_is_free(store, limit):
    request = limits.PermitRequest.to(limit)
    for permit in store.run(
        limits.wake_and_check(store, store.run(limits.send(store, limit.name, request)).permits_to_check)
    ):
        request.add_unused(permit)
    request.acquire.append(limits.permit_for("", "other", "next", "w", 1.5))
    request.local_wait.append(LOCAL_WAIT_IF_FIRST)
    return store.run(limits.send(store, limit.name, request)).places == [GRANTED]


@pytest.mark.parametrize("step", [90, 11_000, 3_000_000])
def test_a_step_frees_no_permit_early_for_a_worker_of_another_queue(stepped, step):
    store, limit = stepped.app.client.store, Limit("one", concurrent=1)
    task = stepped.app.client.enqueue(Task("t"))
    token = float(
        store.run(exchange(store, "default", "cut off", [], 1, limited_types=["t"])).exclusive_token
    )
    request = limits.PermitRequest.to(limit)
    request.acquire.append(limits.permit_for("", "default", task.id, "cut off", token))
    assert store.run(limits.send(store, limit.name, request)).places == [GRANTED]

    for seconds in step, 20, 20:
        stepped.step(seconds)
        assert not permit_is_free(store, limit)
    stepped.step(20)
    assert permit_is_free(store, limit)


def test_a_claim_that_is_sent_again_keeps_its_fence(client):
    store, sender = client.store, Sender()
    client.enqueue(Task("t"))
    sender.number += 1

    first, again = (store.run(exchange(store, "default", "w", [], 1, sender=sender)) for _ in range(2))

    assert (again.ids, again.fence) == (first.ids, first.fence)
