"""What only a real browser can show: scripts, the content security policy, layout and the keyboard."""

import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from soloq import Task, Unique
from soloq.inspector.inspector import Inspector
from soloq.presentation.display import STATES
from tests.support.proxy import Proxy
from tests.support.sample_workflow import Publishing
from tests.web.browsing import button, confirm, leave
from tests.web.visitor import HOSTILE, served


def test_every_page_fits_a_phone_and_keeps_hostile_text_as_text(app, every_state, browse):
    long = HOSTILE + "w" * 150
    task = Task(long, long.encode(), queue=long, task_id=long, group=long, unique=Unique(key=long))
    app.client.enqueue_many([task, task])
    page = browse(viewport={"width": 360, "height": 700})

    def check():
        assert page.evaluate("document.documentElement.scrollWidth") == 360, page.url
        assert page.locator("main img, main script").count() == 0

    lists = [f"queue?queue=default&state={state}" for state in STATES[::3]]
    for path in ["", "charts", "servers", "schedules", "redis", *lists, "unique"]:
        page.goto(path)
        check()
    page.locator("#keys a.name", has_text="onerror").click()
    expect(page.locator("h1")).to_have_text(long)
    check()
    page.goto("groups")
    check()
    page.locator("a.name", has_text="onerror").click()
    expect(page.locator("h1")).to_have_text(long)
    check()
    page.locator("tbody a.mono").click()
    expect(page.locator("#payload pre")).to_have_text(long)
    check()


def test_a_page_follows_the_store_but_holds_still_under_a_selection(app, browse):
    app.client.enqueue_many([Task("job", task_id=id) for id in "abc"])
    page = browse("queue?queue=default")
    rows = page.locator("tbody tr")
    page.locator("#filter").fill("half-typ")
    app.client.enqueue(Task("job"), task_id="d")
    expect(rows).to_have_count(4)
    expect(page.locator("#filter")).to_have_value("half-typ")
    expect(page.locator("#filter")).to_be_focused()

    page.get_by_label("Select this page").check()
    page.get_by_label("Select b").uncheck()
    app.client.enqueue(Task("job"), task_id="e")
    expect(page.locator(".live")).to_have_text("Held")
    expect(page.locator("#picked output")).to_have_text("3 selected")
    assert rows.count() == 4

    button(page, "Delete selected").click()
    page.get_by_text("Not now").click()
    assert app.inspector.queue_info("default").pending == 5
    button(page, "Delete selected").click()
    button(page.locator("dialog"), "Delete").click()
    expect(page.locator("#toast")).to_have_text("Deleted 3 tasks in queue “default”.")
    expect(rows.locator("a.mono")).to_have_text(["b", "e"])
    expect(button(page, "Delete all")).to_be_visible()


def test_the_keyboard_is_enough(app, browse):
    app.client.enqueue_many([Task("job", task_id=id) for id in ("first", "second")])
    page = browse()
    with page.expect_navigation():
        for key in "j", "Enter":
            page.keyboard.press(key)
    for key in "jjx":
        page.keyboard.press(key)
    page.get_by_label("Select second").press("Enter")
    button(page, "Delete selected").press("Enter")
    expect(page.get_by_text("Not now")).to_be_focused()
    for key in "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.locator("tbody a.mono")).to_have_text(["first"])
    assert app.inspector.find("second") == []
    page.keyboard.type("/first\n")
    expect(page.locator("h1")).to_have_text("job pending")


def test_the_theme_follows_the_system_until_one_is_chosen_and_charts_can_be_read(every_state, browse):
    page = browse(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 15, 20)")
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    page.locator("#chart-size .plot").hover()
    expect(page.locator("#tip")).to_contain_text("size: 7")


def test_a_banner_stands_over_the_last_figures_while_redis_is_away(server, every_state, browse):
    with Proxy(server.port) as proxy, Inspector(proxy.url, redis_timeout=1) as inspector:
        page = browse(source=inspector, expected="503")
        with proxy.held():
            expect(page.get_by_role("alert")).to_contain_text("Redis is not answering")
            expect(page.locator("#queues")).to_contain_text("default")
        expect(page.locator("#banner")).to_be_hidden()
        leave(page)


def test_a_form_on_another_local_site_cannot_act(app, every_state, browse):
    page = browse(expected="status of 40")
    form = (
        f'<form method="post" action="{page.url}act/queue?do=pause&queue=default"><button>Go</button></form>'
    )
    with served(HTMLResponse(form)) as other_site:
        page.goto(other_site)
        button(page, "Go").click()
        expect(page.locator("body")).to_contain_text("did not come from this dashboard")
    assert not app.inspector.queue_info("default").paused


def states(app, ids):
    return [app.inspector.task("default", id).state for id in ids]


