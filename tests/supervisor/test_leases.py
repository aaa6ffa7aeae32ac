"""Recovery, and what a worker costs while it waits."""

import time

import pytest

from soloq import App, StoreUnavailableError, Task
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.connection.operation import ConnectionLost, Sleep
from soloq.store.constants import LEASE_SECONDS, MAX_BATCH
from soloq.store.operations import leases
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.store import Store
from soloq.worker.maintenance.recovery_delay import RecoveryDelay
from tests.support.servers import ClusterSet, wait_for
from tests.support.workers import Hand, serving


def end_leases(hand, **how):
    return hand.store.run(leases.by_owner(hand.store, "default", hand.worker, ends=True, **how))


def test_all_leases_of_one_worker_are_found_in_steps_and_no_others(client, hand):
    client.enqueue_many(Task("t") for _ in range(MAX_BATCH + 101))
    mine = hand.claim() + hand.claim(100)
    (other,) = Hand(client.store, worker="hand2").claim()
    assert {lease.raw_id for lease in end_leases(hand)} == {attempt.raw_id for attempt in mine}
    while client.store.run(leases.recover(client.store, "default")).leases:
        pass
    assert client.handle(other.id).info().state == "active"
    assert len(hand.claim() + hand.claim()) == len(mine)


def test_during_a_grace_only_leases_that_a_supervisor_ended_are_recovered(client, hand, advance):
    ended, expired = client.enqueue(Task("a")), client.enqueue(Task("b"))
    hand.claim(1)
    Hand(client.store, worker="slow").claim(1)
    advance(16)
    end_leases(hand, cause="out of memory")
    assert client.store.run(leases.recover(client.store, "default", only_ended=True)).leases == 1
    assert (ended.info().state, ended.info().last_error) == ("pending", "out of memory")
    assert expired.info().state == "active"


def test_a_verdict_binds_only_the_attempt_that_it_was_given_on(client, hand, advance):
    task = client.enqueue(Task("t"))
    (attempt,) = hand.claim()
    end_leases(hand, outcomes={attempt.raw_id: AttemptOutcome("archive", error="stuck")})
    assert hand.settle(attempt, "requeue")
    hand.claim()
    advance(16)
    client.store.run(leases.recover(client.store, "default"))
    assert (task.info().state, task.info().last_error) == ("pending", "asynq: task lease expired")


def test_a_new_worker_lets_others_renew_before_it_recovers_their_tasks(app, client, hand, advance):
    ran = []
    app.handler("*")(lambda task: ran.append((task.type, time.monotonic())))
    client.enqueue(Task("abandoned"))
    hand.claim()
    advance(16)
    began = time.monotonic()
    with serving(app):
        wait_for(lambda: ran, "the recovery")
    assert ran[0][1] - began > LEASE_SECONDS / 6


def test_a_renewal_gives_up_on_a_dead_server_long_before_the_time_limit():
    store = Store("unix:///nowhere", redis_timeout=3600)
    steps, slept = fail_fast(store, leases.with_leases(store, ["default"], patient=True)), 0
    step = next(steps)
    with pytest.raises(StoreUnavailableError, match="refused"):
        while True:
            assert isinstance(step, Sleep) or step.timeout <= 2
            slept += step.seconds if isinstance(step, Sleep) else 0
            step = (
                steps.send(None)
                if isinstance(step, Sleep)
                else steps.throw(ConnectionLost("refused", sent=False))
            )
    assert slept < 0.5


def test_a_thousand_idle_queues_cost_few_connections_and_no_scripts(app, client, redis):
    ran = []
    app.handler("t")(ran.append)
    before = len(redis.client_list())
    redis.config_resetstat()
    with serving(app, queues=[f"q{n}" for n in range(1000)]):
        wait_for(lambda: redis.pubsub_numsub("asynq:{q999}:ready")[0][1], "the worker to listen")
        wait_for(lambda: redis.info("commandstats")["cmdstat_exists"]["calls"] >= 3000, "sweeps")
        assert redis.info("commandstats")["cmdstat_evalsha"]["calls"] < 100
        assert len(redis.client_list()) - before < 20
        client.enqueue(Task("t"), queue="q999")
        wait_for(lambda: ran, "the task to run")


@pytest.mark.long
def test_a_shard_that_is_down_holds_up_no_queue_on_the_others(tmp_path):
    with ClusterSet(tmp_path, "cluster-require-full-coverage no", shards=2, node_timeout=600) as cluster:
        names = {cluster.primary(name): name for name in "abcd"}
        (doomed, lost), (_, healthy) = names.items()
        app, ran = App(cluster.url, redis_timeout=3600), []
        app.handler("t")(ran.append)
        with app.client, serving(app, queues=[lost, healthy], shutdown_timeout=0) as worker:
            app.client.enqueue(Task("t"), queue=healthy)
            app.client.enqueue(Task("t"), queue=lost, delay=600)
            wait_for(lambda: ran, "a first task")
            doomed.kill()
            app.client.enqueue(Task("t"), queue=healthy, delay=1.5)
            try:
                wait_for(lambda: len(ran) == 2, "a delayed task on the healthy shard")
                assert worker.thread.is_alive()
            finally:
                doomed.start()


def test_a_grace_follows_every_gap_in_contact_but_cannot_put_recovery_off_for_ever(monkeypatch):
    now = 100.0
    monkeypatch.setattr("soloq.worker.maintenance.recovery_delay.monotonic", lambda: now)
    grace, waits = RecoveryDelay(), []
    for step in [1, 1, 1, 20, 1, 4, *[6] * 16]:
        now += step
        grace.in_contact(expected_after=1)
        waits.append(grace.defer())
    assert waits == [2, 1, 0, 5, 4, 0, *[5] * 15, 0]


def test_a_grace_lasts_its_whole_time_however_often_a_busy_queue_asks(monkeypatch):
    now = 100.0
    monkeypatch.setattr("soloq.worker.maintenance.recovery_delay.monotonic", lambda: now)
    grace, waits = RecoveryDelay(), []
    for step in [20, *[1 / 64] * 320]:
        now += step
        grace.in_contact(expected_after=1)
        waits.append(grace.defer())
    assert waits == [5 - count / 64 for count in range(321)]
