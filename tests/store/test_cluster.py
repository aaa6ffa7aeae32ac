from concurrent.futures import ThreadPoolExecutor

import pytest

from soloq import App, Client, Inspector, StoreError, StoreUnavailableError, Task
from tests.store.load import under_load
from tests.store.tour import OTHER_QUEUE, QUEUE, tour
from tests.support import audit
from tests.support.servers import ClusterSet, calls_of, wait_for
from tests.support.workers import serving

# A Cluster with replicas takes seconds to start.
pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with ClusterSet(
        tmp_path_factory.mktemp("cluster"), replicas=1, node_timeout=30, password="pw"
    ) as servers:
        yield servers


@pytest.fixture
def cluster(shared_cluster):
    for primary in shared_cluster.primaries():
        primary.client().flushall()
    yield shared_cluster
    for primary in shared_cluster.primaries():
        assert audit.problems(primary.client()) == []


def test_every_feature_works_through_a_slot_migration_and_a_failover(cluster):
    def disturb():
        cluster.migrate(QUEUE)
        cluster.failover(QUEUE)
        cluster.failover(OTHER_QUEUE)

    tour(cluster.url, disturb)


def test_a_slot_migration_and_a_failover_under_load_lose_nothing_and_rerun_nothing(cluster):
    with under_load(cluster.url) as load:
        cluster.migrate(QUEUE)
        load.flows()
        cluster.failover(QUEUE)
    assert set(load.runs.values()) == {1}


def test_a_migration_that_outlasts_the_time_limit_writes_nothing_and_holds_up_no_other_queue(cluster):
    app = App(cluster.url, redis_timeout=1)
    app.handler("t")(lambda task: b"done")
    app.client.enqueue_many(Task("t", b"%d" % n, unique=True, delay=3600) for n in range(50))

    def midway():
        with pytest.raises(StoreUnavailableError, match=r"migrated.*Nothing was written"):
            app.client.enqueue(Task("t", b"refused"))
        other = app.client.enqueue(Task("t"), queue=OTHER_QUEUE, retention=60, delay=0.05)
        wait_for(lambda: other.info().state == "completed", "the other queue's task")

    with app.client, serving(app, queues=[QUEUE, OTHER_QUEUE]):
        cluster.migrate(QUEUE, midway)
        again = app.client.enqueue_many(Task("t", b"%d" % n, unique=True) for n in range(50))
        assert {handle.outcome for handle in again} == {"duplicate"}
        assert app.inspector.queue_info(QUEUE).size == 50


def test_a_wildcard_serves_queues_on_every_shard(cluster):
    app, names = App(cluster.url), [f"tenant:{n}" for n in range(12)]
    app.handler("t")(lambda task: None)
    assert len({cluster.primary(name) for name in names}) == 3
    with app.client, serving(app, queues=["tenant:*"]):
        for handle in app.client.enqueue_many(Task("t", queue=name, retention=60) for name in names):
            handle.result(timeout=30)
    with Inspector(cluster.url) as inspector:
        assert [queue.completed for queue in inspector.stats()] == [1] * 12
        assert len(inspector.redis_info()) == 3


def test_a_crashed_primary_loses_nothing_that_was_acknowledged(tmp_path):
    with ClusterSet(tmp_path, replicas=1, node_timeout=2) as cluster:
        app, primary = App(cluster.url, redis_timeout=50), cluster.primary(QUEUE)
        (replica,) = cluster.replicas_of(primary)
        app.handler("t")(lambda task: None)
        with app.client, serving(app, queues=[QUEUE]), ThreadPoolExecutor() as pool:
            app.inspector.pause(QUEUE)
            careful = Client(cluster.url, min_replicas=1, redis_timeout=50)
            handles = [client.enqueue(Task("t"), retention=60) for client in [careful, app.client] * 10]
            # Too large for the sockets' buffers, so the frozen replica never gets the whole of it.
            replica.freeze()
            last = pool.submit(app.client.enqueue, Task("t", bytes(16_000_000)), retention=60)
            wait_for(lambda: primary.client().llen(f"asynq:{{{QUEUE}}}:pending") == 21, "the last write")
            primary.kill()
            replica.thaw()
            handles.append(last.result())
            assert app.inspector.resume(QUEUE)
            assert [handle.result(timeout=30) for handle in handles] == [None] * 21


def lists_every_replica(node):
    with node.client() as client:
        return all(len(shard) == 4 for shard in client.execute_command("CLUSTER", "SLOTS"))


def test_writes_wait_for_the_replica_even_where_info_is_forbidden(cluster):
    for node in cluster.nodes:
        node.client().execute_command("ACL SETUSER blind on >pw ~* &* +@all -info")
    # A new replica is in CLUSTER SLOTS only once the nodes have heard that it has some data.
    for primary in cluster.primaries():
        primary.client().publish("anything", "")
    wait_for(lambda: all(map(lists_every_replica, cluster.nodes)), "the replicas to be listed", timeout=60)
    redis = cluster.primary(QUEUE).client()
    redis.config_resetstat()
    Client(cluster.url.replace("//:", "//blind:")).enqueue(Task("t"))
    assert redis.info("commandstats")["cmdstat_wait"]["calls"] >= 1


def test_where_wait_is_forbidden_or_turned_off_writes_go_on_without_it(cluster):
    for node in cluster.nodes:
        node.client().execute_command("ACL SETUSER hasty on >pw ~* &* +@all -wait")
    primary = cluster.primary("default").client()
    waits, forbidden = calls_of(primary, "wait"), cluster.url.replace("//:", "//hasty:")
    for url in forbidden, f"{cluster.url}?wait_for_replicas=false":
        with Client(url) as client:
            assert client.enqueue(Task("t")).outcome == "created"
    assert calls_of(primary, "wait") == waits
    for url, warnings in (forbidden, 3), (f"{forbidden}?wait_for_replicas=false", 0), (cluster.url, 0):
        assert sum("refuses WAIT" in each.text for each in Inspector(url).check_server()) == warnings


def test_a_crashed_replica_stops_counting(tmp_path):
    with (
        ClusterSet(tmp_path, shards=1, replicas=1, node_timeout=60) as cluster,
        Client(cluster.url) as client,
    ):
        client.enqueue(Task("t"))
        cluster.replicas_of(cluster.primary(QUEUE))[0].kill()
        assert client.enqueue(Task("t")).outcome == "created"


def test_a_url_of_the_wrong_kind_names_the_right_one(cluster, server):
    stranger = next(node for node in cluster.primaries() if node is not cluster.primary(QUEUE))
    with pytest.raises(StoreError, match="redis-cluster://"):
        Client(stranger.url).enqueue(Task("t"))
    with pytest.raises(StoreError, match="redis:// URL"):
        Client(f"redis-cluster://{server.address}").enqueue(Task("t"))
