"""`run_for` stops at every kind of timer."""

import asyncio
from datetime import timedelta

import pytest

from soloq import Limit, Snooze, UsageError, current, flow
from soloq.testing import isolated
from soloq.testing.timers import store_time


@pytest.fixture
def q(app):
    with isolated(app) as q:
        yield q


@pytest.fixture
def clock(app, q):
    """Store seconds since the test began."""
    began = store_time(app.client.store)
    return lambda: store_time(app.client.store) - began


@pytest.mark.parametrize("where", ["default", "billing"])
def test_a_year_bills_twelve_months(app, q, clock, where):
    days = []

    @app.task(queue=where)
    def bill() -> None:
        days.append(round(clock() / 86400))

    @app.workflow
    async def subscription() -> None:
        while True:
            await flow.sleep(timedelta(days=30))
            await bill.run()

    subscription.enqueue()
    q.run_for(timedelta(days=365))
    assert (days, round(clock() / 86400)) == (list(range(30, 361, 30)), 365)
    asyncio.run(q.arun_for(timedelta(days=25)))
    assert days[12:] == [390]


def test_timers_that_add_up_to_the_duration_all_fire(app, q):
    @app.task
    def again():
        again.using(delay=60).enqueue()

    again.using(delay=60).enqueue()
    assert q.run_for(60 * 100) == 100


def test_it_stops_for_back_off_groups_rate_limits_and_pauses(app, q, clock):
    ran = []

    def note(name):
        ran.append((name, round(clock() / 1000)))

    @app.task(retry_delay=1000)
    def flaky():
        note("flaky")
        assert current().retried == 1

    @app.task(limit=Limit("api", rate=1, per=3000))
    def limited():
        note("limited")

    @app.task(limit=Limit("paused", concurrent=1))
    def pausing():
        note("pausing")
        if clock() < 1000:
            raise Snooze(4000, pause_limit=True)

    app.aggregator(grace_period=2000)(
        lambda group, members: app.task(name="batch")(lambda: note("batch")).task()
    )
    for each in flaky, limited, limited, pausing, flaky.using(group="g"):
        each.enqueue()
    q.run_for(10_000, raises=False)
    assert ran[3:] == [("flaky", 1), ("batch", 2), ("limited", 3), ("pausing", 4)]


def test_schedules_tick_only_on_request_and_each_tick_runs_at_its_time(app, q):
    late = []

    @app.task
    def report():
        late.append(store_time(app.client.store) - current().scheduled_for.timestamp())

    app.schedule("@daily", report)
    assert q.run_for(timedelta(days=3)) == 0
    assert q.run_for(timedelta(days=5), schedules=True) == 5
    assert max(late) < 600


def test_an_error_stops_the_clock_and_an_endless_loop_is_cut_short(app, q, clock):
    @app.task(retry_delay=1)
    def fail():
        raise KeyError

    fail.using(delay=1000).enqueue()
    with pytest.raises(KeyError):
        q.run_for(9000)
    assert round(clock() / 1000) == 1
    with pytest.raises(UsageError, match="raise limit="):
        q.run_for(9000, raises=False, limit=3)
    with pytest.raises(UsageError):
        q.run_for(-1)
