"""Code that changes under a run, bodies that break the rules, and limits."""

import asyncio
import itertools

import pydantic
import pytest

from soloq import Task, UsageError, flow
from soloq.features.workflows import asking
from soloq.testing.queue import IsolatedQueue


@pytest.fixture
def deploy(new_app, ran):
    """`deploy(body)` is a new version of the app, whose workflow awaits `body(step)`."""

    def deploy(body, **options):
        app = new_app(**options)

        @app.task(name="step")
        def step(name: object) -> object:
            ran.append(name)
            return name

        @app.workflow(name="run", retention=6000)
        async def run() -> object:
            return await body(step)

        run.drain = lambda: IsolatedQueue(app, None).drain(raises=False)
        return run

    return deploy


async def first_version(step):
    await step.run("a")
    await flow.signal("go")
    await step.run("b")


def test_code_beyond_a_runs_position_may_change(deploy, ran):
    async def second_version(step):
        await step.run("a")
        await flow.signal("go")
        await step.run("c")

    old = deploy(first_version)
    handle = old.enqueue()
    old.drain()
    handle.signal("go")
    deploy(second_version).drain()
    assert ran == ["a", "c"]


def test_a_changed_past_puts_the_run_back_with_both_steps_named(deploy, ran, kit):
    async def second_version(step):
        try:
            await step.run("new")
        except BaseException:
            await step.run("caught")

    old = deploy(first_version)
    handle = old.enqueue()
    old.drain()
    handle.signal("go")
    deploy(second_version).drain()
    info = handle.info()
    assert (info.state, info.retried, ran) == ("retry", 0, ["a"])
    assert '<step step {"name":"new"}>' in info.last_error
    assert info.last_error.startswith("RunHeldError")
    assert "before step 0, a call of 'step'" in info.last_error
    kit.advance(20)
    old.drain()
    assert (handle.info().state, ran) == ("completed", ["a", "b"])


def test_a_body_that_is_not_deterministic_starts_nothing_more_and_can_be_cancelled(deploy, ran, monkeypatch):
    monkeypatch.undo()
    count = itertools.count()
    run = deploy(lambda step: step.run(next(count)))
    handle = run.enqueue()
    run.drain()
    assert (ran, "is not deterministic" in handle.info().last_error) == ([0], True)
    handle.cancel()
    run.drain()
    assert handle.info().state == "retry"
    handle.cancel(force=True)
    assert handle.info().state == "archived"


def test_changed_is_false_only_for_runs_that_had_passed_it(deploy, ran):
    async def second_version(step):
        if flow.changed("check first"):
            await step.run("check")
        await first_version(step)
        return flow.changed("check first"), flow.changed("at the end")

    old, new = deploy(first_version), deploy(second_version)
    early = old.enqueue()
    old.drain()
    late = new.enqueue()
    for handle in early, late:
        handle.signal("go")
        new.drain()
    assert (list(early.result(0)), list(late.result(0))) == ([False, True], [True, True])
    assert sorted(ran) == ["a", "a", "b", "b", "check"]


def test_a_steps_identity_survives_new_defaults_options_and_names(new_app, ran):
    old, new = new_app(), new_app()

    @old.task(name="resize")
    def before(photo: str, width: int) -> None:
        ran.append("before")

    @new.task(name="scale", aliases="resize", queue="media")
    def after(photo: str, width: int = 10, quality: int = 90) -> None:
        ran.append("after")

    async def body(step):
        await step.run("a.jpg", 10)
        await flow.signal("go")

    @old.workflow(name="run", retention=60)
    async def run() -> None:
        await body(before)

    @new.workflow(name="run")
    async def _() -> None:
        await body(after)

    handle = run.enqueue()
    IsolatedQueue(old, None).drain()
    handle.signal("go")
    IsolatedQueue(new, None).drain()
    assert (handle.info().state, ran) == ("completed", ["before"])


async def in_a_task_group(step):
    async with asyncio.TaskGroup() as group:
        group.create_task(step.run(1))


async def under_a_timeout(step):
    async with asyncio.timeout(1):
        await step.run(1)


async def unawaited(step):
    step.run(1)


async def enqueuing(step):
    step.enqueue(1)


async def calling(step):
    step(1)


