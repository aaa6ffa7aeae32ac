"""Today's code finishes the runs, turns, limits and outbox rows that 0.2.0 stored, and repeats no step."""

import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from soloq import DuplicateTaskError
from tests.support.servers import wait_for
from tests.support.workers import advance, burst, serving
from tests.upgrade import recording
from tests.upgrade.shop import DAY, QUEUES, build


@pytest.fixture
def shop(redis, url, tmp_path):
    """The program on the recorded store and database, at the moment of the recording."""
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript((recording.FOLDER / "shop-0.2.0.sql").read_text())
    effects = []
    shop = build(url, tmp_path / "shop.db", lambda what, order: effects.append(f"{what} {order}"))
    store = shop.app.client.store
    recorded, store.session.clock.offset_us = recording.load("shop-0.2.0", redis)
    shop.states = {order: state for order, (_, _, state) in recorded["runs"].items()}
    shop.runs = {
        order: shop.app.client.handle(id, queue) for order, (queue, id, _) in recorded["runs"].items()
    }
    shop.before, shop.effects, shop.inspector, shop.store = (
        recorded["effects"],
        effects,
        shop.app.inspector,
        store,
    )
    yield shop
    store.session.clock.offset_us = 0
    shop.app.client.close()
    shop.engine.dispose()


def finish(shop, state, *orders):
    def has_ended():
        return all(shop.runs[order].info().state == state for order in orders)

    wait_for(has_ended, f"{orders} to be {state}")


def test_runs_and_settings_are_read_as_they_were_stored(shop):
    assert {order: run.info().state for order, run in shop.runs.items()} == shop.states
    assert set(shop.states.values()) == {"pending", "scheduled", "archived", "completed"}
    assert [step.state for step in shop.runs["failed"].steps()] == ["succeeded", "failed"]
    assert [step.name for step in shop.runs["cancelled"].steps()] == ["charge", "packed", "refund"]
    assert len(shop.runs["sleeping"].steps()) == 41
    for run in shop.runs.values():
        if run.info().state != "pending":
            assert shop.inspector.timeline(run.queue, run.id).stages
    with pytest.raises(DuplicateTaskError):
        shop.trial.enqueue("sleeping")

    values = {value.label: value for value in shop.inspector.limit("crm").values}
    assert (values["acme"].concurrent, values["globex"].paused, values["globex"].waiting) == (1, True, 3)
    assert shop.inspector.count("tenants", "pending", tag="upload:17") == 3
    assert "yearly" in [entry.id for entry in shop.inspector.schedules()]


def test_tenants_keep_their_turns_and_tags(shop):
    assert shop.inspector.apply_all("cancel", "tenants", tag="upload:18").done == 1
    burst(shop.app, queues=["tenants"], concurrency=1)
    converted = [effect.removeprefix("convert ") for effect in shop.effects if "convert" in effect]
    assert converted == ["globex 99", "acme 1", "globex 1", "globex 2", "globex 3"]


def test_the_work_is_finished_and_no_step_is_repeated(shop):
    runs, inspector = shop.runs, shop.inspector
    inspector.resume("bank")
    inspector.resume_limit("crm", "globex")
    runs["waiting"].signal("approved", "yes")
    runs["waiting"].signal("packed")
    runs["signalled early"].signal("approved")
    runs["half approved"].signal("packed", 2)
    runs["to cancel"].cancel()
    for order in "failed", "broken basket":
        inspector.run_task("default", runs[order].id)
    runs["from the outbox"] = shop.buy.handle("from the outbox")

    advance(shop.store, DAY / 2)
    with serving(shop.app, queues=[*QUEUES, "idle"]):
        wait_for(lambda: "ship from the outbox" in shop.effects, "the outbox's rows")
        cancelled = {"cancelled", "refunding", "to cancel", "refunded"}
        finish(shop, "completed", *runs.keys() - cancelled)
        finish(shop, "archived", *cancelled)
        wait_for(lambda: sum(e.startswith(("sync", "notify")) for e in shop.effects) == 6, "the plain tasks")

    effects = [effect for effect in shop.effects if not effect.startswith("convert")]
    assert [effect for effect, times in Counter(shop.before + effects).items() if times > 1] == []
    shipped = "waiting", "signalled early", "half approved", "failed", "broken basket a"
    new = "crashed", "retrying", "not started", "from the outbox"
    notified = [f"notify unsent {n} {{'shop': 'ü'}}" for n in range(3)]
    assert set(effects) == {
        *(f"ship {order}" for order in (*shipped, *new)),
        *(f"charge {order}" for order in (*new, "sleeping")),
        *(f"refund {order}" for order in ("refunding", "to cancel")),
        *(f"thumbnail {photo}.jpg" for photo in ("shared", "own", "basket")),
        *(f"sync globex {n}" for n in range(3)),
        *notified,
    }
    assert [effect for effect in effects if effect in notified] == notified

    def result(workflow, order):
        return workflow.using(queue=runs[order].queue).handle(runs[order].id).result(0)

    assert result(shop.approve, "waiting") == ["receipt waiting", "1.50", "yes", None]
    assert result(shop.approve, "signalled early")[2:] == [None, {"by": "ada"}]
    assert result(shop.approve, "half approved")[2:] == [1, 2]
    assert result(shop.gallery, "undelivered") == ["small u1.jpg", "small u2.jpg"]
    assert result(shop.gallery, "joining") == ["small shared.jpg"]
    assert result(shop.basket, "basket") == ["receipt basket a", ["small basket.jpg"]]
    assert result(shop.trial, "sleeping") is True
