"""One wake of a run: read its journal, replay its body, and store what that asks for."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple, cast
from zlib import crc32

import msgspec

from soloq.app.context import CURRENT
from soloq.client.client import Client
from soloq.client.handle import TaskHandle
from soloq.client.prepare import checked, run_enqueue_hooks
from soloq.errors import HandlerNotFoundError, Snooze, StoreError, UsageError
from soloq.features.workflows import journal, runs
from soloq.features.workflows import store as steps
from soloq.features.workflows.journal import Journal, Repeat, Started
from soloq.features.workflows.replay import Replay
from soloq.features.workflows.step import Cancelled, Step
from soloq.features.workflows.store import RunUpdate, Wait
from soloq.info import Outcome
from soloq.model import tenancy
from soloq.model.options import DEFAULTS
from soloq.model.task import Task
from soloq.store import messages
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.constants import MAX_BATCH, PIN
from soloq.store.operations.enqueue import AdmitParams, admit_params_of, prepare_task
from soloq.worker.execution.attempt import Attempt, RunAttempt

log = logging.getLogger("soloq.worker")

# An exchange settles up to MAX_BATCH runs, so each may bring only a few steps into it.
_MOST_IN_EXCHANGE = 3
_CHUNK_STEPS, _CHUNK_BYTES = MAX_BATCH // 2, 2**20
# A larger fan-out takes its turn, so that it cannot hold up the tasks that were there first.
_MOST_AHEAD = 32
# The year 8000, which is before the score of a task that waits for its key.
_NEVER = 190_288_396_800_000
# A run with steps in other queues checks on them, less often as they take longer.
_FIRST_CHECK, _LAST_CHECK = 30_000, 3_600_000
_AFTER_STORE_ERROR = 1000


class _Prepared(NamedTuple):
    step: Step[Any]
    terms: AdmitParams | None
    message: bytes


@lru_cache(256)
def _pin(retention: float) -> bytes:
    return messages.TaskMessage(retention=PIN + ceil(retention)).SerializeToString()  # type: ignore[no-any-return]


def _chunks(prepared: Sequence[_Prepared]) -> Iterator[Sequence[_Prepared]]:
    start = size = 0
    for index, each in enumerate(prepared):
        if index - start == _CHUNK_STEPS or size > _CHUNK_BYTES:
            yield prepared[start:index]
            start, size = index, 0
        size += len(each.message)
    if prepared:
        yield prepared[start:]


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


def _number(each: _Prepared) -> int:
    return each.step.entry.number  # type: ignore[union-attr]


def _terms(chunk: Sequence[_Prepared]) -> dict[int, AdmitParams]:
    return {index: each.terms for index, each in enumerate(chunk, 1) if each.terms is not None}


class Driver:
    """`retries` says whether the workflow's own `max_retry` was chosen."""

    def __init__(self, client: Client, start: Callable[[Any], Any], retries: bool) -> None:
        self._client = client
        self._start = start
        self._retries = retries

    async def wake(self, task: Any) -> Any:
        attempt = cast(Attempt, CURRENT.get())
        # A default `max_retry` is there for crashes. An error in a replay would only come again.
        attempt.run = attempt.run or RunAttempt()
        attempt.run.may_retry = self._retries or attempt.message.retry != DEFAULTS.max_retry
        wake = _Wake(self._client, attempt)
        try:
            if wake.journal.chunks:
                await self._client.store.arun(
                    runs.read_chunks(self._client.store, attempt.queue, attempt.id, wake.journal)
                )
            else:
                wake.journal.read()
        except StoreError as error:
            return wake.try_later(error)
        replay = wake.begin(task.payload)
        try:
            value = replay.run(self._start(task))
            if not replay.suspended:
                return wake.succeed(value)
            prepared = wake.prepare()
        except (Exception, Cancelled) as error:
            if wake.fail(error):
                return None
            raise
        if wake.is_small(prepared):
            return wake.suspend(prepared)
        try:
            return await wake.start_steps(prepared)
        except StoreError as error:
            return wake.try_later(error)


