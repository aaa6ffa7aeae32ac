"""The outbox through SQLAlchemy."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from sqlalchemy import MetaData, create_engine, event
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from soloq import App, Task, Unique, UsageError, flow
from soloq.contrib.sqlalchemy import add_outbox, enqueue_on_commit, outbox_status
from soloq.contrib.sqlalchemy.outbox import databases_of
from soloq.features.outbox import service
from soloq.features.outbox import store as outbox_store
from soloq.features.outbox.metrics import OutboxCollector
from soloq.features.outbox.table import Table
from soloq.testing import isolated
from tests.features.outbox.producer import POINTS
from tests.features.outbox.shop import async_url, every_database, marker_lives, replaced, stranded
from tests.support.servers import ClusterSet, RedisServer, wait_for
from tests.support.workers import Hand, burst, serving


@every_database
def test_tasks_go_out_at_the_commit_and_a_relay_leaves_nothing_behind(shop, redis):
    with Session(shop.engine) as session, session.begin():
        enqueue_on_commit(session, shop.ship, 1)
        with session.begin_nested():
            enqueue_on_commit(session, shop.ship, 2)
        with suppress(KeyError), session.begin_nested():
            enqueue_on_commit(session, shop.ship, 3)
            raise KeyError
        session.begin_nested()
        enqueue_on_commit(session, shop.ship, 4)
        assert redis.keys() == []
    assert shop.app.inspector.queue_info("default").pending == 3
    assert marker_lives(redis) == [-1] * 3
    burst(shop.app, concurrency=1)
    assert (shop.ran, shop.rows) == ([(1, 0), (2, 0), (4, 0)], 0)
    assert [life > 2 * outbox_store.READ_VALID_MS for life in marker_lives(redis)] == [True] * 3


def test_a_repair_leaves_markers_alone_so_that_no_task_is_sent_twice(shop):
    with Session(shop.engine) as session, session.begin():
        enqueue_on_commit(session, shop.ship, 1)
    assert [each.code for each in shop.app.inspector.diagnose(repair=True) if each.repairable] == []
    burst(shop.app, concurrency=1)
    assert (shop.ran, shop.rows) == ([(1, 0)], 0)


@pytest.mark.parametrize("how", ["open savepoint", "before_commit"])
def test_the_row_is_in_the_transaction_that_commits(shop, how):
    seen = []
    count = "select count(*) from soloq_outbox"
    event.listen(shop.engine, "commit", lambda c: seen.append(c.exec_driver_sql(count).scalar()), once=True)
    with Session(shop.engine) as session, session.begin():
        session.connection()
        if how == "open savepoint":
            session.begin_nested()
            session.begin_nested()
            enqueue_on_commit(session, shop.ship, 1)
        else:
            event.listen(session, "before_commit", lambda s: enqueue_on_commit(s, shop.ship, 1))
    assert seen == [1]


@every_database
def test_a_commit_that_fails_leaves_no_row_and_no_task(shop, redis):
    with Session(shop.engine) as session:
        event.listen(session, "before_commit", lambda _: 1 / 0, once=True)
        enqueue_on_commit(session, shop.ship, 1)
        with pytest.raises(ZeroDivisionError):
            session.commit()
        session.rollback()
        session.commit()
    assert (shop.rows, redis.keys()) == (0, [])


PRODUCER = """
import asyncio, os, sys
from sqlalchemy import MetaData, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
import psycopg, aiosqlite, sqlalchemy.dialects.postgresql, sqlalchemy.dialects.sqlite
from soloq import App, Task
from soloq.contrib.sqlalchemy import add_outbox, enqueue_on_commit
from soloq.contrib.sqlalchemy.outbox import databases_of
from soloq.features.outbox.service import relay
from tests.features.outbox.producer import die_at

