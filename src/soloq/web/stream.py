"""The page that follows a task's stream."""

from __future__ import annotations

from starlette.responses import Response

from soloq.errors import TaskNotFoundError
from soloq.features.streams import presentation
from soloq.features.streams import store as streams
from soloq.web.request import DashboardRequest

_SHOWN = 1000


def detail(request: DashboardRequest) -> Response:
    queue, store = request.need("queue"), request.inspector.store
    page = store.run(streams.read(store, queue, request.need("id"), None, last=_SHOWN))
    if page.status == "missing":
        return request.problem(404, "No such stream", "It is deleted a few minutes after its task ends.")
    try:
        type = request.inspector.task(queue, page.id).type
    except TaskNotFoundError:
        type = None

    def formatted(data: bytes) -> str:
        # The formatter may hide secrets by type, which is unknown once the task has gone.
        return "(hidden)" if type is None else request.site.formatted("result", type, data).decode()

    rows = presentation.rows(page, formatted if request.site.formatters["result"] else None)
    facts = {"queue": queue, "id": page.id, "type": type, "count": len(page.entries)}
    return request.page("stream.html", "", rows=rows[::-1], **facts)


PAGES = {"stream": detail}
