"""The pages about schedules, and the form for a stored one."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from zoneinfo import available_timezones

from starlette.responses import Response

from soloq.errors import ScheduleNotFoundError, UsageError
from soloq.features.schedules import inspection, presentation
from soloq.features.schedules.actions import ScheduleActions
from soloq.web.actions import serve
from soloq.web.request import DashboardRequest

_PAGE_SIZE = 50


def overview(request: DashboardRequest) -> Response:
    inspector, text, overdue = request.inspector, request.query.get("name", ""), "overdue" in request.query
    number = min(max(request.number("page", 1), 1), 10**6)
    entries = inspector.find_schedules(text, overdue=overdue, page=number, size=_PAGE_SIZE)
    paging = request.paging(entries.total or 0, _PAGE_SIZE)
    if paging.number != number:
        entries = inspector.find_schedules(text, overdue=overdue, page=paging.number, size=_PAGE_SIZE)
    # Overdue schedules from code come first, but stored ones may be on any page.
    is_behind = (
        not overdue and paging.last > 1 and inspector.store.run(inspection.has_overdue(inspector.store))
    )
    return request.page(
        "schedules.html",
        "schedules",
        entries=entries,
        paging=paging,
        is_behind=is_behind,
        about=presentation,
    )


def detail(request: DashboardRequest) -> Response:
    id, inspector = request.need("id"), request.inspector
    entry, schedule = inspector.schedule(id), None
    paging = request.paging(inspector.schedule_history(id, size=1).total or 0, 25)
    if entry is None and not paging.total:
        return request.problem(404, "No such schedule", "It is not stored, not listed, and has no history.")
    if entry and entry.source != "go":
        with suppress(ScheduleNotFoundError, UsageError):
            schedule = inspector.load_schedule(id)
    events = inspector.schedule_history(id, page=paging.number, size=paging.size)
    shown = {"id": id, "entry": entry, "schedule": schedule, "events": events, "paging": paging}
    return request.page("schedule.html", "schedules", about=presentation, **shown)


def form(request: DashboardRequest) -> Response:
    schedule = request.inspector.load_schedule(request.query["id"]) if "id" in request.query else None
    values = presentation.form_values(schedule) if schedule else {}
    shown = {"schedule": schedule, "values": values, "seen": schedule and presentation.form_version(schedule)}
    return request.page("schedule_form.html", "schedules", zones=_zones(), **shown)


@cache
def _zones() -> list[str]:
    return sorted(available_timezones())


def _after(request: DashboardRequest) -> str:
    name = request.query.get("name") or dict(request.form).get("name", "").strip()
    return request.link("schedule", id=name) if request.query["do"] == "save" else request.link("schedules")


PAGES = {"schedules": overview, "schedule": detail, "scheduleform": form}
ACTIONS = {"schedule": serve(ScheduleActions, _after)}
