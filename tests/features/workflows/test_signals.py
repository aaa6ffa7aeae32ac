"""Sleeps, signals and cancels."""

from dataclasses import dataclass
from datetime import timedelta

import pytest

from soloq import PayloadError, RunCleanedUpError, TaskNotFoundError, TaskStateError, Unique, UsageError, flow
from tests.features.workflows.conftest import resume
from tests.support.workers import Hand, burst, serving


@dataclass
class Approval:
    by: str


def test_a_sleep_follows_the_clock_and_an_operator_cannot_cut_it_short(app, drain, kit):
    @app.workflow(retention=600)
    async def run() -> None:
        await flow.sleep(0)
        await flow.sleep(timedelta(hours=1))
        await flow.sleep(flow.now() + timedelta(seconds=600))

    handle = run.enqueue()
    for seconds in 0, 3500, 100, 500:
        kit.advance(seconds)
        drain()
        app.inspector.run_task("default", handle.id)
        drain()
    assert handle.info().waits_for == "workflow"
    kit.advance(100)
    drain()
    assert handle.info().state == "completed"


def test_a_worker_wakes_a_run_for_a_short_sleep_and_for_a_signal(app):
    @app.workflow(retention=60)
    async def run() -> str:
        await flow.sleep(0.05)
        return (await flow.signal("ok", type=Approval)).by

    with serving(app):
        handle = run.enqueue()
        handle.signal("ok", Approval("ann"))
        assert handle.result(10) == "ann"


def test_signals_are_kept_until_their_wait_and_taken_in_order(app, drain):
    @app.workflow(retention=60)
    async def run() -> list:
        return [await flow.signal(name) for name in "abaa"]

    handle = run.enqueue()
    handle.signal("a", 1)
    handle.signal("a", {"two": 2})
    drain()
    handle.signal("other")
    assert drain() == 0
    handle.signal("b")
    drain()
    assert app.inspector.timeline("default", handle.id).unread_signals == ["other"]
    app.inspector.signal_run("default", handle.id, "a", "last")
    drain()
    assert handle.result(0) == [1, None, {"two": 2}, "last"]


@pytest.mark.parametrize(("sent_after", "expected"), [(59, ["in time", "none"]), (61, ["none", "in time"])])
def test_the_first_of_a_signal_and_its_timeout_counts(app, drain, kit, sent_after, expected):
    @app.workflow(retention=60)
    async def run() -> list[str]:
        found = []
        for timeout in 60, 0:
            try:
                found.append(await flow.signal("s", timeout=timeout))
            except TimeoutError:
                found.append("none")
        return found

    handle = run.enqueue()
    drain()
    kit.advance(sent_after)
    handle.signal("s", "in time")
    kit.advance(100)
    drain()
    assert handle.result(0) == expected


@pytest.mark.parametrize("event", ["signal", "cancel"])
def test_what_comes_during_a_replay_is_not_missed(app, drain, ran, event):
    @app.task
    def step() -> None:
        ran.append("step")

    @app.middleware
    def interrupt(task):
        yield
        if ran == ["armed"]:
            ran.clear()
            handle.signal("late") if event == "signal" else handle.cancel()

    @app.workflow(retention=60)
    async def run() -> str:
        await flow.signal("first")
        try:
            await (flow.signal("late") if event == "signal" else step.run())
        except flow.Cancelled:
            return "cancel"
        return "signal"

    handle = run.enqueue()
    drain()
    ran.append("armed")
    handle.signal("first")
    drain()
    assert (handle.result(0), ran) == (event, [])


def test_bad_signals_get_clear_errors(app, drain):
    @app.task(delay=60)
    def plain() -> None:
        pass

    @app.workflow
    async def run() -> None:
        await flow.signal("ok", type=Approval)

    with pytest.raises(UsageError, match="not a workflow"):
        plain.enqueue().signal("ok")
    handle = run.enqueue()
    with pytest.raises(UsageError, match="a signal's name"):
        handle.signal("")
    with pytest.raises(PayloadError):
        handle.signal("ok", object())
    handle.cancel()
    with pytest.raises(TaskStateError, match="has ended and is archived"):
        handle.signal("ok")
    app.inspector.run_task("default", handle.id)
    handle.signal("ok", {"by": "ann"})
    drain()
    with pytest.raises(TaskNotFoundError, match="no run"):
        handle.signal("ok")


@pytest.fixture
def order(app, where, ran):
    @app.task(queue=where, unique=Unique(by="name"), delay=100)
    def step(name: str) -> None:
        ran.append(name)

    @app.workflow(retention=600)
    async def order(names: list[str], slow_refund: bool = False) -> None:
        try:
            await flow.all(step.run(name) for name in names)
        except flow.Cancelled:
            await step.using(delay=100 * slow_refund).run("refund")
            raise

    order.step = step
    return order


