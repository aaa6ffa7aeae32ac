"""A user's program, written from the docs of 0.2.0. That release and today's code both run it unchanged."""

from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pydantic
from sqlalchemy import MetaData, create_engine

from soloq import App, Limit, TaskFailedError, Unique, current, flow
from soloq.contrib.sqlalchemy import add_outbox

DAY = 86400
QUEUES = ["default", "media", "bank", "tenants"]
TICKED = datetime(2026, 3, 1, 12, tzinfo=UTC)


class Parcel(pydantic.BaseModel):
    weight: Decimal
    fragile: bool = False


def build(url, database, effect):
    """The app, its tasks and its workflows. Every task calls `effect(what, order)`."""
    app = App(url, retry_delay=600, redis_timeout=2)
    engine, metadata = create_engine(f"sqlite:///{database}"), MetaData()
    add_outbox(app, engine, metadata, name="shop")

    @app.task(name="charge", aliases="bill")
    def charge(order: str, currency: str = "EUR") -> str:
        effect("charge", order)
        return f"receipt {order}"

    @app.task(name="refund", queue="bank")
    def refund(order: str) -> None:
        effect("refund", order)

    @app.task(name="ship", max_retry=0)
    def ship(order: str) -> None:
        effect("ship", order)

    @app.task(name="label")
    def label(order: str, parcel: Parcel, at: datetime, notes: set[str], copies: int = 1) -> Parcel:
        effect("label", order)
        return parcel

    @app.task(name="thumbnail", queue="media", unique=True)
    def thumbnail(photo: str) -> str:
        effect("thumbnail", photo)
        return f"small {photo}"

    @app.task(name="count")
    def count(order: str, n: int) -> str:
        effect("count", f"{order} {n}")
        return "x" * 200

    @app.workflow(name="approve", retention=DAY)
    async def approve(order: str) -> list:
        receipt, reference = await charge.run(order), flow.uuid()
        parcel = await label.run(order, Parcel(weight=Decimal("1.50")), TICKED, {"b", "a"}, copies=1)
        await count.run(str(reference), 0)
        first = await flow.signal("approved", timeout=DAY)
        second = await flow.signal("packed")
        await ship.run(order)
        return [receipt, str(parcel.weight), first, second]

    @app.workflow(name="buy", retention=DAY)
    async def buy(order: str) -> str:
        receipt = await charge.run(order)
        await ship.run(order)
        return receipt

    @app.workflow(name="refundable", retention=DAY)
    async def refundable(order: str) -> None:
        try:
            await charge.run(order)
            await flow.signal("packed")
            await ship.run(order)
        except (TaskFailedError, flow.Cancelled):
            await refund.run(order)
            raise

    @app.workflow(name="gallery", retention=DAY)
    async def gallery(order: str, photos: list[str]) -> list[str]:
        await charge.run(order)
        return await flow.all(thumbnail.run(photo) for photo in photos)

    @app.workflow(name="trial", retention=DAY, unique=Unique(by="order"))
    async def trial(order: str) -> bool:
        began = flow.now()
        for n in range(40):
            await count.run(order, n)
        if flow.changed("charge after the trial"):
            await flow.sleep(DAY / 2)
            await charge.run(order)
        return (flow.now() - began).total_seconds() >= DAY / 2

    @app.workflow(name="basket", retention=DAY)
    async def basket(order: str) -> list:
        return list(await flow.all(buy.run(f"{order} a"), gallery.run(f"{order} b", [f"{order}.jpg"])))

    @app.task(name="convert", queue="tenants", fair="customer")
    async def convert(customer: str, page: int) -> None:
        effect("convert", f"{customer} {page}")

    @app.task(name="sync", limit=Limit("crm", concurrent=2, rate=100, by="customer"))
    def sync(customer: str, n: int) -> None:
        effect("sync", f"{customer} {n}")

    @app.task(name="notify", unique=Unique.serial(by="order"))
    def notify(order: str, n: int) -> None:
        effect("notify", f"{order} {n} {dict(current().headers)}")

    app.schedule("0 3 1 1 *", count.task("yearly", 0), name="yearly")
    return SimpleNamespace(**locals())
