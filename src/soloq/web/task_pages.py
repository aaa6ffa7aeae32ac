"""The page of one task, and the search of every queue."""

from __future__ import annotations

from starlette.responses import RedirectResponse, Response

from soloq.errors import TaskNotFoundError, UsageError
from soloq.features.workflows import presentation as runs
from soloq.info import TaskInfo
from soloq.model.task_actions import TASK_ACTIONS
from soloq.store.inspection.everywhere import EverywhereSearch
from soloq.web.request import DashboardRequest

_MATCHES_SHOWN = 100


def buttons(state: str) -> list[str]:
    """Cancelling a task that waits would only archive it, so that is offered for running ones alone."""
    allowed = [do for do, action in TASK_ACTIONS.items() if state in action.states]
    return [do for do in allowed if do != "cancel" or state == "active"]


def detail(request: DashboardRequest) -> Response:
    queue, id = request.need("queue"), request.need("id")
    try:
        task = request.inspector.task(queue, id)
    except TaskNotFoundError:
        if request.wants_json:
            raise
        was_open = "x-soloq-refresh" in request.http.headers
        return request.page("ended.html", "", 200 if was_open else 404, queue=queue, id=id, was_open=was_open)
    (info,) = request.inspector.stats([queue], workers=True)
    servers = request.inspector.servers_of(info)
    related = runs.Related(
        request.inspector.is_run(queue, task.id), request.inspector.runs_of(queue, task.id)
    )
    return request.page(
        "task.html",
        "",
        task=task,
        info=info,
        servers=servers,
        actions=buttons(task.state),
        related=related,
        reasons=request.inspector.blockers(task),
    )


def download(request: DashboardRequest) -> Response:
    part = request.choice("part", request.site.formatters)
    if request.site.formatters[part]:
        raise UsageError(f"this dashboard shows a {part} only through format_{part}")
    task = request.inspector.task(request.need("queue"), request.need("id"))
    headers = {"content-disposition": f'attachment; filename="{part}.bin"'}
    data = request.site.formatted(part, task.type, getattr(task, part) or b"")
    return Response(data, media_type="application/octet-stream", headers=headers)


def _open(request: DashboardRequest, task: TaskInfo) -> Response:
    return RedirectResponse(request.link("task", queue=task.queue, id=task.id), 303)


def find(request: DashboardRequest) -> Response:
    """Search every queue for `text`. A link with `id` goes straight to the task that has it."""
    if "id" in request.query and len(named := request.inspector.find(request.query["id"])) == 1:
        return _open(request, named[0])
    text = request.query.get("id") or request.query.get("text", "")
    if not text.strip():
        return RedirectResponse(request.link(""), 303)
    search, age = request.site.searches.advance(
        EverywhereSearch, text, None, _MATCHES_SHOWN, request.site.hidden
    )
    found = request.inspector.store.run(search.findings())
    is_only_id = search.complete and found.total == 1 and search.by_id
    if is_only_id and "x-soloq-refresh" not in request.http.headers:
        return _open(request, search.by_id[0])
    return request.page("search.html", "", search=search, age=age, found=found)


PAGES = {"task": detail, "download": download, "find": find}
