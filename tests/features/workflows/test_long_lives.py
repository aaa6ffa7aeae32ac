"""Restarts, and bodies that workers keep alive."""

import asyncio
import contextvars
import gc
from contextlib import aclosing, asynccontextmanager, suppress

import pytest

from soloq import DuplicateTaskError, TaskFailedError, TaskFilter, Unique, flow
from soloq.features.workflows import asking, bodies, store
from tests.support.servers import wait_for
from tests.support.workers import burst, serving

pytestmark = pytest.mark.parametrize("where", ["default"])


def test_a_restart_keeps_the_id_key_watchers_and_signals_and_drops_the_rest(app, do, ran, drain, redis):
    async def count(user: int, seen: list[int], step: int = 1) -> list[int]:
        await do(f"turn {len(seen)}").with_undo(do("undo"))
        seen = [*seen, step * await flow.signal("n")]
        if len(seen) < 30:
            await chat.restart(user, seen, step=step)
        return seen

    chat = do.workflow(count, unique=Unique(by="user"), name="chat")

    @do.workflow
    async def parent() -> list[int]:
        return await chat.run(7, [])

    handle = chat.enqueue(7, [])
    waiting = parent.enqueue()
    for n in range(29):
        assert handle.signal("n", n, id=n) and not handle.signal("n", n, id=n // 2)
        if n % 10 == 8:
            drain()
    with pytest.raises(DuplicateTaskError):
        chat.enqueue(7, [])
    assert (len(handle.steps()), app.inspector.timeline("default", handle.id).journal_bytes < 600) == (
        2,
        True,
    )
    handle.signal("n", 29)
    drain()
    assert (waiting.result(0), len(ran), len(set(do.ids))) == (list(range(30)), 30, 30)


@pytest.mark.parametrize("event", ["signal", "cancel"])
def test_what_arrives_as_a_run_restarts_holds(app, do, ran, drain, event):
    @app.middleware
    def interrupt(task):
        yield
        if ran == ["charge", "armed"]:
            ran.pop()
            handle.signal("s", "late") if event == "signal" else handle.cancel()

    @do.workflow
    async def run(life: int) -> list[str]:
        if life:
            return [await flow.signal("s") for _ in range(2)]
        await do.charge()
        await flow.signal("go")
        return await run.restart(1)

    handle = run.enqueue(0)
    drain()
    ran.append("armed")
    handle.signal("s", "early")
    handle.signal("go")
    drain()
    if event == "signal":
        assert (handle.result(0), ran) == (["early", "late"], ["charge"])
    else:
        assert (handle.info().ended, ran) == ("cancelled", ["charge"])


@pytest.mark.parametrize("catches", [False, True])
def test_a_run_that_only_restarts_can_be_cancelled(app, do, drain, catches):
    @do.workflow
    async def run() -> None:
        if catches:
            with suppress(flow.Cancelled):
                await flow.sleep(0)
        await run.restart()

    handle = run.enqueue()
    burst(app, max_tasks=3)
    handle.cancel()
    drain()
    assert handle.info().ended == "cancelled"


def test_a_run_that_begins_and_restarts_after_it_was_counted_is_still_reached(app, do, drain):
    @do.workflow
    async def run(life: int) -> None:
        await (flow.signal("never") if life else run.restart(1))

    handle, where = run.using(tags=["chats"]).enqueue(0), TaskFilter(tag="chats")
    counted = app.inspector.select("cancel", "default", where=where)
    drain()
    assert app.inspector.apply_all("cancel", "default", where=where, only=counted).done == 1
    drain()
    assert app.inspector.task("default", handle.id).state == "archived"


def test_a_new_run_under_the_id_of_a_counted_one_is_left(app, do, drain):
    @do.workflow
    async def run(user: str) -> None:
        await flow.signal("end")

    first = run.using(task_id="x", retention=0).enqueue("alice")
    drain()
    counted = app.inspector.select("cancel", "default", "scheduled")
    first.signal("end")
    drain()
    app.inspector.apply("delete", "default", ["x"])
    second = run.using(task_id="x").enqueue("bob")
    drain()
    result = app.inspector.apply_all("cancel", "default", "scheduled", only=counted)
    assert (counted.count, result.done, result.moved) == (1, 0, 1)
    second.signal("end")
    drain()
    assert second.result(0) is None


def test_an_update_that_is_resent_after_its_receipt_is_gone_counts_once(do, ran, drain, monkeypatch):
    record, resent = store.record, []

    def record_twice(*arguments):
        resent.append((yield from record(*arguments)))
        return (yield from record(*arguments))

    @do.workflow
    async def run() -> list[str]:
        return [*await flow.all(do("a"), do("b", queue="other")), await do("c", queue="other")]

    monkeypatch.setattr(store, "record", record_twice)
    handle = run.enqueue()
    drain()
    assert (handle.result(0), sorted(ran)) == (["A", "B", "C"], ["a", "b", "c"]) and resent


def test_a_restart_runs_finally_blocks_and_waits_for_started_steps(do, ran, drain, wait):
    @do.workflow
    async def run(life: int) -> None:
        await flow.start(do(f"mail {life}"))
        try:
            if not life:
                await run.restart(1)
        finally:
            await do(f"unlock {life}")

    do.slow.add("mail 0")
    handle = run.enqueue(0)
    drain()
    wait(100)
    assert (ran[:2], len(ran), handle.info().state) == (["unlock 0", "mail 0"], 4, "completed")


def test_a_long_chain_runs_its_body_once_and_takes_one_attempt_for_each_step(app, do, ran, keeps_bodies):
    size, starts, wakes = 1200 if keeps_bodies else 20, [], []

    @app.middleware
    async def count_wakes(task, call_next):
        wakes.extend([task.type] * (task.type == "order"))
        return await call_next(task)

    @do.workflow
    async def chain() -> int:
        starts.append(1)
        return sum([len(await do(f"{n:4}")) for n in range(size)])

    handle = chain.enqueue()
    burst(app)
    assert (handle.result(0), len(ran)) == (4 * size, size)
    assert (len(starts), len(wakes)) == ((1, 2) if keeps_bodies else (size + 1, size + 1))


def test_workers_that_are_behind_catch_up(new_app, ran, keeps_bodies, where):
    apps, starts = [new_app(), new_app()], []
    for app in apps:

        @app.task(name="echo")
        async def echo(text: str) -> str:
            ran.append(text)
            return text

        @app.workflow(name="chat", retention=60)
        async def chat() -> list:
            starts.append(1)
            return [(await echo.run(await flow.signal("say")), str(flow.uuid()))[0] for _ in range(40)]

    handle, said = chat.enqueue(), [f"{n:300}" for n in range(40)]
    with serving(apps[0]), serving(apps[1]):
        for count, text in enumerate(said):
            handle.signal("say", text)
            wait_for(lambda count=count: len(ran) >= count - 1, "the run to keep up")
        assert handle.result(10) == ran == said
    assert len(starts) <= 20 or not keeps_bodies


def test_an_edit_or_a_cancel_while_a_step_runs_overrules_the_live_body(app, ran, where):
    @app.task
    def step(name: str) -> None:
        ran.append(name)
        if name == "edit":
            app.inspector.update_payload("default", handle.id, run.task("edit", "new"))
        elif name == "cancel":
            handle.cancel()

    @app.workflow(retention=60)
    async def run(first: str, second: str) -> None:
        await step.run(first)
        await step.run(second)

    for action in "edit", "cancel":
        handle = run.enqueue(action, "old")
        burst(app)
    assert (ran, handle.info().ended) == (["edit", "new", "cancel"], "cancelled")


def test_an_evicted_body_is_closed_in_its_own_context_and_starts_nothing(app, do, ran, monkeypatch):
    monkeypatch.setattr(bodies, "MOST_BODIES", min(2, bodies.MOST_BODIES))
    user, closed = contextvars.ContextVar("user"), []

    @do.workflow
    async def run(n: int) -> None:
        token = user.set(n)
        try:
            await do("first")
            await flow.signal("go")
        finally:
            closed.append((n, user.get()))
            user.reset(token)
            await do(f"last {n}")

    handles = [run.enqueue(n) for n in range(6)]
    burst(app)
    gc.collect()
    assert (ran, sorted(set(closed))) == (["first"] * 6, [(n, n) for n in range(6)])
    for handle in handles:
        handle.signal("go")
    burst(app)
    assert sorted(ran[6:]) == [f"last {n}" for n in range(6)]


def test_a_replay_emits_nothing_again(do, drain):
    @do.workflow
    async def run(life: int) -> None:
        flow.emit(f"start {life}")
        report = await flow.start(do("report"))
        flow.emit("started")
        await flow.first(report=report, stop=flow.signal("stop"))
        await flow.start(do("mail"))
        flow.emit("done")
        if not life:
            await run.restart(1)

    handle = run.enqueue(0)
    drain()
    assert [event.value for event in handle.stream() if event.kind == "data"] == [
        each for life in (0, 1) for each in (f"start {life}", "started", "done")
    ]


async def pages(do):
    try:
        for n in range(2):
            yield await do(f"page {n}")
    finally:
        await do("close")


@asynccontextmanager
async def locked(do):
    await do("lock")
    try:
        yield
    finally:
        await do("unlock")


def test_steps_run_in_the_finally_of_generators_and_context_managers(do, ran, drain, caplog):
    @do.workflow
    async def run() -> None:
        async with locked(do):
            async for _ in pages(do):
                await flow.signal("next")
            async with aclosing(pages(do)) as some:
                async for _ in some:
                    break

    handle = run.enqueue()
    for _ in range(2):
        drain()
        handle.signal("next")
    drain()
    gc.collect()
    assert ran == ["lock", "page 0", "page 1", "close", "page 0", "close", "unlock"]
    assert (handle.info().state, [r for r in caplog.records if r.name == "asyncio"]) == ("completed", [])


async def leaving_a_generator(do):
    async for _ in pages(lambda name: flow.sleep(0)):
        break


async def forgetting_an_await(do):
    try:
        await do("broken")
    except TaskFailedError:
        do("refund")


async def forgetting_a_helper(do):
    in_a_task_group(do)


async def forgetting_to_sleep(do):
    flow.sleep(3600)


async def trusting_a_wait(do):
    if flow.signal("approved"):
        await do("pay")


async def forgetting_to_restart(do):
    do.run.restart()


async def in_a_task_group(do):
    async with asyncio.TaskGroup() as group:
        group.create_task(do("pay"))


async def reusing_a_loser(do):
    timer = flow.sleep(60)
    await flow.first(now=flow.sleep(0), later=timer)
    await timer


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (leaving_a_generator, "contextlib.aclosing"),
        (forgetting_an_await, '<step do {"name":"refund"}> was never awaited'),
        (forgetting_a_helper, "in_a_task_group(...) was never awaited"),
        (forgetting_to_sleep, "flow.sleep(...) was never awaited"),
        (trusting_a_wait, "Put `await` before it"),
        (forgetting_to_restart, "restart(...) was never awaited"),
        (lambda do: do.task.restart("x"), "cannot restart as 'do'"),
        (lambda do: asyncio.sleep(1), "use flow.sleep"),
        (lambda do: do.task.aenqueue("x"), "cannot enqueue"),
        (in_a_task_group, "use flow.all"),
        (reusing_a_loser, "Make a new one for each race"),
        (lambda do: flow.first(), "flow.first needs names"),
        (lambda do: flow.start(flow.sleep(1)), "flow.start takes a step"),
        (lambda do: flow.all(do("x" * 20_000) for _ in range(100_001)), "bytes of arguments"),
    ],
)
def test_a_misuse_cannot_be_caught_and_nothing_is_paid_after_it(do, ran, drain, monkeypatch, body, text):
    monkeypatch.setattr(asking, "MAX_ARGUMENT_BYTES", 0)

    @do.workflow
    async def run() -> None:
        try:
            await body(do)
        except BaseException:
            await do("refund")
        await do("pay")

    do.run = run
    do.broken.add("broken")
    handle = run.enqueue()
    drain()
    assert (handle.info().state, set(ran) - {"broken"}) == ("archived", set())
    assert text in handle.info().last_error


def test_an_error_that_drops_half_built_steps_is_the_bodys_to_handle(do, ran, drain):
    @do.workflow
    async def run() -> None:
        try:
            await flow.all([do(str(1 / n)) for n in (1, 0)])
        except ZeroDivisionError:
            await do("refund")

    handle = run.enqueue()
    drain()
    assert (ran, handle.info().state) == (["refund"], "completed")


def test_a_run_that_is_cancelled_before_it_starts_passes_on_the_signals_that_it_was_sent(do, ran, drain):
    async def chat() -> None:
        await do(await flow.signal("say"))

    workflow = do.workflow(chat, unique=True)
    handles = [workflow.using(signal=("say", text)).enqueue() for text in ("starts it", "joins it")]
    handles[0].cancel()
    drain()
    do.app.inspector.run_task("default", handles[0].id)
    drain()
    assert ran == ["joins it", "starts it"]
