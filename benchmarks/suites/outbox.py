"""The outbox on PostgreSQL: what it adds to a commit, and the rate of a relay."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from statistics import median
from typing import Any

import soloq
from benchmarks.environments import BenchError
from benchmarks.lab import Lab
from benchmarks.rows import RATE, Measurement, Readings, Row

BARE = Row("outbox.commit-bare", "A PostgreSQL transaction that inserts one row, with fsync off", "ms")
DIRECT = Row("outbox.commit-direct", "The same, then a plain enqueue", "ms")
OUTBOX = Row("outbox.commit", "The same with `enqueue_on_commit`, through the outbox", "ms")
UNIQUE = Row("outbox.commit-unique", "The same for a unique task", "ms")
RELAY = Row("outbox.relay", "Relaying 20,000 rows after an outage", RATE)
MILLION = Row("outbox.relay-million", "Relaying 1,000,000 rows", RATE)
COMMITS = BARE, DIRECT, OUTBOX, UNIQUE
DJANGO_COMMITS = (
    Row("outbox.django-bare", "The transaction that inserts one row, through Django", "ms"),
    Row("outbox.django-direct", "The same, then a plain enqueue", "ms"),
    Row("outbox.django", "The same with `enqueue_on_commit`", "ms"),
    Row("outbox.django-unique", "The same for a unique task", "ms"),
)


@contextmanager
def postgres_engine() -> Iterator[Any]:
    from sqlalchemy import create_engine

    from tests.support import postgres

    if postgres.programs() is None:
        raise BenchError("PostgreSQL was not found. `sh scripts/install-postgres.sh` installs it.")
    with postgres.PostgresServer() as server:
        engine = create_engine(server.url("postgres"))
        yield engine
        engine.dispose()


def commit_times(app: soloq.App, transact: Callable[[soloq.Task | None], None], count: int) -> list[float]:
    """`transact` inserts a row, and puts its task in the outbox if it is given one."""

    def commit(row: Row, order: int) -> float:
        task = soloq.Task.json("ship", {"order": order}, unique=True if row is UNIQUE else None)
        began = time.perf_counter()
        transact(task if row in (OUTBOX, UNIQUE) else None)
        if row is DIRECT:
            app.client.enqueue(task)
        return 1000 * (time.perf_counter() - began)

    rounds = [[commit(row, order) for row in COMMITS] for order in range(count)]
    if app.inspector.queue_info("default").pending != 3 * count:
        raise BenchError("the commits did not store each task once")
    return list(map(median, zip(*rounds, strict=True)))


def sqlalchemy_times(app: soloq.App, engine: Any, count: int) -> list[float]:
    from sqlalchemy import MetaData, text
    from sqlalchemy.orm import Session

    from soloq.contrib.sqlalchemy import add_outbox, enqueue_on_commit

    add_outbox(app, engine, MetaData()).create(engine)
    with engine.begin() as connection:
        connection.execute(text("create table orders (id integer)"))

    def transact(task: soloq.Task | None) -> None:
        with Session(engine) as session, session.begin():
            session.execute(text("insert into orders values (7)"))
            if task:
                enqueue_on_commit(session, app.client, task)

    return commit_times(app, transact, count)


def django_times(url: str, host: str, count: int) -> list[float]:
    """It needs a process of its own, since Django is configured only once."""
    import django
    from django.conf import settings
    from django.core.management import call_command
    from django.db import connection, transaction

    from soloq.contrib.django import enqueue_on_commit, get_app

    database = {"ENGINE": "django.db.backends.postgresql", "HOST": host, "USER": "test", "NAME": "postgres"}
    settings.configure(
        INSTALLED_APPS=["soloq.contrib.django"], DATABASES={"default": database}, SOLOQ={"url": url}
    )
    django.setup()
    call_command("migrate", verbosity=0)
    connection.cursor().execute("create table orders (id integer)")
    app = get_app()

    def transact(task: soloq.Task | None) -> None:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("insert into orders values (7)")
            if task:
                enqueue_on_commit(app.client, task)

    return commit_times(app, transact, count)


def relay_rate(app: soloq.App, engine: Any, count: int) -> float:
    from sqlalchemy import MetaData

    from soloq.contrib.sqlalchemy import add_outbox
    from soloq.contrib.sqlalchemy.outbox import databases_of
    from soloq.features.outbox.service import relay

    add_outbox(app, engine, MetaData()).create(engine)
    (database,), task = databases_of(app.client), soloq.Task.json("ship", {"order": 7})
    with database.open() as table:
        assert table is not None
        for start in range(0, count, 1000):
            table.insert([database.outbox.stage(task).row for _ in range(min(1000, count - start))])
        began = time.perf_counter()
        relay(database.outbox, table)
        seconds = time.perf_counter() - began
        if app.inspector.queue_info("default").pending != count or not table.is_empty():
            raise BenchError("the relay did not store each task once")
    return count / seconds


def commits(lab: Lab) -> Readings:
    with postgres_engine() as engine:
        yield from zip(COMMITS, sqlalchemy_times(soloq.App(lab.url), engine, lab.scaled(1000)), strict=True)


def django_commits(lab: Lab) -> Readings:
    with postgres_engine() as engine, ProcessPoolExecutor(1, get_context("spawn")) as process:
        times = process.submit(django_times, lab.url, engine.url.query["host"], lab.scaled(1000))
        yield from zip(DJANGO_COMMITS, times.result(), strict=True)


def backlog(row: Row, count: int) -> Measurement:
    def measure(lab: Lab) -> Readings:
        with postgres_engine() as engine:
            yield row, relay_rate(soloq.App(lab.url), engine, lab.scaled(count))

    return Measurement((row,), measure, once=row is MILLION)


MEASUREMENTS = [
    Measurement(COMMITS, commits),
    Measurement(DJANGO_COMMITS, django_commits),
    backlog(RELAY, 20_000),
    backlog(MILLION, 1_000_000),
]
