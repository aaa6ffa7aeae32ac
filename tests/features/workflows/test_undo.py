"""Undos, and running a failed run again."""

import pytest

from soloq import (
    DuplicateTaskError,
    RevokeTask,
    RunCleanedUpError,
    Snooze,
    TaskFailedError,
    TaskIDConflictError,
    TaskStateError,
    Unique,
    UsageError,
    flow,
)
from soloq.features.workflows import presentation, runs
from tests.features.workflows.conftest import resume
from tests.support.workers import Hand, burst


@pytest.fixture(params=["default", pytest.param("other", marks=pytest.mark.long)])
def where(request):
    """The quick suite leaves other queues to the ledger's model."""
    return request.param


def preview(app, handle, rewind_to=None):
    store = app.client.store
    _, journal = store.run(runs.read_run(store, handle.queue, handle.id))
    return [entry.arguments.decode().split('"')[3] for entry in runs.preview(journal, rewind_to)]


def test_undos_run_newest_first_and_only_if_the_run_does_not_succeed(app, do, ran, drain, leftovers):
    archived = []
    app.on_archive(lambda task, error: archived.append((task.type, type(error))))

    @do.workflow
    async def order() -> None:
        await do("reserve").with_undo(do("release"))
        await do.charge()
        await do("label").with_undo(lambda label: do(f"void {label}"))
        await do("ship").with_undo(lambda _: do("recall"))

    order.enqueue()
    drain()
    assert ran == ["reserve", "charge", "label", "ship"]
    ran.clear()
    do.broken.add("ship")
    handle = order.enqueue()
    drain()
    assert ran[3:] == ["ship", "void LABEL", "refund", "release"]
    info = handle.info()
    assert (info.state, info.ended, "ship is broken" in info.last_error) == ("archived", "failed", True)
    assert (archived, leftovers()) == ([("do", AssertionError), ("order", TaskFailedError)], [])


@pytest.mark.parametrize(("attempt", "undone"), [("none", False), ("fails", True), ("snoozes", True)])
def test_an_undo_that_is_a_step_runs_if_any_attempt_began(app, do, where, ran, drain, attempt, undone):
    @app.task(queue=where, delay=100 * (attempt == "none"))
    def charge() -> None:
        raise Snooze(100) if attempt == "snoozes" else ValueError

    @do.workflow
    async def order() -> None:
        await charge.run().with_undo(do("refund"))

    handle = order.enqueue()
    drain()
    handle.cancel()
    drain()
    assert (ran, handle.info().ended) == (["refund"] * undone, "cancelled")


def test_the_undos_of_a_fan_out_go_together_and_one_that_fails_holds_up_the_rest(app, do, ran, drain, wait):
    @do.workflow
    async def order() -> None:
        await do.charge()
        await flow.all(do(f"book {n}").with_undo(do(f"drop {n}")) for n in range(5))
        raise ValueError("no flight")

    do.slow.add("drop 4")
    do.broken.add("drop 1")
    handle = order.enqueue()
    drain()
    assert sorted(ran[6:]) == [f"drop {n}" for n in range(4)]
    handle.cancel()
    wait(100)
    error = handle.info().last_error
    assert (ran[10:], handle.info().state) == (["drop 4"], "archived")
    assert error.startswith("UndoFailedError: undo failed") and "no flight" in error
    with pytest.raises(TaskStateError, match="undoing is not finished"):
        resume(app, handle, 0)
    do.broken.clear()
    app.inspector.run_task("default", handle.id)
    drain()
    assert (ran[11:], handle.info().last_error) == (["drop 1", "refund"], "ValueError: no flight")
    assert len(set(do.ids_of("drop 1"))) == 1


def test_undos_come_after_the_runs_retries_and_its_own_clean_up(do, ran, drain, wait):
    @do.workflow
    async def order(apologizes: bool) -> None:
        await do.charge()
        try:
            await do("ship")
        except TaskFailedError:
            if apologizes:
                await do("apologize")
            raise

    do.broken.add("ship")
    for apologizes in False, True:
        order.using(max_retry=1).enqueue(apologizes)
        drain()
        wait(60)
    assert ran == ["charge", "ship", "ship", "refund", "charge", "ship", "apologize", "refund"]
    assert len(set(do.ids_of("ship"))) == 2


