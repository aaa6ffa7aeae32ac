"""Where databases differ: names, locks, schemas and replicas. And rows that are odd, or many."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import MetaData, create_engine, event
from sqlalchemy.orm import Session

from soloq import App, Task, Unique
from soloq.contrib.sqlalchemy import add_outbox, enqueue_on_commit, outbox_status
from soloq.contrib.sqlalchemy.outbox import databases_of
from soloq.features.outbox import service
from soloq.features.outbox import store as outbox_store
from soloq.features.outbox.table import Table
from tests.features.outbox.shop import MYSQL_KINDS, Shop, every_database, replaced, stranded
from tests.support.mysql import MysqlServer
from tests.support.postgres import PostgresServer
from tests.support.servers import RedisServer, wait_for
from tests.support.workers import burst

HERE = Path(__file__).parent


def strand(shop, calls):
    with stranded(), Session(shop.engine) as session, session.begin():
        for function, *arguments in calls:
            enqueue_on_commit(session, function, *arguments)


@every_database
def test_names_that_differ_in_case_or_accent_are_different(shop, new_app):
    queues = ["tenant-Ab3", "tenant-aB3", "résumé", "resume", "😀", "😁"]
    other = new_app()
    add_outbox(other, shop.engine, MetaData(), name="DEFAULT")
    strand(shop, [(other.client, Task("other")), *((shop.ship.using(queue=queue), 1) for queue in queues)])
    shop.relay()
    assert {info.queue: info.pending for info in shop.app.inspector.stats()} == dict.fromkeys(queues, 1)
    assert shop.sql("select task_type from soloq_outbox") == [("other",)]


@pytest.mark.parametrize("database", ["postgres", *MYSQL_KINDS], indirect=True)
@pytest.mark.parametrize("count", [1, 3, 300])
def test_an_open_transaction_holds_up_no_other_row(shop, count):
    serial = shop.ship.using(unique=Unique.serial(by="order"))

    def others():
        shop.commit(serial, 1, count)
        shop.relay()

    with ThreadPoolExecutor(1) as thread, shop.engine.connect() as slow, slow.begin() as transaction:
        for step in range(count):
            # Its rows lie before, among and after the others.
            if step < 3:
                with stranded(), Session(slow) as session, session.begin():
                    enqueue_on_commit(session, serial, 1, -1)
            strand(shop, [(serial, 1, step)])
        with stranded(), Session(slow) as session, session.begin():
            enqueue_on_commit(session, serial, 1, -1)
        thread.submit(others).result(timeout=30)
        assert (shop.rows, shop.app.inspector.queue_info("default").size) == (0, count + 1)
        transaction.rollback()


@every_database
def test_producers_and_relays_at_once_meet_no_deadlock(shop, caplog):
    def produce(order):
        for step in range(40):
            shop.commit(shop.ship.using(unique=Unique.serial(by="order")), order, step)

    def relay():
        while not all(each.done() for each in producers):
            shop.relay()

    with ThreadPoolExecutor(6) as threads:
        producers = [threads.submit(produce, order % 2) for order in range(4)]
        relays = [threads.submit(relay) for _ in range(2)]
    assert [each.exception() for each in producers + relays] == [None] * 6
    shop.relay()
    assert (caplog.text, shop.rows, shop.app.inspector.queue_info("default").size) == ("", 0, 160)


@pytest.mark.parametrize("has_own_outbox", [False, True])
def test_a_tenants_row_goes_where_a_relay_reads(shop, has_own_outbox):
    shop.sql("drop schema if exists tenant cascade; create schema tenant")
    tenant = shop.engine.execution_options(schema_translate_map={None: "tenant"})
    shop.table.create(tenant)
    if has_own_outbox:
        add_outbox(shop.app, tenant, shop.table.metadata)
    with stranded(), Session(tenant) as session, session.begin():
        enqueue_on_commit(session, shop.ship, 1)
    assert [status.unsent for status in outbox_status(shop.app)] == ([0, 1] if has_own_outbox else [1])
    burst(shop.app)
    assert shop.ran == [(1, 0)]


@every_database
def test_alembic_creates_the_table_and_then_finds_no_change(shop):
    def context(connection):
        return MigrationContext.configure(connection, opts={"compare_type": True})

    shop.table.drop(shop.engine)
    with shop.engine.begin() as connection:
        code = render_python_code(produce_migrations(context(connection), shop.table.metadata).upgrade_ops)
        imports = "import sqlalchemy as sa\nfrom sqlalchemy.dialects import mysql\n"
        exec(f"{imports}if True:\n    {code}", {"op": Operations(context(connection))})
        assert compare_metadata(context(connection), shop.table.metadata) == []
    shop.commit(shop.app.client, Task("large", b"x" * 100_000))
    assert shop.app.inspector.queue_info("default").pending == 1


@every_database
def test_a_row_of_format_1_is_sent_before_the_later_ones_of_its_key(shop):
    row = json.loads((HERE / "format_1_row.json").read_text())
    row["entry"] = bytes.fromhex(row["entry"])
    with shop.engine.begin() as connection:
        connection.execute(shop.table.insert(), row)
    shop.commit(shop.ship.using(unique=Unique.serial(by="order")), 1, 2)
    assert [list(info.tags) for info in shop.app.inspector.iter_tasks("default", "pending")] == [["a"]]
    burst(shop.app)
    assert (shop.ran, shop.rows) == ([(1, 1), (1, 2)], 0)


def with_params(**changes):
    def corrupt(data):
        entry = outbox_store.decode_entry(data)
        entry.params |= changes
        return outbox_store.encode_entry(entry)

    return corrupt


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("entry", with_params(delay="soon")),
        ("entry", with_params(id=None)),
        ("entry", with_params(tags=7)),
        ("entry", lambda data: data[:-9]),
        ("entry", "text"),
        ("queue", "a}b"),
        ("queue", b"bytes"),
        ("committed_at", "yesterday"),
    ],
)
def test_a_corrupt_row_is_set_aside(shop, column, value):
    serial = shop.ship.using(unique=Unique.serial(by="order"))
    strand(shop, [(serial, 1, 1)])
    value = value(shop.sql("select entry from soloq_outbox")[0][0]) if callable(value) else value
    shop.sql(f"update soloq_outbox set {column} = :value, retry_at = 1e18, failures = 'x'", value=value)
    strand(shop, [(serial, 1, 2), (shop.ship, 2)])
    burst(shop.app)
    assert (sorted(shop.ran), outbox_status(shop.app)[0][1:3]) == ([(1, 2), (2, 0)], (1, 1))


@every_database
def test_a_row_that_is_too_large_for_redis_is_set_aside_until_redis_takes_it(open_shop, tmp_path):
    with RedisServer(tmp_path / "redis", "proto-max-bulk-len 1mb") as server:
        shop = open_shop(App(server.url))
        strand(shop, [(shop.app.client, Task("large", b"x" * 1_100_000)), (shop.ship, 1)])
        shop.relay()
        assert shop.app.inspector.queue_info("default").pending == 1
        assert outbox_status(shop.app)[0][1:3] == (1, 1)
        assert "proto-max-bulk-len" in shop.sql("select error from soloq_outbox")[0][0]
        server.client().config_set("proto-max-bulk-len", "2mb")
        shop.sql("update soloq_outbox set retry_at = 0")
        shop.relay()
        assert (shop.app.inspector.queue_info("default").pending, shop.rows) == (2, 0)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_the_work_for_a_backlog_grows_with_its_size(shop):
    """SQLite counts the steps of its virtual machine, which no other load on the machine changes."""
    steps, work = [], []
    event.listen(
        shop.engine, "checkout", lambda db, *_: db.set_progress_handler(lambda: steps.append(1), 100)
    )
    serial = shop.ship.using(unique=Unique.serial(by="order"))
    for size in 500, 4000:
        strand(shop, [(serial, size, step) for step in range(size)])
        steps.clear()
        shop.relay()
        work.append(len(steps) / size)
    assert shop.rows == 0 and work[1] < 1.3 * work[0]


def test_a_transaction_that_commits_during_a_relay_keeps_its_order(shop, monkeypatch):
    monkeypatch.setattr(service, "FIRST_READ", 2)
    serial, delete = shop.ship.using(unique=Unique.serial(by="order")), Table.delete
    with shop.engine.connect() as slow:
        slow.begin()
        for step in 1, 2:
            with stranded(), Session(slow) as session, session.begin():
                enqueue_on_commit(session, serial, 1, step)
            strand(shop, [(shop.ship, 2), (shop.ship, 2)])
        with replaced(Table, "delete", lambda *arguments: (delete(*arguments), slow.commit())):
            shop.relay()
    burst(shop.app)
    assert [step for order, step in shop.ran if order == 1] == [1, 2]


def test_a_backlog_that_redis_refuses_holds_up_no_other_queue(open_shop, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "FIRST_READ", 1)
    monkeypatch.setattr(service, "LARGEST_READ", 2)
    with RedisServer(
        tmp_path / "redis", "user default on nopass ~asynq:queues ~asynq:{up}:* &* +@all"
    ) as server:
        shop = open_shop(App(server.url))
        strand(shop, [(shop.ship.using(queue=queue), 1) for queue in ["refused"] * 5 + ["up"]])
        shop.relay()
        assert (server.client().llen("asynq:{up}:pending"), outbox_status(shop.app)[0][1:3]) == (1, (5, 0))


@pytest.mark.long
@pytest.mark.parametrize("kind", ["standby", "subscriber"])
def test_a_replica_of_postgresql_is_left_alone(postgres, app, new_app, kind):
    with PostgresServer("wal_level=logical") as primary:
        shop = Shop(app, primary.url("postgres"))
        strand(shop, [(shop.ship, 1)])
        with (
            PostgresServer(standby_of=primary if kind == "standby" else None) as replica,
            replica.connect() as copy,
        ):
            engine = create_engine(replica.url("postgres"))
            add_outbox(other := new_app(), engine, MetaData()).create(engine, checkfirst=True)
            if kind == "subscriber":
                shop.sql("create publication everything for all tables")
                source = f"host={primary.dir} user=test dbname=postgres"
                copy.execute(f"create subscription everything connection '{source}' publication everything")
            wait_for(lambda: copy.execute("select 1 from soloq_outbox").fetchall(), "the copy")
            (database,) = databases_of(other.client)
            with database.open() as table:
                service.relay(database.outbox, table)
                assert copy.execute("select sent from soloq_outbox").fetchall() == [(False,)]
                assert app.inspector.queues() == []
                copy.execute("select pg_promote()" if kind == "standby" else "drop subscription everything")
                service.relay(database.outbox, table)
                assert app.inspector.queue_info("default").pending == 1
            engine.dispose()
        shop.engine.dispose()


@pytest.fixture(scope="module", params=MYSQL_KINDS)
def pair(request):
    primary = request.getfixturevalue(request.param)
    with MysqlServer(request.param) as replica:
        replica.follow(primary)
        yield primary, replica


def catch_up(primary, replica):
    query = f"show databases like '{primary.new_database()}'"
    wait_for(lambda: replica.replication_error() or replica.sql(query), "the replica")
    assert replica.replication_error() == ""


@pytest.mark.parametrize("read_only", [False, True])
def test_sqlalchemy_leaves_a_replica_alone(pair, app, new_app, read_only):
    primary, replica = pair
    name = primary.new_database()
    engines = [create_engine(server.url(name)) for server in pair]
    add_outbox(app, engines[0], MetaData()).create(engines[0])
    with stranded(), Session(engines[0]) as session, session.begin():
        enqueue_on_commit(session, app.client, Task("raw"), queue="idle")
    catch_up(primary, replica)
    replica.sql(f"set global read_only = {int(read_only)}")
    add_outbox(other := new_app(), engines[1], MetaData(), primary=read_only)
    replica.sql("stop replica")
    burst(other, queues=["default"])
    burst(app, queues=["default"])
    assert replica.sql(f"select sent from {name}.soloq_outbox") == [{"sent": 0}]
    replica.sql("set global read_only = 0")
    replica.sql("start replica")
    catch_up(primary, replica)
    assert (replica.sql(f"select id from {name}.soloq_outbox"), app.inspector.queue_info("idle").size) == (
        [],
        1,
    )
    for engine in engines:
        engine.dispose()


def test_a_primary_that_also_replicates_is_relayed_once_the_app_says_so(pair, app, new_app, caplog):
    server = pair[1]
    server.sql("create database own")
    shop = Shop(app, server.url("own"))
    strand(shop, [(shop.ship, 1)])
    shop.relay()
    assert shop.rows == 1 and "primary=True" in caplog.text
    add_outbox(other := new_app(), shop.engine, MetaData(), primary=True)
    burst(other, queues=["idle"])
    assert (shop.rows, app.inspector.queue_info("default").pending) == (0, 1)
    shop.engine.dispose()


@pytest.mark.parametrize("user", ["root", "shop"])
def test_django_leaves_a_replica_alone(pair, url, user):
    """The replica takes writes, and the user `shop` may not ask whether it is one."""
    primary, replica = pair
    name = primary.new_database()
    primary.sql("create user if not exists shop@localhost")
    primary.sql(f"grant all on {name}.* to shop@localhost")

    def django(step):
        command = [
            sys.executable,
            HERE / "django_with_replica.py",
            step,
            name,
            user,
            primary.socket,
            replica.socket,
        ]
        subprocess.run(command, check=True, env=os.environ | {"SOLOQ_URL": url})

    django("produce")
    catch_up(primary, replica)
    replica.sql("stop replica")
    django("relay")
    assert len(replica.sql(f"select id from {name}.soloq_outbox where not sent")) == 2
    replica.sql("start replica")
    catch_up(primary, replica)
    assert replica.sql(f"select id from {name}.soloq_outbox") == []
