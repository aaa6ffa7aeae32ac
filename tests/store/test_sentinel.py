import asyncio
import math

import pytest

from soloq import Client, Inspector, OutcomeUnknownError, StoreError, StoreUnavailableError, Task
from soloq.store.connection.operation import Node
from soloq.store.connection.topology import ask
from tests.store.load import under_load
from tests.store.tour import tour
from tests.support import audit
from tests.support.servers import SentinelSet, free_port, replication, wait_for

PENDING = "asynq:{default}:pending"


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.long
def test_a_planned_failover_under_load_loses_nothing_and_reruns_nothing(tmp_path, replicas):
    with SentinelSet(tmp_path, replicas=replicas, down_after=30) as servers:
        old = servers.primary()
        with under_load(servers.url) as load:
            new = servers.failover()
        assert new is not old
        assert set(load.runs.values()) == {1}
        # The new primary is the only one that counts from here on.
        assert int(new.client().get("asynq:{default}:processed")) == len(load.acknowledged)
        assert audit.problems(new.client()) == []


@pytest.mark.long
def test_every_feature_works_through_a_failover(tmp_path):
    with SentinelSet(tmp_path, down_after=30) as servers:
        tour(servers.url, servers.failover)
        assert audit.problems(servers.primary().client()) == []


@pytest.mark.long
def test_a_crashed_primary_is_replaced_with_every_acknowledged_task(tmp_path):
    with SentinelSet(tmp_path, down_after=2) as servers:
        # Longer than the default, as a busy machine can put a sentinel in its 30 s of TILT mode.
        with under_load(servers.url + "&timeout=50") as load:
            servers.primary().kill()
        assert set(load.runs.values()) == {1}


@pytest.mark.long
def test_a_replica_promoted_behind_the_sentinels_backs_stops_writes_to_the_old_primary(tmp_path):
    with SentinelSet(tmp_path, down_after=30) as servers:
        servers.nodes[1].client().replicaof("NO", "ONE")
        with pytest.raises(StoreUnavailableError, match="failover"):
            Client(servers.url, redis_timeout=0.5).enqueue(Task("t"))
        assert servers.nodes[0].client().llen(PENDING) == 0


@pytest.mark.long
def test_a_promoted_replica_is_not_taken_for_dead_because_the_promotion_cut_its_connections(tmp_path):
    with SentinelSet(tmp_path, down_after=30) as servers, Client(servers.url, redis_timeout=2) as client:
        replica = servers.nodes[1]
        client.enqueue(Task("t"))
        client.store.run(ask(Node(replica.host, replica.port), [("PING",)], math.inf))
        replica.client().replicaof("NO", "ONE")
        replica.client().client_kill_filter(_type="normal")
        with pytest.raises(StoreError):
            client.enqueue(Task("t"))


def test_a_promoted_replica_is_not_taken_for_dead_by_callers_that_may_not_connect_yet(tmp_path, monkeypatch):
    monkeypatch.setattr("soloq.store.connection.endpoint._FIRST_BACKOFF", 0.4)

    async def main():
        await asyncio.gather(*(client.aenqueue(Task("t", queue=queue)) for queue in "abcd"))
        # As when it was the primary, and was demoted.
        await client.store.arun(ask(Node(replica.host, replica.port), [("SET", "a", "1")], math.inf))
        replica.client().replicaof("NO", "ONE")
        enqueues = [client.aenqueue(Task("t", queue=queue)) for queue in "abcd"]
        return await asyncio.gather(*enqueues, return_exceptions=True)

    with SentinelSet(tmp_path, down_after=30) as servers, Client(servers.url, redis_timeout=2) as client:
        replica = servers.nodes[1]
        assert [isinstance(each, StoreError) for each in asyncio.run(main())] == [True] * 4


@pytest.mark.long
def test_a_replica_promoted_before_it_was_ever_counted_is_noticed(tmp_path):
    with SentinelSet(tmp_path, down_after=30) as servers, Client(servers.url, redis_timeout=2) as client:
        primary, replica = servers.nodes
        replica.client().replicaof(primary.host, free_port())
        wait_for(lambda: replication(primary)["connected_slaves"] == 0, "the replica to fall out of step")
        client.enqueue(Task("t"))
        replica.client().replicaof("NO", "ONE")
        with pytest.raises(StoreUnavailableError, match="failover"):
            wait_for(lambda: not client.enqueue(Task("t")), "enqueues to stop", timeout=5)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.long
