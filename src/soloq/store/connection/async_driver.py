"""Run operations on asyncio connections."""

from __future__ import annotations

import asyncio
import copy
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextvars import Context
from itertools import islice
from math import inf
from time import monotonic
from typing import Any, TypeAlias

import redis.asyncio

from soloq.errors import StoreError
from soloq.store.connection.endpoint import (
    HUNG_UP,
    NETWORK_ERRORS,
    SILENCE,
    Connection,
    Endpoint,
    Endpoints,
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
    Sleep,
    T,
)
from soloq.store.connection.redis_py import CHUNK, new_connection, transport_of

# A timer can run before the loop has read what arrived while it was blocked, so silence is checked twice.
_SECOND_CHECK = 0.005

_Waiting: TypeAlias = tuple[asyncio.Future[list[Any]], bytes, int, float]
"""Where a pipeline's replies go, its bytes, its number of replies, and its timeout."""


class AsyncConnection(Connection, asyncio.Protocol):
    """One pipeline at a time. A request times out only if no bytes move for the whole timeout."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.transport: asyncio.Transport | None = None
        self.silent = False
        self._redis: Any = None
        self._timeout = self._timer_at = inf
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._answered: asyncio.Future[list[Any]] | None = None
        self._replies: list[Any] = []
        self._count = 0
        self._unsent = memoryview(b"")
        self._may_write = True

    async def open(self, timeout: float) -> None:
        endpoint, node = self._endpoint, self._endpoint.node
        try:
            async with asyncio.timeout(timeout):
                if node.credential_provider:
                    node = await asyncio.to_thread(endpoint.signed_node)
                self._redis = new_connection(redis.asyncio, node, None, endpoint.certified_as)
                await self._redis.connect()
                await self._redis.send_packed_command([pack(endpoint.greeting)], False)
                endpoint.check_greeting([await self._read_greeting() for _ in endpoint.greeting])
        except NETWORK_ERRORS as error:
            if self._redis is None:
                raise ConnectionLost("the credential provider gave no answer in time", sent=False) from None
            raise endpoint.failed_to_connect(error) from None
        self.transport = transport_of(self._redis)
        self.transport.set_protocol(self)

    async def _read_greeting(self) -> Any:
        try:
            return await self._redis.read_response()
        except redis.ResponseError as error:
            return error

    def is_open(self) -> bool:
        return self.transport is not None and not self.transport.is_closing()

    def request(self, packed: bytes, count: int, timeout: float) -> asyncio.Future[list[Any]]:
        if self.transport is None or self.transport.is_closing():
            raise ConnectionResetError(HUNG_UP)
        self._timeout, self.active_at = timeout, monotonic()
        if self.active_at + timeout < self._timer_at:
            self._check_silence_in(timeout)
        self._count, self._answered = count, (answered := self._loop.create_future())
        if len(packed) <= CHUNK:
            self.transport.write(packed)
        else:
            self._unsent = memoryview(packed)
            self._write()
        return answered

    def _write(self) -> None:
        while self._unsent and self._may_write and self.transport and self.is_open():
            chunk, self._unsent = self._unsent[:CHUNK], self._unsent[CHUNK:] or memoryview(b"")
            self.transport.write(chunk)
            self.active_at = monotonic()

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write, self.active_at = True, monotonic()
        self._loop.call_soon(self._write)

    def data_received(self, data: bytes) -> None:
        self.active_at = monotonic()
        if (answered := self._answered) is None or answered.done():
            self._abort()
            return
        try:
            self._reader.feed(data)
            while (reply := self._reader.gets()) is not False:
                self._replies.append(reply)
        except redis.InvalidResponse as error:
            answered.set_exception(error)
            return
        if len(self._replies) >= self._count:
            answered.set_result(self._replies)
            self._answered, self._replies, self._timeout = None, [], inf

    def connection_lost(self, error: Exception | None) -> None:
        if self._answered is not None and not self._answered.done():
            self._answered.set_exception(error or ConnectionResetError(HUNG_UP))

    def eof_received(self) -> None:
        self._abort()

    def _check_silence_in(self, seconds: float, *, again: bool = False) -> None:
        """One timer serves many requests, since a timer each would cost a tenth of a request."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = monotonic() + seconds
        self._timer = self._loop.call_later(seconds, self._check_silence, again, context=Context())

    def _check_silence(self, again: bool) -> None:
        self._timer_at = inf
        left = self.active_at + self._timeout - monotonic()
        if left <= 0 and again:
            self.silent = True
            self._abort()
        elif left < inf:
            self._check_silence_in(max(left, _SECOND_CHECK), again=left <= 0)

    def _abort(self) -> None:
        # A mere close would wait to send what is buffered, for ever if the server is silent.
        if self.transport is not None:
            self.transport.abort()

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._abort()
        if self._redis is not None:
            await self._redis.disconnect(nowait=True)


