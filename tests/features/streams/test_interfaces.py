"""Following a stream in a terminal and on the dashboard."""

import json

import pytest
from pydantic import SecretStr

from soloq import SkipRetry, current
from soloq.web import Dashboard
from tests.cli.conftest import soloq  # noqa: F401
from tests.web.visitor import Visitor

TRICKY = "<b>\x1b[2J"


def texts(page):
    """Each row has a cursor and a kind first."""
    return [row.text.split(None, 2)[2] for row in page.all("pre")]


@pytest.fixture
def talk(app):
    @app.task(name="talk", queue="chat", retry_delay=0)
    def talk(fails: bool = False) -> None:
        for value in ("wrong",) if not current().retried else ("Hello ", TRICKY, {"n": 1}):
            current().emit(value)
        if fails and current().retried:
            raise SkipRetry
        assert current().retried

    return talk


def test_the_command_prints_events_even_after_their_task_has_gone(soloq, talk, kit):  # noqa: F811
    id = talk.enqueue().id
    assert soloq("stream --no-follow", id).output == ""
    assert "emitted nothing" in soloq("stream --timeout 0.01", id, exits=1).output
    kit.run_for(1, raises=False)
    lines = [line.split("  ") for line in soloq("stream", id).output.splitlines()]
    assert [line[1:] for line in lines] == [
        ["data", '"wrong"'],
        ["retry"],
        ["data", '"Hello "'],
        ["data", r'"<b>\u001b[2J"'],
        ["data", '{"n":1}'],
        ["end", '"succeeded"'],
    ]
    assert soloq("stream --text", id).output == 'wrong\n[retry]\nHello <b>\\x1b[2J{"n":1}\n\n'
    rest = soloq("stream --json -q chat --after", lines[3][0], id).output.splitlines()
    assert json.loads(rest[0]) == {"cursor": lines[4][0], "task_id": id, "kind": "data", "value": {"n": 1}}


def test_the_command_fails_with_its_task_and_on_bad_input(soloq, talk, kit):  # noqa: F811
    id = talk.enqueue(fails=True).id
    kit.run_for(1, raises=False)
    assert "has ended as failed" in soloq("stream", id, exits=1).output
    assert "after= takes the cursor" in soloq("stream --after x", id, exits=2).output
    assert "no queue has a task" in soloq("stream nobody", exits=3).output


def test_the_dashboard_shows_the_newest_events_as_text(app, talk, kit, redis):
    id, visitor = talk.enqueue().id, Visitor(Dashboard(app, auth="none", read_only=True))
    assert "None yet" in visitor.open("/task", queue="chat", id=id).follow("Stream").text
    assert not redis.hexists(f"asynq:{{chat}}:t:{id}", "stream")
    kit.run_for(1, raises=False)
    shown = texts(visitor.open("/stream", queue="chat", id=id))
    assert shown == [
        "succeeded",
        '{"n":1}',
        "Hello <b>\\x1b[2J",
        "Its earlier data no longer counts.",
        "wrong",
    ]
    assert "No such stream" in visitor.open("/stream", queue="chat", id="nobody").text


@pytest.mark.parametrize(("retention", "shown"), [(60, "a talk's"), (0, "(hidden)")])
def test_the_dashboard_shows_events_only_through_format_result(app, talk, kit, retention, shown):
    id = talk.using(retention=retention).enqueue().id
    kit.run_for(1, raises=False)
    visitor = Visitor(Dashboard(app, auth="none", format_result=lambda type, data: f"a {type}'s"))
    page = visitor.open("/stream", queue="chat", id=id)
    assert (texts(page).count(shown), "Hello" in page.text) == (4, False)


def test_a_secret_reaches_a_program_but_not_a_person(soloq, app, kit):  # noqa: F811
    handle = app.task(name="leak")(lambda: current().emit(SecretStr("hunter2"))).enqueue()
    kit.drain()
    assert next(handle.stream()).value == "hunter2"
    page = Visitor(Dashboard(app, auth="none")).open("/stream", queue="default", id=handle.id)
    for shown in page.text, soloq("stream", handle.id).output, soloq("stream --json", handle.id).output:
        assert ("hunter2" in shown, "*****" in shown) == (False, True)
