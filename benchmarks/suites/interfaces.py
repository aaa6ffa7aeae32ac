"""Each feature at two sizes ten times apart, through sync and async Python, the CLI and the dashboard."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from benchmarks.environments import BenchError
from benchmarks.lab import Lab
from benchmarks.rows import Measurement, Readings, Row, Times
from benchmarks.suites.operations import timed
from soloq import App, Limit, Task, TaskFilter, Worker, flow, metrics

QUEUE, DAY = "default", 86_400
FIXED, LINEAR = 2, 15
"""How many times as long the larger size may take."""

Timings = Iterator[tuple[str, float]]
MEASUREMENTS: list[Measurement] = []


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise BenchError(f"Expected {wanted!r}, and found {found!r}.")


def read(action: Callable[[], object]) -> float:
    return timed(action)()


def once(action: Callable[[], object]) -> float:
    return timed(action, times=1)()


class User:
    """One app's interfaces. All run in this process, since starting Python would hide any growth."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.app = lab, App(lab.url)
        self.inspector, self.enqueue_many = self.app.inspector, self.app.client.enqueue_many
        lab.callback(self.app.client.close)
        logging.disable(logging.ERROR)
        lab.callback(logging.disable, logging.NOTSET)

    def worker(self) -> Worker:
        return Worker(self.app, burst=True, concurrency=100)

    def work(self) -> float:
        return once(self.worker().run)

    def command(self, line: str) -> float:
        from click.testing import CliRunner

        from soloq.cli import main

        words = [*line.split(), "--url", self.lab.url]
        return read(lambda: expect(CliRunner().invoke(main, words).exit_code, 0))

    def page(self, path: str) -> float:
        import httpx

        from soloq.web import Dashboard

        transport = httpx.ASGITransport(Dashboard(self.app, auth="none"))
        browser = httpx.AsyncClient(transport=transport, base_url="http://localhost")
        with asyncio.Runner() as loop:
            return read(lambda: expect(loop.run(browser.get(path)).status_code, 200))

    def scrape(self) -> float:
        return read(lambda: metrics.render(inspector=self.inspector))

    def doctor(self) -> float:
        return once(self.inspector.diagnose)


Scenario = Callable[[User, int], Timings]


def at_two_sizes(subject: str, small: int, **works: tuple[str, float]) -> Callable[[Scenario], Scenario]:
    """Adds a scenario to the suite. `works` has the label and the allowed growth of each of its timings."""

    def add(scenario: Scenario) -> Scenario:
        def run(size: int, rows: dict[str, Row], lab: Lab) -> Readings:
            for name, milliseconds in scenario(User(lab), lab.scaled(size)):
                yield rows[name], milliseconds

        smaller: dict[str, Row] = {}
        for size in small, 10 * small:
            rows = {
                name: Row(
                    f"interfaces.{scenario.__name__}-{size}-{name}".replace("_", "-"),
                    f"{subject.format(f'{size:,}')}: {label}",
                    "ms",
                    (Times(1 / growth, smaller[name]),) if smaller else (),
                )
                for name, (label, growth) in works.items()
            }
            MEASUREMENTS.append(Measurement(tuple(rows.values()), partial(run, size, rows)))
            smaller = rows
        return scenario

    return add


async def echo(number: int) -> int:
    return number


@at_two_sizes(
    "A fan-out of {} in another queue",
    1000,
    steps=("`steps()`", LINEAR),
    asteps=("`asteps()`", LINEAR),
    cli=("`soloq workflow inspect`", LINEAR),
    web=("the run's page", LINEAR),
    cancel=("cancel it and its steps", LINEAR),
)
def fan_out(user: User, size: int) -> Timings:
    step = user.app.task(queue="steps", delay=DAY)(echo)

    @user.app.workflow
    async def spread() -> None:
        await flow.all(step.run(number) for number in range(size))

    run = spread.enqueue()
    user.work()
    yield "steps", read(lambda: expect(len(run.steps()), size))
    yield "asteps", read(lambda: asyncio.run(run.asteps()))
    yield "cli", user.command(f"workflow inspect {run.id}")
    yield "web", user.page(f"/workflow?queue={QUEUE}&id={run.id}")
    yield "cancel", once(run.cancel) + user.work()
    expect(user.inspector.queue_info("steps").scheduled, 0)


@at_two_sizes(
    "{} runs that share a step",
    1000,
    start=("start them", LINEAR),
    cli=("`soloq workflow list`", FIXED),
    web=("the list's page", FIXED),
    cancel=("cancel them by tag", LINEAR),
    rerun=("run them all again", LINEAR),
)
def runs(user: User, size: int) -> Timings:
    step, inspector = user.app.task(unique=True, delay=DAY)(echo), user.inspector

    @user.app.workflow(tags=["batch"])
    async def share(_number: int) -> None:
        await step.run(0)

    step.enqueue(0)
    user.enqueue_many(share.task(number) for number in range(size))
    yield "start", user.work()
    yield "cli", user.command("workflow list")
    yield "web", user.page("/workflows")
    yield "cancel", once(lambda: inspector.apply_all("cancel", QUEUE, tag="batch")) + user.work()
    expect(inspector.run_counts()[QUEUE]["failed"], size)
    yield "rerun", once(lambda: inspector.apply_all("run", QUEUE, "archived")) + user.work()
    expect(inspector.run_counts()[QUEUE]["live"], size)