def test_an_undone_run_starts_anew_from_the_first_step_that_was_undone(app, do, ran, drain):
    keys = []

    @do.workflow
    async def order() -> list:
        await do("check")
        keys.append(flow.uuid())
        await do.charge()
        approval = await flow.signal("approved")
        await do("ship")
        return [approval, str(keys[-1])]

    do.broken.add("ship")
    handle = order.enqueue()
    for value in "read", "unread":
        handle.signal("approved", value)
    drain()
    assert ran == ["check", "charge", "ship", "refund"]
    do.broken.clear()
    app.inspector.run_task("default", handle.id)
    drain()
    assert (ran[4:], handle.info().state) == (["charge"], "scheduled")
    handle.signal("approved", "new")
    drain()
    assert (handle.result(0)[0], len(set(keys)), handle.info().last_error) == ("new", 2, None)
    assert [len(set(do.ids_of(name))) for name in ("check", "charge", "ship")] == [1, 2, 2]


@pytest.mark.parametrize("ending", ["failure", "cancel", "flag", "own error", "child"])
@pytest.mark.parametrize("rewinds", [False, True])
def test_a_run_that_cleaned_up_by_itself_is_not_retried_and_needs_a_choice(
    app, do, ran, drain, wait, ending, rewinds
):
    async def pay_and_ship() -> None:
        await do("charge")
        try:
            if ending == "own error":
                assert not do.broken
            shipped = await flow.all([do("ship")], errors="return" if ending == "flag" else "raise")
        except (Exception, flow.Cancelled):
            await do("refund")
            raise
        if isinstance(shipped[0], Exception):
            await do("refund")
            raise ValueError("not shipped")

    child = do.workflow(pay_and_ship, name="child")

    async def order() -> None:
        await (child.run() if ending == "child" else pay_and_ship())

    (do.slow if ending == "cancel" else do.broken).add("ship")
    handle = do.workflow(order, max_retry=3, retry_delay=1).enqueue()
    drain()
    if ending == "cancel":
        handle.cancel()
    wait(5)
    assert (ran[-1], ran.count("refund"), handle.info().state) == ("refund", 1, "archived")
    do.broken.clear()
    ran.clear()
    with pytest.raises(RunCleanedUpError, match="Resume the run"):
        app.inspector.run_task("default", handle.id)
    assert app.inspector.apply_all("run", "default", "archived", type="order").skipped == 1
    resume(app, handle, 0 if rewinds else None)
    drain()
    wait(100)
    assert (ran, handle.info().state) == (["charge"] * rewinds + ["ship"], "completed")


def test_a_run_that_needs_a_choice_does_not_go_on_when_gos_tools_run_it(app, do, ran, drain, redis):
    @do.workflow
    async def order() -> None:
        await do("charge")
        try:
            await do("ship")
        finally:
            await do("refund")

    do.broken.add("ship")
    handle = order.enqueue()
    drain()
    assert (preview(app, handle), preview(app, handle, 0)) == (["ship"], ["charge", "ship", "refund"])
    with pytest.raises(UsageError, match="no step 9"):
        resume(app, handle, 9)
    redis.zrem("asynq:{default}:archived", handle.id)
    redis.hset(f"asynq:{{default}}:t:{handle.id}", "state", "pending")
    redis.lpush("asynq:{default}:pending", handle.id)
    drain()
    assert (len(ran), handle.info().last_error.partition(":")[0]) == (3, "RunCleanedUpError")


def test_a_loop_that_tries_a_step_again_is_no_clean_up(do, ran, drain, wait):
    @do.workflow
    async def order() -> None:
        for _ in range(2):
            try:
                return await do("ship")
            except TaskFailedError:
                continue
        raise ValueError

    do.broken.add("ship")
    handle = order.using(max_retry=1).enqueue()
    drain()
    do.broken.clear()
    wait(60)
    assert (len(ran), handle.info().state, handle.info().last_error) == (3, "completed", None)


@pytest.mark.parametrize("ending", ["cancel", "archive", "force"])
@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("where", ["other"])
def test_a_step_that_succeeded_while_its_run_had_no_worker_is_not_done_again(
    app, do, ran, drain, ending, depth, leftovers
):
    async def order(depth: int) -> None:
        await (order_workflow.run(depth - 1) if depth else do("charge"))
        await flow.sleep(0 if "again" in ran else 100)

    order_workflow = do.workflow(order)
    handle = order_workflow.enqueue(depth)
    drain(queues=["default"])
    drain(queues=["other"])
    app.inspector.archive_task("default", handle.id) if ending == "archive" else handle.cancel(
        force=ending == "force"
    )
    drain()
    assert handle.info().state == "archived"
    ran.append("again")
    app.inspector.run_task("default", handle.id)
    drain()
    assert (ran, handle.info().state, leftovers()) == (["charge", "again"], "completed", [])


