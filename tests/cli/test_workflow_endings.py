"""Undo, held runs, running again, and the check before a deploy, as an operator meets them."""

import re
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from soloq import App, flow
from soloq.cli import main
from tests.support.sample_orders import Orders

NO_RUNS = dict.fromkeys(["live", "held", "failed", "undo_failed", "completed"], 0)


@pytest.fixture
def orders(app):
    return Orders(app)


def test_an_undone_run_shows_its_undos_and_keeps_them_once_it_is_run_again(soloq, orders):
    orders.broken.add("ship")
    orders.start("undoing")
    shown = soloq("workflow inspect order").stdout
    assert re.search(
        r"(?s)charge +succeeded .*\(undone\).*ship +failed.*refund +succeeded .*\(undoes step 0\)", shown
    )

    orders.broken.clear()
    assert "Its stored undos have all run.\n" in shown
    assert "run again: charge (undone), ship (failed)" in soloq("workflow retry order --yes").stdout
    orders.drain()
    assert orders.ledger == ["charge", "refund", "charge", "ship"]
    stages = soloq.json("workflow inspect order")["stages"]
    assert [(stage["names"], stage["steps"][0]["rewound"]) for stage in stages] == [
        *(([name], True) for name in ("charge", "ship", "refund")),
        *(([name], False) for name in ("charge", "ship")),
    ]
    assert [step["name"] for step in soloq.json("workflow steps order")] == ["charge", "ship"]


@pytest.mark.parametrize("command", ["retry", "resume"])
def test_a_failed_undo_is_named_and_running_again_only_finishes_it(app, soloq, orders, command):
    orders.broken |= {"ship", "refund"}
    orders.start("undoing")
    assert "undo failed" in soloq("workflow list -s failed").stdout
    assert [run["id"] for run in soloq.json("workflow list -s undo_failed")] == ["order"]
    assert "Undos still to run: refund." in soloq("workflow inspect order").stdout
    assert "cannot be rewound" in soloq("workflow rewind order 0", exits=4).stderr

    orders.broken.clear()
    assert "to finish its undoing" in soloq(f"workflow {command} order").stdout
    orders.drain()
    assert app.inspector.run_counts()["default"] == NO_RUNS | {"failed": 1}
    # A script that repeats the command must not charge again.
    assert "charge (undone)" in soloq(f"workflow {command} order", exits=2).stderr
    orders.drain()
    assert orders.ledger == ["charge", "refund"]


def test_a_step_that_has_no_undo_is_named_and_is_not_repeated_unasked(soloq, orders):
    orders.start("shipping_first").cancel()
    orders.drain()
    assert "Not undone, since they have no undo: ship." in soloq("workflow inspect order").stdout
    assert "1 step that succeeded" in soloq("workflow retry order", exits=2).stderr
    orders.drain()
    assert orders.ledger == ["charge", "ship", "refund"]


def test_a_cancelled_run_says_that_its_child_could_not_be_undone(soloq, orders):
    orders.broken.add("refund")
    orders.start("parent").cancel()
    orders.drain()
    shown = soloq("workflow inspect order").stdout
    assert re.search("(?s)State +undo failed.*Undos still to run: waiting.*waiting .* UndoFailedError", shown)

    orders.broken.clear()
    assert "to finish its undoing" in soloq("workflow retry order").stdout
    orders.drain()
    assert (soloq.json("workflow inspect order")["undos_left"], orders.ledger) == ({}, ["charge", "refund"])


def test_a_forced_end_names_the_undos_that_it_skipped(soloq, orders):
    orders.start("waiting")
    assert "“default” has no worker" in soloq("workflow cancel order").stdout
    soloq("workflow cancel order --force")
    assert "these undos have not run: refund." in soloq("workflow inspect order").stdout
    run = soloq.json("workflow inspect order")
    assert (run["undos_left"], run["undos_done"], orders.ledger) == ({"refund": 1}, 0, ["charge"])


@pytest.mark.parametrize(
    ("command", "repeated", "effects"),
    [
        ("resume order", "ship (failed).", ["ship"]),
        (
            "rewind order 0",
            "charge (succeeded), ship (failed), refund (succeeded as clean-up).",
            ["charge", "ship"],
        ),
    ],
)
def test_after_its_own_clean_up_a_run_needs_a_choice(soloq, orders, command, repeated, effects):
    orders.broken.add("ship")
    orders.start("cleaning")
    orders.broken.clear()
    assert "soloq workflow rewind" in soloq("workflow retry order --yes", exits=4).stderr
    assert f"run again: {repeated}" in soloq(f"workflow {command}", exits=2).stderr
    assert "has no step 9" in soloq("workflow rewind order 9 --yes", exits=2).stderr
    orders.drain()
    assert orders.ledger == ["charge", "refund"]

    soloq(f"workflow {command} --yes")
    soloq(f"workflow {command} --yes", exits=4)
    orders.drain()
    assert orders.ledger == ["charge", "refund", *effects]


