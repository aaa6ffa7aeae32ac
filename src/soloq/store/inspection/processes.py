"""Read workers' heartbeats, and Redis's INFO and cluster layout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from soloq.snapshots import (
    ClusterNode,
    QueueLocation,
    ServerInfo,
    WorkerInfo,
)
from soloq.store import messages
from soloq.store.connection.cluster import slot_of
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import ErrorReply, Operation, is_transient
from soloq.store.connection.topology import read_info
from soloq.store.operations.heartbeat import DETAILS_SUFFIX, Details
from soloq.store.operations.reading import now, read_each, text
from soloq.store.operations.shards import ASSUMED_UP, Shards
from soloq.store.store import Store

_NEVER = datetime.min.replace(tzinfo=UTC)


def decode_each(kind: Any, stored: Iterable[bytes | None]) -> Iterator[Any]:
    """The protobuf messages among `stored` that can be read."""
    for each in filter(None, stored):
        with suppress(DecodeError):
            yield kind.FromString(each)


def time_of(timestamp: Any) -> datetime | None:
    """A protobuf timestamp as a datetime, or None if it is unset."""
    return messages.as_datetime(timestamp.seconds + timestamp.nanos / 1e9)


def _living_keys(store: Store, index: str, moment: float, shards: Shards) -> Operation[list[bytes]]:
    command = ("ZRANGEBYSCORE", store.global_key(index), int(moment), "+inf")
    return (yield from shards.read_each(store, [command]))[0] or []


def read_living(
    store: Store, index: str, moment: float, verb: str, *arguments: int, shards: Shards = ASSUMED_UP
) -> Operation[list[Any]]:
    """Read each key that the index names, unless its heartbeat has run out."""
    keys = yield from _living_keys(store, index, moment, shards)
    return (yield from shards.read_each(store, [(verb, key, *arguments) for key in keys]))


def count_by_queue(store: Store, moment: float) -> Operation[Counter[str]]:
    """How many worker processes take tasks from each queue."""
    living = decode_each(messages.ServerInfo, (yield from read_living(store, "servers", moment, "GET")))
    return Counter(queue.key for server in living if server.status == "active" for queue in server.queues)


def _details(stored: bytes | None) -> dict[str, Any]:
    try:
        return msgspec.structs.asdict(msgspec.json.decode(stored or b"", type=Details))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}


def servers(store: Store, *, with_attempts: bool = True) -> Operation[list[ServerInfo]]:
    moment = yield from now(store)
    keys = yield from _living_keys(store, "servers", moment, ASSUMED_UP)
    stored = yield from read_each(store, [("GET", key) for key in keys])
    details = yield from read_each(store, [("GET", key + DETAILS_SUFFIX.encode()) for key in keys])
    running: dict[str, list[WorkerInfo]] = {}
    for attempts in (yield from read_living(store, "workers", moment, "HVALS")) if with_attempts else ():
        for attempt in decode_each(messages.WorkerInfo, attempts or ()):
            running.setdefault(attempt.server_id, []).append(
                WorkerInfo(
                    task_id=attempt.task_id,
                    type=attempt.task_type,
                    payload=attempt.task_payload,
                    queue=attempt.queue,
                    started=time_of(attempt.start_time),
                    deadline=time_of(attempt.deadline),
                )
            )
    found = [
        ServerInfo(
            id=server.server_id,
            host=server.host,
            pid=server.pid,
            concurrency=server.concurrency,
            queues=dict(sorted((queue.key, queue.value) for queue in server.queues)),
            strict_priority=server.strict_priority,
            status=server.status,
            started=time_of(server.start_time),
            active_workers=sorted(running.get(server.server_id, ()), key=lambda w: w.started or _NEVER),
            **_details(its_details),
        )
        for message, its_details in zip(stored, details, strict=True)
        for server in decode_each(messages.ServerInfo, [message])
    ]
    return sorted(found, key=lambda server: (server.host, server.pid, server.id))


def redis_info(store: Store) -> Operation[dict[str, dict[str, str]]]:
    replies = yield from store.link.request_each([("INFO",)], patient=False)
    return {repr(node): _info_or_error(reply) for node, (reply,) in replies.items()}


def _info_or_error(reply: Any) -> dict[str, str]:
    if not isinstance(reply, ErrorReply):
        return read_info(reply)
    refusal = f"refuses INFO ({reply.code} {reply.text})"
    return {"error": "does not answer" if is_transient(reply) else refusal}


def locations(store: Store, queues: Sequence[str]) -> Operation[list[QueueLocation]]:
    if not store.link.topology.sharded:
        return []
    views = yield from store.link.request_each([("CLUSTER", "SLOTS")], patient=False)
    ranges = raise_on_error(min((view for (view,) in views.values()), key=is_transient))
    found = []
    for queue in queues:
        slot = slot_of(store.queue_key(queue))
        holders = [node for first, last, *nodes in ranges if first <= slot <= last for node in nodes]
        nodes = [ClusterNode(text(id), f"{text(host or b'')}:{port}") for host, port, id, *_ in holders]
        found.append(QueueLocation(queue, slot, nodes))
    return found


def queues_by_server(store: Store, queues: Sequence[str]) -> Operation[list[list[str]]]:
    """The queues, grouped by the server that holds them, so that one SCAN can serve each group."""
    groups: dict[str, list[str]] = {}
    for location in (yield from locations(store, queues)):
        groups.setdefault(location.nodes[0].id if location.nodes else "", []).append(location.queue)
    return list(groups.values()) or ([list(queues)] if queues else [])