def test_a_selection_is_kept_by_id_across_pages_and_going_back(app, browse):
    ids = [f"t{n:02}" for n in range(30)]
    app.client.enqueue_many([Task("job", task_id=id) for id in ids])
    page = browse("queue?queue=default", viewport={"width": 380, "height": 700})
    for id in "t02", "t03", "t04":
        page.get_by_label(f"Select {id}").check()
    page.get_by_role("link", name="t05").click()
    expect(page.locator("h1")).to_have_text("job pending")
    app.inspector.apply("delete", "default", ids[:2])
    page.go_back()
    expect(page.locator("tbody tr:has(:checked) a.mono")).to_have_text(["t02", "t03", "t04"])
    page.get_by_role("link", name="Next").click()
    page.get_by_label("Select t29").check()
    page.get_by_label("Remove t04 from the selection").click()
    expect(page.locator("#picked output")).to_have_text("3 selected, 2 not on this page")
    expect(page.locator("#picked .chip")).to_have_text(["t02", "t03", "t29"])
    expect(page.locator("#picked")).to_be_in_viewport()
    button(page, "Archive selected").click()
    expect(page.locator("#toast")).to_have_text("Archived 3 tasks in queue “default”.")
    expect(page.locator("#picked")).to_be_hidden()
    assert {task.id for task in app.inspector.tasks("default", "archived")} == {"t02", "t03", "t29"}


def test_selected_tasks_that_succeeded_meanwhile_do_not_run_again(app, hand, browse):
    app.client.enqueue_many([Task("charge", task_id=id, retention=600) for id in "abc"])
    for attempt in hand.claim(3):
        hand.retry(attempt, 3600)
    page = browse("queue?queue=default&state=retry")
    page.get_by_label("Select this page").check()
    app.inspector.apply("run", "default", ["a", "b"])
    for attempt in hand.claim(2):
        hand.settle(attempt)
    button(page, "Run selected").click()
    expect(page.locator("#toast")).to_contain_text(
        "Queued 1 task in queue “default”. Skipped 2 tasks that had changed or left the retry state."
    )
    assert states(app, "abc") == ["completed", "completed", "pending"]


def press_twice(page, target, done):
    """The second press comes just after the page has been redrawn, when it would hit something else."""
    target.hover()
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#toast, dialog[open]").filter(has_text=done)).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.wait_for_function("() => !document.body.ariaBusy")


@pytest.mark.parametrize("change", ["a row leaves", "a notice appears"])
def test_a_tap_does_nothing_if_the_list_has_just_moved(app, browse, change):
    app.client.enqueue_many([Task("job", task_id=id) for id in "abc"])
    page = browse(
        "queue?queue=default", has_touch=True, is_mobile=True, viewport={"width": 380, "height": 1600}
    )
    archive = page.locator("tbody tr", has=page.get_by_label("Select c")).get_by_role(
        "button", name="Archive"
    )
    # The page's time stands still, so that the tap is soon after the move however slow the machine is.
    page.evaluate("() => { window.now = 0; performance.now = () => window.now }")
    if change == "a row leaves":
        app.inspector.delete_task("default", "a")
        expect(page.locator("tbody tr")).to_have_count(2)
    else:
        app.inspector.pause("default")
        expect(page.get_by_text("The queue is paused")).to_be_visible()
    archive.tap()
    expect(page.locator("#toast")).to_have_text("The list moved as you tapped. Nothing was done.")
    assert states(app, "bc") == ["pending", "pending"]

    page.evaluate("window.now = 1000")
    archive.tap()
    expect(page.locator("#toast")).to_have_text("Archived task “c” in queue “default”.")
    assert states(app, "bc") == ["pending", "archived"]


def test_a_double_click_is_one_action(app, browse):
    app.client.enqueue_many([Task("job", task_id=id) for id in "abc"])
    page = browse("queue?queue=default")
    press_twice(page, button(page, "Archive").first, "Archived task “a”")
    assert states(app, "abc") == ["archived", "pending", "pending"]
    press_twice(page, button(page, "Pause"), "Paused")
    assert app.inspector.queue_info("default").paused
    press_twice(page, button(page, "Delete").first, "Delete task")
    expect(page.locator("dialog")).to_be_visible()
    page.get_by_text("Not now").click()
    button(page, "Archive").first.click()
    expect(page.locator("tbody a.mono")).to_have_text(["c"])


