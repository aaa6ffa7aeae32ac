"""A user's program, written from the docs of 0.1.0. Every release runs it unchanged."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import msgspec
import pydantic

from soloq import App, Limit, Task, Unique, current

HOUR, DAY = 3600, 86400

JOBS = {
    "plain": {},
    "unique": {"unique": True},
    "timed": {"unique": HOUR},
    "once": {"unique": Unique.once_per(DAY, by="key")},
    "latest": {"unique": Unique.latest(by="key")},
    "spaced": {"unique": Unique.latest(min_interval=HOUR, key=lambda key: key.lower())},
    "debounce": {"unique": Unique.debounce(600, at_most=HOUR, by="key")},
    "serial": {"unique": Unique.serial(by="key")},
    "limited": {"limit": Limit("one at a time", concurrent=1, by="key")},
    "rated": {"limit": Limit("hourly", rate=2, per=HOUR)},
}


class Colour(Enum):
    RED = "red"


@dataclass
class Address:
    street: str
    floor: int | None = None


class Card(msgspec.Struct, tag=True):
    last_digits: str


class Cash(msgspec.Struct, tag=True):
    cents: int


class Customer(pydantic.BaseModel):
    name: str
    since: date


class Point(NamedTuple):
    x: float
    y: float


class Settings(TypedDict):
    loud: bool


TYPED_ARGUMENTS = {
    "numbers": (2**62, -0.1, Decimal("19.990"), True),
    "text": 'žluťoučký "kůň" \U0001f40e\n',
    "raw": b"\x00\xff",
    "moments": [
        datetime(2026, 3, 1, 12, 0, 0, 250, UTC),
        datetime(2026, 3, 1, tzinfo=timezone(timedelta(hours=5, minutes=30))),
    ],
    "calendar": (date(2024, 2, 29), time(23, 59), timedelta(days=1, microseconds=5)),
    "id": UUID(int=7),
    "path": Path("reports/a b.csv"),
    "choices": (Colour.RED, "fast"),
    "sets": ({3, 1, 2}, frozenset("ba")),
    "nested": {2: [Address("High Street")], 1: []},
    "payments": [Card("4242"), Cash(5)],
    "customer": Customer(name="Acme", since=date(2020, 1, 2)),
    "shapes": (Point(1.5, 2.0), {"loud": False}),
    "anything": {"b": [1, None], "a": 0.5},
}


def build(url, work, *, retry_delay=600, tick="@every 1h"):
    """The app and its tasks. Every handler calls `work(type, key, n)`."""
    app = App(url, defaults={"retention": 7 * DAY}, retry_delay=lambda *_: retry_delay)

    def declare(name, options):
        @app.task(name=name, **options)
        def job(key: str, n: int = 0) -> str:
            work(name, key, n)
            return f"{name} {key} {n}"

        return job

    jobs = {name: declare(name, options) for name, options in JOBS.items()}

    @app.task(name="typed", unique=True)
    def typed(
        numbers: tuple[int, float, Decimal, bool],
        text: str,
        raw: bytes,
        moments: list[datetime],
        calendar: tuple[date, time, timedelta],
        id: UUID,
        path: Path,
        choices: tuple[Colour, Literal["fast", "slow"]],
        sets: tuple[set[int], frozenset[str]],
        nested: dict[int, list[Address]],
        payments: list[Card | Cash],
        customer: Customer | None,
        shapes: tuple[Point, Settings],
        anything: Any,
        left_out: int = 3,
    ) -> Address:
        arguments = locals()
        work("typed", {name: arguments[name] for name in TYPED_ARGUMENTS}, left_out)
        return Address("High Street", left_out)

    @app.handler("raw:*")
    def raw(task: Task) -> bytes:
        work("raw", task.payload.hex(), dict(current().headers))
        return task.payload[::-1]

    @app.aggregator("digest:*", grace_period=600, max_size=5)
    def digest(group: str, tasks: list[Task]) -> Task:
        return Task.json("digest", [group, [jobs["plain"].arguments(task)["n"] for task in tasks]])

    @app.handler("digest", payload=tuple[str, list[int]])
    def send_digest(batch: tuple[str, list[int]]) -> None:
        work("digest", *batch)

    @app.task(name="tick")
    def on_tick() -> None:
        work("tick", "", int(current().scheduled_for.timestamp()))

    app.schedule(tick, on_tick)
    return SimpleNamespace(app=app, typed=typed, **jobs)
