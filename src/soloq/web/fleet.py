"""The pages about the processes around the queues: workers and Redis."""

from __future__ import annotations

from starlette.responses import Response

from soloq.actions.servers import ServerActions
from soloq.store.inspection import processes
from soloq.store.operations.shards import discover_queues
from soloq.web.actions import serve
from soloq.web.request import DashboardRequest


def servers(request: DashboardRequest) -> Response:
    chosen = request.query.get("id")
    alive = request.inspector.servers()
    found = [server for server in alive if chosen in (None, server.id)]
    if not found and (worker := request.query.get("worker")):
        # Its supervisor has replaced the process.
        found = [server for server in alive if server.control_id == worker][:1]
    if chosen and not found:
        return request.problem(404, "No such server", "It has stopped, or has missed its heartbeats.")
    paging = request.paging(len(found[0].active_workers), 100) if chosen else request.paging(len(found), 15)
    store = request.inspector.store
    known = set(store.run(discover_queues(store))[0])
    return request.page("servers.html", "servers", servers=found, chosen=chosen, paging=paging, known=known)


def redis(request: DashboardRequest) -> Response:
    store = request.inspector.store
    names, _ = store.run(discover_queues(store))
    locations = store.run(processes.locations(store, names))
    return request.page(
        "redis.html",
        "redis",
        nodes=request.inspector.redis_info(),
        findings=request.inspector.check_server(),
        locations=locations,
        paging=request.paging(len(locations), 100),
    )


PAGES = {"servers": servers, "redis": redis}
ACTIONS = {"server": serve(ServerActions)}
