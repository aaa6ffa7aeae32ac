"""An operator's actions on tags and on whole states, where they meet runs and their steps."""

import pytest

from soloq import Unique, flow


@pytest.fixture
def work(app, where, ran):
    @app.task(queue=where, delay=10)
    def work(name: str) -> str:
        ran.append(name)
        return name

    return work


@pytest.fixture
def on_tag(app, where, drain):
    """Acts on a tag in the queue of the steps, and then in that of the runs."""

    def act(action, tag):
        queues = [queue for queue in dict.fromkeys([where, "default"]) if queue in app.inspector.queues()]
        force = {"force": True} if action == "delete" else {}
        results = [app.inspector.apply_all(action, queue, tag=tag, **force) for queue in queues]
        drain()
        return results

    return act


@pytest.fixture
def finish(kit, drain):
    def finish():
        for _ in range(2):
            kit.advance(11)
            drain()

    return finish


@pytest.mark.parametrize("action", ["cancel", "archive", "delete"])
@pytest.mark.parametrize("unique", [True, Unique.latest()], ids=["joined", "replaced"])
@pytest.mark.parametrize(("ended", "kept"), ["ab", "ba"])
def test_ending_one_upload_leaves_the_step_that_another_shares(
    app, work, ran, drain, on_tag, finish, leftovers, action, unique, ended, kept
):
    @app.workflow(retention=600)
    async def upload(name: str) -> list[str]:
        return list(await flow.all(work.using(unique=unique).run("logo"), work.run(name)))

    uploads = {}
    for name in "ab":
        uploads[name] = upload.using(tags=name).enqueue(name)
        drain()
    on_tag(action, ended)
    finish()
    assert (uploads[kept].result(0), sorted(ran), leftovers()) == (["logo", kept], [kept, "logo"], [])


def test_the_steps_of_a_shared_child_are_left_too(app, work, drain, on_tag, finish):
    @app.workflow(unique=True)
    async def child() -> str:
        return await work.run("logo")

    @app.workflow(retention=600)
    async def upload() -> str:
        return await child.run()

    first = upload.using(tags="a").enqueue()
    drain()
    second = upload.using(tags="b").enqueue()
    drain()
    on_tag("cancel", "a")
    finish()
    assert (first.info().last_error, second.result(0)) == ("soloq: task cancelled", "logo")


@pytest.mark.parametrize("in_child", [False, True])
def test_the_body_hears_a_cancel_and_no_repeat_of_it_stops_the_clean_up(
    app, work, ran, drain, on_tag, finish, in_child
):
    @app.workflow
    async def undo(name: str) -> None:
        await work.run(name)

    @app.workflow
    async def upload() -> None:
        try:
            await work.run("page")
        except flow.Cancelled:
            await (undo if in_child else work).run("refund")
            raise

    handle = upload.using(tags="a").enqueue()
    drain()
    on_tag("cancel", "a")
    again = on_tag("cancel", "a")
    finish()
    assert (ran, handle.info().last_error) == (["refund"], "soloq: task cancelled")
    errors = [str(error) for result in again for error in result.errors.values()]
    assert len(errors) == sum(result.skipped for result in again) == 1 + in_child
    assert any(f"workflow run {handle.id!r} in queue 'default' waits for it" in error for error in errors)


def test_a_long_cancel_does_not_catch_the_clean_up_that_starts_meanwhile(app, ran, drain, kit):
    @app.task(delay=10)
    def work(n: int) -> None:
        ran.append(n)

    @app.workflow
    async def upload() -> None:
        try:
            await flow.all(work.run(n) for n in range(300))
        except flow.Cancelled:
            await work.run(-1)
            raise

    upload.using(tags="a").enqueue()
    drain()
    app.inspector.apply_all("cancel", "default", tag="a", progress=lambda *_: drain())
    kit.advance(11)
    drain()
    assert ran == [-1]


@pytest.mark.parametrize("where", ["default"])
def test_a_task_that_only_runs_of_the_tag_wait_for_is_cancelled(app, work, ran, drain, on_tag, finish):
    shared = work.using(unique=True)

    @app.workflow
    async def upload() -> None:
        await shared.run("logo")

    shared.using(tags="acme").enqueue("logo")
    for _ in range(2):
        upload.using(tags="acme").enqueue()
    drain()
    [result] = on_tag("cancel", "acme")
    finish()
    assert (result.done, result.skipped, ran) == (3, 0, [])


