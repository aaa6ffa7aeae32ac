"""soloq.testing, and its pytest fixture."""

import asyncio
import os
import re
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest

from soloq import (
    App,
    Client,
    DuplicateTaskError,
    HandlerNotFoundError,
    Limit,
    Schedule,
    Snooze,
    Task,
    Unique,
    UsageError,
    current,
)
from soloq.testing import isolated
from soloq.worker.service import Service


@pytest.fixture
def q(app):
    with isolated(app) as q:
        yield q


def test_nothing_reaches_the_real_store_and_it_is_used_again_afterwards(app, url, redis):
    earlier = Client(url)
    app.client.ping()
    with isolated(app) as q:
        for client in app.client, earlier, Client(url), Client():
            client.enqueue(Task("mail"))
        assert len(q.enqueued("mail")) == 4
        assert redis.keys() == []
    assert "SOLOQ_URL" not in os.environ
    earlier.enqueue(Task("mail"))
    assert redis.llen("asynq:{default}:pending") == 1


def test_each_isolation_starts_empty_and_at_the_real_time(app):
    with isolated(app) as q:
        due = app.client.enqueue(Task("mail"), task_id="one", delay=60).info().next_process_at
        q.advance(86400)
    with isolated(app) as q:
        assert q.enqueued() == []
        again = app.client.enqueue(Task("mail"), task_id="one", delay=60).info().next_process_at
    assert (again - due).total_seconds() < 3600


def test_enqueued_lists_the_waiting_calls_of_a_function(app, q):
    @app.task
    def reindex(user_id: int, reason: str = "edit") -> None: ...

    reindex.using(delay=30).enqueue(0)
    for user_id in range(1, 100):
        reindex.enqueue(user_id)
    app.client.enqueue(Task("raw", b"\xff"), queue="other", group="batch")

    assert [call.arguments["user_id"] for call in q.enqueued(reindex)] == [*range(1, 100), 0]
    assert q.enqueued(reindex)[0].arguments == {"user_id": 1, "reason": "edit"}
    assert [(call.arguments, call.info.queue) for call in q.enqueued("raw")] == [(b"\xff", "other")]


def test_drain_runs_what_is_due_and_what_that_enqueues_on_the_callers_thread(app, q):
    ran = []

    @app.middleware
    async def passing(task, call_next):
        return await call_next(task)

    @app.task(queue="later")
    async def second() -> None:
        ran.append(("second", threading.current_thread()))

    @app.task(delay=30)
    def first() -> None:
        # No loop is running, which an ORM insists on.
        asyncio.run(asyncio.sleep(0))
        ran.append(("first", threading.current_thread()))
        second.enqueue()

    first.enqueue()
    q.advance(20)
    assert q.drain() == 0
    q.advance(10.1)
    assert q.drain() == 2
    assert ran == [("first", threading.current_thread()), ("second", threading.current_thread())]


def test_drain_raises_the_handlers_error_after_settling_it(app, q):
    heard = []
    app.on_error(lambda task, error: heard.append("error"))
    app.on_archive(lambda task, error: heard.append("archive"))

    @app.task(max_retry=1)
    def broken() -> None:
        raise KeyError("gone")

    handle = broken.enqueue()
    with pytest.raises(KeyError, match="gone"):
        q.drain()
    assert handle.info().state == "retry"
    q.advance(60)
    assert q.drain(raises=False) == 1
    assert (handle.info().state, heard) == ("archived", ["error", "error", "archive"])


def test_drain_raises_for_a_type_with_no_handler(app, q):
    app.client.enqueue(Task("unheard of"))
    with pytest.raises(HandlerNotFoundError):
        q.drain()


def test_drain_ends_a_task_that_loops_for_ever(app, q):
    @app.task
    def restless() -> None:
        raise Snooze(0)

    restless.enqueue()
    with pytest.raises(UsageError, match="still due after 5 runs"):
        q.drain(limit=5)


