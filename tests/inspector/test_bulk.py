from datetime import UTC, datetime
from itertools import pairwise

import pytest

from soloq import Client, DuplicateTaskError, QueueNotEmptyError, StoreError, Task, Unique
from soloq.inspector.inspector import Inspector
from soloq.model.task_actions import STATES_FOR
from tests.inspector.states import BASE, STATES, Q, fill, ids, put, put_one_of_each
from tests.support.proxy import Proxy

LATER = datetime(2900, 1, 1, tzinfo=UTC)
WAITING = {"pending": {}, "scheduled": {"at": LATER}, "aggregating": {"group": "g"}}


@pytest.mark.parametrize("action", ["run", "archive", "delete", "cancel"])
def test_an_action_on_a_state_touches_no_other(inspector, client, hand, redis, action):
    for state in set(STATES_FOR[action]) - {"active"}:
        redis.flushall()
        put_one_of_each(client, hand)
        assert inspector.apply_all(action, Q, state).done == 1
        expected = dict.fromkeys(STATES, 1) | {state: 0}
        if action != "delete":
            expected["pending" if action == "run" else "archived"] += 1
        info = inspector.queue_info(Q)
        assert {state: info.count(state) for state in STATES} == expected


@pytest.mark.parametrize("state", WAITING)
def test_an_action_by_type_goes_in_steps_and_keeps_the_order_of_the_rest(inspector, client, state):
    all_ids, steps = fill(client, 3000, "aab", **WAITING[state]), []
    result = inspector.apply_all("delete", Q, state, type="a", progress=lambda *n: steps.append(n))
    assert (result.done, result.skipped) == (2000, 0)
    assert ids(inspector.iter_tasks(Q, state, group=WAITING[state].get("group"))) == all_ids[2::3]
    seen = [0, *(count for count, _ in steps)]
    assert steps[-1] == (3000, 3000)
    assert all(0 <= after - before <= 500 for before, after in pairwise(seen))


def test_tasks_are_run_in_the_order_in_which_they_were_due(inspector, client):
    handles = client.enqueue_many(Task("t", delay=10_000 - 10 * n) for n in range(600))
    assert inspector.apply_all("run", Q, "scheduled").done == 600
    assert ids(inspector.iter_tasks(Q, "pending")) == ids(reversed(handles))


def test_one_group_or_all_can_be_meant(inspector, client):
    client.enqueue_many(Task("t", group=group) for group in "aabc")
    assert inspector.apply_all("run", Q, "aggregating", group="a").done == 2
    assert inspector.apply_all("archive", Q, "aggregating").done == 2
    assert inspector.groups(Q) == []


@pytest.mark.parametrize("state", WAITING)
def test_an_action_ends_although_producers_outrun_it(inspector, client, state):
    old = fill(client, 600, **WAITING[state])

    def produce(*_):
        client.enqueue_many([Task("t", **WAITING[state])] * 400)

    assert inspector.apply_all("delete", Q, state, progress=produce).done < 4000
    left = inspector.iter_tasks(Q, state, group=WAITING[state].get("group"))
    assert set(old).isdisjoint(ids(left))


@pytest.mark.parametrize("claimed", [7, 150, 400])
def test_workers_that_shift_the_queue_make_no_match_escape(inspector, client, hand, claimed):
    fill(client, 4000, "ab")
    inspector.apply_all("delete", Q, "pending", type="a", progress=lambda *_: hand.claim(claimed))
    assert list(inspector.iter_tasks(Q, "pending", type="a")) == []


