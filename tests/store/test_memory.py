"""A Redis that fills up, whether it then refuses writes or evicts."""

import asyncio
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from soloq import App, Client, StoreFullError, Task
from soloq.features.groups.store import Group
from soloq.store.operations.enqueue import prepare_task
from tests.support.servers import ClusterSet, RedisServer
from tests.support.workers import burst

BIG = Task("t", bytes(20_000), unique=3600)


def fill(client, name=b"", **options):
    """How many tasks were stored, and the error that ended it."""
    for n in range(3000):
        try:
            client.enqueue(Task("t", b"%s %d" % (name, n) + bytes(20_000), unique=3600, **options))
        except StoreFullError as error:
            return n, error
    pytest.fail("Redis never seemed full")


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru"])
def test_producers_are_refused_before_anything_is_evicted(tmp_path, policy):
    with RedisServer(tmp_path, "maxmemory 24mb", f"maxmemory-policy {policy}") as server:
        with ThreadPoolExecutor() as pool:
            ends = list(pool.map(lambda n: fill(Client(server.url), b"%d" % n), range(4)))
        app, redis = App(server.url), server.client()
        with pytest.raises(StoreFullError, match=policy):
            asyncio.run(app.client.aenqueue(Task("t", bytes(2_000_000))))
        with pytest.raises(StoreFullError):
            app.client.enqueue_many([Task("t", bytes(20_000))] * 100)
        stored = sum(count for count, _ in ends)
        assert redis.llen("asynq:{default}:pending") == stored > 300
        app.handler("t")(lambda task: None)
        burst(app)
        assert redis.get("asynq:{default}:processed") == b"%d" % stored
        assert redis.info("stats")["evicted_keys"] == 0
        assert redis.info("memory")["used_memory_peak"] < 22 * 2**20, "a worker's start leaves room to spare"
        assert Client(server.url).enqueue(BIG).outcome == "created"


def test_a_request_too_large_for_an_empty_server_is_named_as_the_cause(tmp_path):
    with RedisServer(tmp_path, "maxmemory 12mb", "maxmemory-policy allkeys-lru") as server:
        client = Client(server.url)
        with pytest.raises(StoreFullError, match="too little for this request"):
            client.enqueue(Task("t", bytes(9_000_000)))


@pytest.mark.long
def test_each_shard_of_a_cluster_is_judged_by_its_own_memory(tmp_path):
    with ClusterSet(tmp_path, "maxmemory 10mb", "maxmemory-policy allkeys-lru", shards=2) as cluster:
        client = Client(cluster.url)
        elsewhere = next(q for q in "abcdefgh" if cluster.primary(q) is not cluster.primary("default"))
        assert "pending tasks of queue 'default'" in str(fill(client)[1])
        assert client.enqueue(BIG, queue=elsewhere).outcome == "created"
        assert cluster.primary("default").client().info("stats")["evicted_keys"] == 0


def test_the_error_names_what_holds_the_memory_and_its_command_frees_it(tmp_path):
    with RedisServer(tmp_path) as server:
        app = App(server.url)
        app.handler("t")(lambda task: bytes(100_000))
        app.client.enqueue_many([Task("t", queue="reports", retention=3600)] * 40)
        burst(app, queues=["reports"])
        # Only now, or the worker might find Redis full and put a task off.
        server.client().config_set("maxmemory", "8mb")
        app = App(server.url)
        text = str(fill(app.client)[1])
        assert "about 3.8 MB in 40 completed tasks of queue 'reports'" in text
        command = shlex.split(re.search("`(.*?)`", text)[1])
        subprocess.run([sys.executable, "-m", *command, "--yes", "--url", server.url], check=True)
        assert app.client.enqueue(BIG).outcome == "created"


def test_memory_that_is_not_in_tasks_is_not_blamed_on_them(tmp_path):
    with RedisServer(tmp_path, "maxmemory 8mb", "maxmemory-policy allkeys-lru") as server:
        redis = server.client()
        for n in range(45):
            redis.set(f"cache:{n}", bytes(100_000))
        assert "--memkeys" in str(fill(Client(server.url))[1])
        assert Client(f"{server.url}?allow_eviction=true").enqueue(BIG).outcome == "created"


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
def test_small_enqueues_rarely_read_the_memory(tmp_path, policy):
    with RedisServer(tmp_path, "maxmemory 1gb", f"maxmemory-policy {policy}") as server:
        client = Client(server.url)
        for _ in range(500):
            client.enqueue(Task("t"))
        assert server.client().info("commandstats")["cmdstat_info"]["calls"] <= 10


def test_a_full_server_that_forbids_info_still_says_what_holds_the_memory(tmp_path):
    with RedisServer(tmp_path, "maxmemory 4mb", 'rename-command INFO ""') as server:
        count, error = fill(Client(server.url))
        assert f"{count} pending tasks of queue 'default'" in str(error)


@pytest.mark.parametrize(("size", "stored"), [(10, True), (1_000_000, False)])
def test_near_eviction_a_group_is_aggregated_only_if_that_adds_no_data(tmp_path, size, stored):
    with RedisServer(tmp_path, "maxmemory 10mb", "maxmemory-policy allkeys-lru") as server:
        app, redis = App(server.url), server.client()
        app.client.enqueue(Task("member", bytes(100), group="g"))
        fill(app.client, queue="other")
        store, group = app.client.store, Group(app.client.store, "default", "g", "worker")
        assert store.run(group.reserve(0, None, 1))
        _, members, _ = store.run(group.read(store.run(group.first_arrivals(1)), 1000))
        with nullcontext() if stored else pytest.raises(StoreFullError):
            store.run(group.finish(members, prepare_task(store, Task("batch", bytes(size)))))
        assert redis.llen("asynq:{default}:pending") == stored
        assert redis.zcard("asynq:{default}:g:g") == (not stored)
        assert redis.info("stats")["evicted_keys"] == 0
