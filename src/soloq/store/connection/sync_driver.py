"""Run operations on redis-py's blocking connections. Under gevent every wait here is cooperative."""

from __future__ import annotations

import copy
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import Any, TypeAlias

import redis
from redis.connection import DefaultParser

from soloq.errors import StoreError
from soloq.store.connection.combiner import Combiner
from soloq.store.connection.endpoint import (
    CHUNK,
    HUNG_UP,
    NETWORK_ERRORS,
    Endpoint,
    Endpoints,
    ParserHooks,
    causes,
    describe,
    pack,
    silence_allowed,
)
from soloq.store.connection.operation import (
    MOST_IDLE,
    MOST_SHARED,
    TRUSTED_REST,
    ConnectionLost,
    Node,
    Operation,
    Send,
    T,
)
from soloq.store.connection.spinning import CLIENT_SPIN, SpinTrials

_Packed: TypeAlias = tuple[bytes, int, float]
"""A pipeline's bytes, its number of replies, and its timeout."""


class _Parser(ParserHooks, DefaultParser):  # type: ignore[misc,valid-type]
    @property
    def socket(self) -> socket.socket:
        return self._sock  # type: ignore[no-any-return]

    def set_timeout(self, seconds: float) -> None:
        self.socket.settimeout(seconds)
        self._socket_timeout = seconds


class SyncConnection:
    """Its timeout applies to each piece that it sends or receives, so only silence ends a request."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        endpoint.check_backoff()
        node = endpoint.signed_node()
        self.parser, self._timeout = _Parser(endpoint), timeout
        self.redis = endpoint.new_connection(redis, node, self.parser, timeout)
        self._spins = SpinTrials()
        try:
            self.redis.connect()
            self.parser.signed_in = True
            endpoint.check_greeting(self.request(pack(endpoint.greeting), len(endpoint.greeting), timeout))
        except (*NETWORK_ERRORS, ValueError) as error:
            raise endpoint.failed_to_connect(self.close_after(error)) from None

    def request(self, packed: bytes, count: int, timeout: float) -> list[Any]:
        connection, parser = self.redis, self.parser
        if timeout != self._timeout:
            parser.set_timeout(timeout)
            self._timeout = timeout
        parser.active_at = monotonic()
        connection.send_packed_command((packed,) if len(packed) <= CHUNK else self._chunks(packed), False)
        if self._spins.is_due():
            self._spins.note(answered=self._spin())
        return [parser.read_response() for _ in range(count)]

    def _spin(self) -> bool:
        until = monotonic() + CLIENT_SPIN
        while not self.redis.can_read():
            if monotonic() > until:
                return False
        return monotonic() <= until

    def _chunks(self, packed: bytes) -> Iterator[bytes]:
        for start in range(0, len(packed), CHUNK):
            yield packed[start : start + CHUNK]
            self.parser.active_at = monotonic()

    def close_after(self, error: BaseException) -> BaseException:
        """Returns `error`. Raises a TimeoutError that came early: that is the caller's own, from an alarm."""
        self.close()
        *_, cause = causes(error)
        if str(cause) == "Timeout reading from socket" and cause.__context__:
            # redis-py 5.2 wraps the socket's TimeoutError, or the caller's, in a built-in one.
            cause = cause.__context__
        early = monotonic() - self.parser.active_at < 0.9 * self._timeout
        if type(cause) is TimeoutError and cause.errno is None and (early or "timed out" not in str(cause)):
            raise cause from None
        return error

    def close(self) -> None:
        # In a forked child, redis-py closes its copy of the socket without shutting it down.
        if hasattr(self, "redis"):
            self.redis.disconnect()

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
        if send.alone or (len(self._idle[send.node]) == 1 and not self._combiner.leaders):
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
            if monotonic() - connection.parser.active_at > TRUSTED_REST and connection.redis.can_read():
                raise ConnectionResetError(HUNG_UP)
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
            while not (connection := idle.pop()).parser.is_current():
                connection.close()
        except IndexError:
            return None
        return connection

    def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().close()
