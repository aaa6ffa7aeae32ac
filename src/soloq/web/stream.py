"""The page that follows a task's stream."""

from __future__ import annotations

from itertools import groupby
from typing import Any, NamedTuple

import msgspec
from starlette.responses import Response

from soloq.errors import TaskNotFoundError
from soloq.features.streams import store as streams
from soloq.features.streams.values import StreamEvent, event_of
from soloq.model import secrets
from soloq.presentation import display
from soloq.web.request import DashboardRequest

_SHOWN = 1000
_LONGEST_ROW = 16_000


class Row(NamedTuple):
    cursor: str
    task_id: str
    kind: str
    text: str


def detail(request: DashboardRequest) -> Response:
    queue, store = request.need("queue"), request.inspector.store
    page = store.run(streams.read(store, queue, request.need("id"), None, last=_SHOWN))
    if page.status == "missing":
        return request.problem(
            404, "No such stream", "A stream is deleted a few minutes after its task ends."
        )
    try:
        type = request.inspector.task(queue, page.id).type
    except TaskNotFoundError:
        type = None
    epoch, before = page.after
    events = [
        event_of(entry, f"{epoch}-{n}", page.id, secrets.masked)
        for n, entry in enumerate(page.entries, before + 1)
    ]
    rows = _formatted(request, type, events) if request.site.formatters["result"] else _joined(events)
    return request.page(
        "stream.html", "", queue=queue, id=page.id, type=type, rows=rows[::-1], count=len(events)
    )


def _row(event: StreamEvent[bytes], text: str) -> Row:
    text = text if event.kind == "data" else event.value or "Its earlier data no longer counts."
    return Row(event.cursor, event.task_id, event.kind, display.visible(text[-_LONGEST_ROW:]))


def _formatted(request: DashboardRequest, type: str | None, events: list[StreamEvent[bytes]]) -> list[Row]:
    """The formatter may hide secrets by type. Once the task has gone, its type is unknown."""

    def text(value: Any) -> str:
        return request.site.formatted("result", type, value).decode() if type else "(hidden)"

    return [_row(event, text(event.value) if event.kind == "data" else "") for event in events]


def _joined(events: list[StreamEvent[bytes]]) -> list[Row]:
    """Strings that one task emitted in a row, such as a model's tokens, read as one text."""
    rows = []
    for emitter, alike in groupby(events, lambda e: e.kind == "data" and e.value[:1] == b'"' and e.task_id):
        group: list[Any] = list(alike)
        if emitter:
            rows.append(_row(group[0], "".join(msgspec.json.decode(event.value) for event in group)))
        else:
            rows += [_row(event, event.value.decode() if event.kind == "data" else "") for event in group]
    return rows


PAGES = {"stream": detail}
