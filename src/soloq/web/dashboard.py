"""The dashboard's ASGI app: its routes, and the checks around every request."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from soloq.app.app import App
from soloq.client.client import Client
from soloq.errors import SoloqError, StoreError, UsageError
from soloq.inspector.inspector import Inspector
from soloq.model import validation
from soloq.presentation import display
from soloq.web import (
    actions,
    api,
    fleet,
    guard,
    keys,
    limits,
    queues,
    runs,
    schedules,
    stream,
    task_pages,
    tasks,
)
from soloq.web.request import STATIC, DashboardRequest, Formatter, Handler, Site

# Each names its own PAGES, and its ACTIONS if it has any.
_MODULES = (queues, tasks, task_pages, stream, runs, keys, limits, schedules, fleet, api)
_PAGES: dict[str, Handler] = {path: page for module in _MODULES for path, page in module.PAGES.items()}
_ACTIONS = {name: act for module in _MODULES for name, act in getattr(module, "ACTIONS", {}).items()}
_LARGEST_FORM = 2**20
_UNWATCHED_SAMPLING = 10


class Dashboard:
    """The web dashboard, as an ASGI app.

    Mount it under any path: `api.mount("/queues", Dashboard(app, auth=Password(secret)))`.

    Args:
        source: An `App`, a `Client`, an `Inspector` or a URL. By default, SOLOQ_URL.
        auth: Who may use it. It is required: a `Password`, or "none", or a `def` or `async def` function of
            the request that returns True, False or a Response.
        read_only: Refuse every action.
        allowed_hosts: The host names to accept besides localhost. With a `Password`, any name by default.
        format_payload: A function of a task's type and payload. It returns the text to show, for example with
            secrets removed.
        format_result: The same for a task's result.
        back_link: The label and the URL of a link in the menu, to the site that the dashboard is a part of.
    """

    def __init__(
        self,
        source: App | Client | Inspector | str | None = None,
        *,
        auth: guard.Auth | None = None,
        read_only: bool = False,
        allowed_hosts: Iterable[str] = (),
        format_payload: Formatter | None = None,
        format_result: Formatter | None = None,
        back_link: tuple[str, str] | None = None,
    ) -> None:
        self._guard = guard.Guard(auth, allowed_hosts, read_only)
        if back_link is not None and not (isinstance(back_link, tuple | list) and len(back_link) == 2):
            raise UsageError(
                "back_link takes a label and a URL, as in ('Admin', '/admin/'), "
                f"not {validation.brief(back_link)}"
            )
        formatters = {"payload": format_payload, "result": format_result}
        self.site = Site(_inspector(source), read_only, formatters, back_link)
        self._app = Starlette(
            routes=[
                *(Route(f"/{path}", self._endpoint(page)) for path, page in _PAGES.items()),
                *(
                    Route(f"/act/{name}", self._endpoint(act), methods=["POST"])
                    for name, act in _ACTIONS.items()
                ),
                Route("/act/{name}", self._endpoint(actions.not_posted)),
                Mount("/static", StaticFiles(directory=STATIC)),
            ],
            exception_handlers={404: self._no_such_page},
            lifespan=self._sampling,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(guard.HEADERS)
                if "etag" in headers:
                    # Only static files have one, and their addresses change with their content.
                    headers["cache-control"] = "private, max-age=86400"
            await send(message)

        refusal = await self._guard.refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_guarded)

    def _endpoint(self, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            body = b""
            async for chunk in request.stream():
                if len(body := body + chunk) > _LARGEST_FORM:
                    return Response("The form is larger than 1 MiB: select fewer tasks.", 413)
            return await run_in_threadpool(_answer, handler, DashboardRequest(self.site, request, body))

        return endpoint

    def _no_such_page(self, request: Request, _: Exception) -> Response:
        return DashboardRequest(self.site, request).problem(
            404, "Not found", "The dashboard has no such page."
        )

    @asynccontextmanager
    async def _sampling(self, _: Starlette) -> AsyncIterator[None]:
        """Keep the charts filled while nobody looks. A mounted app gets no lifespan, and so does not."""

        async def sample() -> None:
            while True:
                with suppress(SoloqError):
                    overview = await run_in_threadpool(self.site.inspector.overview)
                    self.site.recorder.record_all(overview.queues)
                await asyncio.sleep(_UNWATCHED_SAMPLING)

        sampler = asyncio.create_task(sample())
        try:
            yield
        finally:
            sampler.cancel()
            await asyncio.wait([sampler])


def _inspector(source: object) -> Inspector:
    if isinstance(source, Inspector):
        return source
    if isinstance(source, App | Client):
        return Inspector.on(source.client if isinstance(source, App) else source)
    if source is None or isinstance(source, str):
        # Someone is waiting, and would rather hear soon that Redis is down.
        return Inspector(source, redis_timeout=2)
    raise UsageError(
        f"Dashboard needs an App, a Client, an Inspector or a URL, not {validation.brief(source)}"
    )


def _answer(handler: Handler, request: DashboardRequest) -> Response:
    try:
        return handler(request)
    except StoreError as error:
        banner = display.outage(error)
        return request.problem(503, "Waiting for Redis", "This page will return by itself.", banner=banner)
    except SoloqError as error:
        status, title = (404, "Not found") if isinstance(error, LookupError) else (400, "That cannot be done")
        return request.problem(status, title, display.sentence(error))