def test_adrain_runs_in_the_callers_loop(app, q):
    loops = []

    @app.task(retention=60)
    async def double(n: int) -> int:
        loops.append(asyncio.get_running_loop())
        return 2 * n

    async def main():
        handle = await double.aenqueue(21)
        with pytest.raises(UsageError, match="adrain"):
            q.drain()
        assert await q.adrain() == 1
        assert loops == [asyncio.get_running_loop()]
        return await handle.aresult(timeout=0)

    assert asyncio.run(main()) == 42


@pytest.mark.parametrize("unique", [300, Unique.once_per(300)])
def test_periods_of_uniqueness_follow_the_moved_clock(app, q, unique):
    @app.task(unique=unique)
    def charge(order: int) -> None: ...

    charge.enqueue(1)
    if isinstance(unique, Unique):
        q.drain()
    q.advance(200)
    with pytest.raises(DuplicateTaskError):
        charge.enqueue(1)
    q.advance(101)
    assert charge.enqueue(1).outcome == "created"


def test_the_lifespan_runs_around_a_drain_unless_a_state_is_given(url):
    events = []

    @asynccontextmanager
    async def lifespan(app):
        yield "real"
        events.append("closed")

    app = App(url, lifespan=lifespan)
    look = app.task(name="look")(lambda: events.append(current().state))
    for options in {}, {"state": "stand-in"}:
        with isolated(app, **options) as q:
            look.enqueue()
            q.drain()
    assert events == ["real", "closed", "stand-in"]


def test_a_drain_obeys_a_rate_limit_and_counts_only_what_ran(app, q):
    @app.task(limit=Limit("api", rate=2, per=60, concurrent=1))
    def call(n: int) -> None: ...

    for n in range(5):
        call.enqueue(n)
    counts = [q.drain(), q.drain()]
    for _ in range(2):
        q.advance(60)
        counts.append(q.drain())
    assert (counts, q.enqueued()) == ([2, 0, 2, 1], [])


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, "abababab"),
        ({"queues": {"b": 3, "*": 1}}, "bbbabaaa"),
        ({"queues": ["b", "a"], "strict": True}, "bbbbaaaa"),
        ({"queues": ["b"]}, "bbbb"),
    ],
)
def test_a_drain_follows_weights_and_priority(app, q, options, order):
    ran = []
    app.handler("t")(lambda task: ran.append(current().queue))
    app.client.enqueue_many([Task("t", queue=queue) for queue in "aaaabbbb"])
    q.drain(**options)
    assert "".join(ran) == order


def test_under_strict_priority_a_task_that_a_handler_enqueues_goes_first(app, q):
    ran = []

    @app.handler("t")
    def handle(task):
        ran.append(current().queue)
        if current().queue == "low":
            app.client.enqueue(Task("t"), queue="high")

    app.client.enqueue_many([Task("t", queue="low")] * 3)
    q.drain(queues=["high", "low"], strict=True)
    assert ran == ["low", "high"] * 3


def test_a_drain_runs_the_apps_own_services(app, q):
    outbox = [Task("t")]

    class Relay(Service):
        async def run_due(self):
            while outbox:
                await app.client.aenqueue(outbox.pop())

    app.services.append(Relay)
    app.handler("t")(lambda task: None)
    assert q.drain() == 1


def test_a_drain_does_not_interrupt_a_handler_at_its_timeout(app, q):
    @app.task(timeout=0.01, retention=60)
    async def paused_in_a_debugger() -> str:
        await asyncio.sleep(0.05)
        return "done"

    handle = paused_in_a_debugger.enqueue()
    assert (q.drain(), handle.result(timeout=0)) == (1, "done")


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, pytest.fail.Exception])
def test_what_is_no_exception_always_ends_a_drain(app, q, kind):
    @app.task
    def leave() -> None:
        raise kind("now")

    leave.enqueue()
    leave.enqueue()
    with pytest.raises(kind):
        q.drain(raises=False)
    assert [call.info.state for call in q.enqueued()] == ["pending", "retry"]


