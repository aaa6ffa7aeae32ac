"""Several limits on one task, costs, numbers by value, pauses and fair turns, through real workers."""

import asyncio
from collections import Counter

import pytest

from soloq import App, Limit, Snooze, Task, UsageError
from soloq.features.limits import store as limits
from tests.features.limits.test_limits import Gauge, recorder
from tests.support.periodic import tasks
from tests.support.servers import wait_for
from tests.support.workers import burst, serving

TENANT = Limit("tenant", concurrent=2, by="tenant")
PROVIDER = Limit("provider", concurrent=3)


def caller(app, limit, name="call", **options):
    ran = []

    @app.task(name=name, limit=limit, **options)
    async def call(tenant: str = "", n: int = 0):
        ran.append((tenant, n))

    return call, ran


def test_limits_listed_in_any_order_all_hold_and_nothing_is_left(new_app, redis):
    gauge, other = Gauge(), Limit("other", concurrent=2)
    sets = [TENANT, PROVIDER], [other, PROVIDER, TENANT], [PROVIDER, other], [TENANT], [PROVIDER]

    def declare(app, n, limits):
        @app.task(name=f"t{n}", limit=limits)
        async def call(tenant: str):
            with gauge(n, *(tenant if limit is TENANT else limit.name for limit in limits)):
                await asyncio.sleep(0.002)

        return call

    first, second = new_app(), new_app()
    for app in first, second:
        calls = [declare(app, n, limits) for n, limits in enumerate(sets)]
    with serving(first), serving(second):
        app.client.enqueue_many(calls[n % 5].task("abc"[n % 3]) for n in range(150))
        wait_for(lambda: len(gauge.done) == 150, "all tasks", timeout=20)
    assert gauge.most["provider"] <= 3 and max(gauge.most[key] for key in ("other", *"abc")) == 2
    assert [
        key for key in redis.keys("asynq:limit:*") if b":receipt:" not in key and b":late:" not in key
    ] == []


def test_a_task_is_not_back_in_its_queue_before_its_first_limit_knows_that_it_stands_aside(app, monkeypatch):
    provider, states, send = Limit("provider", rate=1, per=999), [], limits.send

    def slow_to_give_back(store, name, request):
        if request.give_back:
            for _ in range(20):
                yield from store.command("PING", "")
            states.append((yield from store.command("HGET", f"asynq:{{default}}:t:{task.id}", "state")))
        return (yield from send(store, name, request))

    @app.task(limit=[TENANT, provider])
    async def call(tenant: str): ...

    monkeypatch.setattr(limits, "send", slow_to_give_back)
    call.enqueue("a")
    burst(app)
    task = call.enqueue("a")
    burst(app)
    assert (states, task.info().waits_for) == ([b"active"], "limit")


def test_a_task_that_waits_for_one_limit_leaves_its_other_limits_to_other_tasks(app, advance):
    tenant, provider = (
        Limit("tenant", concurrent=1, rate=3, per=999, by="tenant"),
        Limit("api", rate=1, per=60),
    )
    (both, ran_both), (alone, ran_alone) = caller(app, [provider, tenant]), caller(app, tenant, "alone")
    app.client.enqueue_many(both.task("a", n) for n in range(50))
    burst(app)
    alone.enqueue("a")
    burst(app)
    assert (ran_both, ran_alone) == ([("a", 0)], [("a", 0)])
    advance(60)
    burst(app)
    assert ran_both == [("a", 0), ("a", 1)]
    assert [(each.name, each.waiting) for each in app.inspector.limits()] == [("api", 0), ("tenant", 48)]


def test_a_backlog_is_not_claimed_again_and_again_between_two_limits(app):
    call, ran = caller(app, [TENANT, Limit("provider", concurrent=1)])
    app.client.enqueue_many(call.task("ab"[n % 2], n) for n in range(200))
    with serving(app) as worker:
        wait_for(lambda: len(ran) == 200, "all tasks")
        assert worker.engine.exchanger.claimed <= 4 * 200