def produce(redis, url, style, order, point):
    app, task = App(redis), Task.json("ship", {"order": int(order)})
    engine = (create_async_engine if style == "async" else create_engine)(url)
    add_outbox(app, engine, MetaData())
    die_at(point)

    async def commit():
        async with AsyncSession(engine) as session, session.begin():
            enqueue_on_commit(session, app.client, task)

    if style == "async":
        asyncio.run(commit())
    else:
        with Session(engine) as session, session.begin():
            enqueue_on_commit(session, app.client, task)
    (database,) = databases_of(app.client)
    with database.open() as table:
        relay(database.outbox, table)

for line in sys.stdin:
    if (child := os.fork()) == 0:
        produce(*line.strip().split("|"))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def producer():
    """One interpreter that forks for each run, which saves the imports."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", PRODUCER], cwd=Path(__file__).parents[3], **pipes
    ) as process:

        def run(*words):
            print(*words, sep="|", file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield run


@every_database
@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_producer_that_is_killed_at_each_point(producer, shop, url, redis, style):
    database = async_url(shop.url) if style == "async" else shop.url
    for order, point in enumerate(POINTS):
        assert producer(url, database, style, order, point) == -signal.SIGKILL
        # What was sent finishes, and leaves no trace but its marker, before the relay comes.
        hand = Hand(shop.app.client.store)
        for attempt in hand.claim():
            shop.ran.append((json.loads(attempt.message.payload)["order"], 0))
            hand.settle(attempt)
        burst(shop.app)
        assert shop.ran == [(committed, 0) for committed in range(1, order + 1)], point
        assert shop.rows == 0
    assert -1 not in marker_lives(redis)


POLICIES = {
    "none": {},
    "task_id": {"task_id": "one"},
    "reuse_id": {"task_id": "one", "reuse_id": True},
    "unique": {"unique": True},
    "timed lock": {"unique": 60},
    "serial": {"unique": Unique.serial(by="order")},
    "latest": {"unique": Unique.latest(by="order")},
    "once_per": {"unique": Unique.once_per(60)},
    "debounce": {"unique": Unique.debounce(5)},
}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_second_send_after_the_task_has_finished_stores_nothing(shop, advance, hand, policy):
    with replaced(Table, "mark_sent", lambda *_, **__: None):
        shop.commit(shop.ship.using(**POLICIES[policy]), 1)
    advance(10)
    hand.forward()
    (attempt,) = hand.claim()
    hand.settle(attempt)
    advance(86400)
    shop.relay()
    assert (shop.rows, shop.app.inspector.queue_info("default").size) == (0, 0)


def test_a_row_that_was_refused_as_a_duplicate_is_not_admitted_later(shop, hand):
    shop.ship.using(unique=True).enqueue(1)
    with replaced(Table, "mark_sent", lambda *_, **__: None):
        shop.commit(shop.ship.using(unique=True), 1)
    hand.settle(*hand.claim())
    shop.relay()
    assert (shop.rows, hand.claim()) == (0, [])


def test_a_sender_that_sleeps_until_the_marker_is_gone_sends_nothing(shop, redis, hand):
    unsent = Table.unsent

    def read_then_sleep(*arguments):
        rows = unsent(*arguments)
        with replaced(Table, "unsent", unsent):
            shop.relay()
        if rows:
            hand.settle(*hand.claim())
            redis.delete(*redis.keys("*:outbox_marker:*"))
            time.sleep(0.6)
        return rows

    with replaced(outbox_store, "READ_VALID_MS", 500), replaced(Table, "unsent", read_then_sleep):
        shop.commit(shop.ship.using(unique=True), 1)
    assert (shop.app.inspector.queue_info("default").processed_total, hand.claim()) == (1, [])


def test_a_producer_that_sleeps_after_its_commit_until_the_marker_is_gone_sends_nothing(shop, redis, hand):
    def relay_then_sleep(_):
        shop.relay()
        hand.settle(*hand.claim())
        redis.delete(*redis.keys("*:outbox_marker:*"))
        time.sleep(0.6)

    with replaced(outbox_store, "READ_VALID_MS", 500), Session(shop.engine) as session, session.begin():
        event.listen(session, "after_commit", relay_then_sleep)
        enqueue_on_commit(session, shop.ship, 1)
    assert (shop.app.inspector.queue_info("default").processed_total, hand.claim()) == (1, [])


def test_a_producer_whose_clock_is_wrong_still_sends(shop):
    shop.app.client.store.session.skew_ms = 3_600_000
    shop.commit(shop.ship, 1)
    assert shop.app.inspector.queue_info("default").pending == 1


@every_database
@pytest.mark.parametrize(("policy", "steps"), [(Unique.serial, [1, 2, 3]), (Unique.latest, [3])])
def test_a_key_keeps_its_order_behind_stranded_rows(shop, policy, steps):
    ship = shop.ship.using(unique=policy(by="order"))
    with stranded():
        shop.commit(ship, 7, 1)
        shop.commit(ship, 8, 1)
        shop.commit(ship, 7, 2)
    shop.commit(ship, 7, 3)
    assert outbox_status(shop.app)[0].unsent == 1
    burst(shop.app)
    assert [step for order, step in shop.ran if order == 7] == steps


@every_database
def test_several_relays_and_a_producer_at_once_store_each_task_once_and_in_order(shop):
    ship = shop.ship.using(unique=Unique.serial(by="order"))
    with stranded(), Session(shop.engine) as session, session.begin():
        for step in range(150):
            for order in range(4):
                enqueue_on_commit(session, ship if order else shop.ship, order, step)
    with ThreadPoolExecutor(3) as threads:
        relays = [threads.submit(shop.relay) for _ in range(3)]
        for order in range(1, 4):
            shop.commit(ship, order, 150)
    for relay in relays:
        assert relay.exception() is None
    burst(shop.app)
    assert sorted(step for order, step in shop.ran if not order) == list(range(150))
    for key in range(1, 4):
        assert [step for order, step in shop.ran if order == key] == list(range(151))
    assert shop.rows == 0


@every_database
@pytest.mark.parametrize("style", ["sync", "async"])
def test_commits_succeed_while_redis_is_stopped_and_a_worker_catches_up(
    open_shop, tmp_path, caplog, monkeypatch, style
):
    monkeypatch.setattr(service, "POLL_EVERY", 0.02)
    with RedisServer(tmp_path / "redis") as server:
        shop = open_shop(App(server.url))
        app, ship = shop.app, shop.ship.using(unique=Unique.serial(by="order"))
        if style == "async":
            app, engine = App(server.url), create_async_engine(async_url(shop.url))
            add_outbox(app, engine, MetaData())
            ship = app.task(name="ship", unique=Unique.serial(by="order"))(shop.ship.function)

        async def commit(step):
            async with AsyncSession(engine) as session, session.begin():
                enqueue_on_commit(session, ship, 1, step)
            await engine.dispose()

        server.stop()
        for step in range(3):
            asyncio.run(commit(step)) if style == "async" else shop.commit(ship, 1, step)
        assert caplog.text.count("a worker will send them later") == 1
        shop.sql("update soloq_outbox set committed_at = committed_at - 100")
        (registry := CollectorRegistry()).register(OutboxCollector(app))
        labels = {"database": outbox_status(app)[0].database}
        assert 100 < registry.get_sample_value("soloq_outbox_oldest_unsent_age_seconds", labels) < 200
        assert registry.get_sample_value("soloq_outbox_unsent_rows", labels) == 3
        server.start()
        with serving(app):
            wait_for(lambda: len(shop.ran) == 3 and not shop.rows, "the relay")
        assert shop.ran == [(1, 0), (1, 1), (1, 2)]
        assert registry.get_sample_value("soloq_outbox_oldest_unsent_age_seconds", labels) == 0
        app.client.close()


@every_database
def test_rows_that_cannot_be_sent_stay_and_block_no_others(shop, redis, caplog):
    serial = shop.ship.using(unique=Unique.serial(by="order"))
    with stranded():
        shop.commit(serial, 1, 1)
        shop.sql("update soloq_outbox set entry = :junk", junk=b"junk")
        shop.commit(serial, 1, 2)
        shop.commit(shop.ship.using(delay=1000), 2)
        shop.commit(shop.ship, 3)
    redis.set("asynq:{default}:scheduled", "of the wrong type")
    shop.relay()
    redis.delete("asynq:{default}:scheduled")
    errors = [error for (error,) in shop.sql("select error from soloq_outbox order by id")]
    assert ["cannot be read" in errors[0], "WRONGTYPE" in errors[1], len(errors)] == [True, True, 2]
    assert outbox_status(shop.app)[0][1:3] == (2, 2)
    assert "stays in table" in caplog.text
    shop.sql("update soloq_outbox set retry_at = 0")
    burst(shop.app)
    assert sorted(shop.ran) == [(1, 2), (3, 0)]
    assert (shop.rows, shop.app.inspector.queue_info("default").scheduled) == (1, 1)


def test_a_key_keeps_its_order_while_redis_is_full(shop, redis):
    ship = shop.ship.using(unique=Unique.serial(by="order"))
    redis.config_set("maxmemory", 1)
    try:
        for step in range(5):
            shop.commit(ship, 1, step)
    finally:
        redis.config_set("maxmemory", 0)
    assert outbox_status(shop.app)[0][1:3] == (5, 0)
    shop.app.client.close()
    shop.commit(ship, 1, 5)
    burst(shop.app)
    assert shop.ran == [(1, step) for step in range(6)]


def test_a_delay_counts_from_the_commit(shop):
    with stranded():
        for id, delay in ("late", 50), ("waiting", 1000):
            shop.commit(shop.ship.using(task_id=id, delay=delay), 1)
    shop.sql("update soloq_outbox set committed_at = committed_at - 100")
    shop.relay()
    assert shop.ship.handle("late").info().state == "pending"
    assert shop.ship.handle("waiting").info().next_process_at.timestamp() - time.time() == pytest.approx(
        900, 0.03
    )


@every_database
def test_a_relayed_task_is_stored_as_a_direct_one_is(shop, redis):
    @shop.app.task(unique=Unique(by="name"), fair="name", priority=5, tags=["a"], retention=60, max_retry=3)
    def report(name: str, body: str, pages: int = 1) -> None: ...

    def stored():
        fields = redis.hgetall("asynq:{reports}:t:id")
        # It starts with the time of the enqueue.
        fields[b"tags"] = fields[b"tags"].partition(b"\n")[2]
        shop.app.inspector.delete_queue("reports", force=True)
        return fields

    far = datetime(2100, 1, 1, tzinfo=UTC)
    call = report.using(task_id="id", queue="reports", headers={"h": "é"}, at=far, deadline=far, timeout=9)
    call.enqueue("ü", body="x" * 300_000)
    direct = stored()
    with stranded(), Session(shop.engine) as session, session.begin():
        enqueue_on_commit(session, call, "ü", body="x" * 300_000)
    shop.relay()
    assert stored() == direct != {}


def test_enqueue_hooks_run_once_in_the_callers_context(shop):
    @contextmanager
    def stamp(batch):
        batch.tasks = [task.using(headers={"request": requests.pop()}) for task in batch.tasks]
        yield

    requests = ["17"]
    shop.app.client.enqueue_hooks.append(stamp)
    with stranded():
        shop.commit(shop.ship.using(task_id="id"), 1)
    shop.relay()
    assert shop.ship.handle("id").info().headers == {"request": "17"}


def test_each_database_has_its_own_outbox_and_each_app_its_own_rows(shop, new_app, tmp_path):
    second = create_engine(f"sqlite:///{tmp_path}/second.db")
    add_outbox(shop.app, second, MetaData()).create(second)
    other = new_app()
    add_outbox(other, shop.engine, MetaData(), name="other")
    with stranded():
        shop.commit(shop.ship, 1)
        shop.commit(other.client, Task("other"))
        with Session(binds={shop.table.to_metadata(MetaData()): second}) as session, session.begin():
            session.connection(bind_arguments={"bind": second})
            enqueue_on_commit(session, shop.ship, 2)
    assert [status.unsent for status in outbox_status(shop.app)] == [2, 1]
    burst(shop.app)
    assert sorted(shop.ran) == [(1, 0), (2, 0)]
    assert shop.sql("select task_type from soloq_outbox") == [("other",)]
    second.dispose()


@every_database
def test_without_the_table_the_commit_fails_and_names_the_remedy(shop, redis):
    shop.table.drop(shop.engine)
    with Session(shop.engine) as session:
        enqueue_on_commit(session, shop.ship, 1)
        with pytest.raises(UsageError, match=r"needs the table soloq_outbox.*Alembic"):
            session.commit()
    assert redis.keys() == []
    shop.table.create(shop.engine)
    shop.commit(shop.ship, 1)
    burst(shop.app)
    assert shop.ran == [(1, 0)]


def test_without_add_outbox_the_call_fails_and_names_the_remedy(shop, new_app):
    for app, engine in (new_app(), shop.engine), (shop.app, create_engine("sqlite://")):
        with Session(engine) as session, pytest.raises(UsageError, match=r"Call add_outbox\("):
            enqueue_on_commit(session, app.client, Task("raw"))


@pytest.mark.parametrize("mode", ["conditional_savepoint", "create_savepoint"])
def test_a_task_waits_for_the_outer_transaction_of_its_session(shop, redis, mode):
    with shop.engine.connect() as connection:
        for order, end in enumerate([connection.rollback, connection.commit]):
            connection.begin()
            with Session(connection, join_transaction_mode=mode) as session, session.begin():
                enqueue_on_commit(session, shop.ship, order)
            assert redis.keys() == []
            end()
    assert shop.sql("select committed_at from soloq_outbox") == [(None,)], "a delay has not begun"
    burst(shop.app)
    assert shop.ran == [(1, 0)]


def test_a_session_that_is_open_at_the_outer_commit_loses_no_task_and_doubles_none(shop):
    with shop.engine.connect() as connection:
        session = Session(connection)
        for order, end in enumerate([connection.rollback, connection.commit]):
            connection.begin()
            enqueue_on_commit(session, shop.ship, order)
            end()
        session.commit()
    burst(shop.app)
    assert shop.ran == [(1, 0)]


def test_a_session_that_owns_its_connections_transaction_sends_at_once(shop):
    with shop.engine.connect() as connection, Session(connection) as session, session.begin():
        enqueue_on_commit(session, shop.ship, 1)
    assert shop.app.inspector.queue_info("default").pending == 1


def test_under_the_test_kit_a_task_does_not_wait_for_the_outer_transaction(shop):
    with isolated(shop.app) as q, shop.engine.connect() as connection, connection.begin() as outer:
        with Session(connection, join_transaction_mode="create_savepoint") as session, session.begin():
            enqueue_on_commit(session, shop.ship, 1)
        assert (q.drain(), shop.ran) == (1, [(1, 0)])
        outer.rollback()


def test_servers_that_differ_only_in_their_sockets_are_told_apart(app):
    first, second = (create_engine(f"postgresql+psycopg:///shop?host=/run/{name}") for name in "ab")
    add_outbox(app, first, MetaData())
    with Session(second) as session, pytest.raises(UsageError, match=r"Call add_outbox\("):
        enqueue_on_commit(session, app.client, Task("raw"))
    add_outbox(app, second, MetaData())
    assert len({database.name for database in databases_of(app.client)}) == 2


def test_a_call_from_after_commit_is_saved_too(shop):
    with stranded(), Session(shop.engine) as session, session.begin():
        event.listen(session, "after_commit", lambda s: enqueue_on_commit(s, shop.ship, 1))
    assert shop.rows == 1


def test_producers_keep_the_table_small_when_no_relay_runs(shop):
    with Session(shop.engine) as session, session.begin():
        for order in range(1100):
            enqueue_on_commit(session, shop.ship, order)
    assert (shop.rows, shop.app.inspector.queue_info("default").pending) == (0, 1100)


@pytest.mark.long
def test_on_a_cluster(open_shop, tmp_path):
    with ClusterSet(tmp_path / "cluster", shards=2) as cluster:
        shop = open_shop(App(cluster.url))
        with stranded():
            for order in range(4):
                shop.commit(shop.ship.using(queue=f"q{order}"), order)
        shop.commit(shop.ship, 4)
        burst(shop.app, queues=["default", "q0", "q1", "q2", "q3"])
        assert (sorted(shop.ran), shop.rows) == ([(order, 0) for order in range(5)], 0)


def test_arguments_in_the_wrong_order_are_refused(app):
    with pytest.raises(UsageError, match=r"write add_outbox\(app, engine, Base.metadata\)"):
        add_outbox(app, MetaData(), create_engine("sqlite://"))


@every_database
def test_a_long_line_behind_a_refused_row_blocks_no_other_key_and_passes_it_in_the_end(shop):
    ship = shop.ship.using(unique=Unique.serial(by="order"))
    with stranded(), Session(shop.engine) as session, session.begin():
        for step in range(800):
            enqueue_on_commit(session, ship, 1, step)
        enqueue_on_commit(session, shop.ship.using(task_id="other"), 2)
    entry = outbox_store.decode_entry(shop.sql("select entry from soloq_outbox order by id limit 1")[0][0])
    entry.params["rule"] = "not a rule"
    first = f"id = {shop.sql('select min(id) from soloq_outbox')[0][0]}"
    shop.sql(f"update soloq_outbox set entry = :entry where {first}", entry=outbox_store.encode_entry(entry))
    for unsent in 800, 800, 1:
        shop.relay()
        assert (shop.ship.handle("other").info().state, shop.rows) == ("pending", unsent)
        shop.sql("update soloq_outbox set retry_at = 0")


def test_a_workflow_starts_through_the_outbox(shop):
    @shop.app.workflow
    async def fulfil(order: int) -> None:
        await shop.ship.run(order, 1)
        await shop.ship.run(order, 2)

    with stranded():
        shop.commit(fulfil, 7)
    burst(shop.app)
    assert shop.ran == [(7, 1), (7, 2)]


def test_signals_that_start_a_run_arrive_once_and_in_order(shop):
    @shop.app.workflow
    async def chat() -> list[str]:
        return [await flow.signal("message") for _ in range(3)]

    def say(text):
        shop.commit(chat.using(task_id="chat", signal=("message", text), retention=60))

    with stranded():
        say("first")
    with replaced(Table, "mark_sent", lambda *_, **__: None):
        say("zwölf")
    say("last")
    burst(shop.app)
    assert (chat.handle("chat").result(timeout=5), shop.rows) == (["first", "zwölf", "last"], 0)


def test_a_signal_that_its_run_refuses_is_logged(shop, caplog):
    @shop.app.workflow(max_retry=0)
    async def chat() -> None:
        raise KeyError

    chat.using(task_id="chat").enqueue()
    burst(shop.app)
    shop.commit(chat.using(task_id="chat", signal=("message", "late")))
    assert "Signal 'message' is dropped: run 'chat'" in caplog.text


def test_a_commit_needs_only_one_connection_of_the_pool(shop, new_app):
    app, engine = new_app(), create_engine(shop.url, pool_size=1, max_overflow=0, pool_timeout=1)
    add_outbox(app, engine, MetaData())
    with Session(engine) as session, session.begin():
        enqueue_on_commit(session, app.client, Task("raw"))
    engine.dispose()
    assert app.inspector.queue_info("default").pending == 1
