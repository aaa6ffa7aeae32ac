"""What tests/contrib/test_django_project.py runs inside the project, each in a process of its own."""

import asyncio
import atexit
import io
import re
import threading
import time
import unittest
from contextlib import suppress
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.auth.models import Permission, User
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core import checks
from django.core.exceptions import SynchronousOnlyOperation
from django.core.management import call_command
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application
from django.db import DatabaseError, connection, connections, transaction
from django.test import AsyncClient, Client, TestCase, override_settings
from django.utils.translation import gettext_lazy
from notes.editing import save_note
from notes.models import Note
from notes.tasks import delete_empty_notes

import soloq
from soloq import App, Schedule, Task, Unique
from soloq.contrib.django import aenqueue_on_commit, enqueue_on_commit, get_app, outbox_status
from soloq.contrib.django.models import OutboxRow
from soloq.contrib.django.outbox import DjangoTable, outbox_for
from soloq.features.outbox.declaration import Outbox
from soloq.features.outbox.service import relay
from soloq.testing import isolated
from tests.features.outbox.producer import die_at
from tests.support.servers import wait_for
from tests.support.workers import burst, serving

app = get_app()
DASHBOARD = "/admin/soloq/dashboard/"


@app.task(unique=Unique.serial(by="key"))
def record(key: str, step: int) -> None:
    Note.objects.create(text=f"{key}{step}")


def recorded():
    return list(Note.objects.order_by("id").values_list("text", flat=True))


def stranded():
    return patch.object(Outbox, "send_committed", lambda *_: {})


def migrate(*aliases):
    for alias in aliases:
        call_command("migrate", *([] if alias == "default" else ["soloq"]), database=alias, verbosity=0)
    call_command("makemigrations", "--check", "--dry-run", verbosity=0)


def reset():
    Note.objects.all().delete()
    User.objects.all().delete()


def before_the_migration():
    with pytest.raises(soloq.UsageError, match=r"Run `manage\.py migrate soloq --database lite`"):
        enqueue_on_commit.using("lite")(record, "a", 1)
    migrate("lite")
    enqueue_on_commit.using("lite")(record, "a", 2)
    run_and_expect(["a2"])


def after_a_router_refused_the_migration():
    with connections["lite"].cursor() as cursor:
        cursor.execute("drop table soloq_outbox")
    with pytest.raises(soloq.UsageError) as raised:
        enqueue_on_commit.using("lite")(record, "a", 1)
    for command in reversed(re.findall(r"`manage\.py (.*?)`", str(raised.value))):
        call_command(*command.split(), verbosity=0)
    enqueue_on_commit.using("lite")(record, "a", 2)
    run_and_expect(["a2"])


def in_a_tenants_schema():
    """As under django-tenants, whose router and list of tables follow the connection's schema."""

    class SharedOnly:
        def allow_migrate(self, db, app_label, **_):
            return not hasattr(connections[db], "tenant")

    connection.tenant, connection.introspection.table_names = "tenant", list
    connection.cursor().execute("create schema tenant; set search_path to tenant, public")
    with override_settings(DATABASE_ROUTERS=[SharedOnly()]):
        with stranded():
            enqueue_on_commit(record, "a", 1)
        assert outbox_status(app)[0][:2] == ("default", 1)
        run_and_expect(["a1"])


def manual_transactions():
    transaction.set_autocommit(False)
    for step, end in enumerate([transaction.rollback, transaction.commit]):
        enqueue_on_commit(record, "a", step)
        end()
    transaction.set_autocommit(True)
    run_and_expect(["a1"])


def settings_are_checked():
    class NoSoloq:
        def allow_migrate(self, db, app_label, **_):
            return app_label != "soloq"

    assert checks.run_checks() == []
    with override_settings(DATABASE_ROUTERS=[NoSoloq()]):
        assert checks.run_checks() == []
        with pytest.raises(soloq.UsageError, match="Let DATABASE_ROUTERS allow"):
            enqueue_on_commit(record, "a", 1)
    with patch.dict(connections["lite"].settings_dict, OPTIONS={}):
        (error,) = checks.run_checks()
        assert error.id == "soloq.E002" and '{"transaction_mode": "IMMEDIATE"}' in error.hint
    with override_settings(TENANT_APPS=["soloq.contrib.django"]):
        assert [error.id for error in checks.run_checks()] == ["soloq.E003"]
    with override_settings(SOLOQ={"ulr": "local"}):
        (error,) = checks.run_checks()
        assert error.id == "soloq.E001" and "Did you mean 'url'" in error.msg


