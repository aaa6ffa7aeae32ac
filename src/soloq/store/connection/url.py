"""Read a URL into where to connect. Errors quote none of it: any piece of a bad URL may be a password."""

from __future__ import annotations

import difflib
import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from soloq.errors import UsageError
from soloq.store.connection.cluster import Cluster
from soloq.store.connection.operation import Node, Tls
from soloq.store.connection.replicas import SingleAddress
from soloq.store.connection.sentinel import Sentinel
from soloq.store.connection.topology import Topology
from soloq.store.local.server import Local

_COMMON = ("prefix", "timeout", "min_replicas", "allow_eviction")
# These tune redis-py's own client. A URL that is shared with it may carry them, and they change nothing here.
_IGNORED = (
    "decode_responses", "encoding", "encoding_errors", "health_check_interval", "legacy_responses",
    "lib_name", "lib_version", "max_connections", "protocol", "retry_on_error", "retry_on_timeout",
    "socket_connect_timeout", "socket_keepalive", "socket_read_size",
)  # fmt: skip
_SIGN_IN = (*_COMMON, "username", "password", "credential_provider", "client_name", "socket_timeout")
_SINGLE = (*_SIGN_IN, "db", "wait_for_replicas")
_CLUSTER = (*_SIGN_IN, "wait_for_replicas")
_SENTINEL = (*_SIGN_IN, "db", "master", "sentinel_tls")
_TLS = (
    "ssl_ca_certs", "ssl_ca_path", "ssl_ca_data", "ssl_certfile", "ssl_keyfile", "ssl_password",
    "ssl_cert_reqs", "ssl_check_hostname", "ssl_min_version", "ssl_ciphers",
)  # fmt: skip
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)
_PARAMETERS = {
    "redis": _SINGLE,
    "rediss": (*_SINGLE, *_TLS),
    "unix": _SINGLE,
    "redis-socket": _SINGLE,
    "redis-sentinel": _SENTINEL,
    "rediss-sentinel": (*_SENTINEL, *_TLS),
    "redis-cluster": _CLUSTER,
    "rediss-cluster": (*_CLUSTER, *_TLS),
}
_ADDRESS = re.compile(
    r"(?:\[(?P<ip6>[0-9a-fA-F:.]+)\]|(?P<host>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))(?::(?P<port>\d{1,5}))?"
)
_ESCAPE_HINT = "In a password, write / ? # @ & as %2F %3F %23 %40 %26."


@dataclass(frozen=True, slots=True)
class Target:
    topology: Topology
    name: str
    """The URL for messages, without passwords or parameters."""
    prefix: str | None = None
    min_replicas: int | None = None
    timeout: float | None = None
    allow_eviction: bool = False


def parse_url(url: str | None) -> Target:
    """Where `url`, or else SOLOQ_URL, points. No connection is made and no file is touched."""
    if url is None:
        url = os.environ.get("SOLOQ_URL")
        if not url:
            raise UsageError(
                'no Redis URL was given. Pass one, such as "redis://localhost:6379/0", or set SOLOQ_URL. '
                'For development, "local" starts a private server by itself.'
            )
    if not isinstance(url, str):
        raise _bad(f"it must be a string, not {type(url).__name__}")
    base, _, raw_query = url.strip().partition("?")
    if base == "local" or base.startswith("local:"):
        if base == "local:" or base.startswith("local://"):
            raise _bad('the local store is "local" or "local:DIR"')
        return _target(Local(base[6:] or None), base, _query(raw_query, ("prefix", "timeout")))

    scheme, separator, rest = base.partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in _PARAMETERS:
        raise _bad(f'it must be "local" or start with {", ".join(f"{s}://" for s in _PARAMETERS)}')
    authority, slash, path = rest.partition("/")
    userinfo, _, hosts = authority.rpartition("@")
    is_socket = scheme in ("unix", "redis-socket")
    if "#" in url or "@" in raw_query or ("@" in path and not is_socket):
        raise _bad("it has a # or an @ out of place", _ESCAPE_HINT)
    query = _query(raw_query, _PARAMETERS[scheme], _IGNORED)
    if not is_socket:
        topology = _on_network(scheme, userinfo, hosts, path.removesuffix("/"), query)
    elif hosts or not path:
        raise _bad(f"a socket needs an absolute path, as in {scheme}:///run/redis.sock")
    else:
        topology = _single(_data_node(unquote(slash + path), None, "", userinfo, query), query)
    return _target(topology, f"{scheme}://{hosts}{slash}{path}", query)


