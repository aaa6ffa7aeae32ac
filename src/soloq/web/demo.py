"""`soloq demo --web`: the dashboard over a lively workload, on a throw-away server."""

from __future__ import annotations

import asyncio
import logging
import os
import random
import sys
import threading
import time
import webbrowser
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from soloq.app.app import App
from soloq.errors import SkipRetry
from soloq.model.task import Task
from soloq.store.local.server import throwaway_server
from soloq.web.dashboard import Dashboard
from soloq.web.server import listen, serve
from soloq.web.workload import QUEUES, Shop
from soloq.worker.worker import Worker

_DAYS = 29
_DAY_US = 86400 * 10**6


def serve_demo(port: int) -> None:
    """Serve on loopback until Ctrl-C. Port 0 picks a free one."""
    # The workload fails on purpose, and its tracebacks belong on the pages.
    logging.getLogger("soloq.worker").setLevel(logging.CRITICAL)
    with listen("127.0.0.1", port) as listener, throwaway_server() as url:
        asyncio.run(_make_history(url))
        with trading(url):
            serve(Dashboard(url, auth="none"), listener, _announce)


def _announce(address: str) -> None:
    print(f"The demo's dashboard is at {address}\nIts data is thrown away when you press Ctrl-C.", flush=True)
    # With no desktop, webbrowser would start a text browser in this terminal.
    if sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()


async def _make_history(url: str) -> None:
    """Run a few tasks on each of the past days, with the clock turned back."""
    app = App(url)

    @app.handler("order:import")
    async def import_order(task: Task) -> None:
        if random.random() < 0.02:
            raise SkipRetry("the order names a product that does not exist")

    clock = app.client.store.session.clock
    for back in range(_DAYS, 0, -1):
        clock.offset_us = -back * _DAY_US
        orders = round(random.uniform(300, 400) * (1.5 - back / 40) * (0.5 if back % 7 in (3, 4) else 1))
        await app.client.aenqueue_many(Task.json("order:import", {"order": n}) for n in range(orders))
        await Worker(app, concurrency=500, burst=True).serve()
    clock.offset_us = 0
    await app.client.aclose()


@contextmanager
def trading(url: str) -> Iterator[None]:
    """Run the shop's producers and two workers on a thread, for as long as the block lasts."""
    closing = threading.Event()

    async def run() -> None:
        shop, opened = Shop(url), time.monotonic()
        await shop.open()
        first, second = (Worker(shop.app, slots, QUEUES, shutdown_timeout=0) for slots in (12, 8))
        async with first, second:
            while not closing.is_set():
                await shop.trade(time.monotonic() - opened)
                await asyncio.sleep(0.25)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(lambda: asyncio.run(run()))
        try:
            yield
        finally:
            closing.set()
        running.result()
