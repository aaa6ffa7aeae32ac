"""Stubs, and patches of a task function."""

import asyncio
from dataclasses import dataclass
from unittest import mock

import pytest

from soloq import App, Task, TaskFailedError, UsageError, current, flow
from soloq.testing import isolated


@dataclass
class Receipt:
    cents: int


class Shop:
    def __init__(self, app):
        self.really_charged = []

        @app.task(name="charge", aliases="old charge")
        async def charge(order_id: int, *, currency: str = "EUR") -> Receipt:
            self.really_charged.append(order_id)
            return Receipt(1)

        @app.workflow(retention=60)
        async def buy(order_id: int) -> str:
            try:
                return f"paid {(await charge.run(order_id)).cents}"
            except TaskFailedError as failure:
                return failure.error

        self.charge, self.buy = charge, buy


@pytest.fixture
def shop(app):
    return Shop(app)


@pytest.fixture
def q(app):
    with isolated(app) as q:
        yield q


async def fake_charge(order_id):
    current().emit("charging")
    return Receipt(order_id)


@pytest.mark.parametrize(
    ("args", "options", "result"),
    [
        ([], {"returns": Receipt(5)}, "paid 5"),
        ([], {"raises": ValueError("declined")}, "ValueError: declined"),
        ([], {"raises": KeyError}, "KeyError"),
        ([lambda order_id: Receipt(2 * order_id)], {}, "paid 14"),
        ([fake_charge], {}, "paid 7"),
    ],
)
def test_a_step_is_stubbed_with_a_value_an_error_or_a_function(shop, q, args, options, result):
    stub, runs = q.stub(shop.charge, *args, **options), [shop.buy.enqueue(7), shop.buy.enqueue(7)]
    q.drain()
    assert [run.result(0) for run in runs] == [result] * 2
    assert (stub.calls, shop.really_charged) == ([{"order_id": 7, "currency": "EUR"}] * 2, [])


def test_a_stub_covers_aliases_can_be_changed_and_ends_with_its_block(app, shop):
    with isolated(app) as q:
        q.stub(shop.charge, raises=ValueError)
        stub = q.stub(shop.charge.using(delay=1), mock.Mock(side_effect=[OSError, Receipt(1)]))
        app.client.enqueue(Task.json("old charge", {"order_id": 1}))
        with pytest.raises(OSError):
            q.drain()
        assert (q.run_for(3600), len(stub.calls), shop.really_charged) == (1, 2, [])
    with isolated(app) as q:
        shop.charge.enqueue(2)
        asyncio.run(q.adrain())
    assert shop.really_charged == [2]


def test_a_child_workflow_and_a_task_of_another_program_can_be_stubbed(app, shop, q):
    @app.workflow(retention=60)
    async def fulfil() -> list[str]:
        label = await flow.run(Task.json("label:print", {"to": "Oslo"}, queue="go"))
        return [await shop.buy.run(1), label.decode()]

    q.stub(shop.buy, returns="paid")
    printer, run = q.stub("label:print", returns=b"label"), fulfil.enqueue()
    q.drain()
    assert (run.result(0), printer.calls, shop.really_charged) == (["paid", "label"], [{"to": "Oslo"}], [])


@pytest.mark.parametrize("new", [mock.AsyncMock(return_value=Receipt(9)), lambda order_id: Receipt(9)])
def test_a_patch_of_the_function_runs_in_place_of_the_real_one(shop, q, new):
    with mock.patch.object(shop.charge, "function", new):
        run = shop.buy.enqueue(1)
        q.drain()
    assert (run.result(0), shop.really_charged) == ("paid 9", [])
    shop.buy.enqueue(2)
    q.drain()
    assert shop.really_charged == [2]


def test_a_stub_that_could_not_work_is_refused(shop, q):
    for args, options in (
        ([Receipt(1)], {}),
        ([ValueError], {}),
        ([print], {"returns": 1}),
        ([], {"raises": "x"}),
    ):
        with pytest.raises(UsageError):
            q.stub(shop.charge, *args, **options)
    for target in print, Shop(App()).charge:
        with pytest.raises(UsageError):
            q.stub(target)
