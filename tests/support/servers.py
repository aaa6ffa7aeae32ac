"""Real servers for tests, each on a socket or a loopback port of its own."""

import atexit
import contextlib
import functools
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry


def server_binary():
    chosen = os.environ.get("SOLOQ_TEST_SERVER")
    found = shutil.which(chosen) if chosen else shutil.which("redis-server") or shutil.which("valkey-server")
    if not found:
        raise RuntimeError(f"{chosen or 'redis-server'} was not found. `make test` installs a server.")
    return found


_claims = {}


def free_port():
    """A port that stays free while its server is down.

    It lies below the range that outgoing connections draw from, and a UDP socket of the same number
    keeps other test processes from choosing it. The port 10,000 above is left for a Cluster's bus.
    """
    for step in range(10_000):
        port = 10_000 + (os.getpid() * 200 + step) % 10_000
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims[port] = claim
            return port
    raise RuntimeError("no free loopback port")


def release_port(port):
    if port in _claims:
        _claims.pop(port).close()


atexit.register(lambda: [release_port(port) for port in list(_claims)])


def wait_for(condition, what, timeout=30):
    """The first true value of `condition()`. A server that is not answering counts as not yet."""
    deadline, pause, last_error = time.monotonic() + timeout, 0.002, None
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except redis.RedisError as error:
            last_error = error
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    raise TimeoutError(f"waited {timeout} s for {what}") from last_error


class RedisServer:
    """`RedisServer(dir, "appendonly yes", "maxmemory 5mb")`: each setting is a line of redis.conf.

    It listens on a loopback port (`url`, `port`) and on a unix socket (`socket_url`, `socket`), and keeps
    both across a restart. Nothing is saved unless the settings ask for it. With `tls`, a file that holds a
    key and its self-signed certificate, the port speaks only TLS.
    """

    flags = ()

    def __init__(self, directory, *config, password=None, tls=None):
        self.dir = Path(directory)
        self.dir.mkdir(parents=True, exist_ok=True)
        self.host, self.port, self.password = "127.0.0.1", free_port(), password
        self.address = f"{self.host}:{self.port}"
        # pytest's folders can be longer than a socket's path may be.
        self.socket = f"{tempfile.gettempdir()}/soloq-test-{os.getpid()}-{self.port}.sock"
        userinfo = f":{password}@" if password else ""
        self.url = f"redis://{userinfo}{self.address}/0"
        self.socket_url = f"unix://{userinfo}{self.socket}"
        self.process = None
        self._clients = []
        lines = [f"bind {self.host}", f"port {self.port}", f'unixsocket "{self.socket}"', *self._defaults()]
        if tls:
            lines += ["port 0", f"tls-port {self.port}", "tls-replication yes", "tls-cluster yes"]
            lines += [f'tls-{file}-file "{tls}"' for file in ("cert", "key", "ca-cert")]
        if password:
            lines.append(f'requirepass "{password}"')
        (self.dir / "redis.conf").write_text("\n".join([*lines, *config, ""]))

    def _defaults(self):
        return ['save ""', "repl-diskless-sync-delay 0"]

    def client(self, **options):
        """A plain redis-py client that never resends. It is closed with the server."""
        defaults = {"password": self.password, "protocol": 2, "socket_timeout": 30}
        client = redis.Redis(unix_socket_path=self.socket, retry=Retry(NoBackoff(), 0), **defaults | options)
        self._clients.append(client)
        return client

    def start(self):
        with open(self.dir / "redis.log", "ab") as log:
            command = [server_binary(), self.dir.resolve() / "redis.conf", *self.flags]
            self.process = subprocess.Popen(command, cwd=self.dir, stdout=log, stderr=log)
        with self.client() as client:
            wait_for(lambda: self._answers(client), "the server to start")
        return self

    def _answers(self, client):
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited:\n{(self.dir / 'redis.log').read_text()[-2000:]}")
        try:
            return client.ping()
        except (redis.AuthenticationError, redis.ResponseError):
            return True

    def stop(self):
        """Shut down in good order."""
        self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def _end(self, how):
        if self.process is not None:
            self.process.send_signal(how)
            self.thaw()
            self.process.wait(30)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        self.kill()
        Path(self.socket).unlink(missing_ok=True)
        release_port(self.port)


