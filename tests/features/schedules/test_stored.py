"""Schedules that are saved, paused, run and backfilled while workers run."""

import asyncio
import random
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta, timezone

import pytest

from soloq import (
    DuplicateTaskError,
    Inspector,
    QueueNotEmptyError,
    Schedule,
    ScheduleNotFoundError,
    Scheduler,
    Task,
    Unique,
    UsageError,
    current,
    testing,
)
from soloq.features.schedules import changes
from tests.support.periodic import advance_to, due, enqueue_due, now, payloads, tasks
from tests.support.proxy import Proxy
from tests.support.servers import ClusterSet, wait_for
from tests.support.workers import burst, serving

HOUR, DAY = 3600, 86400


@pytest.fixture
def midnight(app):
    """A midnight, which has just passed."""
    return advance_to(app, DAY, 1)


@pytest.fixture
def hours(app, midnight):
    """The hours since midnight of the ticks that are pending in some queues."""

    def read(*queues):
        found = [task for queue in queues or ["default"] for task in tasks(app, queue=queue)]
        return sorted((task.scheduled_for.timestamp() - midnight) / HOUR for task in found)

    return read


@pytest.fixture(params=["stored", "code", "provider"])
def add(request, app, midnight):
    """Adds the schedule "s" in each of the three ways, and lets a worker see it."""

    def add(spec="@hourly", task=Task("t"), **options):  # noqa: B008
        schedule = Schedule(spec, task, name="s", **options)
        if request.param == "stored":
            app.inspector.save_schedule(schedule)
        elif request.param == "code":
            app.schedules.add(schedule)
        else:
            app.schedule_provider(lambda: [schedule])
        due(app)
        return schedule

    return add


def at(moment):
    return datetime.fromtimestamp(moment, UTC)


def save(app, spec="@hourly", task=Task("t"), name="s", **options):  # noqa: B008
    return app.inspector.save_schedule(Schedule(spec, task, name=name, **options))


def pass_hours(app, advance, count):
    for _ in range(count):
        advance(HOUR)
        due(app)


def test_any_worker_of_its_queue_ticks_a_stored_schedule_and_no_other(app, new_app, midnight, advance):
    seen, other = [], new_app()
    report = app.task(name="report")(lambda customer: seen.append((customer, current().scheduled_for)))
    with serving(app), serving(other, queues=["other"]):
        save(app, task=report.task("acme"))
        save(app, task=Task("t", queue="unserved"), name="elsewhere")
        advance(HOUR)
        assert wait_for(lambda: seen, "the tick") == [("acme", at(midnight + HOUR))]
    assert tasks(app, queue="unserved") == []


def test_a_running_worker_hears_of_a_save_without_polling(app, monkeypatch, redis):
    monkeypatch.setattr("soloq.features.schedules.stored._POLL_EVERY", HOUR)
    seen = []
    app.task(name="t")(lambda: seen.append(current().scheduled_for))
    with serving(app):
        wait_for(lambda: redis.pubsub_channels("*soloq*due"), "the worker to listen")
        save(app, "@every 1s")
        assert wait_for(lambda: seen, "a tick")[0] <= datetime.now(UTC)


def test_many_that_save_and_tick_at_once_make_one_schedule_and_one_tick(new_app, app, hours, advance):
    apps, schedule = [new_app() for _ in range(6)], Schedule("@hourly", Task("t"), name="s")

    async def start_up():
        saves = [each.inspector.save_schedule.aio(schedule) for each in apps]
        return (await asyncio.gather(*saves, *map(enqueue_due, apps)))[:6]

    assert sum(asyncio.run(start_up())) == 1
    advance(HOUR)
    assert (sum(asyncio.run(start_up())), hours()) == (0, [1])


@pytest.mark.parametrize("is_taken", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"task": Task("t", b"new")},
        {"task": Task("t", queue="other")},
        {"spec": "0 1,2,5 * * *"},
        {"spec": "0 2 * * *", "task": Task("t", queue="other")},
        {"end": datetime(2999, 1, 1, tzinfo=UTC)},
        {"jitter": 5},
    ],
    ids=str,
)
def test_no_save_loses_or_doubles_a_tick(app, hours, advance, change, is_taken):
    save(app)
    advance(HOUR + 600)
    assert not is_taken or due(app) == 1
    assert save(app, **change)
    due(app)
    pass_hours(app, advance, 1)
    assert hours("default", "other") == [1, 2]
    assert app.inspector.schedule_history("s").total == 2


