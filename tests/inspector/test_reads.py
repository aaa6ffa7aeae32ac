import asyncio
import inspect
from datetime import UTC, datetime, timedelta

import pytest

from soloq import QueueNotFoundError, StoreUnavailableError, Task, TaskNotFoundError, Unique, UsageError
from soloq.inspector.inspector import Inspector
from soloq.store.inspection import listing
from tests.inspector.states import BASE, STATES, Q, fill, ids, put, put_one_of_each
from tests.support.servers import free_port, wait_for
from tests.support.workers import serving


def test_a_queue_counts_each_state_and_todays_attempts(inspector, client, hand, advance):
    put_one_of_each(client, hand)
    advance(30)
    info = inspector.queue_info(Q)
    assert [info.count(state) for state in STATES] == [1] * 7
    assert (info.size, info.groups, info.paused) == (7, 1, False)
    assert (info.processed_total, info.failed_total) == (3, 2)
    assert 30 <= info.latency < 60
    assert 500 < info.memory_usage < 10_000


def test_history_has_a_row_for_each_day_with_today_first(inspector, client, hand, advance):
    advance(86400 + 3600 - datetime.now(UTC).timestamp() % 86400)
    put(client, hand, "archived")
    advance(2 * 86400)
    put(client, hand, "completed")
    days = inspector.history(Q, 4)
    assert [(day.processed, day.failed) for day in days] == [(1, 0), (0, 0), (1, 1), (0, 0)]
    info = inspector.queue_info(Q)
    assert [day.date for day in days] == [info.timestamp.date() - timedelta(n) for n in range(4)]
    assert (info.processed, info.failed) == (1, 0)


def test_the_figures_of_a_hundred_queues_take_two_round_trips(inspector, client, redis, monkeypatch):
    client.enqueue_many(Task("t", queue=f"q{n:03}") for n in range(100))
    redis.script_flush()
    assert [info.queue for info in inspector.stats()] == [f"q{n:03}" for n in range(100)]
    driver, trips = client.store.session.sync_driver, []
    send = driver._send
    monkeypatch.setattr(driver, "_send", lambda step: trips.append(step) or send(step))
    assert {info.pending for info in inspector.stats()} == {1}
    assert len(trips) == 2


def test_more_groups_than_one_step_takes_are_all_counted(inspector, client):
    client.enqueue_many(Task("t", group=f"g{n % 1200:04}") for n in range(1300))
    assert (inspector.queue_info(Q).aggregating, inspector.queue_info(Q).groups) == (1300, 1200)
    assert [(g.group, g.size) for g in inspector.groups(Q)[99:101]] == [("g0099", 2), ("g0100", 1)]


@pytest.mark.parametrize(
    "state, options", [("pending", {}), ("scheduled", {"at": datetime(2900, 1, 1, tzinfo=UTC)})]
)
def test_pages_come_in_the_order_of_service(inspector, client, state, options):
    expected = fill(client, 1230, **options)
    assert ids(inspector.tasks(Q, state)) == expected[:30]
    assert ids(inspector.tasks(Q, state, page=2, size=600)) == expected[600:1200]
    last = inspector.tasks(Q, state, page=3, size=600)
    assert (ids(last), last.total, last.next_cursor) == (expected[1200:], 1230, None)
    assert inspector.tasks(Q, state, page=4, size=600).items == []
    assert ids(inspector.iter_tasks(Q, state)) == expected


def test_a_listing_by_type_searches_a_bounded_stretch_and_goes_on_by_cursor(inspector, client, monkeypatch):
    monkeypatch.setattr(listing, "MOST_SEARCHED", 700)
    fill(client, 1000)
    wanted = [client.enqueue(Task(type)).id for type in ("image:crop", "image", "image:blur")]
    first = inspector.tasks(Q, "pending", type="image:*")
    assert (first.items, first.next_cursor, first.total) == ([], 700, 1003)
    assert ids(inspector.tasks(Q, "pending", type="image:*", cursor=700)) == wanted[::2]
    assert ids(inspector.iter_tasks(Q, "pending", type="image")) == wanted[1:2]


