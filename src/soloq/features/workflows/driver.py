"""One wake of a run: bring its body up to date with its journal, resume it, and store what it asks for."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, cast
from zlib import crc32

from soloq.app.app import App
from soloq.app.context import CURRENT
from soloq.client.client import Client
from soloq.errors import (
    RunCleanedUpError,
    RunHeldError,
    StoreError,
    TaskFailedError,
    TaskTimeoutError,
    UndoFailedError,
)
from soloq.features.workflows import records, runs
from soloq.features.workflows.asking import SLICE, Waiting
from soloq.features.workflows.bodies import Bodies, Body, watch_bodies
from soloq.features.workflows.entry import Entry, error_of
from soloq.features.workflows.journal import Journal
from soloq.features.workflows.matching import Matcher
from soloq.features.workflows.records import Header, Record, Started
from soloq.features.workflows.replay import Replay, Restarting
from soloq.features.workflows.sending import Batch, Sender
from soloq.features.workflows.step import Cancelled, DeadlineExceeded
from soloq.features.workflows.store import Restart, RunUpdate
from soloq.features.workflows.suspension import FIRST_CHECK, add_wait, continue_run, deadline_ms, keep
from soloq.model.options import DEFAULTS, RESERVED_HEADER_PREFIX
from soloq.model.task import Task
from soloq.store import messages
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.connection.operation import Operation
from soloq.worker.execution.attempt import Attempt, RunAttempt, WorkerContext, ended_elsewhere

log = logging.getLogger("soloq.worker")

_AFTER_STORE_ERROR = 1000
_SHAPE = RESERVED_HEADER_PREFIX + "call"


def _headers_with_shape(message: Any, shape: str | None) -> bytes:
    """The message's headers as they are stored, with those of another call's shape."""
    kept = messages.TaskMessage()
    kept.headers.extend(header for header in message.headers if header.key != _SHAPE)
    return kept.SerializeToString() + (messages.shape_field(shape) if shape else b"")  # type: ignore[no-any-return]


class Driver:
    """Wakes the runs of one workflow. `retries` says whether its own `max_retry` was chosen."""

    def __init__(self, client: Client, bodies: Bodies, start: Callable[[Any], Any], retries: bool) -> None:
        self.client = client
        self.bodies = bodies
        self.start = start
        self._retries = retries
        self._on_step_success = partial(continue_run, bodies)

    async def wake(self, task: Any) -> Any:
        attempt = cast(Attempt, CURRENT.get())
        state = attempt.run = attempt.run or RunAttempt()
        # A default `max_retry` is there for crashes. An error in a replay would only come again.
        state.may_retry = self._retries or attempt.message.retry != DEFAULTS.max_retry
        attempt.claim.worker_context.on_step_success = self._on_step_success
        wake = _Wake(self, attempt, state, task)
        try:
            return await wake.run()
        except StoreError as error:
            if wake.body is not None and error is wake.body.error:
                raise
            log.warning("workflow run %r goes on later: %s", attempt.id, error)
            state.outcome, state.update = AttemptOutcome("snooze", delay=_AFTER_STORE_ERROR), None
            return None
        finally:
            if wake.body is not None:
                wake.body.close()


class _Wake:
    body: Body | None = None
    """While the wake has it. It is closed unless it is handed to the cache."""
    _is_held = False

    def __init__(self, driver: Driver, attempt: Attempt, state: RunAttempt, task: Any) -> None:
        self._driver = driver
        self._store = driver.client.store
        self._attempt = attempt
        self._state = state
        self._task = task
        self._header = Header.of(state.journal)
        self._key = attempt.claim.queue, attempt.raw_id
        self._now_ms = round(attempt.claim.store_time * 1000)

    async def run(self) -> Any:
        body = await self._cached_body() or await self._new_body()
        journal, attempt = body.journal, self._attempt
        if journal.ended and journal.open:
            # After a forced end. What these steps come to decides what is repeated.
            return await self._suspend(body, Waiting(), keeps=False)
        if journal.failing:
            return await self._undo(body, None)
        if journal.ended and not await self._go_on_after_end(body):
            return None
        if self._now_ms >= (deadline := deadline_ms(attempt.message)) and not journal.stop:
            if not self._header.token:
                raise TaskTimeoutError("the task's deadline passed before it could start")
            return await self._suspend(body, Waiting(), keeps=False, deadline=deadline)
        body.context.run(CURRENT.set, attempt)
        while body.resume():
            await self._driver.bodies.pause()
        if not body.is_over:
            return await self._suspend(body, body.replay.waiting)
        if body.error is None:
            await self._succeed(body)
            return body.value
        return await self._fail(body, body.error)

    async def _cached_body(self) -> Body | None:
        if (body := self._driver.bodies.take(self._key)) is None:
            return None
        self.body, header, journal, found = body, self._header, body.journal, None
        # After the deadline, what the body has decided and not stored must not happen.
        is_late = self._now_ms >= deadline_ms(self._attempt.message) and not journal.stop
        if body.payload == self._task.payload and header.token == journal.token and not is_late:
            found = body.catch_up(header, await self._read_chunks(body.chunks_needed(header)))
        if found is not None:
            epoch = journal.epoch
            await self._apply(journal, found)
            if journal.epoch == epoch:
                body.sender.message, body.replay.now_ms = self._attempt.message, self._now_ms
                return body
        body.close()
        return None

    async def _apply(self, journal: Journal, found: Sequence[Record]) -> None:
        work = 0
        for record in found:
            journal.apply(record)
            work += len(record.identities) if type(record) is records.Asked else 1
            if work > 4 * SLICE:
                work = 0
                await self._driver.bodies.pause()

    async def _read_chunks(self, numbers: range) -> Sequence[bytes]:
        attempt = self._attempt
        return (
            await self._store.arun(runs.read_chunks(self._store, attempt.queue, attempt.id, numbers))
            if numbers
            else ()
        )

    async def _new_body(self) -> Body:
        journal, header = Journal(), self._header
        if header.records:
            await self._apply(
                journal, journal.load(header, await self._read_chunks(range(1, header.chunks + 1)))
            )
        journal.token = header.token or os.urandom(8).hex()
        self.body = _body_of(
            self._driver.client, self._driver.start, self._attempt, self._task, journal, self._now_ms
        )
        return self.body

    async def _go_on_after_end(self, body: Body) -> bool:
        """For a run that is run again. Returns whether its body goes on in this wake."""
        journal = body.journal
        chosen = journal.choice.rewind_to if journal.choice else None
        if journal.ended and journal.ended.outcome == "succeeded" and chosen is None:
            self._restart(body, None)
            return False
        if journal.needs_choice:
            # Go's tools and a parent run do not ask.
            self._state.may_retry = False
            (await self._note(body)).needs_choice = True
            raise RunCleanedUpError(
                "the workflow's own code cleaned up after its failure, so it was not run again. "
                "Resume the run where it failed, or rewind it to a step."
            )
        body.replay.add(records.Resumed(self._now_ms, journal.rewind_position(chosen)))
        return True

    async def _flush(self, body: Body) -> Batch | None:
        """Stores what the exchange cannot, and returns the rest. None if the attempt was overtaken."""
        sender, batches = body.sender, list[Batch]()
        for batch in sender.batches():
            if batches:
                await self._driver.bodies.pause()
            batches.append(batch)
        if sender.error is not None:
            self._state.update = sender.update_for(sender.without_steps())
            raise sender.error
        while len(batches) > 1 or not batches[0].fits_in_exchange:
            if not await self._store.arun(sender.send(batches.pop(0), self._attempt.token)):
                self._state.outcome = AttemptOutcome("requeue")
                return None
            batches = batches or list(sender.batches())
        return batches[0]

    def _update(self, body: Body, batch: Batch) -> tuple[list[bytes], RunUpdate]:
        blobs, update = body.sender.update_for(batch)
        if self._attempt.message.error_msg and not (self._is_held or body.journal.failing):
            update.recovers = True
        return blobs, update

    async def _note(self, body: Body) -> RunUpdate:
        """For an attempt that does not end in a wait. If it was overtaken, the update is not sent."""
        if (batch := await self._flush(body)) is None:
            return RunUpdate(0, 0, "", 0, 0, 0, 0)
        self._state.update = _, update = body.sender.update_for(batch)
        return update

    async def _suspend(self, body: Body, waiting: Waiting, *, keeps: bool = True, deadline: int = 0) -> None:
        sender = body.sender
        if (
            sender.has_steps_elsewhere
            and self._now_ms >= sender.checked_at + FIRST_CHECK - 1000
            and not deadline
        ):
            sender.checked_at = self._now_ms
            outgoing = body.replay.outgoing
            stored = min(
                (each.record.first for each in outgoing if type(each.record) is records.Asked), default=2**32
            )
            await self._store.arun(sender.check(stored, self._attempt.token))
        if (
            not self._attempt.message.error_msg
            and not self._header.token
            and (plain := sender.plain_update())
        ):
            blobs, update = plain
        elif (batch := await self._flush(body)) is None:
            return
        else:
            blobs, update = self._update(body, batch)
            if sender.has_steps_elsewhere:
                update.stops = [*(update.stops or ()), *sender.stops_elsewhere()] or None
        update.deadline = deadline
        add_wait(update, body, waiting)
        self._state.outcome = AttemptOutcome("suspend", run=(blobs, update))
        if keeps:
            self.body = None
            keep(self._driver.bodies, self._key, body, update.due)

    async def _succeed(self, body: Body) -> None:
        if not self._attempt.message.retention:
            # With no outcome the run would be deleted as a plain task, and stay in the list of runs.
            self._state.outcome = AttemptOutcome("complete")
        (await self._note(body)).recovers = bool(self._attempt.message.error_msg)

    async def _fail(self, body: Body, error: BaseException) -> None:
        journal, state = body.journal, self._state
        if isinstance(error, Restarting):
            return self._restart(body, error.task)
        if isinstance(error, RunHeldError):
            if not journal.stop:
                self._hold(error)
            # What this body has added to its journal must not be stored.
            body.close()
            return await self._undo(await self._new_body(), error)
        update = await self._note(body)
        update.needs_choice = journal.needs_choice
        if update.needs_choice and journal.cleaned_up:
            await self._store.arun(body.sender.bar_failed_steps())
        update.recovers = self._attempt.message.error_msg.startswith(RunHeldError.__name__)
        state.may_retry &= not (update.needs_choice or journal.stop)
        if not isinstance(error, Cancelled):
            raise error
        state.may_retry = False
        if isinstance(error, DeadlineExceeded):
            raise TaskTimeoutError("the run's deadline passed").with_traceback(error.__traceback__)
        if journal.stop and journal.stop.reason == "archive":
            update.ends = "archived"
        state.outcome = AttemptOutcome("cancel")
        return None

    def _hold(self, error: RunHeldError) -> NoReturn:
        """It stores no records. The update only lets Redis see a cancel that came meanwhile."""
        self._state.update = [], RunUpdate(0, self._header.cancels, "", 0, 0, 0, 0)
        raise error

    def _restart(self, body: Body, task: Task | None) -> None:
        """With no task, it is a completed run that is run again."""
        journal, header, message = body.journal, self._header, self._attempt.message
        unread = sorted(
            (each for queue in journal.signals.values() for each in queue), key=lambda each: each.position
        )
        if task is None:
            unread = [signal for signal in unread if signal.position > journal.signals_before_end]
        batch = Batch(0)
        payload = message.payload if task is None else task.payload
        batch.records = [
            Started(self._now_ms, crc32(payload), False, 0 if task is None else journal.restarts + 1),
            *unread,
        ]
        if task is not None and journal.stop:
            batch.records.append(journal.stop)
        journal.numbered, journal.tasks, journal.undos, journal.token = [], 0, 0, os.urandom(8).hex()
        blobs, update = self._update(body, batch)
        update.restart, update.forgets_signal_ids = Restart(header.size, header.records), task is None
        if task is not None:
            blobs += payload, _headers_with_shape(message, task.shape)
            update.restart.has_payload = True
        self._state.outcome = AttemptOutcome("suspend", run=(blobs, update))

    async def _undo(self, body: Body, held: RunHeldError | None) -> None:
        """Starts the newest undos that are owed, with no help from the body. After the last, the run ends."""
        journal, replay, state = body.journal, body.replay, self._state
        replay.is_shielded = self._is_held = held is not None
        undos, failed = ([], None) if journal.open else journal.next_undos()
        if held and undos and undos[0].asked.kind == "task":
            failed = undos[0]
        if undos and not any(entry.undo_entry for entry in journal.order):
            await self._store.arun(body.sender.bar_failed_steps())
        if failed is None and (undos or journal.open):
            _ask_for_undos(replay, undos)
            return await self._suspend(body, Waiting(), keeps=False)
        if held is not None or journal.failing is None:
            self._hold(cast(RunHeldError, held))
        failing, state.may_retry = journal.failing, False
        if failed is None:
            replay.add(records.Undone())
        update = await self._note(body)
        update.is_final, update.needs_choice = True, journal.needs_choice
        if failed is not None:
            raise UndoFailedError(
                f"undo failed: {failed.asked.name!r}, task {journal.id_of(failed)!r}: "
                f"{error_of(failed)[0]}. The run's timeline says what is left to do. "
                f"It was being undone after: {failing.error or 'a cancel'}"
            )
        update.ends, update.error = failing.outcome, failing.error
        if failing.outcome == "failed":
            state.error = TaskFailedError(self._attempt.id, self._attempt.queue, failing.error, None)
        state.outcome = AttemptOutcome("archive")
        return None


def _ask_for_undos(replay: Replay, undos: Sequence[Entry]) -> None:
    group = len(replay.journal.numbered)
    for undo in undos:
        number, asked = len(replay.journal.numbered), undo.asked
        record = records.Asked(
            number, group, replay.now_ms, asked.kind, asked.name, asked.queue, [b""], repeats=[undo.number]
        )
        replay.add(record, is_joined=False)


def _body_of(
    client: Client, start: Callable[[Any], Any], attempt: Attempt, task: Any, journal: Journal, now_ms: int
) -> Body:
    replay = Replay(attempt.type, journal, Matcher(journal), client.max_payload, now_ms)
    sender = Sender(client, attempt.queue, attempt.id, attempt.message, replay)
    body = Body(replay, journal, sender, partial(start, task), task.payload)
    started, payload_crc = journal.started, crc32(task.payload)
    if started is None:
        replay.add(Started(now_ms, payload_crc))
    elif started.payload_crc != payload_crc:
        # An operator has corrected it. Steps that are still asked for keep their results.
        replay.add(Started(started.at, payload_crc, True, started.restarts))
    return body


def dry_run(app: App, queue: str, id: str) -> Operation[RunHeldError | None]:
    """Why this app's code would hold the run, if it would. It writes nothing."""
    client = app.client
    now_ms, stored, journal = yield from runs.read_stored(client.store, queue, id)
    attempt = ended_elsewhere(WorkerContext(client.max_payload, lambda _: None), queue, id.encode(), stored)
    if journal.failing or journal.started is None:
        return None
    if (route := app.routes.find(attempt.type)) is None or route.workflow is None:
        return RunHeldError(
            f"this app has no workflow named {attempt.type!r}", "the app has no such workflow"
        )
    watch_bodies()
    body = _body_of(client, route.call, attempt, attempt.task, journal, now_ms)
    body.replay.is_quiet = True
    body.context.run(CURRENT.set, attempt)
    try:
        while body.resume():
            pass
    finally:
        body.close()
    return body.error if isinstance(body.error, RunHeldError) else None
