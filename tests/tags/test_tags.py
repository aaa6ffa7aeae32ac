import pytest

from soloq import Task, TaskFilter, Unique, UsageError, current, flow
from tests.dash.test_dash import watch
from tests.support.servers import wait_for
from tests.support.workers import burst

Q, INDEX = "default", "asynq:{default}:tags"
STATES = "retry", "archived", "completed", "active", "pending", "scheduled", "aggregating"
WAITING = {"retry", "pending", "scheduled", "aggregating"}


@pytest.fixture
def tagged(client, hand):
    """In each state, a task with the tag "a" whose id is that state, and one with the tag "ab"."""

    def enqueue(state, **options):
        for id, tags in (state, ["a", "both"]), (f"other {state}", ["ab", "both"]):
            client.enqueue(Task("job"), task_id=id, tags=tags, retention=600, **options)

    for state, settle in zip(STATES, (hand.retry, hand.archive, hand.settle, id), strict=False):
        enqueue(state)
        for attempt in hand.claim():
            settle(attempt)
    for state, options in ("pending", {}), ("scheduled", {"delay": 600}), ("aggregating", {"group": "g"}):
        enqueue(state, **options)


def states(inspector, tag):
    return {task.id: task.state for task in inspector.iter_tasks(Q, tag=tag)}


def test_a_tag_lists_and_counts_in_one_state_or_in_all(inspector, tagged):
    assert list(states(inspector, "a").items()) == [(state, state) for state in STATES]
    for state in STATES:
        assert [(t.id, t.tags) for t in inspector.tasks(Q, state, tag="a")] == [(state, ("a", "both"))]
        assert inspector.count(Q, state, tag="both") == 2
    assert [inspector.count(Q, tag=tag) for tag in ("a", "both", "b")] == [7, 14, 0]
    assert inspector.count(Q, where=TaskFilter(tag="a", error="for good")) == 1
    assert inspector.count(Q, "aggregating", group="other", tag="a") == 0
    assert [t.id for t in inspector.search(Q, None, TaskFilter(tag="a"), page=2, size=5)] == [*STATES[5:]]
    with pytest.raises(UsageError, match="name a state"):
        inspector.apply_all("delete", Q, type="job")


@pytest.mark.parametrize(
    ("action", "changed", "after", "skipped"),
    [
        ("run", WAITING - {"pending"} | {"archived"}, "pending", 0),
        ("archive", WAITING, "archived", 1),
        ("cancel", WAITING, "archived", 0),
        ("delete", WAITING | {"archived", "completed"}, None, 1),
    ],
)
def test_an_action_on_a_tag_covers_every_state(inspector, tagged, action, changed, after, skipped):
    others = states(inspector, "ab")
    result = inspector.apply_all(action, Q, tag="a")
    stopping = int(action == "cancel")
    assert (result.done, result.stopping, result.skipped) == (len(changed) + stopping, stopping, skipped)
    expected = {id: after if id in changed else id for id in STATES}
    assert states(inspector, "a") == {id: state for id, state in expected.items() if state}
    assert states(inspector, "ab") == others


def test_an_action_on_one_state_leaves_the_tags_other_tasks(inspector, tagged):
    assert inspector.apply_all("delete", Q, "pending", tag="a").done == 1
    assert inspector.apply_all("cancel", Q, "active", tag="a").stopping == 1
    assert states(inspector, "a").keys() == set(STATES) - {"pending"}


