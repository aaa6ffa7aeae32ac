"""Run operations on blocking connections. Under gevent every wait here is cooperative."""

from __future__ import annotations

import copy
import time
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import Any, TypeAlias

import redis

from soloq.errors import StoreError
from soloq.store.connection.combiner import Combiner
from soloq.store.connection.endpoint import (
    HUNG_UP,
    NETWORK_ERRORS,
    Connection,
    Endpoint,
    Endpoints,
    causes,
    describe,
    pack,
    silence_allowed,
)
from soloq.store.connection.operation import (
    IDLE_CHECK_AFTER,
    MOST_IDLE,
    MOST_SHARED,
    ConnectionLost,
    Node,
    Operation,
    Send,
    T,
)
from soloq.store.connection.redis_py import CHUNK, new_connection, socket_of

_Packed: TypeAlias = tuple[bytes, int, float]
"""A pipeline's bytes, its number of replies, and its timeout."""


class SyncConnection(Connection):
    """Its timeout applies to each piece that it sends or receives, so a slow transfer does not time out."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        super().__init__(endpoint)
        self._timeout, self._buffer = timeout, bytearray(CHUNK)
        self._redis = new_connection(redis, endpoint.signed_node(), timeout, endpoint.certified_as)
        try:
            self._redis.connect()
            self.active_at = monotonic()
            self._redis.send_packed_command([pack(endpoint.greeting)], False)
            endpoint.check_greeting([self._read_greeting() for _ in endpoint.greeting])
        except (*NETWORK_ERRORS, ValueError) as error:
            raise endpoint.failed_to_connect(self.close_after(error)) from None
        self.socket = socket_of(self._redis)

    def _read_greeting(self) -> Any:
        try:
            return self._redis.read_response()
        except redis.ResponseError as error:
            return error

    def request(self, packed: bytes, count: int, timeout: float) -> list[Any]:
        if timeout != self._timeout:
            self.socket.settimeout(timeout)
            self._timeout = timeout
        for start in range(0, len(packed), CHUNK):
            self.active_at = monotonic()
            self.socket.sendall(packed[start : start + CHUNK])
        replies: list[Any] = []
        while len(replies) < count:
            self.receive(replies)
        return replies

    def receive(self, replies: list[Any]) -> None:
        """Wait for bytes, and add the replies that they complete."""
        if not (size := self.socket.recv_into(self._buffer)):
            raise ConnectionResetError(HUNG_UP)
        self.active_at = monotonic()
        self._reader.feed(self._buffer, 0, size)  # type: ignore[arg-type]
        while (reply := self._reader.gets()) is not False:
            replies.append(reply)

    def check_open(self) -> None:
        """Raises if the server has hung up, or has sent what nobody asked for."""
        if self._redis.can_read():
            raise ConnectionResetError(HUNG_UP)
        self.socket.settimeout(self._timeout)

    def close_after(self, error: BaseException) -> BaseException:
        """Close, and return `error`. If the caller's own alarm raised a TimeoutError, re-raise that."""
        self.close()
        *_, cause = causes(error)
        if str(cause) == "Timeout reading from socket" and cause.__context__:
            # redis-py 5.2 wraps the socket's TimeoutError, or the caller's, in a built-in one.
            cause = cause.__context__
        early = monotonic() - self.active_at < 0.9 * self._timeout
        if type(cause) is TimeoutError and cause.errno is None and (early or "timed out" not in str(cause)):
            raise cause from None
        return error

    def close(self) -> None:
        # In a forked child, redis-py closes its copy of the socket without shutting it down.
        if hasattr(self, "_redis"):
            self._redis.disconnect()

    __del__ = close


def _shared_error(error: BaseException | None) -> BaseException:
    if isinstance(error, StoreError):
        return copy.copy(error)
    if isinstance(error, ConnectionLost):
        return ConnectionLost(str(error), sent=error.sent)
    return ConnectionLost("the thread that sent the request was interrupted", sent=True)


class SyncDriver:
    """Safe to share among threads. When its few connections are busy, requests share a pipeline."""

    def __init__(self, endpoints: Endpoints | None = None) -> None:
        self._endpoints = Endpoints() if endpoints is None else endpoints
        self._idle: defaultdict[Node, list[SyncConnection]] = defaultdict(list)
        self._combiner = Combiner(self._send_together, _shared_error, width=MOST_SHARED, patience=1.0)

    def run(self, operation: Operation[T]) -> T:
        try:
            action = next(operation)
            while True:
                try:
                    replies = self._send(action) if type(action) is Send else self._sleep(action)
                except ConnectionLost as lost:
                    action = operation.throw(lost)
                else:
                    action = operation.send(replies)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    @staticmethod
    def _sleep(action: Any) -> Any:
        time.sleep(action.seconds)

    def _send(self, send: Send) -> list[Any]:
        packed = pack(send.commands), len(send.commands), send.timeout
        # A program with one caller at a time has nothing to combine.
        if send.alone or (len(self._idle[send.node]) == 1 and not self._combiner.senders):
            return self._request(send.node, *packed)
        return self._combiner.run(send.node, packed)

    def _send_together(self, node: Node, pipelines: list[_Packed]) -> list[list[Any]]:
        if len(pipelines) == 1:
            return [self._request(node, *pipelines[0])]
        parts, counts, timeouts = zip(*pipelines, strict=True)
        replies = iter(self._request(node, b"".join(parts), sum(counts), min(timeouts)))
        return [list(islice(replies, count)) for count in counts]

    def _request(self, node: Node, packed: bytes, count: int, timeout: float) -> list[Any]:
        idle = self._idle[node]
        # While it is in use nothing else refers to it, so an interrupt cannot leave it in the pool half read.
        connection = self._take(idle) or SyncConnection(self._endpoints[node], timeout)
        sent = False
        try:
            if monotonic() - connection.active_at > IDLE_CHECK_AFTER:
                connection.check_open()
            sent = True
            replies = connection.request(packed, count, silence_allowed(timeout, packed))
        except NETWORK_ERRORS as error:
            idle.clear()
            raise ConnectionLost(describe(connection.close_after(error)), sent=sent) from None
        if len(idle) < MOST_IDLE:
            idle.append(connection)
        return replies

    @staticmethod
    def _take(idle: list[SyncConnection]) -> SyncConnection | None:
        try:
            while not (connection := idle.pop()).is_current():
                connection.close()
        except IndexError:
            return None
        return connection

    def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().close()