def test_a_new_spec_owes_nothing_for_the_past(app, hours, advance):
    save(app, "0 8 * * *")
    advance(HOUR + 10)
    save(app, "0 1,2 * * *")
    due(app)
    pass_hours(app, advance, 1)
    assert hours() == [2]


@pytest.mark.parametrize("seed", range(4))
def test_changes_that_race_or_stop_halfway_lose_and_double_nothing(app, hours, advance, seed):
    """Each change is an operation, so the test can interleave their requests, and abandon some."""
    store, chance = app.client.store, random.Random(seed)

    def one_request(operation, replies):
        try:
            request = operation.send(replies)
        except StopIteration:
            return None

        def send():
            return (yield request)

        return store.run(send())

    save(app)
    for _ in range(8):
        advance(HOUR)
        schedules = [Schedule("@hourly", Task("t", queue=chance.choice("abc")), name="s") for _ in range(3)]
        running = {changes.save(store, each, replaces=True): None for each in schedules}
        while running:
            operation = chance.choice(list(running))
            running[operation] = one_request(operation, running[operation])
            if running[operation] is None or chance.random() < 0.08:
                del running[operation]
            if chance.random() < 0.1:
                due(app)
        due(app)
    assert hours("default", "a", "b", "c") == list(range(1, 9))


@pytest.mark.long
def test_a_schedule_moves_between_shards_with_its_tick_pause_and_history(new_app, tmp_path):
    with ClusterSet(tmp_path) as cluster:
        app = new_app(cluster.url)
        assert len({cluster.primary(queue) for queue in "abc"}) == 3
        save(app, task=Task("t", queue="a"))
        for queue in "bc":
            advance_to(app, HOUR, 1)
            save(app, task=Task("t", queue=queue))
            assert (due(app), len(tasks(app, queue=queue))) == (1, 1)
        app.inspector.pause_schedule("s")
        save(app, task=Task("t", queue="a"))
        assert [entry.paused for entry in app.inspector.find_schedules("S")] == [True]
        assert app.inspector.schedule_history("s").total == 2 and app.inspector.delete_schedule("s")


def test_a_save_whose_reply_is_lost_still_reports_what_it_did(new_app, server):
    with Proxy(server.port) as proxy:
        app = new_app(f"redis://127.0.0.1:{proxy.port}")
        save(app, name="warm-up")
        proxy.drop_next_reply(containing=b"marker")
        assert app.inspector.save_schedule(Schedule("@daily", Task("t", b"marker"), name="s"), replace=False)


def test_a_deleted_schedule_ticks_no_more_and_its_name_starts_afresh(app, hours, advance, redis):
    save(app, task=Task("t", b"private"))
    pass_hours(app, advance, 1)

    @app.before_tick
    def delete_while_the_tick_is_on_its_way(schedule, task, tick):
        assert app.inspector.delete_schedule("s")

    pass_hours(app, advance, 1)
    app.schedules.before_hooks.clear()
    assert (hours(), app.inspector.schedules(), app.inspector.delete_schedule("s")) == ([1], [], False)
    assert redis.hkeys("asynq:{default}:schedule:s") == [b"retired"]
    advance(HOUR)
    save(app)
    assert (due(app), app.inspector.schedule_history("s").total) == (0, 0)
    pass_hours(app, advance, 1)
    assert hours() == [1, 4]


def test_a_name_belongs_to_the_code_or_to_the_store(app, new_app, url, midnight, advance, caplog):
    app.schedule("@hourly", Task("t", b"code"), name="coded")
    with pytest.raises(UsageError, match="declared in an app's code"):
        save(app, name="coded")
    due(app)
    with pytest.raises(UsageError, match="declared in an app's code"):
        save(new_app(), name="coded")
    with pytest.raises(UsageError, match="Pause it"):
        Inspector(url).delete_schedule("coded")
    app.unschedule("coded")
    save(app, task=Task("t", b"stored"))
    app.schedule("@hourly", Task("t", b"shadowed"), name="s")
    pass_hours(app, advance, 1)
    assert payloads(app) == [b"stored"] and "a stored schedule has its name" in caplog.text
    app.inspector.delete_schedule("s")
    due(app)
    pass_hours(app, advance, 1)
    assert payloads(app) == [b"stored", b"shadowed"]


