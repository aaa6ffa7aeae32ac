"""The pages about one queue's tasks."""

from __future__ import annotations

from starlette.responses import Response

from soloq import presentation
from soloq.features.groups.values import GroupInfo
from soloq.info import TaskInfo, TaskState, WaitReason
from soloq.inspector.live_search import MATCHES_KEPT
from soloq.inspector.search import FAILED_STATES
from soloq.presentation import display
from soloq.snapshots import ErrorGroup
from soloq.store.inspection.search import TaskSearch
from soloq.web import queues
from soloq.web.actions import on_tasks
from soloq.web.request import DashboardRequest
from soloq.web.task_pages import buttons

_SIZES = ("25", "100")
_GROUPS_OFFERED = 200
_FAIR_KEYS_SHOWN = 5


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
        # A search goes through all groups, unless one is chosen.
        group = request.query.get("group") or (groups[0].group if groups and not where else None)
        total = (request.inspector.tasks(queue, state, group=group, size=1).total or 0) if group else total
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
    elif total and (group or state != "aggregating"):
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
        fair_keys=request.inspector.fair_keys(queue, _FAIR_KEYS_SHOWN),
        paging=paging,
        sizes=_SIZES,
        actions=buttons(state),
        live=queues.live(request, queue),
    )


PAGES = {"queue": listing}
ACTIONS = {"tasks": on_tasks}
