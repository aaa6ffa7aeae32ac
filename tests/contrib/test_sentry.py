"""The Sentry integration, against the real SDK with a transport that sends nothing."""

import asyncio
import logging
import threading

import pytest
import sentry_sdk
from sentry_sdk.integrations.dedupe import DedupeIntegration
from sentry_sdk.integrations.logging import LoggingIntegration

from soloq import RevokeTask, Schedule, SkipRetry, Snooze, Task
from soloq.contrib.sentry import instrument
from soloq.testing import isolated
from tests.supervisor.command import WorkerCommand
from tests.support.workers import advance, burst


class Inbox(sentry_sdk.Transport):
    def __init__(self):
        super().__init__()
        self.items = []

    def capture_envelope(self, envelope):
        self.items += envelope.items

    def of(self, type):
        sentry_sdk.flush()
        return [item.payload.json for item in self.items if item.type == type]

    def errors(self):
        return [event["exception"]["values"][-1]["type"] for event in self.of("event")]

    def attempts(self):
        """The trace, the parent and the status of each attempt's span."""
        spans = [each["contexts"]["trace"] for each in self.of("transaction")]
        for batch in self.of("span"):
            spans += [
                span | {"op": span["attributes"].get("sentry.op", {}).get("value")} for span in batch["items"]
            ]
        return [span for span in spans if span.get("op") == "queue.process"]


@pytest.fixture
def inbox(app):
    inbox = Inbox()
    sentry_sdk.init(
        "http://key@127.0.0.1:1/1",
        transport=inbox,
        traces_sample_rate=1,
        default_integrations=False,
        integrations=[DedupeIntegration(), LoggingIntegration(event_level=logging.ERROR)],
    )
    instrument(app)
    instrument(app)
    yield inbox
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.mark.parametrize("is_async", [False, True])
def test_concurrent_and_later_tasks_each_have_their_own_scope(app, inbox, is_async):
    barrier = asyncio.Barrier(4) if is_async else threading.Barrier(4)

    def mark(name):
        sentry_sdk.set_tag(name, "yes")
        sentry_sdk.set_user({"id": name})
        sentry_sdk.add_breadcrumb(message=name)

    def work(name: str) -> None:
        mark(name)
        barrier.wait(20)
        raise KeyError(name)

    async def awork(name: str) -> None:
        mark(name)
        await barrier.wait()
        raise KeyError(name)

    function = app.task(name="work", max_retry=0)(awork if is_async else work)
    names = {function.enqueue(f"n{number}").id: f"n{number}" for number in range(8)}
    burst(app, concurrency=4)
    sentry_sdk.capture_message("outside")

    *events, outside = inbox.of("event")
    assert len(events) == 8 and not outside.get("tags") and not outside.get("user", {}).get("id")
    for event in events:
        name = names.pop(event["tags"]["soloq.task_id"])
        assert [tag for tag in event["tags"] if not tag.startswith("soloq.")] == [name]
        assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == [name]
        assert (event["user"]["id"], event["transaction"]) == (name, "work")


def test_each_failed_attempt_is_one_event(app, inbox):
    @app.task(max_retry=3, retry_delay=0, tags="eu")
    def broken() -> None:
        raise KeyError

    app.on_error(lambda task, error: sentry_sdk.capture_exception(error))
    broken.enqueue()
    burst(app)
    events = inbox.of("event")
    assert [event["contexts"]["soloq"]["attempt"] for event in events] == [1, 2, 3, 4]
    assert [event["tags"]["soloq.will_retry"] for event in events] == ["true"] * 3 + ["false"]
    assert events[0]["contexts"]["soloq"]["task_tags"] == ["eu"]
    assert events[0]["exception"]["values"][0]["stacktrace"]["frames"][-1]["function"] == "broken"


def test_control_exceptions_are_not_errors(app, inbox):
    app.is_failure = lambda error: not isinstance(error, EOFError)

    @app.task
    def control(number: int) -> None:
        raise [Snooze(60), RevokeTask(), SkipRetry("no"), EOFError()][number]

    for number in range(4):
        control.enqueue(number)
    burst(app, concurrency=1)
    assert inbox.errors() == []
    assert [span["status"] == "ok" for span in inbox.attempts()] == [True, True, True, False]


