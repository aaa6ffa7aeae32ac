"""Whose tasks fill a queue, and listing, counting and cancelling one tenant's."""

import pytest

from soloq import Limit, Task, TaskFilter, Unique, flow
from soloq.info import TaskState
from tests.support.servers import wait_for
from tests.support.workers import burst

Q, BASE = "default", "asynq:{default}:"
ACME = TaskFilter(fair_key="acme")


def backlog(client, count, **options):
    return client.enqueue_many(Task("job", b"acme", **options) for _ in range(count))


def reads(redis, count):
    """What `count()` returns, and how often Redis read a task's hash for it."""
    redis.config_resetstat()
    counted, calls = count(), redis.info("commandstats")
    return counted, sum(calls.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in ("hget", "hmget"))


@pytest.fixture
def tenants(client, hand):
    """Two tenants with a task in each state, which has the id "TENANT STATE". All payloads say acme."""
    for key in "acme", "acme corp":

        def add(state, key=key, **options):
            client.enqueue(Task("job", b"acme"), task_id=f"{key} {state}", fair_key=key, **options)

        for state, settle in ("retry", hand.retry), ("archived", hand.archive), ("completed", hand.settle):
            add(state, retention=600)
            settle(*hand.claim())
        add("active"), hand.claim()
        add("scheduled", delay=600), add("aggregating", group=key)
    for key in "acme", "acme corp":
        client.enqueue(Task("job", b"acme"), task_id=f"{key} pending", fair_key=key)


def test_a_fair_key_is_an_exact_filter_in_one_state_or_in_all(tenants, inspector):
    everyone = sorted(f"acme {state}" for state in TaskState)
    for state in TaskState:
        assert [task.id for task in inspector.tasks(Q, state, where=ACME)] == [f"acme {state}"]
        assert inspector.count(Q, state, ACME) == 1
    assert sorted(task.id for task in inspector.search(Q, None, ACME)) == everyone
    assert inspector.count(Q, where=ACME) == 7
    listed, cursor = [], 0
    while cursor is not None:
        page = inspector.tasks(Q, where=ACME, size=2, cursor=cursor)
        listed, cursor = listed + [task.id for task in page], page.next_cursor
    assert sorted(listed) == everyone
    assert TaskFilter(fair_key=42) == TaskFilter(fair_key="42")


def test_cancelling_a_fair_key_reaches_every_state_and_no_other_tenant(tenants, inspector):
    result = inspector.apply_all("cancel", Q, where=ACME)
    assert (result.done, result.stopping, result.skipped) == (5, 1, 0)
    cancelled = {task.id for task in inspector.tasks(Q, "archived") if task.ended == "cancelled"}
    assert cancelled == {f"acme {state}" for state in ("pending", "scheduled", "retry", "aggregating")}
    assert [task.id for task in inspector.tasks(Q, "active") if task.cancel_requested] == ["acme active"]


def test_cancelling_a_fair_key_ends_a_line_and_a_run_with_its_clean_up(app, inspector):
    ran = []

    @app.task
    def step(name: str) -> None:
        ran.append(name)

    @app.workflow
    async def order() -> None:
        try:
            await step.using(delay=600).run("ship")
        finally:
            await step.run("refund")

    handle = order.using(fair_key="acme").enqueue()
    burst(app)
    backlog(app.client, 3, fair_key="acme", unique=Unique.serial())
    result = inspector.apply_all("cancel", Q, where=ACME)
    burst(app)
    assert (ran, handle.info().ended, result.done, result.skipped) == (["refund"], "cancelled", 4, 0)


@pytest.mark.parametrize("where", [ACME, TaskFilter(tag="acme")], ids=["fair key", "tag"])
def test_a_cancel_leaves_no_step_of_a_large_run_to_start_after_it(app, inspector, where):
    @app.task(delay=600)
    def row(number: int) -> None: ...

    @app.workflow
    async def chunk() -> None:
        await flow.all(row.run(number) for number in range(400))

    @app.workflow
    async def upload() -> None:
        await flow.all(chunk.run(), chunk.run())

    handle = upload.using(fair_key="acme", tags="acme").enqueue()
    burst(app)
    assert inspector.apply_all("cancel", Q, where=where).skipped == 0
    assert inspector.count(Q, "scheduled", TaskFilter(type=row.name)) == 0
    burst(app)
    assert handle.info().ended == "cancelled"


