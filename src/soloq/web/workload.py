"""The demo's app: a make-believe shop, whose tasks use every policy and end in every state."""

from __future__ import annotations

import asyncio
import math
import random
from typing import Any

from soloq import flow
from soloq.app.app import App
from soloq.app.context import current
from soloq.errors import SkipRetry
from soloq.model.task import Task
from soloq.model.unique import Unique

QUEUES = {"critical": 6, "default": 3, "search": 3, "webhooks": 2, "reports": 1}


async def _work(seconds: float) -> None:
    await asyncio.sleep(seconds * random.uniform(0.4, 1.6))


async def _call(host: str, seconds: float, patience: float) -> None:
    """Only pretends: nothing is sent anywhere."""
    try:
        await asyncio.wait_for(_work(seconds), patience)
    except TimeoutError as error:
        raise ConnectionError(f"{host} did not answer within {patience} s") from error


def _address() -> str:
    return f"user{random.randrange(900)}@example.com"


def _catalog_workflow(app: App) -> Any:
    """Its runs share some steps, fail now and then, and wait for a visitor's approval."""

    @app.task(name="catalog:fetch")
    async def fetch(supplier: str) -> list[int]:
        await _work(1.5)
        return random.sample(range(60), random.randrange(8, 25))

    @app.task(name="photo:resize", queue="search", unique=True, retention=600)
    async def resize(photo: int) -> str:
        await _work(0.4)
        if random.random() < 0.015:
            raise SkipRetry(f"photo {photo} is not an image")
        return f"{photo}.webp"

    @app.task(name="catalog:publish", retention=600)
    async def publish(supplier: str, photos: int) -> None:
        await _work(1)

    @app.workflow(name="catalog:import", unique=True, retention=600)
    async def import_catalog(supplier: str) -> dict[str, Any]:
        photos = await flow.all(resize.run(photo) for photo in await fetch.run(supplier))
        try:
            note = await flow.signal("approved", timeout=90)
        except TimeoutError:
            return {"published": False}
        await publish.run(supplier, len(photos))
        await flow.sleep(5)
        return {"published": True, "note": note}

    return import_catalog


class Shop:
    def __init__(self, url: str) -> None:
        self.app = app = App(url)

        @app.task(name="email:send", retention=120, max_retry=5, retry_delay=40)
        async def send_email(to: str, template: str) -> dict[str, Any]:
            await _call("smtp.example.com", 0.5, patience=0.76)
            return {"accepted": [to], "message_id": current().id}

        @app.task(name="payment:capture", queue="critical", unique=Unique.once_per(90, by="order"))
        async def capture(order: int, cents: int) -> None:
            await _work(0.8)
            if random.random() < 0.05:
                raise SkipRetry(f"the card for order {order} was declined")

        @app.task(name="ledger:post", queue="critical", unique=Unique.serial(by="account"))
        async def post(account: str, cents: int) -> None:
            await _work(0.6)

        @app.task(name="product:reindex", queue="search", unique=Unique.latest(2, by="product"))
        async def reindex(product: int, reason: str) -> None:
            await _work(1.2)

        @app.task(name="cart:save", unique=Unique.debounce(4, at_most=15, by="user"))
        async def save_cart(user: int, items: list[int]) -> None:
            await _work(0.2)

        @app.task(name="report:build", queue="reports", unique=True, retention=600)
        async def build_report(name: str) -> dict[str, int]:
            for page in range(40):
                current().progress(page, 40, f"laying out page {page + 1}")
                await _work(0.5)
            return {"pages": 40}

        @app.handler("webhook:*", queue="webhooks", retry_delay=20)
        async def deliver(task: Task) -> None:
            await _call("hooks.example.com", 0.4, patience=0.57)

        @app.aggregator("digest:*", queue="default", grace_period=20, max_delay=45)
        def digest(group: str, tasks: list[Task]) -> Task:
            return send_email.task(f"{group.removeprefix('digest:')}@example.com", f"digest of {len(tasks)}")

        self._import_catalog = _catalog_workflow(app)
        app.schedule("@every 10s", build_report.task("sales"), name="sales-report")
        app.schedule("0 3 * * *", reindex.task(0, "nightly"), name="nightly-reindex", tz="Europe/Berlin")
        pick = random.randrange
        self._requests = {
            lambda: send_email.task(_address(), random.choice(["receipt", "welcome", "reset"])): 10,
            lambda: send_email.using(delay=pick(60, 600)).task(_address(), "reminder"): 1,
            lambda: send_email.using(group=f"digest:team{pick(4)}").task(_address(), "mention"): 1,
            lambda: capture.task(pick(7000, 7300), pick(500, 20000)): 4,
            lambda: post.task(random.choice(["cash", "fees", "refunds"]), pick(100, 9000)): 2.5,
            lambda: reindex.task(pick(1, 9), random.choice(["price", "stock", "title"])): 9,
            lambda: save_cart.task(pick(1, 7), random.sample(range(100), 3)): 5,
            lambda: build_report.task(random.choice(["stock", "tax"])): 0.7,
            lambda: self._import_catalog.task(f"supplier-{pick(1, 13)}"): 0.15,
            lambda: Task.json(
                "webhook:order",
                {"event": "order.paid", "order": pick(7000, 7060)},
                queue="webhooks",
                unique=30,
                max_retry=1,
                headers={"tenant": "shop-eu"},
            ): 5,
        }

    async def open(self) -> None:
        """What is there from the start: a paused queue of binary payloads, and some workflow runs."""
        await self.app.client.aenqueue_many(self._import_catalog.task(f"supplier-{n}") for n in range(1, 4))
        await self.app.inspector.pause.aio("thumbnails")
        images = [b"\x89PNG\r\n\x1a\n" + random.randbytes(200) for _ in range(140)]
        await self.app.client.aenqueue_many(Task("image:resize", i, queue="thumbnails") for i in images)

    async def trade(self, second: float) -> None:
        """A quarter of a second's requests. They come in waves, so that queues fill and drain."""
        makers, weights = zip(*self._requests.items(), strict=True)
        wave = 1 + 0.6 * math.cos(second / 7) + 0.25 * math.sin(second / 2.3)
        await self.app.client.aenqueue_many(m() for m in random.choices(makers, weights, k=round(11 * wave)))
