"""The faults. Each breaks something, mends it, and returns what it may excuse: see `ledger.Fault`."""

import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from soloq import Client, Task
from soloq.store.script import Script
from tests.chaos.policies import PAST_A_LEASE, QUEUES
from tests.supervisor.command import send
from tests.support.servers import wait_for

KILL_AFTER = 4
SHUTDOWN_TIMEOUT = 0.5


class Spec(NamedTuple):
    name: str
    victim: str
    """A "worker" or the "store". Each suffers one fault at a time, and different ones suffer together."""
    inflict: Callable


def fault(name, victim):
    return lambda inflict: Spec(name, victim, inflict)


def _freeze(pids, seconds):
    send(pids, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        send(pids, signal.SIGCONT)


@fault("kill a worker process", "worker")
def kill_child(worker, chance):
    pid = chance.choice(worker.serving())
    send([pid], signal.SIGKILL)
    return {"killed": [pid]}


@fault("kill a supervisor", "worker")
def kill_supervisor(worker, chance):
    worker.serving()
    worker.command.kill()
    return {"killed": worker.restart()}


@fault("stop a supervisor with TERM", "worker")
def stop_supervisor(worker, chance):
    worker.serving()
    status = worker.command.stop(timeout=90)
    assert status == 0, f"a supervisor exited with {status} after TERM"
    return {"killed": worker.restart()}


@fault("freeze a worker process briefly", "worker")
def freeze_child(worker, chance):
    _freeze([chance.choice(worker.serving())], chance.uniform(0.2, KILL_AFTER / 2))


@fault("freeze a worker process for good", "worker")
def freeze_child_for_good(worker, chance):
    pid = chance.choice(worker.serving())
    send([pid], signal.SIGSTOP)
    wait_for(lambda: pid not in worker.command.children(), "a frozen process to be killed", 90)
    return {"killed": [pid]}


@fault("freeze a supervisor", "worker")
def freeze_supervisor(worker, chance):
    worker.serving()
    _freeze([worker.command.pid], chance.uniform(0.2, 2))


@fault("freeze a supervisor and its processes past a lease", "worker")
def freeze_all(worker, chance):
    worker.serving()
    worker.command.signal(signal.SIGSTOP)
    pids = worker.command.children()
    _freeze([*pids, worker.command.pid], PAST_A_LEASE)
    return {"stalled": pids}


def _bad_task(type, **options):
    """The handler records this fault, since only it knows which process is hit."""

    def enqueue(store, chance):
        with Client(store.url) as client:
            client.enqueue(Task(f"fault:{type}", b""), **options)

    return Spec("", "store", enqueue)


poison = _bad_task("poison", max_retry=1)
stuck = _bad_task("stuck", max_retry=1, timeout=0.2)
hold_the_lock = _bad_task("lock")


def _restart(server, end, seconds):
    end()
    time.sleep(seconds)
    server.start()


@fault("restart Redis", "store")
def restart_redis(store, chance):
    _restart(store.server, store.server.stop, chance.uniform(0, 1))


@fault("kill Redis", "store")
def kill_redis(store, chance):
    _restart(store.server, store.server.kill, chance.uniform(0, 1))


@fault("kill Redis for longer than a lease", "store")
def long_outage(store, chance):
    _restart(store.server, store.server.kill, PAST_A_LEASE)


@fault("flush scripts", "store")
def flush_scripts(store, chance):
    for server in store.primaries():
        with server.client() as client:
            client.script_flush()


@fault("fill maxmemory", "store")
def fill_memory(store, chance):
    with store.server.client() as client:
        client.config_set("maxmemory", 1)
        time.sleep(chance.uniform(0.3, 1))
        client.config_set("maxmemory", 0)


@fault("cut all connections", "store")
def cut_connections(store, chance):
    for _ in range(3):
        store.proxy.cut()
        time.sleep(chance.uniform(0, 0.1))


def _drop_replies(store, cut):
    # Only enqueues carry the first, and only claims and settlements the second.
    parts = b'"key":', Script("exchange").sha
    for dropped in [store.proxy.drop_next_reply(part, cut=cut) for part in parts]:
        dropped.wait(2)


@fault("drop replies and cut their connections", "store")
def drop_replies(store, chance):
    for _ in range(5):
        _drop_replies(store, cut=True)


@fault("drop replies in silence", "store")
def drop_replies_silently(store, chance):
    _drop_replies(store, cut=False)


@fault("stall all connections", "store")
def stall_connections(store, chance):
    with store.proxy.held():
        time.sleep(chance.uniform(0.2, 1.5))


def _regain_a_replica(servers):
    servers.settle()
    # Clients count the replicas that must confirm their writes once a second.
    time.sleep(2)


@fault("fail over with Sentinel", "store")
def sentinel_failover(store, chance):
    store.servers.failover()
    _regain_a_replica(store.servers)


@fault("kill a Sentinel's primary", "store")
def kill_primary(store, chance):
    old = store.servers.primary()
    old.kill()
    wait_for(lambda: store.servers.primary() is not old, "a failover", 90)
    old.start()
    _regain_a_replica(store.servers)


@fault("fail over a Cluster shard", "store")
def cluster_failover(store, chance):
    store.servers.failover(chance.choice(QUEUES))


@fault("migrate a queue's slot", "store")
def migrate_slot(store, chance):
    store.servers.migrate(chance.choice(QUEUES))


@fault("lose the append-only file", "store")
def sabotage(store, chance):
    """Breaks the condition of every promise and does not own up, to show that the audit notices."""
    store.server.kill()
    for path in store.server.dir.rglob("appendonly.aof*"):
        path.unlink()
    store.server.start()
