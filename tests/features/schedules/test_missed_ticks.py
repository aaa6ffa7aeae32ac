"""Ticks across outages, deploys and steps of Redis's clock, and what operators see of them."""

import pytest
from click.testing import CliRunner

from soloq import App, Task
from soloq.cli import main
from soloq.metrics.collectors import render
from tests.support.clock import server_clock
from tests.support.periodic import advance_to, due, now, tasks
from tests.support.servers import RedisServer, calls_of, wait_for
from tests.support.workers import serving

HOUR, DAY = 3600, 86400


@pytest.fixture
def midnight(app):
    """A midnight, which has just passed."""
    return advance_to(app, DAY, 1)


def ticks(app):
    return [task.scheduled_for.timestamp() for task in tasks(app)]


def skips(app):
    (entry,) = app.inspector.schedules()
    return entry.skipped, entry.last_skip and entry.last_skip.timestamp(), entry.last_skip_reason


@pytest.mark.parametrize(
    ("spec", "late"), [("@daily", 2 * HOUR), ("@daily", 23 * HOUR), ("@monthly", 25 * DAY)]
)
def test_by_default_a_tick_is_made_up_until_the_next_is_due(app, advance, spec, late):
    app.schedule(spec, Task("t"))
    due(app)
    tick = app.inspector.schedules()[0].next.timestamp()
    advance(tick + late - now(app))
    assert (due(app), due(app), ticks(app), skips(app)) == (1, 0, [tick], (0, None, None))


@pytest.mark.parametrize("spec", ["@hourly", "@every 1h"])
def test_ticks_that_were_missed_together_are_counted_once(app, midnight, advance, caplog, spec):
    app.schedule(spec, Task("t"))
    due(app)
    advance(50 * HOUR)
    assert (due(app), due(app), skips(app)) == (1, 0, (49, midnight + 49 * HOUR, "missed"))
    assert caplog.text.count("skipped 49 ticks") == 1


@pytest.mark.parametrize(
    ("reason", "logged"), [("grace", "later than"), ("duplicate", "duplicate of task"), ("error", "failed")]
)
def test_a_skipped_tick_is_logged_and_counted_once(app, midnight, advance, caplog, reason, logged):
    app.schedule("@hourly", task := Task("t", unique=True), grace=60 if reason == "grace" else None)
    if reason == "duplicate":
        app.client.enqueue(task)
    app.before_tick(lambda schedule, task, tick: 1 / 0 if reason == "error" else None)
    due(app)
    advance(HOUR + 100)
    assert (due(app), due(app), skips(app)) == (0, 0, (1, midnight + HOUR, reason))
    (line,) = [message for message in caplog.messages if "skipped the tick" in message]
    assert logged in line and not app.inspector.schedules()[0].overdue


def test_a_changed_spec_owes_nothing_for_the_past(app, new_app, midnight, advance):
    app.schedule("0 8 * * *", Task("t"), name="report")
    due(app)
    advance(15 * HOUR)
    due(app)
    (deployed := new_app()).schedule("0 9,10 * * *", Task("t"), name="report")
    assert (due(deployed), ticks(app), skips(app)[0]) == (0, [midnight + 8 * HOUR], 0)


def test_with_every_worker_down_a_schedule_stays_listed_as_overdue(app, url, midnight, advance):
    app.schedule("@hourly", Task("t"), name="report")
    due(app)
    advance(2 * HOUR)
    due(app)
    advance(3 * HOUR)
    (entry,) = app.inspector.schedules()
    assert (entry.running, entry.overdue, entry.last_tick.timestamp()) == (False, True, midnight + 2 * HOUR)
    assert entry.overdue_seconds == pytest.approx(2 * HOUR, abs=60)
    metrics = dict(line.rsplit(" ", 1) for line in render(None, app.inspector).decode().splitlines())
    labels = '{schedule="report",task_type="t"}'
    assert float(metrics["soloq_schedule_overdue_seconds" + labels]) == pytest.approx(2 * HOUR, abs=60)
    assert float(metrics["soloq_schedule_last_tick_timestamp_seconds" + labels]) == midnight + 2 * HOUR
    assert float(metrics["soloq_schedule_skipped_total" + labels]) == 1
    listed = CliRunner().invoke(main, ["cron", "list", "--url", url]).stdout
    assert "overdue by 2h" in listed and "no worker enqueued it in time" in listed
    due(app)
    assert [(e.running, e.overdue, e.overdue_seconds) for e in app.inspector.schedules()] == [
        (True, False, 0)
    ]