def test_a_cancel_is_raised_at_the_await_and_takes_only_the_runs_own_steps(order, drain, kit, ran, leftovers):
    order.step.enqueue("was there")
    handle = order.enqueue(["own", "own", "was there", "joined", "refused"])
    drain()
    other = order.enqueue(["joined"])
    order.step.using(if_duplicate="return").enqueue("refused")
    drain()
    assert handle.cancel()
    drain()
    assert (ran, handle.info().last_error) == (["refund"], "soloq: task cancelled")
    assert [step.state for step in handle.steps()] == ["cancelled"] * 5 + ["succeeded"]
    kit.advance(100)
    drain()
    assert (sorted(ran[1:]), other.info().state, leftovers()) == (
        ["joined", "refused", "was there"],
        "completed",
        [],
    )


def test_a_step_that_was_replaced_outlives_its_run(app, where, drain, kit, ran):
    @app.task(queue=where, unique=Unique.latest(by="key"), delay=10)
    def step(key: str, value: int) -> None:
        ran.append(value)

    @app.workflow
    async def run() -> None:
        await step.run("k", 1)

    handle = run.enqueue()
    drain()
    step.enqueue("k", 2)
    handle.cancel()
    drain()
    kit.advance(10)
    drain()
    assert ran == [2]


def test_a_forced_cancel_is_final_and_the_run_can_still_be_run_again(app, order, drain, kit, ran, leftovers):
    handle = order.enqueue(["a"], slow_refund=True)
    drain()
    handle.cancel()
    drain()
    assert app.inspector.timeline("default", handle.id).cancel_requested
    handle.cancel(force=True)
    assert handle.info().state == "archived"
    drain()
    kit.advance(100)
    assert (drain(), leftovers()) == (0, [])
    with pytest.raises(RunCleanedUpError):
        app.inspector.run_task("default", handle.id)
    resume(app, handle)
    drain()
    kit.advance(100)
    drain()
    assert (ran, handle.info().state) == (["a"], "completed")


def test_cancelling_in_bulk_is_never_the_second_cancel(app, order, drain, ran):
    handles = [order.enqueue([f"s{n}"]) for n in range(3)]
    drain()
    for state in "scheduled", "pending":
        app.inspector.apply_all("cancel", "default", state, type=order.name)
    drain()
    assert "refund" in ran
    assert [handle.steps()[-1].state for handle in handles] == ["succeeded"] * 3


def test_a_cancel_reaches_children_and_running_steps(app, order, where, drain, ran):
    @app.workflow(queue=where)
    async def parent() -> None:
        await order.run(["a"])

    handle = parent.enqueue()
    drain()
    child = order.handle(handle.steps()[0].task_id)
    step = order.step.handle(child.steps()[0].task_id)
    app.inspector.run_task(where, step.id)
    hand = Hand(app.client.store, where)
    (attempt,) = hand.claim()
    handle.cancel()
    drain()
    assert (ran, step.info().cancel_requested) == ([], True)
    hand.settle(attempt, "cancel")
    drain()
    assert ran == ["refund"]
    assert {each.info().state for each in (handle, child, step)} == {"archived"}


def test_a_cancel_between_two_awaits_is_raised_at_the_next(app, drain, hand, ran):
    @app.task
    def step(name: str) -> None:
        ran.append(name)

    @app.workflow(retention=60)
    async def run() -> str:
        await step.run("first")
        try:
            await flow.all([step.run("second"), step.run("third")])
        except flow.Cancelled:
            await step.run("clean up")
        return "went on"

    handle = run.enqueue()
    burst(app, max_tasks=2, concurrency=1)
    handle.cancel()
    drain()
    assert (handle.result(0), ran) == ("went on", ["first", "clean up"])


@pytest.mark.parametrize("action", ["delete_task", "archive_task"])
def test_removing_a_run_releases_a_large_fan_out(app, order, where, drain, action, leftovers):
    handle = order.enqueue([str(n) for n in range(400)])
    drain()
    getattr(app.inspector, action)("default", handle.id, force=True)
    drain()
    assert (app.inspector.stats([where])[0].scheduled, leftovers()) == (0, [])


@pytest.mark.parametrize("event", ["cancel", "timeout"])
def test_running_again_repeats_a_failed_clean_up_and_not_what_it_was_for(app, drain, kit, ran, event):
    @app.task(max_retry=0)
    def refund() -> None:
        ran.append("refund")
        assert len(ran) > 1

    @app.workflow
    async def run() -> None:
        try:
            await flow.signal("packed", timeout=60)
        except (flow.Cancelled, TimeoutError):
            await refund.run()
            raise

    handle = run.enqueue()
    drain()
    handle.cancel() if event == "cancel" else kit.advance(60)
    drain()
    resume(app, handle)
    drain()
    assert (ran, handle.info().state) == (["refund"] * 2, "archived")
    resume(app, handle)
    handle.signal("packed")
    drain()
    with pytest.raises(TaskNotFoundError):
        handle.info()
