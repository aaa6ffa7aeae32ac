"""Turn what a body has asked for into updates of its run, and start its steps in other queues."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from math import ceil
from typing import Any
from zlib import crc32

import msgspec

from soloq.client.client import Client
from soloq.client.handle import TaskHandle
from soloq.client.prepare import checked, run_enqueue_hooks
from soloq.errors import StoreError, UsageError
from soloq.features.workflows import records
from soloq.features.workflows import store as steps
from soloq.features.workflows.asking import Outgoing, size_error
from soloq.features.workflows.entry import Entry
from soloq.features.workflows.replay import Replay
from soloq.features.workflows.step import Step
from soloq.features.workflows.store import RunUpdate
from soloq.info import Outcome
from soloq.model import tenancy
from soloq.model.options import DEFAULTS
from soloq.model.task import Task
from soloq.store import messages
from soloq.store.connection.operation import Operation
from soloq.store.constants import MAX_BATCH, MAX_BATCH_BYTES, PIN, SHIELDED, UNDOING
from soloq.store.operations.enqueue import AdmitParams, admit_params_of, prepare_task
from soloq.store.operations.fail_fast import fail_fast

# An exchange settles up to MAX_BATCH runs, so each may bring only a few steps into it.
MOST_IN_EXCHANGE = 3
# A larger fan-out takes its turn, so that it cannot hold up the tasks that were there first.
_MOST_AHEAD = 32
_read_params = msgspec.msgpack.Decoder(AdmitParams | None).decode


class Prepared(msgspec.Struct, gc=False):
    """A step that is ready to send."""

    number: int
    queue: str
    params: AdmitParams | None
    """None for a plain task whose id is its run's token and its number."""
    message: bytes


class Batch:
    """Records that are stored in one call, with their steps."""

    __slots__ = ("elsewhere", "here", "next", "records", "size", "stops")

    def __init__(self, next: int) -> None:
        self.next = next
        self.records: list[records.Record] = []
        self.here: list[Prepared] = []
        self.elsewhere: list[Prepared] = []
        self.stops: list[Entry] = []
        self.size = 0

    @property
    def is_full(self) -> bool:
        count = len(self.here) + len(self.elsewhere)
        return count >= MAX_BATCH // 4 or self.size > MAX_BATCH_BYTES or len(self.records) > 2 * MAX_BATCH

    @property
    def fits_in_exchange(self) -> bool:
        return not self.elsewhere and len(self.here) <= MOST_IN_EXCHANGE


@lru_cache(256)
def _pin(retention: float) -> bytes:
    return messages.TaskMessage(retention=PIN + ceil(retention)).SerializeToString()  # type: ignore[no-any-return]


def _inheriting(tasks: list[Task], run: Any) -> list[Task]:
    """Steps get the run's tags, and its fair key and priority unless they have their own."""
    fair_key, priority, tags = messages.fair_key_of(run), messages.priority_of(run), messages.tags_of(run)
    if not (fair_key or priority or tags):
        return tasks
    changed, given, options = [], None, DEFAULTS
    for task in tasks:
        if task.options is not given:
            given = task.options
            joined = tuple(dict.fromkeys((*given.tags, *tags)))
            if len(joined) > tenancy.MOST_TAGS:
                raise UsageError(
                    f"step {task.type!r} would have {len(joined)} tags, counting the {len(tags)} of its run, "
                    f"and a task can have at most {tenancy.MOST_TAGS}. Give the step or the run fewer."
                )
            options = msgspec.structs.replace(
                given,
                fair_key=given.fair_key or (None if given.fair else fair_key),
                priority=given.priority or priority,
                tags=joined,
            )
        changed.append(task.with_options(options))
    return changed


def _in_queue(task: Task, queue: str) -> Task:
    options = task.options
    return (
        task if options.queue == queue else task.with_options(msgspec.structs.replace(options, queue=queue))
    )


def _ranges(entries: Iterable[Entry], own_queue: str) -> list[list[Any]]:
    """[first, stop, queue] for each run of numbers, as lua/run.lua takes them."""
    found: list[list[Any]] = []
    for entry in entries:
        queue = "" if entry.asked.queue == own_queue else entry.asked.queue
        if found and found[-1][1:] == [entry.number, queue]:
            found[-1][1] += 1
        else:
            found.append([entry.number, entry.number + 1, queue])
    return found


