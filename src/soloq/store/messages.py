"""Asynq's protobuf messages, described at import in a private pool so that any runtime version will do."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import lru_cache
from math import ceil
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from soloq.model.options import RESERVED_HEADER_PREFIX, Options
from soloq.model.task import Task, trusted_task
from soloq.model.tenancy import TOP_PRIORITY
from soloq.store.constants import LAST_PRINTABLE_TIME, LONGEST_PIN, PIN

DEFAULT_TIMEOUT = 1800
# Asynq's fields hold whole seconds, and it has none for a schedule's tick.
_EXACT_TIMEOUT = RESERVED_HEADER_PREFIX + "timeout"
_EXACT_DEADLINE = RESERVED_HEADER_PREFIX + "deadline"
_TICK = RESERVED_HEADER_PREFIX + "tick"
_SHAPE = RESERVED_HEADER_PREFIX + "call"
_FAIR_KEY, _PRIORITY, _TAGS = (RESERVED_HEADER_PREFIX + name for name in ("fair-key", "priority", "tags"))

# Fields are numbered from 1 in this order. A star marks a repeated one; a repeated pair is a map on the wire.
_MESSAGES = {
    "Timestamp": "seconds:int64 nanos:int32",
    "Header": "key:string value:string",
    "Weight": "key:string value:int32",
    "TaskMessage": "type:string payload:bytes id:string queue:string retry:int32 retried:int32 "
    "error_msg:string timeout:int64 deadline:int64 unique_key:string last_failed_at:int64 retention:int64 "
    "completed_at:int64 group_key:string headers:*Header",
    "ServerInfo": "host:string pid:int32 server_id:string concurrency:int32 queues:*Weight "
    "strict_priority:bool status:string start_time:Timestamp active_worker_count:int32",
    "WorkerInfo": "host:string pid:int32 server_id:string task_id:string task_type:string "
    "task_payload:bytes queue:string start_time:Timestamp deadline:Timestamp",
    "SchedulerEntry": "id:string spec:string task_type:string task_payload:bytes enqueue_options:*string "
    "next_enqueue_time:Timestamp prev_enqueue_time:Timestamp",
    "SchedulerEnqueueEvent": "task_id:string enqueue_time:Timestamp",
}


def _build() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="soloq.proto", package="soloq", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, described in enumerate(fields.split(), 1):
            field_name, kind = described.split(":")
            field = message.field.add(name=field_name, number=number)
            field.label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".soloq.{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"soloq.{n}")) for n in _MESSAGES}


_classes = _build()
TaskMessage = _classes["TaskMessage"]
ServerInfo = _classes["ServerInfo"]
WorkerInfo = _classes["WorkerInfo"]
SchedulerEntry = _classes["SchedulerEntry"]
SchedulerEnqueueEvent = _classes["SchedulerEnqueueEvent"]


def timestamp_fields(moment: float) -> dict[str, int]:
    return {"seconds": int(moment // 1), "nanos": int(moment % 1 * 1e9)}


def as_datetime(moment: float | None) -> datetime | None:
    """None for a time that Asynq leaves at zero."""
    return datetime.fromtimestamp(min(moment, LAST_PRINTABLE_TIME), UTC) if moment and moment > 0 else None


def message_template(type: str, options: Options) -> bytes:
    """The fields that tasks of one type and options share. Protobuf messages merge by concatenation."""
    headers = dict(options.headers or {})
    timeout, deadline = options.timeout, options.deadline
    for header, exact in (_EXACT_TIMEOUT, timeout), (_EXACT_DEADLINE, deadline):
        if exact and exact % 1:
            headers[header] = f"{exact:.6f}".rstrip("0")
    if options.scheduled_for is not None:
        headers[_TICK] = repr(options.scheduled_for)
    message = TaskMessage(
        type=type,
        queue=options.queue,
        retry=options.max_retry,
        timeout=ceil(timeout or (0 if deadline else DEFAULT_TIMEOUT)),
        deadline=ceil(deadline or 0),
        retention=ceil(options.retention),
        group_key=options.group,
    )
    for header, text in headers.items():
        message.headers.add(key=header, value=text)
    return message.SerializeToString()  # type: ignore[no-any-return]


@lru_cache(4096)
def _varint(size: int) -> bytes:
    return bytes((size,)) if size < 128 else bytes((size & 127 | 128,)) + _varint(size >> 7)


def complete_message(template: bytes, payload: bytes, id: str, lock: str | None = None) -> bytes:
    """The template with fields 2, 3 and 10. Joining bytes is much quicker than building a message."""
    raw_id = id.encode()
    if payload:
        parts = template, b"\x12", _varint(len(payload)), payload, b"\x1a", _varint(len(raw_id)), raw_id
        message = b"".join(parts)
    else:
        message = b"".join((template, b"\x1a", _varint(len(raw_id)), raw_id))
    if lock is None:
        return message
    raw_lock = lock.encode()
    return b"".join((message, b"\x52", _varint(len(raw_lock)), raw_lock))


def _header_field(name: str, text: str) -> bytes:
    raw = text.encode()
    entry = b"\x0a%c%b\x12%b%b" % (len(name), name.encode(), _varint(len(raw)), raw)
    return b"\x7a%b%b" % (_varint(len(entry)), entry)


_recent_header_field = lru_cache(256)(_header_field)


def shape_field(shape: str) -> bytes:
    """The header for a call's shape. Added to a message, it overrides any that is there."""
    # A long shape has notes, which are for one call only.
    return (_recent_header_field if len(shape) < 500 else _header_field)(_SHAPE, shape)


