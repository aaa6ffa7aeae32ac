"""OpenTelemetry spans for enqueues and attempts, named by the messaging conventions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from weakref import WeakSet

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer, TracerProvider
from opentelemetry.util.types import AttributeValue

from soloq.app.app import App
from soloq.app.context import current
from soloq.app.error_log import masked_traceback
from soloq.client.client import Client
from soloq.client.prepare import Batch
from soloq.errors import RevokeTask, Snooze
from soloq.model.secrets import scrubbed
from soloq.model.task import Task


def instrument(target: App | Client, tracer_provider: TracerProvider | None = None) -> None:
    """Trace enqueues and attempts with OpenTelemetry. A second call changes nothing.

    Args:
        target: An `App`, or a `Client` to trace only its enqueues.
        tracer_provider: By default, OpenTelemetry's global provider.
    """
    client = target.client if isinstance(target, App) else target
    tracer = trace.get_tracer("soloq", version("soloq"), tracer_provider)
    if client not in _traced:
        _traced.add(client)
        client.around_enqueue(partial(_sending, tracer))
    if isinstance(target, App) and target not in _traced:
        _traced.add(target)
        target.middleware(partial(_processing, tracer))


_traced: WeakSet[App | Client] = WeakSet()


@contextmanager
def _span(
    tracer: Tracer,
    operation: str,
    queue: str | None,
    kind: SpanKind,
    tasks: Sequence[Task],
    links: list[Link] | None = None,
) -> Iterator[Span]:
    attributes: dict[str, AttributeValue] = {
        "messaging.system": "soloq",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
    }
    if queue is not None:
        attributes["messaging.destination.name"] = queue
    name = operation if queue is None else f"{operation} {queue}"
    with tracer.start_as_current_span(
        name, None, kind, attributes, links, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield span
        except (Snooze, RevokeTask):
            raise
        except BaseException as error:
            if span.is_recording():
                payloads = b"".join(task.payload for task in tasks)
                message, stack = scrubbed(str(error), payloads), masked_traceback(error, payloads)
                span.record_exception(error, {"exception.message": message, "exception.stacktrace": stack})
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(StatusCode.ERROR, type(error).__qualname__)
            raise


def _describe(span: Span, task: Task, id: str) -> None:
    span.set_attributes(
        {
            "messaging.message.id": id,
            "messaging.message.body.size": len(task.payload),
            "soloq.task.type": task.type,
        }
    )


def _sending(tracer: Tracer, batch: Batch) -> Iterator[None]:
    queues = {task.options.queue for task in batch.tasks}
    queue = queues.pop() if len(queues) == 1 else None
    with _span(tracer, "send", queue, SpanKind.PRODUCER, batch.tasks) as span:
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        if carrier:
            # A context that the caller put into the headers stands.
            batch.tasks = [task.using(headers={**carrier, **task.headers}) for task in batch.tasks]
        if batch.schedule is not None:
            span.set_attribute("soloq.schedule", batch.schedule.name)
        if len(batch.tasks) > 1:
            span.set_attribute("messaging.batch.message_count", len(batch.tasks))
        yield
        if len(batch.handles) == 1:
            _describe(span, batch.tasks[0], batch.handles[0].id)
            span.set_attribute("soloq.outcome", batch.handles[0].outcome.value)


def _processing(tracer: Tracer, task: Task) -> Iterator[None]:
    attempt = current()
    sent_in = propagate.extract(task.headers)
    sender = trace.get_current_span(sent_in).get_span_context()
    token = context.attach(sent_in)
    try:
        with _span(
            tracer, "process", attempt.queue, SpanKind.CONSUMER, [task], [Link(sender)] * sender.is_valid
        ) as span:
            _describe(span, task, attempt.id)
            span.set_attribute("soloq.task.retried", attempt.retried)
            yield
    finally:
        context.detach(token)
