"""All that soloq uses of Django beyond its documented API. tests/contrib/test_internals.py guards it."""

from __future__ import annotations

from typing import Any


def set_return_value(result: Any, value: Any) -> None:
    """A TaskResult has no public way to take one."""
    object.__setattr__(result, "_return_value", value)


def is_open(connection: Any) -> bool:
    return connection.connection is not None


def is_pooled(connection: Any) -> bool:
    return bool(getattr(connection, "pool", None))


def is_in_atomic(connection: Any) -> bool:
    """Unlike `get_autocommit`, this opens no connection."""
    return bool(connection.in_atomic_block)


def close_if_stale(connection: Any) -> None:
    """What Django does to each connection around a request."""
    connection.close_if_unusable_or_obsolete()


def forget_queries(connection: Any) -> None:
    connection.queries_log.clear()
