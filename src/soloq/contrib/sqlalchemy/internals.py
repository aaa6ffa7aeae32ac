"""All that soloq uses of SQLAlchemy beyond its documented API. tests/contrib/test_internals.py guards it."""

from collections.abc import Awaitable, Iterable, Iterator
from typing import TypeVar

from sqlalchemy import Connection, Engine, util
from sqlalchemy.orm import Session

T = TypeVar("T")


def await_in_session(awaitable: Awaitable[T]) -> T:
    """Await from an AsyncSession's event listener, which runs in a greenlet. There is no public way."""
    return util.await_only(awaitable)


def binds_of(session: Session) -> Iterable[Engine | Connection]:
    """What it was given as `binds=`. Before SQLAlchemy 2.1 the attribute is private."""
    attributes = vars(session)
    return attributes["binds" if "binds" in attributes else "_Session__binds"].values()  # type: ignore[no-any-return]


def savepoints_of(connection: Connection) -> Iterator[str]:
    """The names of its open savepoints, as its events give them."""
    savepoint = connection.get_nested_transaction()
    while savepoint:
        yield savepoint._savepoint
        savepoint = savepoint._previous_nested
