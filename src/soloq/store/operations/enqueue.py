"""Prepare tasks for lua/lib/lifecycle/admit.lua, and send them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from math import ceil
from time import monotonic
from typing import NamedTuple, TypeAlias

import msgspec

from soloq.errors import StoreError, StoreFullError, UsageError
from soloq.info import Outcome
from soloq.model.options import Options
from soloq.model.task import Task
from soloq.model.tenancy import TOP_PRIORITY
from soloq.model.unique import Unique
from soloq.store.connection import hash_tags
from soloq.store.connection.operation import Operation
from soloq.store.connection.session import Session
from soloq.store.constants import LONGEST_LABEL
from soloq.store.ids import new_id
from soloq.store.messages import complete_message, message_template, shape_field, tenancy_fields
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.operations.memory import explain_full, require_room
from soloq.store.script import Script
from soloq.store.store import Store

_ENQUEUE = Script("enqueue", replicated=True, adds_tasks=True)
_MOST_PLANS = 4096
_pack = msgspec.msgpack.Encoder().encode
_OUTCOMES = {outcome.encode(): outcome for outcome in Outcome}


class AdmitParams(msgspec.Struct, omit_defaults=True, gc=False):
    """The options of a task that admit.lua needs. This module calls an instance `terms`.

    Tasks with the same options share one instance, which has no id, name or label.
    """

    id: str | None = None
    name: str | None = None
    canonical: str | None = None
    rule: str | None = None
    label: str | None = None
    lock_for: int | None = None
    delay: int | None = None
    at: int | None = None
    group: str | None = None
    chosen: bool = False
    reuse: bool = False
    type: str | None = None
    order: str | None = None
    tags: str | None = None
    repeats: str | None = None
    """For a workflow's step that is done again, the id of its earlier task."""
    resumes: bool = False
    """Whether that task is a run, which must not start afresh."""
    detached: bool = False
    """For a workflow's step that the run does not wait for."""
    signal: tuple[str, int, str, str | None] | None = None
    """The name, its CRC, the JSON value and the id of `using(signal=)`."""
    own_tags: str | None = None
    """For a workflow's step, those of `tags` that its run does not have."""


class _OrderOnly(AdmitParams):
    """For a task with only a fair key or a priority. Nothing can refuse or delay it, so it skips admit."""


_SKIP_ADMIT = {_OrderOnly, type(None)}

PreparedTask: TypeAlias = tuple[str, AdmitParams | None, bytes, str | None, str | None, str | None]
"""A task that is ready to send: (id, params or None, message, key name, key text, canonical key name).

It is a plain tuple because one is built for every enqueue.
"""


class EnqueueConflict(NamedTuple):
    """Why a task was not created. `id` and `state` are those of the task that it met."""

    outcome: Outcome
    id: str
    state: str | None
    frees_in: float | None

    @property
    def is_refusal(self) -> bool:
        """False if the task that it met has what was sent."""
        return self.outcome not in (Outcome.REPLACED, Outcome.SIGNALLED, Outcome.ALREADY_SIGNALLED)


class _Plan(msgspec.Struct):
    """The part of `prepare_task`'s work that is cached for tasks with the same type and options."""

    options: Options
    template: bytes
    terms: AdmitParams | None
    takes_lock: bool
    last_tenancy: tuple[object, tuple[AdmitParams, bytes]] | None = None
    """A tenant's tasks mostly come in a row, and those that share their terms are cheaper to send."""


_NO_TERMS = AdmitParams()
_RANKS = {priority: f"{TOP_PRIORITY - priority:03}" for priority in range(-TOP_PRIORITY, TOP_PRIORITY + 1)}


def milliseconds(seconds: float) -> int:
    return ceil(round(seconds * 1000, 3))


def rule_of(unique: Unique) -> str:
    """See policy_of in lua/lib/unique/key_format.lua. The source is null, fields, "key" or "function"."""
    source = unique.by if unique.key is None else "function" if callable(unique.key) else "key"
    parts = unique.policy, milliseconds(unique.period), milliseconds(unique.at_most or 0), source
    return msgspec.json.encode(parts).decode()


_plans: dict[tuple[str, str, int], _Plan] = {}
"""By type, queue and priority, so that a producer can alternate between those at no cost."""


def _make_plan(type: str, options: Options) -> _Plan:
    unique = options.unique
    if options.signal and options.signal[3] and not (unique or options.task_id):
        raise UsageError(
            "a signal's id stops a repeat only if that meets the same run, and each of these enqueues "
            "starts a new one. Give the run a task_id= or unique=, or drop the id."
        )
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    terms = AdmitParams(
        rule=rule_of(unique) if isinstance(unique, Unique) else None,
        lock_for=milliseconds(unique) if isinstance(unique, int | float) else None,
        delay=milliseconds(options.delay) or None,
        at=milliseconds(options.at) if options.at else None,
        group=options.group,
        signal=options.signal,
    )
    if options.task_id:
        terms.chosen, terms.reuse, terms.type = True, options.reuse_id, type
    takes_lock = unique.policy == "unique" if isinstance(unique, Unique) else bool(unique)
    plan = _Plan(
        options, message_template(type, options), None if terms == AdmitParams() else terms, takes_lock
    )
    _plans[type, options.queue, options.priority] = plan
    return plan


def _same_plan(planned: Options, options: Options) -> bool:
    """A plan does not depend on which id was chosen, nor on the fair key and tags."""
    id = planned.task_id if planned.task_id and options.task_id else options.task_id
    return planned == msgspec.structs.replace(
        options, task_id=id, fair_key=planned.fair_key, tags=planned.tags
    )