def produce_and_die(alias, step, point):
    die_at(point)
    with transaction.atomic(alias):
        enqueue_on_commit.using(alias)(record, "a", step)
    if point == "after expiring the marker":
        # A relay alone. A worker would take a running task with it.
        relay(outbox_for(app.client), DjangoTable(alias))


def run_and_expect(expected):
    burst(app)
    assert recorded() == expected
    assert [OutboxRow.objects.using(alias).count() for alias in connections] == [0, 0, 0]


def transactions(alias):
    enqueue = enqueue_on_commit.using(alias)
    with suppress(KeyError), transaction.atomic(alias):
        enqueue(record, "a", 0)
        raise KeyError
    with stranded(), transaction.atomic(alias):
        enqueue(record, "a", 1)
    with transaction.atomic(alias):
        with suppress(KeyError), transaction.atomic(alias):
            enqueue(record, "a", 0)
            raise KeyError
        enqueue(record, "a", 2)
        with suppress(KeyError), transaction.atomic(alias):
            enqueue(record, "a", 0)
            raise KeyError
        enqueue(record, "a", 3)
        transaction.on_commit(lambda: enqueue(record, "a", 4), alias)
        assert app.inspector.queues() == []
    enqueue(record, "a", 5)
    assert app.inspector.queue_info("default").size == 5
    run_and_expect(["a1", "a2", "a3", "a4", "a5"])


def a_callback_that_raises_loses_no_task():
    with suppress(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        enqueue_on_commit(record, "a", 1)
    run_and_expect(["a1"])


def a_transaction_that_the_server_aborted_sends_nothing():
    with transaction.atomic(), connection.cursor() as cursor:
        enqueue_on_commit(record, "a", 1)
        with suppress(DatabaseError):
            cursor.execute("select 1 / 0")
    run_and_expect([])


def an_async_view_has_its_own_form():
    async def view():
        with pytest.raises(SynchronousOnlyOperation, match="await aenqueue_on_commit"):
            enqueue_on_commit(record, "a", 0)
        await aenqueue_on_commit(record, "a", step=1)
        with stranded():
            await aenqueue_on_commit.using("lite")(record, "a", 2)

    asyncio.run(view())
    assert app.inspector.queue_info("default").size == 1
    run_and_expect(["a1", "a2"])


def rows_of_format_1_name_no_alias():
    for alias in connections:
        with stranded():
            enqueue_on_commit.using(alias)(record, "a", 1)
        assert OutboxRow.objects.using(alias).update(destination="default:asynq") == 1
    run_and_expect(["a1"] * 3)


def a_relay_fails_no_transaction_of_sqlite():
    rows = OutboxRow.objects.using("lite")
    with patch("soloq.features.outbox.service.POLL_EVERY", 0.001), serving(app):
        for step in range(100):
            with transaction.atomic("lite"):
                rows.count()
                enqueue_on_commit.using("lite")(record.using(queue="idle"), "a", step)
        wait_for(lambda: not rows.exists(), "the relay")
    assert app.inspector.queue_info("idle").size == 100


def commit_while_redis_is_down():
    later = []
    with transaction.atomic():
        enqueue_on_commit(record, "a", 1)
        enqueue_on_commit(record.using(delay=1000), "b", 1)
        transaction.on_commit(lambda: later.append(time.time()))
        before_commit = time.time()
    assert all(before_commit <= row.committed_at <= later[0] for row in OutboxRow.objects.all())
    assert outbox_status(app)[0][:2] == ("default", 2)


def a_worker_relays_each_database():
    with serving(app):
        with stranded():
            for alias in connections:
                enqueue_on_commit.using(alias)(record, alias, 1)
        wait_for(lambda: len(recorded()) == 3, "the relays")
    run_and_expect(recorded())


def in_a_test_case():
    class Case(TestCase):
        def test(self):
            with isolated(app) as q:
                enqueue_on_commit(record, "uncaptured", 1)
                with self.captureOnCommitCallbacks(execute=True):
                    enqueue_on_commit(record, "a", 1)
                assert (q.drain(), recorded()) == (1, ["a1"])

        async def test_async(self):
            with isolated(app) as q:
                await Note.objects.acreate(text="")
                await delete_empty_notes.aenqueue()
                assert (await q.adrain(), await Note.objects.acount()) == (1, 0)

    result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Case))
    # The test kit's server stops at exit, which a forked scenario skips.
    atexit._run_exitfuncs()
    assert result.wasSuccessful() and result.testsRun == 2