def test_a_pause_passes_over_ticks_and_raises_no_alert(app, url, add, hours, advance):
    add()
    inspector = Inspector(url)
    inspector.pause_schedule("s")
    pass_hours(app, advance, 1)
    advance(3 * HOUR)
    entry = inspector.schedule("s")
    assert (entry.paused, entry.paused_until, entry.next, entry.overdue_seconds) == (True, None, None, 0)
    inspector.resume_schedule("s")
    advance(60)
    assert (inspector.schedule("s").overdue, due(app)) == (False, 0)
    advance(HOUR)
    inspector.resume_schedule("s")
    assert (due(app), hours(), inspector.schedule("s").skipped) == (1, [5], 0)


@pytest.mark.parametrize("workers_run", [False, True])
def test_a_timed_pause_ends_by_itself_with_the_tick_at_its_end(
    app, add, midnight, hours, advance, workers_run
):
    add()
    app.inspector.pause_schedule("s", until=at(midnight + 3 * HOUR))
    entry = app.inspector.schedule("s")
    assert entry.paused_until == entry.next == at(midnight + 3 * HOUR)
    for _ in range(3):
        advance(HOUR)
        assert not workers_run or due(app) <= 1
    due(app)
    entry = app.inspector.schedule("s")
    assert (hours(), entry.paused, entry.skipped) == ([3], False, 0)


def test_no_save_changes_a_pause(app, hours, advance):
    save(app)
    app.inspector.pause_schedule("s")
    for change in {}, {"spec": "@every 1h"}, {"task": Task("t", queue="other")}:
        save(app, **change)
        pass_hours(app, advance, 1)
    assert (hours("default", "other"), app.inspector.schedule("s").paused) == ([], True)


@pytest.mark.parametrize(
    ("name", "task"), [("s", Task("t", queue="other")), (None, Task("t", b"new"))], ids=str
)
def test_a_pause_lasts_through_a_deploy(app, new_app, hours, advance, name, task):
    app.inspector.pause_schedule(app.schedule("@hourly", Task("t"), name=name).name)
    due(app)
    new = (deployed := new_app()).schedule("@hourly", task, name=name)
    due(deployed)
    pass_hours(deployed, advance, 2)
    assert [(entry.id, entry.paused) for entry in app.inspector.schedules()] == [(new.name, True)]
    new_app().inspector.resume_schedule(new.name)
    pass_hours(deployed, advance, 1)
    assert hours("default", "other") == [3]


def test_a_schedule_that_was_removed_and_returns_owes_nothing_for_the_gap(app, hours, advance):
    app.task(name="t")(lambda: None)
    for is_declared in True, False, True, True:
        app.schedules.by_name.clear()
        if is_declared:
            app.schedule("@hourly", Task("t"), name="s")
        pass_hours(app, advance, 1)
    assert hours() == [4]


@pytest.mark.parametrize(
    ("old", "new", "count"), [("a", "b", 1), ("ab", "ac", 2), ("ab", "cd", 2), ("a", "ab", 2), ("a", "bc", 2)]
)
def test_unnamed_schedules_tick_once_in_a_deploy_that_changes_their_arguments(
    new_app, app, midnight, advance, old, new, count
):
    versions = []
    for version, arguments in zip([app, new_app()], (old, new), strict=True):
        for argument in arguments:
            version.schedule("@hourly", Task("t", argument.encode()))
        versions.append(Scheduler(version))
    for order, expected in (versions, 0), (versions, count), (versions[::-1], count):
        assert sum(asyncio.run(scheduler.run_due()) for scheduler in order) == expected
        advance(HOUR)
    assert set(payloads(app)[count:]) == {argument.encode() for argument in new}


@pytest.mark.parametrize(("overlap", "skipped"), [(0, 0), (1800, 1)])
def test_processes_that_go_on_sharing_an_unnamed_schedule_say_so(
    new_app, app, midnight, advance, caplog, overlap, skipped
):
    apps = app, new_app()
    us, eu = (each.schedule("@hourly", Task("t", r)) for each, r in zip(apps, (b"us", b"eu"), strict=True))
    schedulers = [Scheduler(each) for each in apps]
    for moment in HOUR - 10 - overlap, HOUR - 9:
        advance(midnight + moment - now(app))
        assert [asyncio.run(each.run_due()) for each in schedulers] == [0, 0]
    assert caplog.text.count(f"{eu.name!r} and another process's {us.name!r}") == 1
    advance(10)
    assert [asyncio.run(each.run_due()) for each in schedulers[::-1]] == [1, 0]
    entry = app.inspector.schedule(us.name)
    assert (entry.skipped, entry.last_skip_reason) == (skipped, "shared" if skipped else None)
    assert caplog.text.count(f"{us.name!r} skipped the tick") == skipped