@pytest.mark.parametrize("name", ["tag", "fair_key"])
def test_no_task_starts_while_its_tenant_is_being_cancelled(client, hand, inspector, redis, name):
    backlog(client, 700, **{"tags" if name == "tag" else name: "acme"})
    others = backlog(client, 3, **{"tags" if name == "tag" else name: "globex"})
    started = []

    def work(*_):
        started.extend(attempt.id for attempt in hand.claim(400))

    result = inspector.apply_all("cancel", Q, where=TaskFilter(**{name: "acme"}), progress=work)
    assert (result.done, result.stopping, sorted(started)) == (700, 0, sorted(each.id for each in others))
    assert not redis.exists(BASE + "turns:holds")


def test_tasks_start_again_soon_after_an_interrupted_cancel(client, hand, inspector, advance):
    backlog(client, 300, fair_key="acme")

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        inspector.apply_all("cancel", Q, "pending", where=ACME, progress=interrupt)
    left = inspector.count(Q, "pending")
    assert (hand.claim(), inspector.count(Q, "pending")) == ([], left)
    advance(6)
    assert len(hand.claim()) == left > 0


def test_counting_a_backlog_does_not_read_its_tasks(client, hand, inspector, redis):
    backlog(client, 3000, fair_key="acme", tags="upload")
    backlog(client, 50, fair_key="globex")
    for attempt in hand.claim(10):
        hand.retry(attempt)
    for where in ACME, TaskFilter(tag="upload"):
        for state, expected in (None, 3000), ("pending", 2995), ("retry", 5):
            counted, read = reads(redis, lambda: inspector.count(Q, state, where))  # noqa: B023
            assert (counted, read < 300) == (expected, True), (where, state, read)
        page, read = reads(redis, lambda: inspector.search(Q, "pending", where))  # noqa: B023
        assert (page.total, len(page), read < 2500) == (2995, 30, True)


@pytest.mark.parametrize("where", [ACME, TaskFilter(tag="acme")], ids=["fair key", "tag"])
def test_counting_a_tenant_does_not_read_its_messages(client, inspector, redis, where):
    client.enqueue_many([Task("job", bytes(100_000), fair_key="acme", tags="acme", delay=600)] * 100)
    redis.config_resetstat()
    assert inspector.count(Q, "scheduled", where) == 100
    # A script stops after 2 MB of messages, so reading them would take five.
    assert redis.info("commandstats")["cmdstat_evalsha"]["calls"] < 5


@pytest.mark.spoils_store
def test_a_task_that_has_lost_its_message_is_not_counted(client, inspector, redis):
    lost, _ = backlog(client, 2, fair_key="acme", tags="acme", delay=600)
    redis.hdel(f"{BASE}t:{lost.id}", "msg")
    for where in ACME, TaskFilter(tag="acme"), TaskFilter(fair_key="acme", type="job"):
        assert inspector.count(Q, "scheduled", where) == 1


def test_a_tag_beside_a_fair_key_spares_the_other_tenants_tasks(client, inspector, redis):
    backlog(client, 2000, fair_key="globex", delay=600)
    backlog(client, 3, fair_key="acme", tags="acme", delay=600)
    counted, read = reads(redis, lambda: inspector.count(Q, "scheduled", ACME, tag="acme"))
    assert counted == 3 and read < 30


@pytest.mark.spoils_store
def test_a_fair_key_finds_the_tasks_that_go_has_failed_kept_or_recovered(client, hand, inspector, redis, go):
    client.enqueue(Task("job"), task_id="recovered", fair_key="acme")
    hand.claim()
    redis.zadd(BASE + "lease", {"recovered": 1})
    for type in "fail", "skip", "succeed":
        client.enqueue(Task(type), task_id=type, fair_key="acme", retention=600)
    go.serve(handlers={"fail": "fail", "skip": "skip"})
    go.wait_for_runs(3)
    wait_for(lambda: inspector.count(Q, "active") == 0, "Go to finish")
    go.shutdown()
    found = {task.id: task.state for task in inspector.iter_tasks(Q, where=ACME)}
    assert found == {"recovered": "retry", "fail": "retry", "skip": "archived", "succeed": "completed"}
    assert inspector.count(Q, where=ACME) == 4
    assert inspector.apply_all("cancel", Q, where=ACME).done == 2


