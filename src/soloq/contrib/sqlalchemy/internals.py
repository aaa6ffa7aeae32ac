"""All that soloq uses of SQLAlchemy beyond its documented API. tests/contrib/test_internals.py guards it."""

from collections.abc import Awaitable
from typing import TypeVar

from sqlalchemy import util

T = TypeVar("T")


def await_in_session(awaitable: Awaitable[T]) -> T:
    """Await from an AsyncSession's event listener, which runs in a greenlet. There is no public way."""
    return util.await_only(awaitable)
