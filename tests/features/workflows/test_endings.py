"""Cancels, deadlines and held runs: a run that does not succeed cleans up."""

from datetime import UTC, datetime, timedelta

import pytest

from soloq import TaskFailedError, TaskStateError, flow
from soloq.app.arguments import Results
from soloq.testing.queue import IsolatedQueue
from tests.features.workflows.conftest import Shop
from tests.support.workers import Hand, burst


@pytest.mark.parametrize("outcome", ["complete", "cancel"])
def test_a_cancel_waits_for_the_running_step_and_keeps_its_result(app, do, where, ran, drain, outcome):
    @do.workflow
    async def order() -> None:
        try:
            await do("charge").with_undo(lambda receipt: do(f"refund {receipt}"))
        except flow.Cancelled:
            await do("apologize")
            raise

    handle, hand = order.enqueue(), Hand(app.client.store, where)
    burst(app, concurrency=1, max_tasks=1, queues=["default"])
    (charge,) = hand.claim()
    handle.cancel()
    drain()
    assert (ran, handle.info().state) == ([], "scheduled")
    charge.result = b'"R1"' if outcome == "complete" else None
    hand.settle(charge, outcome, retention=charge.message.retention)
    drain()
    assert (ran, handle.info().ended) == (
        ["apologize"] + ["refund R1"] * (outcome == "complete"),
        "cancelled",
    )