@pytest.mark.parametrize("state", ["pending", "scheduled"])
def test_losing_the_last_task_that_was_passed_over_makes_no_match_escape(inspector, client, state):
    kept = fill(client, 1500, "ab", **WAITING[state])[1::2]

    def remove_those_passed(seen, _):
        if seen < 700:
            inspector.apply("delete", Q, kept[seen // 2 - 3 : seen // 2 + 1])

    assert inspector.apply_all("delete", Q, state, type="a", progress=remove_those_passed).done == 750


def test_a_task_that_fails_again_at_once_is_run_only_once(inspector, client, hand):
    fill(client, 300)
    inspector.apply_all("archive", Q, "pending")

    def fail_again(*_):
        inspector.apply_all("archive", Q, "pending")

    assert inspector.apply_all("run", Q, "archived", progress=fail_again).done == 300


@pytest.mark.parametrize("action", ["delete", "archive", "cancel"])
def test_followers_do_not_escape_into_pending_when_their_holder_goes(inspector, client, action):
    for key in "ab":
        client.enqueue(Task("t", unique=Unique.serial(key=key), delay=60))
        client.enqueue_many([Task("t", unique=Unique.serial(key=key))] * 300)
    assert inspector.apply_all(action, Q, "scheduled").done == 602
    info = inspector.queue_info(Q)
    assert (info.pending, info.scheduled, info.keys_held) == (0, 0, 0)


def test_deleting_pending_holders_starts_their_followers_and_spares_them(inspector, client):
    _, second, _ = client.enqueue_many([Task("t", unique=Unique.serial())] * 3)
    assert inspector.apply_all("delete", Q, "pending").done == 1
    assert ids(inspector.tasks(Q, "pending")) == [second.id]


def test_running_all_skips_followers_and_refused_twins(inspector, client, hand):
    twins = [put(client, hand, "archived", unique=True) for _ in range(2)]
    result = inspector.apply_all("run", Q, "archived")
    (refused,) = result.errors
    assert (result.done, refused in twins, type(result.errors[refused])) == (1, True, DuplicateTaskError)
    client.enqueue_many([Task("s", unique=Unique.serial(), delay=60)] * 700)
    result = inspector.apply_all("run", Q, "scheduled")
    assert (result.done, result.skipped, len(result.errors)) == (1, 699, 100)


def test_ids_with_no_task_go_with_the_rest(inspector, client, redis):
    fill(client, 3)
    redis.lpush(BASE + "pending", "000001", "ghost")
    redis.zadd(BASE + "retry", {"ghost": 1})
    assert inspector.apply_all("delete", Q, "pending").done == 3
    assert inspector.apply_all("run", Q, "retry").done == 0
    assert inspector.queue_info(Q).size == 0


def test_a_lost_reply_does_not_spoil_the_count(server, client):
    fill(client, 600)
    with Proxy(server.port) as proxy, Inspector(proxy.url) as inspector:
        inspector.apply_all("delete", Q, "retry")
        proxy.drop_next_reply(containing=b"EVALSHA")
        assert inspector.apply_all("delete", Q, "pending").done == 600


def test_an_action_that_is_cut_short_says_how_far_it_got(server, client, inspector):
    fill(client, 600)
    with Proxy(server.port) as proxy, Inspector(proxy.url, redis_timeout=1) as cut_off:
        with pytest.raises(StoreError) as error:
            cut_off.apply_all("delete", Q, "pending", progress=lambda *_: proxy.hold())
        deleted = 600 - inspector.queue_info(Q).pending
    assert deleted and f"{deleted} tasks were already done" in error.value.__notes__[0]


def test_a_full_redis_can_still_be_read_paused_and_emptied(inspector, client, redis):
    fill(client, 600)
    redis.config_set("maxmemory", 1)
    try:
        assert len(inspector.tasks(Q, "pending")) == 30 and inspector.queue_info(Q).pending == 600
        assert inspector.pause(Q)
        assert inspector.apply_all("delete", Q, "pending", type="t").done == 600
        inspector.delete_queue(Q)
    finally:
        redis.config_set("maxmemory", 0)


@pytest.mark.parametrize("unique", [True, 600])
@pytest.mark.parametrize("state", ["pending", "scheduled", "retry", "archived", "aggregating"])
def test_every_way_to_delete_frees_the_key(inspector, client, hand, state, unique):
    for delete in (
        lambda id: inspector.delete_task(Q, id),
        lambda _: inspector.apply_all("delete", Q, state),
        lambda _: inspector.delete_queue(Q, force=True),
    ):
        delete(put(client, hand, state, unique=unique))
        assert inspector.key("t", b"x") is None


def test_a_removed_queue_leaves_nothing_lasting_and_is_listed_again_on_use(inspector, client, hand, redis):
    once = Task("once", unique=Unique.once_per(600))
    put(client, hand, "completed", once)
    for state in "retry", "archived", "scheduled", "aggregating":
        put(client, hand, state)
    client.enqueue_many([Task("s", unique=Unique.serial()), once] * 3)
    client.enqueue(Task("t"), queue="other")
    redis.hset(BASE + "t:trimmed-by-go", "state", "archived")
    inspector.pause(Q)
    assert inspector.delete_queue(Q, force=True) == 8
    assert inspector.queues() == ["other"]
    assert [key for key in redis.keys(BASE + "*") if b":receipt:" not in key] == []
    client.enqueue(once)
    assert [(info.queue, info.pending, info.paused) for info in inspector.stats()] == [
        (Q, 1, False),
        ("other", 1, False),
    ]


@pytest.mark.parametrize("state", STATES)
def test_only_completed_tasks_go_without_force_and_running_ones_never(inspector, client, hand, state):
    put(client, hand, state)
    if state == "completed":
        assert inspector.delete_queue(Q) == 1
        return
    with pytest.raises(QueueNotEmptyError):
        inspector.delete_queue(Q, force=state == "active")
    assert inspector.queue_info(Q).count(state) == 1


def test_a_queue_that_producers_keep_filling_stays_listed_and_whole(inspector, client):
    client.enqueue(Task("t"))
    inspector.pause(Q)
    with pytest.raises(QueueNotEmptyError, match="keep arriving"):
        inspector.delete_queue(Q, force=True, progress=lambda *_: client.enqueue(Task("t")))
    assert (inspector.queues(), inspector.queue_info(Q).paused) == ([Q], True)


def test_tasks_in_a_group_that_go_left_unlisted_go_only_by_force(inspector, client, hand, redis):
    id = put(client, hand, "aggregating")
    redis.delete(BASE + "groups")
    with pytest.raises(QueueNotEmptyError, match="not listed"):
        inspector.delete_queue(Q)
    assert inspector.task(Q, id).state == "aggregating"
    inspector.delete_queue(Q, force=True)
    assert redis.keys(BASE + "[tg]:*") == []


def test_a_name_with_pattern_characters_removes_only_its_own_keys(url, inspector, redis):
    with Client(url) as client:
        client.enqueue_many(Task("t", queue=queue) for queue in ("a?[c]\\", "abc\\", "abc"))
    assert inspector.delete_queue("a?[c]\\", force=True) == 1
    assert [(info.queue, info.pending) for info in inspector.stats()] == [("abc", 1), ("abc\\", 1)]
