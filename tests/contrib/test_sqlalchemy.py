"""enqueue_on_commit, against SQLAlchemy and SQLite."""

import asyncio
import gc
import weakref
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import IntegrityError, SAWarning
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session, sessionmaker

from soloq import App, PayloadError, Task, UsageError
from soloq.contrib.sqlalchemy import add_outbox, enqueue_on_commit
from tests.support.workers import Hand


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
def engine(app, tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    add_outbox(app, engine, Base.metadata)
    Base.metadata.create_all(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def session(engine):
    with Session(engine) as session:
        yield session


@pytest.fixture
def ship(app):
    @app.task(unique=True)
    def ship(order: int) -> None: ...

    return ship


@pytest.fixture
def shipped(ship):
    hand = Hand(ship.definition.client.store)
    return lambda: [
        ship.definition.read_arguments(attempt.message.payload)["order"] for attempt in hand.claim()
    ]


def test_tasks_go_out_in_order_at_the_commit_and_only_once(session, ship, shipped):
    session.add(Order(id=1))
    enqueue_on_commit(session, ship, 1)
    session.flush()
    enqueue_on_commit(session, ship, order=2)
    assert shipped() == []
    session.commit()
    assert shipped() == [1, 2]
    session.commit()
    assert shipped() == []


@pytest.mark.parametrize("ending", [Session.rollback, Session.close])
def test_an_abandoned_transaction_leaves_no_task_and_no_lock(session, ship, redis, ending):
    enqueue_on_commit(session, ship, 1)
    ending(session)
    session.commit()
    assert redis.keys() == []


@pytest.mark.parametrize("mode", ["conditional_savepoint", "rollback_only", "create_savepoint"])
@pytest.mark.parametrize(
    "steps",
    [
        "add enqueue flush",
        "add flush enqueue",
        "add enqueue",
        "read add enqueue",
        "add enqueue rollback",
        "enqueue rollback",
        "add enqueue flush rollback",
        "add enqueue flush add enqueue",
        "begin_nested add enqueue flush",
        "begin_nested add enqueue",
        "begin_nested add enqueue flush release",
        "add enqueue flush outer_rollback",
    ],
)
@pytest.mark.parametrize("ending", ["closed", "open", "dropped"])
def test_in_an_outer_transaction_a_session_keeps_its_task_just_if_it_keeps_its_data(
    engine, ship, mode, steps, ending
):
    with engine.connect() as connection:
        connection.execute(text("delete from orders"))
        sessions = [Session(connection, join_transaction_mode=mode)]
        own = {
            "add": lambda: sessions[0].add(Order()),
            "enqueue": lambda: enqueue_on_commit(sessions[0], ship, 1),
            "read": lambda: sessions[0].get(Order, 2),
            "release": lambda: sessions[0].get_nested_transaction().commit(),
            "outer_rollback": connection.rollback,
        }
        for step in steps.split():
            (own.get(step) or getattr(sessions[0], step))()
        if ending == "closed":
            sessions[0].close()
        elif ending == "dropped":
            sessions.clear()
            gc.collect()
        connection.execute(text("select 1"))
        connection.commit()
        counts = saved(connection)
    in_savepoint = mode == "create_savepoint" or ("begin_nested" in steps and "release" not in steps)
    is_kept = "flush" in steps and "rollback" not in steps and not (in_savepoint and ending == "closed")
    assert counts == [is_kept, is_kept]


def saved(connection):
    return [connection.scalar(text(f"select count(*) from {t}")) for t in ("orders", "soloq_outbox")]


@pytest.mark.parametrize("ending", ["commit", "close", "flush"])
@pytest.mark.parametrize("outer_ending", ["commit", "rollback"])
def test_a_session_that_binds_its_models_to_a_connection(engine, ship, redis, ending, outer_ending):
    with engine.connect() as connection:
        connection.execute(text("delete from orders"))
        session = Session(binds={Base: connection})
        session.add(Order())
        enqueue_on_commit(session, ship, 1)
        session.flush()
        getattr(session, ending)()
        getattr(connection, outer_ending)()
        assert saved(connection) == [outer_ending == "commit"] * 2
    assert redis.keys() == []


@pytest.mark.parametrize("name", ["before_flush", "after_flush", "pending_to_persistent"])
def test_a_call_from_a_flush_is_saved_by_the_outer_commit(engine, ship, name):
    with engine.begin() as connection, Session(connection) as session:
        event.listen(session, name, lambda *_: enqueue_on_commit(session, ship, 1))
        session.add(Order())
        session.flush()
    with engine.connect() as connection:
        assert saved(connection) == [1, 1]


def test_an_assignment_that_changes_nothing_needs_no_flush(engine, ship):
    with engine.begin() as connection, Session(connection) as session:
        session.add(order := Order(id=1))
        session.flush()
        order.id = 1
        enqueue_on_commit(session, ship, 1)
    with engine.connect() as connection:
        assert saved(connection) == [1, 1]


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ("savepoint order rollback", 0),
        ("savepoint order close rollback", 0),
        ("savepoint order commit", 1),
        ("order savepoint close rollback", 1),
        ("order savepoint order savepoint order commit rollback order", 2),
        ("savepoint savepoint order commit order rollback order", 1),
    ],
)
def test_a_task_shares_the_fate_of_a_savepoint_on_an_outer_connection(engine, ship, steps, kept):
    with engine.connect() as connection:
        connection.execute(text("delete from orders"))
        session = Session(connection, join_transaction_mode="rollback_only")
        for number, step in enumerate(steps.split()):
            if step == "order":
                session.add(Order(id=number))
                enqueue_on_commit(session, ship, number)
                session.flush()
            elif step == "savepoint":
                connection.begin_nested()
            else:
                getattr(session if step == "close" else connection.get_nested_transaction(), step)()
        connection.commit()
        assert saved(connection) == [kept, kept]


