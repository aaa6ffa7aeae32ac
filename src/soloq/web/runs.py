"""The pages about workflow runs, and what their buttons do."""

from __future__ import annotations

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from soloq.errors import TaskNotFoundError, UsageError
from soloq.features.workflows import presentation as runs
from soloq.features.workflows.timeline import Stage, StepInfo, Timeline
from soloq.presentation import display
from soloq.presentation.actions import quoted
from soloq.snapshots import Page
from soloq.web import actions
from soloq.web.actions import Question
from soloq.web.request import DashboardRequest, Notice

_RUNS, _STAGES, _STEPS = 25, 100, 50
_NARROWEST_BAR = 1.0
_GONE = "A run that succeeds is deleted at once, unless it has a retention."


def _formatted(request: DashboardRequest, step: StepInfo) -> StepInfo:
    return replace(step, result=step.result and request.site.formatted("result", step.name, step.result))


def timeline(request: DashboardRequest) -> Timeline:
    """The run that the address names. Its steps' results have been through `format_result`."""
    run = request.inspector.timeline(request.need("queue"), request.need("id"))
    stages = [replace(each, steps=[_formatted(request, step) for step in each.steps]) for each in run.stages]
    waiting = run.waiting_for and next(each for each in stages if each.number == run.waiting_for.number)
    return replace(run, stages=stages, waiting_for=waiting)


def steps(request: DashboardRequest, **window: Any) -> Page[StepInfo]:
    """The steps that the address names, likewise formatted."""
    stage = request.number("stage", 0) if "stage" in request.query else None
    state: Any = request.query.get("state")
    page = request.inspector.run_steps(
        request.need("queue"), request.need("id"), stage=stage, state=state, **window
    )
    return replace(page, items=[_formatted(request, step) for step in page])


def overview(request: DashboardRequest) -> Response:
    which: Any = request.choice("state", runs.LISTS, "live")
    queue, by_queue = request.query.get("queue"), request.inspector.run_counts()
    chosen = [counts for name, counts in by_queue.items() if queue in (None, name)]
    totals = {name: sum(counts[name] for counts in chosen) for name in runs.LISTS}
    paging = request.paging(totals[which], _RUNS)
    found = request.inspector.runs(queue, which, size=_RUNS, cursor=paging.start) if totals[which] else ()
    rows = [(task, runs.standing_in_list(task, request.inspector.timeline)) for task in found]
    return request.page(
        "runs.html", "workflows", which=which, totals=totals, rows=rows, paging=paging, runs=runs
    )


def _bar(run: Timeline, stage: Stage) -> tuple[float, float]:
    """Where a stage begins and how long it lasts, in hundredths of the run's time so far."""
    began, now = run.stages[0].asked_at, datetime.now(UTC)
    whole = ((run.ended_at or now) - began).total_seconds() or 1
    start, end = (
        100 * (at - began).total_seconds() / whole for at in (stage.asked_at, stage.ended_at or now)
    )
    start = min(max(start, 0), 100 - _NARROWEST_BAR)
    return round(start, 1), round(max(min(end, 100) - start, _NARROWEST_BAR), 1)


def detail(request: DashboardRequest) -> Response:
    try:
        run = timeline(request)
    except TaskNotFoundError as error:
        return request.problem(404, "No such run", display.sentence(error), hint=_GONE)
    # A long run opens at its newest stages.
    request.query.setdefault("page", str(len(run.stages) // _STAGES + 1))
    paging = request.paging(len(run.stages), _STAGES)
    if paging.number == paging.last:
        del request.query["page"]
    return request.page(
        "run.html",
        "workflows",
        run=run,
        task=run.task,
        stages=[(stage, _bar(run, stage)) for stage in paging.of(run.stages)],
        paging=paging,
        watchers=request.inspector.runs_of(run.task.queue, run.task.id),
        runs=runs,
    )


def step_list(request: DashboardRequest) -> Response:
    task = request.inspector.task(request.need("queue"), request.need("id"))
    number = max(request.number("page", 1), 1)
    page = steps(request, page=number, size=_STEPS)
    paging = request.paging(page.total or 0, _STEPS)
    if paging.number != number:
        page = steps(request, page=paging.number, size=_STEPS)
    return request.page("run_steps.html", "workflows", task=task, steps=page.items, paging=paging, runs=runs)


def on_run(request: DashboardRequest) -> Response:
    """Signal a run, cancel it, end its clean-up, or run it again."""
    do = request.choice("do", ("signal", "cancel", "force", "retry"))
    queue, id, inspector = request.need("queue"), request.need("id"), request.inspector
    name = f"run {quoted(display.short_id(id))}"

    def signal() -> Notice:
        form = dict(request.form)
        if not (signal := form.get("name", "").strip()):
            raise UsageError("give the signal a name")
        value = runs.signal_value(form.get("value", ""))
        inspector.signal_run(queue, id, signal, value, version=request.query.get("version"))
        return Notice(runs.signal_report(signal, value))

    def cancel() -> Notice:
        inspector.cancel_run(queue, id, force=do == "force")
        return Notice(runs.cancel_report(do == "force"))

    def retry() -> Notice:
        inspector.run_task(queue, id, state="archived")
        return Notice(runs.RETRY_REPORT)

    if do == "cancel" and actions.must_ask(request):
        effect = "The steps that only it needs are cancelled too. It may then run steps to clean up."
        return actions.confirm(request, Question("Cancel run", f"Cancel {name}?", effect))
    if do == "force" and actions.must_ask(request):
        effect = "It is archived as cancelled, and the rest of its clean-up does not run."
        return actions.confirm(request, Question("Skip clean-up", f"End {name} now?", effect))
    return actions.carry_out(request, {"signal": signal, "retry": retry}.get(do, cancel))