def _on_network(scheme: str, userinfo: str, hosts: str, path: str, query: dict[str, str]) -> Topology:
    tls = _tls(query) if scheme.startswith("rediss") else None
    kind = scheme.partition("-")[2]
    addresses = [_address(host, 26379 if kind == "sentinel" else 6379) for host in hosts.split(",")]
    if kind == "sentinel":
        if not query.get("master"):
            raise _bad("a Sentinel URL needs ?master=NAME")
        path = "" if path == "0" else path  # Beside db=, a bare /0 is only a habit.
        # As in Asynq, what stands before the @ is for the sentinels.
        sentinel_tls = (tls or Tls()) if _flag(query, "sentinel_tls", tls is not None) else None
        sentinels = [Node(*address, 0, *_sign_in(userinfo, {}), sentinel_tls) for address in addresses]
        return Sentinel(sentinels, query["master"], _data_node("", 0, path, "", query, tls))
    nodes = [_data_node(*address, path, userinfo, query, tls) for address in addresses]
    if kind == "cluster":
        if nodes[0].db:
            raise _bad("a Cluster has only database 0", "Use prefix= to keep applications apart.")
        name = next((node.host for node in nodes if not re.fullmatch(r"[\d.]+|.*:.*", node.host)), None)
        seeds = [node._replace(cluster_name=name) for node in nodes]
        return Cluster(seeds, wait_for_replicas=_flag(query, "wait_for_replicas", True))
    if len(nodes) > 1:
        raise _bad(f"several hosts need {scheme}-sentinel:// or {scheme}-cluster://")
    return _single(nodes[0], query)


def _single(node: Node, query: dict[str, str]) -> Topology:
    return SingleAddress(node) if _flag(query, "wait_for_replicas", True) else Topology(node)


def _data_node(
    host: str, port: int | None, path: str, userinfo: str, query: dict[str, str], tls: Tls | None = None
) -> Node:
    (username, password), provider = _sign_in(userinfo, query), query.get("credential_provider")
    if provider is not None and not re.fullmatch(r"[\w.]+[:.]\w+", provider):
        raise _bad("credential_provider= must be an import path, such as myapp.redis_login:provider")
    if provider and password:
        raise _bad("it has both a password and credential_provider=", "Keep one.")
    return Node(host, port, _db(path, query), username, password, tls, query.get("client_name"), provider)


def _target(topology: Topology, name: str, query: dict[str, str]) -> Target:
    timeout = next((_seconds(query[n], n) for n in ("timeout", "socket_timeout") if n in query), None)
    min_replicas = _whole(query["min_replicas"], "min_replicas=") if "min_replicas" in query else None
    return Target(
        topology, name, query.get("prefix"), min_replicas, timeout, _flag(query, "allow_eviction", False)
    )


def _query(raw: str, known: tuple[str, ...], ignored: tuple[str, ...] = ()) -> dict[str, str]:
    query: dict[str, str] = {}
    for pair in filter(None, raw.split("&")):
        name, _, value = pair.partition("=")
        if name in ignored:
            continue
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}=? " if close else ""
            # After a password, it could be the tail of one with a bare & in it.
            hidden = "password" in query or "ssl_password" in query or not name.isidentifier()
            shown = "a parameter" if hidden else f"{name}=, which"
            raise _bad(
                f"it has {shown} this kind of URL does not take", f"{hint}It takes {', '.join(known)}."
            )
        if name in query:
            raise _bad(f"{name}= is given twice")
        query[name] = unquote(value)
    return query


def _address(text: str, default_port: int) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(text)
    if found is None or not 0 < (port := int(found["port"] or default_port)) < 65536:
        raise _bad("an address must be HOST or HOST:PORT, with a port from 1 to 65535")
    return found["ip6"] or found["host"], port


def _sign_in(userinfo: str, query: dict[str, str]) -> tuple[str | None, str | None]:
    username, _, password = map(unquote, userinfo.partition(":"))
    if (username and "username" in query) or (password and "password" in query):
        raise _bad("the user or the password is given twice")
    return username or query.get("username") or None, password or query.get("password") or None


def _db(path: str, query: dict[str, str]) -> int:
    if path and "db" in query:
        raise _bad("the database is given twice")
    return _whole(path or query.get("db", "0"), "the database")


def _tls(query: dict[str, str]) -> Tls:
    mode = query.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if mode not in ("required", "optional", "none"):
        raise _bad("ssl_cert_reqs= must be required, optional or none")
    if "ssl_keyfile" in query and "ssl_certfile" not in query:
        raise _bad("ssl_keyfile= needs ssl_certfile=")
    check_hostname = _flag(query, "ssl_check_hostname", mode != "none")
    if check_hostname and mode == "none":
        raise _bad("ssl_check_hostname=true needs a certificate, which ssl_cert_reqs=none does not ask for")
    texts = ("ca_certs", "ca_path", "ca_data", "certfile", "keyfile", "password", "ciphers")
    settings: dict[str, Any] = {name: query.get(f"ssl_{name}") for name in texts}
    if "ssl_min_version" in query:
        settings["min_version"] = _whole(query["ssl_min_version"], "ssl_min_version=")
    return Tls(cert_reqs=mode, check_hostname=check_hostname, **settings)


def _flag(query: dict[str, str], name: str, default: bool) -> bool:
    value = _FLAGS.get(query.get(name, str(default)).lower())
    if value is None:
        raise _bad(f"{name}= must be true or false")
    return value


def _seconds(text: str, name: str) -> float:
    if not re.fullmatch(r"[0-9]{0,3}\.?[0-9]{1,3}", text) or not float(text):
        raise _bad(f"{name}= must be a positive number of seconds")
    return float(text)


def _whole(text: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise _bad(f"{what} must be a whole number")
    return int(text)


def _bad(cause: str, remedy: str = "") -> UsageError:
    return UsageError(f"the Redis URL cannot be used: {cause}. {remedy}".rstrip())
