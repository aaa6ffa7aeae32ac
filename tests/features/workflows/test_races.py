"""flow.first, flow.start, and waits inside flow.all."""

from dataclasses import dataclass
from datetime import timedelta

import pytest

from soloq import flow


@pytest.fixture(params=["default", pytest.param("other", marks=pytest.mark.long)])
def where(request):
    """The quick suite leaves other queues to the ledger's model."""
    return request.param


def test_a_losing_step_is_cancelled_and_a_losing_wait_takes_no_signal(do, ran, drain, wait, leftovers):
    @do.workflow
    async def chat() -> list:
        turns = [await flow.first(reply=do(name), stop=flow.signal("stop")) for name in ("quick", "slow")]
        turns.append(await flow.first(stop=flow.signal("stop"), idle=flow.sleep(10)))
        await flow.sleep(10)
        return [*turns, await flow.signal("stop")]

    do.slow.add("slow")
    handle = chat.enqueue()
    drain()
    handle.signal("stop", 1)
    wait(0)
    wait(10)
    handle.signal("stop", 2)
    wait(100)
    assert [tuple(each) for each in handle.result(0)[:3]] == [("reply", "QUICK"), ("stop", 1), ("idle", None)]
    assert (handle.result(0)[3], ran, leftovers()) == (2, ["quick"], [])


@pytest.mark.parametrize(("signal_after", "winner"), [(5, "signal"), (15, "sleep")])
def test_the_earlier_side_wins_when_both_have_ended_and_stays_the_winner(
    do, kit, drain, signal_after, winner
):
    @do.workflow
    async def run() -> list[str]:
        first, _ = await flow.first(sleep=flow.sleep(10), signal=flow.signal("s"))
        tie, _ = await flow.first(b=flow.sleep(0), a=flow.sleep(0))
        await do(first)
        return [first, tie]

    handle = run.enqueue()
    drain()
    kit.advance(signal_after)
    handle.signal("s")
    kit.advance(20)
    drain()
    assert handle.result(0) == [winner, "b"]


def test_a_winner_that_failed_raises_and_the_race_is_run_again(app, do, ran, drain):
    @do.workflow
    async def run() -> str:
        return (await flow.first(answer=do("answer"), slow=do("slow"), stop=flow.signal("stop")))[0]

    do.broken.add("answer")
    do.slow.add("slow")
    handle = run.enqueue()
    drain()
    assert "answer is broken" in handle.info().last_error
    do.broken.clear()
    app.inspector.run_task("default", handle.id)
    drain()
    assert (handle.result(0), ran) == ("answer", ["answer"] * 2)


def test_a_race_that_is_over_when_it_begins_starts_no_step(app, do, where, ran, drain):
    @do.workflow
    async def run() -> list[str]:
        return [(await flow.first(reply=do("answer"), stop=flow.signal("stop")))[0] for _ in range(2)]

    handle = run.enqueue()
    handle.signal("stop")
    drain()
    assert (handle.result(0), ran, app.inspector.queue_info(where).archived) == (
        ["stop", "reply"],
        ["answer"],
        0,
    )


def test_what_was_over_before_a_race_began_counts_in_the_order_that_it_came(do, drain, kit):
    @do.workflow
    async def run() -> list[str]:
        due = flow.now() + timedelta(seconds=10)
        await flow.sleep(20)
        race = lambda: flow.first(due=flow.sleep(due), a=flow.signal("a"), b=flow.signal("b"))  # noqa: E731
        return [(await race())[0] for _ in range(4)]

    handle = run.enqueue()
    drain()
    for name in "bab":
        handle.signal(name)
    kit.advance(15)
    handle.signal("a")
    kit.advance(15)
    drain()
    assert handle.result(0) == ["b", "a", "b", "due"]


def test_all_takes_signals_and_sleeps(do, drain, wait):
    @do.workflow
    async def run() -> list:
        members = do("a"), flow.signal("s"), flow.signal("s"), flow.sleep(5), flow.signal("t", timeout=9)
        return [repr(each) for each in await flow.all(members, errors="return")]

    handle = run.enqueue()
    for value in 1, 2:
        drain()
        handle.signal("s", value)
    wait(5)
    assert handle.info().state == "scheduled"
    wait(5)
    assert handle.result(0)[:4] == ["'A'", "1", "2", "None"] and "TimeoutError" in handle.result(0)[4]


