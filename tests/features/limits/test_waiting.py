"""Tasks that wait for a limit: their order, new arguments, reported costs, and who names the limit."""

import asyncio
import random

import pytest

from soloq import Limit, Unique, UsageError
from soloq.features.limits import store as limits
from soloq.features.limits.declaration import Value
from soloq.features.limits.local_queue import Acquisition, LocalQueue
from soloq.features.limits.store import PermitRequest
from soloq.store.constants import GRANTED, LOCAL_WAIT_IF_FIRST, LOCAL_WAIT_NEVER, WAIT_LOCALLY
from soloq.web import Dashboard
from soloq.worker.claiming.exchanger import Exchanger
from tests.support.servers import wait_for
from tests.support.workers import burst, serving
from tests.web.visitor import Visitor


def latest_task(app, limit):
    ran = []

    @app.task(limit=limit, unique=Unique.latest(by="id"))
    async def sync(id: int, tenant: str = "old", cost: int = 1):
        ran.append(id)

    return sync, ran


def waiting(app, name):
    return {value.label: value.waiting for value in app.inspector.limit(name).values if value.waiting}


@pytest.mark.parametrize("how", ["replace", "edit"])
@pytest.mark.parametrize("others", [[], ["a"], ["z"]], ids=["alone", "after another limit", "before another"])
def test_a_waiter_with_a_new_value_leaves_the_old_line_and_runs_at_once(app, advance, others, how):
    tenant = Limit("tenant", rate=1, per=60, by="tenant")
    sync, ran = latest_task(app, [tenant, *(Limit(name, rate=99, per=60, by="cost") for name in others)])
    handles = [sync.enqueue(id) for id in range(4)]
    burst(app)
    for id in 1, 2:
        if how == "replace":
            sync.enqueue(id, f"new{id}")
        else:
            app.inspector.update_payload("default", handles[id].id, sync.task(id, f"new{id}").payload)
    burst(app)
    assert sorted(ran) == [0, 1, 2] and waiting(app, "tenant") == {"old": 1}
    advance(60)
    burst(app)
    assert ran[3:] == [3]


def test_new_arguments_that_come_while_a_task_is_refused_count_too(app, monkeypatch):
    sync, ran = latest_task(app, Limit("tenant", rate=1, per=60, by="tenant"))
    sync.enqueue(0)
    burst(app)
    send, replacements = limits.send, [sync.task(1, "new")]

    def replace_meanwhile(store, name, request):
        if request.acquire and replacements:
            app.client.enqueue(replacements.pop())
        return send(store, name, request)

    monkeypatch.setattr(limits, "send", replace_meanwhile)
    sync.enqueue(1)
    burst(app)
    assert (ran, waiting(app, "tenant")) == ([0, 1], {})


@pytest.mark.parametrize(
    ("options", "order"),
    [({}, [1, 2, 3]), ({"priority": 5}, [3, 1, 2]), ({"fair_key": "k"}, [3, 1, 2])],
    ids=str,
)
def test_a_replaced_waiter_keeps_its_place_unless_its_priority_or_fair_key_is_new(
    app, advance, options, order
):
    sync, ran = latest_task(app, Limit("api", rate=1, per=60))
    for id in range(4):
        sync.enqueue(id)
    burst(app)
    sync.enqueue(1, "new")
    sync.using(**options).enqueue(3, "new")
    for _ in range(4):
        burst(app)
        assert app.inspector.limit("api").waiting == 4 - len(ran)
        advance(60)
    assert ran[1:] == order


@pytest.mark.parametrize("cost", [1, 2])
def test_a_replaced_waiter_gets_in_with_its_lower_cost(app, cost):
    sync, ran = latest_task(app, Limit("api", rate=10, per=60, cost="cost"))
    sync.enqueue(0, cost=8)
    sync.enqueue(1, cost=8)
    burst(app)
    sync.enqueue(1, cost=cost)
    burst(app)
    assert (ran, app.inspector.limit("api").rate_used) == ([0, 1], 8 + cost)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("numbers", [{"concurrent": 1}, {"rate": 1, "per": 0.002}], ids=str)
def test_first_come_is_first_served_when_replies_overtake_each_other(app, monkeypatch, numbers, seed):
    chance, send, ran = random.Random(seed), Exchanger._send, []

    async def send_slowly(*arguments):
        await asyncio.sleep(chance.choice([0, 0.004]))
        exchanged = await send(*arguments)
        await asyncio.sleep(chance.choice([0, 0.004]))
        return exchanged

    @app.task(limit=Limit("one", **numbers))
    async def record(n: int):
        ran.append(n)

    monkeypatch.setattr(Exchanger, "_send", send_slowly)
    app.client.enqueue_many(map(record.task, range(24)))
    with serving(app):
        wait_for(lambda: len(ran) == 24, "all tasks")
    assert ran == list(range(24))


