"""What the buttons do. An action names what was shown, and one that is hard to undo is asked about first."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from starlette.responses import Response

from soloq.errors import KeyChangedError, SoloqError, StoreError, UsageError
from soloq.info import TaskState
from soloq.presentation import actions as words
from soloq.presentation import display, servers
from soloq.snapshots import BulkResult
from soloq.store.inspection.actions import STATES_BY_TAG
from soloq.store.inspection.search import TaskSearch
from soloq.web.request import DashboardRequest, Notice

EFFECTS = {
    "run": "They become pending now, whenever they were due.",
    "archive": "They will not run, unless you run them from the archive.",
    "cancel": "They are asked to stop, and are not retried by soloq's workers.",
    "delete": "This cannot be undone.",
}
"""What each action on tasks does."""

# These counts change by the second, so asking again about them would never end.
_FLOWING = ("pending", "active", None)
_GROWTH_TOLERATED = 1.1


class Question(NamedTuple):
    """`shown` stands for what the question was about, and comes back with the answer."""

    verb: str
    title: str
    effect: str
    harms: bool = True
    shown: str = "yes"
    warning: str = ""


def _answer(request: DashboardRequest) -> str | None:
    """The `shown` of the question that this request confirms."""
    return dict(request.form).get("confirmed")


def must_ask(request: DashboardRequest) -> bool:
    return not request.wants_json and _answer(request) is None


def confirm(request: DashboardRequest, question: Question, **changes: str) -> Response:
    address = request.link(f"act/{request.name}", **request.query | changes)
    fields = [(name, value) for name, value in request.form if name != "confirmed"]
    return request.page(
        "question.html", None, question=question, address=address, fields=fields, back=request.back()
    )


def carry_out(
    request: DashboardRequest, act: Callable[[], Notice | Response], then: str | None = None
) -> Response:
    """`then` is the page to go to if the action takes away the one that it came from."""
    try:
        outcome = act()
    except StoreError as error:
        # A bulk action goes in steps, and those before the failure stand.
        outcome = Notice(f"Redis failed before the action was complete. {display.sentence(error)}", True)
    except SoloqError as error:
        outcome = Notice(display.sentence(error), failed=True)
    if isinstance(outcome, Response):
        return outcome
    request.site.searches.forget()
    return request.redirect(then if then and not outcome.failed else request.back(), outcome)


def _apply_and_report(
    request: DashboardRequest, do: str, queue: str, state: str | None, apply: Callable[[], BulkResult]
) -> Notice:
    limited = words.limits_apply(do, state, lambda: request.inspector.stats([queue]))
    result = apply()
    said = [words.report(do, result, state, limited=limited)]
    if result.errors:
        reason = display.sentence(next(iter(result.errors.values())))
        said = [reason] if result.done + result.skipped == 1 and not result.moved else [*said, reason]
    return Notice(" ".join(said), failed=result.skipped > 0)


def _task_question(do: str, title: str) -> Question:
    return Question(do.title(), title, EFFECTS[do], harms=do in ("delete", "cancel"))


def on_tasks(request: DashboardRequest) -> Response:
    """One task (`id` in the address), a selection (`id` in the form), or with `all`, a state or a tag."""
    do: Any = request.choice("do", EFFECTS)
    queue = request.need("queue")
    if "all" in request.query:
        chosen = request.choice("all", (*display.STATES, "any"))
        return _on_state(request, do, queue, None if chosen == "any" else chosen)
    state = request.choice("state", display.STATES) if "state" in request.query else None
    # Forms rewrite line breaks, so a box's value is quoted once more.
    picked = [unquote(value) for name, value in request.form if name == "id"]
    if not (ids := [request.query["id"]] if "id" in request.query else picked):
        raise UsageError("select some tasks first")
    if do == "delete" and must_ask(request):
        which = f"task {words.quoted(ids[0])}" if len(ids) == 1 else f"{len(ids):,} selected tasks"
        return confirm(request, _task_question(do, f"Delete {which} in queue {words.quoted(queue)}?"))
    then = request.link("queue", queue=queue, state=state) if "leaves" in request.query else None
    apply = partial(request.inspector.apply, do, queue, ids, state=state)
    return carry_out(request, lambda: _apply_and_report(request, do, queue, state, apply), then)


def _on_state(request: DashboardRequest, do: Any, queue: str, state: str | None) -> Response:
    group, where, answer = request.query.get("group"), request.task_filter(), _answer(request)
    if state is None and not where.tag:
        raise UsageError("an action on every state needs a tag")

    def count() -> int:
        if state is None:
            return sum(request.inspector.count(queue, each, where) for each in STATES_BY_TAG[do])
        if not where:
            return request.inspector.count(queue, state, group=group)
        advance = request.site.searches.advance
        return advance(TaskSearch, queue, TaskState(state), group, where, to_the_end=True)[0].count

    def ask(now: int, warning: str = "") -> Response:
        question = _task_question(do, words.question_for_all(do, now, queue, state, group, where))
        if state is None and do == "cancel":
            question = question._replace(
                effect="Waiting ones are archived, and running ones are asked to stop."
            )
        (info,), limits = request.inspector.stats([queue]), request.inspector.archive_limits(queue)
        warning = " ".join(filter(None, [warning, words.archive_warning(do, now, info, limits)]))
        return confirm(request, question._replace(shown=str(now), warning=warning))

    def act() -> Notice | Response:
        if must_ask(request):
            return ask(now) if (now := count()) else Notice("No such task is left. Nothing was done.", True)
        shown = float(answer) if answer and answer.isdecimal() and state not in _FLOWING else None
        if shown is not None and (now := count()) > shown * _GROWTH_TOLERATED:
            return ask(now, f"There are now {now:,}, not {shown:,.0f}. Nothing was done.")
        apply = partial(request.inspector.apply_all, do, queue, state, group=group, where=where)
        return _apply_and_report(request, do, queue, state, apply)

    return carry_out(request, act)


def on_queue(request: DashboardRequest) -> Response:
    """Pause, resume or remove a queue."""
    do, queue = request.choice("do", ("pause", "resume", "remove")), request.need("queue")
    name = f"queue {words.quoted(queue)}"

    def switch() -> Notice:
        changed = getattr(request.inspector, do)(queue)
        return Notice(f"{do.title()}d {name}." if changed else f"The {name} was {do}d already.")

    def remove() -> Notice:
        request.inspector.delete_queue(queue)
        return Notice(f"Removed {name}.")

    if do != "remove":
        return carry_out(request, switch)
    if must_ask(request):
        completed = display.count(request.inspector.count(queue, "completed"), "completed task")
        effect = f"Its counters, its history and {completed} go with it. A queue with any other task is kept."
        return confirm(request, Question("Remove", f"Remove {name}?", effect))
    return carry_out(request, remove, request.link(""))


def on_server(request: DashboardRequest) -> Response:
    """Quiet or stop a worker, with all of its processes."""
    do, id, inspector = request.choice("do", servers.EFFECTS), request.need("id"), request.inspector

    def act() -> Notice | Response:
        if must_ask(request):
            server = next((each for each in inspector.servers() if id in (each.id, each.control_id)), None)
            if server is None:
                return Notice("That worker is no longer running. Nothing was done.", failed=True)
            title = f"{do.title()} {servers.name(server)}?"
            return confirm(request, Question(do.title(), title, servers.effect(do, server)))
        give = inspector.quiet_server if do == "quiet" else inspector.stop_server
        return Notice(servers.report(do, give(id)))

    return carry_out(request, act, request.link("servers"))


def on_key(request: DashboardRequest) -> Response:
    """Cancel a key's tasks, or end its cooling period or lock, if it is still as the question showed it."""
    do, queue, name = request.choice("do", ("free", "cancel")), request.need("queue"), request.need("name")
    inspector, version = request.inspector, _answer(request)

    def ask(changed: bool) -> Notice | Response:
        if (key := inspector.key(name, queue=queue)) is None:
            return Notice("The key is free already. Nothing was done.")
        offer = words.key_action(key)
        title, details = words.key_question(offer.do, key, show_text=not request.site.formatters["payload"])
        warning = "The key has changed since it was shown. Nothing was done." * (changed or offer.do != do)
        return confirm(
            request,
            Question(offer.label, title, f"{details} {offer.effect}", True, key.version, warning),
            do=offer.do,
        )

    def act() -> Notice | Response:
        if must_ask(request):
            return ask(changed=False)
        try:
            if do == "free":
                freed = inspector.free_key(name, queue=queue, version=version)
                return Notice("Freed the key." if freed else "The key is free already.")
            cancelled = inspector.cancel_key(name, queue=queue, version=version)
        except KeyChangedError:
            return ask(changed=True)
        return Notice(words.key_cancel_report(cancelled, inspector.key(name, queue=queue)))

    return carry_out(request, act, request.link("unique", queue=queue) if "leaves" in request.query else None)
