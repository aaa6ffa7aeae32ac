"""Fails when Django or SQLAlchemy moves something that soloq's `internals` modules rely on."""

import asyncio

import pytest
from django.db.utils import ConnectionHandler
from sqlalchemy import MetaData, Table, create_engine
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from soloq.contrib.django import internals
from soloq.contrib.sqlalchemy.internals import await_in_session, binds_of, savepoints_of


def test_a_session_can_await_from_sync_code():
    call = AsyncSession().run_sync(lambda _: await_in_session(asyncio.sleep(0, "done")))
    assert asyncio.run(call) == "done"


def test_a_session_tells_its_binds():
    engine = create_engine("sqlite://")
    assert list(binds_of(Session(binds={Table("t", MetaData()): engine}))) == [engine]


def test_a_connection_tells_its_savepoints():
    engine = create_engine("sqlite://")
    with engine.connect() as connection, connection.begin_nested(), connection.begin_nested():
        assert list(savepoints_of(connection)) == ["sa_savepoint_2", "sa_savepoint_1"]
    engine.dispose()


def test_the_state_of_a_django_connection():
    engines = {"default": "sqlite3", "pooled": "postgresql"}
    handler = ConnectionHandler(
        {alias: {"ENGINE": f"django.db.backends.{name}"} for alias, name in engines.items()}
    )
    connection = handler["default"]
    asks = internals.is_open, internals.is_in_atomic, internals.is_pooled
    assert [ask(connection) for ask in asks] == [False] * 3
    assert isinstance(type(handler["pooled"]).pool, property)
    internals.close_if_stale(connection)
    internals.forget_queries(connection)


def test_a_task_result_takes_its_return_value():
    tasks = pytest.importorskip("django.tasks", reason="django.tasks needs Django 6")
    result = object.__new__(tasks.TaskResult)
    object.__setattr__(result, "status", tasks.TaskResultStatus.SUCCESSFUL)
    internals.set_return_value(result, 7)
    assert result.return_value == 7
