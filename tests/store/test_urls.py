import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from redis.crc import key_slot

from soloq import Client
from soloq.errors import UsageError
from soloq.store.connection.cluster import slot_of
from soloq.store.connection.operation import Node, Tls
from soloq.store.connection.url import parse_url


@pytest.mark.parametrize(
    ("url", "node"),
    [
        ("redis://cache", Node("cache", 6379)),
        ("redis://cache:7000/", Node("cache", 7000)),
        ("redis://cache/2/", Node("cache", 6379, 2)),
        ("redis://:p%40ss+@cache.internal:7000/3", Node("cache.internal", 7000, 3, None, "p@ss+")),
        ("redis://app:a:b@c@[::1]:7000?db=2", Node("::1", 7000, 2, "app", "a:b@c")),
        ("redis://my_cache?username=app&password=pw", Node("my_cache", 6379, 0, "app", "pw")),
        ("rediss://cache", Node("cache", 6379, tls=Tls())),
        ("rediss://cache?ssl_ca_certs=/ca.pem", Node("cache", 6379, tls=Tls(ca_certs="/ca.pem"))),
        (
            "rediss://cache?ssl_cert_reqs=none",
            Node("cache", 6379, tls=Tls(cert_reqs="none", check_hostname=False)),
        ),
        (
            "redis://cache?decode_responses=True&health_check_interval=30&socket_keepalive=1&protocol=3"
            "&retry_on_timeout=true&max_connections=50&socket_connect_timeout=5&client_name=shop",
            Node("cache", 6379, client_name="shop"),
        ),
        (
            "rediss://cache?ssl_cert_reqs=CERT_REQUIRED&ssl_check_hostname=0&ssl_ca_path=/ca&ssl_min_version=772",
            Node("cache", 6379, tls=Tls(check_hostname=False, ca_path="/ca", min_version=772)),
        ),
        ("unix:///run/redis@1.sock?db=4", Node("/run/redis@1.sock", None, 4)),
        ("redis-socket://:pw@/run/redis.sock?db=4", Node("/run/redis.sock", None, 4, None, "pw")),
    ],
)
def test_a_url_names_its_server_and_sign_in(url, node):
    assert tuple(parse_url(url).topology.node) == tuple(node)


def test_a_url_carries_the_clients_settings_and_its_name_leaves_them_out():
    target = parse_url("redis://app:secret@cache:7000/1?prefix=shop&timeout=2.5&min_replicas=1")
    assert (target.prefix, target.timeout, target.min_replicas) == ("shop", 2.5, 1)
    assert target.name == "redis://cache:7000/1"


def test_redis_pys_socket_timeout_stands_in_for_timeout():
    assert parse_url("redis://cache?socket_timeout=5").timeout == 5
    assert parse_url("redis://cache?socket_timeout=5&timeout=20").timeout == 20


def test_connections_carry_the_urls_client_name(url, redis):
    with Client(f"{url}?client_name=shop&decode_responses=true") as client:
        client.ping()
        assert "shop" in [connection["name"] for connection in redis.client_list()]


def test_no_url_means_the_environment_and_never_a_silent_default(monkeypatch):
    monkeypatch.setenv("SOLOQ_URL", "redis://cache")
    assert parse_url(None).name == "redis://cache"
    with pytest.raises(UsageError):
        parse_url("")
    monkeypatch.delenv("SOLOQ_URL")
    with pytest.raises(UsageError, match='"local"'):
        parse_url(None)


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("cache:6379", "start with redis://"),
        ("amqp://cache", "start with redis://"),
        ("redis://", "HOST:PORT"),
        ("redis://cache:99999", "HOST:PORT"),
        ("redis://two..dots", "HOST:PORT"),
        ("redis://cache/one", "whole number"),
        ("redis://cache/1?db=2", "twice"),
        ("redis://a,b", "redis-cluster://"),
        ("redis://cache?prefx=shop", "Did you mean prefix="),
        ("redis://cache?ssl_ca_certs=/ca.pem", "does not take"),
        ("redis://cache?timeout=0", "positive"),
        ("redis://cache?timeout=nan", "positive"),
        ("redis://cache?min_replicas=-1", "whole number"),
        ("rediss://cache?ssl_cert_reqs=no", "required, optional or none"),
        ("unix://run/redis.sock", "absolute path"),
        ("redis-sentinel://a,b", "master=NAME"),
        ("redis-sentinel://a/2?master=m&db=1", "given twice"),
        ("redis-cluster://a/2", "only database 0"),
        ("local://here", "local:DIR"),
        (6379, "must be a string"),
    ],
)
def test_a_url_that_cannot_be_honoured_is_refused_with_its_remedy(url, told):
    with pytest.raises(UsageError, match=told):
        parse_url(url)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.sampled_from(
        [
            "redis://:{}@cache",
            "rediss://app:{}@cache:1/0",
            "redis://cache?password={}",
            "unix://:{}@/run/redis.sock",
            "redis-sentinel://:{0}@a,b?master=m&password={0}",
            "redis-cluster://app:{}@a,b",
            "rediz://:{}@cache",
            "app:{}@cache",
        ]
    ),
    st.lists(st.sampled_from(["hunter", "7391", *"/?#@&=:,[]% "]), min_size=1, max_size=5).map("".join),
)
def test_no_piece_of_a_password_is_shown_however_it_breaks_the_url(shape, password):
    # With an @ and then a /, what follows the @ is a host and a path by any reading.
    assume("@" not in password or not shape.startswith("unix"))
    try:
        target = parse_url(shape.format(password))
        shown = f"{target} {vars(target.topology)}"
    except UsageError as error:
        shown = str(error)
    assert "hunter" not in shown and "7391" not in shown


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("{}aé:", max_size=8))
def test_a_key_hashes_to_the_slot_that_redis_gives_it(key):
    assert slot_of(key) == key_slot(key.encode())
