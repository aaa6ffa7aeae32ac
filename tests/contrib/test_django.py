"""The backend for django.tasks, against Django itself."""

import asyncio
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest

from soloq import (
    DuplicateTaskError,
    HandlerNotFoundError,
    Limit,
    Task,
    TaskTimeoutError,
    Unique,
    UsageError,
    Worker,
)
from soloq.testing import isolated
from soloq.worker.lease_terms import types_with_permits

pytest.importorskip("django.tasks", reason="django.tasks needs Django 6")

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connection, transaction
from django.tasks import TaskResultStatus, default_task_backend, signals, task, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import override_settings
from django.utils import timezone

from soloq.contrib.django import enqueue_on_commit, get_app, with_options

BACKEND = "soloq.contrib.django.Backend"
SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}


@pytest.fixture(scope="module")
def tasks():
    if not settings.configured:
        settings.configure(
            TASKS={"default": {"BACKEND": BACKEND, "QUEUES": ["default", "mail"]}},
            INSTALLED_APPS=["soloq.contrib.django"],
            DATABASES={"default": SQLITE, "other": dict(SQLITE)},
        )
        # Otherwise the apps of all later tests in this process would get Django's outbox.
        with patch("soloq.app.scopes.for_every_app"):
            django.setup()
        for alias in settings.DATABASES:
            call_command("migrate", database=alias, verbosity=0)
    return import_module("tests.contrib.django_tasks")


@pytest.fixture
def q(tasks):
    with isolated(get_app()) as q:
        yield q


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [([1], {}), ([1, 5], {"third": 3}), ([1, 2, 3, 4, 5], {"marker": 0, "extra": {"b": [1]}})],
)
def test_a_result_goes_from_ready_to_successful_and_keeps_its_call(tasks, q, args, kwargs):
    result = tasks.echo.enqueue(*args, **kwargs)
    assert (result.status, result.attempts, result.started_at) == (TaskResultStatus.READY, 0, None)
    q.drain()
    result.refresh()
    assert (result.status, result.attempts, result.errors) == (TaskResultStatus.SUCCESSFUL, 1, [])
    expected = tasks.echo.call(*args, **kwargs)
    assert result.return_value == [*expected[:3], list(expected[3]), *expected[4:]]
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    fetched = tasks.echo.get_result(result.id)
    assert (fetched.args, fetched.kwargs, fetched.backend) == (args, kwargs, "default")


def test_the_async_interface(tasks, q):
    async def main():
        result = await tasks.double.aenqueue(21)
        await q.adrain()
        await result.arefresh()
        return result.return_value, (await tasks.double.aget_result(result.id)).task.queue_name

    assert asyncio.run(main()) == (42, "mail")


def test_run_after_defers_a_task(tasks, q):
    tasks.double.using(run_after=timezone.now() + timedelta(hours=1)).enqueue(1)
    assert q.drain() == 0
    q.advance(3601)
    assert q.drain() == 1


def test_a_task_that_raises_has_failed(tasks, q):
    result = tasks.fail_until.enqueue(2)
    q.drain(raises=False)
    result.refresh()
    assert result.status == TaskResultStatus.FAILED
    (error,) = result.errors
    assert error.exception_class is KeyError
    assert "attempt 1" in error.traceback


def test_retries_count_attempts_and_keep_each_error_and_signals_tell_of_them(tasks, q):
    heard = []

    def receiver(signal, task_result, **_):
        heard.append(task_result.status)

    for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
        signal.connect(receiver)
    result = with_options(max_retry=5)(tasks.fail_until).enqueue(3)
    while q.drain(raises=False):
        q.advance(3600)
    result.refresh()
    assert (result.return_value, result.attempts, len(result.errors)) == (result.id, 3, 2)
    assert heard == ["READY", "RUNNING", "RUNNING", "RUNNING", "SUCCESSFUL"]


def test_a_task_that_never_got_to_record_its_end_still_shows_why_it_failed(tasks, q):
    result = tasks.echo.enqueue(1)
    get_app().client.handle(result.id).cancel()
    result.refresh()
    assert (result.status, result.errors[0].traceback) == (TaskResultStatus.FAILED, "soloq: task cancelled")


def test_receivers_of_an_async_tasks_signals_may_be_async_or_use_the_database(tasks, q):
    heard = []

    def with_query(task_result, **_):
        connection.ensure_connection()
        heard.append(("def", task_result.status))

    async def awaiting(task_result, **_):
        heard.append(("async", task_result.status))

    for signal in signals.task_started, signals.task_finished:
        signal.connect(with_query)
        signal.connect(awaiting)
    tasks.double.enqueue(1)
    q.drain()
    assert heard == [(kind, status) for status in ("RUNNING", "SUCCESSFUL") for kind in ("def", "async")]


def test_timeouts_are_listed_as_errors_and_the_last_is_signalled(tasks, q):
    heard = []

    def receiver(task_result, **_):
        heard.append((task_result.status, type(sys.exception())))

    signals.task_finished.connect(receiver)
    result = with_options(timeout=0.05, max_retry=1)(tasks.hang).enqueue()
    for _ in range(2):
        Worker(get_app(), burst=True).run()
        q.advance(3600)
    result.refresh()
    assert heard == [("FAILED", TaskTimeoutError)]
    assert ["TaskTimeoutError" in error.traceback for error in result.errors] == [True, True]