def test_a_pause_is_reported_once_for_each_tick(app, midnight, advance):
    app.schedules.pause_listeners += [(told := []).append, lambda schedule: 1 / 0]
    app.inspector.pause_schedule(app.schedule("@hourly", Task("t"), name="s").name)
    schedulers = Scheduler(app), Scheduler(app)
    for step, count in (0, 0), (60, 0), (HOUR, 1), (HOUR, 1):
        advance(step)
        assert not any(asyncio.run(each.run_due()) for each in schedulers * 2)
        assert len(told) == count or not step
        told.clear()


def test_runs_and_backfills_call_the_enqueue_hooks(app, add, midnight, hours):
    add(task=Task("t", unique=True))
    seen, options = [], {"headers": {"by": "hook"}}
    app.on_enqueue(lambda task: task.using(**options))

    @app.around_enqueue
    def note(batch):
        yield
        seen.extend(batch.handles)

    handles = [app.inspector.run_schedule("s")]
    assert handles[0].info().headers == {"by": "hook"}
    app.inspector.delete_task("default", handles[0].id)
    handles += asyncio.run(app.inspector.backfill_schedule.aio("s", at(midnight - 2 * HOUR), at(midnight)))
    assert seen == handles and [each.info().headers for each in handles[1:]] == [{"by": "hook"}] * 2
    assert hours() == [-2]
    options["queue"] = "other"
    with pytest.raises(UsageError, match="out of its queue"):
        app.inspector.run_schedule("s")


def test_a_zone_is_taken_in_any_case_and_a_city_gets_a_hint():
    assert str(Schedule("@daily", Task("t"), tz=" europe/paris").tz) == "Europe/Paris"
    assert Schedule("@daily", Task("t"), tz="utc").tz is UTC
    with pytest.raises(UsageError, match=r"such as 'America/New_York'$"):
        Schedule("@daily", Task("t"), tz="New York")


def test_unnamed_schedules_part_once_a_process_declares_both(new_app, app, midnight, advance):
    for arguments in "a", "b", "ab":
        version = new_app()
        for argument in arguments:
            version.schedule("@hourly", Task("t", argument.encode()))
        due(version)
    pass_hours(version, advance, 1)
    assert sorted(payloads(app)) == [b"a", b"b"]


def test_ticks_come_from_the_start_up_to_the_end(app, add, midnight, hours, advance):
    schedule = add(start=at(midnight + 2 * HOUR), end=at(midnight + 4 * HOUR))
    assert schedule.upcoming(after=at(midnight)) == [at(midnight + 2 * HOUR), at(midnight + 3 * HOUR)]
    pass_hours(app, advance, 6)
    entry = app.inspector.schedule("s")
    assert (hours(), entry.next, entry.overdue, entry.skipped) == ([2, 3], None, False, 0)


def test_jitter_delays_the_task_and_not_its_tick(app, add, midnight, hours, advance):
    offset = add(jitter=1800, grace=30).offset
    assert offset == 150.461 and app.inspector.schedule("s").next == at(midnight + HOUR + offset)
    advance(midnight + HOUR + offset - 5 - now(app))
    assert (due(app), app.inspector.schedule("s").overdue) == (0, False)
    advance(6)
    assert (due(app), hours()) == (1, [1])


def test_outages_and_steps_of_the_clock_are_met_alike(app, add, hours, advance):
    add()
    advance(5 * HOUR)
    assert [entry.id for entry in app.inspector.find_schedules(overdue=True)] == ["s"]
    for step in 0, 1000 * HOUR, -1000 * HOUR, HOUR:
        advance(step)
        due(app)
    assert (hours(), app.inspector.schedule("s").skipped) == ([5, 6, 1005], 4 + 999)


def test_a_run_enqueues_now_under_the_policy(app, url, add, midnight, hours):
    add(task=Task("t", unique=True))
    inspector = Inspector(url)
    inspector.pause_schedule("s")
    handle = inspector.run_schedule("s")
    assert handle.info().scheduled_for.timestamp() == pytest.approx(now(app), abs=30)
    with pytest.raises(DuplicateTaskError):
        inspector.run_schedule("s")
    assert [event.task_id for event in inspector.schedule_history("s")] == [handle.id]


