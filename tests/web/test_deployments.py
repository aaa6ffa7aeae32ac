"""The pages on a Cluster, on Sentinel, beside Go, behind a TLS proxy and in Django's admin."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect
from starlette.requests import Request
from starlette.responses import Response

from soloq import App, Task, Unique
from soloq.web import Dashboard, Password
from tests.inspector.states import Q, fill
from tests.store.test_access import certificate_for
from tests.support.servers import ClusterSet, SentinelSet, wait_for
from tests.web.browsing import button, confirm, profile, rested
from tests.web.visitor import Visitor, served

pytestmark = pytest.mark.long


def tour(visitor, queue):
    """Open the menu's pages, and one of each kind of page that those lead to. Returns the kinds."""
    seen, waiting = set(), ["/", f"/queue?queue={queue}"]
    while waiting:
        if (kind := (address := waiting.pop()).partition("?")[0]) not in seen and kind != "/download":
            seen.add(kind)
            page = visitor.open(address)
            assert (page.status, page.part("banner").text) == (200, ""), address
            waiting += [link["href"] for link in page.all("a") if link["href"].startswith("/")]
    return seen


@pytest.mark.parametrize("kind", [ClusterSet, SentinelSet])
def test_pages_and_actions_on_a_cluster_and_on_sentinel(tmp_path, kind):
    with kind(tmp_path, **{"shards": 2} if kind is ClusterSet else {}) as servers:
        app = App(servers.url)
        visitor = Visitor(Dashboard(app, auth="none"))
        tasks = [Task("job", queue=queue, unique=Unique.serial()) for queue in "abc"]
        app.client.enqueue_many(tasks * 2)
        assert {"/queue", "/task", "/key", "/redis", "/servers", "/workflows"} <= tour(visitor, "a")
        for queue in "abc":
            question = visitor.open("/queue", queue=queue, state="scheduled").press("Delete all")
            app.client.enqueue(Task("late", queue=queue), delay=600)
            assert question.press("Delete").notice == f"Deleted 1 task in queue “{queue}”."
        assert [info.size for info in app.inspector.stats()] == [2] * 3
        redis_page = visitor.open("/redis").text
        primaries = servers.primaries() if kind is ClusterSet else [servers.primary()]
        assert all(str(primary.port) in redis_page for primary in primaries)
        app.client.close()


def test_gos_tasks_and_schedules_in_a_browser(app, go, browse, visitor):
    go.enqueue("job", b"{}", task_id="first")
    go.schedule("@every 1h", "tidy")
    wait_for(app.inspector.schedules, "Go's scheduler")
    assert {"/task", "/schedule"} <= tour(visitor, Q)
    page = browse("schedules")
    expect(page.locator("tbody tr")).to_contain_text("@every 1h")
    page.goto("queue?queue=default")
    button(page, "Archive all").click()
    expect(page.locator("dialog")).to_contain_text("the 1 pending task")
    go.enqueue("job", b"{}", task_id="late")
    confirm(page, "Archive")
    expect(page.locator("#toast")).to_have_text("Archived 1 task in queue “default”.")
    assert [go.GetTaskInfo(Q, id).State for id in ("first", "late")] == ["archived", "pending"]


def proxy_to(upstream):
    """As nginx does by default, it puts the upstream's own name in the Host header."""

    async def proxy(scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        headers = {name: value for name, value in request.headers.items() if name != "host"}
        async with httpx.AsyncClient(trust_env=False) as http:
            answer = await http.request(
                request.method,
                f"{upstream}{request.url.path}?{request.url.query}",
                headers=headers | {"x-forwarded-proto": "https"},
                content=await request.body(),
            )
        await Response(answer.content, answer.status_code, answer.headers)(scope, receive, send)

    return proxy


@pytest.mark.parametrize("scripts", [True, False])
def test_behind_a_tls_proxy(app, client, browser, tmp_path, scripts):
    fill(client, 2)
    tls = certificate_for("IP:127.0.0.1", tmp_path)
    options = {"http_credentials": {"username": "me", "password": "secret"}, "ignore_https_errors": True}
    with (
        served(Dashboard(app, auth=Password("secret"))) as upstream,
        served(proxy_to(upstream), ssl_certfile=tls) as address,
        profile(browser, java_script_enabled=scripts, **options) as context,
    ):
        page, public = context.new_page(), address.replace("http:", "https:")
        page.goto(public)
        page.get_by_role("link", name="default", exact=True).click()
        button(page, "Delete all").click()
        expect(page.locator("#question")).to_contain_text("Delete the 2 pending tasks")
        button(page.locator("#question"), "Delete").press("Enter")
        expect(page.locator("#toast")).to_have_text("Deleted 2 tasks in queue “default”.")
        assert page.url.startswith(f"{public}/queue?")


@pytest.fixture
def admin(url, tmp_path):
    """The address of a Django site, on whichever Django is installed."""
    command = [sys.executable, Path(__file__).with_name("admin_site.py"), url, tmp_path / "site.db"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as site:
        try:
            yield site.stdout.readline().strip()
        finally:
            site.terminate()


def log_in(page, name):
    page.fill("[name=username]", name)
    page.fill("[name=password]", "secret")
    with page.expect_navigation():
        page.click("[type=submit]")


def test_in_djangos_admin_after_the_session_has_ended_and_without_permission(app, client, browser, admin):
    fill(client, 2)
    listing = f"{admin}/admin/soloq/dashboard/queue?queue=default"
    with profile(browser) as context:
        page, other_tab = context.new_page(), context.new_page()
        page.goto(listing)
        log_in(page, "operator")
        page.get_by_label("Select 000001").check()
        context.clear_cookies()
        button(page, "Archive selected").click()
        log_in(page, "operator")
        expect(page.locator("#toast")).to_contain_text("Nothing was done.")
        assert (page.url, app.inspector.count(Q, "pending")) == (listing, 2)
        button(page, "Archive selected").click()
        expect(page.locator("#toast")).to_have_text("Archived task “000001” in queue “default”.")

        page.locator(".live").click()
        for user, why in (
            ("viewer", "This dashboard is read-only."),
            ("clerk", "You are not allowed to do this."),
        ):
            context.clear_cookies()
            other_tab.goto(f"{admin}/admin/")
            log_in(other_tab, user)
            other_tab.wait_for_url("**/admin/")
            rested(page)
            button(page, "Pause").click()
            expect(page.locator("#toast")).to_have_text(f"Nothing was done. {why}")
    assert not app.inspector.queue_info(Q).paused