def test_cancelling_catches_tasks_that_move_between_its_steps(inspector, client, hand, advance):
    client.enqueue_many(Task("t", tags="upload", priority=n // 10, delay=n % 3 * 5) for n in range(600))
    client.enqueue_many([Task("line", tags="upload", unique=Unique.serial())] * 3)
    running, steps = [], []

    def churn(*_):
        steps.append(1)
        for attempt in running:
            hand.retry(attempt, 1)
        advance(3)
        running[:] = hand.claim(20)

    churn()
    inspector.apply_all("cancel", Q, tag="upload", progress=churn)
    churn()
    assert len(steps) > 5 and running == []
    assert inspector.queue_info(Q).cancelled == inspector.count(Q, tag="upload") == 603


def test_the_work_follows_the_matches_and_not_the_queue(inspector, client, redis):
    client.enqueue_many(Task("t", tags="many" if n % 2 else None) for n in range(3000))
    client.enqueue_many([Task("t", tags="few")] * 3)
    redis.config_resetstat()
    assert len(inspector.tasks(Q, "pending", tag="few").items) == inspector.count(Q, tag="few") == 3
    assert inspector.apply_all("cancel", Q, tag="few").done == 3
    stats = redis.info("commandstats")
    assert sum(each["calls"] for each in stats.values()) < 300
    assert not stats.keys() & {"cmdstat_lrem", "cmdstat_lpos", "cmdstat_lrange"}


def test_a_handler_sees_its_tags_and_the_index_goes_with_its_tasks(app, redis, advance, hand):
    seen = []

    @app.task(tags=["a", "b", "a"])
    def job():
        seen.append(current().tags)

    job.enqueue()
    job.using(retention=10, tags="kept").enqueue()
    burst(app)
    assert seen == [("a", "b"), ("kept",)] and redis.zcard(INDEX) == 1
    advance(12)
    hand.run_maintenance()
    assert not redis.exists(INDEX)


@pytest.mark.parametrize("is_running", [False, True])
def test_a_replacement_brings_its_own_tags(inspector, client, hand, redis, is_running):
    task = Task("t", unique=Unique.latest())
    holder = client.enqueue(task).id
    running = hand.claim() if is_running else []
    client.enqueue(task, tags=["old", "same"])
    client.enqueue(task, tags=["same", "new"])
    for attempt in running:
        hand.settle(attempt, "requeue")
    assert [states(inspector, tag) for tag in ("old", "same", "new")] == [{}, *[{holder: "pending"}] * 2]
    hand.settle(*hand.claim())
    assert not redis.exists(INDEX)


@pytest.mark.parametrize("cleaner", ["producer", "search", "maintenance"])
def test_what_go_ends_is_never_listed_and_leaves_the_index(inspector, client, hand, go, redis, cleaner):
    client.enqueue_many(Task("t", tags="a", task_id=str(n)) for n in range(100))
    go.serve()
    go.wait_for_runs(100)
    wait_for(lambda: inspector.queue_info(Q).size == 0, "Go to finish")
    go.shutdown()
    go.enqueue("t", task_id="7")
    assert states(inspector, "a") == {}
    if cleaner == "search":
        assert inspector.count(Q, tag="a") == 0
    elif cleaner == "maintenance":
        hand.run_maintenance()
    client.enqueue(Task("t"), fair_key="x", tags="b" if cleaner == "producer" else None)
    assert redis.zcard(INDEX) == (cleaner == "producer")


def test_the_cli_takes_a_tag_in_place_of_a_state(soloq, inspector, tagged):
    assert [task["state"] for task in soloq.json("task list --tag a")] == [*STATES]
    assert "aggregating" in soloq("task list --tag a").stdout
    assert "a, both" in soloq("task inspect pending").stdout
    assert "--state" in soloq("task deleteall --yes", exits=2).stderr
    assert soloq("task cancelall --tag a").stdout.startswith("Cancelled 4 tasks with the tag “a” in queue")
    assert soloq.json("task deleteall --tag a -s archived --yes")["done"] == 5


def test_the_dashboard_filters_and_cancels_by_tag(visitor, inspector, tagged):
    page = visitor.open("/task", queue=Q, id="pending").follow("a")
    assert "1 pending task with the tag “a”" in page.text
    question = page.press("Cancel in every state")
    assert "Cancel the 5 tasks with the tag “a”" in question.text
    assert question.press("Cancel").notice.startswith("Cancelled 4 tasks with the tag “a” in queue")
    assert inspector.count(Q, "archived", tag="a") == 5


def test_the_terminal_dashboard_filters_by_tag(inspector, tagged):
    async def scene(terminal):
        await terminal.shows("default")
        await terminal.press("enter")
        await terminal.shows("other pending")
        await terminal.press("t", "a", "enter")
        await terminal.shows("1 task with the tag “a”")

    watch(inspector, scene)


def test_cancelling_a_tag_ends_a_workflow_and_its_steps(app, inspector):
    @app.task(delay=600)
    async def page(n: int) -> None: ...

    @app.workflow(tags="upload")
    async def upload() -> None:
        await flow.all([page.run(n) for n in range(3)])

    upload.enqueue()
    burst(app)
    assert inspector.count(Q, "scheduled", tag="upload") == 4
    inspector.apply_all("cancel", Q, tag="upload")
    burst(app)
    assert list(states(inspector, "upload").values()) == ["archived"] * 4


@pytest.mark.parametrize("retention", [0, 600])
def test_a_tagged_success_takes_the_fast_path_and_leaves_the_index_right(client, hand, redis, retention):
    client.enqueue_many(Task("t", tags=["a", "b"][: n % 3], retention=retention) for n in range(30))
    attempts = hand.claim()
    redis.config_resetstat()
    for attempt in attempts:
        assert hand.settle(attempt)
    # One read for each of the 20 tagged tasks, and one for each task whose record is kept.
    assert redis.info("commandstats")["cmdstat_hmget"]["calls"] == 20 + 30 * bool(retention)
    assert redis.zcard("asynq:{default}:tags") == 30 * bool(retention)