def test_a_steps_own_tag_cancels_it(app, work, drain, on_tag, finish):
    @app.workflow(retention=600)
    async def upload() -> list[bool]:
        pages = [work.using(tags=name).run(name) for name in ("page:1", "page:12")]
        return [isinstance(page, str) for page in await flow.all(pages, errors="return")]

    handle = upload.using(tags="a").enqueue()
    drain()
    assert sum(result.done for result in on_tag("cancel", "page:1")) == 1
    finish()
    assert handle.result(0) == [False, True]


def test_a_step_with_too_many_tags_starts_nothing(app, work, drain):
    @app.workflow
    async def upload() -> None:
        await flow.all(work.run("fits"), work.using(tags="own").run("does not"))

    handle = upload.using(tags=[f"tag:{n}" for n in range(16)]).enqueue()
    drain()
    assert "would have 17 tags, counting the 16 of its run" in handle.info().last_error
    assert handle.steps() == []


@pytest.mark.parametrize("in_child", [False, True])
def test_a_failed_step_that_was_run_by_hand_is_not_done_again_by_its_run(app, where, ran, drain, in_child):
    @app.task(queue=where, max_retry=0)
    def charge() -> int:
        ran.append("charge")
        assert len(ran) > 1
        return len(ran)

    @app.workflow
    async def pay() -> int:
        return await charge.run()

    @app.workflow(retention=600)
    async def order() -> int:
        return await (pay if in_child else charge).run()

    handle = order.enqueue()
    drain()
    assert app.inspector.apply_all("run", where, "archived", type=charge.name).done == 1
    drain()
    app.inspector.run_task("default", handle.id)
    drain()
    assert (handle.result(0), len(ran)) == (2, 2)


@pytest.mark.parametrize("where", ["other"])
@pytest.mark.parametrize("count", [1, 600])
@pytest.mark.parametrize("by", ["handle", "id", "tag", "key"])
def test_a_cancel_keeps_the_results_of_steps_that_ended_while_the_run_had_no_worker(
    app, where, ran, drain, leftovers, count, by
):
    @app.task(queue=where)
    def charge(number: int) -> int:
        return number

    @app.task
    def refund(total: int) -> None:
        ran.append(total)

    @app.workflow(unique=Unique(key="order"), tags="order")
    async def order() -> None:
        receipts = await flow.all(charge.run(number + 1) for number in range(count))
        try:
            await flow.signal("packed")
        except flow.Cancelled:
            await refund.run(sum(receipts))
            raise

    handle = order.enqueue()
    drain(queues=["default"])
    assert drain(queues=[where]) == count
    {
        "handle": handle.cancel,
        "id": lambda: app.inspector.cancel_task("default", handle.id),
        "tag": lambda: app.inspector.apply_all("cancel", "default", tag="order"),
        "key": lambda: app.inspector.cancel_key(order.task()),
    }[by]()
    drain()
    assert (ran, handle.info().state, leftovers()) == ([count * (count + 1) // 2], "archived", [])


def test_a_cancelled_step_waits_for_its_delay_when_its_run_is_run_again(app, work, ran, drain, finish):
    @app.workflow(retention=3600)
    async def remind() -> str:
        return await work.run("later")

    handle = remind.enqueue()
    drain()
    handle.cancel()
    drain()
    app.inspector.run_task("default", handle.id)
    drain()
    assert (ran, [step.state for step in handle.steps()][-1]) == ([], "waiting")
    finish()
    assert (ran, handle.result(0)) == (["later"], "later")


@pytest.mark.parametrize("where", ["other"])
@pytest.mark.parametrize("removes_queue", [False, True])
def test_no_step_outlives_its_run(app, work, ran, drain, finish, leftovers, removes_queue):
    @app.workflow
    async def upload() -> None:
        await flow.all(work.run("plain"), work.using(tags="own").run("tagged"))

    handle = upload.enqueue()
    drain()
    app.inspector.delete_queue("default", force=True) if removes_queue else handle.cancel()
    assert [each.code for each in app.inspector.diagnose() if each.repairable] == []
    finish()
    assert (ran, leftovers()) == ([], [])