@at_two_sizes(
    "25 runs with {} signals each",
    90,
    send=("send them", LINEAR),
    take=("take them", LINEAR),
    web=("the list's page", 5),
)
def signals(user: User, size: int) -> Timings:
    @user.app.workflow
    async def listen() -> None:
        for _ in range(size + 1):
            await flow.signal("next")

    handles = [listen.enqueue() for _ in range(user.lab.scaled(25, least=1))]
    yield "send", once(lambda: [run.signal("next") for run in handles for _ in range(size)])
    yield "take", user.work()
    expect(len(handles[0].steps()), size + 1)
    yield "web", user.page("/workflows")


@at_two_sizes("A chain of {} steps", 90, run=("run it", LINEAR))
def chain(user: User, size: int) -> Timings:
    step = user.app.task(echo)

    @user.app.workflow(retention=DAY)
    async def climb() -> int:
        return len([await step.run(number) for number in range(size)])

    run = climb.enqueue()
    yield "run", user.work()
    expect(run.result(0), size)


@at_two_sizes(
    "{} tenants with priorities and tags",
    3000,
    cli=("`soloq task list`, for a tag of 20", FIXED),
    api=("the API's first page of a tag that all have", FIXED),
    search=("search their payloads", LINEAR),
    count=("count a tag that all have", FIXED),
    largest=("`soloq task fair-keys`", FIXED),
    everywhere=("`search_all`", LINEAR),
    find=("`soloq task find`", LINEAR),
    doctor=("`diagnose()`", LINEAR),
    cancel=("cancel all by tag", LINEAR),
)
def tenants(user: User, size: int) -> Timings:
    inspector = user.inspector
    user.enqueue_many(
        Task.json("job", {"n": n}, fair_key=n, priority=n % 7, tags=["all", f"upload:{n // 20}"])
        for n in range(size)
    )
    yield "cli", user.command("task list --tag upload:0")
    yield "api", user.page(f"/api/tasks?queue={QUEUE}&state=pending&tag=all")
    yield "search", read(lambda: expect(inspector.search(QUEUE, "pending", TaskFilter(text="zz")).total, 0))
    yield "count", read(lambda: expect(inspector.count(QUEUE, "pending", tag="all"), size))
    yield "largest", user.command("task fair-keys")
    yield "everywhere", read(lambda: expect(inspector.search_all("zz").total, 0))
    yield "find", user.command(f"task find {size - 1}")
    yield "doctor", user.doctor()
    yield "cancel", once(lambda: expect(inspector.apply_all("cancel", QUEUE, tag="all").done, size))