def schedules_follow_time_zone():
    schedule = app.schedule("0 3 * * *", record.task("a", 1))
    (tick,) = schedule.upcoming(1, after=datetime(2027, 1, 1, tzinfo=UTC))
    assert tick == datetime(2027, 1, 1, 2, tzinfo=UTC)


def user_code_returns_its_connections(which):
    """Twelve calls of each kind share a pool of four."""
    own = app if which == "get_app" else App(settings.SOLOQ["url"])
    calls = []

    def query(kind):
        OutboxRow.objects.using("pooled").count()
        calls.append(kind)

    async def aquery(kind):
        await OutboxRow.objects.using("pooled").acount()
        calls.append(kind)

    @own.task(max_retry=0)
    def fails() -> None:
        query("task")
        raise KeyError

    @own.task
    async def awaits() -> None:
        await asyncio.to_thread(query, "to_thread")
        await sync_to_async(query, thread_sensitive=False)("sync_to_async")
        await aquery("async task")

    async def async_hook(task, error):
        await asyncio.to_thread(query, "hook's to_thread")
        await aquery("async on_archive")

    def provider():
        query("provider")
        yield Schedule("0 0 1 1 *", Task("never"))

    def aggregate(group, tasks):
        query("aggregator")
        return awaits.task()

    own.on_error(lambda task, error: query("on_error"))
    own.on_archive(lambda task, error: query("on_archive"))
    own.on_archive(async_hook)
    own.schedule_provider(every=0.01)(provider)
    own.aggregator(max_size=1)(aggregate)
    for _ in range(12):
        fails.enqueue()
        own.client.enqueue(Task("member"), group="g")
    kinds = "task", "async task", "on_error", "on_archive", "async on_archive", "provider", "aggregator"
    kinds += "to_thread", "sync_to_async", "hook's to_thread"
    with serving(own, concurrency=12):
        wait_for(lambda: all(calls.count(kind) >= 12 for kind in kinds), "every call", timeout=15)
    stats = connections["pooled"].pool.get_stats()
    assert stats["pool_available"] == stats["pool_size"] and not stats.get("requests_errors")


def a_connection_that_the_server_closed_fails_one_task_at_most():
    own = App(settings.SOLOQ["url"])

    @own.task(max_retry=0)
    def query(cut: bool) -> None:
        with connection.cursor() as cursor:
            cursor.execute("select pg_terminate_backend(pg_backend_pid())" if cut else "select 1")

    for cut in True, False, False:
        query.enqueue(cut)
    burst(own, concurrency=1)
    assert own.inspector.queue_info("default").archived == 1

    @own.task(max_retry=0)
    async def on_a_thread(cut: bool) -> None:
        await asyncio.to_thread(query, cut)

    for cut in True, False, False, False:
        on_a_thread.enqueue(cut)
    burst(own, concurrency=1)
    assert own.inspector.queue_info("default").archived == 2


def the_project_can_be_dumped():
    Note.objects.create(text="kept")
    for options in (), ("--all",):
        call_command("dumpdata", *options, stdout=(dump := io.StringIO()))
        assert '"kept"' in dump.getvalue()


def common_mistakes_are_explained():
    for target in record.task("a", 1), record.enqueue, record.using(delay=1).enqueue:
        with pytest.raises(soloq.UsageError, match="the task function itself"):
            enqueue_on_commit(target)
    with pytest.raises(soloq.PayloadError, match=r"pass str\(\) of it"):
        enqueue_on_commit(record, gettext_lazy("a"), 1)