def test_a_page_of_large_tasks_is_whole_although_no_script_reads_them(inspector, client, hand, redis):
    payloads = [bytes([n]) * (1_100_000 if n % 2 else 1) for n in range(20)]
    client.enqueue_many(Task("t", payload, task_id=f"{payload[0]:02}") for payload in payloads)
    for attempt in [attempt for claimed in iter(hand.claim, []) for attempt in claimed]:
        attempt.result = attempt.raw_id
        hand.settle(attempt, "archive", error="failed", traceback="there")
    inspector.tasks(Q, "retry")
    redis.config_resetstat()
    page = inspector.tasks(Q, "archived")
    calls = redis.info("commandstats")
    assert (calls["cmdstat_evalsha"]["calls"], calls["cmdstat_hmget"]["calls"]) == (2, 20 + 10)
    assert [(task.payload, task.traceback) for task in page] == [(each, "there") for each in payloads[::-1]]
    assert page.items == [inspector.task(Q, task.id) for task in page]


def test_a_search_by_type_among_large_tasks_reads_a_bounded_number_of_bytes(inspector, client):
    client.enqueue_many([Task("large", bytes(1_100_000))] * 25)
    wanted = client.enqueue(Task("t"))
    assert inspector.tasks(Q, "pending", type="t").next_cursor == 20
    assert ids(inspector.iter_tasks(Q, "pending", type="t")) == [wanted.id]


def test_a_task_is_found_in_whichever_queue_has_it(inspector, client):
    for queue in "ab":
        client.enqueue(Task("t"), queue=queue, task_id="same")
    client.enqueue(Task("t"), queue="c")
    assert [info.queue for info in inspector.find("same")] == ["a", "b"]
    with pytest.raises(TaskNotFoundError):
        inspector.task("c", "same")


def test_a_misspelt_queue_gets_a_hint(inspector, client):
    client.enqueue(Task("t"))
    for call in (
        lambda: inspector.queue_info("defualt"),
        lambda: inspector.stats(["defualt"]),
        lambda: inspector.task("defualt", "id"),
        lambda: inspector.run_task("defualt", "id"),
        lambda: inspector.apply_all("delete", "defualt", "pending"),
    ):
        with pytest.raises(QueueNotFoundError, match="Did you mean 'default'"):
            call()


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda i: i.tasks(Q, "pendng"), "Did you mean 'pending'"),
        (lambda i: i.tasks(Q, "aggregating"), "name a group"),
        (lambda i: i.tasks(Q, "pending", group="g"), "drop the group"),
        (lambda i: i.tasks(Q, "pending", page=0), "page must be"),
        (lambda i: i.tasks(Q, "pending", size=10**9), "size must be"),
        (lambda i: i.tasks(Q, "pending", type="t", page=2), "next_cursor"),
        (lambda i: i.task(Q, "\udcff"), "valid text"),
        (lambda i: i.stats(Q), "expected a list"),
        (lambda i: i.history(Q, 91), "days must be"),
        (lambda i: i.keys(Q, "cold"), "not a kind of key"),
        (lambda i: i.apply("delete", Q, "id"), "expected a list"),
        (lambda i: i.apply_all("delete", Q, "active"), "cannot delete active"),
        (lambda i: i.apply_all("delete", Q, "pending", type=""), "not empty"),
        (lambda i: i.apply_all("destroy", Q, "pending"), "not an action"),
        (lambda i: i.reschedule_task(Q, "id"), "one of delay= and at="),
        (lambda i: i.update_payload(Q, "id", "text"), "must be bytes"),
    ],
)
def test_a_bad_argument_is_refused_before_redis_is_asked(call, cause):
    with pytest.raises(UsageError, match=cause):
        call(Inspector(f"redis://127.0.0.1:{free_port()}", redis_timeout=0.05))


