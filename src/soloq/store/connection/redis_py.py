"""Open connections with redis-py. This is the only module that relies on its private names.

redis-py connects, sets up TLS and signs in. Requests then go straight to the socket or transport and replies
to hiredis, which costs far less CPU, and never sends a command again by itself.
tests/store/test_redis_py.py fails when one of these names moves.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import socket
import sys
from dataclasses import asdict
from functools import cache
from typing import Any

import redis
import redis.asyncio
from redis.exceptions import ResponseError

from soloq.errors import StoreError
from soloq.store.connection.operation import Node, Tls

CHUNK = 64 * 1024
"""Bytes move in pieces of this size, and each piece that moves shows that the connection is alive."""

# redis-py 8 would read its own version from disk for each connection.
_NO_DRIVER_INFO = {"driver_info": None} if redis.VERSION >= (8,) else {}


def socket_of(connection: Any) -> socket.socket:
    return connection._sock  # type: ignore[no-any-return]


def transport_of(connection: Any) -> asyncio.Transport:
    return connection._writer.transport  # type: ignore[no-any-return]


class _WholeErrors:
    """redis-py's parsers drop the code with which an error starts."""

    def parse_error(self, text: str) -> ResponseError:
        return ResponseError(text)


class _SyncParser(_WholeErrors, redis.connection.DefaultParser):  # type: ignore[misc,valid-type]
    pass


class _AsyncParser(_WholeErrors, redis.asyncio.connection.DefaultParser):  # type: ignore[misc,valid-type]
    pass


class _ToAddress(redis.Connection):
    """Connects to `address`, while the TLS layer above checks the certificate against `host`."""

    address: str

    def _connect(self) -> Any:
        name, self.host = self.host, self.address
        try:
            return super()._connect()  # type: ignore[no-untyped-call]
        finally:
            self.host = name


class _SyncCertifiedByName(redis.SSLConnection, _ToAddress):
    pass


class _AsyncCertifiedByName(redis.asyncio.SSLConnection):
    address: str

    def _connection_arguments(self) -> dict[str, Any]:
        return {**super()._connection_arguments(), "host": self.address, "server_hostname": self.host}


_CERTIFIED_BY_NAME = {redis: _SyncCertifiedByName, redis.asyncio: _AsyncCertifiedByName}


def new_connection(library: Any, node: Node, timeout: float | None, certified_as: str | None) -> Any:
    """An unopened connection. `library` is `redis` or `redis.asyncio`.

    With `certified_as`, the server's certificate must have that name in place of the node's address.
    """
    options: dict[str, Any] = {
        "db": node.db,
        "username": node.username,
        "password": node.password,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "protocol": 2,
        **_NO_DRIVER_INFO,
        "parser_class": _SyncParser if library is redis else _AsyncParser,
    }
    if node.port is None:
        connection = library.UnixDomainSocketConnection(path=node.host, **options)
    else:
        options |= {"host": node.host, "port": node.port}
        options |= {"socket_keepalive": True, "socket_keepalive_options": _tcp_options()}
        if node.tls is None:
            connection = library.Connection(**options)
        else:
            kind = _CERTIFIED_BY_NAME[library] if certified_as else library.SSLConnection
            connection = kind(**options, **_tls_options(node.tls, library))
            connection.address, connection.host = node.host, certified_as or node.host
    # Otherwise it sends CLIENT SETINFO, which a user with few rights is denied.
    connection.lib_name = connection.lib_version = connection.driver_info = None
    return connection


@cache
def _tcp_options() -> dict[int, int]:
    """Keep the kernel's unsent data small. Otherwise a slow upload would look like a silent server."""
    # A Python that was built against old headers, as conda's is, lacks the name.
    option = getattr(socket, "TCP_NOTSENT_LOWAT", 25 if sys.platform == "linux" else -1)
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.IPPROTO_TCP, option, 2 * CHUNK)
        except OSError:
            return {}
    return {option: 2 * CHUNK}


def _tls_options(tls: Tls, library: Any) -> dict[str, Any]:
    for file in filter(None, (tls.ca_certs, tls.ca_path, tls.certfile, tls.keyfile)):
        if not os.path.exists(file):
            raise StoreError(f"{file}, which the Redis URL names for TLS, does not exist.")
    options = {f"ssl_{name}": value for name, value in asdict(tls).items() if value is not None}
    if tls.certfile:
        options.setdefault("ssl_keyfile", tls.certfile)
    known = inspect.signature(library.SSLConnection).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise StoreError(
            f"the Redis URL has {unknown[0]}=, which {library.__name__} {redis.__version__} does not take. "
            "Upgrade redis-py, or leave the parameter out."
        )
    # With no password, OpenSSL would ask for that of an encrypted key on the terminal.
    return {"ssl_password": ""} | options if "ssl_password" in known else options