def an_app_of_the_projects_own_has_an_outbox():
    own = App(settings.SOLOQ["url"])
    own.task(name="own")(record.function)
    with stranded():
        enqueue_on_commit(own.client, Task.json("own", {"key": "a", "step": 1}))
    burst(own)
    run_and_expect(["a1"])


def staff(*permissions, is_staff=True):
    user = User.objects.create_user(f"user{User.objects.count()}", password="secret", is_staff=is_staff)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client = Client(enforce_csrf_checks=True)
    client.force_login(user)
    return client


def the_dashboard_needs_a_login_and_a_permission():
    record.enqueue("a", 1)
    pause = DASHBOARD + "act/queue?queue=default&do=pause"
    own_page = {"origin": "http://testserver"}
    for client in Client(), staff("change_dashboard", is_staff=False):
        assert client.get(DASHBOARD).url.startswith("/admin/login/")
        assert client.post(pause, headers=own_page).url.startswith("/admin/login/")
    assert staff().get(DASHBOARD + "api/queues").status_code == 403

    viewer, operator = staff("view_dashboard"), staff("change_dashboard")
    assert f'href="{DASHBOARD}"' in viewer.get("/admin/").text
    page = viewer.get(DASHBOARD).text
    assert "Read-only" in page
    assert '<a href="/admin/">← Admin</a>' in page
    assert viewer.get(re.search(r'href="([^"]*theme.css[^"]*)"', page)[1])["content-type"].startswith(
        "text/css"
    )
    assert viewer.post(pause, headers=own_page).status_code == 403
    for foreign in {}, {"origin": "http://elsewhere.test"}, own_page | {"sec-fetch-site": "same-site"}:
        assert operator.post(pause, headers=foreign).status_code == 403
    assert not app.inspector.queue_info("default").paused
    assert operator.post(pause, headers=own_page)["location"].startswith(DASHBOARD)
    assert app.inspector.queue_info("default").paused

    under_asgi = AsyncClient()
    under_asgi.cookies = operator.cookies
    assert "paused" in asyncio.run(under_asgi.get(DASHBOARD + "queue?queue=default")).text.lower()


def the_admin_lists_unsent_rows():
    with stranded():
        enqueue_on_commit(record, "a", 1)
    OutboxRow.objects.update(entry=b"junk")
    burst(app)
    client, row = staff("view_outboxrow"), OutboxRow.objects.get()
    for page in "/admin/soloq/outboxrow/", f"/admin/soloq/outboxrow/{row.id}/change/":
        assert "the row cannot be read" in client.get(page).text
    row.delete()


def serve_under_wsgi(port):
    record.enqueue("a", 1)
    User.objects.create_superuser("admin", password="secret")
    server = ThreadedWSGIServer(("127.0.0.1", port), WSGIRequestHandler)
    server.set_app(StaticFilesHandler(get_wsgi_application()))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    app.client.store.run(app.client.store.command("SET", "serving", 1))
    wait_for(
        lambda: app.client.store.run(app.client.store.command("GETDEL", "browser done")), "the browser", 60
    )


def django_tasks_go_through_the_outbox():
    from django.tasks import signals

    heard = []
    signals.task_enqueued.connect(lambda task_result, **_: heard.append(task_result.id), weak=False)
    with override_settings(TASKS={"default": {"BACKEND": "soloq.contrib.django.Backend", "QUEUES": []}}):
        from tests.contrib.django_tasks import echo, reindex

        with transaction.atomic():
            # A relay gets to the rows first.
            transaction.on_commit(lambda: burst(app))
            for user in 1, 1, 2:
                enqueue_on_commit(reindex, user)
        with stranded():
            enqueue_on_commit(reindex, 3)
        burst(app)
        assert [reindex.get_result(id).args for id in heard] == [[1], [2]]
        assert app.inspector.queue_info("default").completed == 3

        heard.clear()
        with stranded():
            enqueue_on_commit(echo, 4)
        burst(app)
        assert [echo.get_result(id).args for id in heard] == [[4]]


def django_tasks_are_missing():
    with pytest.raises(ImportError, match=r"use @get_app\(\).task"):
        soloq.contrib.django.with_options  # noqa: B018


def save_a_note():
    with stranded():
        save_note(1, "one")
        save_note(1, "one two three")


def the_note_is_counted():
    assert Note.objects.get().words == 3