def test_a_step_keeps_its_id_through_cancels_and_resuming_even_if_its_record_is_gone(app, do, where, drain):
    @do.workflow
    async def order() -> None:
        await do("charge")

    do.broken.add("charge")
    handle = order.enqueue()
    for _ in range(2):
        drain()
        app.inspector.apply_all("delete", where, "archived", type="do")
        app.inspector.run_task("default", handle.id)
    drain()
    assert (len(do.ids), len(set(do.ids))) == (3, 1)


def test_the_records_of_runs_outlast_the_bounds_of_the_archive(app, do, where, ran, drain, wait):
    async def child(n: int) -> None:
        await do(f"charge {n}")
        await flow.all(do("page") for _ in range(10))

    pay = do.workflow(child, name="child", retention=0)

    @do.workflow
    async def order() -> None:
        await flow.all(pay.run(n) for n in range(3))

    do.slow.add("page")
    handle = order.enqueue()
    drain()
    for queue in {"default", where}:
        app.inspector.set_archive_limits(queue, max_cancelled=2, max_count=1, max_age=300)
    app.inspector.archive_task("default", handle.id)
    drain()
    assert app.inspector.queue_info(where).archived == (6 if where == "default" else 2)
    app.inspector.run_task("default", handle.id)
    drain()
    handle.cancel()
    drain()
    assert len(ran) == 3
    # The children have no retention, and so go at `max_age`.
    wait(400)
    app.inspector.run_task("default", handle.id)
    drain()
    assert (len(ran), "record of its child run is gone" in handle.info().last_error) == (3, True)
    with pytest.raises(RunCleanedUpError):
        app.inspector.run_task("default", handle.id)
    resume(app, handle)
    drain()
    assert len(ran) == 6


def test_a_completed_run_that_is_run_again_is_really_afresh(app, do, drain):
    @do.workflow
    async def order() -> str:
        await do("x" * 1000)
        return await flow.signal("approved")

    handle = order.enqueue()
    handle.signal("approved", "first", id=1)
    handle.signal("approved", "unread")
    drain()
    size = app.inspector.timeline("default", handle.id).journal_bytes
    app.inspector.run_task("default", handle.id, state="completed")
    drain()
    assert app.inspector.timeline("default", handle.id).journal_bytes < size
    assert handle.signal("approved", "second", id=1)
    drain()
    assert (handle.result(0), len(set(do.ids))) == ("second", 2)


@pytest.mark.parametrize("child_is", ["finished", "live"])
def test_a_rewind_past_a_child_goes_on(app, do, where, ran, drain, child_is, leftovers):
    async def pack() -> None:
        await do("pack")

    child = do.workflow(pack, name="child", unique=True)

    @do.workflow
    async def order() -> None:
        await child.run()
        await flow.signal("go")

    handle, hand = order.enqueue(), Hand(app.client.store, where)
    burst(app, concurrency=1, max_tasks=2, queues=["default"])
    held = hand.claim() if child_is == "live" else []
    drain()
    handle.cancel(force=True)
    resume(app, handle, 0)
    drain()
    for attempt in held:
        hand.settle(attempt, "cancel")
    handle.signal("go")
    drain()
    assert (len(ran), handle.info().state, leftovers()) == (2 - len(held), "completed", [])


@pytest.mark.parametrize("why", ["misuse", "revoke", "crash", "bad step", "bad result"])
def test_undos_run_at_every_kind_of_failure(app, do, ran, drain, hand, kit, wait, why):
    async def order() -> object:
        await do("charge").with_undo(lambda receipt: do("refund"))
        if why == "bad step":
            await do("ship", tags=[f"own:{n}" for n in range(16)])
        await flow.signal("go")
        if why == "revoke":
            raise RevokeTask
        return object() if why == "bad result" else do.task("directly")

    handle = do.workflow(order, max_retry=0, tags="order").enqueue()
    drain()
    if why != "bad step":
        handle.signal("go")
    for _ in range(7 * (why == "crash")):
        kit.advance(2)
        hand.run_maintenance()
        assert hand.claim()
        hand.crash()
    wait(30)
    assert ran == ["charge", "refund"]
    assert why == "revoke" or handle.info().state == "archived"