def move_as_go_does(redis, count):
    for id in redis.zrange(BASE + "scheduled", 0, count - 1):
        redis.zrem(BASE + "scheduled", id)
        redis.lpush(BASE + "pending", id)
        redis.hset(f"{BASE}t:{id.decode()}", "state", "pending")


@pytest.mark.spoils_store
def test_tasks_that_go_has_moved_or_ended_are_counted_rightly(client, inspector, redis):
    handles = backlog(client, 600, fair_key="acme", tags="upload")
    move_as_go_does(redis, 100)
    assert inspector.count(Q, "pending", ACME) == len(list(inspector.iter_tasks(Q, where=ACME))) == 600
    assert [(each.fair_key, each.pending) for each in inspector.fair_keys(Q)] == [("acme", 500), (None, 100)]
    redis.delete(f"{BASE}t:{redis.rpop(BASE + 'pending').decode()}")
    assert inspector.count(Q, tag="upload") == len(handles) - 1
    assert inspector.apply_all("delete", Q, where=ACME).done == 599


def test_the_largest_fair_keys_come_with_their_counts_and_oldest_waits(client, hand, inspector, advance):
    backlog(client, 1)
    assert inspector.fair_keys(Q) == []
    backlog(client, 2, fair_key="acme", priority=-5)
    advance(100)
    backlog(client, 3, fair_key="acme")
    backlog(client, 4, fair_key="globex")
    rows = [(each.fair_key, each.pending, round(each.oldest_age, -2)) for each in inspector.fair_keys(Q)]
    assert rows == [("acme", 5, 100), ("globex", 4, 0), (None, 1, 100)]
    for attempt in hand.claim(3):
        hand.settle(attempt, "requeue")
    client.enqueue_many(Task("job", fair_key=number) for number in range(700))
    assert [(each.fair_key, each.pending) for each in inspector.fair_keys(Q, 2)] == [
        ("acme", 5),
        ("globex", 4),
    ]


def test_a_backlog_that_waits_for_a_limit_counts_too(app, inspector, advance):
    ran = []

    @app.task(fair="customer", limit=Limit("api", rate=1, per=600, by="customer"))
    async def call(customer: str) -> None:
        ran.append(customer)

    app.client.enqueue_many(call.task(name) for name in ["acme"] * 31 + ["globex"] * 11)
    burst(app)
    advance(100)
    rows = [
        (k.fair_key, k.pending, k.blocked, k.blocked_is_estimate, round(k.oldest_age, -2))
        for k in inspector.fair_keys(Q)
    ]
    assert rows == [("acme", 0, 30, False, 100), ("globex", 0, 10, False, 100)]
    backlog(app.client, 1500, fair_key="initech", unique=Unique.serial())
    largest = inspector.fair_keys(Q)[0]
    assert (largest.fair_key, largest.pending, largest.blocked_is_estimate) == ("initech", 1, True)
    assert abs(largest.blocked - 1499) < 10
    assert inspector.apply_all("cancel", Q, where=ACME).done == 30


def test_the_command_line_shows_lists_and_cancels_a_tenant(tenants, soloq):
    assert [row["pending"] for row in soloq.json("task fair-keys")] == [1, 1]
    assert "acme corp" in soloq("task fair-keys").stdout
    assert len(soloq.json("task list --fair-key acme")) == 7
    assert soloq.json("task cancelall --fair-key acme")["done"] == 5


def test_the_dashboard_shows_lists_and_cancels_a_tenant(tenants, visitor, inspector):
    page = visitor.open("/queue", queue=Q)
    assert [row[:3] for row in page.part("fair-keys").rows()] == [
        ["acme", "1", "0"],
        ["acme corp", "1", "0"],
    ]
    page = page.follow("acme")
    assert [row[1] for row in page.part("tasks").rows()] == ["acme pending"]
    question = page.press("Cancel in every state")
    assert "5 tasks with the fair key “acme”" in question.text
    question.press("Cancel")
    assert [each.fair_key for each in inspector.fair_keys(Q)] == ["acme corp"]