class Sender:
    """For one body. `message` is that of its run."""

    error: Exception | None = None
    """Why `batches` stopped early."""
    checked_at = 0
    """When it last looked for the run's steps in other queues."""
    may_cycle = False
    _goes_ahead = True
    _safe_part: Sequence[Outgoing] = ()

    def __init__(self, client: Client, queue: str, id: str, message: Any, replay: Replay) -> None:
        self._client = client
        self.queue = queue
        self.id = id
        self.message = message
        self._replay = replay
        self._journal = replay.journal
        self.stamp = replay.journal.header.stamp
        """The header has this while no other update or cancel has come after this body's last."""
        self.sent: list[bytes] = []
        """The records that it has sent since it last read the journal."""

    def batches(self) -> Iterator[Batch]:
        """All that the body has added. If a step cannot be sent, it sets `error` and no step should be."""
        replay, journal = self._replay, self._journal
        outgoing, replay.outgoing = replay.outgoing, []
        self._goes_ahead = (
            len(outgoing) < 3 * _MOST_AHEAD and sum(len(each.steps) for each in outgoing) <= _MOST_AHEAD
        )
        batch, size = Batch(len(journal.numbered)), journal.size
        for each in outgoing:
            if not each.is_joined and batch.is_full:
                yield batch
                batch = Batch(batch.next)
            try:
                size += self._add(batch, each)
                if size > replay.max_payload and type(each.record) is records.Undo:
                    raise size_error(replay.max_payload)
            except Exception as error:
                self.error = error
                self._safe_part = outgoing
                return
        yield batch

    def without_steps(self) -> Batch:
        """After `error`, the records before the first step. They may hold an earlier undo."""
        first = self._safe_part[0]
        batch = Batch(first.next - _numbers_in(first.record))
        for each in self._safe_part:
            record = each.record
            if (type(record) is records.Asked and each.steps) or (
                type(record) is records.Undo and not record.message
            ):
                break
            batch.records.append(record)
            batch.next = each.next
        return batch

    def _add(self, batch: Batch, each: Outgoing) -> int:
        """Returns by how much an undo makes the journal grow."""
        record, numbered, grows = each.record, self._journal.numbered, 0
        if type(record) is records.Asked and record.queue:
            entries = numbered[record.first : each.next]
            if each.steps or record.kind == "undo" or self._journal.failing:
                prepared = (
                    self._prepare(each.steps, entries)
                    if each.steps
                    else list(map(self._prepare_undo, entries))
                )
                (batch.here if record.queue == self.queue else batch.elsewhere).extend(prepared)
                batch.size += sum([len(step.message) for step in prepared])
        elif type(record) is records.Undo:
            (undo,) = self._prepare(each.steps, [numbered[record.number]])
            record.params, record.message = msgspec.msgpack.encode(undo.params), undo.message
            batch.size += (grows := len(record.message))
        elif type(record) is records.Dropped:
            batch.stops += [numbered[number] for number in record.numbers]
        batch.records.append(record)
        batch.next = each.next
        return grows

    def _prepare(self, new: Sequence[Step[Any]], entries: Sequence[Entry]) -> list[Prepared]:
        store, token, prepared = self._client.store, self._journal.token, []
        tasks = [_in_queue(step.task, entry.asked.queue) for step, entry in zip(new, entries, strict=True)]
        run_tags: Sequence[str] = ()
        if self.message.headers:
            run_tags, tasks = messages.tags_of(self.message), _inheriting(tasks, self.message)
        if self._client.enqueue_hooks:
            tasks = self._run_enqueue_hooks(tasks, entries)
        for task, entry in zip(tasks, entries, strict=True):
            prepared_task = prepare_task(store, task, f"{token}-{entry.first_number}")
            message, params, kind = prepared_task[2], None, entry.asked.kind
            if prepared_task[1] is not None or entry.number != entry.first_number or kind != "task":
                params = admit_params_of(prepared_task)
                params.detached = kind == "detached"
                if entry.number != entry.first_number:
                    params.repeats = entry.earlier_task or task.options.task_id or ""
                    params.resumes = entry.was_run
                if params.tags and task.options.tags != run_tags:
                    params.own_tags = (
                        "\n".join(tag for tag in task.options.tags if tag not in run_tags) or None
                    )
            if kind != "detached":
                message += _pin(task.options.retention)
            prepared.append(Prepared(entry.number, entry.asked.queue, params, message))
        return prepared

    def _prepare_undo(self, entry: Entry) -> Prepared:
        if entry.asked.kind == "task":
            # With no message, lua/attach.lua only has this child finish its undoing.
            return Prepared(entry.number, entry.asked.queue, AdmitParams(repeats=entry.earlier_task), b"")
        undo = self._journal.numbered[entry.position].undo
        assert undo is not None
        params = _read_params(undo.params) or AdmitParams()
        params.repeats = entry.earlier_task or None
        params.resumes = entry.was_run
        return Prepared(entry.number, undo.queue, params, undo.message)

    def _run_enqueue_hooks(self, tasks: list[Task], entries: Sequence[Entry]) -> list[Task]:
        client, seen = self._client, []
        with run_enqueue_hooks(client.enqueue_hooks, tasks) as batch:
            for task, entry in zip(batch.tasks, entries, strict=True):
                # The journal says where the step is.
                queue = entry.asked.queue
                seen.append(task := checked(_in_queue(task, queue), {}, client.max_payload))
                id = task.options.task_id or f"{self._journal.token}-{entry.first_number}"
                batch.handles.append(TaskHandle(client.store, id, queue, Outcome.CREATED, task.origin))
        return seen

    def records_only(self, added: Sequence[records.Record], next: int) -> tuple[list[bytes], RunUpdate]:
        journal, packed = self._journal, records.pack(added)
        if packed:
            self.sent.append(packed)
            self.stamp = crc32(packed, self.stamp)
            journal.size += len(packed)
            journal.count += len(added)
        total = max(0, journal.tasks - (len(journal.numbered) - next))
        limit, cancels = self._replay.max_payload, journal.header.cancels
        return [packed], RunUpdate(
            len(added), cancels, journal.token, limit, next, total, self.stamp, journal.undos > 0
        )

    def plain_update(self) -> tuple[list[bytes], RunUpdate] | None:
        """The short form of `batches` and `update_for`, for one plain step in the run's queue."""
        replay, journal = self._replay, self._journal
        outgoing = replay.outgoing
        if (
            not 0 < len(outgoing) <= 2
            or len(steps := outgoing[-1].steps) != 1
            or (len(outgoing) == 2 and outgoing[0].steps)
        ):
            return None
        asked, task = outgoing[-1].record, steps[0].task
        if (
            type(asked) is not records.Asked
            or asked.kind != "task"
            or asked.repeats
            or asked.queue != self.queue
        ):
            return None
        if (
            replay.has_undos
            or replay.events
            or replay.starters_read
            or replay.is_shielded
            or len(journal.open) > 1
        ):
            return None
        if self.message.headers or self._client.enqueue_hooks or type(outgoing[0].record) is records.Dropped:
            return None
        _, params, message, *_ = prepare_task(self._client.store, task, f"{journal.token}-{asked.first}")
        if params is not None:
            return None
        blobs, update = self.records_only([each.record for each in outgoing], asked.first + 1)
        blobs.append(message + _pin(task.options.retention))
        update.numbers, update.ahead, replay.outgoing = (asked.first,), True, []
        return blobs, update

    def update_for(self, batch: Batch) -> tuple[list[bytes], RunUpdate]:
        """Call it once for each batch, in order. The bytes travel beside the update."""
        replay, journal = self._replay, self._journal
        blobs, update = self.records_only(batch.records, batch.next)
        if here := batch.here:
            update.numbers, update.ahead = [each.number for each in here], self._goes_ahead
            update.params = _params_of(here) or None
            blobs += [each.message for each in here]
        if journal.failing or replay.is_shielded:
            update.phase = UNDOING if journal.failing else SHIELDED
        if self.has_steps_elsewhere:
            update.queues = sorted(journal.open_queues.keys() - {self.queue})
            update.remote = [each.number for each in batch.elsewhere]
        if any(type(each) is records.Resumed and each.rewind_to is not None for each in batch.records[:2]):
            update.forgets_signal_ids = True
        if batch.stops:
            update.stops = _ranges(batch.stops, self.queue)
        if batch.next == len(journal.numbered):
            if replay.events:
                update.events = len(replay.events)
                blobs, replay.events = blobs + replay.events, []
            if replay.starters_read:
                update.starters_read, replay.starters_read = replay.starters_read, []
        return blobs, update

    @property
    def has_steps_elsewhere(self) -> bool:
        queues = self._journal.open_queues
        return len(queues) > (self.queue in queues)

    def send(self, batch: Batch, lease: float) -> Operation[bool]:
        """Store a batch in the middle of an attempt. Returns whether the attempt may go on.

        The journal has a step before its task exists, so that a later attempt can start it after a crash.
        """
        store = self._client.store
        blobs, update = self.update_for(batch)
        goes_on, may_cycle = yield from steps.record(store, self.queue, self.id, lease, update, blobs)
        self.may_cycle |= may_cycle
        if goes_on:
            yield from self._attach(batch.elsewhere, lease)
        return goes_on

    def _attach(self, prepared: Sequence[Prepared], lease: float) -> Operation[None]:
        run = steps.RunAttempt(self.queue, self.id, self._journal.token, str(lease))
        for queue in dict.fromkeys(each.queue for each in prepared):
            its = [each for each in prepared if each.queue == queue]
            numbers, texts = [each.number for each in its], [each.message for each in its]
            found, may_cycle = yield from steps.attach(
                self._client.store, queue, run, numbers, _params_of(its), texts
            )
            self.may_cycle |= may_cycle
            for record in found:
                self._replay.add(record, is_joined=False)

    def check(self, below: int, lease: float) -> Operation[None]:
        """Start again the open steps that their queue does not have, among those numbered `below`.

        A crash can come before a step is attached, and a failover can lose one queue's writes alone.
        """
        store, replay, journal = self._client.store, self._replay, self._journal
        run = steps.RunAttempt(self.queue, self.id, journal.token, str(lease))
        known = {id(m.entry): m for m in (*replay.members, *replay.started.values()) if isinstance(m, Step)}
        for queue in journal.open_queues.keys() - {self.queue}:
            numbers = [n for n, entry in journal.open.items() if entry.asked.queue == queue and n < below]
            for start in range(0, len(numbers), MAX_BATCH // 2):
                self.may_cycle, given_up = True, []
                for number in (
                    yield from steps.unattached(store, queue, run, numbers[start : start + MAX_BATCH // 2])
                ):
                    entry = journal.open[number]
                    if entry.asked.kind == "undo" or journal.finishes_undoing(entry):
                        yield from self._attach([self._prepare_undo(entry)], lease)
                    elif (step := known.get(id(entry))) is not None and not entry.told_to_stop:
                        yield from self._attach(self._prepare([step], [entry]), lease)
                    else:
                        given_up.append(number)
                if given_up:
                    yield from steps.give_up(store, run, given_up)

    def bar_failed_steps(self) -> Operation[None]:
        """Once a run cleans up, running its failed or cancelled steps by hand would come too late."""
        journal, store, ids = self._journal, self._client.store, dict[str, list[str]]()
        for entry in journal.order:
            asked = entry.asked
            if (
                asked.kind == "task"
                and entry.status != "ok"
                and entry.how == "created"
                and not asked.cleans_up
            ):
                ids.setdefault(asked.queue, []).append(journal.id_of(entry))
        for queue, its in ids.items():
            # A shard that is down must not delay the undos.
            with suppress(StoreError):
                yield from fail_fast(store, steps.bar(store, queue, self.id, its))

    def stops_elsewhere(self) -> list[list[Any]]:
        """A step may reach its queue after it was told to stop, and a Go server retries a cancelled task."""
        journal = self._journal
        told = (e for e in journal.open.values() if e.told_to_stop and e.asked.queue != self.queue)
        return _ranges((entry for entry in told if not journal.finishes_undoing(entry)), self.queue)


def _numbers_in(record: records.Record) -> int:
    return len(record.identities) if type(record) is records.Asked else int(type(record) is records.Undo)


def _params_of(prepared: Sequence[Prepared]) -> dict[int, AdmitParams]:
    return {index: each.params for index, each in enumerate(prepared, 1) if each.params is not None}
