"""Questions in a terminal and in a script, and an action that is written once."""

from datetime import datetime
from typing import Annotated, Literal

import click
import pytest
from click.testing import CliRunner

from soloq import Task, UsageError
from soloq.actions import PAGES_ONLY, Actions, Done, Question, Seconds
from soloq.cli.actions import add_commands
from soloq.model.typed_input import whole_number
from soloq.web import Dashboard, actions, dashboard
from tests.inspector.states import Q, fill, put
from tests.web.visitor import Visitor


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda self: self.name == "<stdin>")


def test_a_script_repeats_a_completed_task_only_if_it_says_so(soloq, client, hand, inspector):
    for consent in "--yes", "--state=completed":
        id = put(client, hand, "completed")
        assert "--state completed" in soloq("task run", id, exits=4).stderr
        assert inspector.task(Q, id).state == "completed"
        soloq("task run", id, consent)
        hand.settle(*hand.claim())


def test_a_person_is_asked_before_a_completed_task_is_repeated(soloq, client, hand, inspector, terminal):
    id = put(client, hand, "completed")
    assert "a second time" in soloq("task run", id, input="n\n", exits=1).stderr
    soloq("task run", id, input="y\n")
    assert inspector.task(Q, id).state == "pending"


def test_archiving_by_id_past_the_limit_warns_a_script_and_asks_a_person(soloq, client, inspector, request):
    first, second, third = fill(client, 3)
    inspector.set_archive_limits(Q, max_count=1)
    assert soloq("task archive", first).stderr == ""
    assert "up to 1 will be deleted" in soloq("task archive", second).stderr
    request.getfixturevalue("terminal")
    soloq("task archive", third, input="n\n", exits=1)
    assert inspector.task(Q, third).state == "pending"


def test_tasks_that_arrive_during_the_question_stay(soloq, client, inspector, terminal, monkeypatch):
    asked = []

    def answer_slowly(text, **_):
        asked.append(text)
        client.enqueue_many([Task("late")] * (5 if len(asked) < 3 else 0))

    monkeypatch.setattr(click, "confirm", answer_slowly)
    fill(client, 2)
    assert soloq("task deleteall -q default -s pending").stdout == "Deleted 2 tasks in queue “default”.\n"
    assert soloq("queue remove default -f").stdout == "Removed queue “default” and 10 tasks.\n"
    assert "its 5 tasks?" in asked[1] and "More tasks have arrived" in asked[2] and "its 10 tasks" in asked[2]


@pytest.mark.parametrize("text", ["1,5", "1.5", "1,50", "0,500", "1,5000", "", "ten", "9" * 5000])
def test_an_ambiguous_number_is_refused(text):
    assert [whole_number(each) for each in ("15", " 1,500", "1_000_000", "-3")] == [15, 1500, 10**6, -3]
    with pytest.raises(UsageError, match="not a whole number"):
        whole_number(text)


class Lamps(Actions):
    def dim_down(
        self,
        room: str,
        *,
        level: Annotated[int, "-l", "How bright."] = 1,
        length: Annotated[Seconds | None, "--for"] = None,
        at: datetime | None = None,
        tone: Literal["warm", "cold"] = "warm",
        version: Annotated[str | None, PAGES_ONLY] = None,
    ) -> Done:
        """Dim a room's lamps."""
        which = self.ask(Question("Choose", "Which?", choices={"one": "One", "all": "All"}))
        self.ask(Question("Dim", f"Dim {which}?"))
        return Done(f"{which} {room} {level} {length} {at and at.year} {tone} {version}")


def test_one_method_is_a_command_and_an_endpoint(app, url, terminal, monkeypatch):
    add_commands(group := click.Group(), Lamps)

    def run(words, **options):
        return CliRunner().invoke(group, ["dim-down", *words.split()], env={"SOLOQ_URL": url}, **options)

    done = run("hall -l 1,500 --for 2m --at 2030-01-01T00:00Z --tone cold", input="all\ny\n")
    assert done.stdout.endswith("all hall 1500 120.0 2030 cold None\n")
    assert run("hall --yes").stdout == "None hall 1 None None warm None\n"
    assert "How bright." in run("--help").stdout and "--version" not in run("--help").stdout
    assert run("hall -l 1,5").exit_code == 2

    monkeypatch.setitem(dashboard._ACTIONS, "lamp", actions.serve(Lamps))
    visitor = Visitor(Dashboard(app, auth="none"))
    page = visitor.post("/act/lamp?do=dim-down&room=hall&version=7", {"length": "2m", "level": ""})
    assert page.press("One").press("Dim").notice == "one hall 1 120.0 None warm 7"
    assert "Level: '1,5' is not" in visitor.post("/act/lamp?do=dim-down&room=a", {"level": "1,5"}).text
    assert "Room is missing" in visitor.post("/act/lamp?do=dim-down").text


def test_a_pasted_id_is_taken_with_a_queue_too(soloq, client):
    id = client.enqueue(Task("t")).id
    result = soloq("task archive -q default", f'"{id.upper()}"', "missing", exits=3)
    assert result.stdout.startswith("Archived 1 task") and "'missing'" in result.stderr