def test_only_its_own_app_unlists_a_schedule_that_a_deploy_removed(app, new_app, advance):
    def app_with(*types):
        made = new_app()
        for type in types:
            made.handler(type)(lambda task: None)
        return made

    (old := app_with("report", "mail", "sync")).schedule("@hourly", Task("report"))
    due(old)
    due(deployed := app_with("mail", "sync", "new"))
    assert [entry.running for entry in app.inspector.schedules()] == [True]
    advance(2 * HOUR)
    (unread := app_with("mail", "sync")).schedule_provider(lambda: 1 / 0)
    for other in app_with("resize", "mail"), app_with(), unread:
        due(other)
    assert [entry.overdue for entry in app.inspector.schedules()] == [True]
    with serving(deployed):
        wait_for(lambda: advance(1) or not app.inspector.schedules(), "the schedule to be unlisted")


def test_an_operator_can_forget_a_schedule_that_nothing_runs(app, url, advance):
    def forget():
        return CliRunner().invoke(main, ["cron", "forget", "report", "--url", url]).exit_code

    app.schedule("@hourly", Task("t"), name="report")
    due(app)
    assert forget() == 4
    advance(60)
    assert (forget(), forget(), app.inspector.schedules()) == (0, 3, [])


def test_an_interval_goes_on_after_the_servers_clock_steps_forward_and_back(tmp_path, monkeypatch):
    # It must notice the step at its next tick, not at the next refresh.
    monkeypatch.setattr("soloq.features.schedules.scheduler._REFRESH_EVERY", HOUR)
    with server_clock(tmp_path) as clock, RedisServer(tmp_path) as server:
        app = App(server.url)
        app.schedule("@every 1s", Task("t"))
        with serving(app, queues=["other"]):
            wait_for(app.inspector.schedules, "the schedule to be known")
            start = now(app)
            clock.step(HOUR)
            wait_for(lambda: max(ticks(app), default=0) > start + HOUR - 1, "a tick at the later time")
            clock.step(-HOUR)
            back = now(app)
            wait_for(lambda: any(back < tick < back + 60 for tick in ticks(app)), "a tick at the right time")
        assert len(set(ticks(app))) == len(ticks(app))
        app.client.close()


@pytest.mark.parametrize("spec", ["@daily", "@every 1d", "@hourly"])
def test_a_tick_does_not_run_again_after_the_clock_steps_back(app, advance, spec):
    tick = advance_to(app, DAY, DAY - 1800) + DAY
    app.schedule(spec, Task("t"))
    for step in 0, HOUR, -HOUR, -20, 1000, 1000, 600:
        advance(step)
        due(app)
    assert (ticks(app), skips(app)[0], app.inspector.schedules()[0].overdue) == ([tick], 0, False)
    advance(DAY)
    assert due(app) == 1


def test_no_fixed_time_runs_again_after_a_step_back_over_several(app, midnight, advance):
    app.schedule("10,20,30 0 * * *", Task("t"))
    for step in 0, 600, 600, 600, -1800, 600, 600, 600:
        advance(step)
        due(app)
    assert ticks(app) == [midnight + 600, midnight + 1200, midnight + 1800]


def test_a_daily_schedule_goes_on_after_the_clock_was_a_year_ahead(app, midnight, advance):
    app.schedule("@daily", Task("t"))
    for step in 0, 365 * DAY, -365 * DAY, DAY:
        advance(step)
        due(app)
    assert ticks(app) == [midnight + 365 * DAY, midnight + DAY]


def test_one_schedule_is_read_without_the_others(app, redis, advance):
    for n in range(50):
        app.schedule("@daily", Task("t"), name=f"s{n}")
    due(app)
    before = calls_of(redis, "hmget")
    entry = app.inspector.schedule("s7")
    assert calls_of(redis, "hmget") - before == 3
    assert entry.running and entry in app.inspector.schedules()

    advance(60)
    assert not app.inspector.schedule("s7").running
    assert app.inspector.schedule("absent") is None