def test_a_request_that_is_in_flight_when_the_others_give_up_waiting_here_stays_first():
    async def main():
        due = asyncio.Event()
        local, value = LocalQueue(1, due.set), Value("digest", "label", None, None)
        in_flight, later = (Acquisition(permit, value, None) for permit in "ab")
        later.number = 1
        local.keep(later, WAIT_LOCALLY)
        await due.wait()
        local.keep(in_flight, WAIT_LOCALLY)
        assert local.select([], {}) == [in_flight, later]
        local.close()

    asyncio.run(main())


def test_a_task_that_joins_the_line_does_not_pass_one_that_waits_in_the_worker(app):
    store, request = app.client.store, PermitRequest.to(Limit("one", concurrent=1))
    request.acquire = [limits.permit_for("", "default", id, "worker", 1.5) for id in "abc"]
    request.local_wait = [LOCAL_WAIT_IF_FIRST, LOCAL_WAIT_IF_FIRST, LOCAL_WAIT_NEVER]
    assert store.run(limits.send(store, "one", request)).places == [GRANTED, 1, 2]


@pytest.mark.parametrize("is_async", [False, True])
def test_what_a_handler_did_not_use_returns_to_the_budget_and_wakes_waiters(app, is_async):
    tokens = Limit("tokens", rate=5000, per=600, cost=1000)

    def call():
        tokens.report_cost(70)
        tokens.report_cost(49.5)

    async def acall():
        call()

    task = app.task(name="call", limit=[tokens, Limit("other", rate=99, per=600)])(
        acall if is_async else call
    )
    call()  # Outside a worker there is nothing to report to.
    app.client.enqueue_many([task.task()] * 12)
    burst(app)
    assert [(each.rate_used, each.waiting) for each in app.inspector.limits()] == [(12, 0), (600, 0)]


@pytest.mark.parametrize(("lasts", "used"), [(0, 30), (90, 29)])
def test_an_overrun_is_charged_even_after_the_period(app, advance, lasts, used):
    tokens, ran = Limit("tokens", rate=10, per=60, by="tenant"), []

    @app.task(limit=tokens)
    def call(tenant: str):
        ran.append(tenant)
        advance(lasts * (len(ran) == 1))
        tokens.report_cost(30)

    for _ in range(2):
        call.enqueue("a")
        burst(app)
    assert (ran, app.inspector.limit("tokens").rate_used) == (["a"], used)
    advance(60)
    burst(app)
    assert ran == ["a", "a"]


@pytest.mark.parametrize(("numbers", "cost"), [({"concurrent": 1}, 1), ({"rate": 1}, -1), ({"rate": 1}, "3")])
def test_a_bad_report_is_refused(numbers, cost):
    with pytest.raises(UsageError):
        Limit("tokens", **numbers).report_cost(cost)


@pytest.mark.parametrize(
    ("plans", "argument", "rate"),
    [
        ({"42": 3}, 42, 3),
        ({42: 3}, "42", 3),
        ({"42": 3, 42: 2}, 42, 2),
        ({"1": 3}, True, 1),
        ({"42": 3}, 7, 1),
    ],
    ids=str,
)
def test_an_int_matches_its_text_in_by_value(app, plans, argument, rate):
    by_value = {value: {"rate": rate} for value, rate in plans.items()}
    call = app.task(name="call", limit=Limit("api", rate=1, per=60, by="id", by_value=by_value))(
        lambda id: None
    )
    call.enqueue(argument)
    burst(app)
    assert app.inspector.limit("api").values[0].rate == rate


def test_a_task_and_its_runs_name_the_limit_and_the_limit_lists_them(app):
    @app.task(limit=[Limit("bank", rate=1, per=600), Limit("tenant", concurrent=5, by="tenant")])
    async def charge(tenant: str): ...

    @app.workflow
    async def pay():
        await charge.run("acme")

    @app.workflow
    async def order():
        await pay.run()

    charge.enqueue("other")
    run = order.enqueue()
    burst(app)
    (waiter,) = app.inspector.limit_waiters("bank")
    assert app.inspector.limit_waiters("tenant") == []
    for id, text in (run.id, "1 step of this run waits"), (waiter.task_id, "It waits"):
        blocker = app.inspector.blockers(app.inspector.task("default", id))[0]
        assert (blocker.limit, blocker.text) == ("bank", f"{text} for room in limit “bank”.")
    visitor = Visitor(Dashboard(app, auth="none"))
    assert "limit “bank”" in visitor.open("/workflow", queue="default", id=run.id).text
    page = visitor.open("/task", queue="default", id=waiter.task_id).follow("See the limit")
    assert "First in line" in page.text and waiter.task_id[:8] in page.text
    assert run.steps()[0].task_id[:8] in page.text
    app.inspector.pause_limit("bank")
    blocker = app.inspector.blockers(run.info())[0]
    assert blocker.text == "1 step of this run waits for the end of a pause of limit “bank”."