def test_a_stale_wake_during_undoing_repeats_no_undo(app, do, ran, drain, wait):
    @do.workflow
    async def order() -> None:
        await do("reserve").with_undo(do("release"))
        await do.charge()
        raise ValueError

    do.slow |= {"refund", "release"}
    handle = order.enqueue()
    for _ in range(2):
        drain()
        app.inspector.run_task("default", handle.id)
        handle.signal("noise")
        drain()
        wait(100)
    assert (ran[2:], handle.info().state) == (["refund", "release"], "archived")


def test_a_child_that_succeeded_is_undone_only_by_the_undo_of_its_step(do, ran, drain):
    async def pay() -> None:
        await do.charge()

    child = do.workflow(pay, name="child")

    @do.workflow
    async def order() -> None:
        await child.run().with_undo(do("reverse"))
        raise ValueError

    order.enqueue()
    drain()
    assert ran == ["charge", "reverse"]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda do: do("a", unique=True).with_undo(do("b")), "Put that policy on the workflow"),
        (lambda do: do("a", task_id="one").with_undo(do("b")), "Put that policy on the workflow"),
        (lambda do: do("a").with_undo(do.task), "with_undo takes a step"),
        (lambda do: do("a").with_undo(do("b")).with_undo(do("c")), "with_undo once"),
        (lambda do: do("a").with_undo(lambda: do("b")), "with_undo takes a step"),
        (lambda do: flow.first(a=do.charge(), b=flow.sleep(1)), "cannot be cancelled by losing a race"),
    ],
)
@pytest.mark.parametrize("where", ["default"])
def test_wrong_undos_are_refused(do, drain, body, text):
    @do.workflow
    async def order() -> None:
        await body(do)

    handle = order.enqueue()
    drain()
    assert text in handle.info().last_error


def test_a_crash_with_no_retry_left_still_lets_the_body_make_its_undo(app, do, ran, drain, hand, wait):
    async def order() -> None:
        await do("charge").with_undo(lambda receipt: do(f"refund {receipt}"))
        raise ValueError

    handle = do.workflow(order, max_retry=0).enqueue()
    burst(app, concurrency=1, max_tasks=1, queues=["default"])
    burst(app, concurrency=1, max_tasks=1, queues=[do.task.options.queue])
    app.inspector.run_task("default", handle.id) if handle.info().state == "scheduled" else None
    assert hand.claim()
    hand.crash()
    wait(2)
    assert (ran, handle.info().state) == (["charge", "refund CHARGE"], "archived")


@pytest.mark.parametrize("mistake", [lambda do: {}["id"], lambda do: None, lambda do: do.task("refund")])
@pytest.mark.parametrize("where", ["default"])
def test_a_run_whose_undo_function_fails_is_held_until_that_is_fixed(do, ran, drain, wait, mistake):
    make = [mistake]

    @do.workflow
    async def order() -> None:
        await do("charge", unique=Unique.serial()).with_undo(lambda _: make[0](do))
        await do("ship")

    handle = order.enqueue()
    drain()
    handle.cancel()
    drain()
    assert handle.info().last_error.startswith("RunHeldError: the undo function of 'do' fails for step 0")
    make[0] = lambda do: do("refund")
    wait(20)
    assert (ran, handle.info().ended) == (["charge", "refund"], "cancelled")


@pytest.mark.parametrize(("then_breaks", "expected"), [("pay 2", 1), ("ship", 2)])
def test_a_resumed_run_cleans_up_again_only_if_it_has_done_more(app, do, ran, drain, then_breaks, expected):
    @do.workflow
    async def order() -> None:
        try:
            for name in "pay 1", "pay 2", "ship":
                await do(name)
        except TaskFailedError:
            await do("refund")
            await do("apologize")
            raise

    do.broken = {"pay 2"}
    handle = order.enqueue()
    drain()
    do.broken = {then_breaks}
    resume(app, handle)
    drain()
    assert (len(set(do.ids_of("refund"))), ran.count("apologize"), handle.info().state) == (
        expected,
        expected,
        "archived",
    )


def test_a_resumed_run_cleans_up_again_if_its_failed_step_has_only_now_begun(app, do, where, ran, drain):
    @do.workflow
    async def order() -> None:
        try:
            await do("charge")
        except TaskFailedError:
            await do("refund")
            raise

    handle = order.enqueue()
    burst(app, concurrency=1, max_tasks=1, queues=["default"])
    app.inspector.cancel_task(where, handle.steps()[0].task_id)
    drain()
    do.broken = {"charge"}
    for _ in range(2):
        resume(app, handle)
        drain()
    assert ran == ["refund", "charge", "refund", "charge"]


