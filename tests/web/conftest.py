import os
import shutil
from contextlib import ExitStack

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from soloq import Task, Unique
from soloq.web import Dashboard, Password
from tests.web.browsing import QUIET, profile
from tests.web.visitor import Visitor, served

# A blank page has no storage.
QUICK_REFRESH = "if (location.host) localStorage.soloq ??= JSON.stringify({refresh: 0.3})"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("SOLOQ_REQUIRE_TOOLS") == "1" else pytest.skip)(
            "Chromium is not on PATH"
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET.split())


def is_usual(message, expected):
    """A page may refresh just after its subject was deleted, but no asset may be missing."""
    is_gone = "status of 404" in message.text and "/static/" not in message.location["url"]
    return is_gone or expected in message.text


@pytest.fixture
def browse(browser, app):
    """Opens the dashboard, mounted behind a password. Any complaint of the browser's fails the test."""
    complaints = []

    def browse(path="", source=app, expected="no error is", **options):
        api = FastAPI()
        api.mount("/ops/queues", Dashboard(source, auth=Password("secret")))
        base = f"{stack.enter_context(served(api))}/ops/queues/"
        credentials = {"username": "me", "password": "secret"}
        context = stack.enter_context(
            profile(browser, base_url=base, http_credentials=credentials, **options)
        )
        page = context.new_page()
        page.add_init_script(QUICK_REFRESH)
        page.on("console", lambda message: is_usual(message, expected) or complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("dialog", lambda dialog: complaints.append(dialog.message) or dialog.dismiss())
        page.goto(path)
        return page

    with ExitStack() as stack:
        yield browse
    assert complaints == []


@pytest.fixture
def visitor(app):
    return Visitor(Dashboard(app, auth="none"))


@pytest.fixture
def every_state(client, hand):
    """In the default queue, one task in each state, whose id is that state. The active one holds a key."""
    for state, settle in ("retry", hand.retry), ("archived", hand.archive), ("completed", hand.settle):
        client.enqueue(Task("job", b"{}"), task_id=state, retention=600)
        settle(*hand.claim())
    client.enqueue(Task("job", b"{}"), task_id="active", unique=Unique())
    hand.claim()
    for state, options in ("pending", {}), ("scheduled", {"delay": 600}), ("aggregating", {"group": "g"}):
        client.enqueue(Task("job", b"{}"), task_id=state, **options)
