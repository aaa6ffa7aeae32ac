"""TLS, ACL users, sockets and prefixes."""

import asyncio
import re
import subprocess
import traceback
from pathlib import Path

import pytest

from soloq import App, Client, Inspector, StoreError, StoreUnavailableError, Task
from tests.store.tour import tour
from tests.support.servers import ClusterSet, RedisServer, SentinelSet, free_port
from tests.support.workers import burst, serving

MANUAL = (Path(__file__).parents[2] / "docs" / "connecting.md").read_text()
DOCUMENTED_RULE = re.search("^ACL SETUSER app .*", MANUAL, re.MULTILINE)[0].replace("PASSWORD", "hunter2")

both_ways = pytest.mark.parametrize(
    "enqueue",
    [lambda url: Client(url).enqueue(Task("t")), lambda url: asyncio.run(Client(url).aenqueue(Task("t")))],
    ids=["sync", "async"],
)


def round_trip(url, **settings):
    app = App(url, **settings)
    app.handler("echo")(lambda task: task.payload)
    with app.client, serving(app):
        return app.client.enqueue(Task("echo", b"back"), retention=60).result(timeout=30)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return certificate_for("IP:127.0.0.1", tmp_path_factory.mktemp("tls"))


def certificate_for(name, folder):
    """One file with a key and a self-signed certificate, which serves both sides."""
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName={name}"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", "key", "-out", "cert"],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    (folder / "both.pem").write_text((folder / "key").read_text() + (folder / "cert").read_text())
    return folder / "both.pem"


def trusting(certificate):
    return f"ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={certificate}"


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory, certificate):
    with RedisServer(tmp_path_factory.mktemp("redis"), tls=certificate) as server:
        yield server


def test_tasks_run_over_tls_with_a_client_certificate(tls_server, certificate):
    assert round_trip(f"rediss://{tls_server.address}?{trusting(certificate)}") == b"back"


@both_ways
def test_a_server_is_not_trusted_unless_its_certificate_and_name_check_out(tls_server, certificate, enqueue):
    by_other_name = f"rediss://localhost:{tls_server.port}?{trusting(certificate)}"
    for url in f"rediss://{tls_server.address}", by_other_name:
        with pytest.raises(StoreError, match="not trusted"):
            enqueue(url)
    with pytest.raises(StoreError, match="does not exist"):
        enqueue(f"rediss://{tls_server.address}?ssl_ca_certs={certificate}.missing")
    assert enqueue(by_other_name + "&ssl_check_hostname=false").outcome == "created"
    assert enqueue(f"rediss://{tls_server.address}?ssl_cert_reqs=none&ssl_certfile={certificate}").id


@both_ways
def test_a_tls_server_that_will_not_talk_is_not_mistaken_for_a_lost_write(tls_server, certificate, enqueue):
    with pytest.raises(StoreUnavailableError):
        enqueue(f"rediss://{tls_server.address}?ssl_ca_certs={certificate}&timeout=0.3")


def test_sentinel_works_over_tls_with_the_documented_users(tmp_path, certificate):
    rule = re.search(r"On the sentinels, a user needs `(.*?)`", MANUAL)[1]
    with SentinelSet(tmp_path, tls=certificate, down_after=30) as servers:
        for node in servers.nodes:
            node.client().execute_command(*DOCUMENTED_RULE.split())
        servers.sentinels[0].client().execute_command("ACL", "SETUSER", "watch", "on", ">pw", *rule.split())
        url = servers.url.replace("redis-sentinel://", "rediss-sentinel://watch:pw@")
        assert round_trip(f"{url}&username=app&password=hunter2&{trusting(certificate)}") == b"back"


@pytest.mark.long
def test_a_cluster_works_over_tls_with_the_documented_user(tmp_path, certificate):
    with ClusterSet(tmp_path, shards=2, tls=certificate) as cluster:
        for node in cluster.nodes:
            node.client().execute_command(*DOCUMENTED_RULE.split(), "+cluster|slots")
        url = cluster.url.replace("redis-cluster://", "rediss-cluster://app:hunter2@")
        assert round_trip(f"{url}?{trusting(certificate)}") == b"back"


@pytest.mark.long
def test_a_cluster_that_announces_addresses_is_checked_against_the_name_in_the_url(tmp_path):
    certificate = certificate_for("DNS:localhost", tmp_path)
    with ClusterSet(tmp_path, "cluster-announce-ip 127.0.0.1", shards=2, tls=certificate) as cluster:
        port = cluster.nodes[0].port
        assert round_trip(f"rediss-cluster://localhost:{port}?{trusting(certificate)}") == b"back"
        with pytest.raises(StoreError, match="as the certificate names it"):
            Client(f"rediss-cluster://127.0.0.1:{port}?{trusting(certificate)}").ping()


@pytest.fixture
def own_server(tmp_path):
    with RedisServer(tmp_path, password="for-the-test") as server:
        yield server


def test_the_documented_acl_rule_allows_every_feature_and_confines_it_to_the_prefix(own_server):
    admin = own_server.client()
    admin.execute_command(*DOCUMENTED_RULE.replace("asynq:", "shop:").split())
    tour(f"redis://app:hunter2@{own_server.address}/1?prefix=shop")
    assert admin.execute_command("ACL", "LOG") == []
    with pytest.raises(StoreError, match=r"(?i)permission"):
        Client(f"redis://app:hunter2@{own_server.address}").enqueue(Task("t"))


def test_every_feature_works_without_config_memory_info_or_channels(tmp_path):
    with RedisServer(tmp_path, 'rename-command CONFIG ""', 'rename-command MEMORY ""') as server:
        rule = DOCUMENTED_RULE.replace("&asynq:*", "").replace("+info", "")
        server.client().execute_command(*rule.split())
        tour(f"redis://app:hunter2@{server.address}")


@both_ways
@pytest.mark.parametrize("userinfo", ["", ":hunter2@", "nobody:hunter2@"])
def test_a_failed_sign_in_is_reported_at_once_without_the_password(own_server, enqueue, userinfo):
    with pytest.raises(StoreError, match="authentication failed") as refused:
        enqueue(f"redis://{userinfo}{own_server.address}?timeout=600")
    assert "hunter2" not in "".join(traceback.format_exception(refused.value, limit=0))
    assert own_server.client().dbsize() == 0


@both_ways
def test_an_unreachable_server_is_named_without_the_password(enqueue):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(StoreUnavailableError, match=f"{address}.*Nothing was written") as failed:
        enqueue(f"redis://app:hunter2@{address}?timeout=0.2")
    assert "hunter2" not in "".join(traceback.format_exception(failed.value, limit=0))


@pytest.mark.parametrize("scheme", ["unix", "redis-socket"])
def test_tasks_run_over_a_unix_socket(own_server, scheme):
    assert round_trip(f"{scheme}://:for-the-test@{own_server.socket}?db=3") == b"back"
    assert own_server.client(db=3).zcard("asynq:{default}:completed") == 1


def test_applications_with_different_prefixes_share_nothing(url):
    ran = []
    shop, blog = App(url, prefix="shop"), App(f"{url}?prefix=blog")
    for app in shop, blog:
        app.handler("t")(lambda task: ran.append(task.payload))
        assert app.client.enqueue(Task("t", b"same"), task_id="one", unique=True).outcome == "created"
    burst(shop)
    assert ran == [b"same"]
    assert [app.inspector.queue_info("default").pending for app in (shop, blog)] == [0, 1]
    assert Inspector(url).queues() == []
