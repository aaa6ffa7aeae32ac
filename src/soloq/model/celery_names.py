"""What to write in place of Celery's names. Each is refused with an error that gives ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from soloq.errors import UsageError

T = TypeVar("T", bound=type)
F = TypeVar("F", bound=Callable[..., Any])


def _hints(by_names: Mapping[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in by_names.items() for name in names.split()}


OPTIONS = _hints(
    {
        "countdown": "Use delay=.",
        "eta": "Use at=.",
        "expires": "Use deadline=, with a datetime. It also stops a task that is still running then.",
        "time_limit": "Use timeout=.",
        "soft_time_limit": "Use timeout=. An async task is cancelled; a def task checks current().cancelled.",
        "bind": "A handler reads its task from soloq.current().",
        "max_retries": "Did you mean 'max_retry'?",
        "retry_kwargs": "Use max_retry= and retry_delay=.",
        "autoretry_for": "Use retry_on=. Without it, every exception is retried.",
        "dont_autoretry_for throws": "Use retry_on= with a function of the error, or raise SkipRetry.",
        "default_retry_delay": "Use retry_delay=.",
        "retry_backoff retry_backoff_max retry_jitter": (
            "Retries back off with jitter by default. To change that, give retry_delay= a function."
        ),
        "rate_limit": 'Use limit=Limit("name", rate=10, per=60), which holds across all workers.',
        "acks_late reject_on_worker_lost acks_on_failure_or_timeout": (
            "Drop it: a task is always settled after it ends, and runs again if its worker dies."
        ),
        "ignore_result result_expires store_errors_even_if_ignored": (
            "A result is kept only with retention=, for that long."
        ),
        "track_started": "Drop it: a running task's state is always 'active'.",
        "serializer compression pydantic typing": (
            "Drop it: arguments are JSON, checked against the function's annotations."
        ),
        "routing_key exchange": "Use queue=.",
        "base": "Use @app.middleware, @app.on_error and @app.on_archive. For QueueOnce, use unique=True.",
        "once": "Use unique=True, or unique=Unique(by=...).",
        "link": "Use an @app.workflow, as in `await b.run(await a.run(x))`.",
        "link_error": "Use @app.on_error or @app.on_archive, or catch TaskFailedError in a workflow.",
        "on_failure on_retry": "Use @app.on_error or @app.on_archive.",
        "retry retry_policy": "Drop it: an enqueue is sent again until the app's redis_timeout= has passed.",
        "args kwargs": "Give arguments to enqueue: f.using(delay=10).enqueue(*args, **kwargs).",
    }
)
TASK_ATTRIBUTES = _hints(
    {
        "delay": "Use .enqueue(...), or await .aenqueue(...).",
        "apply_async": "Use .using(delay=..., queue=...).enqueue(...).",
        "delay_on_commit apply_async_on_commit": (
            "Use enqueue_on_commit, from soloq.contrib.django or soloq.contrib.sqlalchemy."
        ),
        "s si signature subtask": (
            "Use .task(...), which makes a Task to enqueue or schedule. For a chain, a group or a chord, "
            "await .run(...) in an @app.workflow."
        ),
        "apply": "Call the function itself. To test it through a queue, use soloq.testing.",
        "map starmap chunks": "Use app.client.enqueue_many(f.task(item) for item in items).",
        "retry": "Raise the error, and the task is retried. To wait without failing, raise Snooze(delay).",
        "request": "Use soloq.current().",
        "update_state": "Use soloq.current().progress(done, total).",
        "AsyncResult": "Use .handle(task_id).",
    }
)
HANDLE_ATTRIBUTES = _hints(
    {
        "get": "Use .result(timeout=...). The task needs retention=.",
        "ready successful failed state status": "Use .info().state.",
        "traceback": "Use .info().traceback.",
        "revoke": "Use .cancel().",
        "forget": "Use app.inspector.delete_task(queue, id).",
        "task_id": "Use .id.",
    }
)
APP_ATTRIBUTES = _hints(
    {
        "autodiscover_tasks": 'Use app.discover("package"). In Django, tasks.py modules are found for you.',
        "conf config_from_object config_from_envvar": "Give settings to App(url, defaults={...}, tz=...).",
        "send_task signature": "Use app.client.enqueue(Task.json(type, value)).",
        "add_periodic_task on_after_configure on_after_finalize": 'Use app.schedule("0 3 * * *", task).',
        "control": "Use app.inspector.",
        "AsyncResult": "Use f.handle(task_id), or app.client.handle(task_id).",
        "worker_main start": "Use soloq.Worker(app).run(), or the command `soloq worker`.",
    }
)
APP_KEYWORDS = _hints(
    {
        "broker broker_url": "Use App(url), with no name before the URL.",
        "backend result_backend": "Drop it: results are kept in the same Redis, for tasks with retention=.",
        "include imports": 'Import those modules, or use app.discover("package").',
        "timezone": "Use tz=.",
    }
)
IMPORTS = _hints(
    {
        "Celery": "Use soloq.App.",
        "shared_task": "Import your App, and use @app.task.",
        "current_task": "Use soloq.current().",
        "chain chord group": "Use an @app.workflow, which awaits f.run(...) and flow.all(...).",
        "crontab": 'Give app.schedule a cron string, such as "0 3 * * *".',
    }
)
WORKER_FLAGS = _hints(
    {
        "-A --app": "Name the app after the command: soloq worker package.module:app.",
        "-b --broker": "Use --url.",
        "--result-backend": "Drop it: results are kept in the same Redis.",
        "-Q --queues": "Use --queue, once for each queue: -q mail -q reports.",
        "-X --exclude-queues": "Name the queues to serve with --queue.",
        "-l --loglevel": "Use --log-level.",
        "-f --logfile": "Logs go to standard error: redirect it, or set up logging in the app.",
        "-P --pool": (
            "def tasks run on threads and async tasks on an event loop. For prefork, use "
            "--processes N --concurrency 1; for solo, --main-thread."
        ),
        "-B --beat -s --schedule -S --scheduler": "Drop it: every worker runs the app's schedules.",
        "--max-tasks-per-child": "Use --max-tasks-per-process.",
        "--max-memory-per-child": "Use --max-memory-per-process, with a unit, as in 500MB.",
        "--autoscale": "Use a fixed --processes, and scale workers on the figures of `soloq metrics`.",
        "--time-limit --soft-time-limit": 'Use timeout= on a task, or App(defaults={"timeout": ...}).',
        "--prefetch-multiplier --disable-prefetch -O --optimization": "Drop it: nothing is prefetched.",
        "-E --events --task-events": "Drop it: `soloq web` and `soloq metrics` need no events.",
        "-n --hostname": "Drop it: a worker is listed by its host and process id.",
        "--without-gossip --without-mingle --without-heartbeat --heartbeat-interval --statedb": (
            "Drop it: workers share state only through Redis."
        ),
        "-D --detach --pidfile --uid --gid --umask --workdir": "Leave that to systemd or your container.",
        "-I --include": 'Import those modules from the app\'s, or use app.discover("package").',
        "--purge --discard": "Use `soloq task deleteall` first.",
    }
)
COMMANDS = _hints(
    {
        "beat": "Every `soloq worker` runs the app's schedules.",
        "flower": "Use `soloq web`.",
        "events": "Use `soloq dash`.",
        "status inspect": "Use `soloq server list`, `soloq stats` or `soloq task list`.",
        "control": "Use `soloq queue pause` or `soloq task cancel`.",
        "purge": "Use `soloq task deleteall`.",
        "call": "Use `soloq task enqueue`.",
        "result": "Use `soloq task inspect`.",
        "multi": "Use `soloq worker --processes N`.",
    }
)


class _MissingAttribute:
    """Not `__getattr__`, which would slow every other lookup on the class and blind type checkers."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError(self._message, name="")  # An empty name keeps Python's own guess away.


def explaining_attributes(noun: str, hints: Mapping[str, str]) -> Callable[[T], T]:
    """Makes each of these attributes that a class lacks raise an AttributeError with its hint."""

    def decorate(cls: T) -> T:
        missing = hints.keys() - set(dir(cls))
        for name in missing:
            setattr(cls, name, _MissingAttribute(f"{noun} has no .{name}, which is Celery's. {hints[name]}"))

        def listed(self: object) -> list[str]:
            return [name for name in object.__dir__(self) if name not in missing]

        cls.__dir__ = listed  # type: ignore[method-assign,assignment]
        return cls

    return decorate


def explaining_keywords(hints: Mapping[str, str]) -> Callable[[F], F]:
    """Makes a function refuse each of these keywords with its hint."""

    def decorate(function: F) -> F:
        @wraps(function)
        def checking(*args: Any, **keywords: Any) -> Any:
            for name in keywords:
                if name in hints:
                    raise UsageError(f"unknown option {name!r}. {hints[name]}")
            return function(*args, **keywords)

        return cast(F, checking)

    return decorate