async def failing_to_build(step):
    await flow.all(step.using(unique=True).run(1 / n) for n in range(600, -1, -1))


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda step: asyncio.sleep(1), "use flow.sleep"),
        (lambda step: asyncio.sleep(0), "use flow.sleep"),
        (lambda step: asyncio.gather(step.run(1), step.run(2)), "use flow.all"),
        (lambda step: asyncio.to_thread(print), "Do any I/O in a task"),
        (in_a_task_group, "use flow.all"),
        (under_a_timeout, "give timeout="),
        (enqueuing, "cannot enqueue 'step'"),
        (lambda step: step.aenqueue(1), "cannot enqueue 'step'"),
        (calling, "called task 'step' directly"),
        (unawaited, "was never awaited"),
        (lambda step: flow.all([step.run(1), unawaited(step)]), "flow.all takes steps"),
        (lambda step: flow.all([step.task(1)]), "flow.all takes steps"),
        (lambda step: flow.all([step.run(1)], errors="ignore"), "errors must be"),
        (lambda step: flow.run("step"), "flow.run takes a Task"),
        (lambda step: flow.run(Task("t"), 1), "has its arguments"),
        (lambda step: step.using(group="g").run(1), "has group="),
        (lambda step: step.run("x" * 20_000), "past the limit of 10,000"),
        (lambda step: flow.sleep("1"), "flow.sleep's duration"),
        (failing_to_build, "ZeroDivisionError"),
    ],
)
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_wrong_body_is_archived_with_a_clear_error_and_starts_nothing(deploy, ran, redis, body, text):
    run = deploy(body, max_payload=10_000)
    handle = run.enqueue()
    run.drain()
    assert (handle.info().state, ran, handle.steps()) == ("archived", [], [])
    assert text in handle.info().last_error
    assert redis.keys("*:unique:*") == []


def test_steps_outside_a_workflow_and_bodies_that_are_not_async_are_refused(app):
    @app.task
    def step() -> None:
        pass

    for call in step.run, flow.now, lambda: flow.all([]), lambda: asyncio.run(flow.sleep(1)):
        with pytest.raises(UsageError, match="only in the body of an"):
            call()
    with pytest.raises(UsageError, match="async def"):
        app.workflow(lambda: None)


def test_an_endless_fan_out_is_refused_at_the_limit_of_steps(deploy, ran):
    run = deploy(lambda step: flow.all(flow.run(Task("step")) for _ in itertools.count()))
    handle = run.enqueue()
    run.drain()
    assert ("limit of 100,000 steps" in handle.info().last_error, ran) == (True, [])


@pytest.mark.parametrize("what", ["tasks", "values"])
def test_an_endless_loop_ends_at_a_limit_that_it_cannot_catch(deploy, ran, monkeypatch, caplog, what):
    async def endless(step):
        for n in itertools.count():
            try:
                await step.run(n) if what == "tasks" else flow.now()
            except Exception:
                continue

    assert asking.MAX_STEPS == 100_000
    monkeypatch.setattr(asking, "MAX_STEPS", 20)
    run = deploy(endless)
    handle = run.enqueue()
    run.drain()
    assert "limit of 20 steps" in handle.info().last_error
    assert len(ran) == (20 if what == "tasks" else 0)
    assert ("has 16 of at most 20 steps" in caplog.text) == (what == "tasks")


def test_the_journal_stops_growing_at_max_payload_and_the_run_goes_on_with_more_room(app, deploy, ran):
    def body(step):
        return flow.all(step.run(f"{n:1000}") for n in range(30))

    small = deploy(body, max_payload=10_000)
    handle = small.enqueue()
    small.drain()
    assert "limit of 10,000 bytes of journal" in handle.info().last_error
    assert app.inspector.timeline("default", handle.id).journal_bytes < 12_000
    app.inspector.run_task("default", handle.id)
    deploy(body).drain()
    assert len(handle.result(0)) == 30
    assert 30 < len(ran) < 60


def test_a_waiting_run_whose_arguments_are_edited_keeps_its_results(app, drain, ran):
    @app.task
    def step(name: str) -> None:
        ran.append(name)

    @app.workflow(retention=60)
    async def run(key: str, address: str) -> None:
        await step.run("charge")
        await step.run(address)
        await flow.signal("go")

    handle = run.enqueue("k", "old")
    drain()
    app.inspector.update_payload("default", handle.id, run.task("k", "new"))
    handle.signal("go")
    drain()
    assert (ran[2:], handle.info().state) == (["new"], "completed")


class Old(pydantic.BaseModel):
    street: str


class New(pydantic.BaseModel):
    street: str
    floor: int = 0


New.__name__ = "Old"


@pytest.mark.parametrize(
    "edit", ["adds an alias", "removes an alias", "adds a field", "spells out a default"]
)
def test_calls_that_are_equal_for_a_uniqueness_key_are_the_same_step(new_app, ran, edit):
    def version(is_new):
        app, model = new_app(), New if is_new and edit == "adds a field" else Old

        def send(address, copies: int = 1) -> None:
            ran.append(copies)

        send.__annotations__["address"] = model
        has_alias = edit == ("adds an alias" if is_new else "removes an alias")
        step = app.task(name="send", aliases=["post"] * has_alias)(send)

        @app.workflow(name="run", retention=60)
        async def run() -> None:
            await step.run(model(street="x"), *[1] * (is_new and edit == "spells out a default"))
            await flow.signal("go")

        return run, IsolatedQueue(app, None)

    (run, old), (_, new) = version(False), version(True)
    handle = run.enqueue()
    old.drain()
    handle.signal("go")
    new.drain()
    assert (handle.info().state, ran) == ("completed", [1])
