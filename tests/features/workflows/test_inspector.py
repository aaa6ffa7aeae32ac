from datetime import UTC, datetime

import pytest

from soloq import Progress, TaskFilter, TaskNotFoundError, TaskStateError, UsageError, flow
from soloq.features.workflows import presentation, run_lists


@pytest.fixture
def pipeline(app):
    @app.task(queue="media", max_retry=0, name="page")
    def page(n: int) -> int:
        return 1 // (n != 3)

    @app.workflow(retention=60)
    async def pipeline(pages: int) -> None:
        flow.uuid()
        await flow.all((page.using(delay=100 * (n > 20)).run(n) for n in range(pages)), errors="return")
        await flow.signal("approved", timeout=600)

    return pipeline


def test_a_timeline_counts_a_fan_out_and_pages_through_it(app, pipeline, drain, kit):
    inspector, run = app.inspector, pipeline.enqueue(25)
    assert inspector.timeline("default", run.id).started_at is None
    drain()
    timeline = inspector.timeline("default", run.id)
    (stage,) = timeline.stages
    assert timeline.waiting_for == stage
    assert (stage.names, stage.size, len(stage.steps), stage.ended_at) == (["page"], 25, 10, None)
    assert stage.counts == {"succeeded": 20, "failed": 1, "waiting": 4}
    (failed,) = inspector.run_steps("default", run.id, state="failed")
    assert "ZeroDivisionError" in failed.error
    assert failed.asked_at <= failed.ended_at
    page = inspector.run_steps("default", run.id, stage=stage.number, page=3, size=10)
    assert ([step.task_state for step in page], page.total, page.next_cursor) == (
        [None] + ["scheduled"] * 4,
        25,
        None,
    )
    (watcher,) = inspector.watchers("media", page.items[-1].task_id)
    assert (watcher.queue, watcher.run_id, watcher.step) == ("default", run.id, page.items[-1].number)
    kit.advance(100)
    drain()
    timeline = inspector.timeline("default", run.id)
    wait = timeline.waiting_for.steps[0]
    assert [stage.state for stage in timeline.stages] == ["failed", "waiting"]
    brief = inspector.timeline("default", run.id, only_waiting=True)
    assert (brief.stages, brief.waiting_for) == (timeline.stages[1:], timeline.waiting_for)
    assert (wait.kind, wait.name, (wait.until - wait.asked_at).total_seconds()) == ("signal", "approved", 600)


def test_runs_are_listed_by_how_they_stand(app, pipeline, drain, kit):
    def listed():
        return [
            [run.id for run in app.inspector.runs("default", which)]
            for which in ("live", "failed", "completed")
        ]

    runs = [pipeline.enqueue(0) for _ in range(3)]
    drain()
    assert sorted(listed()[0]) == sorted(run.id for run in runs)
    page = app.inspector.runs("default", size=2)
    assert (len(page), page.total, page.next_cursor) == (2, 3, 2)
    runs[1].cancel()
    runs[2].signal("approved")
    drain()
    assert listed() == [[run.id] for run in runs]
    assert app.inspector.timeline("default", runs[2].id).ended_at is not None
    kit.advance(62)
    app.inspector.delete_task("default", runs[1].id)
    assert listed() == [[runs[0].id], [], []]


def test_bad_arguments_are_refused(app, pipeline):
    run = pipeline.enqueue(0)
    with pytest.raises(UsageError, match="list of runs"):
        app.inspector.runs("default", "running")
    with pytest.raises(UsageError, match="a step's state"):
        app.inspector.run_steps("default", run.id, state="done")
    with pytest.raises(TaskNotFoundError):
        app.inspector.timeline("default", "nobody")
    assert app.inspector.watchers("default", "nobody") == []