class _SentinelServer(RedisServer):
    flags = ("--sentinel",)

    def _defaults(self):
        return []


class _ServerSet:
    def __init__(self, directory, config, **access):
        self._dir, self._config, self._access = Path(directory), list(config), access

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _add(self, name, *config, kind=RedisServer):
        return self._stack.enter_context(kind(self._dir / name, *config, **self._access))

    def _running(self):
        return [node for node in self.nodes if node.process.poll() is None]


def calls_of(client, command):
    """How often the server has run a command, in scripts too."""
    return client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


def replication(server):
    with server.client() as client:
        return client.info("replication")


def wait_for_replicas(primary, count):
    """Until `count` replicas confirm writes, which is some time after they say that they are linked."""
    with primary.client() as client:

        def confirmed():
            client.eval("redis.call('set', KEYS[1], 1) redis.call('del', KEYS[1])", 1, _own_key(primary))
            return client.wait(count, 100) >= count

        wait_for(confirmed, "the replicas to be in step")


def _own_key(primary):
    with primary.client() as client:
        if not client.info("cluster")["cluster_enabled"]:
            return "probe"
        mine = [
            (a, b)
            for a, b, (_, port, *_), *_ in client.execute_command("CLUSTER", "SLOTS")
            if port == primary.port
        ]
    keys = (f"probe{n}" for n in itertools.count())
    return next(key for key in keys if any(a <= key_slot(key.encode()) <= b for a, b in mine))


class SentinelSet(_ServerSet):
    """A primary, its replicas and their sentinels. `config` is for the data nodes."""

    master = "tasks"

    def __init__(self, directory, *config, replicas=1, sentinels=1, down_after=2.0, tls=None):
        super().__init__(directory, config, tls=tls)
        self._replicas, self._sentinels, self._down_after = replicas, sentinels, down_after

    def _start(self):
        first = self._add("node0", *self._config)
        self.nodes = [first]
        for n in range(1, self._replicas + 1):
            follow = f"replicaof {first.host} {first.port}"
            self.nodes.append(self._add(f"node{n}", follow, *self._config))
        wait_for_replicas(first, self._replicas)
        watch = [
            f"sentinel monitor {self.master} {first.host} {first.port} {self._sentinels // 2 + 1}",
            f"sentinel down-after-milliseconds {self.master} {int(self._down_after * 1000)}",
            f"sentinel failover-timeout {self.master} 10000",
        ]
        self.sentinels = [
            self._add(f"sentinel{n}", *watch, kind=_SentinelServer) for n in range(self._sentinels)
        ]
        self.url = f"redis-sentinel://{','.join(s.address for s in self.sentinels)}?master={self.master}"
        for sentinel in self.sentinels:
            with sentinel.client() as client:
                wait_for(lambda: self._knows_all(client), "a sentinel to find the others")

    def _knows_all(self, client):
        linked = [r for r in client.sentinel_slaves(self.master) if r.get("master-link-status") == "ok"]
        others = client.sentinel_sentinels(self.master)
        return len(linked) == self._replicas and len(others) == self._sentinels - 1

    def _command(self, verb):
        with next(s for s in self.sentinels if s.process.poll() is None).client() as client:
            return client.execute_command("SENTINEL", verb, self.master)

    def primary(self):
        port = int(self._command("GET-MASTER-ADDR-BY-NAME")[1])
        return next(node for node in self.nodes if node.port == port)

    def failover(self):
        """A planned failover. Returns the new primary once named, while the old one still takes writes."""
        old = self.primary()
        wait_for(lambda: self._command("FAILOVER"), "a replica fit to be promoted", timeout=60)
        wait_for(lambda: self.primary() is not old, "the failover")
        return self.primary()

    def settle(self):
        """Wait until every running node follows the primary: about 10 s after a failover."""
        wait_for(lambda: replication(self.primary())["role"] == "master", "a primary")
        wait_for_replicas(self.primary(), len(self._running()) - 1)


