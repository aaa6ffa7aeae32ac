"""Looking at and acting on a million tasks: the inspector, the command line and the dashboard."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import ceil
from statistics import median
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import soloq
from benchmarks.environments import BenchError
from benchmarks.lab import Lab
from benchmarks.rows import Measurement, Readings, Row, Under
from tests.support.servers import free_port, wait_for

QUEUE, GROUP, PAGE_SIZE = "default", "g0", 30
STATES = ("scheduled", "pending", "active", "retry", "archived", "completed", "aggregating")
PLACES = {"first": 0, "middle": 0.5, "last": 1}


def row(name: str, label: str, limit: float = 0) -> Row:
    return Row(f"operations.{name}", label, "ms", (Under(limit),) if limit else ())


STATS = row("stats", "Stats of all 100 queues", 50)
QUEUE_INFO = row("queue-info", "One queue's figures, with its memory", 50)
LISTINGS = {
    (state, place): row(f"list-{state}-{place}", f"The {place} page of {state} tasks", 50)
    for state in STATES
    for place in PLACES
}
BY_TYPE = row("list-by-type", "A page of pending tasks of a type that none has", 50)
KEYS = row("list-keys", "A page of held keys", 50)
COMMANDS = {
    row(f"cli-{name}", f"`soloq {command}`"): command.split()
    for name, command in {
        "stats": "stats",
        "queue-list": "queue list",
        "queue-inspect": f"queue inspect {QUEUE}",
        "task-list": "task list --state pending",
        "unique-list": "unique list --queue q0",
        "group-list": "group list",
        "server-list": "server list",
        "cron-list": "cron list",
    }.items()
}
ADDRESSES = {
    "overview": "",
    "history": "?days=90",
    "queue": "queue?queue=default&page={middle}",
    "filter": "queue?queue=default&type=absent",
    "task": "task?queue=default&id={task}",
    "find": "find?id={task}",
    "timed-locks": "unique?kind=timed",
    "key": "key?queue=q0&name={key}",
    "schedule": "schedule?id={schedule}",
} | {name: name for name in ("charts", "groups", "unique", "servers", "schedules", "redis")}
PAGES = {row(f"web-{name}", f"Dashboard: `/{path}`", 100): path for name, path in ADDRESSES.items()}
COLD = row("web-cold", "Dashboard: the slowest first request for any of these", 100)
RUN_ALL = row("hold-run", "Redis held by running all scheduled tasks", 20)
ON_PENDING = {
    action: row(f"hold-{action}", f"Redis held by `{action}` on all pending tasks, for the first tenth", 20)
    for action in ("archive", "cancel", "delete")
}
REMOVE = row("hold-remove", "Redis held by removing the queue", 20)


def fill(lab: Lab, inspector: soloq.Inspector) -> None:
    side, active = lab.scaled(10_000), lab.scaled(1000)
    batches = {
        "completed and retry": (side, {"options": {"retention": 86_400}}),
        "archived": (side, {"options": {"max_retry": 0}}),
        "active": (active, {}),
        "aggregating": (side, {"groups": 1}),
        "other queues": (max(side, 99), {"queues": 99, "policy": "latest"}),
        "scheduled": (lab.scaled(1_000_000), {"options": {"delay": 86_400}}),
    }
    lab.prepare_features(sum(size for size, _ in batches.values()), {})
    first = 0
    for name, (size, extras) in batches.items():
        if name == "active":
            lab.work(extras={"failing": 2, "options": {"retry_delay": 86_400}})
            lab.wait(range(first))
            lab.worker.until(lambda: not inspector.queue_info(QUEUE).active, "the last tasks to settle")
            lab.worker.kill()
        lab.produce(range(first, first := first + size), extras=extras)
    # With every slot taken by a task that sleeps, this worker leaves the rest alone.
    lab.work(concurrency=active, extras={"sleep": 86_400, "schedule": True})
    lab.wait(range(2 * side + active))


def timed(read: Callable[[], object], times: int = 5) -> Callable[[], float]:
    def once() -> float:
        start = time.perf_counter()
        read()
        return 1000 * (time.perf_counter() - start)

    return lambda: median(once() for _ in range(times))


def listings(inspector: soloq.Inspector, *states: str) -> Readings:
    def read(state: str, page: int) -> None:
        group = GROUP if state == "aggregating" else None
        if not inspector.tasks(QUEUE, state, group=group, page=page, size=PAGE_SIZE).items:
            raise BenchError(f"Page {page} of the {state} tasks is empty.")

    info = inspector.queue_info(QUEUE)
    for state in states:
        for place, share in PLACES.items():
            page = max(1, ceil(share * info.count(state) / PAGE_SIZE))
            yield LISTINGS[state, place], timed(partial(read, state, page))


def dashboard(lab: Lab, inspector: soloq.Inspector) -> Readings:
    port = free_port()
    web = lab.start("web", lab.contender.command("soloq", "web", "--url", lab.url, "--port", str(port)))
    middle = max(1, inspector.queue_info(QUEUE).pending // PAGE_SIZE // 2)
    subjects = {
        "middle": middle,
        "task": inspector.tasks(QUEUE, "pending", page=middle).items[0].id,
        "key": quote(inspector.keys("q0").items[0].name),
        "schedule": quote(wait_for(inspector.schedules, "the worker to list its schedule")[0].id),
    }
    browser = build_opener(ProxyHandler({}))

    def fetch(path: str) -> bytes:
        try:
            with browser.open(f"http://127.0.0.1:{port}/{path.format_map(subjects)}") as page:
                return page.read()
        except HTTPError as error:
            raise BenchError(f"/{path} gave {error.code}. The dashboard said:\n{web.last_words()}") from error

    def serving() -> bytes | None:
        with suppress(OSError):
            return fetch("servers")

    web.until(serving, "the dashboard to start")
    yield COLD, lambda: max(timed(partial(fetch, path), times=1)() for path in PAGES.values())
    for measured, path in PAGES.items():
        yield measured, timed(partial(fetch, path))


class Enough(Exception):
    """Ends a bulk action early, so that the next one also meets a full queue."""


def stop_at_a_tenth(seen: int, total: int) -> None:
    if seen >= total / 10:
        raise Enough


def bulk_actions(lab: Lab, inspector: soloq.Inspector) -> Readings:
    def on_pending(action: str) -> None:
        with suppress(Enough):
            inspector.apply_all(action, QUEUE, "pending", progress=stop_at_a_tenth)

    def remove() -> float:
        inspector.pause(QUEUE)
        inspector.apply_all("cancel", QUEUE, "active")
        wait_for(lambda: not inspector.queue_info(QUEUE).active, "the running tasks to stop")
        return lab.longest_call(lambda: inspector.delete_queue(QUEUE, force=True))

    for action, measured in ON_PENDING.items():
        yield measured, partial(lab.longest_call, partial(on_pending, action))
    yield REMOVE, remove


def million(lab: Lab) -> Readings:
    inspector = lab.enter_context(soloq.Inspector(lab.url))
    fill(lab, inspector)
    yield from listings(inspector, *(state for state in STATES if state != "pending"))
    yield RUN_ALL, lab.longest_call(lambda: inspector.apply_all("run", QUEUE, "scheduled"))
    yield from listings(inspector, "pending")
    yield STATS, timed(inspector.stats)
    yield QUEUE_INFO, timed(lambda: inspector.queue_info(QUEUE))
    yield BY_TYPE, timed(lambda: inspector.tasks(QUEUE, "pending", type="absent"))
    yield KEYS, timed(lambda: inspector.keys("q0"))
    for measured, words in COMMANDS.items():
        yield measured, partial(lab.milliseconds, "soloq", *words)
    yield from dashboard(lab, inspector)
    yield from bulk_actions(lab, inspector)


READS = (STATS, QUEUE_INFO, *LISTINGS.values(), BY_TYPE, KEYS, *COMMANDS, *PAGES, COLD)
MEASUREMENTS = [Measurement((*READS, RUN_ALL, *ON_PENDING.values(), REMOVE), million, once=True)]
