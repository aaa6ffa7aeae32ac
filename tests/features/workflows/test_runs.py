"""Steps, fan-outs, failures and running again."""

import asyncio
import logging
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from soloq import Limit, Progress, RevokeTask, SkipRetry, Task, TaskFailedError, TaskLostError, current, flow
from tests.features.workflows.conftest import resume
from tests.support.servers import wait_for
from tests.support.workers import burst, serving


@dataclass
class Receipt:
    order: int
    at: datetime


def test_a_chain_of_def_async_and_raw_steps_passes_typed_values(app, where, leftovers):
    @app.task(queue=where)
    def charge(order: int) -> Receipt:
        return Receipt(order, datetime(2030, 1, 1, tzinfo=UTC))

    @app.task(queue=where)
    async def year(receipt: Receipt) -> int:
        return receipt.at.year

    @app.handler("shout", queue=where)
    def shout(task):
        return task.payload.upper()

    @app.workflow(retention=60)
    async def order(number: int) -> tuple[int, str]:
        receipt = await charge.run(number)
        return await year.run(receipt), (await flow.run(Task("shout", b"done", queue=where))).decode()

    with serving(app):
        run = order.enqueue(7)
        assert run.result(timeout=10) == (2030, "DONE")
        wait_for(lambda: not leftovers(), "the last delivery to be confirmed")
    assert [(s.name.split(".")[-1], s.state, s.origin, s.queue) for s in run.steps()] == [
        (name, "succeeded", "created", where) for name in ("charge", "year", "shout")
    ]
    assert run.info().progress == Progress(3, 3)


def test_a_run_with_no_retention_leaves_nothing(app, where, redis, ran, drain):
    @app.task(queue=where)
    def step(n: int) -> None:
        ran.append(n)

    @app.workflow
    async def run() -> None:
        await step.run(0)
        await flow.all(step.run(n) for n in range(1, 6))

    run.enqueue()
    drain()
    assert ran == [0, 1, 2, 3, 4, 5]
    assert not [key for key in redis.scan_iter() if b":t:" in key or b"runs:" in key or b"watch" in key]


def test_a_step_keeps_its_own_retention_and_shows_no_pin(app, where, drain, kit):
    @app.task(queue=where, retention=100, delay=5)
    def step() -> int:
        return 1

    @app.workflow
    async def run() -> None:
        await step.run()

    handle = run.enqueue()
    drain()
    task = step.handle(handle.steps()[0].task_id)
    assert task.info().retention == 100
    kit.advance(5)
    drain()
    assert task.result(0) == 1
    kit.advance(102)
    assert app.inspector.stats([where])[0].completed == 0


def test_fan_outs_keep_their_order_and_an_empty_one_gives_an_empty_list(app, where):
    @app.task(queue=where)
    async def square(n: int) -> int:
        await asyncio.sleep(0.001 * (n % 3))
        return n * n

    @app.workflow(retention=60)
    async def run() -> list:
        pair = await flow.all(square.run(2), square.run(2))
        return [await flow.all([]), list(pair), await flow.all(square.run(n) for n in range(600))]

    handle = run.enqueue()
    burst(app, concurrency=100)
    assert handle.result(0) == [[], [4, 4], [n * n for n in range(600)]]


def test_six_large_fan_outs_put_no_graph_in_any_message(app, redis):
    sizes = set()

    @app.task
    async def step(n: int) -> int:
        sizes.add(current().message.ByteSize())
        return n

    @app.workflow(retention=60)
    async def run() -> int:
        return sum([sum(await flow.all(step.run(n) for n in range(400))) for _ in range(6)])

    handle = run.enqueue()
    burst(app, concurrency=100)
    assert handle.result(0) == 6 * sum(range(400))
    assert max(sizes) < 150
    assert redis.hstrlen(f"asynq:{{default}}:t:{handle.id}", "msg") < 150


def test_a_fan_out_waits_for_all_and_raises_the_first_failure_by_position(app, where, ran, drain, kit):
    @app.task(queue=where, max_retry=0)
    def step(n: int) -> int:
        ran.append(n)
        if n % 2:
            raise ValueError(f"odd {n}")
        return n

    @app.workflow(retention=60)
    async def run() -> list:
        mixed = await flow.all([step.run(0), step.run(5)], errors="return")
        try:
            await flow.all([step.using(delay=9).run(1), step.run(3), step.using(delay=20).run(2)])
        except TaskFailedError as error:
            return [mixed[0], mixed[1].error, error.error, "in step" in error.traceback]

    handle = run.enqueue()
    for seconds in 0, 10, 10:
        assert handle.info().state != "completed"
        kit.advance(seconds)
        drain()
    assert handle.result(0) == [0, "ValueError: odd 5", "ValueError: odd 1", True]


