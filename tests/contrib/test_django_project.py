"""A whole Django project on PostgreSQL and SQLite, on whichever Django is installed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import django
import pytest

from tests.features.outbox.producer import POINTS
from tests.support import audit
from tests.support.postgres import postgres  # noqa: F401
from tests.support.servers import RedisServer, free_port, wait_for

ROOT = Path(__file__).parents[2]
SITE = ROOT / "examples" / "django_site"
PROJECT = Path(__file__).with_name("django_project")


class Project:
    def __init__(self, runner, environment, server):
        self._runner, self.environment, self.server = runner, environment, server

    def status_of(self, *scenario):
        print(json.dumps(scenario), file=self._runner.stdin, flush=True)
        return int(self._runner.stdout.readline())

    def run(self, *scenario):
        assert self.status_of(*scenario) == 0, "the traceback is in the captured stderr"

    def start(self, *words):
        command = [sys.executable, SITE / "manage.py", *words]
        return subprocess.Popen(command, env=self.environment, stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def running_project(postgres, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("django")
    with RedisServer(folder) as server:
        environment = os.environ | {
            "DJANGO_SETTINGS_MODULE": "project_settings",
            "PYTHONPATH": os.pathsep.join(
                map(str, [PROJECT, SITE, ROOT, os.environ.get("PYTHONPATH", ROOT)])
            ),
            "SOLOQ_URL": server.url,
            "PGHOST": str(postgres.dir),
            "PGDATABASE": postgres.new_database(),
            "POOLED": postgres.new_database(),
            "LITE": str(folder / "lite.db"),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, PROJECT / "runner.py"], env=environment, **pipes) as runner:
            project = Project(runner, environment, server)
            project.run("migrate", "default", "pooled")
            project.run("before_the_migration")
            yield project


@pytest.fixture
def project(running_project):
    with running_project.server.client() as redis:
        redis.flushall()
        running_project.run("reset")
        yield running_project
        assert audit.problems(redis) == []


@pytest.mark.parametrize(
    "scenario",
    [
        "settings_are_checked",
        "transactions default",
        "transactions lite",
        "manual_transactions",
        "in_a_tenants_schema",
        "after_a_router_refused_the_migration",
        "a_callback_that_raises_loses_no_task",
        "a_transaction_that_the_server_aborted_sends_nothing",
        "an_async_view_has_its_own_form",
        "rows_of_format_1_name_no_alias",
        "a_relay_fails_no_transaction_of_sqlite",
        "a_worker_relays_each_database",
        "an_app_of_the_projects_own_has_an_outbox",
        "in_a_test_case",
        "schedules_follow_time_zone",
        "user_code_returns_its_connections get_app",
        "user_code_returns_its_connections own_app",
        "a_connection_that_the_server_closed_fails_one_task_at_most",
        "the_project_can_be_dumped",
        "common_mistakes_are_explained",
        "the_dashboard_needs_a_login_and_a_permission",
        "the_admin_lists_unsent_rows",
        "django_tasks_go_through_the_outbox" if django.VERSION >= (6,) else "django_tasks_are_missing",
    ],
)
def test_scenario(project, scenario):
    project.run(*scenario.split())


@pytest.mark.parametrize("alias", ["default", "lite"])
def test_a_producer_that_is_killed_at_each_point(project, alias):
    for step, point in enumerate(POINTS):
        assert project.status_of("produce_and_die", alias, step, point) == -signal.SIGKILL
    project.run("run_and_expect", ["a1", "a2", "a3", "a4"])


def test_manage_py_exports_the_age_while_redis_is_stopped_and_its_worker_catches_up(project):
    project.server.stop()
    try:
        project.run("commit_while_redis_is_down")
        with project.start(
            "soloq", "metrics", "--port", "0", "--url", f"{project.server.url}?timeout=0.05"
        ) as metrics:
            try:
                page = urlopen(metrics.stdout.readline().split()[-1]).read().decode()
            finally:
                metrics.terminate()
    finally:
        project.server.start()
    samples = dict(line.split() for line in page.splitlines() if not line.startswith("#"))
    assert float(samples['soloq_outbox_oldest_unsent_age_seconds{database="default"}']) > 0
    assert samples["soloq_store_up"] == "0.0"
    project.run("run_and_expect", ["a1"])


def test_manage_py_finds_the_example_sites_tasks(project):
    project.run("save_a_note")
    with project.start("soloq", "worker", "--burst") as worker:
        assert worker.wait() == 0
    project.run("the_note_is_counted")


@pytest.mark.long
def test_the_dashboard_in_a_browser_under_wsgi(project):
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("SOLOQ_REQUIRE_TOOLS") == "1" else pytest.skip)("no Chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    from tests.web.browsing import QUIET

    port, complaints = free_port(), []
    with ThreadPoolExecutor(1) as thread, project.server.client() as redis, sync_playwright() as playwright:
        served = thread.submit(project.run, "serve_under_wsgi", port)
        try:
            page = playwright.chromium.launch(executable_path=program, args=QUIET.split()).new_page()
            wait_for(lambda: redis.getdel("serving"), "the site")
            page.goto(f"http://127.0.0.1:{port}/admin/")
            page.fill("[name=username]", "admin")
            page.fill("[name=password]", "secret")
            page.click("[type=submit]")
            page.wait_for_url("**/admin/")
            page.on("pageerror", complaints.append)
            page.get_by_role("link", name="Dashboard", exact=True).click()
            page.get_by_role("link", name="default", exact=True).first.click()
            page.get_by_role("button", name="Pause").first.click()
            expect(page.locator("#toast")).to_contain_text("Paused queue")
            page.context.clear_cookies()
            page.evaluate("refresh()")
            expect(page.locator("#banner")).to_contain_text("You are logged out")
        finally:
            redis.set("browser done", 1)
        served.result()
        assert redis.exists("asynq:{default}:paused")
    assert complaints == []
