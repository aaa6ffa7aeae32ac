"""Point an app at a private store for a while."""

from __future__ import annotations

import atexit
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Any

from soloq.app.app import App
from soloq.errors import UsageError
from soloq.model import validation
from soloq.store.local.server import throwaway_server
from soloq.store.operations import time_travel
from soloq.testing.queue import RUN_LIFESPAN, IsolatedQueue


@cache
def _server_url() -> str:
    """One server for all of a process's tests, each of which has a prefix of its own."""
    server = ExitStack()
    atexit.register(server.close)
    return server.enter_context(throwaway_server())


@contextmanager
def _in_environment(url: str) -> Iterator[None]:
    before = os.environ.get("SOLOQ_URL")
    os.environ["SOLOQ_URL"] = url
    try:
        yield
    finally:
        os.environ.pop("SOLOQ_URL", None)
        if before is not None:
            os.environ["SOLOQ_URL"] = before


@contextmanager
def isolated(app: App, *, state: Any = RUN_LIFESPAN) -> Iterator[IsolatedQueue]:
    """Point an app at an empty private store inside a `with` block.

    Other clients and inspectors with the app's URL follow it, and so does anything that reads SOLOQ_URL. It
    needs a Redis or Valkey server on PATH.

    Args:
        app: The app to isolate.
        state: What handlers get as `current().state`. If you give it, the app's lifespan does not run.
    """
    if not isinstance(app, App):
        raise UsageError(f"isolated needs an App, not {validation.brief(app)}")
    url = f"{_server_url()}?prefix=test-{secrets.token_hex(8)}"
    store = app.client.store
    with store.redirected(url), _in_environment(url):
        try:
            with closing(IsolatedQueue(app, state)) as queue:
                yield queue
        finally:
            store.run(time_travel.erase(store))