def test_a_step_has_its_own_retries(app, where, ran, drain, kit):
    @app.task(queue=where, retry_delay=5)
    def flaky() -> int:
        ran.append(1)
        return 1 // (len(ran) > 1)

    @app.workflow(retention=60)
    async def run() -> int:
        return await flaky.run()

    handle = run.enqueue()
    drain()
    assert handle.steps()[0].task_state == "retry"
    assert (handle.info().waits_for, handle.info().progress) == ("workflow", Progress(0, 1))
    kit.advance(5)
    drain()
    assert handle.result(0) == 1


def test_a_failure_raises_in_each_parent_and_running_again_repeats_only_that(app, where, ran, drain):
    broken = [True]

    @app.task(queue=where, max_retry=0)
    def step(name: str) -> str:
        ran.append(name)
        if name == "bad" and broken:
            raise ValueError("no stock")
        return name

    @app.workflow(queue=where)
    async def inner() -> list[str]:
        return await flow.all([step.run("good"), step.run("bad")])

    @app.workflow
    async def middle() -> list[str]:
        await step.run("middle")
        return await inner.run()

    @app.workflow(retention=60)
    async def outer() -> list[str]:
        try:
            return await middle.run()
        except TaskFailedError:
            await step.run("refund")
            raise

    handle = outer.enqueue()
    drain()
    with pytest.raises(TaskFailedError, match="no stock"):
        handle.result(0)
    assert (ran, handle.info().retried) == (["middle", "good", "bad", "refund"], 0)
    for expected in ["bad"], ["bad", "bad"]:
        resume(app, handle)
        drain()
        broken.clear()
        assert ran[4:] == expected
    assert handle.result(0) == ["good", "bad"]
    assert sum(info.archived for info in app.inspector.stats()) == 0


def test_running_again_leaves_alone_a_failure_that_the_body_dealt_with(app, ran, drain):
    @app.task(max_retry=0)
    def step(name: str) -> None:
        ran.append(name)
        if name != "invoice" and ran.count(name) == 1:
            raise ValueError(name)

    @app.workflow(retention=60)
    async def run() -> None:
        try:
            await step.run("card")
        except TaskFailedError:
            await step.run("invoice")
        await step.run("ship")

    handle = run.enqueue()
    drain()
    app.inspector.run_task("default", handle.id)
    drain()
    assert (ran, handle.info().state) == (["card", "invoice", "ship", "ship"], "completed")


def test_a_run_with_max_retry_repeats_what_failed_and_a_completed_one_starts_afresh(app, ran, drain, kit):
    @app.task(max_retry=0)
    def step(name: str) -> None:
        ran.append(name)
        if ran == ["a", "b"]:
            raise SkipRetry

    @app.workflow(retention=600, max_retry=1, retry_delay=3)
    async def run() -> None:
        await step.run("a")
        await step.run("b")

    handle = run.enqueue()
    drain()
    kit.advance(3)
    drain()
    assert (ran, handle.info().state) == (["a", "b", "b"], "completed")
    app.inspector.run_task("default", handle.id, state="completed")
    drain()
    assert (ran[3:], len(handle.steps())) == (["a", "b"], 2)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        ("revoke", TaskLostError, "it was revoked"),
        ("delete_task", TaskLostError, "it was deleted"),
        ("cancel_task", TaskFailedError, "task cancelled"),
        ("archive_task", TaskFailedError, "it was archived"),
    ],
)
def test_the_run_is_told_of_a_step_that_is_taken_away(app, where, drain, kit, action, error, text):
    @app.task(queue=where, delay=10)
    def step() -> None:
        raise RevokeTask

    @app.workflow(retention=60)
    async def run() -> list[str]:
        try:
            await step.run()
        except TaskFailedError as caught:
            return [type(caught).__name__, caught.error]

    handle = run.enqueue()
    drain()
    if action == "revoke":
        kit.advance(10)
    else:
        getattr(app.inspector, action)(where, handle.steps()[0].task_id)
    drain()
    name, said = handle.result(0)
    assert name == error.__name__
    assert text in said


def test_a_result_outlasts_its_steps_record(app, drain, kit):
    @app.task(retention=1)
    def step() -> int:
        return 5

    @app.workflow(retention=60)
    async def run() -> int:
        value = await step.run()
        await flow.sleep(100)
        return value

    handle = run.enqueue()
    drain()
    kit.advance(100)
    assert app.inspector.stats(["default"])[0].completed == 0
    drain()
    assert handle.result(0) == 5


def test_started_runs_go_before_those_that_have_not(app, ran):
    @app.task
    async def step(n: int) -> None:
        pass

    @app.workflow
    async def run(n: int) -> None:
        ran.append(("woke", n))
        for position in range(3):
            await step.run(position)
        ran.append(("done", n))

    app.client.enqueue_many(run.task(n) for n in range(300))
    burst(app, concurrency=10)
    assert ran.index(("done", 0)) < ran.index(("woke", 50))
    assert sum(what == "done" for what, _ in ran) == 300