def test_a_tasks_context_has_the_queue_that_it_was_sent_to(tasks, q):
    result = tasks.own_queue.using(queue_name="mail").enqueue()
    q.drain()
    result.refresh()
    assert result.return_value == "mail"


def test_a_django_task_runs_on_a_schedule(tasks, q):
    schedule = get_app().schedule("0 3 * * *", tasks.own_queue.using(queue_name="mail"))
    q.advance(86400, schedules=True)
    get_app().unschedule(schedule)
    (call,) = q.enqueued(tasks.own_queue)
    q.drain()
    result = tasks.own_queue.get_result(call.info.id)
    assert (result.return_value, result.enqueued_at) == ("mail", call.info.scheduled_for)


def test_a_float_that_json_cannot_hold_never_arrives_as_none(tasks, q):
    with pytest.raises(TypeError, match="do not fit"):
        tasks.is_unbounded.enqueue(float("nan"))
    result = tasks.is_unbounded.enqueue()
    q.drain()
    result.refresh()
    assert result.return_value is True


def test_the_test_kit_lists_the_calls_of_a_django_task(tasks, q):
    tasks.double.enqueue(1)
    tasks.reindex.enqueue(7)
    assert [call.arguments for call in q.enqueued(tasks.reindex)] == [{"user_id": 7, "reason": "edit"}]


def test_uniqueness_sees_through_the_spelling_of_a_call(tasks, q):
    first = tasks.reindex.enqueue(7)
    with pytest.raises(DuplicateTaskError):
        tasks.reindex.using(queue_name="default").enqueue(reason="edit", user_id=7)
    assert with_options(if_duplicate="return")(tasks.reindex).enqueue(7, "edit").id == first.id

    results = [tasks.sync.enqueue(7, version) for version in range(3)]
    assert q.drain() == 2
    results[0].refresh()
    assert results[0].return_value == 2


def test_bad_input_is_refused_with_nothing_stored(tasks, q):
    with pytest.raises(TypeError, match="do not fit"):
        tasks.double.enqueue(timezone.now())
    with pytest.raises(TypeError, match="missing"):
        tasks.double.enqueue()
    with pytest.raises(InvalidTask, match="priority"):
        tasks.double.using(priority=101)
    with pytest.raises(UsageError, match="Did you mean 'user_id'"):
        with_options(unique=Unique(by="userid"))(tasks.reindex)
    with pytest.raises(UsageError, match="queue_name"):
        with_options(queue="mail")
    with pytest.raises(TaskResultDoesNotExist):
        default_task_backend.get_result("unknown")
    assert q.enqueued() == []
    with pytest.raises(TaskResultMismatch):
        tasks.echo.get_result(tasks.double.enqueue(1).id)