def test_a_savepoint_that_is_rolled_back_around_an_open_session_takes_its_task(engine, ship):
    with engine.connect() as connection:
        connection.execute(text("delete from orders"))
        savepoint, session = connection.begin_nested(), Session(connection)
        session.add(Order())
        enqueue_on_commit(session, ship, 1)
        session.flush()
        with pytest.warns(SAWarning, match="deassociated"):
            savepoint.rollback()
        connection.commit()
        assert saved(connection) == [0, 0]


@pytest.mark.parametrize("ending", ["close", "flush"])
def test_an_outer_commit_that_cannot_save_a_task_saves_no_data(engine, ship, ending):
    with engine.connect() as connection:
        connection.execute(text("drop table soloq_outbox"))
        connection.commit()
        connection.execute(text("insert into orders values (1)"))
        session = Session(connection)
        session.get(Order, 1)
        enqueue_on_commit(session, ship, 1)
        getattr(session, ending)()
        with pytest.raises(UsageError, match="needs the table"):
            connection.commit()
        connection.rollback()
        assert connection.scalar(text("select count(*) from orders")) == 0


def test_an_async_session_that_is_open_at_the_outer_commit(engine, ship):
    async def main():
        async_engine = create_async_engine(engine.url.set(drivername="sqlite+aiosqlite"))
        async with async_engine.begin() as connection:
            session = AsyncSession(connection)
            session.add(Order(id=1))
            enqueue_on_commit(session, ship, 1)
            await session.flush()
        await session.close()
        await async_engine.dispose()

    asyncio.run(main())
    with engine.connect() as connection:
        assert saved(connection) == [1, 1]


def test_a_commit_that_fails_enqueues_nothing(session, ship, redis):
    session.execute(text("insert into orders values (1)"))
    session.add(Order(id=1))
    enqueue_on_commit(session, ship, 1)
    with pytest.raises(IntegrityError):
        session.commit()
    session.rollback()
    session.commit()
    assert redis.keys() == []


def test_a_savepoint_takes_its_tasks_with_it(session, ship, shipped):
    with session.begin():
        enqueue_on_commit(session, ship, 1)
        with session.begin_nested():
            enqueue_on_commit(session, ship, 2)
        with suppress(KeyError), session.begin_nested():
            enqueue_on_commit(session, ship, 3)
            with session.begin_nested():
                enqueue_on_commit(session, ship, 4)
            raise KeyError
        assert shipped() == []
        session.begin_nested()
        enqueue_on_commit(session, ship, 5)
    assert shipped() == [1, 2, 5]


def test_a_released_savepoint_falls_with_its_transaction(session, ship, redis):
    with session.begin_nested():
        enqueue_on_commit(session, ship, 1)
    session.rollback()
    assert redis.keys() == []


def test_a_duplicate_does_not_raise_after_the_commit(session, ship, shipped):
    ship.enqueue(1)
    for order in 1, 2, 2:
        enqueue_on_commit(session, ship, order)
    session.commit()
    assert shipped() == [1, 2]


def test_bad_input_raises_before_the_commit(session, ship, url):
    with pytest.raises(PayloadError, match="order"):
        enqueue_on_commit(session, ship, "one")
    with pytest.raises(PayloadError, match="past the limit"):
        enqueue_on_commit(session, App(url, max_payload=1).client, Task("raw", b"long"))
    with pytest.raises(UsageError, match="takes a task function"):
        enqueue_on_commit(session, print)
    with pytest.raises(UsageError, match="Session"):
        enqueue_on_commit(None, ship, 1)


