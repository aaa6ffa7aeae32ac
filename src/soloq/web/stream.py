"""The page that follows a task's stream."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec
from starlette.responses import Response

from soloq.errors import TaskNotFoundError
from soloq.features.streams import store as streams
from soloq.presentation import display
from soloq.web.request import DashboardRequest

_SHOWN = 1000
_LONGEST_ROW = 16_000


def detail(request: DashboardRequest) -> Response:
    queue, store = request.need("queue"), request.inspector.store
    page = store.run(streams.read(store, queue, request.need("id"), None, last=_SHOWN))
    if page.status == "missing":
        return request.problem(404, "No such stream", "It is deleted a few minutes after its task ends.")
    try:
        type = request.inspector.task(queue, page.id).type
    except TaskNotFoundError:
        type = None
    events = list(page.events(lambda data: data, masks_secrets=True))
    rows = [(event, display.visible(text[-_LONGEST_ROW:])) for event, text in _rows(request, type, events)]
    facts = {"queue": queue, "id": page.id, "type": type, "count": len(events)}
    return request.page("stream.html", "", rows=rows[::-1], **facts)


def _rows(request: DashboardRequest, type: str | None, events: list[Any]) -> Iterator[tuple[Any, str]]:
    """Strings that one task emitted in a row, such as a model's tokens, read as one text."""
    is_formatted = request.site.formatters["result"] is not None
    for is_text, alike in groupby(events, lambda e: e.kind == "data" and e.value[:1] == b'"' and e.task_id):
        group = list(alike)
        if is_text and not is_formatted:
            yield group[0], "".join(msgspec.json.decode(event.value) for event in group)
            continue
        for event in group:
            if event.kind != "data":
                yield event, event.value or "Its earlier data no longer counts."
            elif is_formatted and type is None:
                # The formatter may hide secrets by type, which is unknown once the task has gone.
                yield event, "(hidden)"
            else:
                yield event, request.site.formatted("result", type or "", event.value).decode()


PAGES = {"stream": detail}