@at_two_sizes(
    "A budget with {} values and a waiter for each",
    1000,
    web=("the limit's page", LINEAR),
    metrics=("a Prometheus scrape", LINEAR),
    cli=("`soloq limit pause`, for one value", FIXED),
    cancel=("cancel the waiters", LINEAR),
)
def limits(user: User, size: int) -> Timings:
    job = user.app.task(limit=Limit("budget", rate=5, per=DAY, by="number", cost=5))(echo)
    user.enqueue_many(job.task(number // 2) for number in range(2 * size))
    user.work()
    yield "web", user.page("/limit?name=budget")
    yield "metrics", user.scrape()
    yield "cli", user.command("limit pause budget 5")
    cancel = partial(user.inspector.apply_all, "cancel", QUEUE, "scheduled")
    yield "cancel", once(lambda: expect(cancel(where=TaskFilter(waits_for="limit")).done, size))


@at_two_sizes(
    "An archive of {}",
    3000,
    web=("its page", FIXED),
    cli=("`soloq task errors`", LINEAR),
    trim=("halve its limit", LINEAR),
    rerun=("run the rest again", LINEAR),
)
def archive(user: User, size: int) -> Timings:
    inspector, half = user.inspector, size // 2
    user.app.handler("job")(lambda task: 1 / 0)
    user.enqueue_many(Task("job", max_retry=0) for _ in range(size))
    user.work()
    yield "web", user.page(f"/queue?queue={QUEUE}&state=archived")
    yield "cli", user.command("task errors")
    yield "trim", once(lambda: inspector.set_archive_limits(QUEUE, max_count=half))
    yield "rerun", once(lambda: expect(inspector.apply_all("run", QUEUE, "archived").done, half))


@at_two_sizes(
    "{} schedules",
    300,
    cli=("`soloq cron list`", LINEAR),
    history=("`soloq cron history`, for one", FIXED),
    web=("the page of one", FIXED),
)
def schedules(user: User, size: int) -> Timings:
    from soloq.features.schedules.scheduler import Scheduler

    for number in range(size):
        user.app.schedule("@yearly", Task("job"), name=f"s{number}")
    asyncio.run(Scheduler(user.app).run_due())
    yield "cli", user.command("cron list")
    yield "history", user.command("cron history s1")
    yield "web", user.page("/schedule?id=s1")


@at_two_sizes(
    "{} groups",
    500,
    cli=("`soloq group list`", LINEAR),
    doctor=("`diagnose()`", LINEAR),
    aggregate=("aggregate them", LINEAR),
)
def groups(user: User, size: int) -> Timings:
    job = user.app.task(echo)
    user.app.aggregator(max_size=1)(lambda group, tasks: job.task(0))
    user.enqueue_many(job.using(group=f"g{number}").task(number) for number in range(size))
    yield "cli", user.command("group list")
    yield "doctor", user.doctor()
    yield "aggregate", user.work()
    expect(user.inspector.queue_info(QUEUE).processed_total, size)


@at_two_sizes(
    "{} waiters",
    1000,
    idle=("CPU time for each second in `aresult()`", LINEAR),
    finish=("run their tasks and wake them", LINEAR),
    sync=("`result()` of each in turn", LINEAR),
)
def waiters(user: User, size: int) -> Timings:
    job, seconds = user.app.task(retention=DAY)(echo), 2 * min(user.lab.scale, 1)
    handles = user.enqueue_many(job.task(number) for number in range(size))

    async def wait() -> dict[str, float]:
        results = asyncio.gather(*(handle.aresult() for handle in handles))
        await asyncio.sleep(0.75 * seconds)
        cpu, began = time.process_time(), time.perf_counter()
        await asyncio.sleep(seconds)
        idle = (time.process_time() - cpu) / (time.perf_counter() - began)
        began = time.perf_counter()
        await user.worker().serve()
        expect(await results, list(range(size)))
        return {"idle": 1000 * idle, "finish": 1000 * (time.perf_counter() - began)}

    yield from asyncio.run(wait()).items()
    yield "sync", once(lambda: [handle.result() for handle in handles])


@at_two_sizes(
    "The test kit with {}",
    50,
    queues=("drain that many queues", LINEAR),
    ticks=("advance that many schedules by a day", LINEAR),
)
def kit(user: User, size: int) -> Timings:
    from soloq.testing import isolated

    job = user.app.task(echo)
    for number in range(size):
        user.app.schedule(f"{number % 60} {number // 60 % 24} * * *", job.task(number))
    with isolated(user.app) as queue:
        yield "ticks", once(lambda: queue.advance(DAY, schedules=True))
        expect(len(queue.enqueued()), size)
    with isolated(user.app) as queue:
        user.enqueue_many(job.using(queue=f"q{number}").task(number) for number in range(size))
        yield "queues", once(lambda: expect(queue.drain(), size))


@at_two_sizes(
    "An argument and result of {} items",
    2000,
    times=("datetimes, there and back", LINEAR),
    dicts=("dicts, there and back", LINEAR),
    models=("pydantic models with unset defaults, there and back", LINEAR),
)
def arguments(user: User, size: int) -> Timings:
    import pydantic

    class Item(pydantic.BaseModel):
        number: int
        notes: list[str] = []
        due: datetime | None = None

    def there_and_back(name: str, kind: Any, value: object) -> float:
        async def reflect(value: Any) -> Any:
            return value

        reflect.__annotations__ = {"value": kind, "return": kind}
        job = user.app.task(name=name, retention=DAY)(reflect)

        def trip() -> None:
            handle = job.enqueue(value)
            user.work()
            expect(handle.result(0) == value, True)

        return timed(trip, times=3)()

    numbers = range(size)
    yield "times", there_and_back("times", list[datetime], [datetime.now(UTC)] * size)
    yield "dicts", there_and_back("dicts", dict[str, Any], {str(n): {"n": [n]} for n in numbers})
    yield "models", there_and_back("models", list[Item], [Item(number=n) for n in numbers])


@at_two_sizes("{} unique tasks through an outbox on SQLite", 500, commit=("one commit", LINEAR))
def outbox(user: User, size: int) -> Timings:
    from sqlalchemy import MetaData, create_engine
    from sqlalchemy.orm import Session

    from soloq.contrib.sqlalchemy import add_outbox, enqueue_on_commit

    job, engine = user.app.task(unique=True)(echo), create_engine(f"sqlite:///{user.lab.folder}/outbox.db")
    user.lab.callback(engine.dispose)
    add_outbox(user.app, engine, MetaData()).create(engine)

    def commit() -> None:
        with Session(engine) as session, session.begin():
            for number in range(size):
                enqueue_on_commit(session, job, number)

    yield "commit", once(commit)
    expect(user.inspector.queue_info(QUEUE).pending, size)
