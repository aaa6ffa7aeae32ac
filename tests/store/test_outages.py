"""A single server that stops, restarts, forgets its scripts or is badly set up."""

import asyncio
import logging
import threading

import pytest

from soloq import App, Client, OutcomeUnknownError, StoreError, StoreUnavailableError, Task, Worker
from soloq.store.connection import server_checks
from tests.store.load import under_load
from tests.store.tour import tour
from tests.support import audit
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer, free_port, wait_for
from tests.support.workers import burst, serving


@pytest.fixture
def durable(tmp_path):
    with RedisServer(tmp_path, "appendonly yes") as server:
        yield server
        assert audit.problems(server.client()) == []


def test_every_feature_works_through_a_restart(durable):
    tour(durable.url, durable.restart)


def test_a_crash_and_flushed_scripts_under_load_lose_nothing_and_rerun_nothing(durable):
    with under_load(durable.url) as load:
        durable.client().script_flush()
        load.flows()
        durable.kill()
        durable.start()
    assert set(load.runs.values()) == {1}


def test_during_an_outage_an_enqueue_fails_and_afterwards_the_worker_listens_again(durable, caplog):
    app = App(durable.url, redis_timeout=1)
    app.handler("t")(lambda task: b"done")

    def is_listening():
        with durable.client() as redis:
            return redis.pubsub_channels("asynq:*") and redis.info("clients")["blocked_clients"]

    with app.client, serving(app):
        wait_for(is_listening, "the worker to listen")
        durable.stop()
        with pytest.raises(StoreUnavailableError):
            Client(durable.url, redis_timeout=0.2).enqueue(Task("t"))
        wait_for(lambda: "keeps trying" in caplog.text, "the worker's warning")
        durable.start()
        wait_for(is_listening, "the worker to listen again")
        assert Client(durable.url).enqueue(Task("t"), retention=60).result(timeout=30) == b"done"
    assert caplog.text.count("keeps trying") == 1


def test_a_proxy_with_no_server_behind_it_is_tried_a_few_times_and_nothing_is_written():
    with Proxy(free_port()) as nowhere, pytest.raises(StoreUnavailableError):
        Client(nowhere.url, redis_timeout=2).enqueue(Task("t"))
    assert 3 <= nowhere.connections <= 10


def test_an_enqueue_after_a_long_rest_knows_that_nothing_reached_the_dead_server(tmp_path, monkeypatch):
    monkeypatch.setattr("soloq.store.connection.sync_driver.IDLE_CHECK_AFTER", 0)
    with RedisServer(tmp_path) as server, Client(server.url, redis_timeout=0.5) as client:
        Client(server.url).enqueue(Task("t"))
        client.ping()
        server.kill()
        with pytest.raises(StoreUnavailableError):
            client.enqueue(Task("t"))


def test_a_frozen_server_cannot_hold_an_enqueue_past_its_limit(durable):
    connected = Client(durable.url, redis_timeout=1)
    connected.enqueue(Task("t"))
    durable.freeze()
    try:
        with pytest.raises(OutcomeUnknownError):
            connected.enqueue(Task("t"))
        with pytest.raises(StoreUnavailableError):
            asyncio.run(Client(durable.url, redis_timeout=0.2).aenqueue(Task("t")))
    finally:
        durable.thaw()


def test_an_enqueue_waits_while_the_server_is_busy_with_someone_elses_script(tmp_path):
    with RedisServer(tmp_path, "lua-time-limit 10") as server, Client(server.url) as client:
        client.enqueue(Task("t"))
        admin = server.client()
        hog = server.client().connection_pool.make_connection()
        hog.send_command("EVAL", "while true do end", 0)
        with pytest.raises(StoreUnavailableError, match="BUSY"):
            wait_for(Client(server.url, redis_timeout=1).ping, "the script to start")
        threading.Timer(0.1, admin.script_kill).start()
        assert client.enqueue(Task("t")).outcome == "created"


def findings(server):
    store = Client(server.url).store
    return [(finding.level, finding.text) for finding in store.run(server_checks.check_server(store))]


@pytest.mark.parametrize(("policy", "at_risk"), [("allkeys-lru", "tasks"), ("volatile-lru", "uniqueness")])
def test_a_worker_warns_of_eviction_even_where_config_is_forbidden(tmp_path, caplog, policy, at_risk):
    config = "maxmemory 100mb", f"maxmemory-policy {policy}", 'rename-command CONFIG ""'
    with RedisServer(tmp_path, *config) as server:
        app = App(server.url)
        app.handler("t")(print)
        burst(app)
    (warning,) = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert f"evict {at_risk}" in warning.getMessage() and "noeviction" in warning.getMessage()


def test_a_sound_server_has_no_findings_and_one_that_saves_nothing_gets_advice(durable, server):
    durable.client().config_set("maxmemory-policy", "allkeys-lru")
    assert findings(durable) == [], "with no maxmemory, nothing is ever evicted"
    ((level, text),) = findings(server)
    assert level == "advice" and "appendonly" in text


def test_a_worker_refuses_a_server_that_is_too_old(app, monkeypatch):
    monkeypatch.setattr(server_checks, "_OLDEST", (99, 0))
    with pytest.raises(StoreError, match=r"is version \d"):
        Worker(app, queues=["default"], burst=True).run()


@pytest.mark.parametrize(
    ("version", "fit"), [("5.0.14", False), ("6.0.20", False), ("6.2.0", True), ("10.0.1", True)]
)
def test_versions_are_compared_as_numbers(version, fit):
    info = {"redis_version": version, "maxmemory_policy": "noeviction"}
    assert (list(server_checks._judge("redis", info)) == []) is fit
