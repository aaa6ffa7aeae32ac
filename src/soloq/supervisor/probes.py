"""/healthz, /readyz and /metrics. Each is answered on the supervisor's event loop, so each tests that too."""

from __future__ import annotations

import asyncio
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from soloq.errors import SoloqError, StoreError, UsageError
from soloq.metrics import CONTENT_TYPE, render
from soloq.store.connection.server_checks import check_writable
from soloq.supervisor.supervisor import Supervisor

# Kubernetes gives a probe one second by default.
_REDIS_PATIENCE = 0.8


class Answer(NamedTuple):
    status: HTTPStatus
    body: str
    type: str = "text/plain; charset=utf-8"


async def _unready(supervisor: Supervisor) -> str | None:
    if supervisor.status != "active":
        return "shutting down" if supervisor.status == "closed" else "quiet"
    staying = [p for p in supervisor.processes.values() if not (p.leaving or p.last_alive.is_spent)]
    serving = [p.loaded for p in staying if p.loaded and p.served]
    if not serving:
        return "no worker process is serving"
    store = supervisor.store_of(serving[0])
    try:
        async with asyncio.timeout(_REDIS_PATIENCE):
            await store.arun(check_writable(store, next(iter(serving[0].queues), "default")))
    except (StoreError, TimeoutError) as error:
        # Not the error itself, which names the server to whoever can reach this port.
        if str(error).startswith("authentication failed"):
            return "Redis authentication failed"
        return "Redis does not answer, or refuses writes"
    return None


async def _answer(supervisor: Supervisor, path: str) -> Answer:
    if path == "/healthz":
        return Answer(HTTPStatus.OK, "ok\n")
    if path == "/readyz":
        reason = await _unready(supervisor)
        return Answer(HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK, f"{reason or 'ok'}\n")
    if path == "/metrics":
        try:
            return Answer(HTTPStatus.OK, render(supervisor.metrics()).decode(), CONTENT_TYPE)
        except SoloqError as error:
            return Answer(HTTPStatus.NOT_IMPLEMENTED, f"{error}\n")
    return Answer(HTTPStatus.NOT_FOUND, "try /healthz, /readyz or /metrics\n")


@contextmanager
def serving_probes(supervisor: Supervisor, host: str, port: int) -> Iterator[int]:
    """Yields the port, which the system chooses if given 0."""
    loop = asyncio.get_running_loop()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            asked = _answer(supervisor, self.path.partition("?")[0])
            answer = asyncio.run_coroutine_threadsafe(asked, loop).result(self.timeout)
            body = answer.body.encode()
            self.send_response(answer.status)
            self.send_header("Content-Type", answer.type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_: Any) -> None:
            """Do not log probes, which come every few seconds."""

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_: Any) -> None:
            """Do not log a prober that closed its connection."""

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise UsageError(f"--http cannot listen on {host}:{port} ({error}): choose another address") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.2,), name="soloq-probes", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
