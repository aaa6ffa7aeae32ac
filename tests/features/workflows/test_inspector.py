import pytest

from soloq import TaskNotFoundError, UsageError, flow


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