def test_pages_of_many_queues_are_in_order_of_time(app, pipeline, drain, redis, monkeypatch):
    monkeypatch.setattr(run_lists, "MAX_BATCH", 50)
    store, queues = app.inspector.store, ["default", "second"]
    app.client.enqueue_many(
        pipeline.using(queue=queues[n % 2], tags=[f"t{n % 3}"]).task(0) for n in range(600)
    )
    drain()
    expected = []
    for queue in queues:
        key = store.queue_key(queue, "runs:live")
        # Seven runs to a second, so that pages and batches end among runs of the same time.
        times = {id: 10**12 + n // 7 * 1000 for n, id in enumerate(redis.zrange(key, 0, -1))}
        redis.zadd(key, times)
        expected += [(at, queue, id.decode()) for id, at in times.items()]
    expected = [id for *_, id in sorted(expected, reverse=True)]

    for start in 0, 49, 51, 333, 590:
        page = app.inspector.runs(cursor=start, size=20)
        assert ([run.id for run in page], page.total) == (expected[start : start + 20], 600)
    everything = app.inspector.runs(workflow=pipeline.name, size=2000)
    assert [run.id for run in everything] == expected
    tagged = [run.id for run in everything if run.tags == ("t1",)]
    assert [run.id for run in app.inspector.runs(None, "all", tag="t1", page=2)] == tagged[30:60]
    second = datetime.fromtimestamp(10**9 + 1, UTC)
    for where in {}, {"text": "pages"}:
        assert app.inspector.runs(since=second, until=second, **where).total == 14

    search = run_lists.RunSearch(
        store, ["default"], "live", TaskFilter(text="pages"), run_lists.ANY_TIME, 2000
    )
    store.run(search.next_batch())
    assert not search.complete
    app.inspector.cancel_run(
        "default", app.inspector.runs("default", cursor=search.searched).items[0].id, force=True
    )
    while not search.complete:
        store.run(search.next_batch())
    assert len(set(search.matches)) == search.count == 299


def test_a_step_that_is_retrying_shows_its_error(app, drain, where):
    @app.task(queue=where, name="charge", retry_delay=60)
    def charge(order: int) -> None:
        raise ConnectionError(f"the bank is down for {order}")

    @app.workflow
    async def pay(orders: list[int]) -> None:
        await flow.all(map(charge.run, orders))

    one, many = pay.enqueue([1]), pay.enqueue([2, 3])
    drain()
    (step,) = one.steps()
    assert (step.task_state, step.error) == ("retry", "ConnectionError: the bank is down for 1")
    assert presentation.step_summary(step) == f"1 failed attempt · {step.error}"
    stage = app.inspector.timeline("default", many.id).waiting_for
    assert (stage.retrying, stage.error) == (2, "ConnectionError: the bank is down for 2")


def test_a_parent_shows_its_childrens_progress(app, drain, where):
    @app.task
    def row(n: int) -> None: ...

    @app.workflow(queue=where, name="batch")
    async def batch(ready: int) -> None:
        await flow.all(row.using(delay=600 * (n >= ready)).run(n) for n in range(10))

    @app.workflow
    async def load() -> None:
        await flow.all(map(batch.run, [10, 2, 4, 4]))

    run = load.enqueue()
    drain()
    timeline = app.inspector.timeline("default", run.id, only_waiting=True)
    stage = timeline.waiting_for
    assert (stage.progress, stage.fraction_done) == (Progress(10, 30), 0.5)
    assert [step.is_child for step in stage.steps] == [False, True, True, True]
    assert presentation.standing(timeline) == "waits for 3 of 4 steps: batch (10 of 30 done inside them)"


def test_a_version_from_before_a_restart_is_refused(app, drain):
    @app.workflow
    async def approvals() -> None:
        await flow.signal("ok")
        await approvals.restart()

    run = approvals.enqueue()
    for _ in range(3):
        drain()
        shown = app.inspector.timeline("default", run.id).version
        app.inspector.signal_run("default", run.id, "ok", version=shown)
        drain()
        with pytest.raises(TaskStateError, match="was not sent"):
            app.inspector.signal_run("default", run.id, "ok", version=shown)


def test_a_race_has_the_state_of_its_winner(app, drain, kit):
    @app.workflow
    async def race() -> None:
        await flow.first(late=flow.sleep(60), answer=flow.signal("answer", timeout=5))

    run = race.enqueue()
    drain()
    kit.advance(5)
    drain()
    (stage,) = app.inspector.timeline("default", run.id).stages
    assert (stage.race, stage.winner, stage.state) == (["late", "answer"], "answer", "timed_out")
    assert [step.lost_race for step in stage.steps] == [True, False]


def test_a_cancelled_run_says_how_far_its_ending_has_got(app, drain, kit):
    def standing():
        timeline = app.inspector.timeline("default", run.id)
        return timeline.phase, presentation.activity(timeline)

    step = app.task(name="step", queue="other")(lambda n: None)
    undo = app.task(name="undo", queue="other")(lambda n: None)

    @app.workflow
    async def order() -> None:
        await flow.all(step.run(n).with_undo(undo.using(delay=60).run(n)) for n in range(2))
        try:
            await flow.signal("packed")
        finally:
            await step.using(delay=60).run(9)

    run = order.enqueue()
    drain()
    run.cancel()
    assert standing() == ("stopping", "was cancelled, and is ready to go on")
    drain()
    assert standing() == ("cleaning up", "was cancelled, and waits for step")
    kit.advance(60)
    drain()
    assert standing() == ("undoing", "was cancelled, and waits for 2 of 2 steps: undo to undo its work")
    kit.advance(60)
    drain()
    assert standing()[0] is None
    stages = app.inspector.timeline("default", run.id).stages
    assert [presentation.stage_marks(stage) for stage in stages] == [["undone"], [], ["clean-up"], ["undo"]]
