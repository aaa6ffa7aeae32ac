"""Spans, against the OpenTelemetry SDK."""

import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from pydantic import SecretStr

from soloq import DuplicateTaskError, RevokeTask, Task, current, flow
from soloq.contrib.otel import instrument
from soloq.model.secrets import STARS
from tests.support.workers import burst


@pytest.fixture
def provider(app):
    provider = TracerProvider(shutdown_on_exit=False)
    instrument(app, provider)
    instrument(app, provider)
    return provider


@pytest.fixture
def spans(provider):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


@pytest.mark.parametrize("is_async", [False, True])
def test_one_trace_runs_from_the_request_through_every_attempt(app, provider, spans, is_async):
    tracer = provider.get_tracer("shop")

    def work() -> None:
        with tracer.start_as_current_span("query"):
            if not current().retried:
                raise KeyError("not yet")

    async def awork() -> None:
        work()

    flaky = app.task(name="flaky", queue="mail", retry_delay=0, headers={"tenant": "a"})(
        awork if is_async else work
    )
    with tracer.start_as_current_span("request"):
        handle = asyncio.run(flaky.aenqueue()) if is_async else flaky.enqueue()
    assert handle.info().headers.keys() == {"tenant", "traceparent"}
    burst(app)

    (request,), (send,), attempts = spans("request"), spans("send mail"), spans("process mail")
    assert (send.kind, send.parent.span_id) == (SpanKind.PRODUCER, request.context.span_id)
    assert [span.status.status_code for span in attempts] == [StatusCode.ERROR, StatusCode.UNSET]
    assert attempts[0].attributes["error.type"] == "KeyError"
    for attempt, query in zip(attempts, spans("query"), strict=True):
        assert attempt.kind == SpanKind.CONSUMER
        assert attempt.parent.span_id == attempt.links[0].context.span_id == send.context.span_id
        assert query.parent.span_id == attempt.context.span_id
    for span, operation in (send, "send"), (attempts[1], "process"):
        assert span.attributes["messaging.system"] == "soloq"
        assert span.attributes["messaging.operation.type"] == operation
        assert span.attributes["messaging.destination.name"] == "mail"
        assert span.attributes["messaging.message.id"] == handle.id


def test_tracing_does_not_defeat_uniqueness_and_a_duplicate_is_no_error(client, spans):
    client.enqueue(Task("mail"), unique=True)
    with pytest.raises(DuplicateTaskError):
        client.enqueue(Task("mail"), unique=True)
    sent = [(span.attributes["soloq.outcome"], span.status.status_code) for span in spans("send default")]
    assert sent == [("created", StatusCode.UNSET), ("duplicate", StatusCode.UNSET)]


def test_a_bulk_enqueue_has_one_span_and_revoking_is_no_error(app, client, spans):
    @app.handler("mail")
    def revoking(task):
        raise RevokeTask

    client.enqueue_many([Task("mail")] * 3)
    burst(app)

    (send,) = spans("send default")
    assert send.attributes["messaging.batch.message_count"] == 3
    attempts = [(span.parent.span_id, span.status.status_code) for span in spans("process default")]
    assert attempts == [(send.context.span_id, StatusCode.UNSET)] * 3


def test_without_instrument_tasks_carry_no_context(client):
    with TracerProvider(shutdown_on_exit=False).get_tracer("shop").start_as_current_span("request"):
        assert client.enqueue(Task("mail")).info().headers == {}


def test_a_run_and_its_steps_are_one_trace(app, provider, spans):
    @app.task(name="page", queue="pages")
    def page(number: int) -> None: ...

    @app.workflow(name="chapter")
    async def chapter() -> None:
        await page.using(queue="default").run(0)

    @app.workflow(name="book", retention=60)
    async def book() -> None:
        await flow.all(page.run(number) for number in range(3))
        await flow.signal("approved")
        await chapter.run()

    with provider.get_tracer("shop").start_as_current_span("request") as request:
        run = book.enqueue()
    burst(app)
    run.signal("approved")
    burst(app)

    assert run.info().state == "completed"
    sends, attempts = (spans(f"{verb} default") + spans(f"{verb} pages") for verb in ("send", "process"))
    assert {span.context.trace_id for span in sends + attempts} == {request.get_span_context().trace_id}
    assert {span.status.status_code for span in attempts} == {StatusCode.UNSET}
    by_id = {span.context.span_id: span for span in sends + attempts}
    steps = [span for span in attempts if span.attributes["soloq.task.type"] == "page"]
    askers = [by_id[by_id[step.parent.span_id].parent.span_id] for step in steps]
    assert sorted(span.attributes["soloq.task.type"] for span in askers) == ["book"] * 3 + ["chapter"]


def test_a_spans_exception_shows_no_secret(app, spans):
    @app.task(max_retry=0)
    def login(token: SecretStr) -> None:
        raise ValueError(f"refused {token.get_secret_value()}")

    @app.client.around_enqueue
    def refuse_a_second(batch):
        if spans("send default"):
            raise ValueError(batch.tasks[0].payload)
        yield

    secret = SecretStr("hunter2")
    login.enqueue(secret)
    burst(app)
    with pytest.raises(ValueError, match="hunter2"):
        login.enqueue(secret)
    for span in spans("process default")[0], spans("send default")[1]:
        (event,) = span.events
        for text in event.attributes["exception.message"], event.attributes["exception.stacktrace"]:
            assert (STARS in text, "hunter" in text) == (True, False)