@pytest.mark.parametrize(
    ("typed", "effects"), [("maybe\nresume\n", ["ship"]), ("\nrewind\n", ["charge", "ship"]), ("", [])]
)
def test_a_terminal_is_asked_how_to_go_on(url, orders, monkeypatch, typed, effects):
    orders.broken.add("ship")
    orders.start("cleaning")
    orders.broken.clear()
    monkeypatch.setattr("soloq.cli.actions.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True)))
    asked = CliRunner().invoke(main, ["workflow", "retry", "order", "--url", url], input=typed)
    assert "Resuming runs again: ship (failed)." in asked.stderr
    orders.drain()
    assert orders.ledger == ["charge", "refund", *effects]


def test_a_held_run_is_listed_and_a_cancel_undoes_it(app, soloq, orders):
    orders.hold()
    assert re.search("order .* is held.* RunHeldError", soloq("workflow list -s held").stdout)
    assert "flow.changed" in soloq("workflow inspect order").stdout
    assert app.inspector.run_counts()["default"] == NO_RUNS | {"live": 1, "held": 1}

    soloq("workflow cancel order")
    orders.drain()
    assert orders.ledger == ["charge", "refund"]
    assert "was cancelled, and is held" in soloq("workflow list -s held").stdout
    assert "Its stored undos have all run." in soloq("workflow inspect order").stdout
    soloq("workflow cancel order --force")
    assert app.inspector.run_counts()["default"] == NO_RUNS | {"failed": 1}


def test_a_held_run_leaves_the_list_once_the_code_matches(app, orders, advance):
    orders.hold()
    orders.skips_charge = False
    advance(600)
    orders.drain()
    assert app.inspector.run_counts()["default"] == NO_RUNS | {"completed": 1}


def test_races_restarts_and_odd_signals_are_on_the_timeline(app, soloq, orders):
    @app.workflow
    async def chat(turn: int = 0) -> None:
        if not turn:
            await chat.restart(1)
        await flow.start(orders.ship.using(delay=600).run())
        await flow.first(message=flow.signal("message", type=int), quiet=flow.sleep(60))
        await flow.signal("end")

    chat.using(task_id="chat").enqueue()
    orders.drain()
    soloq("workflow signal chat message -v words")
    orders.drain()
    shown = soloq("workflow inspect chat").stdout
    assert "waits for the first of message, quiet" in shown
    assert 'Signals set aside\n“message” with "words"' in shown

    soloq("workflow signal chat message -v 7 --signal-id m1")
    assert "Sent nothing" in soloq("workflow signal chat message -v 7 --signal-id m1").stdout
    orders.drain()
    shown = soloq("workflow inspect chat").stdout
    assert re.search(
        r"(?s)Restarts +1.*ship .*\(started\).*first of message, quiet +succeeded .*message won", shown
    )
    assert re.search(r"(?s)\(id m1\) +7.*lost the race", soloq("workflow steps chat").stdout)


@pytest.fixture
def check(soloq, orders, url, monkeypatch, redis):
    """Checks three waiting runs against another body."""
    for number in range(3):
        orders.start("waiting", f"order{number}")
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def check(body, *, exits, returns=str, name="waiting", needs_argument=False):
        new = App(url)

        def charge():
            raise AssertionError("a check runs no step")

        charge.__annotations__ = {"return": returns}
        step = new.task(name="charge")(charge)

        async def workflow() -> None:
            await body(step)

        async def with_parameter(order: int) -> None:
            await body(step)

        new.workflow(name=name)(with_parameter if needs_argument else workflow)
        monkeypatch.setitem(sys.modules, "deploy", SimpleNamespace(app=new))
        before = redis.info("persistence")["rdb_changes_since_last_save"]
        said = soloq("workflow check deploy --url", url, exits=exits).stdout
        assert redis.info("persistence")["rdb_changes_since_last_save"] == before
        return said

    return check


async def same(charge):
    await charge.run()
    await flow.signal("packed")


async def reordered(charge):
    await flow.signal("packed")
    await charge.run()


async def returns_early(charge):
    await charge.run()


async def inserts(charge):
    await flow.sleep(1)
    await same(charge)


async def guarded(charge):
    await (inserts if flow.changed("pause") else same)(charge)


@pytest.mark.parametrize("body", [same, guarded])
def test_the_check_passes_code_that_matches(check, body):
    assert check(body, exits=0) == "Replayed 3 live runs. This code would hold none.\n"


@pytest.mark.parametrize(
    ("body", "change"),
    [
        (reordered, {}),
        (returns_early, {}),
        (inserts, {}),
        (same, {"returns": int}),
        (same, {"name": "new"}),
        (same, {"needs_argument": True}),
    ],
)
def test_the_check_groups_the_runs_that_would_be_held(check, body, change):
    said = check(body, exits=1, **change)
    assert "3 runs of waiting in queue default" in said
    assert "This code would hold 3 of them." in said
