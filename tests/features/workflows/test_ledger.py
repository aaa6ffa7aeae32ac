"""The two rules hold through every ending, operator action, crash and deploy, and their audit can fail.

SOLOQ_TEST_SEEDS sets how many worlds the long run plays.
"""

import asyncio
import logging
import os
from collections import Counter

import pytest

from soloq import flow
from soloq.features.workflows import bodies
from tests.features.workflows.ledger import Ledger
from tests.features.workflows.ledger_world import World

FIRST, SECOND = (0, 0, 0, 0), (0, 0, 1, 0)


@pytest.fixture
def keeps_bodies():
    """In place of the folder's, since each seed chooses how many are kept."""


@pytest.fixture
def play(new_app, redis, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL, "soloq")
    most_bodies = [bodies.MOST_BODIES, 2, 0]

    def play(seed, turns=100):
        redis.flushall()
        monkeypatch.setattr(bodies, "MOST_IN_TEST_KIT", most_bodies[seed % 3])
        asyncio.run((world := World(new_app, seed)).play(turns))
        return world

    return play


@pytest.mark.parametrize("seed", range(3))
def test_the_two_rules_hold(play, leftovers, seed):
    assert not (story := play(seed).story()), story
    assert leftovers() == []


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_they_hold_in_many_worlds_which_have_every_ending_and_action(play, leftovers):
    seen = Counter()
    for seed in range(3, 3 + int(os.environ.get("SOLOQ_TEST_SEEDS", "60"))):
        world = play(seed, 300)
        assert not world.story(), world.story()
        assert leftovers() == [], seed
        seen += world.seen
    endings = "completed", "TaskFailedError", "ValueError", "UsageError", "UndoFailedError"
    actions = (
        "cancel twice",
        "archive",
        "cancel a tag",
        "force",
        "run again",
        "resume",
        "run afresh",
        "edit",
        "delete",
        "rewind",
        "delete a step",
    )
    others = (
        "refund by undo",
        "refund by body",
        "asked to choose",
        "held",
        "restarted",
        "crash",
        "act on many",
    )
    assert [what for what in (*map("ended: {}".format, endings), *actions, *others) if not seen[what]] == []


def found_in(worlds):
    return next(
        (found for world in worlds if (found := {each.what for each in world.ledger.findings})), set()
    )


@pytest.mark.spoils_store
def test_the_audit_notices_an_engine_that_forgets_undos(play, monkeypatch):
    with_undo = flow.Step.with_undo

    def only_steps(step, undo):
        return with_undo(step, undo) if isinstance(undo, flow.Step) else step

    monkeypatch.setattr(flow.Step, "with_undo", only_steps)
    assert "not refunded" in found_in(play(seed, 80) for seed in range(10))


@pytest.mark.spoils_store
def test_the_audit_notices_an_engine_that_forgets_a_journal(play, monkeypatch):
    def start_afresh(world, order):
        if order.ended == "archived":
            payload = world.workflow.definition.read_arguments(order.handle.info().payload)
            world.inspector.delete_task(order.handle.queue, order.handle.id)
            options = {"task_id": order.handle.id, "queue": order.handle.queue, "retention": 10**7}
            world.workflow.using(**options).enqueue(**payload)
            world.revived(order)

    monkeypatch.setattr(World, "run_again", start_afresh)
    assert "charged twice" in found_in(play(seed, 120) for seed in range(10))


def charged(path=FIRST, id="a", undo="step", stored=True):
    return [("step_began", path, id, undo), ("step_ended", path, id, stored, stored)]


def refunded(path=FIRST, id="u", by="undo"):
    return [("undo_began", path, id, by), ("undo_succeeded", path, id, by, True)]


FAILS, CLEANED_UP = ("run_failed", (0, 0)), refunded((0, 0), by="body")


@pytest.mark.parametrize(
    ("finding", "calls"),
    [
        ("ran again after its success", charged() + charged()),
        ("ran again after its success", [*charged(), ("forced", (0,)), *charged()]),
        (None, charged(stored=False) + charged()),
        ("charged twice", charged() + charged(id="b")),
        ("charged twice", charged(stored=False) + charged(id="b")),
        ("charged twice", charged(undo=None) + charged(SECOND, "b") + refunded(SECOND) + charged(id="c")),
        (None, charged() + charged(SECOND, "b", None) + refunded() + charged(id="c") + charged(SECOND, "d")),
        (None, [*charged(), ("rewound", FIRST), *charged(id="b")]),
        ("charged twice", [*charged(), ("rewound", SECOND), *charged(id="b")]),
        ("charged again before the refund", [*charged(), refunded()[0], *charged(id="b")]),
        ("ran after its undo", charged(stored=False) + refunded() + charged()),
        ("ran after the body's clean-up", charged(undo="body", stored=False) + CLEANED_UP + charged()),
        ("an undo ran again after its success", charged() + refunded() + refunded()),
        ("undone while it ran", [charged()[0], *refunded()]),
        ("an older step was undone first", charged() + charged(SECOND, "b") + refunded()),
        ("not refunded", [*charged(stored=False), FAILS]),
        ("not refunded", [*charged(undo="function"), FAILS]),
        ("not refunded", [*charged(), ("forced", (0,)), ("ran_again", 0), FAILS]),
        (None, [*charged(undo="function", stored=False), FAILS]),
        (None, [*charged(), *refunded(), FAILS]),
        (None, [*charged(), ("forced", (0,)), FAILS]),
        (None, [*charged(), (*FAILS, [(0, 0)])]),
        ("ended while its step ran", [charged(undo=None)[0], FAILS]),
        ("succeeded though refunded", [*charged(), *refunded(), ("run_succeeded", 0, ["a"])]),
        ("succeeded though refunded", [*charged(undo="body"), *CLEANED_UP, ("run_succeeded", 0, ["a"])]),
        (None, [*charged(undo="body"), *CLEANED_UP, ("resumed", 0), ("run_succeeded", 0, ["a"])]),
        ("succeeded without its step", [*charged(stored=False), ("run_succeeded", 0, ["a"])]),
        ("its record has gone", [*charged(), ("run_vanished", 0)]),
    ],
)
def test_each_check_can_fail_and_each_excuse_covers_no_more_than_it_should(finding, calls):
    ledger = Ledger()
    for method, *arguments in calls:
        getattr(ledger, method)(*arguments)
    assert [each.what for each in ledger.findings] == [finding] * bool(finding)
