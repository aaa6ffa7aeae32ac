"""Narrow links, late requests, wrong clocks, and a failover behind one address."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from soloq import App, Client, OutcomeUnknownError, StoreUnavailableError, Task
from soloq.client import batching
from soloq.store.connection.server_checks import check_writable
from tests.store.load import under_load
from tests.support.clock import server_clock
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer, free_port, wait_for, wait_for_replicas

PENDING = "asynq:{default}:pending"


def test_a_transfer_that_keeps_moving_may_outlast_the_time_limit(redis, server, monkeypatch):
    """Each direction takes 1.5 s, and the limit for a silence is 0.5 s."""

    def round_trip(run):
        with Proxy(server.port, bandwidth=4_000_000) as proxy, Client(proxy.url, redis_timeout=1) as client:
            if run is None:
                return client.enqueue(task).info().payload

            async def main():
                return (await (await client.aenqueue(task)).ainfo()).payload

            return run(main())

    monkeypatch.setattr("soloq.store.connection.endpoint._PROXY_BUFFER", 0)
    task = Task("t", bytes(6_000_000))
    with Client(server.url) as near:
        near.enqueue(Task("t")).info()
    with ThreadPoolExecutor() as pool:
        assert [p == task.payload for p in pool.map(round_trip, [None, asyncio.run, uvloop.run])] == [
            True
        ] * 3
    assert redis.llen(PENDING) == 4


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_blocked_event_loop_is_not_mistaken_for_a_silent_server(proxy, run):
    async def main():
        await client.aping()
        ping = asyncio.create_task(client.aping())
        await asyncio.sleep(0)
        time.sleep(0.45)
        await ping

    client = Client(proxy.url, redis_timeout=0.8)
    run(main())
    assert proxy.connections == 1


@pytest.mark.parametrize("way", ["bulk", "threads", "coroutines"])
def test_no_call_carries_more_bytes_than_the_bound(remote, proxy, monkeypatch, way):
    async def together():
        await asyncio.gather(*map(client.aenqueue, tasks))

    def measured(script, base, request, blobs):
        sizes.append(sum(map(len, blobs)))
        return call(script, base, request, blobs)

    client, sizes, tasks = remote.client, [], [Task("t", bytes(1_500_000))] * 10
    call, proxy.delay = client.store.call, 0.005
    monkeypatch.setattr(client.store, "call", measured)
    if way == "bulk":
        client.enqueue_many(tasks)
    elif way == "threads":
        with ThreadPoolExecutor(10) as pool:
            list(pool.map(client.enqueue, tasks))
    else:
        asyncio.run(together())
    assert max(sizes) <= batching.LARGEST_CALL < sum(sizes)


@pytest.fixture
def stepped(tmp_path):
    """A server whose clock the test can step, and a client behind a proxy."""
    with (
        server_clock(tmp_path) as clock,
        RedisServer(tmp_path) as server,
        Proxy(server.port) as proxy,
        Client(proxy.url, redis_timeout=1) as client,
    ):
        Client(server.url).enqueue(Task("t", queue="loads-the-script"))
        yield clock, proxy, client, server.client()


@pytest.mark.parametrize("server_ahead", [0, 3600, -3600])
def test_a_request_that_outlives_its_receipt_in_the_network_is_not_stored_again(stepped, server_ahead):
    clock, proxy, client, redis = stepped
    clock.step(server_ahead)
    deliver = proxy.delay_next_request(b"marked")
    if server_ahead > 0:
        client.enqueue(Task("t", queue="learns-the-time"))
    assert client.enqueue(Task("t", b"marked")).outcome == "created"
    clock.step(121)
    assert redis.keys("asynq:{default}:receipt:*") == []
    assert b"EXPIRED" in deliver()
    assert redis.llen(PENDING) == 1


def test_enqueues_go_on_when_the_servers_clock_steps(stepped):
    clock, _, client, redis = stepped
    for step in 30, 3600, -7200, 86400 * 365:
        clock.step(step)
        assert client.enqueue(Task("t")).outcome == "created"
    assert redis.llen(PENDING) == 4


def test_a_step_that_erases_the_receipt_of_a_lost_reply_stores_nothing_twice(stepped):
    def step_before_the_resend():
        lost.wait(30)
        clock.step(3600)
        proxy.cut()

    clock, proxy, _, redis = stepped
    lost = proxy.drop_next_reply(b"marked", cut=False)
    threading.Thread(target=step_before_the_resend).start()
    with pytest.raises(OutcomeUnknownError, match="too old"):
        Client(proxy.url).enqueue(Task("t", b"marked"))
    assert redis.llen(PENDING) == 1


def test_a_large_request_has_longer_to_arrive_and_its_receipt_lasts_longer(client, redis):
    client.enqueue(Task("t", bytes(2_000_000)))
    client.enqueue(Task("t"))
    (receipt,) = redis.keys("asynq:{default}:receipt:*")
    assert 700 < redis.ttl(receipt) <= 720


def test_a_failover_behind_one_address_moves_every_connection_and_reruns_nothing(tmp_path):
    with (
        RedisServer(tmp_path / "old") as old,
        RedisServer(tmp_path / "new", f"replicaof {old.host} {old.port}") as new,
        Proxy(old.port) as address,
    ):
        wait_for_replicas(old, 1)
        before, after = old.client(), new.client()
        with under_load(address.url) as load:
            wait_for(before.pubsub_channels, "the worker to listen")
            # The servers swap roles, and only then does the address follow.
            before.execute_command("FAILOVER")
            wait_for(lambda: before.info("replication")["master_failover_state"] == "no-failover", "the swap")
            assert before.role()[0] == b"slave"
            impatient = Client(address.url, redis_timeout=0.2)
            impatient.ping()
            with pytest.raises(StoreUnavailableError, match="READONLY"):
                impatient.store.run(check_writable(impatient.store, "default"))
            address.retarget(new.port)
            load.flows()
            impatient.store.run(check_writable(impatient.store, "default"))
            wait_for(
                lambda: after.pubsub_channels() and not before.pubsub_channels(), "the subscriber to move"
            )
        assert set(load.runs.values()) == {1}


@pytest.fixture
def replicated(tmp_path):
    """A primary, and a replica that follows it through a proxy."""
    with (
        RedisServer(tmp_path / "primary") as primary,
        Proxy(primary.port) as between,
        RedisServer(tmp_path / "replica", f"replicaof 127.0.0.1 {between.port}") as replica,
    ):
        wait_for_replicas(primary, 1)
        yield primary, between, replica


def test_a_crash_behind_one_address_loses_nothing_that_was_acknowledged(replicated):
    primary, between, replica = replicated
    between.delay = 0.03
    with Proxy(primary.port) as address, Client(address.url) as client:
        for _ in range(3):
            client.enqueue(Task("t"))
        between.partition()
        primary.kill()
        replica.client().replicaof("NO", "ONE")
        address.retarget(replica.port)
        client.enqueue(Task("t"))
    assert replica.client().llen(PENDING) == 4


def test_writes_do_not_wait_if_told_so_or_forbidden_to_or_once_the_replica_is_dead(replicated):
    primary, between, replica = replicated
    primary.client().execute_command("ACL SETUSER hasty on >pw ~* &* +@all -wait")
    with between.held():
        for url in f"{primary.url}?wait_for_replicas=false&", f"redis://hasty:pw@{primary.address}?":
            assert Client(f"{url}timeout=1").enqueue(Task("t")).outcome == "created"
    client = Client(primary.url)
    client.enqueue(Task("t"))
    replica.kill()
    assert client.enqueue(Task("t")).outcome == "created"


def test_in_an_outage_all_of_a_process_shares_one_slow_series_of_reconnects():
    async def main():
        pings = [asyncio.wait_for(client.aping(), 1 + n / 100) for n in range(50)]
        await asyncio.gather(*pings, return_exceptions=True)

    with Proxy(free_port()) as nowhere:
        client = App(nowhere.url).client
        asyncio.run(main())
    # Eight at first, and then one after each pause. Fifty requests on their own would make hundreds.
    assert nowhere.connections <= 20