def test_a_misspelt_setting_is_named(tasks):
    with override_settings(TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": {"ulr": "local"}}}):  # noqa: SIM117
        with pytest.raises(ImproperlyConfigured, match="Did you mean 'url'"):
            task_backends["default"]


@pytest.mark.parametrize("type", ["os.getcwd", "nowhere.task", "tests.contrib.django_tasks.reindex"])
def test_an_unknown_task_or_argument_is_put_back(q, type):
    handle = get_app().client.enqueue(Task.json(f"django:{type}", {"user_id": 1, "new": 1}))
    with pytest.raises(HandlerNotFoundError):
        q.drain()
    assert (handle.info().state, handle.info().retried) == ("retry", 0)


def test_enqueue_on_commit_follows_transactions_and_savepoints_and_drops_duplicates(tasks, q):
    with suppress(KeyError), transaction.atomic():
        enqueue_on_commit(tasks.reindex, 1)
        raise KeyError
    with transaction.atomic():
        enqueue_on_commit(tasks.reindex, 2)
        enqueue_on_commit(tasks.reindex, 2)
        with suppress(KeyError), transaction.atomic():
            enqueue_on_commit(tasks.reindex, 3)
            raise KeyError
        enqueue_on_commit(get_app().client, Task.json("raw", {"user_id": 4}))
        assert q.enqueued() == []
    with transaction.atomic("other"):
        enqueue_on_commit.using("other")(tasks.reindex, 5)
        enqueue_on_commit(tasks.reindex, 1)
    assert [call.arguments["user_id"] for call in q.enqueued()] == [2, 4, 1, 5]


def test_options_and_enqueue_on_commit_work_on_djangos_own_backends(tasks):
    with override_settings(TASKS={"default": {"BACKEND": "django.tasks.backends.dummy.DummyBackend"}}):
        with transaction.atomic():
            enqueue_on_commit(tasks.reindex, 1)
        assert [result.args for result in task_backends["default"].results] == [[1]]


DJANGO_TASKS = """
from django.db import connection
from django.tasks import task
from django.db.backends.signals import connection_created

opened = []
connection_created.connect(lambda **_: opened.append(1), weak=False)

@task
def use_database():
    Note.objects.count()
    return len(opened)

@task
async def count_notes():
    return await Note.objects.acount()
"""


@pytest.mark.long
def test_the_example_site_runs_under_manage_py_with_a_fresh_connection_for_each_task(tmp_path, url):
    site = shutil.copytree(Path(__file__).parents[2] / "examples" / "django_site", tmp_path / "site")
    with open(site / "notes" / "tasks.py", "a") as tasks_file:
        tasks_file.write(DJANGO_TASKS)
    with open(site / "mysite" / "settings.py", "a") as settings_file:
        settings_file.write(f"TASKS = {{'default': {{'BACKEND': {BACKEND!r}}}}}\n")

    def manage(*words):
        command = [sys.executable, site / "manage.py", *words]
        run = subprocess.run(command, cwd=tmp_path, env=os.environ | {"SOLOQ_URL": url}, capture_output=True)
        assert run.returncode == 0, run.stderr.decode()
        return (run.stderr if "worker" in words else run.stdout).decode()

    def shell(code):
        return manage(
            "shell", "-v0", "-c", f"from notes.tasks import *; from notes.editing import *; {code}"
        ).split()

    manage("migrate")
    ids = shell(
        "save_note(1, 'one'); save_note(1, 'one two three');"
        "print(*[t.enqueue().id for t in (use_database, use_database, count_notes)])"
    )
    assert "search" in manage("soloq", "stats")
    log = manage("soloq", "worker", "--burst", "-c", "1", "--settings", "mysite.settings")
    assert log.count("count_notes state=SUCCESSFUL") == 1
    words, first, second, notes = shell(
        f"results = map(count_notes.get_backend().get_result, {ids});"
        "print(Note.objects.get().words, *[result.return_value for result in results])"
    )
    assert (words, notes) == ("3", "1")
    assert int(second) > int(first)


def test_dicts_keep_their_order_and_their_keys_as_with_djangos_own_backend(tasks, q):
    ranking = {"z": {2: "b", 1: "a"}, "a": 0}
    result = tasks.echo.enqueue(ranking, z=1, a=2)
    q.drain()
    result.refresh()
    assert repr((result.args, result.kwargs)) == repr(([ranking], {"z": 1, "a": 2}))
    assert repr(result.return_value) == repr([ranking, 2, 3, [], True, {"z": 1, "a": 2}])


def test_a_deploy_that_adds_a_default_reopens_no_key_and_an_old_worker_runs_the_call(tasks, q):
    from soloq.contrib.django.calls import Signature

    def newer(user_id, reason="edit", force=False): ...

    newer.__module__, newer.__qualname__ = tasks.__name__, "reindex"
    options = Task("t", unique=True, retention=60).options
    handle = get_app().client.enqueue(Signature(newer, False).task([{"z": 1.0, "a": 2}], {}, options))
    with pytest.raises(DuplicateTaskError):
        tasks.reindex.enqueue({"a": 2, "z": 1})
    q.drain()
    assert tasks.reindex.get_result(handle.id).return_value == "edit"


def test_workers_apply_a_django_tasks_limit_and_retry_delay(tasks, q):
    for account in 1, 1, 2:
        tasks.rationed.enqueue(account)
    assert q.drain(raises=False) == 2
    retries = get_app().inspector.iter_tasks("default", "retry")
    waits = [(info.next_process_at - info.last_failed_at).total_seconds() for info in retries if info.retried]
    assert waits == [pytest.approx(7000, abs=2)] * 2


def test_a_workers_option_is_refused_for_one_call_and_checked_at_the_definition(tasks, q):
    with pytest.raises(UsageError, match="put it on the definition"):
        with_options(retry_delay=1)(tasks.rationed).enqueue(1)
    with pytest.raises(UsageError, match="Did you mean 'user_id'"):
        with_options(limit=Limit("typo", concurrent=1, by="userid"))(tasks.reindex)
    with_options(delay=5)(tasks.rationed.using(priority=3)).enqueue(1)
    assert len(q.enqueued()) == 1


@pytest.mark.skipif(django.VERSION < (6, 1), reason="@task takes further keywords from Django 6.1")
def test_the_task_decorator_takes_soloqs_options(tasks, q, monkeypatch):
    options = {"unique": True, "max_retry": 2, "retry_delay": 500, "limit": Limit("one", concurrent=1)}
    monkeypatch.setattr(tasks, "plain", task(queue_name="mail", **options)(tasks.plain))
    result = pickle.loads(pickle.dumps(tasks.plain)).enqueue()
    with pytest.raises(DuplicateTaskError):
        tasks.plain.enqueue()
    q.drain(raises=False)
    info = get_app().client.handle(result.id, "mail").info()
    assert info.max_retry == 2
    assert (info.next_process_at - info.last_failed_at).total_seconds() == pytest.approx(500, abs=2)
    with pytest.raises(UsageError, match="Did you mean 'max_retry'"):
        task(max_retries=2)(tasks.plain.func)


def test_a_worker_knows_from_its_start_which_django_tasks_hold_permits(tasks):
    assert "django:tests.contrib.django_tasks.alone" in types_with_permits(get_app())
