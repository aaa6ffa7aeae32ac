import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from uuid import UUID

import pytest

from soloq import DuplicateTaskError, Limit, PayloadError, Task, Unique, UsageError, current, flow
from soloq.store.constants import MAX_BATCH_BYTES
from soloq.worker.claiming import idle_watcher
from tests.support import audit
from tests.support.handlers import reaches
from tests.support.servers import ClusterSet, wait_for
from tests.support.workers import burst, serving

Q, BASE = "default", "asynq:{default}:"


def enqueue(client, *ids, **options):
    """An id's first letter is its fair key, and "-" is none."""
    client.enqueue_many(Task("t", task_id=id, fair_key=id[0].strip("-") or None, **options) for id in ids)


def claim(hand, most=500):
    return " ".join(attempt.id for attempt in hand.claim(most))


def test_keys_take_turns_and_tasks_with_none_are_one_more(client, hand):
    enqueue(client, "-1", "-2", "a1", "a2", "a3", "a4", "b1", "-3")
    assert claim(hand) == "-1 a1 b1 -2 a2 -3 a3 a4"


def test_priority_orders_a_keys_own_tasks_and_jumps_nobody(client, hand):
    enqueue(client, "a1", "b1", "b2")
    enqueue(client, "a2", "a3", priority=100)
    enqueue(client, "-low", priority=-1)
    enqueue(client, "-plain")
    enqueue(client, "-high", priority=1)
    assert claim(hand) == "a2 b1 -high a3 b2 -plain a1 -low"


def test_a_newcomer_does_not_wait_behind_a_backlog(client, hand):
    client.enqueue_many([Task("t", fair_key="big")] * 2000)
    enqueue(client, "s1")
    assert claim(hand, 2).endswith(" s1")


