"""Write a worker's heartbeat, which lists it among Asynq's servers."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from soloq.errors import StoreFullError
from soloq.store.connection.operation import Operation
from soloq.store.messages import ServerInfo, WorkerInfo, timestamp_fields
from soloq.store.script import Script
from soloq.store.store import Store

_HEARTBEAT = Script("heartbeat")
_KEPT_SECONDS = 10
# Every beat rewrites all that is running, so it carries only the start of each payload.
_PAYLOAD_SHOWN = 4096
_ORDER_KEPT_SECONDS = 300
DETAILS_SUFFIX = ":soloq"

Order: TypeAlias = Literal["quiet", "stop"]
_ORDERS: dict[object, Order] = {b"quiet": "quiet", b"stop": "stop"}


class Details(msgspec.Struct):
    """What Asynq's ServerInfo has no field for."""

    control_id: str | None
    supervisor_pid: int | None
    handles: list[str]


def give_order(store: Store, control_id: str, order: Order) -> Operation[None]:
    """Leave an order for the next heartbeat. A quiet does not replace a stop."""
    key, unless_set = store.global_key(f"orders:{control_id}"), ["NX"] * (order == "quiet")
    yield from store.command("SET", key, order, "EX", _ORDER_KEPT_SECONDS, *unless_set, writes=True)


def read_order(store: Store, control_id: str) -> Operation[Order | None]:
    """The order that was left, if any. It stays, since a process may end before it has passed it on."""
    key = store.global_key(f"orders:{control_id}")
    (reply,) = yield from store.link.scatter([(key, ("GET", key))], patient=False)
    return _ORDERS.get(reply)


class Running(NamedTuple):
    id: bytes
    message: Any
    queue: str
    started: float
    deadline: float


class Heartbeat:
    def __init__(self, store: Store, server_id: str, *, concurrency: int, strict: bool) -> None:
        self._store = store
        self._identity = {"host": socket.gethostname(), "pid": os.getpid(), "server_id": server_id}
        self._settings = {"concurrency": concurrency, "strict_priority": strict}
        self._tag = "{" + ":".join(map(str, self._identity.values())) + "}"

    def _keys(self) -> dict[str, str]:
        """Each index, and this process's key in it."""
        indexes = self._store.global_key("servers"), self._store.global_key("workers")
        return {index: f"{index}:{self._tag}" for index in indexes}

    def beat(
        self,
        status: str,
        started: float,
        queues: Mapping[str, int],
        running: Iterable[Running],
        details: Details,
    ) -> Operation[None]:
        blobs = []
        for attempt in running:
            worker = WorkerInfo(
                **self._identity,
                task_id=attempt.id.decode(errors="replace"),
                task_type=attempt.message.type,
                task_payload=attempt.message.payload[:_PAYLOAD_SHOWN],
                queue=attempt.queue,
                start_time=timestamp_fields(attempt.started),
                deadline=timestamp_fields(attempt.deadline),
            )
            blobs += [attempt.id, worker.SerializeToString()]
        server = ServerInfo(
            **self._identity,
            **self._settings,
            queues=[{"key": queue, "value": weight} for queue, weight in queues.items()],
            status=status,
            start_time=timestamp_fields(started),
            active_worker_count=len(blobs) // 2,
        )
        keys = self._keys()
        server_key, workers_key = keys.values()
        request = {"server": server_key, "workers": workers_key, "seconds": _KEPT_SECONDS}
        request |= {
            "details_key": server_key + DETAILS_SUFFIX,
            "details": msgspec.json.encode(details).decode(),
        }
        now_ms = yield from self._store.call(
            _HEARTBEAT, server_key + ":", request, [server.SerializeToString(), *blobs]
        )
        now = now_ms // 1000
        # A full Redis needs its workers more than a list of them.
        with suppress(StoreFullError):
            yield from self._store.scatter(
                [("ZREMRANGEBYSCORE", index, "-inf", f"({now}") for index in keys]
                + [("ZADD", index, now + _KEPT_SECONDS, key) for index, key in keys.items()]
            )

    def clear(self) -> Operation[None]:
        keys = self._keys()
        server_key, workers_key = keys.values()
        yield from self._store.scatter(
            [
                ("DEL", server_key, workers_key, server_key + DETAILS_SUFFIX),
                *(("ZREM", index, key) for index, key in keys.items()),
            ]
        )