def test_a_started_step_outlasts_the_races_that_it_loses(do, ran, drain, wait):
    @do.workflow
    async def run() -> list:
        report = await flow.start(do("report"))
        while (await flow.first(done=report, tick=flow.sleep(40)))[0] == "tick":
            await do("remind")
        return [await report, await flow.all([report])]

    do.slow.add("report")
    handle = run.enqueue()
    for seconds in 0, 40, 40, 21:
        wait(seconds)
    assert (ran, handle.result(0)) == (["remind", "remind", "report"], ["REPORT", ["REPORT"]])


@pytest.mark.parametrize("then", ["succeeds", "fails", "is cancelled", "the body fails"])
def test_a_run_waits_for_the_steps_that_it_started(app, do, ran, drain, wait, then, leftovers):
    @do.workflow
    async def run() -> None:
        await flow.start(do("charge").with_undo(lambda _: do("refund")))
        await flow.start(do("mail"))
        await flow.sleep(1)
        assert then != "the body fails" or "fixed" in ran

    do.slow.add("mail")
    do.broken.add("mail" if then == "fails" else "")
    handle = run.enqueue()
    drain()
    wait(1)
    if then == "is cancelled":
        handle.cancel()
    wait(0)
    wait(100)
    expected = {"succeeds": ["mail"], "fails": ["mail", "refund"]}.get(then, ["refund"])
    assert (ran[1:], handle.info().state == "completed", leftovers()) == (expected, then == "succeeds", [])


def test_a_cancel_is_raised_at_the_await_of_a_started_step_and_not_at_an_earlier_one(do, ran, drain, wait):
    @do.workflow
    async def run() -> None:
        report = await flow.start(do("report"))
        await flow.first(done=report, tick=flow.sleep(1))
        try:
            await report
        except flow.Cancelled:
            await do("tidy")
            raise

    do.slow |= {"report", "tidy"}
    handle = run.enqueue()
    drain()
    wait(1)
    handle.cancel()
    wait(0)
    wait(100)
    assert (ran, handle.info().ended) == (["tidy"], "cancelled")


@pytest.mark.parametrize("then", ["returns", "fails", "is cancelled"])
def test_a_detached_step_is_enqueued_once_and_outlives_its_run(app, do, ran, drain, wait, then, leftovers):
    @do.workflow
    async def run() -> None:
        assert await flow.start(do("mail"), detach=True) is None
        assert then != "fails"
        await flow.sleep(50 * (then == "is cancelled"))

    do.slow.add("mail")
    handle = run.enqueue()
    drain()
    handle.cancel()
    drain()
    assert handle.info().state == ("completed" if then == "returns" else "archived")
    if then != "returns":
        app.inspector.run_task("default", handle.id)
    wait(100)
    wait(100)
    assert (ran, leftovers()) == (["mail"], [])


@dataclass
class Approval:
    by: str


@pytest.mark.parametrize("where", ["default"])
def test_a_signal_of_the_wrong_type_is_set_aside_and_one_id_counts_once(app, do, drain):
    @do.workflow
    async def run() -> list[str]:
        return [(await flow.signal("ok", type=Approval)).by for _ in range(2)]

    handle = run.enqueue()
    handle.signal("ok", 5)
    assert [handle.signal("ok", Approval("ann"), id="evt") for _ in range(2)] == [True, False]
    drain()
    assert len(app.inspector.timeline("default", handle.id).set_aside) == 1
    handle.signal("ok", {"by": "bob"}, id=7)
    drain()
    assert (handle.result(0), handle.signal("ok", id="7")) == (["ann", "bob"], False)


@pytest.mark.parametrize("where", ["default"])
def test_a_time_just_past_is_no_wait(do, drain):
    @do.workflow
    async def run() -> str:
        await flow.sleep(-0.001)
        try:
            await flow.signal("never", timeout=flow.now() - flow.now().replace(year=2999))
        except TimeoutError as error:
            return type(error).__name__

    handle = run.enqueue()
    drain()
    assert handle.result(0) == "TimeoutError"
