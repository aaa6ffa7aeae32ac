"""Calls of many shapes. calls-1.json has the names that 0.1.0 gave to their keys and schedules."""

import dataclasses
import enum
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import pydantic

from soloq import App, Schedule, Unique


class Size(enum.Enum):
    S, M = 2, 10


class Patch(pydantic.BaseModel):
    user_id: int = pydantic.Field(alias="UserID")
    name: str | None = None
    tags: set[str] = set()
    scores: dict[str, float] = {}


@dataclasses.dataclass
class Point:
    y: float
    x: float = 0.0


class Tagged(msgspec.Struct, tag=True, rename="camel"):
    zip_code: str
    area: dict[int, str]


def simple(n: int, text: str): ...
def defaults(n: int, ratio: float = 1, ids: Sequence[int] = (), *, flag: bool = False): ...
def money(n: Decimal, at: datetime): ...
def ordered(n: dict[str, Any], untyped=None): ...
def sets(n: set[int], sizes: set[Size], nested: set[frozenset[str]]): ...
def plain_set(n: set[int], names: dict[int, str]): ...
def models(n: Patch, point: Point, tagged: Tagged): ...


CALLS = {
    simple: (1, "é<"),
    defaults: (1,),
    money: (Decimal("19.90"), datetime(2026, 6, 1, 12, tzinfo=ZoneInfo("Asia/Tokyo"))),
    ordered: ({"z": 1.0, "a": [{"y": 1, "b": 2}]}, {"q": 1, "p": None}),
    sets: ({10, 2}, set(Size), {frozenset("ab"), frozenset("c")}),
    plain_set: ({10, 2}, {10: "a", 2: "b"}),
    models: (
        Patch(UserID=1, tags={"b", "a"}, scores={"z": 1, "a": 2}),
        Point(1),
        Tagged("x", {2: "", 10: ""}),
    ),
}
RULES = {
    "unique": True,
    "timed": 600,
    "once_per": Unique.once_per(600),
    "by": Unique.once_per(600, by="n"),
    "serial": Unique.serial(),
}


def tasks(app):
    """Each call under each rule, by a name for the pair. A rule has a queue of its own."""
    made = {}
    for function, args in CALLS.items():
        job = app.task(name=function.__name__, retention=600)(function)
        made |= {
            f"{job.name} {rule}": job.using(unique=RULES[rule], queue=rule).task(*args) for rule in RULES
        }
    return made


def names():
    return {name: [*task.unique_key(), Schedule("@daily", task).name] for name, task in tasks(App()).items()}
