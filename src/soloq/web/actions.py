"""Makes endpoints of the actions in soloq/actions/, and shows their questions."""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import unquote

from starlette.responses import Response

from soloq.actions import Actions, Caution, Done, Operator, Question, methods_of, parameters_of
from soloq.actions.tasks import TaskActions
from soloq.errors import SoloqError, StoreError, UsageError
from soloq.model import typed_input
from soloq.model.task_actions import TASK_ACTIONS
from soloq.presentation import display
from soloq.web.request import DashboardRequest, Handler, Notice

_ANSWER = "answer:"


class _Unanswered(Exception):
    def __init__(self, question: Question) -> None:
        self.question = question


class _Visitor(Operator):
    """A question ends the request. Its form repeats that request, with a field for each answer so far."""

    def __init__(self, request: DashboardRequest) -> None:
        self._is_person, self._form = not request.wants_json, dict(request.form)
        self.hides_payloads = bool(request.site.formatters["payload"])

    def asks(self, caution: Caution) -> bool:
        return self._is_person

    def earlier_answer(self, verb: str) -> str | None:
        return self._form.get(_ANSWER + verb)

    def ask(self, question: Question, *, again: bool = False) -> str | None:
        answer = None if again else self.earlier_answer(question.verb)
        if self._is_person and (answer is None or answer not in (question.choices or [answer])):
            raise _Unanswered(question)
        return answer


def serve(actions: type[Actions], leaves: Callable[[DashboardRequest], str] | None = None) -> Handler:
    """The endpoint for a class of actions. `do=` names one, and the address or the form has its arguments.

    An action that takes away the page that it came from has `leaves=` in its address. `leaves` then gives
    the page to go to.
    """
    methods = methods_of(actions)

    def endpoint(request: DashboardRequest) -> Response:
        method, arguments = methods[request.choice("do", methods)], {}
        typed = {name: text for name, text in request.form if text.strip()} | request.query
        for parameter in parameters_of(method):
            if parameter.name in typed:
                try:
                    arguments[parameter.name] = parameter.parse(typed[parameter.name])
                except UsageError as error:
                    raise UsageError(f"{parameter.name}: {error}") from None
            elif parameter.required:
                raise UsageError(f"{parameter.name} is missing")
        then = leaves(request) if leaves and "leaves" in request.query else None
        subject = actions(request.inspector, _Visitor(request))
        return _carry_out(request, lambda: method(subject, **arguments), then)

    return endpoint


def on_tasks(request: DashboardRequest) -> Response:
    """One task (`id` in the address), a selection (`id` in the form), or with `all`, a state or a tag."""
    do, queue = request.choice("do", TASK_ACTIONS), request.need("queue")
    actions = TaskActions(request.inspector, _Visitor(request))
    force = typed_input.flag(request.query.get("force", "no"))
    is_all = "all" in request.query
    chosen = request.choice("all" if is_all else "state", (*display.STATES, "any"), "any")
    state = None if chosen == "any" else chosen
    # Forms rewrite line breaks, so a box's value is quoted once more.
    picked = [unquote(value) for name, value in request.form if name == "id"]
    ids = [request.query["id"]] if "id" in request.query else picked
    if not is_all and not ids:
        raise UsageError("select some tasks first")

    def act() -> Done:
        if is_all:
            group, where = request.query.get("group"), request.task_filter()
            result, message = actions.on_all(do, queue, state, group, where, force=force)
        else:
            result, message = actions.on_ids(do, queue, ids, state, force=force)
        if result.errors:
            reason = display.sentence(next(iter(result.errors.values())))
            message = reason if result.done + result.skipped == 1 else f"{message} {reason}"
        return Done(message, failed=bool(result.errors))

    then = request.link("queue", queue=queue, state=state) if "leaves" in request.query else None
    return _carry_out(request, act, then)


def not_posted(request: DashboardRequest) -> Response:
    """A login page sends the browser back to the action's address, without its form."""
    return request.redirect(request.back(), Notice("Nothing was done. Press the button again.", failed=True))


def _carry_out(request: DashboardRequest, act: Callable[[], Done], then: str | None) -> Response:
    try:
        done = act()
    except _Unanswered as unanswered:
        return _question_page(request, unanswered.question)
    except StoreError as error:
        # A bulk action goes in batches, and those before the failure stand.
        said = [
            "Redis failed before the action was complete.",
            display.sentence(error),
            *getattr(error, "__notes__", ()),
        ]
        return request.redirect(request.back(), Notice(" ".join(said), failed=True), keep_input=True)
    except SoloqError as error:
        return request.redirect(request.back(), Notice(display.sentence(error), failed=True), keep_input=True)
    request.site.searches.forget()
    address = then if then and not done.failed else request.back()
    return request.redirect(address, Notice(done.message, done.failed))


def _question_page(request: DashboardRequest, question: Question) -> Response:
    field = _ANSWER + question.verb
    return request.page(
        "question.html",
        None,
        question=question,
        address=request.link(f"act/{request.name}", **request.query),
        fields=[(name, value) for name, value in request.form if name != field],
        answer_field=field,
        back=request.back(),
    )
