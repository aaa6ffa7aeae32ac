"""The pages about limits."""

from __future__ import annotations

from dataclasses import replace

from starlette.responses import Response

from soloq.features.limits import inspection, presentation
from soloq.features.limits.actions import LimitActions
from soloq.features.limits.values import LimitInfo
from soloq.features.workflows.runs import watches_of
from soloq.web.actions import serve
from soloq.web.request import DashboardRequest

_WAITERS_SHOWN = 20


def shown(request: DashboardRequest, limit: LimitInfo) -> LimitInfo:
    """A value comes from a payload, which a formatter may be there to hide."""
    if not request.site.formatters["payload"]:
        return limit
    return replace(limit, values=[replace(value, label=value.digest[:8]) for value in limit.values])


def overview(request: DashboardRequest) -> Response:
    limits = request.inspector.limits()
    paging = request.paging(len(limits), 50)
    return request.page("limits.html", "limits", limits=limits, paging=paging, about=presentation)


def detail(request: DashboardRequest) -> Response:
    limit = shown(request, request.inspector.limit(request.need("name")))
    wanted = request.query.get("value", "").casefold()
    values = [value for value in limit.values if wanted in value.label.casefold()]
    listed = {"values": values, "paging": request.paging(len(values), 50)}
    # Asking for every value's waiters would read all values again.
    digests = [value.digest for value in values if value.waiting][:_WAITERS_SHOWN] if limit.by else [""]
    waiters = _waiters(request, limit.name, digests) if limit.waiting else []
    return request.page("limit.html", "limits", limit=limit, waiters=waiters, about=presentation, **listed)


def _waiters(request: DashboardRequest, name: str, digests: list[str]) -> list[tuple[object, ...]]:
    """Each waiter that still exists, with its task and the runs that wait for it."""
    inspector, store = request.inspector, request.inspector.store
    limit = store.run(inspection.declarations(store))[name]
    waiters = store.run(inspection.waiters(store, limit, digests, _WAITERS_SHOWN))
    tasks = {
        (queue, task.id): task
        for queue in {each.queue for each in waiters} & {*inspector.queues()}
        for task in inspector.tasks_by_id(queue, [each.task_id for each in waiters if each.queue == queue])
    }
    return [
        (each, task, store.run(watches_of(store, each.queue, each.task_id))[1])
        for each in waiters
        if (task := tasks.get((each.queue, each.task_id))) and task.waits_for == "limit"
    ]


PAGES = {"limits": overview, "limit": detail}
ACTIONS = {"limit": serve(LimitActions)}
