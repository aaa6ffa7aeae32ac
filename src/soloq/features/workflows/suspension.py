"""A run that waits: when it wakes, and how a step's worker lets it go on without a wake."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from math import ceil
from time import monotonic
from typing import Any

from soloq.features.workflows import asking, records
from soloq.features.workflows.asking import Outgoing, Waiting
from soloq.features.workflows.bodies import Bodies, Body
from soloq.features.workflows.sending import MOST_IN_EXCHANGE
from soloq.features.workflows.store import Continuation, RunUpdate
from soloq.store import messages
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.worker.execution.attempt import Attempt

log = logging.getLogger("soloq.worker")

# The year 8000, which is before the score of a task that waits for its key.
_NEVER = 190_288_396_800_000
# A run with steps in other queues checks on them, less often as they take longer.
FIRST_CHECK, _LAST_CHECK = 30_000, 3_600_000
_LONGEST_INLINE_PAYLOAD = 4096
_WARN_FROM = 0.75


def deadline_ms(message: Any) -> int:
    return ceil((messages.deadline_of(message) or 0) * 1000) if message.deadline else _NEVER


def add_wait(update: RunUpdate, body: Body, waiting: Waiting) -> None:
    journal, sender, now_ms = body.journal, body.sender, body.replay.now_ms
    due = min(waiting.until or _NEVER, _NEVER)
    if sender.has_steps_elsewhere:
        waited = now_ms - next(e.asked.at for e in journal.open.values() if e.asked.queue != sender.queue)
        due = min(due, (now_ms + min(max(3 * waited, FIRST_CHECK), _LAST_CHECK)) // 1000 * 1000)
    if not (journal.stop or journal.failing or journal.ended):
        due = min(due, deadline_ms(sender.message))
    update.due, update.spare, update.may_cycle = due, waiting.spare, sender.may_cycle
    if waiting.signal:
        update.signal, update.signals = waiting.signal, journal.header.signals
    sender.may_cycle = False


def keep(bodies: Bodies, key: tuple[str, bytes], body: Body, due: int | None) -> None:
    """With no `due`, the body is ahead of what is stored."""
    journal, replay, only = body.journal, body.replay, body.replay.waiting.only
    body.due, body.awaited_id = due, None
    if due and only and only.asked.queue == key[0] and len(body.payload) <= _LONGEST_INLINE_PAYLOAD:
        body.awaited_id = f"{journal.token}-{only.number}".encode()
    is_near = (
        len(journal.order) > _WARN_FROM * asking.MAX_STEPS or journal.size > _WARN_FROM * replay.max_payload
    )
    if is_near and not body.has_warned:
        body.has_warned = True
        log.warning(
            "workflow run %r has %d of at most %d steps, and %d of at most %d bytes of journal. "
            "It should restart soon, with `await workflow.restart(...)`.",
            body.sender.id, len(journal.order), asking.MAX_STEPS, journal.size, replay.max_payload,
        )  # fmt: skip
    bodies.keep(key, body)


def _is_small(outgoing: Sequence[Outgoing]) -> bool:
    return len(outgoing) < 100 and sum(len(each.steps) for each in outgoing) <= MOST_IN_EXCHANGE


def continue_run(bodies: Bodies, step: Attempt, outcome: AttemptOutcome) -> None:
    """Resume the body that waits for a step, so that the step's outcome and the next step go in one exchange.

    Redis takes them only if the run is as this worker left it. Otherwise it wakes the run as usual.
    """
    key, result = bodies.waiting_for(step.raw_id), step.result
    if (
        key is None
        or result is None
        or step.run
        or outcome.kind != "complete"
        or not (body := bodies.take(key))
    ):
        return
    replay, journal, sender, entry = body.replay, body.journal, body.sender, body.replay.waiting.only
    now_ms = round((step.claim.store_time + monotonic() - step.claim.local_time) * 1000)
    due, stamp = body.due, sender.stamp
    is_plain = not step.message.error_msg and journal.size + len(result) <= replay.max_payload
    if entry is None or due is None or now_ms >= due or not is_plain:
        keep(bodies, key, body, None)
        return
    replay.now_ms = now_ms
    replay.add(records.Done(entry.number, "ok", now_ms, "", result))
    done = replay.outgoing[0]
    try:
        body.resume()
    except BaseException:
        # The run's own attempt will meet this too, and report it.
        body.close()
        return
    outgoing, waiting = replay.outgoing, replay.waiting
    goes_on = not (body.is_over or body.is_paused) and (due == _NEVER or due == deadline_ms(sender.message))
    if goes_on and waiting.only and (plain := sender.plain_update()):
        blobs, update = plain
        update.due = due
    elif goes_on and not (waiting.until or sender.has_steps_elsewhere) and _is_small(outgoing):
        # In the body's context, so that enqueue hooks see the run's trace and not the step's.
        batches = body.context.run(list, sender.batches())
        if sender.error is not None or len(batches) > 1:
            body.close()
            return
        blobs, update = sender.update_for(batches[0])
        add_wait(update, body, waiting)
    else:
        # Only the outcome is sent. The rest waits in the body for the run's own attempt.
        replay.outgoing = outgoing[1:]
        blobs, update = sender.records_only([done.record], done.next)
    blobs.append(body.payload)
    update.continues = Continuation(sender.id, entry.number, stamp, len(blobs) - 1)
    outcome.run = blobs, update
    keep(bodies, key, body, update.due or None)
