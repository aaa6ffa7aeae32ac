"""Check that the servers are fit to hold a queue. It reads only INFO, as CONFIG is often forbidden."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import msgspec

from soloq.errors import StoreError
from soloq.store.connection import hash_tags
from soloq.store.connection.link import Link, cannot_run_scripts
from soloq.store.connection.operation import TRANSIENT_ERRORS, ErrorReply, Node, Operation
from soloq.store.connection.replicas import WAIT_PROBE, is_forbidden
from soloq.store.connection.topology import read_info
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.script import Script

if TYPE_CHECKING:
    from soloq.store.store import Store

FORMAT = 2
"""The newest stored format that this code can work on: see docs/stored-format.md."""
_OLDEST = (6, 2)
_PROBE = Script("probe", writes=False)
_RAISE_FORMAT = (
    "if (redis.call('GET', KEYS[1]) or 0) - ARGV[1] < 0 then redis.call('SET', KEYS[1], ARGV[1]) end"
)


@dataclass(frozen=True, slots=True)
class Finding:
    level: Literal["error", "warning", "advice"]
    text: str


def check_server(store: Store) -> Operation[list[Finding]]:
    """What is wrong with each primary. An error means that soloq cannot work there."""
    findings: list[Finding] = []
    link, allow_eviction = store.link, store.session.memory.allow_eviction
    for node, (reply, wait) in (yield from link.request_each([("INFO",), WAIT_PROBE], patient=False)).items():
        if isinstance(reply, ErrorReply) and reply.code in TRANSIENT_ERRORS:
            text = f"Redis at {node} does not answer, so its queues wait and its settings were not checked."
            findings.append(Finding("warning", text))
            continue
        info = {} if isinstance(reply, ErrorReply) else read_info(reply)
        if "sentinel_masters" in info:
            return [Finding("error", f"{node} is a sentinel. Write redis-sentinel://HOST:PORT?master=NAME.")]
        findings.extend(_judge(node, info, allow_eviction))
        if problem := _replication_problem(link, info, refuses_wait=is_forbidden(wait)):
            findings.append(Finding("warning", f"Redis at {node} {problem}"))
    if not any(finding.level == "error" for finding in findings):
        findings = [*(yield from _check_scripts(store)), *findings, *(yield from _check_hash_tags(store))]
    return [*(yield from check_format(store)), *findings]


def _replication_problem(link: Link, info: dict[str, str], *, refuses_wait: bool) -> str | None:
    """None of these stops a worker, since it may be starting during a failover."""
    if info.get("role") == "slave":
        return "is a replica, so it takes no tasks. Unless a failover is under way, use the primary's URL."
    replicas = int(info.get("connected_slaves", 0))
    if "connected_slaves" in info and replicas < link.min_replicas:
        return (
            f"has {replicas} of the {link.min_replicas} replicas that min_replicas needs, so enqueues fail."
        )
    if replicas and link.topology.waits_for_replicas and refuses_wait:
        return "refuses WAIT, so a failover can lose the newest tasks. Allow WAIT."
    return None


def check_writable(store: Store, queue: str) -> Operation[None]:
    """Raises unless the queue's server takes writes. A replica refuses this, but a full server does not."""
    yield from store.command("DEL", store.queue_key(queue, "route"))


def record_format(store: Store) -> Operation[None]:
    """Raise the format's number to this code's, which stops older workers. An ACL may forbid the key."""
    key = store.global_key("format")
    with suppress(StoreError):
        yield from store.link.scatter([(key, ("EVAL", _RAISE_FORMAT, 1, key, FORMAT))], patient=False)


def _check_scripts(store: Store) -> Operation[list[Finding]]:
    route = store.queue_key("default", "route")
    probe = "EVAL", _PROBE.source, 1, route, msgspec.msgpack.encode((None, 0))[1:]
    (reply,) = yield from store.link.scatter([(route, probe)], patient=False)
    if isinstance(reply, ErrorReply) and reply.code not in (*TRANSIENT_ERRORS, "OOM", "MISCONF"):
        # A user who is confined to other queues' keys can still run scripts on those.
        if reply.code == "NOPERM" and "eval" not in reply.text:
            return []
        return [Finding("error", cannot_run_scripts(reply))]
    return []


def _check_hash_tags(store: Store) -> Operation[list[Finding]]:
    # While its shard is down, an enqueue that needs the answer asks again.
    with suppress(StoreError):
        if (yield from fail_fast(store, hash_tags.has_greedy_tags(store.link, store.queue_key("default")))):
            text = (
                "This server's hashing policy cannot take a '}' in a task's id, its group or a unique task's "
                "type. soloq refuses such tasks, but Go programs do not."
            )
            return [Finding("advice", text)]
    return []


def check_format(store: Store) -> Operation[list[Finding]]:
    key = store.global_key("format")
    (stored,) = yield from store.link.scatter([(key, ("GET", key))], patient=False)
    if isinstance(stored, ErrorReply):
        return [Finding("advice", f"The stored format was not checked: {stored.code} {stored.text}.")]
    if stored is None or (re.fullmatch(rb"\d{1,9}", stored) and int(stored) <= FORMAT):
        return []
    text = (
        f"the data at {store.link.name} is in format {stored[:20].decode(errors='replace')!r}, as its key "
        f"{key} says, and this version of soloq knows formats up to {FORMAT}. Upgrade soloq. "
        "Nothing was changed."
    )
    return [Finding("error", text)]


def _judge(node: Node, info: dict[str, str], allow_eviction: bool = False) -> Iterator[Finding]:
    version = info.get("redis_version", "")
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        yield Finding(
            "error", f"Redis at {node} is version {version}. soloq needs Redis 6.2 or later, or Valkey."
        )
    if "maxmemory_policy" not in info:
        text = (
            f"Redis at {node} {'hides its memory settings' if info else 'refuses INFO'}, so soloq cannot "
            "prevent eviction: when full, it may silently drop tasks. Allow INFO. Or make sure that its "
            "maxmemory-policy is noeviction, and add allow_eviction=true to the URL."
        )
        yield Finding("advice" if allow_eviction else "warning", text)
    policy = info.get("maxmemory_policy", "noeviction")
    if policy != "noeviction" and info.get("maxmemory") != "0":
        at_risk = "uniqueness locks, so duplicates could run" if policy.startswith("volatile") else "tasks"
        effect = (
            f"when full, it may silently evict {at_risk}"
            if allow_eviction
            else "enqueues are refused before maxmemory, but if another program fills it, "
            f"it may silently evict {at_risk}"
        )
        text = f"Redis at {node} has maxmemory-policy {policy}: {effect}. Set maxmemory-policy to noeviction."
        yield Finding("warning", text)
    if "err" in (info.get("rdb_last_bgsave_status"), info.get("aof_last_write_status")):
        text = f"Redis at {node} failed to save to its disk, and may refuse writes (MISCONF). See its log."
        yield Finding("warning", text)
    if info.get("aof_enabled") == "0":
        yield Finding(
            "advice",
            f"Redis at {node} has no append-only file: a crash loses every task since its last snapshot, "
            "if it takes any. Set appendonly to yes.",
        )
