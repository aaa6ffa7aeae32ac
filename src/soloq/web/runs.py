"""The pages about workflow runs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from soloq.errors import QueueNotFoundError, TaskNotFoundError
from soloq.features.limits.blockers import with_limits_named
from soloq.features.workflows import presentation as runs
from soloq.features.workflows import run_lists
from soloq.features.workflows.actions import RunActions
from soloq.features.workflows.rows import rows
from soloq.features.workflows.timeline import Stage, StepInfo, Timeline
from soloq.info import TaskInfo
from soloq.inspector.live_search import MATCHES_KEPT
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import Page
from soloq.store.store import Store
from soloq.web.actions import serve
from soloq.web.request import DashboardRequest

_RUNS, _STAGES, _STEPS = 25, 100, 50
_NARROWEST_BAR = 1.0
_BOXES = {
    "type": "Workflow",
    "tag": "Tag",
    "text": "Text",
    "since": "Since: 2h, or a date",
    "until": "Until",
}


def _formatted(request: DashboardRequest, step: StepInfo) -> StepInfo:
    formatted = request.site.formatted
    return replace(
        step,
        result=step.result and formatted("result", step.name, step.result),
        arguments=step.arguments and formatted("payload", step.name, step.arguments),
    )


def timeline(request: DashboardRequest, **window: Any) -> Timeline:
    """The run that the address names. Its steps have been through `format_payload` and `format_result`."""

    def formatted(stage: Stage) -> Stage:
        return replace(stage, steps=[_formatted(request, step) for step in stage.steps])

    run = request.inspector.timeline(request.need("queue"), request.need("id"), **window)
    waiting_for = run.waiting_for and formatted(run.waiting_for)
    aside = [replace(s, value=request.site.formatted("result", s.name, s.value)) for s in run.set_aside]
    return replace(run, stages=list(map(formatted, run.stages)), waiting_for=waiting_for, set_aside=aside)


def steps(request: DashboardRequest, **window: Any) -> Page[StepInfo]:
    """The steps that the address names, likewise formatted."""
    stage = request.number("stage", 0) if "stage" in request.query else None
    state: Any = request.query.get("state")
    page = request.inspector.run_steps(
        request.need("queue"), request.need("id"), stage=stage, state=state, **window
    )
    return replace(page, items=[_formatted(request, step) for step in page])


def one_step(request: DashboardRequest) -> StepInfo:
    queue, id = request.need("queue"), request.need("id")
    return _formatted(request, request.inspector.run_step(queue, id, request.number("number", 0)))


def _times(since: str | None, until: str | None) -> tuple[datetime | None, datetime | None]:
    return runs.past_moment(since) if since else None, runs.past_moment(until) if until else None


def listed(request: DashboardRequest, which: Any, **window: Any) -> Page[TaskInfo]:
    """The runs that the address selects."""
    where, query = request.task_filter(), request.query
    since, until = _times(query.get("since"), query.get("until"))
    conditions: dict[str, Any] = {"workflow": where.type, "tag": where.tag, "text": where.text}
    return request.inspector.runs(query.get("queue"), which, since=since, until=until, **conditions, **window)


def _search(store: Store, queues: tuple[str, ...], which: str, where: TaskFilter, *typed: str | None) -> Any:
    """It takes times as they were typed, so that "2h" is the same search at each refresh."""
    return run_lists.RunSearch(
        store, queues, which, where, run_lists.period_of(*_times(*typed)), MATCHES_KEPT
    )


def overview(request: DashboardRequest) -> Response:
    query, store, where = request.query, request.inspector.store, request.task_filter()
    is_search = bool(_BOXES.keys() & query)
    which = request.choice("state", runs.LISTS, "all" if is_search else "live")
    by_queue = request.inspector.run_counts()
    queues = tuple(name for name in by_queue if query.get("queue") in (None, name))
    totals = {name: sum(by_queue[queue][name] for queue in queues) for name in run_lists.LISTS}
    totals["all"] = sum(totals[name] for name in run_lists.DISJOINT)
    search, age, typed = None, 0.0, (query.get("since"), query.get("until"))
    if is_search:
        search, age = request.site.searches.advance(_search, queues, which, where, *typed)
        paging = request.paging(min(search.count, MATCHES_KEPT), _RUNS)
        found = store.run(search.page(paging.start, _RUNS)).items
    else:
        paging = request.paging(totals[which], _RUNS)
        found = listed(request, which, size=_RUNS, cursor=paging.start).items if totals[which] else []
    return request.page(
        "runs.html",
        "workflows",
        which=which,
        totals=totals,
        rows=store.run(rows(store, found)),
        paging=paging,
        search=search,
        age=age,
        kept=MATCHES_KEPT,
        boxes={
            key: label
            for key, label in _BOXES.items()
            if key != "text" or not request.site.formatters["payload"]
        },
        runs=runs,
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


def _gone(request: DashboardRequest, error: TaskNotFoundError) -> Response:
    """A run that ends while it is watched is no error."""
    if request.wants_json:
        raise error
    is_watched = "x-soloq-refresh" in request.http.headers or "seen" in request.query
    return request.page("run_gone.html", "workflows", 200 if is_watched else 404, is_watched=is_watched)


def _run_page(request: DashboardRequest) -> str:
    """Where an action comes back to. The run may have ended by then."""
    return request.link("workflow", queue=request.need("queue"), id=request.need("id"), seen=1).rpartition(
        "/"
    )[2]


def detail(request: DashboardRequest) -> Response:
    before = request.number("before", 0) if "before" in request.query else None
    try:
        run = timeline(request, last=_STAGES, before=before)
    except TaskNotFoundError as error:
        return _gone(request, error)
    return request.page(
        "run.html",
        "workflows",
        run=run,
        task=run.task,
        limits=request.inspector.store.run(with_limits_named(request.inspector.store, run.task, [])),
        stages=[(stage, _bar(run, stage)) for stage in run.stages],
        watchers=request.inspector.runs_of(run.task.queue, run.task.id),
        runs=runs,
        back=_run_page(request),
    )


def step_list(request: DashboardRequest) -> Response:
    number = max(request.number("page", 1), 1)
    try:
        task = request.inspector.task(request.need("queue"), request.need("id"))
        page = steps(request, page=number, size=_STEPS)
    except TaskNotFoundError as error:
        return _gone(request, error)
    paging = request.paging(page.total or 0, _STEPS)
    if paging.number != number:
        page = steps(request, page=paging.number, size=_STEPS)
    return request.page("run_steps.html", "workflows", task=task, steps=page.items, paging=paging, runs=runs)


def step_detail(request: DashboardRequest) -> Response:
    try:
        task = request.inspector.task(request.need("queue"), request.need("id"))
    except TaskNotFoundError as error:
        return _gone(request, error)
    step = one_step(request)
    if "part" in request.query:
        data = getattr(step, request.choice("part", ("arguments", "result")))
        headers = {"content-disposition": f'attachment; filename="{request.query["part"]}.bin"'}
        return Response(data, media_type="application/octet-stream", headers=headers)
    its_task = None
    if step.queue and step.task_id:
        with suppress(TaskNotFoundError, QueueNotFoundError):
            its_task = request.inspector.task(step.queue, step.task_id)
    is_child = its_task is not None and request.inspector.is_run(its_task.queue, its_task.id)
    context = {"task": task, "step": step, "its_task": its_task, "is_child": is_child, "runs": runs}
    return request.page("run_step.html", "workflows", **context, run_page=_run_page(request))


PAGES = {"workflows": overview, "workflow": detail, "steps": step_list, "step": step_detail}
ACTIONS = {"run": serve(RunActions)}