class ClusterSet(_ServerSet):
    """`shards` primaries that share the slots evenly, each with `replicas` replicas."""

    def __init__(self, directory, *config, shards=3, replicas=0, node_timeout=5.0, password=None, tls=None):
        clustered = ["cluster-enabled yes", f"cluster-node-timeout {int(node_timeout * 1000)}"]
        super().__init__(directory, [*clustered, *config], password=password, tls=tls)
        self._shards, self._replicas, self._password = shards, replicas, password
        if password:
            self._config.append(f'masterauth "{password}"')

    def _start(self):
        self.nodes = [
            self._add(f"node{n}", *self._config) for n in range(self._shards * (1 + self._replicas))
        ]
        userinfo = f":{self._password}@" if self._password else ""
        self.url = f"redis-cluster://{userinfo}{','.join(node.address for node in self.nodes[:2])}"
        self._ids = {node: self._cluster(node, "MYID") for node in self.nodes}
        for n, node in enumerate(self.nodes[: self._shards]):
            self._cluster(
                node, "ADDSLOTS", *range(16384 * n // self._shards, 16384 * (n + 1) // self._shards)
            )
            self._cluster(node, "SET-CONFIG-EPOCH", n + 1)
        for one, other in itertools.combinations(self.nodes, 2):
            self._cluster(one, "MEET", other.host, other.port)
        for n, node in enumerate(self.nodes[self._shards :]):
            follow = functools.partial(
                self._cluster, node, "REPLICATE", self._ids[self.nodes[n % self._shards]]
            )
            wait_for(follow, "a replica to meet its primary")
        self.settle()

    @staticmethod
    def _cluster(node, *arguments):
        with node.client() as client:
            return client.execute_command("CLUSTER", *arguments)

    def settle(self):
        """Wait until the running nodes agree that the cluster is whole, and its replicas are in step."""

        def agreed():
            views = {
                tuple(
                    sorted(
                        (first, last, primary[1]) for first, last, primary, *_ in self._cluster(node, "SLOTS")
                    )
                )
                for node in self._running()
            }
            return len(views) == 1 and all(
                b"cluster_state:ok" in self._cluster(n, "INFO") for n in self._running()
            )

        wait_for(agreed, "the cluster to agree")
        for primary in self.primaries():
            if replicas := self.replicas_of(primary):
                wait_for_replicas(primary, len(replicas))

    def primaries(self):
        return [node for node in self._running() if replication(node)["role"] == "master"]

    def replicas_of(self, primary):
        return [node for node in self._running() if replication(node).get("master_port") == primary.port]

    def primary(self, queue):
        """The node that holds `queue`."""
        slot = key_slot(queue.encode())
        ranges = self._cluster(self._running()[0], "SLOTS")
        port = next(primary[1] for first, last, primary, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def failover(self, queue):
        """A planned failover of the shard that holds `queue`. Returns its new primary."""
        replica = self.replicas_of(self.primary(queue))[0]
        self._cluster(replica, "FAILOVER")
        wait_for(lambda: self.primary(queue) is replica, "the failover")
        self.settle()
        return replica

    def migrate(self, queue, midway=lambda: None):
        """Move `queue` to another shard key by key, as redis-cli does, and call `midway` with half moved."""
        slot, source = key_slot(queue.encode()), self.primary(queue)
        others = [node for node in self.primaries() if node is not source]
        target = others[0]
        self._cluster(target, "SETSLOT", slot, "IMPORTING", self._ids[source])
        self._cluster(source, "SETSLOT", slot, "MIGRATING", self._ids[target])
        with source.client() as client:

            def move(count):
                if keys := self._cluster(source, "GETKEYSINSLOT", slot, count):
                    client.migrate(target.host, target.port, keys, 0, 10_000, auth=self._password)
                return keys

            move(self._cluster(source, "COUNTKEYSINSLOT", slot) // 2)
            midway()
            while move(100):
                pass
        for node in (target, source, *others[1:]):
            self._cluster(node, "SETSLOT", slot, "NODE", self._ids[target])
        self.settle()
        return target