def test_only_force_deletes_a_run_that_waits_to_be_run_again(app, do, drain):
    @do.workflow
    async def order() -> None:
        await do.charge()
        await do("ship")

    handle = order.enqueue()
    drain()
    app.inspector.rewind_run("default", handle.id, handle.steps()[-1].number)
    with pytest.raises(TaskStateError, match="would not clean up"):
        app.inspector.delete_task("default", handle.id)
    app.inspector.delete_task("default", handle.id, force=True)


@pytest.mark.parametrize("by", ["undo", "body"])
def test_a_failed_step_cannot_be_run_by_hand_once_its_run_has_cleaned_up(app, do, where, ran, drain, by):
    @do.workflow
    async def order() -> None:
        await (do.charge() if by == "undo" else do("charge"))
        try:
            await do("ship")
        except TaskFailedError:
            if by == "body":
                await do("refund")
            raise

    do.broken.add("ship")
    handle = order.enqueue()
    drain()
    do.broken.clear()
    with pytest.raises(TaskStateError, match=f"step of workflow run '{handle.id}'"):
        app.inspector.run_task(where, do.ids_of("ship")[0])
    resume(app, handle)
    drain()
    assert (ran.count("ship"), handle.info().state) == (2, "completed")


@pytest.mark.parametrize("where", ["default"])
def test_only_force_removes_a_run_whose_undo_failed(app, do, drain, wait):
    async def fulfil() -> None:
        await do.charge()
        raise ValueError

    order = do.workflow(fulfil, task_id="order", reuse_id=True, retention=0)
    do.broken.add("refund")
    handle = order.enqueue()
    drain()
    app.inspector.set_archive_limits("default", max_age=100)
    wait(200)
    with pytest.raises(TaskStateError, match="undoing is not finished"):
        app.inspector.delete_task("default", handle.id)
    with pytest.raises(TaskIDConflictError, match="still owes an undo"):
        order.enqueue()
    assert [run.id for run in app.inspector.runs(which="undo_failed")] == ["order"]
    queued = app.inspector.apply("run", "default", [handle.id])
    assert (queued.done, queued.stopping) == (1, 0)
    with pytest.raises(TaskStateError, match="undoing is not finished"):
        app.inspector.delete_task("default", handle.id)
    app.inspector.delete_task("default", handle.id, force=True)
    assert app.inspector.run_counts() == {}


@pytest.fixture
def parent_of_failed_undo(do, where, drain):
    """A cancelled run that has reserved, and whose child could not refund."""

    async def pay() -> None:
        await do.charge()
        await flow.signal("packed")

    child = do.workflow(pay, name="child", queue=where)

    @do.workflow
    async def order() -> None:
        await do("reserve").with_undo(do("release"))
        await child.run()

    do.broken.add("refund")
    handle = order.enqueue()
    drain()
    handle.cancel()
    drain()
    return handle


@pytest.mark.parametrize("finished_by", ["parent", "child"])
def test_a_parent_owes_the_undo_that_its_child_failed_at(
    app, do, where, ran, drain, parent_of_failed_undo, finished_by, leftovers
):
    handle = parent_of_failed_undo
    assert handle.info().last_error.startswith("UndoFailedError: undo failed: 'child'")
    do.broken.clear()
    if finished_by == "child":
        app.inspector.run_task(where, handle.steps()[1].task_id)
        drain()
        with pytest.raises(TaskStateError, match="has cleaned up"):
            app.inspector.run_task(where, handle.steps()[1].task_id)
    app.inspector.run_task("default", handle.id)
    drain()
    assert (ran[2:], handle.info().ended, leftovers()) == (["refund", "refund", "release"], "cancelled", [])
    app.inspector.run_task("default", handle.id)
    drain()
    assert ran[5:] == ["reserve", "charge"]