class _Wake:
    replay: Replay
    _restarts = False
    _may_cycle = False
    _elsewhere: Sequence[Step[Any]] = ()
    """The await's steps in other queues that have not ended."""

    def __init__(self, client: Client, attempt: Attempt) -> None:
        self._client = client
        self._attempt = attempt
        self._state = cast(RunAttempt, attempt.run)
        self.journal = Journal(self._state.journal)

    def begin(self, payload: bytes) -> Replay:
        run, now_ms = self.journal, round(self._attempt.claim.store_time * 1000)
        replay = self.replay = Replay(run, now_ms, self._client.max_payload)
        started, ended, payload_crc = run.started, run.ended, crc32(payload)
        if started is None:
            run.token = run.token or os.urandom(8).hex()
        elif ended is None or ended.outcome != "succeeded":
            if started.payload_crc == payload_crc:
                return replay
            # Of the tasks with a key, only those that a newer request can replace have no lock.
            if ended is not None or self._attempt.key is None or self._attempt.lock is not None:
                # An operator has corrected it. Steps that are still asked for keep their results.
                replay.start(Started(started.at, payload_crc, keeps_results=True))
                return replay
        # It is new, or was run again after a success, or soloq 0.1.0 has replaced its arguments.
        self._restarts = started is not None
        replay.start(Started(now_ms, payload_crc))
        return replay

    def _update(self, here: Sequence[_Prepared] = ()) -> tuple[RunUpdate, list[bytes]]:
        """What there is to store since the last one."""
        run, replay = self.journal, self.replay
        records, replay.records = replay.records, []
        update = RunUpdate(
            len(records), run.cancel_count, run.token, replay.max_payload, len(run.numbered), run.tasks
        )
        blobs = [journal.pack(records)]
        if self._restarts:
            update.restarts, self._restarts = True, False
        if here:
            update.numbers = [_number(each) for each in here]
            update.terms, update.ahead = _terms(here) or None, len(replay.members) <= _MOST_AHEAD
            blobs += [each.message for each in here]
        if self._elsewhere:
            update.queues = sorted({step.task.options.queue for step in self._elsewhere})
            update.first = min((step.entry.number for step in self._elsewhere if step.entry), default=0)
        return update, blobs

    def _note_records(self) -> None:
        update, blobs = self._update()
        self._state.update = blobs, update

    def succeed(self, value: Any) -> Any:
        attempt = self._attempt
        if 0 < attempt.message.retention != PIN:
            if self.replay.records:
                self._note_records()
        elif self._state.journal is not None and attempt.message.retention != PIN:
            # A success with no outcome would leave the run in the list of runs.
            self._state.outcome = AttemptOutcome("complete")
        return value

    def fail(self, error: BaseException) -> bool:
        """Returns whether the attempt's outcome is settled by this, in place of the error."""
        replay = self.replay
        is_put_back = isinstance(error, HandlerNotFoundError)
        if isinstance(error, Cancelled) or (is_put_back and self.journal.cancel_count):
            self._state.outcome = AttemptOutcome("cancel")
        elif is_put_back:
            return False
        elif not isinstance(error, Snooze) and (numbers := replay.to_repeat(error)):
            replay.add(Repeat(numbers))
        self._elsewhere = ()
        self._note_records()
        return self._state.outcome is not None

    def try_later(self, error: StoreError) -> None:
        log.warning("workflow run %r goes on later: %s", self._attempt.id, error)
        self._state.outcome = AttemptOutcome("snooze", delay=_AFTER_STORE_ERROR)

    def prepare(self) -> list[_Prepared]:
        """Every new step, ready to send. Nothing is stored until all of them are."""
        replay, queue = self.replay, self._attempt.claim.queue
        self._elsewhere = [
            step
            for step in replay.members
            if step.task.options.queue != queue
            and (step.entry is None or step.entry.repeats or step.entry.status == "open")
        ]
        if self.journal.size > replay.max_payload:
            replay.refuse_size()
            raise cast(Exception, replay.abort)
        return self._prepare(replay.new, len(self.journal.numbered))

    def _prepare(self, new: Sequence[Step[Any]], first: int | None) -> list[_Prepared]:
        """The steps are about to be numbered from `first`, or with None, have their numbers."""
        store, token, prepared = self._client.store, self.journal.token, []
        numbers = [step.entry.number for step in new if step.entry] if first is None else range(first, 2**32)
        tasks = [step.task for step in new]
        run_tags: Sequence[str] = ()
        if self._attempt.message.headers:
            run_tags = messages.tags_of(self._attempt.message)
            tasks = _inheriting(tasks, self._attempt.message)
        if self._client.enqueue_hooks:
            tasks = self._run_enqueue_hooks(tasks, numbers)
        for step, task, number in zip(new, tasks, numbers, strict=False):
            prepared_task = prepare_task(store, task, f"{token}-{number}")
            earlier = None if first is None else step.entry
            terms = None if prepared_task[1] is None and earlier is None else admit_params_of(prepared_task)
            if terms is not None and earlier is not None and earlier.status not in ("again", "cooling"):
                terms.repeats = self.journal.id_of(earlier)
            if terms is not None and terms.tags and task.options.tags != run_tags:
                terms.own_tags = "\n".join(tag for tag in task.options.tags if tag not in run_tags) or None
            prepared.append(_Prepared(step, terms, prepared_task[2] + _pin(task.options.retention)))
        return prepared

    def _run_enqueue_hooks(self, tasks: list[Task], numbers: Sequence[int]) -> list[Task]:
        client, seen = self._client, []
        for start in range(0, len(tasks), MAX_BATCH):
            with run_enqueue_hooks(client.enqueue_hooks, tasks[start : start + MAX_BATCH]) as batch:
                for index, task in enumerate(batch.tasks, start):
                    queue, id = tasks[index].options.queue, f"{self.journal.token}-{numbers[index]}"
                    # The journal says where the step is.
                    task = task.with_options(msgspec.structs.replace(task.options, queue=queue))
                    seen.append(checked(task, {}, client.max_payload))
                    id = task.options.task_id or id
                    batch.handles.append(TaskHandle(client.store, id, queue, Outcome.CREATED, task.origin))
        return seen

    def is_small(self, prepared: Sequence[_Prepared]) -> bool:
        """Whether the exchange that settles this attempt can start the steps too."""
        return not self._elsewhere and len(prepared) <= _MOST_IN_EXCHANGE

    def suspend(self, prepared: Sequence[_Prepared] = ()) -> None:
        attempt, replay, due, signal = self._attempt, self.replay, _NEVER, None
        if prepared:
            replay.number(replay.new, suspends=True)
        if (timer := replay.timer) is not None:
            asked = timer.asked
            due = min(asked.until or _NEVER, _NEVER)
            signal = runs.signal_crc(asked.name) if asked.kind == "signal" else 0
        elif self._elsewhere:
            waited = replay.now_ms - min(step.entry.asked.at for step in self._elsewhere if step.entry)
            due = (replay.now_ms + min(max(3 * waited, _FIRST_CHECK), _LAST_CHECK)) // 1000 * 1000
        if attempt.message.deadline:
            due = min(due, ceil((messages.deadline_of(attempt.message) or 0) * 1000))
        wait = Wait(due, due % 1000 != 0, signal, self.journal.signal_count, self._may_cycle)
        update, blobs = self._update(prepared)
        self._state.outcome = AttemptOutcome("suspend", run=(blobs, update, wait))

    async def start_steps(self, prepared: Sequence[_Prepared]) -> None:
        """The intent is stored before any step exists, so that a replay can go on after a crash."""
        attempt, replay, store = self._attempt, self.replay, self._client.store
        queue = attempt.claim.queue
        new = set(replay.new)
        earlier = [step for step in self._elsewhere if step not in new]
        for position, chunk in enumerate(_chunks(prepared)):
            replay.number([each.step for each in chunk], suspends=position == 0)
            here = [each for each in chunk if each.step.task.options.queue == queue]
            elsewhere = [each for each in chunk if each.step.task.options.queue != queue]
            update, blobs = self._update(here)
            update.remote = [_number(each) for each in elsewhere]
            goes_on, may_cycle = await store.arun(
                steps.record(store, queue, attempt.id, attempt.token, update, blobs)
            )
            if not goes_on:
                self._state.outcome = AttemptOutcome("requeue")
                return
            self._may_cycle |= may_cycle
            await self._attach(elsewhere)
        await self._check(earlier)
        self.suspend()

    def _run(self) -> steps.RunAttempt:
        attempt = self._attempt
        return steps.RunAttempt(attempt.queue, attempt.id, self.journal.token, str(attempt.token))

    async def _attach(self, chunk: Sequence[_Prepared]) -> None:
        store = self._client.store
        for queue in dict.fromkeys(each.step.task.options.queue for each in chunk):
            its = [each for each in chunk if each.step.task.options.queue == queue]
            numbers, texts = [_number(each) for each in its], [each.message for each in its]
            found, may_cycle = await store.arun(
                steps.attach(store, queue, self._run(), numbers, _terms(its), texts)
            )
            self._may_cycle |= may_cycle
            for record in found:
                self.replay.add(record)

    async def _check(self, open_steps: Sequence[Step[Any]]) -> None:
        """A crash can come before a step is attached, and a failover can lose one queue's writes alone."""
        store = self._client.store
        for queue in dict.fromkeys(step.task.options.queue for step in open_steps):
            by_number = {s.entry.number: s for s in open_steps if s.entry and s.task.options.queue == queue}
            numbers = list(by_number)
            for start in range(0, len(numbers), MAX_BATCH):
                page = numbers[start : start + MAX_BATCH]
                missing = await store.arun(steps.unattached(store, queue, self._run(), page))
                for chunk in _chunks(self._prepare([by_number[number] for number in missing], None)):
                    await self._attach(chunk)
            self._may_cycle = True
