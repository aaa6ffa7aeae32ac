"""Producers and workers of two versions of a function, in either order."""

import enum
import functools
from typing import Any, Literal
from uuid import UUID

import msgspec
import pydantic
import pytest

from soloq import App, HandlerNotFoundError, Limit, PayloadError, Task
from tests.app.generated import Job, Patch, echo, spying
from tests.support.workers import burst


def model(**fields):
    return pydantic.create_model("Model", **fields)


def hiding(**fields):
    config = pydantic.ConfigDict(hide_input_in_errors=True, extra="forbid")
    return pydantic.create_model("Model", __config__=config, **fields)


Old, New = enum.Enum("Old", {"A": "a"}), enum.Enum("New", {"A": "a", "B": "b"})
A, B, C = (msgspec.defstruct(name, [], tag=True) for name in "ABC")


@pytest.mark.parametrize(
    ("old", "new", "value"),
    [
        (Literal["a"], Literal["a", "b"], "b"),
        (list[Literal[1]], list[Literal[1, 2]], [1, 2]),
        (Old, New, New.B),
        (dict[Old, int], dict[New, int], {New.B: 1}),
        (Old | UUID, New | UUID, New.B),
        (A | B, A | B | C, C()),
        (model(kind=Old), newer := model(kind=New), newer(kind=New.B)),
        (model(kind=Literal["a"]), newer := model(kind=Literal["a", "b"]), newer(kind="b")),
        (model(a=int), newer := model(a=int, b=(int, 0)), newer(a=1, b=0)),
        (hiding(kind=Old), newer := hiding(kind=New), newer(kind=New.B)),
        (hiding(a=int), newer := hiding(a=int, b=(int, 0)), newer(a=1, b=0)),
        (hiding(kind=Literal["a"]) | hiding(n=int), newer := hiding(kind=str), newer(kind="b")),
    ],
)
def test_an_old_worker_puts_back_a_value_that_is_new_to_it(old, new, value):
    with pytest.raises(HandlerNotFoundError):
        echo(old).run(echo(new).task(value))


def test_a_value_of_the_wrong_type_is_still_archived():
    with pytest.raises(PayloadError, match="Expected `int`"):
        echo(int).run(echo(str).task("Invalid"))
    # pydantic quotes the input, which here reads like its error for a new value.
    newer = model(a=str)
    with pytest.raises(PayloadError, match="valid integer"):
        echo(model(a=int)).run(echo(newer).task(newer(a="Invalid value [type=enum,")))


def test_a_handler_puts_back_a_new_value_too(app, client):
    app.handler("t", payload=Literal["a"])(lambda payload: None)
    handle = client.enqueue(Task.json("t", "b"))
    burst(app)
    assert (handle.info().state, handle.info().retried) == ("retry", 0)


@pytest.mark.parametrize("limit", [None, Limit("each", concurrent=1, by="a")])
def test_an_old_worker_runs_a_call_unless_it_passes_the_new_parameter(app, limit):
    ran = []
    app.task(name="job", limit=limit)(lambda a: ran.append(a))
    new = Job(lambda a, b=0, *, c=None: None)
    *_, passed = app.client.enqueue_many([new.task(1), new.task(a=2), new.task(3, b=0)])
    burst(app)
    assert sorted(ran) == [1, 2]
    assert (passed.info().state, passed.info().retried) == ("retry", 0)


def test_an_old_worker_ignores_a_models_new_field_that_nobody_set():
    old, new = model(a=int), model(a=int, b=(int, 0))
    assert echo(list[old]).run(echo(list[new]).task([new(a=1)])) == [old(a=1)]
    with pytest.raises(HandlerNotFoundError, match=r"value\[1\].b"):
        echo(list[old]).run(echo(list[new]).task([new(a=1), new(a=1, b=2)]))


def test_a_parameter_can_be_removed_or_moved():
    old = Job(spying(lambda a, b, gone=0: None))
    assert Job(lambda b, a: (a, b)).run(old.task(1, 2)) == (1, 2)
    assert Job(spying(lambda b, a: None)).run(old.task(1, b=2))[:2] == ((), {"b": 2, "a": 1})
    assert Job(lambda a, b, **rest: rest).run(old.task(1, 2, gone=(3,))) == {"gone": (3,)}
    assert Job(lambda a, b, **rest: rest).run(old.task(1, 2)) == {}


def test_a_keyword_that_became_a_parameter_is_read_as_its_annotation_says():
    def new(id: UUID, pair: Any, **rest):
        return id, pair, rest

    task = Job(lambda **rest: None).task(id=str(UUID(int=1)), pair=(1, 2), other={1})
    assert Job(new).run(task) == (UUID(int=1), (1, 2), {"other": {1}})


def test_a_task_keeps_the_default_that_it_was_enqueued_with():
    assert Job(spying(lambda a=2: None)).run(Job(lambda a=1: None).task())[:2] == ((1,), {})


def test_an_alias_runs_the_tasks_of_an_earlier_name(app):
    @app.task(name="user:reindex", aliases=["reindex", "search.reindex"], retention=60)
    def reindex(user_id: int) -> int:
        return user_id

    old = App().task(name="search.reindex", retention=60)(reindex.function)
    handles = app.client.enqueue_many([old.task(1), reindex.task(2)])
    burst(app)
    assert [(each.info().type, each.result()) for each in handles] == [
        ("search.reindex", 1),
        ("user:reindex", 2),
    ]


def test_an_edit_is_what_runs(app):
    seen = []

    @app.task
    @functools.wraps(lambda a, b=0, patch=None: None)
    def job(*args, **kwargs):
        seen.append((args, kwargs))

    by_bytes, by_task, to_plain = job.enqueue(a=1), job.enqueue(1, 2), job.enqueue(a=1)
    app.inspector.update_payload("default", by_bytes.id, b'{"a":1,"b":5,"patch":null}')
    app.inspector.update_payload("default", by_task.id, job.task(patch=(4,), a=3))
    app.inspector.update_payload("default", to_plain.id, job.task(1, 0, None))
    burst(app, concurrency=1)
    assert seen == [((), {"a": 1, "b": 5}), ((), {"patch": (4,), "a": 3}), ((1, 0, None), {})]


def test_notes_for_another_payload_are_ignored():
    """Go's inspector changes a payload and leaves the headers."""
    job = echo(Patch)
    task = job.task(Patch(name="a"))
    task.payload = b'{"value":{"email":"b"}}'
    assert job.run(task).model_dump(exclude_unset=True) == {"email": "b"}