def test_timeouts_crashes_and_the_cause_of_a_skip_are_errors(app, inbox, hand):
    @app.task(timeout=0.05, max_retry=0)
    async def slow() -> None:
        await asyncio.Event().wait()

    @app.task
    def gives_up() -> None:
        raise SkipRetry from KeyError()

    crashed = slow.enqueue()
    hand.claim()
    slow.enqueue()
    gives_up.enqueue()
    advance(app.client.store, 120)
    burst(app)
    assert crashed.info().state == "archived"
    assert sorted(inbox.errors()) == ["LeaseExpiredError", "SkipRetry", "TaskTimeoutError"]


def test_an_attempt_continues_its_producers_trace(app, inbox):
    function = app.task(name="f", headers={"baggage": "tenant=a"})(lambda: None)
    start = getattr(sentry_sdk, "start_transaction", sentry_sdk.start_span)
    with sentry_sdk.isolation_scope(), start(name="request") as request:
        headers = function.enqueue().info().headers
    assert headers["baggage"].startswith("tenant=a,") and "sentry-trace_id" in headers["baggage"]
    burst(app)
    (attempt,) = inbox.attempts()
    assert attempt["trace_id"] == request.trace_id
    assert attempt["parent_span_id"] == headers["sentry-trace"].split("-")[1] != request.span_id


def test_schedules_check_in(app, inbox):
    app.handler("good")(lambda task: None)
    app.handler("bad")(lambda task: 1 / 0)
    app.schedule("@hourly", Task("good", timeout=120), name="sync", tz="Europe/Paris")
    app.schedule("@every 1h", Task("bad", max_retry=0), name="Billing/EU")
    app.schedule_provider(lambda: [Schedule("@hourly", Task("good"), name="tenant-1")])
    with isolated(app) as queue:
        queue.advance(3600, schedules=True)
        app.client.enqueue(Task("good"))
        assert queue.drain(raises=False) == 4
    by_slug = {}
    for each in inbox.of("check_in"):
        by_slug.setdefault(each["monitor_slug"].split("-")[0], []).append(each)
    statuses = {slug: [each["status"] for each in found] for slug, found in by_slug.items()}
    assert statuses == {"sync": ["in_progress", "ok"], "billing": ["in_progress", "error"]}
    started, ended = by_slug["sync"]
    assert started["check_in_id"] == ended["check_in_id"]
    assert started["monitor_config"] == {
        "schedule": {"type": "crontab", "value": "0 * * * *"},
        "timezone": "Europe/Paris",
        "checkin_margin": 5,
        "max_runtime": 3,
    }
    assert by_slug["billing"][0]["monitor_config"]["schedule"] == {
        "type": "interval",
        "value": 60,
        "unit": "minute",
    }
    assert len({span["trace_id"] for span in inbox.attempts()}) == 4


@pytest.mark.parametrize(
    ("spec", "reason"),
    [("0 0 15W * *", "no 15W"), ("0 0 L-2 * *", "no L-2"), ("@every 1h1s", "whole minutes")],
)
def test_a_schedule_that_sentry_cannot_express_runs_with_one_warning(app, inbox, caplog, spec, reason):
    app.handler("t")(lambda task: None)
    app.schedule(spec, Task("t"), name=spec)
    with isolated(app) as queue:
        queue.advance(3 * 3600 if "@" in spec else 70 * 86400, schedules=True)
        assert queue.drain() >= 2
    assert (inbox.of("check_in"), caplog.text.count(reason)) == ([], 1)


@pytest.mark.parametrize(("type", "error"), [("fail", "ZeroDivisionError"), ("hang", "TaskTimeoutError")])
def test_events_are_flushed_before_a_process_exits_or_is_killed(url, client, tmp_path, type, error):
    client.enqueue(Task(type), max_retry=1, timeout=0.1 if type == "hang" else 60)
    env = {"SOLOQ_URL": url, "EVENTS": str(tmp_path / "events")}
    command = WorkerCommand(
        tmp_path / "log", "tests.contrib.sentry_app", "--burst", "--kill-after=0", env=env
    )
    try:
        assert command.wait() == 0
    finally:
        command.kill()
    assert (tmp_path / "events").read_text().split() == [error]


def test_a_paused_schedule_checks_in_for_each_tick(app, inbox):
    app.schedule("@hourly", Task("t"), name="sync")
    with isolated(app) as queue:
        app.inspector.pause_schedule("sync")
        queue.advance(1, schedules=True)
        before = len(inbox.of("check_in"))
        for _ in range(6):
            queue.advance(1800, schedules=True)
        assert queue.drain() == 0
    assert [(c["monitor_slug"], c["status"]) for c in inbox.of("check_in")[before:]] == [("sync", "ok")] * 3
