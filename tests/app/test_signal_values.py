"""What soloq gives a workflow's body: signals as they were sent, and sets in one order."""

import copy
import os
import pickle
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, SecretStr

from soloq import App, PayloadError, UsageError
from soloq.app.arguments.signals import read_signal, write_signal
from soloq.app.arguments.sorted_sets import SortedSet, with_sorted_sets
from soloq.model import secrets

PARIS = datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1)


class Patch(BaseModel):
    name: str = ""
    due: datetime | None = None
    labels: set[str] = set()


@dataclass(frozen=True)
class Approved:
    by: str


@dataclass(frozen=True)
class Refused:
    by: str


class Point(NamedTuple):
    x: int
    at: datetime


class Colour(Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        *((value, Any) for value in (None, "1.5", {"a": [1, 2.5]}, {1: (2, b"x")}, Counter("aab"))),
        *(
            (value, hint)
            for value in (Decimal("1.50"), b"\xff", PARIS, UUID(int=7))
            for hint in (Any, type(value))
        ),
        ({"$soloq": {"as": "set"}, "$value": [1]}, Any),
        (Patch(due=PARIS), Patch),
        ({"ada": [Patch(due=PARIS)]}, dict[str, list[Patch]]),
        ((Refused("ada"), PARIS), tuple[Approved | Refused, datetime]),
        (Point(1, PARIS), Point),
        (Refused("ada"), Approved | Refused),
        ([Refused("ada"), Approved("bob")], list[Approved | Refused]),
        (Colour.RED, str | Colour),
        (Decimal(1), str | Decimal),
        ("1", Decimal | str),
        (b"abc", str | bytes),
    ],
    ids=repr,
)
def test_a_signal_arrives_as_it_was_sent(value, hint):
    assert repr(read_signal(hint, write_signal(value))) == repr(value)


def test_a_models_unset_fields_stay_unset():
    assert read_signal(Patch, write_signal(Patch(name=""))).model_fields_set == {"name"}


@pytest.mark.parametrize(
    ("value", "hint", "read"),
    [
        (Approved("ada"), Any, {"by": "ada"}),
        ([Patch(due=PARIS)], Any, [{"name": "", "due": PARIS.isoformat(), "labels": []}]),
        (Approved("ada"), Refused, Refused("ada")),
        ({"by": "ada"}, Approved, Approved("ada")),
        (Decimal("1.5"), str, "1.5"),
        ((1, 2), list[int], [1, 2]),
        ({1: 2}, dict[str, int], {"1": 2}),
        ("2030-01-01T00:00:00Z", datetime, datetime(2030, 1, 1, tzinfo=UTC)),
    ],
    ids=repr,
)
def test_the_type_that_the_run_asks_for_decides(value, hint, read):
    assert repr(read_signal(hint, write_signal(value))) == repr(read)


def test_what_cannot_arrive_whole_is_refused():
    @dataclass
    class Loose:
        anything: Any

    for value in object(), float("nan"), Loose(Approved("ada")):
        with pytest.raises(PayloadError):
            write_signal(value)
    for data in b'"words"', b'{"$soloq":{"in":7},"$value":1}':
        with pytest.raises(PayloadError, match="does not fit"):
            read_signal(int | Approved, data)
    with pytest.raises(UsageError, match="cannot be read as type="):
        read_signal("no type", b"1")


def test_a_secret_in_a_signal_is_marked():
    data = write_signal({"token": SecretStr("hunter2")})
    assert b"hunter2" not in secrets.masked(data)
    assert read_signal(dict[str, SecretStr], data)["token"].get_secret_value() == "hunter2"


ORDER_IN_ONE_PROCESS = """
from typing import Any
from soloq import App
from soloq.app.arguments.signals import read_signal, write_signal
from tests.app.test_signal_values import Approved, Patch

app, names = App("redis://unused"), {f"name{n}" for n in range(20)}

@app.task
def step() -> tuple[list[Patch], dict[str, frozenset[Approved]], Any]: ...

@app.workflow
async def body(people: set[str], anything: Any) -> None:
    print(list(people), list(anything[0]))

results = step.definition.results
(patch,), approvals, loose = step.definition._read_stored(
    results.write(([Patch(labels=names)], {"k": frozenset(map(Approved, names))}, names))
)
print(list(patch.labels), list(approvals["k"]), list(loose), list(read_signal(Any, write_signal(names))))
print(list(loose - {"name3"}), list({"x"} | loose), list(loose.union(["y"])), loose.copy().pop())
for _ in body.definition.arguments.reader.call(body.task(names, [names])).__await__():
    pass
"""


def test_sets_have_one_order_whatever_the_hash_seed():
    first, second = (
        subprocess.run(
            [sys.executable, "-c", ORDER_IN_ONE_PROCESS],
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
        )
        for seed in "12"
    )
    assert first.stdout.count("name19") == 9, first.stderr
    assert first.stdout == second.stdout


def test_a_sorted_set_is_passed_on_as_the_set_that_it_stands_for():
    @App("redis://unused").task(unique=True)
    def step(typed: set[int], anything: Any, patch: Patch) -> Any: ...

    def arguments():
        return {10, 9}, [frozenset("ab"), {"k": {1}}], Patch(labels={"b", "a"})

    plain, given = step.task(*arguments()), step.task(*with_sorted_sets(arguments()))
    assert (given.payload, given.shape, given.key_names()) == (plain.payload, plain.shape, plain.key_names())
    write = step.definition.results.write
    assert write(with_sorted_sets(arguments()[:2])) == write(arguments()[:2])
    numbers = SortedSet({10, 9})
    assert [list(each) for each in (copy.copy(numbers), pickle.loads(pickle.dumps(numbers)))] == [[9, 10]] * 2
    assert read_signal(Any, write_signal(numbers)) == numbers