def test_a_key_is_asked_about_again_whenever_it_has_changed(app, hand, browse):
    task = Task("charge", unique=Unique.once_per(600, key="order 7"), retention=600)
    line = Task("post", unique=Unique.serial(key="account 1"), queue="ledger")
    charge, *posts = app.client.enqueue_many([task, line, line])
    page = browse("unique")
    dialog = page.locator("dialog")
    button(page.locator("tr", has_text="account 1"), "Cancel tasks").click()
    expect(dialog).to_contain_text("Cancel the 2 tasks of key “account 1”?")
    app.client.enqueue(line)
    confirm(page, "Cancel tasks")
    expect(dialog).to_contain_text("Cancel the 3 tasks of key")
    assert posts[0].info().state == "pending"
    confirm(page, "Cancel tasks")
    expect(page.locator("#toast")).to_have_text(
        "Cancelled 3 tasks in queue “ledger”. Key “account 1” is free."
    )

    button(page, "Cancel tasks").filter(visible=True).click()
    expect(dialog).to_contain_text("Cancel the 1 task of key “order 7”?")
    hand.settle(*hand.claim())
    confirm(page, "Cancel tasks")
    expect(dialog).to_contain_text("has changed since it was shown")
    assert app.inspector.key(task).cooling
    confirm(page, "End cooling")
    expect(page.locator("#toast")).to_have_text("Freed key “order 7”.")
    assert (app.inspector.key(task), charge.info().state) == (None, "completed")


def test_a_search_goes_on_by_itself_and_its_matches_are_acted_on(app, browse, monkeypatch):
    monkeypatch.setattr("soloq.inspector.live_search.BATCHES_PER_SLICE", 1)
    tasks = (Task.json("mail:send", {"to": "Ann" if n % 50 == 0 else "Bob"}) for n in range(1500))
    app.client.enqueue_many(tasks)
    page = browse("queue?queue=default")
    page.get_by_label("Type, or prefix*").fill("mail ")
    page.get_by_label("Payload or error").fill(" ann ")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="the type mail*").click()
    expect(page.locator("#matches")).to_have_text(
        "30 pending tasks of type “mail*” containing “ann” of 1,500"
    )
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tbody tr")).to_have_count(5)
    page.get_by_role("link", name="Previous").click()
    button(page, "Archive all matching").click()
    expect(page.locator("dialog")).to_contain_text(
        "Archive the 30 pending tasks of type “mail*” containing “ann”"
    )
    confirm(page, "Archive")
    expect(page.locator("#toast")).to_have_text(
        "Archived 30 tasks of type “mail*” containing “ann” in queue “default”."
    )
    page.get_by_role("link", name="Clear").click()
    expect(page.locator(".pager")).to_contain_text("of 1,470")
    expect(page.get_by_label("Payload or error")).to_have_value("")


def test_an_error_group_is_run_again(app, hand, browse):
    app.client.enqueue_many([Task("job", task_id=id) for id in "abc"])
    for attempt, error in zip(hand.claim(3), ["order 1 failed", "no route", "order 22 failed"], strict=True):
        hand.settle(attempt, "archive", error=error)
    page = browse("queue?queue=default&state=archived")
    page.get_by_role("link", name="By error").click()
    button(page.locator("tr", has_text="order * failed"), "Run 2").click()
    confirm(page, "Run")
    expect(page.locator("#errors tbody tr")).to_contain_text(["no route"])
    expect(page.locator("#errors tbody tr")).to_have_count(1)
    assert states(app, "abc") == ["pending", "archived", "pending"]


def test_long_names_are_whole_on_a_phone(app, browse):
    queue, type = (
        "notifications-transactional-europe-west-1",
        "billing.tasks.invoices.send_reminder_to_customer",
    )
    app.client.enqueue(Task(type, queue=queue))
    page = browse(viewport={"width": 360, "height": 700})
    for name in queue, type:
        link = page.get_by_role("link", name=name, exact=True)
        assert link.evaluate("a => a.scrollWidth <= a.clientWidth && a.getBoundingClientRect().right <= 360")
        link.click()


def test_a_run_is_approved_from_a_phone_with_one_signal(app, browse):
    publishing = Publishing(app)
    run = publishing.start(HOSTILE, "a", HOSTILE + "w" * 150, drain=["default"])
    page = browse("workflows", viewport={"width": 360, "height": 700})
    page.get_by_role("link", name="publish").click()
    expect(page.locator("#standing")).to_contain_text("waits for 2 of 2 steps")

    publishing.drain()
    expect(page.get_by_label("The signal's name")).to_have_value("approved")
    page.get_by_label("The signal's value").fill('{"by": "ada"}')
    with page.expect_response(lambda response: "workflow?" in response.url):
        pass
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("main img, main script").count() == 0
    button(page, "Send").dblclick()

    expect(page.locator("#details")).to_contain_text("Unread signals")
    assert app.inspector.timeline("default", run.id).unread_signals == ["approved"]
    publishing.drain()
    expect(page.locator("h1")).to_have_text("publish completed")
    assert run.result(timeout=1) == {"by": "ada"}