def test_a_scoped_session_and_a_raw_task(engine, client):
    session = scoped_session(sessionmaker(engine))
    enqueue_on_commit(session, client, Task("raw", b"x"), task_id="raw")
    session.commit()
    assert client.handle("raw").info().payload == b"x"


def test_an_async_session(engine, ship, shipped):
    async def main():
        async_engine = create_async_engine(engine.url.set(drivername="sqlite+aiosqlite"))
        async with AsyncSession(async_engine) as session:
            enqueue_on_commit(session, ship, 1)
            await session.rollback()
            async with session.begin():
                session.add(Order(id=2))
                enqueue_on_commit(session, ship, 2)
                savepoint = await session.begin_nested()
                enqueue_on_commit(session, ship, 3)
                await savepoint.rollback()
        await async_engine.dispose()

    asyncio.run(main())
    assert shipped() == [2]


def test_the_inner_session_of_an_async_one_does_not_block_the_loop(engine, app, ship, shipped, monkeypatch):
    monkeypatch.setattr(type(app.client.store), "run", lambda *_: pytest.fail("a blocking call"))

    async def main():
        async_engine = create_async_engine(engine.url.set(drivername="sqlite+aiosqlite"))
        async with AsyncSession(async_engine) as session, session.begin():
            await session.run_sync(enqueue_on_commit, ship, 1)
        await async_engine.dispose()

    asyncio.run(main())
    monkeypatch.undo()
    assert shipped() == [1]


@pytest.mark.parametrize("on_the_class", [False, True])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_call_from_an_after_commit_listener_goes_out_with_that_commit(
    engine, ship, shipped, on_the_class, used_before
):
    factory, orders = sessionmaker(engine), iter([2, 3])
    with factory() as session:
        target = factory if on_the_class else session
        event.listen(target, "after_commit", lambda session: enqueue_on_commit(session, ship, next(orders)))
        session.add(Order(id=1))
        if used_before:
            enqueue_on_commit(session, ship, 1)
        session.commit()
        assert shipped() == [1, 2][not used_before :]
        session.commit()
        assert shipped() == [3]


@pytest.mark.parametrize(("ending", "orders"), [(Session.commit, [1]), (Session.rollback, [])])
def test_a_call_from_the_commit_of_a_savepoint_waits_for_the_transaction(
    session, ship, shipped, ending, orders
):
    event.listen(session, "after_commit", lambda _: enqueue_on_commit(session, ship, 1), once=True)
    with session.begin_nested():
        session.add(Order(id=1))
    assert shipped() == []
    ending(session)
    assert shipped() == orders


@pytest.mark.parametrize(
    ("name", "ending", "orders"),
    [
        ("before_commit", Session.commit, [1]),
        ("after_flush", Session.commit, [1]),
        ("after_rollback", Session.rollback, []),
    ],
)
def test_a_call_from_another_listener_shares_the_fate_of_the_transaction(
    session, ship, shipped, name, ending, orders
):
    event.listen(session, name, lambda *_: enqueue_on_commit(session, ship, 1), once=True)
    session.add(Order(id=1))
    ending(session)
    session.commit()
    assert shipped() == orders


def test_an_after_commit_listener_of_an_async_session(engine, ship, shipped):
    async def main():
        async_engine = create_async_engine(engine.url.set(drivername="sqlite+aiosqlite"))
        async with AsyncSession(async_engine) as session, session.begin():
            event.listen(
                session.sync_session, "after_commit", lambda inner: enqueue_on_commit(inner, ship, 1)
            )
        await async_engine.dispose()

    asyncio.run(main())
    assert shipped() == [1]


def test_sessions_that_share_their_info_keep_their_own_tasks(engine, session, ship, shipped):
    enqueue_on_commit(session, ship, 1)
    with Session(engine, info=session.info) as other:
        enqueue_on_commit(other, ship, 2)
        other.commit()
    assert shipped() == [2]
    session.info.clear()
    session.commit()
    assert shipped() == [1]


def test_a_session_that_is_never_closed_is_not_kept_alive(engine, ship):
    session = Session(engine)
    enqueue_on_commit(session, ship, 1)
    alive = weakref.ref(session)
    del session
    gc.collect()
    assert alive() is None


def test_a_connection_that_is_never_closed_is_not_kept_alive(engine, ship):
    connection = engine.connect()
    connection.begin()
    enqueue_on_commit(Session(connection), ship, 1)
    alive = weakref.ref(connection)
    del connection
    gc.collect()  # The session, and with it the last reference from outside.
    gc.collect()
    assert alive() is None