@pytest.mark.parametrize("unique", [Unique(), Unique.latest(), Unique.serial()], ids=lambda u: u.policy)
def test_undos_wait_for_a_newer_run_of_their_key_and_say_why(app, do, where, ran, drain, unique):
    async def fulfil() -> None:
        await do("reserve").with_undo(do("release"))
        await do.charge()
        await flow.signal("packed")

    order, why = do.workflow(fulfil, unique=unique), "could undo that run's work"
    do.broken.add("refund")
    old = order.enqueue()
    drain()
    old.cancel()
    drain()
    do.broken.clear()
    newer = order.enqueue()
    drain()
    ran.clear()
    if unique.policy == "serial":
        app.inspector.run_task("default", old.id)
    else:
        for run_again in app.inspector.run_task, app.inspector.resume_run:
            with pytest.raises(DuplicateTaskError, match=f"{newer.id}.*{why}"):
                run_again("default", old.id)
    drain()
    assert (ran, why in presentation.advice(app.inspector.timeline("default", old.id))) == ([], True)
    app.inspector.run_task(where, do.ids_of("refund")[0])
    drain()
    assert ran == ["refund"]
    newer.signal("packed")
    drain()
    if unique.policy != "serial":
        app.inspector.run_task("default", old.id)
        drain()
    assert (ran, old.info().ended, newer.info().state) == (["refund", "release"], "cancelled", "completed")


@pytest.mark.parametrize("first_end", ["forced", "undo failed", "undone"])
@pytest.mark.parametrize("is_claimed", [False, True])
def test_a_run_that_is_cancelled_as_it_waits_to_run_again_is_refunded(
    app, do, ran, drain, first_end, is_claimed
):
    @do.workflow
    async def order() -> None:
        await do.charge()
        await flow.signal("packed")

    handle = order.enqueue()
    drain()
    if first_end == "undo failed":
        do.broken.add("refund")
    handle.cancel(force=first_end == "forced")
    drain()
    do.broken.clear()
    app.inspector.run_task("default", handle.id)
    hand = Hand(app.client.store)
    if is_claimed:
        # Meanwhile, maintenance lists the run as live.
        hand.claim()
        drain()
    handle.cancel()
    hand.crash()
    drain()
    assert (ran, handle.info().ended) == (
        ["charge", *["refund"] * (1 + (first_end == "undo failed"))],
        "cancelled",
    )


@pytest.mark.parametrize("where", ["default"])
def test_archiving_a_run_that_has_just_succeeded_needs_force(app, do, drain):
    @do.workflow
    async def order() -> None:
        await do.charge()

    handle = order.enqueue()
    drain()
    with pytest.raises(TaskStateError, match="has succeeded"):
        app.inspector.archive_task("default", handle.id)
    assert app.inspector.apply("archive", "default", [handle.id], force=True).done == 1


@pytest.mark.parametrize("is_rewound", [False, True])
def test_a_completed_run_that_is_cancelled_before_it_runs_again(app, do, ran, drain, is_rewound):
    @do.workflow
    async def order() -> None:
        await do.charge()
        await do("ship")

    handle = order.enqueue()
    drain()
    if is_rewound:
        app.inspector.rewind_run("default", handle.id, handle.steps()[-1].number)
    else:
        app.inspector.run_task("default", handle.id, state="completed")
    handle.cancel()
    drain()
    assert (ran, handle.info().ended) == (["charge", "ship", *["refund"] * is_rewound], "cancelled")


@pytest.mark.parametrize("has_own_undo", [False, True])
def test_running_all_that_is_archived_again_and_again_charges_once(app, do, where, ran, drain, has_own_undo):
    async def pay() -> None:
        await do.charge()
        await do("ship")

    child = do.workflow(pay, name="child", queue=where)

    @do.workflow
    async def order() -> None:
        if has_own_undo:
            await do("reserve").with_undo(do("release"))
        await child.run()

    do.broken |= {"ship", "refund"}
    handle = order.enqueue()
    drain()
    for mended in "refund", "ship":
        do.broken.remove(mended)
        ran.clear()
        for queue in {where, "default"}:
            app.inspector.apply_all("run", queue, "archived")
        drain()
    assert (handle.info().state, ran.count("charge"), ran.count("ship")) == ("completed", 1, 1)


@pytest.mark.parametrize("mended", [False, True])
def test_a_parent_waits_for_a_child_that_was_run_again_beside_it(
    app, do, where, ran, drain, parent_of_failed_undo, mended
):
    handle = parent_of_failed_undo
    if mended:
        do.broken.clear()
    app.inspector.run_task(where, handle.steps()[1].task_id)
    app.inspector.run_task("default", handle.id)
    drain(queues=["default"])
    drain()
    assert ran[-1] == ("release" if mended else "refund") and "release" not in ran[:-1]
    assert len(app.inspector.runs(which="undo_failed")) == 2 * (not mended)
