"""What someone on call sees in a browser when nothing is happening."""

from contextlib import ExitStack

from playwright.sync_api import expect

from soloq import Task, Unique
from tests.support.servers import wait_for
from tests.support.workers import Hand, serving
from tests.web.browsing import button

PHONE = {"width": 360, "height": 700}


def test_run_does_not_seem_to_pass_a_limit(client, hand, browse):
    client.enqueue(Task("limited"))
    hand.settle(*hand.claim(), "limited", delay=600_000)
    page = browse("queue?queue=default&state=scheduled")
    expect(page.locator("#tasks tbody button")).to_have_text(["Archive", "Delete"])
    page.get_by_label("Select this page").check()
    button(page, "Run selected").click()
    expect(page.locator("#toast")).to_contain_text("“default”. Limits still apply")


def test_the_overview_the_queue_and_the_task_say_why(app, client, hand, browse):
    client.enqueue(Task("limited"))
    hand.settle(*hand.claim(), "limited", delay=600_000)
    client.enqueue_many(Task("serial", unique=Unique.serial()) for _ in range(3))
    client.enqueue(Task("job", queue="held"))
    app.inspector.pause("held")
    page = browse(viewport=PHONE)
    expect(page.locator("#stalled")).to_contain_text("1 queue: default (no worker)")
    expect(page.locator("#queue-default .badge")).to_have_text(
        ["no worker", "2 wait for a key", "1 waits for a limit"]
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.get_by_text("1 waits for a limit").click()
    expect(page.locator("#tasks tbody a.name")).to_have_text(["limited"])
    page.get_by_role("link", name="For a key", exact=True).click()
    expect(page.locator("#tasks tbody a.name")).to_have_text(["serial"] * 2)
    page.locator("tbody a.mono").first.click()
    expect(page.locator("#why-key")).to_contain_text("Another task holds its uniqueness key")

    page.goto("queue?queue=held")
    expect(page.locator("#tasks tbody tr")).to_contain_text("paused, no worker")
    expect(page.locator("#tasks tbody tr")).not_to_contain_text("ready")


def test_a_failing_queue_sorts_first_and_opens_on_its_failures(client, browse):
    for queue, failures, successes in ("busy", 2, 8), ("failing", 1, 0):
        client.enqueue_many(Task("job", queue=queue) for _ in range(failures + successes))
        hand = Hand(client.store, queue)
        for place, attempt in enumerate(hand.claim()):
            hand.retry(attempt, 600) if place < failures else hand.settle(attempt)
    page = browse("?sort=failed", viewport=PHONE)
    expect(page.locator("#queues a.name")).to_have_text(["failing", "busy"])
    page.locator("#queues a.name").first.click()
    expect(page.locator(".tabs [aria-current]")).to_contain_text("Retry")
    expect(page.locator("#tasks tbody tr")).to_have_count(1)


def test_a_missing_handler_is_named_and_a_worker_is_quieted_and_stopped(app, client, browse):
    app.handler("known")(lambda task: None)
    handle = client.enqueue(Task("unknown"))
    with serving(app) as worker:
        page = browse("queue?queue=default")
        expect(page.locator("#why-handler")).to_contain_text("1 task, such as 'unknown'")
        page.goto(f"task?queue=default&id={handle.id}")
        expect(page.locator("#why-handler")).to_contain_text("has a handler for type 'unknown'")

        page.goto("servers")
        button(page, "Quiet").click()
        button(page.locator("dialog"), "Quiet").click()
        expect(page.locator("h2 .badge")).to_have_text("quiet")
        button(page, "Stop").click()
        button(page.locator("dialog"), "Stop").click()
        wait_for(lambda: not worker.thread.is_alive(), "the worker to stop")


def test_the_redis_page_says_that_info_is_forbidden(server, redis, browse):
    redis.execute_command("ACL", "SETUSER", "no_info", "on", ">pw", "~*", "&*", "+@all", "-info")
    with ExitStack() as cleanup:
        cleanup.callback(redis.execute_command, "ACL", "DELUSER", "no_info")
        page = browse("redis", source=f"redis://no_info:pw@{server.address}")
        cleanup.callback(page.close)
        expect(page.locator("main")).to_contain_text("This server refuses INFO")
        expect(page.locator("#banner")).to_be_hidden()
