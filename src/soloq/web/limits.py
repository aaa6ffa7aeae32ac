"""The pages about limits, and what their buttons do."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from soloq.errors import UsageError
from soloq.features.limits.inspection import StoredValue
from soloq.features.limits.inspector import TypedValue
from soloq.features.limits.presentation import concurrency_use, limit_status, rate_use
from soloq.features.limits.values import LimitInfo
from soloq.model import validation
from soloq.presentation import actions as words
from soloq.web.actions import carry_out
from soloq.web.request import DashboardRequest, Notice

_WORDS: dict[str, Any] = {
    "concurrency_use": concurrency_use,
    "rate_use": rate_use,
    "limit_status": limit_status,
}
_DONE = {"set": "Changed", "reset": "Reset", "pause": "Paused", "resume": "Resumed"}


def shown(request: DashboardRequest, limit: LimitInfo) -> LimitInfo:
    """A value comes from a payload, which a formatter may be there to hide."""
    if not request.site.formatters["payload"]:
        return limit
    return replace(limit, values=[replace(value, label=value.digest[:8]) for value in limit.values])


def overview(request: DashboardRequest) -> Response:
    limits = request.inspector.limits()
    return request.page(
        "limits.html", "limits", limits=limits, paging=request.paging(len(limits), 50), **_WORDS
    )


def detail(request: DashboardRequest) -> Response:
    limit, wanted = (
        shown(request, request.inspector.limit(request.need("name"))),
        request.query.get("value", ""),
    )
    values = [value for value in limit.values if wanted.casefold() in value.label.casefold()]
    return request.page(
        "limit.html", "limits", limit=limit, values=values, paging=request.paging(len(values), 50), **_WORDS
    )


def on_limit(request: DashboardRequest) -> Response:
    """The value is `digest` in the address, or `value` in the form. With neither, it is the whole limit."""
    do, name, form = request.choice("do", _DONE), request.need("name"), dict(request.form)

    def act() -> Notice:
        value: object = ...
        if digest := request.query.get("digest"):
            if not re.fullmatch("[0-9a-f]{32}", digest):
                raise UsageError(f"digest must be 32 hexadecimal digits, not {validation.brief(digest)}")
            value = StoredValue(digest)
        elif typed := form.get("value", "").strip():
            value = TypedValue(typed)
        numbers = {
            field: _number(field, form.get(field, "")) for field in ("concurrent", "rate") if do == "set"
        }
        getattr(request.inspector, f"{do}_limit")(name, value, **numbers)
        return Notice(f"{_DONE[do]} {'' if value is ... else 'one value of '}limit {words.quoted(name)}.")

    return carry_out(request, act)


def _number(field: str, text: str) -> int | None:
    try:
        return int(text.replace(",", "")) if text.strip() else None
    except ValueError:
        raise UsageError(f"{field} must be a whole number, not {validation.brief(text)}") from None