def test_a_task_with_two_limits_gets_through_while_others_keep_both_full(app):
    left, right = Limit("left", concurrent=1), Limit("right", concurrent=1)
    both, ran = caller(app, [left, right])
    done = Counter()
    for limit, seconds in (left, 0.007), (right, 0.011):

        @app.handler(limit.name, limit=limit)
        async def keep_full(task, seconds=seconds):
            await asyncio.sleep(seconds)
            done[task.type] += 1
            if not ran and done.total() < 200:
                await app.client.aenqueue(task)

    app.client.enqueue_many([Task("left"), Task("right")] * 3)
    with serving(app):
        both.enqueue()
        wait_for(lambda: ran, "the task with two limits")
        assert done.total() < 200


def test_a_cancelled_task_that_waited_for_a_further_limit_does_not_hold_up_its_tenant(app, advance):
    call, ran = caller(app, [Limit("tenant", concurrent=1, by="tenant"), Limit("api", rate=1, per=60)])
    handles = app.client.enqueue_many(call.task("a", n) for n in range(3))
    burst(app)
    handles[1].cancel()
    advance(60)
    burst(app)
    assert ran == [("a", 0), ("a", 2)]


@pytest.mark.parametrize("cost", ["n", lambda n: n - 0.5], ids=["parameter", "function"])
def test_costs_add_up_to_the_rate_and_small_ones_do_not_pass_a_large_one(app, advance, cost):
    record, ran = recorder(app, limit=Limit("tokens", rate=100, per=60, cost=cost))
    app.client.enqueue_many(map(record.task, [30, 40, 90, 5, 5, 1]))
    burst(app)
    assert (ran, app.inspector.limit("tokens").rate_used) == ([30, 40], 70)
    for expected in [5, 5, 90], [1]:
        ran.clear()
        advance(60)
        burst(app)
        assert sorted(ran) == expected


@pytest.mark.parametrize(
    ("cost", "hint"), [(101, "more than the whole rate"), (-1, "from 0 up"), ("9", "from 0 up")]
)
def test_a_task_with_an_impossible_cost_is_archived_and_holds_up_nothing(app, cost, hint):
    ran = []
    app.handler("raw", limit=[Limit("tokens", rate=100, cost="n"), PROVIDER])(lambda task: ran.append(task))
    app.client.enqueue_many([Task.json("raw", {"n": cost}), Task.json("raw", {"n": 100})])
    burst(app)
    (task,) = tasks(app, "archived")
    assert hint in task.last_error and len(ran) == 1


def test_a_cost_above_a_rate_that_an_operator_lowered_takes_a_whole_period(app, advance):
    record, ran = recorder(app, limit=Limit("tokens", rate=100, per=60, cost="n"))
    burst(app)
    app.inspector.set_limit("tokens", rate=10)
    app.client.enqueue_many(map(record.task, [50, 1]))
    burst(app)
    assert ran == [50]
    advance(60)
    burst(app)
    assert ran == [50, 1]


@pytest.mark.parametrize("plans", [{"big": {"rate": 3}}, {"big": {"rate": 3}}.get], ids=["dict", "function"])
def test_the_most_specific_number_applies(app, advance, plans):
    call, ran = caller(app, Limit("plan", rate=1, per=60, by="tenant", by_value=plans))
    app.client.enqueue_many(call.task(tenant) for tenant in ("big", "small") for _ in range(30))
    inspector = app.inspector
    for change, expected in [
        (lambda: None, (3, 1)),
        (lambda: inspector.set_limit("plan", rate=2), (3, 2)),
        (lambda: inspector.set_limit("plan", "big", rate=5), (5, 2)),
        (lambda: inspector.reset_limit("plan"), (5, 1)),
        (lambda: inspector.reset_limit("plan", "big"), (3, 1)),
    ]:
        change()
        advance(60)
        burst(app)
        assert (ran.count(("big", 0)), ran.count(("small", 0))) == expected
        ran.clear()


@pytest.mark.parametrize(
    ("options", "others_run"),
    [
        ({"pause_limit": True}, False),
        ({"pause_limit": PROVIDER}, False),
        ({"pause_limit": "tenant"}, True),
        ({"pause_limit": "tenant", "all_values": True}, False),
    ],
)
def test_after_a_429_no_further_call_starts_in_any_worker(new_app, advance, options, others_run):
    calls = []

    def build():
        @(app := new_app()).task(name="call", limit=[Limit("tenant", concurrent=1, by="tenant"), PROVIDER])
        async def call(tenant: str):
            calls.append(tenant)
            if len(calls) == 1:
                raise Snooze(30, **options)

        return app, call

    (app, call), (other, _) = build(), build()
    app.client.enqueue_many([call.task("a")] * 20)
    burst(app)
    call.enqueue("b")
    advance(20)
    burst(other)
    assert calls == ["a", "b"][: 1 + others_run]
    advance(10)
    burst(other)
    assert Counter(calls) == {"a": 21, "b": 1}