def test_large_tasks_that_do_not_fit_a_claim_keep_their_turns(client, hand):
    payload = bytes(MAX_BATCH_BYTES // 2)
    for id in "a1", "a2", "b1", "b2", "c1", "-1", "-2":
        client.enqueue(Task("t", payload, task_id=id, fair_key=id[0].strip("-") or None))
    assert [claim(hand) for _ in range(4)] == ["a1 b1", "c1 -1", "a2 b2", "-2"]


def test_the_key_comes_from_an_argument_a_function_or_the_call(app):
    @app.task(fair="tenant", priority=3)
    def by_name(page: int, tenant: UUID | int | str | None = "house"):
        return current().fair_key, current().priority

    @app.task(fair=lambda email: email.partition("@")[2])
    def by_function(subject: str, email: str): ...

    tasks = [by_name.task(1, tenant) for tenant in (UUID(int=1), 42, "acme", None, "")] + [
        by_name.task(1),
        by_name.using(fair_key="other").task(1, 42),
        by_function.task("hi", "a@example.com"),
        Task.json("raw", {"org": 7}, fair="org"),
        Task("raw", b"x", fair=lambda task: task.payload.decode()),
    ]
    keys = [handle.info().fair_key for handle in app.client.enqueue_many(tasks)]
    assert keys == [str(UUID(int=1)), "42", "acme", None, None, "house", "other", "example.com", "7", "x"]
    assert by_name(1, "direct") == ("direct", 3)


def test_a_key_that_cannot_be_found_is_refused(app):
    with pytest.raises(UsageError, match=r"'tenat'.*Did you mean 'tenant'"):
        app.task(fair="tenat")(lambda tenant: None)
    with pytest.raises(PayloadError, match="not a JSON object with that field"):
        app.client.enqueue(Task("raw", b"\xff"), fair="org")
    with pytest.raises(UsageError, match="text, an int or a UUID"):
        app.client.enqueue(Task.json("raw", {"org": [1]}), fair="org")


def test_a_waiting_task_is_pending_in_every_figure(inspector, client, hand, advance):
    handle = client.enqueue(Task("t", bytes(20_000)), fair_key="a", unique=True)
    advance(60)
    enqueue(client, "-1", "b1")
    enqueue(client, "b2", delay=600)
    info = inspector.queue_info(Q)
    assert (info.pending, info.scheduled, info.latency) == (3, 1, pytest.approx(60, abs=10))
    assert handle.info().state == inspector.keys(Q).items[0].state == "pending"
    assert [t.id for t in inspector.tasks(Q, "pending")] == ["-1", handle.id, "b1"]
    assert [t.id for t in inspector.tasks(Q, "pending", page=3, size=1)] == ["b1"]
    assert [t.id for t in inspector.tasks(Q, "scheduled")] == ["b2"]
    with pytest.raises(DuplicateTaskError, match="which is pending"):
        client.enqueue(Task("t", bytes(20_000)), unique=True)
    assert handle.cancel() and claim(hand) == "b1 -1"


def test_bulk_actions_tell_pending_from_scheduled(inspector, client, redis):
    client.enqueue_many(
        Task(f"t{n % 2}", fair_key=n % 3 or None, delay=600 * (n % 5 == 0)) for n in range(1500)
    )
    assert inspector.apply_all("delete", Q, "scheduled", type="t0").done == 150
    assert inspector.apply_all("archive", Q, "pending", type="t1").done == 600
    assert inspector.apply_all("run", Q, "scheduled").done == 150
    assert inspector.apply_all("run", Q, "archived").done == 600
    assert [d for d in inspector.diagnose() if d.repairable] == []
    assert inspector.delete_queue(Q, force=True) == 1350
    assert not redis.keys(BASE + "turns*")


@pytest.mark.parametrize("unique", [True, 60, Unique.once_per(9), Unique.latest(), Unique.debounce(5)])
def test_turns_hold_through_a_delay_and_each_policy(client, hand, advance, unique):
    for n, key in enumerate("aaab"):
        client.enqueue(Task(key, bytes([n])), fair_key=key, unique=unique, delay=2)
    advance(6)
    assert Counter(attempt.type for attempt in hand.claim(2)) == {"a": 1, "b": 1}


def test_a_line_and_a_group_hand_their_tasks_to_the_right_key(inspector, client, hand):
    client.enqueue_many([Task("line", fair_key="b", unique=Unique.serial())] * 2)
    enqueue(client, "c1", group="g")
    (first,) = hand.claim()
    enqueue(client, "a1", "a2", "a3")
    hand.settle(first)
    inspector.run_task(Q, "c1")
    assert [attempt.fair_key for attempt in hand.claim()] == [*"abcaa"]


def test_a_workflows_steps_keep_their_order_and_take_their_tenants_turns(app):
    ran = []

    @app.task
    async def page(name: str) -> None:
        ran.append(name)

    @app.workflow(fair="tenant")
    async def upload(tenant: str) -> None:
        await flow.all([page.run(f"{tenant}{n}") for n in range(3)])

    upload.enqueue("a")
    upload.enqueue("b")
    burst(app, concurrency=1)
    assert ran == ["a0", "b0", "a1", "b1", "a2", "b2"]


def test_a_recovered_task_goes_first_among_its_own(client, hand):
    enqueue(client, "a1", "a2", "b1")
    assert claim(hand, 1) == "a1"
    hand.crash()
    assert claim(hand) == "b1 a1 a2"


def test_a_pause_holds_them_and_a_burst_worker_drains_them(inspector, app):
    ran = []
    app.handler("t")(lambda task: ran.append(current().id))
    enqueue(app.client, "a1", "a2", "b1")
    inspector.pause(Q)
    burst(app)
    assert ran == []
    inspector.resume(Q)
    burst(app, concurrency=1)
    assert ran == ["a1", "b1", "a2"]


@pytest.mark.parametrize("delay", [0, 0.05])
def test_a_worker_whose_only_slot_is_blocked_on_the_list_starts_them(app, redis, monkeypatch, delay):
    monkeypatch.setattr(idle_watcher, "_BLOCK_SECONDS", 600)
    app.handler("t")(lambda task: None)
    with serving(app, concurrency=1):
        wait_for(lambda: redis.pubsub_numsub(BASE + "events")[0][1], "the worker to listen")
        for key in "a", None, "b":
            wait_for(lambda: redis.info("clients")["blocked_clients"], "the worker to block")
            reaches(app.client.enqueue(Task("t"), fair_key=key, delay=delay, retention=60), "completed")


@pytest.mark.parametrize("limit", [Limit("one", concurrent=1), Limit("few", rate=1, per=60)])
def test_turns_hold_behind_a_limit(app, advance, limit):
    ran = []

    @app.handler("t", limit=limit)
    async def handler(task):
        ran.append(current().id)
        if len(ran) == 1:
            await app.client.aenqueue(Task("t", task_id="b", fair_key="b"))

    enqueue(app.client, *[f"a{n}" for n in range(8)])
    while len(ran) < 4:
        burst(app)
        advance(61)
    assert "b" in ran[:4]


@pytest.mark.parametrize("lost", ["turns", "turns:tasks", "turns:count"])
def test_a_lost_index_strands_nothing(client, hand, redis, lost):
    enqueue(client, "a1", "a2", "b1")
    redis.delete(BASE + lost)
    assert sorted(f"{claim(hand)} {claim(hand)}".split()) == ["a1", "a2", "b1"]


def test_go_alone_runs_them_in_order_of_arrival(client, go, redis):
    ids = [f"{key}{n}" for n in (3, 1, 2) for key in "ba"]
    enqueue(client, *ids)
    go.serve(concurrency=1)
    assert [run.ID for run in go.wait_for_runs(6)] == ids
    go.shutdown()
    enqueue(client, "c1")
    assert redis.zcard(BASE + "turns:tasks") == 1


def test_gos_tools_list_run_archive_and_delete_them(inspector, client, hand, go):
    enqueue(client, "a1", "a2", "a3", "a4", "b1", "c1")
    assert [task.ID for task in go.ListScheduledTasks(Q)] == ["a1", "a2", "a3", "a4", "b1", "c1"]
    assert go.GetTaskInfo(Q, "a1").Headers == {"soloq-fair-key": "a"}
    go.DeleteTask(Q, "a1")
    go.ArchiveTask(Q, "a2")
    go.RunTask(Q, "c1")
    go.enqueue("t", task_id="a1", delay=600)
    assert (inspector.queue_info(Q).pending, inspector.task(Q, "a1").state) == (4, "scheduled")
    assert claim(hand) == "a3 b1 c1 a4"


def test_a_long_run_of_tasks_that_go_deleted_is_skipped_in_steps(client, hand, redis):
    ids = [f"a{n}" for n in range(1200)]
    enqueue(client, *ids, "a-last", "b1", "b2")
    redis.zrem(BASE + "scheduled", *ids)
    redis.delete(*[f"{BASE}t:{id}" for id in ids])
    assert [claim(hand, 2) for _ in range(4)] == ["", "", "a-last b1", "b2"]


def test_the_cli_and_json_lines_set_the_options(soloq, inspector):
    one = soloq.json("task enqueue -t t --fair-key acme --priority -5 --tag a --tag b")
    lines = [{"payload": {"org": 7}, "priority": "3"}, {"fair_key": "own", "tags": ["c"]}]
    text = "\n".join(map(json.dumps, lines))
    made = [one, *soloq.json("task enqueue - -t t --fair org --tag d", input=text)]
    found = [(t.fair_key, t.priority, t.tags) for t in (inspector.task(Q, each["id"]) for each in made)]
    assert found == [("acme", -5, ("a", "b")), ("7", 3, ("d",)), ("own", 0, ("c",))]
    assert (
        "line 2" in soloq("task enqueue - -t t --fair org", input='{"payload":{"org":1}}\n{}', exits=2).stderr
    )
    assert inspector.queue_info(Q).pending == 3


def test_the_example_does_what_it_says(url):
    example = Path(__file__).parents[2] / "examples" / "document_service.py"
    printed = subprocess.check_output(
        [sys.executable, example], env=os.environ | {"SOLOQ_URL": url}, text=True
    )
    assert printed.splitlines() == [
        "withdrew 200 pages",
        "globex has 1001 pages waiting",
        "first: preview/1 invoice/1 archive/1 invoice/2 archive/2 invoice/3 archive/3",
        "converted 1004 pages",
    ]


def test_turns_and_tags_work_on_a_cluster(new_app, tmp_path):
    with ClusterSet(tmp_path) as cluster:
        app, ran = new_app(cluster.url), []
        app.handler("t")(lambda task: ran.append(current().id))
        enqueue(app.client, "a1", "a2", "b1", tags="kept")
        enqueue(app.client, "c1", tags="withdrawn")
        assert app.inspector.apply_all("delete", Q, tag="withdrawn").done == 1
        burst(app, concurrency=1)
        assert ran == ["a1", "b1", "a2"]
        with cluster.primary(Q).client() as node:
            assert audit.problems(node) == []
        app.client.close()
