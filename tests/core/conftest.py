import pytest

from soloq import App
from tests.support.proxy import Proxy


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