def test_a_grant_that_was_on_its_way_during_a_429_is_not_used(app):
    calls = []

    @app.task(limit=Limit("api", rate=1000))
    async def call():
        calls.append(None)
        raise Snooze(60, pause_limit=True)

    app.client.enqueue_many([call.task()] * 100)
    burst(app, concurrency=100)
    info = app.inspector.limit("api")
    assert (len(calls), info.waiting, info.paused) == (1, 99, True)


@pytest.mark.parametrize(("limit", "hint"), [(None, "has none"), (PROVIDER, "Did you mean 'provider'")])
def test_pausing_a_limit_that_the_task_lacks_is_an_error(app, limit, hint):
    @app.task(limit=limit)
    def call():
        raise Snooze(60, pause_limit="providr")

    call.enqueue()
    burst(app)
    assert hint in tasks(app, "retry")[0].last_error


@pytest.mark.parametrize(
    "own_limit",
    [[], [Limit("tenant", concurrent=1, by="tenant")]],
    ids=["shared limit", "tenant's limit too"],
)
def test_tenants_take_turns_through_a_shared_limit_and_priority_orders_each(app, advance, own_limit):
    call, ran = caller(app, [*own_limit, Limit("api", rate=1, per=10)], fair="tenant")
    app.client.enqueue_many(call.task("big", n) for n in range(300))
    burst(app)
    app.inspector.pause_limit("api")
    for n, priority in enumerate([0, 0, 0, -5, 0, 9, 9]):
        call.using(priority=priority).enqueue("small", n)
    burst(app)
    app.inspector.resume_limit("api")
    for _ in range(16):
        advance(10)
        burst(app)
    assert [n for tenant, n in ran if tenant == "small"] == [5, 6, 0, 1, 2, 4, 3]
    assert "small" in dict(ran[:4]) and [n for tenant, n in ran if tenant == "big"] == list(range(10))


def test_quick_tasks_are_mostly_claimed_once_and_never_pass_the_limit(app, monkeypatch):
    # On a busy machine no task is quick.
    monkeypatch.setattr("soloq.features.limits.local_queue._QUICK_FOR_EACH_PERMIT", 60)
    monkeypatch.setattr("soloq.features.limits.local_queue._MOST_TICKS", 10_000)
    gauge = Gauge()

    @app.task(limit=PROVIDER)
    async def call(n: int):
        with gauge(n):
            await asyncio.sleep(0)

    app.client.enqueue_many(map(call.task, range(500)))
    with serving(app, concurrency=40) as worker:
        wait_for(lambda: len(gauge.done) == 500, "all tasks")
        assert (worker.engine.exchanger.claimed, gauge.most["all"]) == (500, 3)


@pytest.mark.parametrize(
    ("declare", "hint"),
    [
        (lambda app: Limit("a", concurrent=1, cost=2), "rate= to go with cost="),
        (lambda app: Limit("a", rate=1, cost=2), "no task could start"),
        (lambda app: Limit("a", rate=1, cost=float("nan")), "from 0 up"),
        (lambda app: Limit("a", rate=10**6 + 1), "from 1 to 1000000"),
        (lambda app: Limit("a", rate=1, by_value={}), "by= to go with"),
        (lambda app: Limit("a", rate=1, by="n", by_value={1: 5}), "a dict with 'rate'"),
        (lambda app: Limit("a", rate=1, by="n", by_value={1: {"concurrent": 5}}), "a dict with 'rate'"),
        (lambda app: Limit("a", rate=1, by=["n", "m"], by_value={1: {"rate": 5}}), "tuples of n, m"),
        (lambda app: recorder(app, limit=Limit("a", rate=1, cost="m")), "not a parameter"),
        (lambda app: recorder(app, limit=[PROVIDER, PROVIDER]), "two limits of one name"),
        (lambda app: recorder(app, limit=[Limit(f"l{n}", rate=1) for n in range(9)]), "the most is 8"),
    ],
)
def test_a_bad_declaration_is_refused(declare, hint):
    with pytest.raises(UsageError, match=hint):
        declare(App())