@pytest.mark.parametrize("options", [{}, {"unique": Unique.latest()}, {"task_id": "x"}], ids=str)
def test_a_backfill_runs_every_past_tick_in_order(app, url, add, midnight, options):
    seen = []
    report = app.task(name="t", **options)(lambda: seen.append(current().scheduled_for))
    add("@daily", report)
    inspector, span = Inspector(url), (at(midnight - 3 * DAY), at(midnight))
    ticks = inspector.schedule_ticks("s", *span)
    assert ticks == [at(midnight - days * DAY) for days in (3, 2, 1)]
    assert len(inspector.backfill_schedule("s", *span)) == 3
    burst(app, concurrency=5 if options else 1)
    assert seen == ticks
    assert inspector.schedule_ticks("s", at(midnight), at(midnight + 9 * DAY)) == [at(midnight)]


def test_a_backfill_that_cannot_be_whole_enqueues_nothing(app, midnight):
    save(app, task=Task("t", unique=Unique.latest()))
    with pytest.raises(UsageError, match="at most 10,000 ticks: end this one at"):
        app.inspector.backfill_schedule("s", at(midnight - 10_001 * HOUR), at(midnight))
    holder = app.inspector.run_schedule("s")
    with pytest.raises(DuplicateTaskError, match="backfill once it has ended"):
        app.inspector.backfill_schedule("s", at(midnight - DAY), at(midnight))
    assert [task.id for task in tasks(app)] == [holder.id] and holder.info().scheduled_for > at(midnight)


@pytest.mark.parametrize(
    "unique",
    [True, 90, Unique(by="n"), Unique.serial(key="k"), Unique.debounce(1, 9, key=lambda n: n + 1)],
    ids=["unique", "lock", "by", "key", "function"],
)
def test_a_stored_task_is_the_one_that_the_code_would_enqueue(app, new_app, redis, midnight, advance, unique):
    @app.task(unique=unique, fair=lambda n: n * 2, priority=3, tags="x", timeout=1.5, headers={"a": "b"})
    def report(n: int, day: datetime | None = None): ...

    task = report.task(7, at(midnight))
    save(app, task=task, tz=timezone(timedelta(hours=2)))
    (bare := new_app()).before_tick(lambda schedule, task, tick: task.using(max_retry=1))
    pass_hours(bare, advance, 1)
    (event,) = app.inspector.schedule_history("s")
    info = app.inspector.task("default", event.task_id)
    assert (info.payload, info.fair_key, info.priority, info.tags) == (task.payload, "14", 3, ("x",))
    assert (info.timeout, info.headers, info.max_retry) == (1.5, {"a": "b"}, 1)
    assert redis.keys(f"*:unique:{task.unique_key()[0]}") or redis.hexists(
        "asynq:{default}:keys", task.unique_key()[0]
    )
    assert not app.inspector.save_schedule(app.inspector.load_schedule("s"))


def test_each_tick_of_a_batch_has_its_own_context_in_enqueue_hooks(app, midnight, advance):
    trace, ended = ContextVar("trace", default=None), []

    @app.client.around_enqueue
    def hook(batch):
        assert trace.get() is None
        trace.set(batch.schedule.name)
        yield
        ended.append((trace.get(), batch.handles[0].info().payload.decode()))

    for name in "abc":
        save(app, task=Task("t", name.encode()), name=name)
    pass_hours(app, advance, 1)
    assert sorted(ended) == [(name, name) for name in "abc"]


def test_schedules_are_listed_by_page_and_searched_by_name(app, new_app, midnight, advance):
    app.schedule("@daily", Task("t"), name="Zed-in-code")
    due(app)
    names = [f"report:{n:03}" for n in range(600)]

    async def fill():
        saving = app.inspector.save_schedule.aio
        await asyncio.gather(*(saving(Schedule("@hourly", Task("t"), name=name)) for name in names))

    asyncio.run(fill())

    def found(*text, **paging):
        page = app.inspector.find_schedules(*text, **paging)
        return [entry.id for entry in page], page.total, page.next_cursor

    assert found(size=3) == (["Zed-in-code", *names[:2]], 601, 3)
    assert found(size=3, cursor=599) == (names[-2:], 601, None)
    assert found("REPORT:1", size=4, page=2) == (names[104:108], 100, 8)
    assert (found("zed"), found("[*")) == ((["Zed-in-code"], 1, None), ([], 0, None))
    advance(HOUR)
    assert asyncio.run(Scheduler(new_app(), queues=["other"]).run_due()) == 0
    assert due(app) == 600
    save(app, "@every 1m", name="z-late")
    advance(600)
    assert [entry.id for entry in app.inspector.schedules(most_stored=2)][1:] == [*names[:2], "z-late"]