def tenancy_fields(fair_key: str | None, priority: int, tags: str) -> bytes:
    """The headers for those that are set. `tags` has one on each line."""
    fields = _header_field(_FAIR_KEY, fair_key) if fair_key else b""
    if priority:
        fields += _recent_header_field(_PRIORITY, str(priority))
    return fields + _header_field(_TAGS, tags) if tags else fields


def _header(message: Any, name: str) -> str:
    # Iterating over the field would cost twice as much. The last one counts.
    headers = message.headers
    for index in range(len(headers) - 1, -1, -1) if headers else ():
        if (header := headers[index]).key == name:
            return header.value  # type: ignore[no-any-return]
    return ""


def fair_key_of(message: Any) -> str | None:
    return _header(message, _FAIR_KEY) or None


def priority_of(message: Any) -> int:
    text = _header(message, _PRIORITY)
    is_number = len(text) < 5 and text.removeprefix("-").isdecimal()
    return int(text) if is_number and abs(int(text)) <= TOP_PRIORITY else 0


def tags_of(message: Any) -> tuple[str, ...]:
    text = _header(message, _TAGS)
    return tuple(text.split("\n")) if text else ()


def shape_of(task: Any) -> str | None:
    """The shape of the call in a Task or a TaskMessage."""
    return task.shape if type(task) is Task else _header(task, _SHAPE) or None


def read_message(stored: bytes | None) -> Any:
    """The TaskMessage, or None if it is unreadable."""
    try:
        message = TaskMessage.FromString(stored or b"")
    except DecodeError:
        return None
    return message if message.type else None


def user_headers(message: Any) -> dict[str, str]:
    return {h.key: h.value for h in message.headers if not h.key.startswith(RESERVED_HEADER_PREFIX)}


def _number_header(message: Any, name: str) -> float | None:
    text = _header(message, name)
    return float(text) if text.replace(".", "", 1).isdecimal() else None


def timeout_of(message: Any) -> float | None:
    return _number_header(message, _EXACT_TIMEOUT) or max(message.timeout, 0) or None


def deadline_of(message: Any) -> float | None:
    return _number_header(message, _EXACT_DEADLINE) or message.deadline or None


def retention_of(message: Any) -> int:
    """Its own, without a workflow's pin."""
    retention: int = message.retention
    return retention - PIN if PIN <= retention <= LONGEST_PIN else max(retention, 0)


def tick_of(message: Any) -> float | None:
    return _number_header(message, _TICK)


def task_of(message: Any) -> Task:
    """What a handler sees: the type, the payload and the headers."""
    if not message.headers:
        return trusted_task(message.type, message.payload, _NO_OPTIONS)
    options = Options(headers=user_headers(message) or None)
    return trusted_task(message.type, message.payload, options, None, shape_of(message))


_NO_OPTIONS = Options()