def test_an_absent_server_is_an_error_on_first_use():
    inspector = Inspector(f"redis://127.0.0.1:{free_port()}", redis_timeout=0.05)
    with pytest.raises(StoreUnavailableError):
        inspector.queues()


@pytest.mark.spoils_store
def test_damage_does_not_hide_the_healthy_tasks(inspector, client, redis):
    good, unreadable, ghost, wrong_type, bad_progress = fill(client, 5)
    redis.hset(f"{BASE}t:{unreadable}", "msg", b"\xff\xff")
    redis.hset(f"{BASE}t:{good}", "pending_since", "soon")
    redis.hset(f"{BASE}t:{bad_progress}", "progress", "{")
    redis.delete(f"{BASE}t:{ghost}")
    redis.set(f"{BASE}t:{wrong_type}", "text")
    redis.mset({f"{BASE}{name}": "junk" for name in ("retry", "processed", "groups", "keys", "deduplicated")})
    redis.sadd("asynq:queues", "", b"\xff")
    listed = [(task.id, task.type) for task in inspector.tasks(Q, "pending")]
    assert listed == [(good, "t"), (unreadable, "soloq:unreadable"), (bad_progress, "t")]
    assert ids(inspector.iter_tasks(Q, "pending", type="t")) == [good, bad_progress]
    info = inspector.stats(memory=True)[0]
    assert (info.pending, info.retry, info.processed_total, info.latency) == (5, 0, 0, 0)
    assert inspector.tasks(Q, "retry").items == inspector.groups(Q) == inspector.deduplicated() == []
    assert inspector.keys(Q).items == []
    with pytest.raises(TaskNotFoundError):
        inspector.task(Q, wrong_type)


def test_a_user_who_may_not_run_memory_gets_all_other_figures(server, client, redis):
    client.enqueue(Task("t"))
    redis.execute_command("ACL", "SETUSER", "narrow", "on", ">pw", "~*", "&*", "+@all", "-memory", "-config")
    with Inspector(server.url.replace("://", "://narrow:pw@")) as inspector:
        info = inspector.queue_info(Q)
        assert "pw" not in inspector.name
    redis.acl_deluser("narrow")
    assert (info.pending, info.memory_usage) == (1, None)


def test_a_worker_shows_with_what_it_runs_and_goes_when_it_stops(inspector, app):
    @app.task(name="wait")
    async def wait():
        await asyncio.Event().wait()

    handle = wait.enqueue()
    with serving(app, concurrency=3, shutdown_timeout=0):
        (server,) = wait_for(lambda: [s for s in inspector.servers() if s.active_workers], "a heartbeat")
    assert (server.concurrency, server.queues, server.status) == (3, {Q: 1}, "active")
    assert [(w.task_id, w.type, w.queue) for w in server.active_workers] == [(handle.id, "wait", Q)]
    assert inspector.servers() == []


def test_every_method_can_be_awaited(url, client):
    id = client.enqueue(Task("t"), unique=Unique.latest()).id

    async def main():
        async with Inspector(url) as inspector:
            await inspector.archive_task.aio(Q, id)
            return await asyncio.gather(inspector.task.aio(Q, id), inspector.key.aio(Task("t")))

    task, key = asyncio.run(main())
    assert (task.state, key) == ("archived", None)


def test_a_method_shows_its_signature_and_its_help(inspector):
    assert list(inspect.signature(inspector.task).parameters) == ["queue", "id"]
    assert "TaskNotFoundError" in inspector.task.__doc__


def test_a_prefix_keeps_applications_apart(url, inspector, client):
    client.enqueue(Task("t"))
    with Inspector(url, prefix="other") as other:
        assert (other.queues(), inspector.queues()) == ([], [Q])


def test_a_single_server_has_info_and_no_locations(inspector, client, redis):
    client.enqueue(Task("t"))
    (info,) = inspector.redis_info().values()
    assert info["run_id"] == str(redis.info()["run_id"])
    assert inspector.locations() == []
