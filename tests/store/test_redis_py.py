"""The private names of redis-py on which store/connection/redis_py.py relies."""

import asyncio
import socket
from urllib.parse import urlsplit

import pytest
import redis.asyncio

from soloq.store.connection import redis_py
from soloq.store.connection.operation import Node, Tls


@pytest.fixture
def node(server):
    return Node("127.0.0.1", urlsplit(server.url).port)


def test_a_sync_connection_gives_up_its_socket_and_keeps_the_codes_of_errors(node):
    connection = redis_py.new_connection(redis, node, 10, None)
    try:
        connection.send_command("EVALSHA", "0" * 40, 0)
        with pytest.raises(redis.ResponseError, match=r"^NOSCRIPT "):
            connection.read_response()
        assert redis_py.socket_of(connection).getpeername() == (node.host, node.port)
    finally:
        connection.disconnect()


def test_an_async_connection_gives_up_its_transport_and_keeps_the_codes_of_errors(node):
    async def main():
        connection = redis_py.new_connection(redis.asyncio, node, None, None)
        try:
            await connection.send_command("EVALSHA", "0" * 40, 0)
            with pytest.raises(redis.ResponseError, match=r"^NOSCRIPT "):
                await connection.read_response()
            assert redis_py.transport_of(connection).get_extra_info("peername") == (node.host, node.port)
        finally:
            await connection.disconnect()

    asyncio.run(main())


@pytest.mark.parametrize("library", [redis, redis.asyncio])
def test_a_server_that_is_certified_by_name_is_reached_at_its_address(library):
    def greeting():
        with listener.accept()[0] as accepted:
            return accepted.recv(4096)

    async def main():
        connection = redis_py.new_connection(library, node, 10, "localhost")
        heard = asyncio.create_task(asyncio.to_thread(greeting))
        with pytest.raises(redis.ConnectionError):
            await (asyncio.to_thread(connection.connect) if library is redis else connection.connect())
        return await heard

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        node = Node(*listener.getsockname(), tls=Tls())
        assert b"localhost" in asyncio.run(main())
