"""A run's page in a real browser, where it refreshes while someone reads and types."""

import pytest
from playwright.sync_api import expect

from soloq import flow
from tests.support.sample_workflow import Publishing
from tests.web.browsing import button, confirm, rested


@pytest.fixture
def drain(app):
    return Publishing(app).drain


@pytest.fixture
def run(app, drain):
    @app.workflow(name="approve")
    async def approve() -> None:
        for _ in range(2):
            await flow.signal("ok")

    run = approve.using(task_id="doc").enqueue()
    drain()
    return run


@pytest.fixture
def page(run, browse):
    return browse("workflow?queue=default&id=doc")


def press_send(page):
    rested(page)
    button(page, "Send").click()


def test_a_second_press_does_not_answer_the_next_wait(app, page):
    page.get_by_label("The signal's value").fill("yes")
    press_send(page)
    expect(page.locator("#timeline")).to_contain_text("answered")
    expect(page.get_by_label("The signal's name")).to_have_value("")

    page.get_by_label("The signal's name").fill("ok")
    press_send(page)
    expect(page.locator("dialog")).to_contain_text("has had a signal “ok” already")
    assert app.inspector.timeline("default", "doc").unread_signals == ["ok"]
    confirm(page, "Send anyway")
    expect(page.locator("#details")).to_contain_text("ok, ok")


def test_a_half_typed_signal_stays_and_belongs_to_the_wait_that_was_shown(app, run, page, drain):
    value = page.get_by_label("The signal's value")
    value.fill("half of it")
    run.signal("ok", "from someone else")
    drain()
    expect(page.locator("#timeline tbody tr")).to_have_count(2)
    expect(value).to_have_value("half of it")

    press_send(page)
    expect(page.locator("#toast")).to_contain_text("was not sent")
    expect(value).to_have_value("half of it")
    press_send(page)
    expect(page.locator("#toast")).to_contain_text('with the value "half of it"')


def test_a_run_that_ends_while_it_is_watched_says_so(run, page, drain):
    for _ in range(2):
        run.signal("ok")
    drain()
    expect(page.locator("#ended")).to_contain_text("This run has ended")
    expect(page.locator("main button")).to_have_count(0)
