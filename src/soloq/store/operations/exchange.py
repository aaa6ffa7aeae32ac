"""The exchange: one call in which a worker settles finished attempts and claims tasks for free slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

from soloq.store.attempt_outcome import AttemptOutcome, UnsettledAttempt
from soloq.store.connection.operation import Command, ErrorReply, Operation
from soloq.store.connection.session import Sender
from soloq.store.constants import LEASE_SECONDS, MAX_BATCH, MAX_BATCH_BYTES
from soloq.store.script import Script
from soloq.store.store import Store

_EXCHANGE = Script("exchange")
_CLAIMS_OF_CALL = Script("claims_of_call", writes=False)

UNSTARTED = AttemptOutcome("unstarted")


class Held(Protocol):
    """An attempt, as the store knows it."""

    raw_id: bytes
    token: float


class Finished(Held, Protocol):
    lock: str | None
    key: bytes | None
    outcome: AttemptOutcome | None
    """None for a success that leaves no record."""
    result: bytes | None


class Call(NamedTuple):
    """An exchange, as its receipt knows it."""

    queue: str
    sender_id: str
    number: int


class _Details(msgspec.Struct, omit_defaults=True, gc=False):
    """What most requests lack. It is left out, here and in the reply, since Lua is slow to convert it."""

    names: dict[int, str] = {}
    outcomes: dict[int, AttemptOutcome] = {}
    locks: dict[int, str] = {}
    waits: bool = False
    blocked: bool = False
    limited_types: Sequence[str] | None = None
    quick_types: Sequence[str] | None = None
    confirms: bool = False
    drops_values: bool = False


class Exchanged(NamedTuple):
    now_ms: int
    more: int
    """Whether tasks are left to claim."""
    paused: int
    settled: int
    """How many of the finished attempts it got through. The rest were too large, and must be sent again."""
    token: bytes
    ids: list[bytes]
    messages: list[bytes]
    fence: int | None
    lost: list[int] = []  # noqa: RUF012
    """Which of the finished attempts, counting from 1, were no longer held, and so changed nothing."""
    archived: Sequence[int] = ()
    keys: Sequence[bytes | None] = ()
    """It ends with the last task that has one."""
    pending_since: Sequence[bytes | None] = ()
    """In nanoseconds, and only if asked for."""
    orphan_ids: Sequence[bytes] = ()
    """Pending ids with no pending task behind them, now dropped."""
    exclusive_token: bytes | None = None
    """In place of `token`, for the attempts that have a key or are in `limited`."""
    limited: list[bytes] | None = None
    journals: list[bytes | None] | None = None
    """Of workflows. It ends with the last task that has one."""
    wants_result: int | None = None
    """Whether the first attempt that it did not settle must be sent with its result."""
    wait_refused: bool = False
    lost_claim_race: bool = False
    """Whether a task ended its wait, and another worker took that task."""


def _wait_for_pending(base: str, seconds: float) -> Command:
    # Moving the last id to the last place changes nothing, but blocks until there is one.
    return "BLMOVE", base + "pending", base + "pending", "RIGHT", "RIGHT", seconds


def await_pending(store: Store, queue: str, seconds: float) -> Operation[bool | None]:
    """Whether a task became pending in time. None if Redis refuses to wait, as it does when full."""
    base = store.queue_key(queue)
    (reply,) = yield from store.link.request(base, [_wait_for_pending(base, seconds)], blocks=seconds)
    return None if type(reply) is ErrorReply else reply is not None


def exchange(
    store: Store,
    queue: str,
    worker: str,
    finished: Sequence[Finished],
    wanted: int,
    *,
    sender: Sender | None = None,
    wait: float = 0,
    stands_by: bool = False,
    with_pending_since: bool = False,
    confirms: bool = False,
    lease: float = LEASE_SECONDS,
    limited_types: Sequence[str] = (),
    quick_types: Sequence[str] | None = None,
    keeps_values: bool = False,
) -> Operation[Exchanged]:
    """At most MAX_BATCH of each. With `wait`, Redis first waits that long for a task to claim,
    and does not claim one that has no retry left.

    With `stands_by`, up to half of that wait is spent on standby: see lua/lib/lifecycle/standby.lua.
    Tasks that match `limited_types` will need a permit, so they get the longer lease of those with a key.
    With `quick_types` it claims ahead, and stops at the first task that must not wait: see claim.lua.
    `confirms` is for a call that was answered before: the reply then has no messages.
    `keeps_values` says that the caller can answer `wants_result`.
    """
    tokens = [attempt.token for attempt in finished]
    details = _Details(
        waits=with_pending_since,
        blocked=wait > 0,
        limited_types=limited_types or None,
        quick_types=quick_types,
        confirms=confirms,
        drops_values=not keeps_values,
    )
    results: list[bytes] = []
    size = 0
    for index, attempt in enumerate(finished, 1):
        if (outcome := attempt.outcome) is not None:
            if attempt.result is not None:
                results.append(attempt.result)
                outcome = msgspec.structs.replace(outcome, result=len(results))
            if (run := outcome.run) is not None:
                outcome = msgspec.structs.replace(outcome, run=(len(results) + 1, *run[1:]))
                results += run[0]
                size += sum(map(len, run[0]))
            details.outcomes[index] = outcome
            size += len(attempt.result or b"") + len(outcome.traceback or "") + len(outcome.error or "")
            if size >= MAX_BATCH_BYTES:
                wanted = max(0, wanted - (len(finished) - index))
                finished, tokens = finished[:index], tokens[:index]
                break
        elif attempt.key is not None:
            details.names[index] = attempt.key.decode()
        elif attempt.lock is not None:
            details.locks[index] = attempt.lock
    blobs = [attempt.raw_id for attempt in finished]
    if results:
        # In Lua a result is known by its place in ARGV, after the request and the ids.
        for outcome in details.outcomes.values():
            if outcome.result is not None:
                outcome.result += len(blobs) + 1
            if (run := outcome.run) is not None:
                outcome.run = run[0] + len(blobs) + 1, *run[1:]
        blobs += results
    base, request = store.queue_key(queue), (worker, wanted, lease, tokens, details)
    first: list[Command] = []
    if wait and stands_by:
        first = [("BLPOP", base + "standby", wait / 2), _wait_for_pending(base, wait / 2)]
    elif wait:
        first = [_wait_for_pending(base, wait)]
    replies = yield from store.call_after(first, _EXCHANGE, base, request, blobs, sender=sender, blocks=wait)
    woken_by = type(replies[-2]) if wait else None
    exchanged = Exchanged(*replies[-1])
    if woken_by is ErrorReply:
        return exchanged._replace(wait_refused=True)
    if woken_by is bytes and not (exchanged.ids or exchanged.more or exchanged.paused):
        return exchanged._replace(lost_claim_race=True)
    return exchanged


def claims_of(store: Store, call: Call) -> Operation[list[Finished]]:
    """What an exchange claimed, the last first, ready to be given back."""
    claims = yield from store.call(_CLAIMS_OF_CALL, store.queue_key(call.queue), call[1:])
    return [UnsettledAttempt(call.queue, id, float(token), UNSTARTED) for id, token in reversed(claims)]


def count_completed(store: Store, queue: str) -> Operation[int]:
    return store.command("ZCARD", store.queue_key(queue, "completed"))


def settle_all(store: Store, queue: str, worker: str, finished: Sequence[Finished]) -> Operation[None]:
    """Settle any number of attempts, and claim nothing."""
    done = 0
    while done < len(finished):
        done += (yield from exchange(store, queue, worker, finished[done : done + MAX_BATCH], 0)).settled
