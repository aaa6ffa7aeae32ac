"""Crashes, resends and failovers that lose one queue's writes."""

import pytest

from soloq import StoreUnavailableError, flow
from soloq.features.workflows import jobs as run_jobs
from soloq.features.workflows import step_delivery
from soloq.features.workflows import store as steps
from soloq.store.operations import leases, tasks
from tests.support.workers import Hand, burst


@pytest.fixture
def fan_out(app, where, ran):
    @app.task(queue=where)
    async def step(n: int) -> int:
        ran.append(n)
        return n

    @app.workflow(retention=600)
    async def run(size: int) -> int:
        return sum(await flow.all(step.run(n) for n in range(size)))

    return run


def fail_once(monkeypatch, name, at_call, *, after, do=None):
    """The operation's `at_call`-th call meets an outage or `do`, before or after it has taken effect."""
    real, calls = getattr(steps, name), []

    def failing(*arguments, **options):
        calls.append(1)
        if len(calls) != at_call:
            return (yield from real(*arguments, **options))
        if after:
            yield from real(*arguments, **options)
        if do:
            yield from do()
        raise StoreUnavailableError("Redis is down.")

    monkeypatch.setattr(steps, name, failing)


@pytest.mark.parametrize("after", [False, True])
def test_the_rest_of_a_fan_out_is_created_after_its_worker_dies(
    app, fan_out, where, ran, monkeypatch, after, leftovers
):
    store = app.client.store

    def die():
        worker = yield from store.command("HGET", store.queue_key("default", f"t:{handle.id}"), "owner")
        # The worker is not really dead, and may renew the lease in between.
        while (yield from store.command("ZSCORE", store.queue_key("default", "lease"), handle.id)):
            yield from leases.by_owner(store, "default", worker.decode().rpartition(":")[0], ends=True)
            yield from leases.recover(store, "default")

    fail_once(monkeypatch, "record" if where == "default" else "attach", 2, after=after, do=die)
    handle = fan_out.enqueue(600)
    burst(app, concurrency=1, max_tasks=1)
    assert 0 < len(handle.steps()) < 600
    burst(app, concurrency=100)
    assert (handle.result(0), sorted(ran), leftovers()) == (sum(range(600)), list(range(600)), [])


def test_an_outage_while_steps_are_created_costs_the_run_nothing(fan_out, ran, kit, drain, monkeypatch):
    fail_once(monkeypatch, "record", 1, after=True)
    handle = fan_out.enqueue(5)
    drain()
    kit.advance(2)
    drain()
    assert (handle.result(0), handle.info().retried, sorted(ran)) == (10, 0, [0, 1, 2, 3, 4])


def test_a_step_whose_process_is_killed_is_recovered_and_its_late_end_changes_nothing(
    app, fan_out, where, ran, drain
):
    handle, hand = fan_out.enqueue(2), Hand(app.client.store, where)
    burst(app, concurrency=1, max_tasks=1)
    zombies = hand.claim()
    hand.crash()
    drain()
    assert [hand.settle(zombie) for zombie in zombies] == [False, False]
    assert (handle.result(0), sorted(ran), drain()) == (1, [0, 1], 0)


@pytest.mark.parametrize("where", ["other"])
def test_a_worker_that_was_frozen_does_not_start_steps_again_that_have_ended_since(
    app, fan_out, ran, kit, drain, monkeypatch, leftovers
):
    real, frozen = steps.attach, []

    def freeze(*arguments):
        frozen.append(arguments)
        monkeypatch.setattr(steps, "attach", real)
        raise StoreUnavailableError("Redis is down.")

    monkeypatch.setattr(steps, "attach", freeze)
    handle = fan_out.enqueue(3)
    drain()
    kit.advance(2)
    drain()
    assert handle.result(0) == 3
    app.client.store.run(real(*frozen[0]))
    assert (drain(), sorted(ran), leftovers()) == (0, [0, 1, 2], [])


@pytest.mark.parametrize("where", ["other"])
def test_a_second_delivery_changes_nothing(app, fan_out, drain, monkeypatch):
    real = step_delivery.deliver

    def twice(store, queue, outcomes):
        for outcome in outcomes:
            yield from real(store, queue, [outcome, outcome])

    monkeypatch.setattr(step_delivery, "deliver", twice)
    handle = fan_out.enqueue(4)
    assert (drain(), handle.result(0)) == (6, 6)


@pytest.mark.parametrize("where", ["other"])
def test_a_run_checks_its_waits_and_attaches_only_what_a_failover_lost(app, fan_out, redis, ran, drain, kit):
    handle = fan_out.enqueue(3)
    drain(queues=["default"])
    lost = handle.steps()[1].task_id
    redis.delete(f"asynq:{{other}}:t:{lost}")
    redis.lrem("asynq:{other}:pending", 0, lost)
    redis.hdel("asynq:{other}:watches", lost)
    kit.advance(31)
    assert drain(queues=["default"]) == 1
    drain()
    assert (handle.result(0), sorted(ran)) == (3, [0, 1, 2])


@pytest.mark.parametrize("where", ["other"])
def test_a_lost_wake_up_is_made_good_by_the_next_check(app, fan_out, redis, ran, drain, kit):
    handle = fan_out.enqueue(1)
    drain(queues=["default"])
    drain(queues=["other"])
    assert redis.delete("asynq:{other}:outbox:default") == 1
    assert drain() == 0
    kit.advance(31)
    drain()
    assert (handle.result(0), ran) == (0, [0, 0])


@pytest.mark.parametrize("where", ["other"])
def test_a_cancel_while_steps_are_being_attached_still_reaches_them(
    app, fan_out, ran, drain, monkeypatch, leftovers
):
    real = steps.attach

    def late(store, *arguments):
        yield from tasks.cancel(store, "default", handle.id)
        jobs, _ = yield from run_jobs.take(store, "default", [], [], at_once=True)
        yield from run_jobs.take(store, "default", list(jobs), [], at_once=True)
        return (yield from real(store, *arguments))

    monkeypatch.setattr(steps, "attach", late)
    for size in 2, 300:
        handle = fan_out.enqueue(size)
        drain(queues=["default"])
        drain()
        assert (handle.info().state, ran, leftovers()) == ("archived", [], [])