class _Pool:
    """The connections to one server."""

    def __init__(self) -> None:
        self.idle: list[AsyncConnection] = []
        self.shared = 0
        """How many connections are busy with requests that are not `alone`. At most MOST_SHARED."""
        self.waiting: list[_Waiting] = []

    def take_waiting(self) -> list[_Waiting]:
        waiting, self.waiting = self.waiting, []
        return [each for each in waiting if not each[0].done()]

    async def close_idle(self) -> None:
        while self.idle:
            await self.idle.pop().close()


def _fail(waiting: list[_Waiting], error: BaseException, *, sent: bool) -> None:
    for future, *_ in waiting:
        if not future.done():
            lost = ConnectionLost(str(error) or "the connection was closed", sent=sent)
            future.set_exception(copy.copy(error) if isinstance(error, StoreError) else lost)


class AsyncDriver:
    """Belongs to one event loop. When its few connections are busy, requests share a pipeline."""

    def __init__(self, endpoints: Endpoints | None = None) -> None:
        self._endpoints = Endpoints() if endpoints is None else endpoints
        self._pools: defaultdict[Node, _Pool] = defaultdict(_Pool)
        self._senders: set[asyncio.Task[None]] = set()
        self._closer: AsyncGenerator[None, None] | None = None
        self._used_at = inf

    async def run(self, operation: Operation[T]) -> T:
        if self._closer is None:
            self._closer = self._close_with_loop()
            await anext(self._closer)
        try:
            action = next(operation)
            while True:
                try:
                    replies = await (
                        asyncio.sleep(action.seconds) if isinstance(action, Sleep) else self._send(action)
                    )
                except ConnectionLost as lost:
                    action = operation.throw(lost)
                else:
                    action = operation.send(replies)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    async def _send(self, send: Send) -> list[Any]:
        if (now := monotonic()) - self._used_at > IDLE_CHECK_AFTER:
            # The loop may not have run meanwhile. It takes two passes to notice a closed connection.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        self._used_at = now
        node, pool = send.node, self._pools[send.node]
        pipeline = pack(send.commands), len(send.commands), send.timeout
        if send.alone:
            return await self._request(node, pool, *pipeline)
        if pool.shared >= MOST_SHARED:
            future: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
            pool.waiting.append((future, *pipeline))
            return await future
        pool.shared += 1
        try:
            return await self._request(node, pool, *pipeline)
        finally:
            self._send_waiting(node, pool)

    def _send_waiting(self, node: Node, pool: _Pool) -> None:
        """A connection is free. Send all waiting requests on it, as one pipeline."""
        if pool.waiting and (waiting := pool.take_waiting()):
            sender = asyncio.create_task(self._send_together(node, pool, waiting), context=Context())
            self._senders.add(sender)
            sender.add_done_callback(self._senders.discard)
        else:
            pool.shared -= 1

    async def _send_together(self, node: Node, pool: _Pool, waiting: list[_Waiting]) -> None:
        futures, parts, counts, timeouts = zip(*waiting, strict=True)
        try:
            replies = iter(await self._request(node, pool, b"".join(parts), sum(counts), min(timeouts)))
        except BaseException as error:
            _fail(waiting, error, sent=not isinstance(error, ConnectionLost) or error.sent)
            if not isinstance(error, ConnectionLost | StoreError):
                raise
        else:
            for future, count in zip(futures, counts, strict=True):
                own = list(islice(replies, count))
                if not future.done():
                    future.set_result(own)
        finally:
            self._send_waiting(node, pool)

    async def _request(self, node: Node, pool: _Pool, packed: bytes, count: int, timeout: float) -> list[Any]:
        idle = pool.idle
        while idle and not (idle[-1].is_current() and idle[-1].is_open()):
            await idle.pop().close()
        connection = idle.pop() if idle else AsyncConnection(self._endpoints[node])
        sent = False
        try:
            if connection.transport is None:
                await connection.open(timeout)
            sent = True
            replies = await connection.request(packed, count, silence_allowed(timeout, packed))
        except BaseException as error:
            # Hanging up also withdraws a command that is blocked in Redis.
            await connection.close()
            if not isinstance(error, (*NETWORK_ERRORS, ConnectionLost)):
                raise
            # What broke this one has probably broken the others too.
            lost = ConnectionLost(SILENCE if connection.silent else describe(error), sent=sent)
            _fail(pool.take_waiting(), lost, sent=False)
            await pool.close_idle()
            raise lost from None
        if len(idle) < MOST_IDLE:
            idle.append(connection)
        else:
            await connection.close()
        return replies

    async def close(self) -> None:
        """Close the connections that are not in use."""
        for pool in list(self._pools.values()):
            await pool.close_idle()
        # A transport closes its socket in the loop's next pass.
        await asyncio.sleep(0)

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        # A loop finalises its open generators as it shuts down, which is the only notice that it gives.
        try:
            yield
        finally:
            await self.close()
