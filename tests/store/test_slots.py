"""No script or command touches two slots, and still no queue holds a task without being listed."""

import pytest

from soloq import Client, Inspector, StoreFullError, Task
from soloq.store.inspection import removal
from soloq.store.script import Script
from tests.store.tour import tour
from tests.support import slots
from tests.support.servers import ClusterSet, RedisServer


@pytest.mark.parametrize(
    "call",
    [
        "redis.call('SADD', 'asynq:queues', 'a')",
        "redis.pcall('DEL', KEYS[1], 'asynq:{b}:x')",
        "redis.call('LMOVE', KEYS[1], 'asynq:{b}:x', 'LEFT', 'LEFT')",
        "redis.call('ZUNIONSTORE', KEYS[1], 2, KEYS[1], 'asynq:{b}:x')",
    ],
)
def test_the_suites_guard_catches_a_second_slot(tmp_path, call):
    assert Script("enqueue").source.startswith(slots.GUARD)
    with RedisServer(tmp_path) as server, pytest.raises(Exception, match=slots.MARK):
        server.client().eval(slots.guarded(call.encode()), 1, "asynq:{a}:route")
    assert slots.MARK in (tmp_path / "redis.log").read_text()


def test_the_suites_guard_catches_a_command_on_two_slots(client):
    with pytest.raises(AssertionError, match=slots.MARK):
        client.store.run(client.store.command("MGET", "asynq:{a}:x", "asynq:{b}:x"))


@pytest.mark.long
def test_every_feature_works_through_one_address_that_refuses_two_slots(tmp_path):
    with ClusterSet(tmp_path, shards=1) as cluster:
        tour(f"redis://{cluster.nodes[0].address}")
        assert slots.MARK not in (cluster.nodes[0].dir / "redis.log").read_text()


def test_a_script_that_one_shard_lacks_is_sent_to_it(client, redis, monkeypatch):
    def as_if_on_other_shards(key, commands, **options):
        unknown = [(verb, b"0" * 40 if verb == b"EVALSHA" else body, *rest) for verb, body, *rest in commands]
        return request(key, unknown, **options)

    store, request = client.store, client.store.link.request
    monkeypatch.setattr(store.link, "request", as_if_on_other_shards)
    calls = [(store.queue_key(queue), None, ()) for queue in "abc"]
    assert store.run(store.call_together(Script("probe", writes=False), calls)) == [b"1"] * 3


def test_an_enqueue_lists_its_queue_in_its_one_round_trip(client, redis, monkeypatch):
    client.enqueue(Task("t", queue="loads-the-script"))
    driver, sends = client.store.session.sync_driver, []
    send = driver._send
    monkeypatch.setattr(driver, "_send", lambda step: sends.append(step) or send(step))
    for count in 1, 2:
        # As Go's tools do when they remove a queue.
        redis.srem("asynq:queues", "default")
        client.enqueue(Task("t"))
        assert redis.sismember("asynq:queues", "default")
        assert len(sends) == count


def test_a_queue_stays_listed_wherever_an_enqueue_falls_in_its_removal(url, client, redis):
    def removal_with_an_enqueue_before(step):
        steps, replies = removal._delete_leftovers(store, "default", False), None
        for number in range(step + 1):
            try:
                request = steps.send(replies)
            except StopIteration:
                return False
            if number == step:
                client.enqueue(Task("t"))
            replies = yield request
        try:
            while True:
                replies = yield steps.send(replies)
        except StopIteration:
            return True

    store, step = Inspector(url).store, 0
    while store.run(removal_with_an_enqueue_before(step)):
        assert redis.llen("asynq:{default}:pending") == 1
        assert redis.sismember("asynq:queues", "default")
        redis.flushall()
        step += 1
    assert step >= 4


def test_a_first_task_that_fills_redis_is_listed(tmp_path):
    with RedisServer(tmp_path) as server, Client(server.url) as client:
        admin, stored = server.client(), []
        client.enqueue(Task("t", queue="loads-the-script"))
        admin.config_set("maxmemory", admin.info("memory")["used_memory"] + 300_000)
        with pytest.raises(StoreFullError):
            for queue in map(str, range(100)):
                client.enqueue_many([Task("t", bytes(100), queue=queue)] * 200)
                stored.append(queue.encode())
        assert stored and admin.smembers("asynq:queues") >= set(stored)
