"""The pages about one queue's tasks."""

from __future__ import annotations

from starlette.responses import RedirectResponse, Response

from soloq import presentation
from soloq.errors import TaskNotFoundError, UsageError
from soloq.features.groups.values import GroupInfo
from soloq.features.workflows import presentation as runs
from soloq.info import TaskInfo, TaskState, WaitReason
from soloq.inspector.live_search import MATCHES_KEPT
from soloq.inspector.search import FAILED_STATES
from soloq.model.task_actions import TASK_ACTIONS
from soloq.presentation import display
from soloq.snapshots import ErrorGroup
from soloq.store.inspection.listing import MOST_FOUND
from soloq.store.inspection.search import TaskSearch
from soloq.web import queues
from soloq.web.actions import on_tasks
from soloq.web.request import DashboardRequest

_SIZES = ("25", "100")
_GROUPS_OFFERED = 200
_SHORTEST_ID_START = 6
_GONE = "A task that succeeds is deleted at once, unless it has a retention."


def _actions(state: str) -> list[str]:
    """Cancelling a task that waits would only archive it, so that is offered for running ones alone."""
    allowed = [do for do, action in TASK_ACTIONS.items() if state in action.states]
    return [do for do in allowed if do != "cancel" or state == "active"]


def listing(request: DashboardRequest) -> Response:
    """A queue's page: the tasks of one state, those that match a filter, or their error groups."""
    info = request.inspector.queue_info(queue := request.need("queue"))
    request.site.recorder.record(info)
    state = request.choice("state", display.STATES, "pending")
    size, where = int(request.choice("size", _SIZES, _SIZES[0])), request.task_filter()
    by_error = state in FAILED_STATES and request.choice("view", ("list", "errors"), "list") == "errors"
    group, groups, total = None, list[GroupInfo](), info.count(state)
    if state == "aggregating":
        groups = request.inspector.groups(queue, limit=presentation.GROUPS_LISTED)
        group = request.query.get("group") or (groups[0].group if groups else None)
        total = (request.inspector.tasks(queue, state, group=group, size=1).total or 0) if group else 0
        if group and total and all(each.group != group for each in groups):
            groups.append(GroupInfo(group, total))
    paging, search, age = request.paging(total, size), None, 0.0
    tasks, error_groups = list[TaskInfo](), list[ErrorGroup]()
    if total and (where or by_error):
        search, age = request.site.searches.advance(
            TaskSearch,
            queue,
            TaskState(state),
            group,
            where,
            keep=0 if by_error else MATCHES_KEPT,
            by_error=by_error,
        )
        error_groups = search.error_groups
        paging = request.paging(len(error_groups if by_error else search.ids), size)
        tasks = request.inspector.store.run(search.page(paging.start, size)).items
    elif total:
        tasks = request.inspector.tasks(queue, state, group=group, size=size, cursor=paging.start).items
    return request.page(
        "queue.html",
        "",
        info=info,
        servers=request.inspector.servers_of(info),
        wait_reasons=list(map(str, WaitReason)),
        state=state,
        where=where,
        search=search,
        age=age,
        by_error=by_error,
        can_group=state in FAILED_STATES,
        error_groups=error_groups,
        total=total,
        group=group,
        groups=[each for index, each in enumerate(groups) if index < _GROUPS_OFFERED or each.group == group],
        tasks=tasks,
        paging=paging,
        sizes=_SIZES,
        actions=_actions(state),
        live=queues.live(request, queue),
    )


def detail(request: DashboardRequest) -> Response:
    try:
        task = request.inspector.task(request.need("queue"), request.need("id"))
    except TaskNotFoundError as error:
        return request.problem(404, "No such task", display.sentence(error), hint=_GONE)
    (info,) = request.inspector.stats([task.queue], workers=True)
    servers = request.inspector.servers_of(info)
    address = task.queue, task.id
    related = runs.Related(request.inspector.is_run(*address), request.inspector.runs_of(*address))
    return request.page(
        "task.html", "", task=task, info=info, servers=servers, actions=_actions(task.state), related=related
    )


def download(request: DashboardRequest) -> Response:
    part = request.choice("part", request.site.formatters)
    if request.site.formatters[part]:
        raise UsageError(f"this dashboard shows a {part} only through format_{part}")
    task = request.inspector.task(request.need("queue"), request.need("id"))
    headers = {"content-disposition": f'attachment; filename="{part}.bin"'}
    data = request.site.formatted(part, task.type, getattr(task, part) or b"")
    return Response(data, media_type="application/octet-stream", headers=headers)


def find(request: DashboardRequest) -> Response:
    """Go to the task with this id, whole or shortened. If there is none, list the ids that start so."""
    id, find = request.need("id"), request.inspector.find
    wanted = id.strip() or id
    tasks = find(id) or (find(wanted) if wanted != id else [])
    if len(tasks) == 1:
        return RedirectResponse(request.link("task", queue=tasks[0].queue, id=tasks[0].id), 303)
    fit = "with this id"
    if not tasks and len(wanted) >= _SHORTEST_ID_START and "…" not in wanted:
        tasks, fit = find(f"{wanted}…"), "with an id that starts so"
    found = f"{'The first ' * (len(tasks) == MOST_FOUND)}{display.count(len(tasks), 'task')} {fit}"
    status, title = (200, found) if tasks else (404, "No such task")
    return request.page("found.html", "", status, title=title, tasks=tasks, wanted=wanted, hint=_GONE)


PAGES = {"queue": listing, "task": detail, "download": download, "find": find}
ACTIONS = {"tasks": on_tasks}
