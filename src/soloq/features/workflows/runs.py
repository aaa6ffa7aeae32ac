"""Signal, cancel, resume and rewind a run, and read its journal and its watches."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from soloq.errors import DuplicateTaskError, PayloadError, TaskNotFoundError, TaskStateError, UsageError
from soloq.features.workflows import jobs
from soloq.features.workflows.entry import Entry
from soloq.features.workflows.journal import Journal
from soloq.features.workflows.records import Choice, Header, pack
from soloq.features.workflows.values import UNDOS_NEED_KEY, encode_signal, signal_crc, signal_id_text
from soloq.info import TaskInfo, TaskState
from soloq.model import validation
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.operations import tasks
from soloq.store.operations.reading import text
from soloq.store.operations.tasks import read_info
from soloq.store.script import Script
from soloq.store.store import Store

READ_RUNS = Script("workflows/read_runs", writes=False)
_SIGNAL = Script("workflows/signal", replicated=True)
_RUN_QUEUE = Script("workflows/run_queue", replicated=True)
_DROP = Script("workflows/step_queue")
_CHUNKS_AT_ONCE = 100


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


def signal(
    store: Store,
    queue: str,
    id: str,
    name: str,
    value: Any,
    version: str | None = None,
    *,
    signal_id: object = None,
) -> Operation[bool]:
    """Returns False if the run has had a signal with this id."""
    name, data = validation.visible_name("a signal's name", name), encode_signal(value)
    request = {"id": id, "name": name, "crc": signal_crc(name)}
    if version is not None:
        request["version"] = version
    if text_id := signal_id_text(signal_id):
        request["signal_id"] = text_id
    state, answer = yield from store.call(_SIGNAL, store.queue_key(queue), request, [data])
    if state is None:
        raise _no_run(queue, id)
    if answer == b"ended":
        remedy = " Run it again first." if state == b"archived" else ""
        raise TaskStateError(
            f"run {id!r} has ended and is {text(state)}, so it cannot get signal {name!r}.{remedy}"
        )
    if answer == b"moved":
        raise TaskStateError(
            f"run {id!r} has had another signal, or has moved on, since it was shown. "
            f"Signal {name!r} was not sent."
        )
    if answer == b"full":
        raise PayloadError(
            f"signal {name!r} has {len(data):,} bytes, which would take the journal of run {id!r} past its "
            "limit. Store the data elsewhere and send its id, or raise max_payload=."
        )
    return bool(answer == b"stored")


def cancel(store: Store, queue: str, id: str, *, force: bool = False) -> Operation[None]:
    state, cancelled = yield from tasks.cancel(store, queue, id, force=force)
    if state is None:
        raise _no_run(queue, id)
    if not cancelled:
        raise TaskStateError(f"run {id!r} is {state}, so it cannot be cancelled")
    yield from jobs.stop_steps(store, queue, here=False)


def preview(journal: Journal, rewind_to: int | None = None) -> list[Entry]:
    """The steps that have begun, and that would run again if the run were resumed, or rewound to a step."""
    if rewind_to is not None:
        entry = journal.numbered[rewind_to] if 0 <= rewind_to < len(journal.numbered) else None
        if entry is None or entry not in journal.order[entry.position : entry.position + 1]:
            raise UsageError(
                f"the run has no step {rewind_to} to rewind to. Give the number of one on its timeline "
                "that is not an undo, and not marked as rewound."
            )
    if journal.failing:
        children = [entry for entry in journal.order if entry.status == "undo_failed"]
        return children + [undo for each in journal.order if (undo := each.undo_entry) and not each.is_undone]
    position = journal.rewind_position(rewind_to)
    if position is None:
        position = 0 if journal.ended and journal.ended.outcome == "succeeded" else len(journal.order)
    shown = (entry for entry in journal.order if entry.asked.kind in ("task", "detached", "sleep", "signal"))
    again = [entry for entry in shown if entry.began and (entry.position >= position or entry.repeats)]
    # A clean-up that failed is reached again only if what it was for is not repeated.
    return [
        each
        for each in again
        if each.position >= position or again[0].asked.cleans_up or not each.asked.cleans_up
    ]


def run_again(store: Store, queue: str, id: str, *, rewind_to: int | None = None) -> Operation[None]:
    """Resume an archived run where it failed, or rewind a run that has ended to a step."""
    info, journal = yield from read_run(store, queue, id)
    cannot = f"run {id!r} cannot be {'resumed' if rewind_to is None else 'rewound'}"
    if info.state is not TaskState.ARCHIVED and (info.state is not TaskState.COMPLETED or rewind_to is None):
        raise TaskStateError(f"{cannot}: it is {info.state}")
    if journal.failing and rewind_to is not None:
        raise TaskStateError(
            f"{cannot}: its undoing is not finished. Run it again first, which only finishes that."
        )
    preview(journal, rewind_to)
    request = {"action": "run_again", "id": info.id, "token": journal.token, "next": len(journal.numbered)}
    refusal = yield from store.call(_RUN_QUEUE, store.queue_key(queue), request, [pack([Choice(rewind_to)])])
    if refusal and refusal[0] == b"expired":
        raise TaskStateError(f"{cannot}: its deadline has passed. Enqueue a new run.")
    if refusal and refusal[0] == b"moved":
        raise TaskStateError(f"{cannot}: it has changed meanwhile. Look at it again.")
    if refusal:
        holder, state = text(refusal[1]), refusal[2] and text(refusal[2])
        remedy = UNDOS_NEED_KEY if journal.failing else "Wait, or cancel or free the key."
        message = f"{cannot}: its uniqueness key belongs to task {holder!r}. {remedy}"
        raise DuplicateTaskError(message, holder, queue, state)


def read_chunks(store: Store, queue: str, id: str, numbers: range) -> Operation[list[bytes]]:
    """Older parts of a journal. They change only when the run restarts."""
    key, names, chunks = store.queue_key(queue, f"t:{id}"), [f"journal:{n}" for n in numbers], []
    for start in range(0, len(names), _CHUNKS_AT_ONCE):
        chunks += yield from store.command("HMGET", key, *names[start : start + _CHUNKS_AT_ONCE])
    if None in chunks:
        raise _no_run(queue, id)
    return chunks


def _read(store: Store, queue: str, id: str) -> Operation[tuple[int, Sequence[Any], Journal]]:
    while True:
        now_ms, description, stored = yield from store.call(
            READ_RUNS, store.queue_key(queue), {"action": "run", "id": id}
        )
        header, journal, chunks = Header.of(stored), Journal(), None
        if header.chunks:
            its_id = text(description[0])
            with suppress(TaskNotFoundError):
                chunks = yield from read_chunks(store, queue, its_id, range(1, header.chunks + 1))
            token = yield from store.command("HGET", store.queue_key(queue, f"t:{its_id}"), "run")
            if text(token or b"") != header.token:
                continue
            if chunks is None:
                raise _no_run(queue, id)
        journal.apply_all(journal.load(header, chunks or ()))
        return now_ms, description, journal


def read_run(store: Store, queue: str, id: str) -> Operation[tuple[TaskInfo, Journal]]:
    now_ms, description, journal = yield from _read(store, queue, id)
    if (info := read_info(store, queue, now_ms, description)) is None:
        raise _no_run(queue, id)
    return info, journal


def read_stored(store: Store, queue: str, id: str) -> Operation[tuple[int, bytes, Journal]]:
    """The store's time, the run's message and its journal."""
    now_ms, description, journal = yield from _read(store, queue, id)
    if not description[3]:
        raise _no_run(queue, id)
    return now_ms, description[3], journal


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
