"""The search and a task's history, at the command line and in both dashboards."""

import asyncio

from soloq import Task
from soloq.dash.app import Dash
from soloq.web import Dashboard
from tests.web.visitor import HOSTILE, Visitor


def test_the_command_finds_an_order_and_says_what_it_did_not_search(order, soloq):
    result = soloq("task find 1042")
    rows = {line.split()[1]: " ".join(line.split()) for line in result.stdout.splitlines()[1:10]}
    assert list(rows)[-1] == "other" and "payload, partly" in rows["other"]
    assert "pay refund job archived failed" in rows["refund"] and "no such order: 1042" in rows["refund"]
    assert "Found 9 tasks and 1 uniqueness key among 11 tasks. Not searched:" in result.stderr
    assert len(soloq.json("task find 1042 -q ship")["matches"]) == 2
    assert "No stored task matches" in soloq("task find 999", exits=3).stderr
    detail = soloq("task inspect fraud").stdout
    assert "Failed attempts" in detail and "on hand: order 1042 is locked" in detail


def test_what_a_formatter_hides_is_not_searched(order, app):
    visitor = Visitor(Dashboard(app, auth="none", format_payload=lambda *_: "hidden"))
    page = visitor.open("/find", text="1042")
    assert {row[0] for row in page.rows()} == order.keys() - {"charge", "index"}
    assert "payloads, which format_payload hides" in page.part("not-searched").text
    assert visitor.http.get("/api/find?text=1042").json()["total"] == 6


def test_hostile_text_stays_text(client, hand, visitor):
    client.enqueue(Task("job", HOSTILE.encode()), task_id="x", fair_key=HOSTILE)
    hand.settle(*hand.claim(), "retry", error=HOSTILE)
    for page in visitor.open("/find", text=HOSTILE), visitor.open("/task?queue=default&id=x"):
        assert HOSTILE in page.text and not page.part("main").all("img")
    assert HOSTILE in visitor.open("/queue?queue=default").part("fair-keys").text


def test_the_aggregating_tab_searches_every_group(order, visitor):
    page = visitor.open("/queue", queue="mail", state="aggregating", type="job")
    assert [row[1] for row in page.part("tasks").rows()] == ["first", "digest"]


def test_a_refusal_by_id_leads_to_its_holder(order, visitor, soloq):
    page = visitor.open("/unique", text="refund")
    assert "Task refund in queue pay is archived, and holds this as its task_id" in page.text
    assert "Task 'refund' in queue 'pay' is archived" in soloq("unique search refund").stderr


def test_timed_locks_fill_their_pages_beside_many_other_keys(client, redis, visitor):
    redis.eval("for n = 1, 12000 do redis.call('SET', 'cache:' .. n, '', 'EX', 600) end", 0)
    client.enqueue_many(Task("job", b"%d" % n + b"x" * 2000, unique=600) for n in range(30))
    rows = visitor.open("/unique", kind="timed").part("keys").rows()
    assert (len(rows), rows[0][1][-1]) == (25, "…")


def test_the_terminal_dashboard_finds_an_order_and_sees_a_task_end(order, inspector):
    async def shows(pilot, selector, text):
        async with asyncio.timeout(20):
            while not any(text in str(each.render()) for each in pilot.app.screen.query(selector)):
                await pilot.pause(0.02)

    async def use():
        async with Dash(inspector, 0.05).run_test(size=(160, 40)) as pilot:
            await pilot.press("slash", *"order-1042", "enter")
            await shows(pilot, "#hint", "Found 1 task. Not searched")
            await pilot.press("enter")
            await shows(pilot, "#why", "No worker")
            inspector.delete_task("default", "order-1042")
            await shows(pilot, "#why", "This task has ended")
            assert not pilot.app.screen.query_one("#problem").display

    asyncio.run(use())


def test_a_command_in_the_wrong_queue_names_the_right_one(order, soloq, inspector, client):
    assert "is in queue 'pay', not in 'mail'" in soloq("task inspect refund -q mail", exits=3).stderr
    cancelled = soloq("task cancelall --fair-key 1042 -q pay")
    assert "Cancelled 0 tasks with the fair key “1042” in queue “pay”." in cancelled.stdout
    assert "Other queues have such tasks. Name one with --queue: ship" in cancelled.stderr
    name = client.enqueue(Task("sync"), queue="pay", unique=600).info().key
    assert soloq.json("unique inspect", name)["queue"] == "pay"
    for command in "unique inspect -q mail", "unique free", "unique cancel":
        assert "but taken in 'pay'" in soloq(command, name, exits=3).stderr
    assert inspector.key(name, queue="pay")


def test_a_blank_search_is_no_error(order, visitor):
    assert visitor.http.get("/find?text=+", follow_redirects=False).headers["location"] == "/"


def test_a_type_of_key_stays_exact_until_a_link_widens_it(client, visitor):
    client.enqueue(Task("email:send"), unique=True)
    keys = visitor.open("/unique", type="email").part("keys")
    assert "No key matches" in keys.text and "the type email*" in keys.text
    assert "1 key held" in visitor.open("/unique", type="email*").part("keys").text
