"""The inspector's answers as JSON, for scripts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from starlette.responses import Response

from soloq.info import TaskInfo
from soloq.presentation import display
from soloq.snapshots import Findings, Page, ServerInfo
from soloq.store.inspection.everywhere import EverywhereSearch
from soloq.web import limits, runs
from soloq.web.request import DashboardRequest

_LARGEST_PAGE = 100


def answer(request: DashboardRequest) -> Response:
    if (read := _READS.get(request.name)) is None:
        return request.problem(404, "Not found", f"Under api/ there are: {', '.join(_READS)}.")
    return Response(msgspec.json.encode(read(request)), media_type="application/json")


def _formatted(request: DashboardRequest, item: Any) -> Any:
    item = replace(item, payload=request.site.formatted("payload", item.type, item.payload))
    if isinstance(item, TaskInfo) and item.result:
        return replace(item, result=request.site.formatted("result", item.type, item.result))
    return item


def _window(request: DashboardRequest) -> dict[str, Any]:
    return {"cursor": request.number("cursor", 0), "size": min(request.number("size", 30), _LARGEST_PAGE)}


def _tasks(request: DashboardRequest) -> Page[TaskInfo]:
    queue, state = request.need("queue"), request.choice("state", display.STATES)
    group, where = request.query.get("group"), request.task_filter()
    page = request.inspector.tasks(queue, state, group=group, where=where, **_window(request))
    return replace(page, items=[_formatted(request, task) for task in page])


def _find(request: DashboardRequest) -> Findings:
    store = request.inspector.store
    search = EverywhereSearch(store, request.need("text"), None, _LARGEST_PAGE, request.site.hidden)
    found = store.run(store.run(search.finish()).findings())
    return replace(found, matches=[replace(m, task=_formatted(request, m.task)) for m in found.matches])


def _runs(request: DashboardRequest) -> Page[TaskInfo]:
    page = runs.listed(request, request.query.get("state", "live"), **_window(request))
    return replace(page, items=[_formatted(request, task) for task in page])


def _timeline(request: DashboardRequest) -> object:
    run = runs.timeline(request)
    return replace(run, task=_formatted(request, run.task))


def _servers(request: DashboardRequest) -> list[ServerInfo]:
    return [
        replace(server, active_workers=[_formatted(request, attempt) for attempt in server.active_workers])
        for server in request.inspector.servers()
    ]


def _blockers(request: DashboardRequest) -> object:
    queue, id = request.need("queue"), request.query.get("id")
    return request.inspector.blockers(request.inspector.task(queue, id) if id else queue)


_READS: dict[str, Callable[[DashboardRequest], object]] = {
    "queues": lambda request: request.inspector.stats(),
    "queue": lambda request: request.inspector.queue_info(request.need("queue")),
    "history": lambda request: request.inspector.history(request.need("queue"), request.number("days", 10)),
    "groups": lambda request: request.inspector.groups(request.need("queue")),
    "tasks": _tasks,
    "errors": lambda request: request.inspector.error_groups(
        request.need("queue"), request.need("state"), request.task_filter()
    ),
    "find": _find,
    "fair_keys": lambda request: request.inspector.fair_keys(
        request.need("queue"), request.number("size", 10)
    ),
    "task": lambda request: _formatted(
        request, request.inspector.task(request.need("queue"), request.need("id"))
    ),
    "workflows": _runs,
    "workflow": _timeline,
    "step": runs.one_step,
    "steps": lambda request: runs.steps(request, **_window(request)),
    "deduplicated": lambda request: request.inspector.deduplicated(),
    "limits": lambda request: [limits.shown(request, limit) for limit in request.inspector.limits()],
    "overview": lambda request: request.inspector.overview(),
    "blockers": _blockers,
    "servers": _servers,
    "schedules": lambda request: [_formatted(request, entry) for entry in request.inspector.schedules()],
    "schedule": lambda request: request.inspector.schedule_history(request.need("id"), **_window(request)),
    "redis": lambda request: request.inspector.redis_info(),
}

PAGES = {"api/{soloq_read}": answer}
