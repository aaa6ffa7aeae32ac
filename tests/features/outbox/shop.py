"""An app with an outbox, through SQLAlchemy, on each database."""

from contextlib import contextmanager

import pytest
from sqlalchemy import MetaData, create_engine, text
from sqlalchemy.orm import Session

from soloq.contrib.sqlalchemy import add_outbox, enqueue_on_commit
from soloq.contrib.sqlalchemy.outbox import databases_of
from soloq.features.outbox.declaration import Outbox
from soloq.features.outbox.service import relay

MYSQL_KINDS = [pytest.param(kind, marks=pytest.mark.long) for kind in ("mysql", "mariadb")]
every_database = pytest.mark.parametrize("database", ["postgres", "sqlite", *MYSQL_KINDS], indirect=True)


def async_url(url):
    return url.replace("sqlite:", "sqlite+aiosqlite:").replace("+pymysql", "+asyncmy")


class Shop:
    def __init__(self, app, url):
        self.app, self.url, self.ran = app, url, []
        self.engine = create_engine(url)
        self.table = add_outbox(app, self.engine, MetaData())
        self.table.drop(self.engine, checkfirst=True)
        self.table.create(self.engine)

        @app.task(name="ship")
        def ship(order: int, step: int = 0) -> None:
            self.ran.append((order, step))

        self.ship = ship

    def commit(self, function, *args):
        with Session(self.engine) as session, session.begin():
            enqueue_on_commit(session, function, *args)

    def sql(self, statement, **values):
        with self.engine.begin() as connection:
            result = connection.execute(text(statement), values)
            return result.all() if result.returns_rows else None

    @property
    def rows(self):
        return self.sql("select count(*) from soloq_outbox")[0][0]

    def relay(self):
        (database,) = databases_of(self.app.client)
        with database.open() as table:
            relay(database.outbox, table)


@contextmanager
def replaced(owner, name, stand_in):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, stand_in)
        yield


def stranded():
    """Rows that are committed in this block are not sent, as if their producer had died."""
    return replaced(Outbox, "send_committed", lambda *_: {})


def marker_lives(redis):
    return [redis.pttl(key) for key in redis.keys("*:outbox_marker:*")]
