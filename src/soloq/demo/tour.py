"""The scenes of the demo. Each says what it does, and compares what happened with what must."""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Protocol, Unpack

from soloq import flow
from soloq.app.app import App
from soloq.client.client import Client
from soloq.demo import race
from soloq.errors import ConflictError
from soloq.model.options import TaskOptions
from soloq.model.task import Task
from soloq.model.unique import Unique
from soloq.worker.worker import Worker

_PATIENCE = 60


class Audience(Protocol):
    def scene(self, title: str) -> None: ...
    def note(self, text: str) -> None: ...
    def check(self, what: str, found: object, expected: object) -> None: ...


async def _outcome(client: Client, task: Task, **options: Unpack[TaskOptions]) -> str:
    try:
        return (await client.aenqueue(task, **options)).outcome.value
    except ConflictError as error:
        return type(error).__name__


async def _drain(app: App) -> None:
    await Worker(app, burst=True).serve()


async def _ids_and_locks(app: App, audience: Audience) -> None:
    runs: Counter[str] = Counter()

    @app.handler("email")
    @app.handler("report")
    async def count(task: Task) -> None:
        runs[task.type] += 1

    client, email, report = app.client, Task("email", b"ada"), Task("report", b"june")
    by_id = 'enqueue(Task("email", b"ada"), task_id="welcome-ada")'
    by_lock = 'enqueue(Task("report", b"june"), unique=3600)'
    audience.scene("One task for an id")
    audience.check(by_id, await _outcome(client, email, task_id="welcome-ada"), "created")
    audience.check("the same id", await _outcome(client, email, task_id="welcome-ada"), "TaskIDConflictError")
    audience.scene("One task for a payload")
    audience.check(by_lock, await _outcome(client, report, unique=3600), "created")
    audience.check("the same payload", await _outcome(client, report, unique=3600), "DuplicateTaskError")
    audience.scene("A worker runs each once, and success frees the lock")
    await _drain(app)
    audience.check("runs of email", runs["email"], 1)
    audience.check("runs of report", runs["report"], 1)
    audience.check(by_lock, await _outcome(client, report, unique=3600), "created")


async def _latest(app: App, audience: Audience) -> None:
    indexed: list[int] = []
    started, edited = asyncio.Event(), asyncio.Event()

    @app.task(name="reindex", unique=Unique.latest(by="page"), retention=60)
    async def reindex(page: str, version: int) -> None:
        indexed.append(version)
        started.set()
        await edited.wait()

    audience.scene('Unique.latest(by="page"): 99 edits arrive while version 1 is being indexed')
    async with Worker(app):
        await reindex.aenqueue("home", 1)
        await asyncio.wait_for(started.wait(), _PATIENCE)
        handles = [await reindex.aenqueue("home", version) for version in range(2, 101)]
        edited.set()
        await handles[-1].aresult(_PATIENCE)
    audience.check("versions indexed", indexed, [1, 100])


async def _serial(app: App, audience: Audience) -> None:
    applied: dict[int, list[int]] = {account: [] for account in range(5)}
    running: Counter[int] = Counter()
    most_at_once = 0

    @app.task(name="apply", unique=Unique.serial(by="account"))
    async def apply(account: int, step: int) -> None:
        nonlocal most_at_once
        running[account] += 1
        most_at_once = max(most_at_once, running[account])
        await asyncio.sleep(0.001)
        applied[account].append(step)
        running[account] -= 1

    audience.scene('Unique.serial(by="account"): 40 updates to each of 5 accounts, with 10 slots')
    await app.client.aenqueue_many(apply.task(account, step) for account in applied for step in range(40))
    await _drain(app)
    audience.check("accounts updated in order", sum(done == [*range(40)] for done in applied.values()), 5)
    audience.check("most updates at once for an account", most_at_once, 1)


async def _workflows(app: App, audience: Audience) -> None:
    made: Counter[int] = Counter()

    @app.task(name="thumbnail", queue="media", unique=True)
    async def thumbnail(photo: int) -> int:
        made[photo] += 1
        return photo

    @app.workflow(name="album", retention=60)
    async def album(first: int) -> str:
        thumbnails = await flow.all(thumbnail.run(photo) for photo in range(first, first + 100))
        return f"{len(thumbnails)} photos for {await flow.signal('approved')}"

    audience.scene("Workflows: two albums of 100 photos have 50 in common, and each waits for approval")
    albums = {"ada": await album.aenqueue(0), "bob": await album.aenqueue(50)}
    # Both albums ask for their thumbnails before any is made.
    await Worker(app, queues=["default"], burst=True).serve()
    await _drain(app)
    steps = [step for run in albums.values() for step in await run.asteps()]
    audience.check("thumbnails made", made.total(), 150)
    audience.check("steps that joined a duplicate", sum(step.origin == "joined" for step in steps), 50)
    audience.check("runs that wait for approval", sum(step.state == "waiting" for step in steps), 2)
    for name, run in albums.items():
        await run.asignal("approved", name)
    await _drain(app)
    for name, run in albums.items():
        audience.check(
            f'signal("approved", "{name}")', await run.aresult(_PATIENCE), f"100 photos for {name}"
        )


async def _race(app: App, url: str, audience: Audience) -> None:
    runs: Counter[bytes] = Counter()

    @app.handler(race.WEBHOOK)
    async def charge(task: Task) -> None:
        runs[task.payload] += 1

    requests = race.PROCESSES * race.EVENTS * race.COPIES
    audience.scene(
        f"Unique.once_per(3600): {race.PROCESSES} processes race {requests:,} copies of {race.EVENTS} "
        "webhooks while a worker runs"
    )
    async with Worker(app):
        outcomes, seconds = await asyncio.to_thread(race.race, url)
    await _drain(app)
    audience.check("accepted", outcomes["created"], race.EVENTS)
    audience.check("refused as duplicates", outcomes["duplicate"], requests - race.EVENTS)
    audience.check("runs", runs.total(), race.EVENTS)
    audience.check("most runs of one webhook", max(runs.values(), default=0), 1)
    audience.note(f"The race took {seconds:.2f} s.")


async def tour(url: str, audience: Audience) -> None:
    """Play every scene on the empty store at `url`."""
    app = App(url)
    async with app.client:
        await _ids_and_locks(app, audience)
        await _latest(app, audience)
        await _serial(app, audience)
        await _workflows(app, audience)
        await _race(app, url, audience)
