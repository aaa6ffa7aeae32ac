"""Each test process has one Redis server. After each test its data is audited, and leaks are looked for."""

import logging
import signal
import threading
from functools import partial

import pytest

from soloq import App
from tests.interop.go import go, go_program, start_go  # noqa: F401
from tests.support import audit, slots, workers
from tests.support.processes import children
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer, wait_for


def pytest_addoption(parser):
    parser.addoption(
        "--shipped-lua", action="store_true", help="run scripts without the check of their slots"
    )


def pytest_configure(config):
    if not config.getoption("shipped_lua"):
        slots.enforce()
    # Under nohup or in a shell's background, the programs that tests signal would inherit these as ignored.
    for number, handler in (signal.SIGHUP, signal.SIG_DFL), (signal.SIGINT, signal.default_int_handler):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, handler)
    config.addinivalue_line("markers", "long: `make test` leaves it to `make test-long`")
    config.addinivalue_line("markers", "spoils_store: the test leaves the store inconsistent on purpose")


@pytest.fixture(autouse=True)
def _no_outside_store(monkeypatch):
    monkeypatch.delenv("SOLOQ_URL", raising=False)


@pytest.fixture(autouse=True)
def _default_log_level():
    """The web demo and the fault suite silence logs, in the process of the test that runs them."""
    for name in "soloq", "soloq.worker":
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server
    assert [line for line in (server.dir / "redis.log").read_text().splitlines() if slots.MARK in line] == []


def _worker_threads():
    return [
        t.name for t in threading.enumerate() if t.name.startswith("soloq-") and "subscriber" not in t.name
    ]


@pytest.fixture
def redis(server, request):
    """A plain redis-py client of the test's empty server."""
    with server.client() as client:
        client.flushall()
        before = children()
        yield client
        wait_for(lambda: not _worker_threads(), "the worker's threads to end", timeout=5)
        assert children() <= before
        if not request.node.get_closest_marker("spoils_store"):
            assert audit.problems(client) == []


@pytest.fixture
def url(server, redis):
    """The URL of the empty server, whose clock starts at the real time."""
    probe = App(server.url).client
    probe.store.session.clock.offset_us = 0
    yield server.url
    probe.close()


@pytest.fixture
def app(url):
    app = App(url)
    yield app
    app.client.close()


@pytest.fixture
def client(app):
    return app.client


@pytest.fixture
def advance(client):
    """`advance(seconds)` moves the clock for every client and worker of `url` in this process."""
    return partial(workers.advance, client.store)


@pytest.fixture
def hand(client):
    return workers.Hand(client.store)


@pytest.fixture
def proxy(server, url):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def remote(proxy):
    """An app that reaches the server through `proxy`."""
    app = App(proxy.url)
    yield app
    app.client.close()


@pytest.fixture
def new_app(url):
    """Makes further apps on the test's store, as other processes would."""
    apps = []
    yield lambda url=url, **options: apps.append(App(url, **options)) or apps[-1]
    for app in apps:
        app.client.close()