def test_it_gets_the_apps_zone_and_keeps_its_queue(new_app):
    save(app := new_app(tz="Asia/Tokyo"), "0 9 * * *")
    assert app.inspector.schedule("s").spec == "CRON_TZ=Asia/Tokyo 0 9 * * *"
    with pytest.raises(QueueNotEmptyError, match="stored schedules"):
        app.inspector.delete_queue("default", force=True)


def test_one_that_cannot_be_read_holds_up_no_other_and_can_be_deleted(app, redis, hours, advance, caplog):
    save(app, name="damaged")
    save(app)
    redis.hset("asynq:{default}:schedule:damaged", "definition", b"\xc1")
    pass_hours(app, advance, 1)
    assert hours() == [1] and "cannot read the schedule 'damaged'" in caplog.text
    assert app.inspector.schedule("damaged").type == "(unreadable)"
    assert app.inspector.delete_schedule("damaged")


def test_the_test_kit_ticks_stored_schedules(app):
    app.schedule("@every 8h", Task("shift"), jitter=60)
    with testing.isolated(app) as q:
        q.advance(8 * HOUR - now(app) % (8 * HOUR) + 120)
        save(app, "@every 6h", Task("stored"))
        q.advance(DAY, schedules=True)
        assert (len(q.enqueued("stored")), len(q.enqueued("shift"))) == (4, 3)


@pytest.mark.parametrize(
    ("act", "error", "hint"),
    [
        (lambda i: i.save_schedule(Schedule("@daily", Task("t"))), UsageError, "with a name="),
        (lambda i: i.save_schedule(Schedule("@daily", Task("t"), name="s ")), UsageError, "a space"),
        (
            lambda i: i.save_schedule(Schedule("@daily", Task("t"), name="s"), replace=False),
            UsageError,
            "exists",
        ),
        (lambda i: Schedule("@daily", Task("t"), start=at(2e9), end=at(2e9)), UsageError, "after its start"),
        (lambda i: Schedule("@daily", Task("t"), end=datetime(2030, 1, 1)), UsageError, "no time zone"),
        (lambda i: i.pause_schedule("s", until=at(1e9)), UsageError, "has passed"),
        (lambda i: i.backfill_schedule("s", at(1e9), at(1e8)), UsageError, "after its start"),
        (lambda i: i.pause_schedule("absent"), ScheduleNotFoundError, "soloq cron list"),
        (lambda i: i.run_schedule("absent"), ScheduleNotFoundError, "soloq cron list"),
    ],
)
def test_bad_input_is_refused(app, act, error, hint):
    save(app)
    before = app.inspector.schedules()
    with pytest.raises(error, match=hint):
        act(app.inspector)
    assert app.inspector.schedules() == before


@pytest.mark.parametrize("meanwhile", ["edit", "delete"])
@pytest.mark.parametrize("is_late", [False, True])
def test_an_edit_undoes_no_change_since_its_schedule_was_loaded(app, monkeypatch, meanwhile, is_late):
    inspector, other = app.inspector, Schedule("@weekly", Task("t"), name="s")
    inspector.save_schedule(Schedule("@daily", Task("t"), name="s"))
    assert inspector.save_schedule(
        Schedule("@hourly", Task("t"), name="s"), replace=inspector.load_schedule("s")
    )
    loaded, locate = inspector.load_schedule("s"), changes.locate

    def change():
        inspector.save_schedule(other) if meanwhile == "edit" else inspector.delete_schedule("s")

    def locate_and_change(*arguments):
        found = yield from locate(*arguments)
        change()
        return found

    monkeypatch.setattr(changes, "locate", locate_and_change) if is_late else change()
    with pytest.raises((UsageError, ScheduleNotFoundError), match=r"meanwhile|has no schedule"):
        inspector.save_schedule(Schedule("@yearly", Task("t"), name="s"), replace=loaded)
    assert [each.spec for each in inspector.schedules()] == ["@weekly"] * (meanwhile == "edit")


def test_a_backfill_leaves_the_tick_that_waits_out_its_jitter(app, add, midnight, hours, advance):
    assert add(jitter=HOUR / 2).offset > 60
    advance_to(app, HOUR, 1)
    since = datetime.fromtimestamp(midnight + HOUR - 1, UTC)
    assert app.inspector.backfill_schedule("s", since, since + timedelta(days=1)) == []
    advance(HOUR / 2)
    due(app)
    assert hours().count(1) == 1
