"""The pages about all queues: the overview, the charts and the groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from starlette.responses import Response

from soloq import presentation
from soloq.actions.queues import QueueActions
from soloq.errors import StoreUnavailableError
from soloq.presentation import blockers, display
from soloq.presentation.recorder import COUNTS, SPANS, longest_wait
from soloq.snapshots import Overview, QueueInfo
from soloq.web import charts
from soloq.web.actions import serve
from soloq.web.request import DashboardRequest

_DAYS = ("7", "30", "90")
_SORTS = ("queue", *display.STATES, "latency", "processed", "failed")
_UNITS: dict[str, Callable[[float], str]] = {"latency": display.duration, "error": "{:.3g}%".format}
_HEADLINES = ("size", "processed", "failed", "latency")
_SHORTEST_CHART = 30


def totals(infos: Sequence[QueueInfo]) -> dict[str, float]:
    fields = (*display.STATES, "size", "processed", "failed", "keys_held", "waiting_for_key")
    sums: dict[str, float] = {field: sum(map(attrgetter(field), infos)) for field in fields}
    return sums | {"latency": longest_wait(infos)}


def live(request: DashboardRequest, queue: str | None, names: Sequence[str] = _HEADLINES) -> dict[str, Any]:
    """What the templates need for the live charts of one queue, or of all."""
    span = request.choice("span", SPANS, "5m")
    series = request.site.recorder.series(queue, SPANS[span])
    rates = zip(series["processed"], series["failed"], strict=True)
    series["error"] = [min(100 * (failed or 0) / done, 100) if done else done for done, failed in rates]
    times = [round(moment or 0, 1) for moment in series["at"]]
    covered = max(times[-1] - times[0] if times else 0, _SHORTEST_CHART)
    places = [100 - 100 * (times[-1] - moment) / covered for moment in times]
    return {
        "span": span,
        "spans": SPANS,
        "covered": covered,
        "latest": {name: values[-1] if values else None for name, values in series.items()},
        "charts": {
            name: charts.lines(places, times, {name: series[name]}, _UNITS.get(name, display.compact))
            for name in names
        },
    }


def _daily(request: DashboardRequest, infos: Sequence[QueueInfo]) -> dict[str, Any]:
    days = request.choice("days", _DAYS, "30")
    return {"days": days, "choices": _DAYS, "chart": request.site.history.chart(infos, int(days))}


def _sampled(request: DashboardRequest) -> Overview:
    found = request.inspector.overview()
    if found.shards_down and not found.queues:
        raise StoreUnavailableError(blockers.partial_outage(found))
    request.site.recorder.record_all(found.queues)
    return found


def overview(request: DashboardRequest) -> Response:
    found = _sampled(request)
    if not (infos := found.queues):
        return request.page("welcome.html", "")
    sort, wanted = request.choice("sort", _SORTS, "queue"), request.query.get("name", "").strip().casefold()
    matching = [info for info in infos if wanted in info.queue.casefold()]
    # The Failed column shows a share, so that is what it sorts by.
    matching.sort(key=attrgetter("failure_rate" if sort == "failed" else sort), reverse=sort != "queue")
    paging = request.paging(len(matching), 50)
    return request.page(
        "overview.html",
        "",
        count=len(infos),
        outage=blockers.partial_outage(found),
        stalled=[i for i in infos if not i.paused and any(each.is_fault for each in blockers.of_queue(i))],
        infos=paging.of(matching),
        largest=max(info.size for info in infos) or 1,
        paging=paging,
        sort=sort,
        total=totals(infos),
        live=live(request, None),
        daily=_daily(request, infos),
    )


def all_charts(request: DashboardRequest) -> Response:
    if queue := request.query.get("queue"):
        infos = request.inspector.stats([queue])
        request.site.recorder.record(infos[0])
    elif not (infos := _sampled(request).queues):
        return request.page("welcome.html", "")
    names = (*_HEADLINES, *COUNTS[1:], "error")
    return request.page(
        "charts.html",
        "",
        queue=queue,
        total=infos[0] if queue else totals(infos),
        live=live(request, queue, names),
        daily=_daily(request, infos),
    )


def groups(request: DashboardRequest) -> Response:
    infos = request.inspector.stats()
    counts = {info.queue: min(info.groups, presentation.GROUPS_LISTED) for info in infos}
    paging = request.paging(sum(counts.values()), 25)
    rows, skip = list[Any](), paging.start
    for queue, count in counts.items():
        if skip < count and len(rows) < paging.size:
            found = request.inspector.groups(queue, limit=presentation.GROUPS_LISTED)
            rows += [(queue, group) for group in found[skip : skip + paging.size - len(rows)]]
        skip = max(skip - count, 0)
    cut = [info for info in infos if info.groups > presentation.GROUPS_LISTED]
    return request.page("groups.html", "groups", rows=rows, paging=paging, cut=cut, counts=counts)


PAGES = {"": overview, "charts": all_charts, "groups": groups}
ACTIONS = {"queue": serve(QueueActions, lambda request: request.link(""))}
