"""Signal a workflow's run, and read its journal and its watches."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from soloq.errors import PayloadError, TaskNotFoundError, TaskStateError
from soloq.features.workflows.journal import Journal
from soloq.info import TaskInfo
from soloq.model import encoding, validation
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.operations import tasks
from soloq.store.operations.reading import text
from soloq.store.operations.tasks import read_info
from soloq.store.script import Script
from soloq.store.store import Store

READ_RUNS = Script("workflows/read_runs", writes=False)
_SIGNAL = Script("workflows/signal", replicated=True)
_DROP = Script("workflows/step_queue")
_CHUNKS_AT_ONCE = 100
# A run's own limit is its workers' max_payload.
_LIMIT_BEFORE_START = 16 * 2**20


class Watch(NamedTuple):
    """A step of a run that waits for a task in `queue`."""

    queue: str
    run_queue: str
    run_id: str
    token: str
    number: int
    found_taken: bool = False
    """Whether the step joined the task, or waits for its key."""


def _no_run(queue: str, id: str) -> TaskNotFoundError:
    return TaskNotFoundError(
        f"queue {queue!r} has no run {id!r}: it was deleted, or it ended and its retention= has expired"
    )


def signal_crc(name: str) -> int:
    """Never 0, which stands for a sleep."""
    return crc32(name.encode()) or 1


def signal(
    store: Store, queue: str, id: str, name: str, value: Any, version: str | None = None
) -> Operation[None]:
    name = validation.visible_name("a signal's name", name)
    data = encoding.encode_finite(value, encoding.encode_in_order)
    request = {"id": id, "name": name, "crc": signal_crc(name), "limit": _LIMIT_BEFORE_START}
    if version is not None:
        request["version"] = version
    state, stored = yield from store.call(_SIGNAL, store.queue_key(queue), request, [data])
    if state is None:
        raise _no_run(queue, id)
    if state in (b"archived", b"completed"):
        remedy = " Run it again first." if state == b"archived" else ""
        raise TaskStateError(
            f"run {id!r} has ended and is {text(state)}, so it cannot get signal {name!r}.{remedy}"
        )
    if stored < 0:
        raise TaskStateError(
            f"run {id!r} has had another signal, or has moved on, since it was shown. "
            f"Signal {name!r} was not sent."
        )
    if not stored:
        raise PayloadError(
            f"signal {name!r} has {len(data):,} bytes, which would take the journal of run {id!r} past its "
            "limit. Store the data elsewhere and send its id, or raise max_payload=."
        )


def cancel(store: Store, queue: str, id: str, *, force: bool) -> Operation[None]:
    state, cancelled = yield from tasks.cancel(store, queue, id, never_final=True)
    if state is None:
        raise _no_run(queue, id)
    if not cancelled:
        raise TaskStateError(f"run {id!r} is {state}, so it cannot be cancelled")
    if force:
        yield from tasks.cancel(store, queue, id)


def read_chunks(store: Store, queue: str, id: str, journal: Journal) -> Operation[None]:
    """Read the journal's older records too. They never change, so they fit whenever its header was read."""
    key, names = store.queue_key(queue, f"t:{id}"), [f"journal:{n}" for n in range(1, journal.chunks + 1)]
    pages = yield from store.scatter(
        [("HMGET", key, *names[at : at + _CHUNKS_AT_ONCE]) for at in range(0, len(names), _CHUNKS_AT_ONCE)]
    )
    chunks = [chunk for page in pages for chunk in page]
    if None in chunks:
        raise _no_run(queue, id)
    journal.read(chunks)


def read_run(store: Store, queue: str, id: str) -> Operation[tuple[TaskInfo, Journal]]:
    now_ms, description, stored = yield from store.call(
        READ_RUNS, store.queue_key(queue), {"action": "run", "id": id}
    )
    if (info := read_info(store, queue, now_ms, description)) is None:
        raise _no_run(queue, id)
    journal = Journal(stored)
    yield from read_chunks(store, queue, info.id, journal)
    return info, journal


def watches_of(
    store: Store, queue: str, id: str, *, line: bool = False
) -> Operation[tuple[str, list[Watch]]]:
    """A task's type, and up to MAX_BATCH of its watches. With `line`, also those of the tasks behind it."""
    request = {"action": "watchers", "id": id, "line": line, "most": MAX_BATCH}
    type, *found = yield from store.call(READ_RUNS, store.queue_key(queue), request)
    return text(type or b""), [
        Watch(queue, text(run_queue) or queue, text(run_id), text(token), number, bool(found_taken))
        for run_queue, run_id, token, number, found_taken in found
    ]


def still_waiting(store: Store, watches: Sequence[Watch]) -> Operation[list[bool]]:
    """Whether each watch's run still waits for it."""
    answers: dict[Watch, bool] = {}
    for queue in {watch.run_queue for watch in watches}:
        its = [watch for watch in watches if watch.run_queue == queue]
        request = {"action": "waiting", "steps": [(w.run_id, w.token, w.number) for w in its]}
        answers |= zip(
            its, map(bool, (yield from store.call(READ_RUNS, store.queue_key(queue), request))), strict=True
        )
    return [answers[watch] for watch in watches]


def abandoned(store: Store, queue: str, fields: Sequence[bytes]) -> Operation[list[tuple[str, Watch]]]:
    """Of a page of the hash `watches`, those whose run no longer waits, each after its task's id."""
    found = {}
    for name, entry in zip(fields[::2], fields[1::2], strict=True):
        # Four, six or seven values in a row: see features/workflows/lua/watches.lua.
        for header in b"\x97", b"\x96", b"\x94":
            with suppress(msgspec.DecodeError):
                token, run_queue, run_id, number, *task = msgspec.msgpack.decode(header + entry)
                found[name] = (
                    task[0] if task else text(name),
                    Watch(queue, run_queue or queue, run_id, token, number),
                )
    waiting = yield from still_waiting(store, [watch for _, watch in found.values()])
    names = [name for name, waits in zip(found, waiting, strict=True) if not waits]
    # The steps of a run that has just ended are a worker's to release.
    for run_queue in {found[name][1].run_queue for name in names}:
        jobs = yield from store.command("ZRANGE", store.queue_key(run_queue, "run_jobs"), 0, MAX_BATCH - 1)
        tokens = {msgspec.msgpack.decode(job)[1] for job in jobs}
        names = [name for name in names if found[name][1].token not in tokens]
    if not names:
        return []
    # A step that ended since the first look is no fault.
    entries = yield from store.command("HMGET", store.queue_key(queue, "watches"), *names)
    return [found[name] for name, entry in zip(names, entries, strict=True) if entry is not None]


def drop_watch(store: Store, watch: Watch, error: str | None = None) -> Operation[None]:
    """The task is cancelled if nobody else wants it. With `error`, the step fails."""
    request = {"action": "drop", "name": f"{watch.token}-{watch.number}", "error": error}
    yield from store.call(_DROP, store.queue_key(watch.queue), request)
