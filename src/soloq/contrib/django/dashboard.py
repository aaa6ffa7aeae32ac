"""Answer a Django request with the ASGI dashboard, under WSGI or ASGI."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from asgiref.sync import async_to_sync
from django.http import HttpResponse
from starlette.types import Message

from soloq.app.app import App
from soloq.contrib.django.project import get_app
from soloq.web import Dashboard


@lru_cache(16)
def _dashboard(app: App, host: str, read_only: bool, admin_url: str) -> Dashboard:
    """The admin has checked the user, and ALLOWED_HOSTS the host."""
    return Dashboard(
        app, auth="none", read_only=read_only, allowed_hosts=[host], back_link=("Admin", admin_url)
    )


def respond(request: Any, page: str, *, read_only: bool, admin_url: str) -> Any:
    """`page` is the end of the request's path, after the dashboard's own."""
    host = request.get_host()
    headers = {name.lower(): value for name, value in request.headers.items()} | {"host": host}
    scope = {
        "type": "http",
        # From this version on, a response does not wait to hear of a disconnect.
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "root_path": request.path.removesuffix(page).rstrip("/"),
        "query_string": request.META.get("QUERY_STRING", "").encode("latin-1", "replace"),
        "headers": [(k.encode("latin-1"), v.encode("latin-1", "replace")) for k, v in headers.items()],
    }
    incoming: list[Message] = [{"type": "http.disconnect"}, {"type": "http.request", "body": request.body}]
    response = HttpResponse()

    async def receive() -> Message:
        return incoming.pop()

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            response.status_code = message["status"]
            for name, value in message["headers"]:
                if name == b"set-cookie":
                    response.cookies.load(value.decode("latin-1"))
                else:
                    response[name.decode("latin-1")] = value.decode("latin-1")
        else:
            response.write(message.get("body", b""))

    async def call() -> None:
        await _dashboard(app, host, read_only, admin_url)(scope, receive, send)

    app = get_app()
    async_to_sync(call)()
    return response
