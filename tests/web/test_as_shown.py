"""In a browser, an action does what was shown, and a failure loses nothing that was picked or typed."""

import pytest
from playwright.sync_api import expect

from soloq import Task
from soloq.inspector.inspector import Inspector
from tests.inspector.states import Q, fill, put
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.workers import serving
from tests.web.browsing import button, confirm, leave, refreshed, rested


def test_rows_hold_still_under_the_mouse_and_the_message_names_the_queue(app, browse):
    app.client.enqueue_many(Task("job", queue=queue) for queue in "bc")
    page = browse()
    button(page.locator("#queue-b"), "Pause").hover()
    app.client.enqueue(Task("job", queue="a"))
    refreshed(page)
    expect(page.locator(".live")).to_have_text("Held")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#toast")).to_have_text("Paused queue “b”.")
    assert [info.queue for info in app.inspector.stats() if info.paused] == ["b"]


def test_only_the_tasks_that_the_question_counted_are_deleted(app, client, browse):
    first, *_ = fill(client, 10)
    page = browse("queue?queue=default")
    button(page, "Delete all").click()
    expect(page.locator("dialog")).to_contain_text("Delete the 10 pending tasks")
    client.enqueue_many([Task("late")] * 2000)
    app.inspector.archive_task(Q, first)
    confirm(page, "Delete")
    expect(page.locator("#toast")).to_have_text(
        "Deleted 9 tasks in queue “default”. Skipped 1 task that had changed or left the pending state."
    )
    info = app.inspector.queue_info(Q)
    assert (info.pending, info.archived) == (2000, 1)


def test_archiving_a_selection_warns_of_what_it_pushes_out(app, client, hand, browse):
    failure = put(client, hand, "archived")
    app.inspector.set_archive_limits(Q, max_count=1)
    fill(client, 2)
    page = browse("queue?queue=default")
    page.get_by_label("Select this page").check()
    button(page, "Archive selected").click()
    expect(page.locator("dialog")).to_contain_text("The archive keeps 1 task, so up to 2 will be deleted.")
    assert app.inspector.find(failure)
    confirm(page, "Archive")
    expect(page.locator("#toast")).to_have_text("Archived 2 tasks in queue “default”.")


def test_a_filter_stays_exact_when_its_matches_are_gone(app, client, browse):
    client.enqueue_many([Task("email"), Task("email:receipt")])
    page = browse("queue?queue=default&type=email")
    button(page, "Delete all matching").click()
    confirm(page, "Delete")
    expect(page.locator("#matches")).to_contain_text("0 pending tasks of type “email”")
    expect(button(page, "Delete all matching")).to_have_count(0)
    page.get_by_role("link", name="the type email*").click()
    expect(page.locator("#matches")).to_contain_text("1 pending task of type “email*”")


def test_a_completed_task_runs_again_only_after_a_question(app, client, hand, browse):
    id = put(client, hand, "completed")
    page = browse("queue?queue=default&state=completed")
    button(page, "Run").click()
    expect(page.locator("dialog")).to_contain_text("will be done a second time")
    assert app.inspector.task(Q, id).state == "completed"
    confirm(page, "Run")
    expect(page.locator("#toast")).to_contain_text("Queued task")
    assert app.inspector.task(Q, id).state == "pending"


def test_the_selection_outlasts_an_action_that_redis_was_down_for(app, client, server, browse):
    fill(client, 3)
    with Proxy(server.port) as proxy, Inspector(proxy.url, redis_timeout=0.5) as inspector:
        page = browse("queue?queue=default", source=inspector, expected="503")
        page.get_by_label("Select this page").check()
        with proxy.partitioned():
            button(page, "Archive selected").click()
            expect(page.locator("#toast")).to_contain_text("Redis failed")
        expect(page.locator("#picked output")).to_have_text("3 selected")
        rested(page)
        button(page, "Archive selected").click()
        expect(page.locator("#toast")).to_have_text("Archived 3 tasks in queue “default”.")
        leave(page)


@pytest.mark.parametrize("status", [403, 502])
def test_another_servers_page_is_not_shown_as_the_message(client, browse, status):
    fill(client, 1)
    page = browse("queue?queue=default", expected=str(status))
    page.route("**/act/**", lambda route: route.fulfill(status=status, content_type="text/html", body="<h1>"))
    button(page, "Pause").click()
    expect(page.locator("#toast")).to_have_text(
        "Nothing was done. You are not allowed to do this."
        if status == 403
        else "The dashboard did not answer. Check whether the action took effect."
    )


def test_a_quiet_workers_slots_are_no_capacity(app, client, browse):
    app.handler("job")(lambda task: None)
    with serving(app, concurrency=3), serving(app, concurrency=5) as quiet:
        quiet.quiet()
        wait_for(lambda: sorted(s.status for s in app.inspector.servers()) == ["active", "stopped"], "quiet")
        page = browse("servers")
        expect(page.locator(".heading")).to_contain_text("0 of 3 slots busy")
        expect(page.get_by_text("takes no tasks")).to_have_count(1)


def test_cancels_are_not_failures(app, client, hand, visitor):
    ids = fill(client, 4)
    first, *others = hand.claim(4)
    hand.settle(first)
    app.inspector.apply("cancel", Q, ids[1:])
    for attempt in others:
        hand.settle(attempt, "cancel")
    assert visitor.open().part("queues").rows()[0][-3:-1] == ["4", "0%"]