def test_a_lost_replica_stops_counting_long_before_the_sentinels_give_it_up(tmp_path, fault):
    with SentinelSet(tmp_path, down_after=60) as servers, Client(servers.url) as client:
        client.enqueue(Task("t"))
        getattr(servers.nodes[1], fault)()
        assert client.enqueue(Task("t"), unique=True).outcome == "created"
        assert servers.nodes[0].client().llen(PENDING) == 2


@pytest.mark.long
def test_min_replicas_refuses_to_call_an_unreplicated_enqueue_stored(tmp_path):
    with SentinelSet(tmp_path) as servers:
        primary, replica = servers.nodes
        Client(primary.url, min_replicas=1).enqueue(Task("t"))
        assert replica.client().llen(PENDING) == 1
        replica.kill()
        for url in f"{primary.url}?", f"{servers.url}&":
            with pytest.raises(OutcomeUnknownError, match="replicas"):
                Client(url + "min_replicas=1&timeout=0.5").enqueue(Task("t"))
        assert primary.client().llen(PENDING) == 3


def test_dead_sentinels_are_passed_over_and_the_known_primary_outlives_them(tmp_path):
    with SentinelSet(tmp_path) as servers:
        with Client(servers.url.replace("://", f"://127.0.0.1:{free_port()},") + "&db=2") as client:
            client.enqueue(Task("t"))
            servers.sentinels[0].kill()
            servers.nodes[0].client().client_kill_filter(_type="normal")
            client.enqueue(Task("t"))
        assert servers.nodes[0].client(db=2).llen(PENDING) == 2


def test_the_password_before_the_at_sign_is_for_the_sentinels_as_in_asynq(tmp_path):
    with SentinelSet(tmp_path) as servers:
        for node in servers.nodes:
            node.client().config_set("requirepass", "for-data")
        servers.sentinels[0].client().execute_command("ACL", "SETUSER", "default", ">for-sentinels")
        url = servers.url.replace("://", "://:for-sentinels@")
        assert Client(url + "&password=for-data").enqueue(Task("t")).outcome == "created"
        with pytest.raises(StoreError, match="authentication failed") as refused:
            Client(url).enqueue(Task("t"))
        assert "for-" not in str(refused.value)


def test_the_database_may_be_in_the_path(tmp_path):
    with SentinelSet(tmp_path) as servers:
        address, _, query = servers.url.partition("?")
        for database in "/2?", "/0?db=2&":
            with Client(address + database + query) as client:
                client.enqueue(Task("t"))
        assert servers.primary().client(db=2).llen("asynq:{default}:pending") == 2


def test_a_url_that_mistakes_the_servers_says_so(tmp_path):
    with SentinelSet(tmp_path) as servers:
        primary, replica = servers.nodes
        for url, told in [
            (servers.url + "-misspelt", "Check master="),
            (f"redis-sentinel://{primary.address}?master=tasks", "rather than data nodes"),
            (replica.url + "?timeout=0.5", "is a replica"),
        ]:
            with pytest.raises(StoreError, match=told):
                Client(url).enqueue(Task("t"))
        for url, told in [
            (replica.url, "is a replica"),
            (f"redis://{servers.sentinels[0].address}", "is a sentinel"),
            (servers.url + "&min_replicas=2", "has 1 of the 2 replicas"),
        ]:
            (problem,) = (each for each in Inspector(url).diagnose() if each.level != "advice")
            assert told in problem.text


def test_a_user_without_info_is_told_that_sentinel_needs_it(tmp_path):
    with SentinelSet(tmp_path, replicas=0, down_after=30) as servers:
        servers.primary().client().execute_command("ACL SETUSER blind on >pw ~* &* +@all -info")
        with pytest.raises(StoreError, match="needs INFO"):
            Client(f"{servers.url}&username=blind&password=pw").enqueue(Task("t"))