def test_a_deadline_bounds_the_whole_run_and_cancels_its_steps(app, where, drain, kit, leftovers):
    @app.task(queue=where, delay=1000)
    def step() -> None:
        pass

    @app.workflow
    async def run() -> None:
        await step.run()

    handle = run.using(deadline=datetime.now(UTC) + timedelta(seconds=20)).enqueue()
    drain()
    kit.advance(21)
    drain()
    assert "deadline passed" in handle.info().last_error
    assert step.handle(handle.steps()[0].task_id).info().state == "archived"
    assert not leftovers()


def test_now_and_uuid_are_journalled_and_logging_is_silent_in_a_replay(app, ran, drain, kit, caplog):
    log = logging.getLogger("test.workflow")

    @app.workflow(retention=600)
    async def run() -> float:
        began, id = flow.now(), flow.uuid()
        ran.append((began, id, flow.uuid()))
        for lap in range(2):
            try:
                log.warning("lap %d", lap)
                await flow.sleep(30)
            finally:
                log.warning("after %d", lap)
        return (flow.now() - began).total_seconds()

    handle = run.enqueue()
    for _ in range(2):
        drain()
        kit.advance(30)
    drain()
    assert 60 <= handle.result(0) < 70
    assert (len(ran), len(set(ran))) == (3, 1)
    assert ran[0][1] != ran[0][2]
    assert [r.message for r in caplog.records if r.name == log.name] == [
        "lap 0",
        "after 0",
        "lap 1",
        "after 1",
    ]


def test_no_step_starts_when_finally_runs_at_a_suspension(app, ran, drain):
    @app.task
    def step(name: str) -> None:
        ran.append(name)

    @app.workflow(retention=60)
    async def run() -> None:
        try:
            try:
                await flow.signal("go")
            finally:
                await step.run("inner")
        finally:
            await flow.all([step.run("outer")])

    handle = run.enqueue()
    drain()
    assert ran == []
    handle.signal("go")
    drain()
    assert (ran, handle.info().state) == (["inner", "outer"], "completed")


def test_enqueue_hooks_and_middleware_see_steps_and_no_suspension_as_an_error(app, where, ran, drain):
    @contextmanager
    def stamp(batch):
        batch.tasks = [task.using(headers={"trace": "t1"}) for task in batch.tasks]
        yield
        ran.extend(handle.id for handle in batch.handles)

    @app.middleware
    def no_errors(task):
        try:
            yield
        except BaseException as error:
            ran.append(error)
            raise

    @app.task(queue=where)
    def step() -> str:
        return current().headers["trace"]

    @app.workflow(retention=60)
    async def run() -> str:
        return await step.run()

    handle = run.enqueue()
    app.client.enqueue_hooks.append(stamp)
    drain()
    assert (handle.result(0), ran) == ("t1", [handle.steps()[0].task_id])


def test_steps_inherit_the_fair_key_priority_and_tags(app, where, drain):
    @app.task(queue=where, retention=60)
    def step(n: int) -> None:
        pass

    @app.workflow(retention=60, fair="tenant")
    async def run(tenant: str) -> None:
        await step.run(1)
        await flow.all([step.using(fair_key="own", priority=1, tags="mine").run(2)])

    handle = run.using(priority=5, tags=["order:7"]).enqueue("acme")
    drain()
    infos = [step.handle(each.task_id).info() for each in handle.steps()]
    assert [(i.state, i.fair_key, i.priority, set(i.tags)) for i in infos] == [
        ("completed", "acme", 5, {"order:7"}),
        ("completed", "own", 1, {"mine", "order:7"}),
    ]


def test_the_handle_has_async_twins(app, kit):
    @app.workflow(retention=60)
    async def run() -> int:
        return await flow.signal("n")

    async def main():
        handle = await run.aenqueue()
        await kit.adrain()
        assert [step.state for step in await handle.asteps()] == ["waiting"]
        await handle.asignal("n", 4)
        await kit.adrain()
        return await handle.aresult(0)

    assert asyncio.run(main()) == 4


def test_the_run_is_told_when_its_steps_queue_is_removed(app, drain):
    @app.workflow
    async def run() -> None:
        await flow.run(Task("later", queue="other", delay=60))

    handle = run.enqueue()
    drain()
    app.inspector.delete_queue("other", force=True)
    drain()
    assert handle.info().last_error.startswith("TaskLostError")


def test_a_step_keeps_its_limit(app, where, ran, drain, kit):
    @app.task(queue=where, limit=Limit("slow", rate=1, per=60))
    def step(n: int) -> int:
        ran.append(n)
        return n

    @app.workflow(retention=600)
    async def run() -> list[int]:
        return await flow.all(step.run(n) for n in range(2))

    handle = run.enqueue()
    drain()
    assert len(ran) == 1
    kit.advance(61)
    drain()
    assert handle.result(0) == [0, 1]
