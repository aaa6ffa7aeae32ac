from contextlib import ExitStack

import pytest

from tests.features.outbox.shop import Shop
from tests.support.mysql import mariadb, mysql  # noqa: F401
from tests.support.postgres import postgres  # noqa: F401


@pytest.fixture(scope="module")
def database_urls():
    return {}


@pytest.fixture
def database(request, tmp_path, database_urls):
    """Its URL. PostgreSQL unless the test asks for others."""
    if (kind := getattr(request, "param", "postgres")) == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    if kind not in database_urls:
        server = request.getfixturevalue(kind)
        database_urls[kind] = server.url(server.new_database())
    return database_urls[kind]


@pytest.fixture
def open_shop(database):
    with ExitStack() as stack:

        def open_shop(app, url=database):
            shop = Shop(app, url)
            stack.callback(shop.engine.dispose)
            stack.callback(app.client.close)
            return shop

        yield open_shop


@pytest.fixture
def shop(open_shop, app):
    return open_shop(app)