def _order(fair_key: str | None, priority: int) -> str:
    """See lua/lib/fairness/turns.lua."""
    return f"{fair_key or ''}\n{_RANKS[priority]}"


@lru_cache(4096)
def _order_only(fair_key: str | None, priority: int) -> tuple[AdmitParams, bytes]:
    return _OrderOnly(order=_order(fair_key, priority)), tenancy_fields(fair_key, priority, "")


def _with_tenancy(task: Task, plan: _Plan) -> tuple[AdmitParams | None, bytes]:
    """Its terms, and the headers to add."""
    tenancy = fair_key, priority, tags = task.fair_key, task.options.priority, task.options.tags
    if not (fair_key or priority or tags):
        return plan.terms, b""
    if not (plan.terms or tags):
        return _order_only(fair_key, priority)
    if (last := plan.last_tenancy) is not None and last[0] == tenancy:
        return last[1]
    lines = "\n".join(tags)
    terms = msgspec.structs.replace(
        plan.terms or _NO_TERMS, order=_order(fair_key, priority), tags=lines or None
    )
    made = terms, tenancy_fields(fair_key, priority, lines)
    plan.last_tenancy = tenancy, made
    return made


def prepare_task(store: Store, task: Task, default_id: str | None = None) -> PreparedTask:
    options = task.options
    plan = _plans.get((task.type, options.queue, options.priority))
    if plan is None or (plan.options is not options and not _same_plan(plan.options, options)):
        plan = _make_plan(task.type, options)
    id = options.task_id or default_id or new_id()
    template = plan.template if task.shape is None else plan.template + shape_field(task.shape)
    terms = plan.terms
    if terms is not None and store.link.topology.greedy_tags:
        hash_tags.refuse_braces((id, options.group, task.type if options.unique else None))
    if options.fair or options.fair_key or options.priority or options.tags:
        terms, headers = _with_tenancy(task, plan)
        template += headers
    if options.unique is None:
        return id, terms, complete_message(template, task.payload, id), None, None, None
    name, label, canonical = task.key_names()
    lock = store.queue_key(options.queue, "unique:" + name) if plan.takes_lock else None
    message = complete_message(template, task.payload, id, lock)
    return id, terms, message, name, label[:LONGEST_LABEL] or None, canonical


def admit_params_of(prepared: PreparedTask) -> AdmitParams:
    id, terms, _, name, label, canonical = prepared
    return msgspec.structs.replace(terms or AdmitParams(), id=id, name=name, label=label, canonical=canonical)


def read_conflict(outcome: bytes, id: bytes, state: bytes | None, frees_in: int) -> EnqueueConflict:
    return EnqueueConflict(
        _OUTCOMES[outcome],
        id.decode(errors="replace"),
        state.decode(errors="replace") if state else None,
        frees_in / 1000 if frees_in >= 0 else None,
    )


def list_queue(store: Store, queue: str) -> Operation[None]:
    yield from store.command("SADD", store.global_key("queues"), queue, writes=True)


def enqueue(
    store: Store, queue: str, prepared_tasks: Sequence[PreparedTask]
) -> Operation[list[EnqueueConflict | None]]:
    """Admit up to MAX_BATCH tasks in one atomic call. Returns each one's conflict, or None if it was created.

    The request is put together at once, so that a caller can do so while another is in flight.
    """
    ids, terms, messages, names, labels, canonicals = zip(*prepared_tasks)  # noqa: B905 (a keyword is slow)
    session = store.session
    request: tuple[object, ...] = ids, session.link.topology.sharded
    if not any(terms):
        return _send(store, session, queue, request, messages)
    if len(terms) == 1 and type(terms[0]) is AdmitParams:
        request += terms, names, labels, canonicals if canonicals[0] else None
    elif set(map(type, terms)) <= _SKIP_ADMIT:
        request += None, None, None, None, [each.order if each else False for each in terms]
    else:
        # Reading a table for each task would cost Redis a tenth of its work.
        changes = {n: each or {} for n, each in enumerate(terms, 1) if n == 1 or each is not terms[n - 2]}
        request += changes, names, labels if any(labels) else ()
        if any(canonicals):
            request += (canonicals,)
    packed, in_keys = msgspec.Raw(_pack(request)), [*ids, *filter(None, names)]
    in_keys += [each.group for each in terms if each and each.group]
    return _send(store, session, queue, packed, messages, in_keys if "}" in "".join(in_keys) else ())


def _send(
    store: Store,
    session: Session,
    queue: str,
    request: object,
    messages: Sequence[bytes],
    names: Sequence[str] = (),
) -> Operation[list[EnqueueConflict | None]]:
    if names:
        yield from hash_tags.check_names(session.link, store.queue_key(queue), names)
    try:
        if monotonic() >= session.memory.unguarded_until:
            yield from require_room(store, queue, messages)
        reply = yield from store.call(_ENQUEUE, store.queue_key(queue), request, messages)
    except StoreFullError:
        raise (yield from explain_full(store, queue)) from None
    conflicts: list[EnqueueConflict | None] = [None] * len(messages)
    if not reply:
        return conflicts
    unlisted, *others = reply if type(reply) is list else [reply]
    for index, *conflict in others:
        conflicts[index - 1] = read_conflict(*conflict)
    if unlisted:
        # The tasks are stored, so do not raise. If this fails, a later enqueue lists the queue.
        with suppress(StoreError):
            yield from fail_fast(store, list_queue(store, queue))
    return conflicts