ENDINGS = {
    "two cancels": lambda app, handle, wait: (handle.cancel(), handle.cancel()),
    "cancels during the clean-up": lambda app, handle, wait: (handle.cancel(), wait(0), handle.cancel()),
    "archive": lambda app, handle, wait: app.inspector.archive_task("default", handle.id),
    "tag": lambda app, handle, wait: app.inspector.apply_all("cancel", "default", tag="order"),
    "deadline": lambda app, handle, wait: wait(51),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_ending_raises_in_the_body_and_then_undoes(app, do, ran, drain, wait, ending, leftovers):
    @do.workflow
    async def order() -> None:
        await do.charge()
        try:
            await flow.all(do("pack"), flow.signal("approved"))
        except flow.Cancelled as error:
            await do(type(error).__name__)
            await flow.sleep(1)
            raise

    do.slow |= {"pack", "Cancelled", "DeadlineExceeded", "refund"}
    handle = order.using(tags="order", deadline=datetime.now(UTC) + timedelta(seconds=50)).enqueue()
    drain()
    ENDINGS[ending](app, handle, wait)
    for seconds in 0, 100, 1, 100:
        wait(seconds)
    raised = "DeadlineExceeded" if ending == "deadline" else "Cancelled"
    ended = {"archive": "archived", "deadline": "failed"}.get(ending, "cancelled")
    assert (ran, handle.info().ended, leftovers()) == (["charge", raised, "refund"], ended, [])
    assert ending != "deadline" or "the run's deadline passed" in handle.info().last_error


@pytest.mark.parametrize("ending", ["two cancels", "deadline"])
def test_an_ending_spares_the_clean_up_after_a_failure(app, do, ran, drain, wait, ending):
    @do.workflow
    async def order() -> None:
        try:
            await do("ship")
        except TaskFailedError:
            await do("refund")
            await do("apologize")
        await do("ship again")

    do.broken.add("ship")
    do.slow.add("refund")
    handle = order.using(deadline=datetime.now(UTC) + timedelta(seconds=50)).enqueue()
    drain()
    ENDINGS[ending](app, handle, wait)
    wait(0)
    wait(100)
    assert (ran, handle.info().state) == (["ship", "refund", "apologize"], "archived")


def test_only_force_skips_the_clean_up_or_deletes_a_live_run(app, do, ran, drain, leftovers):
    @do.workflow
    async def order() -> None:
        await do.charge()
        await do("pack")

    do.slow.add("pack")
    forced, deleted = order.enqueue(), order.enqueue()
    drain()
    with pytest.raises(TaskStateError, match="would not clean up"):
        app.inspector.delete_task("default", deleted.id)
    app.inspector.delete_task("default", deleted.id, force=True)
    forced.cancel(force=True)
    assert forced.info().state == "archived"
    drain()
    assert (ran, leftovers()) == (["charge"] * 2, [])


@pytest.mark.parametrize("when", ["waiting for its retry", "as it fails"])
def test_a_cancel_holds_through_a_retry(app, do, ran, drain, when):
    @app.middleware
    def cancel_late(task):
        try:
            yield
        except TaskFailedError:
            if when == "as it fails":
                handle.cancel()
            raise

    @do.workflow
    async def order() -> None:
        await do.charge()
        await do("ship")

    do.broken.add("ship")
    handle = order.using(max_retry=5).enqueue()
    drain()
    handle.cancel()
    drain()
    assert (ran, handle.info().ended) == (["charge", "ship", "refund"], "cancelled")


@pytest.mark.parametrize("is_child", [False, True])
def test_a_new_run_waits_for_a_holder_that_is_stopping_and_then_starts_its_own(
    app, do, where, ran, drain, is_child, leftovers
):
    async def inner() -> str:
        return await do("render")

    child = do.workflow(inner, name="child", unique=True)

    @do.workflow
    async def order() -> str:
        return await (child.run() if is_child else do("render", unique=True))

    first, hand = order.enqueue(), Hand(app.client.store, where)
    burst(app, concurrency=1, max_tasks=1 + is_child, queues=["default"])
    (render,) = hand.claim()
    first.cancel()
    drain()
    second = order.enqueue()
    drain()
    hand.settle(render, "cancel")
    drain()
    assert (first.info().ended, second.result(0), ran, leftovers()) == ("cancelled", "RENDER", ["render"], [])


@pytest.mark.parametrize("where", ["default"])
def test_a_tags_cancel_takes_a_step_that_hundreds_of_its_runs_share(app, do, ran, drain, wait):
    @do.workflow
    async def order() -> None:
        await do("logo", unique=True)

    do.slow.add("logo")
    app.client.enqueue_many(order.using(tags="acme").task() for _ in range(250))
    burst(app, concurrency=50)
    assert app.inspector.apply_all("cancel", "default", tag="acme").skipped == 0
    wait(100)
    assert (ran, app.inspector.queue_info("default").archived) == ([], 251)


async def as_released(do):
    await do.charge()
    await do("label")
    try:
        await flow.signal("packed")
    except flow.Cancelled:
        await do("apologize")
        raise


async def with_a_new_step(do):
    await do("check")


async def reordered(do):
    await do("label")
    await do.charge()
    await flow.signal("packed")


async def returning_early(do):
    await do.charge()


async def with_a_bug(do):
    await do.charge()
    raise KeyError("typo")


async def with_another_result(do):
    step = do.charge()
    step.read = Results("do", count).read
    await step


def count() -> int:
    return 0


@pytest.fixture
def deploy(new_app, ran, where):
    def deploy(body, queue=where):
        do = Shop(new_app(), queue, ran)

        @do.workflow
        async def order() -> None:
            await body(do)

        order.drain = lambda **options: IsolatedQueue(do.app, None).drain(raises=False, **options)
        return order

    return deploy


@pytest.mark.parametrize(
    ("edited", "text"),
    [
        (with_a_new_step, 'asked for <step do {"name":"check"}> before step 0'),
        (reordered, "sort any set"),
        (returning_early, "It returned before step 2"),
        (with_a_bug, "raised KeyError ('typo') before step 2"),
        (with_another_result, "can no longer read step 0"),
    ],
)
@pytest.mark.parametrize("where", ["default"])
def test_a_run_whose_code_changed_is_held_for_as_long_as_it_takes(deploy, kit, redis, ran, edited, text):
    old, new = deploy(as_released), deploy(edited)
    handle = old.enqueue()
    old.drain()
    handle.signal("packed")
    for _ in range(2):
        new.drain()
        kit.advance(2 * 86400)
    error = handle.info().last_error
    assert (error.partition(":")[0], text in error, redis.zcard("asynq:{default}:runs:held")) == (
        "RunHeldError", True, 1,
    )  # fmt: skip
    old.drain()
    assert (ran, handle.info().state, handle.info().last_error) == (["charge", "label"], "completed", None)


def test_a_held_run_that_is_cancelled_is_undone_at_once_and_cleans_up_later(deploy, kit, ran, leftovers):
    old, new = deploy(as_released), deploy(with_a_new_step)
    handle = old.enqueue()
    old.drain()
    handle.cancel()
    new.drain()
    assert (ran[2:], handle.info().last_error.partition(":")[0]) == (["refund"], "RunHeldError")
    kit.advance(60)
    old.drain()
    info = handle.info()
    assert (ran[2:], info.last_error, leftovers()) == (["refund", "apologize"], "soloq: task cancelled", [])


@pytest.mark.parametrize("where", ["other"])
def test_a_step_whose_queue_is_changed_while_it_is_pending_runs_once(deploy, kit, ran):
    old, new = deploy(returning_early), deploy(returning_early, "third")
    handle = old.enqueue()
    old.drain(queues=["default"])
    kit.advance(31)
    new.drain(queues=["default", "third"])
    new.drain()
    assert (ran, handle.info().state) == (["charge"], "completed")


@pytest.mark.parametrize("where", ["other"])
@pytest.mark.parametrize("ending", ["two cancels", "archive", "tag"])
def test_a_cancel_stops_steps_in_other_queues_while_the_run_has_no_worker(app, do, ran, drain, ending):
    @do.workflow
    async def order() -> None:
        await do("ship")

    handle = order.using(tags="order").enqueue()
    drain(queues=["default"])
    ENDINGS[ending](app, handle, None)
    drain(queues=["other"])
    drain()
    assert (ran, handle.info().state) == ([], "archived")


@pytest.mark.parametrize("force", [False, True])
def test_a_step_that_its_run_cancelled_cannot_be_run_by_hand(app, do, where, ran, drain, wait, force):
    @do.workflow
    async def order() -> None:
        await do.charge()

    do.slow.add("charge")
    handle = order.enqueue()
    drain()
    handle.cancel(force=force)
    drain()
    assert app.inspector.apply_all("run", where, "archived", type="do").skipped == 1
    app.inspector.run_task("default", handle.id)
    drain()
    wait(100)
    assert (ran, handle.info().state) == (["charge"], "completed")


@pytest.mark.parametrize("first_end", ["forced", "completed"])
def test_a_run_that_is_run_again_and_cancelled_at_once_runs_its_own_clean_up(app, do, ran, drain, first_end):
    @do.workflow
    async def order() -> None:
        try:
            await do("charge")
            await flow.signal("packed")
        except flow.Cancelled:
            await do("refund")
            raise

    handle = order.enqueue()
    drain()
    if first_end == "forced":
        handle.cancel(force=True)
        app.inspector.run_task("default", handle.id)
    else:
        handle.signal("packed")
        drain()
        app.inspector.rewind_run("default", handle.id, 1)
    handle.cancel()
    drain()
    assert (ran, handle.info().ended) == (["charge", "refund"], "cancelled")


@pytest.mark.parametrize("choice", ["resume", "rewind"])
def test_a_run_that_cleaned_up_does_not_do_so_again_if_it_is_cancelled_before_it_goes_on(
    app, do, ran, drain, choice
):
    @do.workflow
    async def order() -> None:
        try:
            await do("charge")
            await do("ship")
        except (TaskFailedError, flow.Cancelled):
            await do("refund")
            raise

    do.broken.add("ship")
    handle = order.enqueue()
    drain()
    getattr(app.inspector, f"{choice}_run")("default", handle.id, *[1] * (choice == "rewind"))
    handle.cancel()
    drain()
    assert (ran, handle.info().ended) == (["charge", "ship", "refund"], "cancelled")
