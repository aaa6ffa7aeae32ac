"""soloq with the features that a job's `extras` turn on.

policy         a name in POLICIES           keys, shift  a task's key is (number - shift) % keys
model, items   a nested argument            options      any of the task's options
failing        every nth task raises        sleep        seconds that a first attempt sleeps
queues         spread over that many        groups       spread over that many, and aggregated
limit          fleet-wide concurrency       tracing      a middleware and OpenTelemetry
outcome        what enqueues must report    schedule     a yearly periodic task
priorities     spread over that many
"""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.contenders.workload import job, ledger, mark
from benchmarks.job import DIGITS
from soloq import App, Limit, Task, Unique

POLICIES = {
    "lock": lambda: 3600,
    "unique": lambda: Unique(by="key"),
    "once_per": lambda: Unique.once_per(3600, by="key"),
    "latest": lambda: Unique.latest(by="key"),
    "debounce": lambda: Unique.debounce(0.05, by="key"),
    "serial": lambda: Unique.serial(by="key"),
}

extra = job.extras.get
failing, sleep, keys, shift = extra("failing"), extra("sleep"), extra("keys", sys.maxsize), extra("shift", 0)


@asynccontextmanager
async def announce(_app: App) -> AsyncIterator[None]:
    Path(job.folder, f"{os.getpid()}.ready").touch()
    yield


def nested(kind: str, items: int) -> Any:
    base, decorate = object, dataclass
    if kind == "pydantic":
        from pydantic import BaseModel

        base, decorate = BaseModel, lambda model: model

    @decorate
    class Item(base):
        sku: str
        price: float
        tags: list[str]

    @decorate
    class Order(base):
        customer: int
        items: list[Item]

    return Order(customer=7, items=[Item(sku=f"sku-{n}", price=n / 4, tags=["a", "b"]) for n in range(items)])


async def handle(text: str, key: int) -> int:
    mark(text)
    if sleep and ledger.runs[int(text[:DIGITS])] == 1:
        await asyncio.sleep(sleep)
    if failing and key % failing == 0:
        raise ValueError("failing on purpose")
    return key


app = App(job.url, lifespan=announce)
options = dict(extra("options", {}))
if extra("policy") in POLICIES:
    options["unique"] = POLICIES[extra("policy")]()
if extra("limit"):
    options["limit"] = Limit("bench", concurrent=extra("limit"))

if order := extra("model") and nested(extra("model"), extra("items")):

    @app.task(name="bench", **options)
    async def task(text: str, order: type(order)) -> None:
        mark(text)
else:
    task = app.task(name="bench", **options)(handle)

senders = [task]
if extra("queues"):
    senders = [task.using(queue=f"q{n}") for n in range(extra("queues"))]
if extra("priorities"):
    senders = [task.using(priority=n + 1) for n in range(extra("priorities"))]
if extra("groups"):
    senders = [task.using(group=f"g{n}") for n in range(extra("groups"))]

    @app.aggregator(grace_period=1, max_size=100)
    def combine(_group: str, tasks: list[Task]) -> Task:
        return batch.task([json.loads(member.payload)["text"] for member in tasks])

    @app.task
    async def batch(texts: list[str]) -> None:
        for text in texts:
            mark(text)


if extra("schedule"):
    app.schedule("@yearly", Task("yearly", queue="q0"))

if extra("tracing"):
    sys.path.append(f"{sys.prefix}/aside")
    from opentelemetry.sdk.trace import TracerProvider

    from soloq.contrib.otel import instrument

    # Every span is recorded. Exporting them would measure the exporter.
    instrument(app, TracerProvider())

    @app.middleware
    async def pass_on(task: Task, call_next: Any) -> Any:
        return await call_next(task)


def arguments(text: str) -> tuple[Any, str, Any]:
    number = int(text[:DIGITS])
    return senders[number % len(senders)], text, order or (number - shift) % keys


def enqueue(text: str) -> None:
    sender, *values = arguments(text)
    sender.enqueue(*values)


async def aenqueue(text: str) -> None:
    sender, *values = arguments(text)
    await sender.aenqueue(*values)


async def aenqueue_many(texts: Iterable[str]) -> None:
    tasks = (sender.task(text, value) for sender, text, value in map(arguments, texts))
    outcomes = {handle.outcome for handle in await app.client.aenqueue_many(tasks)}
    if unexpected := outcomes - {extra("outcome", "created")}:
        raise RuntimeError(f"Enqueueing gave {unexpected}")