def test_groups_follow_the_moved_clock(app, q):
    ran = []
    app.handler("*")(lambda task: ran.append((task.type, task.payload)))
    app.aggregator(grace_period=10)(
        lambda group, tasks: Task("digest", b"".join(task.payload for task in tasks))
    )
    for letter in b"a", b"b":
        app.client.enqueue(Task("line", letter), group="news")

    assert q.drain() == 0
    q.advance(3600)
    q.drain()

    assert ran == [("digest", b"ab")]


def test_schedules_tick_only_when_asked_to_and_then_every_time(app, q):
    app.schedule("0 3 * * *", Task("nightly"))
    app.schedule_provider(lambda: [Schedule("@every 8h", Task("shift"))])
    q.advance(86400)
    assert q.drain() == 0

    q.advance(2 * 86400, schedules=True)

    assert [call.info.scheduled_for.hour for call in q.enqueued("nightly")] == [3, 3]
    assert len(q.enqueued("shift")) == 6
    with pytest.raises(UsageError, match="advance by less"):
        q.advance(10 * 365 * 86400, schedules=True)


def script_calls(q):
    (info,) = q.app.client.store.run(
        q.app.client.store.link.request_each([("INFO", "commandstats")])
    ).values()
    return int(re.search(rb"cmdstat_evalsha:calls=(\d+)", info[0])[1])


def test_a_tick_costs_nothing_for_the_schedules_that_are_not_due(app, q):
    for minute in range(40):
        app.schedule(f"{minute} * * * *", Task("t", queue=f"q{minute}"))
    q.advance(0, schedules=True)
    before = script_calls(q)

    q.advance(3600, schedules=True)

    assert script_calls(q) - before < 40 * 25
    assert len(q.enqueued()) == 40
    assert [entry.skipped for entry in app.inspector.schedules()] == [0] * 40


def test_a_drain_of_many_queues_does_not_look_at_them_all_for_each_task(app, q):
    @app.task
    def job(first: bool) -> None:
        if first:
            job.using(queue="late").enqueue(False)

    app.client.enqueue_many(job.using(queue=f"q{n}").task(True) for n in range(100))
    job.enqueue(False)
    before = script_calls(q)

    assert q.drain() == 201
    assert script_calls(q) - before < 201 * 15


def test_a_task_is_due_after_exactly_its_delay(app, q):
    app.handler("*")(lambda task: None)
    for schedules in [False, True] * 5:
        app.client.enqueue(Task("t"), delay=30)
        q.advance(30, schedules=schedules)
        assert q.drain() == 1


def test_isolation_restores_its_own_variable_and_no_other(app, monkeypatch):
    monkeypatch.setenv("SOLOQ_URL", "redis://real.invalid")
    with isolated(app):
        monkeypatch.setenv("OTHER", "kept")
    assert (os.environ["SOLOQ_URL"], os.environ["OTHER"]) == ("redis://real.invalid", "kept")


@pytest.mark.parametrize("name", ["app", "get_app"])
def test_the_fixture_isolates_the_app_that_the_configuration_names(tmp_path, name):
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nsoloq_app = jobs:{name}\npythonpath = .\n")
    (tmp_path / "jobs.py").write_text(
        "import soloq\napp = soloq.App()\n@app.task(unique=True)\ndef reindex(n: int): ...\n"
        "def get_app(): return app\n"
    )
    (tmp_path / "test_jobs.py").write_text(
        "import pytest\nfrom jobs import reindex\n"
        "@pytest.mark.parametrize('again', range(3))\n"
        "def test_it(soloq_queue, again):\n"
        "    reindex.enqueue(1)\n"
        "    assert [call.arguments for call in soloq_queue.enqueued(reindex)] == [{'n': 1}]\n"
    )
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in run.stdout, run.stdout + run.stderr
