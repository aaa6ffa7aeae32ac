"""The pages about uniqueness keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import msgspec
from starlette.responses import Response

from soloq.actions.keys import KeyActions
from soloq.errors import UsageError
from soloq.inspector.live_search import MATCHES_KEPT
from soloq.model.task_filter import TaskFilter
from soloq.snapshots import KeyInfo, KeyKind, QueueInfo
from soloq.store.inspection.key_search import KeySearch
from soloq.store.inspection.keys import PREFIXES
from soloq.web.actions import serve
from soloq.web.queues import totals
from soloq.web.request import DashboardRequest

_KINDS = {"held": "Held", "followed": "With followers", "cooling": "Cooling", "timed": "Timed locks"}
_PAGE = 25
_QUEUES_FOR_A_PAGE = 10
_PAGES_REMEMBERED = 40


class _Place(NamedTuple):
    queue: str
    cursor: int


def _walk(
    request: DashboardRequest, infos: Sequence[QueueInfo], kind: KeyKind
) -> tuple[list[KeyInfo], _Place | None]:
    """A page of keys, from one queue after another, and where the next page starts."""
    start = _Place(request.query.get("from", ""), request.number("cursor", 0))
    counter = "keys_held" if kind == "held" else "waiting_for_key"
    queues = [i.queue for i in infos if i.queue >= start.queue and getattr(i, counter)]
    keys: list[KeyInfo] = []
    for walked, queue in enumerate(queues):
        if len(keys) >= _PAGE or walked == _QUEUES_FOR_A_PAGE:
            return keys, _Place(queue, 0)
        cursor = start.cursor if queue == start.queue else 0
        page = request.inspector.keys(queue, kind, size=_PAGE, cursor=cursor)
        keys += page.items
        if page.next_cursor:
            return keys, _Place(queue, page.next_cursor)
    return keys, None


def _browse(request: DashboardRequest, infos: Sequence[QueueInfo], kind: KeyKind) -> dict[str, Any]:
    """A scan only goes forward, so the address carries the places of the earlier pages, for Previous."""
    keys, following = _walk(request, infos, kind)
    try:
        earlier = msgspec.json.decode(request.query.get("earlier", "[]"), type=list[_Place])
    except msgspec.DecodeError:
        raise UsageError("the address is damaged: start again from the first page") from None

    def address(place: _Place, trail: list[_Place]) -> str:
        kept = trail and msgspec.json.encode(trail[-_PAGES_REMEMBERED:]).decode()
        return request.here(cursor=place.cursor, earlier=kept, **{"from": place.queue})

    here = _Place(request.query.get("from", ""), request.number("cursor", 0))
    steps = {
        "First": here.queue and address(_Place("", 0), []),
        "Previous": earlier and address(earlier[-1], earlier[:-1]),
        "Next": following and address(following, [*earlier, here]),
    }
    return {"keys": keys, "steps": steps, "search": None}


def _search(
    request: DashboardRequest, infos: Sequence[QueueInfo], where: TaskFilter, kind: KeyKind | None
) -> dict[str, Any]:
    queues = tuple(info.queue for info in infos)
    search, age = request.site.searches.advance(
        KeySearch, queues, where.text, where.type, MATCHES_KEPT, kind=kind
    )
    keys = search.keys
    paging = request.paging(len(keys), _PAGE, "key_page")
    return {"keys": paging.of(keys), "key_paging": paging, "search": search, "age": age}


def overview(request: DashboardRequest) -> Response:
    """The duplicates that were avoided, and the keys of one kind or those that a search finds."""
    queue, kind = request.query.get("queue"), cast(KeyKind, request.choice("kind", _KINDS, "held"))
    infos = request.inspector.stats([queue] if queue else None)
    counts = request.inspector.deduplicated([queue] if queue else None)
    counts.sort(key=lambda count: count.refused + count.replaced, reverse=True)
    where = request.task_filter()
    # Keys that expire have no index, so listing them takes a search too.
    if (typed := bool(where.text or where.type)) or kind in PREFIXES:
        listing = _search(request, infos, where, None if typed else kind)
    else:
        listing = _browse(request, infos, kind)
    return request.page(
        "unique.html",
        "unique",
        queue=queue,
        queues=request.inspector.queues(),
        total=totals(infos),
        counts=counts,
        paging=request.paging(len(counts), 10),
        typed=typed,
        where=where,
        id_holders=request.inspector.find(where.text) if where.text else [],
        kind=kind,
        kinds=_KINDS,
        **listing,
    )


def detail(request: DashboardRequest) -> Response:
    key = request.inspector.key(request.need("name"), queue=request.need("queue"))
    if key is None:
        return request.problem(404, "This key is free", "Nothing holds it, so the next enqueue will take it.")
    return request.page("key.html", "unique", key=key)


PAGES = {"unique": overview, "key": detail}
ACTIONS = {"key": serve(KeyActions, lambda request: request.link("unique", queue=request.need("queue")))}
