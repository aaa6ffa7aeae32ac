"""Find groups that are ready, read their members, and swap those for an aggregate. See lua/group.lua."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

from soloq.errors import StoreUnavailableError
from soloq.model.task import Task
from soloq.store import messages
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import ConnectionLost, Operation
from soloq.store.constants import MAX_BATCH
from soloq.store.operations.enqueue import (
    EnqueueConflict,
    PreparedTask,
    admit_params_of,
    milliseconds,
    read_conflict,
)
from soloq.store.operations.memory import BYTES_PER_TASK, require_room
from soloq.store.operations.reading import digest_of, glob_escaped
from soloq.store.script import Script
from soloq.store.store import Store

_GROUP = Script("groups/group")
SEARCH_EVERY = 10
_SEARCH_PAGES = 100
# About 5,000 groups.
_SCAN_PAGES = 40


class GroupSummary(NamedTuple):
    """A group's size, and the ages of its first and last member in seconds, rounded up by at most one."""

    group: str
    size: int
    oldest: float
    newest: float


class Member(NamedTuple):
    """A task in a group. The digest tells later whether its message has changed."""

    id: bytes
    digest: str
    task: Task
    retried: int
    max_retry: int


class Reservation(NamedTuple):
    """A worker's right to aggregate a group, with what has gone wrong since its last aggregate."""

    failures: int
    crashes: int
    suspect: bytes | None
    """The member that a worker was trying alone when it died."""
    batch_limit: int
    """The largest batch that the aggregator survived, if a larger one killed it. Otherwise 0."""


class MemberFailure(NamedTuple):
    """A member leaves its group for `delay` milliseconds, or with none, for the archive."""

    id: bytes
    error: str
    delay: int | None = None
    at_fault: bool = False
    unreadable: bool = False


def _call(
    store: Store, queue: str, action: str, blobs: Sequence[bytes] = (), **request: Any
) -> Operation[Any]:
    return store.call(_GROUP, store.queue_key(queue), {"action": action, **request}, blobs)


def scan(
    store: Store, queues: Sequence[str], cursors: dict[str, str] | None
) -> Operation[list[tuple[str, GroupSummary]]]:
    """Take back what Go's aggregators have abandoned, and summarize the groups of these queues.

    With `cursors`, it reads a bounded number of each queue's groups, and notes there where to go on.
    """
    keys = [store.queue_key(queue, key) for queue in queues for key in ("groups", "aggregation_sets")]
    exists = yield from store.scatter([("EXISTS", key) for key in keys])
    found = []
    for queue, has_groups, has_sets in zip(queues, exists[::2], exists[1::2], strict=True):
        while has_sets and (yield from _call(store, queue, "reclaim")):
            has_groups = True
        cursor, pages = (cursors or {}).get(queue, "0") if has_groups else None, 0
        while cursor and (cursors is None or pages < _SCAN_PAGES):
            pages += 1
            next_cursor, now_ms, page = yield from _call(store, queue, "scan", cursor=cursor)
            cursor = None if next_cursor == b"0" else next_cursor.decode()
            now = now_ms / 1000
            for name, size, oldest, newest in page:
                found.append(
                    (queue, GroupSummary(name.decode(errors="replace"), size, now - oldest, now - newest))
                )
        if cursors is not None:
            cursors.pop(queue, None)
            if cursor:
                cursors[queue] = cursor
    return found


def list_unlisted(store: Store, queues: Sequence[str], *, force: bool) -> Operation[None]:
    """Go's forwarder and recoverer fill groups without listing them, and only a scan of all keys can tell.

    Workers take turns at one scan for each server, a stretch every SEARCH_EVERY seconds.
    """
    try:
        by_node = {}
        for queue in queues:
            base = store.queue_key(queue)
            by_node[(yield from store.link.topology.locate(base, monotonic() + store.link.timeout))] = base
    except ConnectionLost as broken:
        raise StoreUnavailableError(f"cannot reach Redis at {store.link.name} ({broken}).") from None
    for node, base in by_node.items():
        place = store.global_key(f"group_search:{node!r}" if store.link.topology.sharded else "group_search")
        if force or (yield from store.command("SET", place + ":turn", 1, "NX", "EX", SEARCH_EVERY - 1)):
            cursor = yield from _search(store, base, (yield from store.command("GET", place)) or b"0")
            yield from store.command("SET", place, cursor, "EX", 600)


def _search(store: Store, base: str, cursor: bytes) -> Operation[bytes]:
    start = store.global_key("{")
    pattern = glob_escaped(start) + "*}:g:*"
    for _ in range(_SEARCH_PAGES):
        scan = "SCAN", cursor, "MATCH", pattern, "COUNT", MAX_BATCH * 2, "TYPE", "zset"
        cursor, keys = raise_on_error((yield from store.link.request(base, [scan]))[0])
        by_queue: dict[str, list[str]] = {}
        for key in keys:
            queue, _, group = key.decode(errors="replace").removeprefix(start).partition("}:g:")
            # A task's id or a key's name may hold the same letters.
            if "}" not in queue:
                by_queue.setdefault(queue, []).append(group)
        for queue, groups in by_queue.items():
            for first in range(0, len(groups), MAX_BATCH):
                yield from _call(store, queue, "relist", groups=groups[first : first + MAX_BATCH])
        if cursor == b"0":
            break
    return cursor


class Group:
    """One worker's operations on one group."""

    def __init__(self, store: Store, queue: str, name: str, worker: str) -> None:
        self._store = store
        self.queue = queue
        self.name = name
        self._worker = worker

    def _call(self, action: str, blobs: Sequence[bytes] = (), **request: Any) -> Operation[Any]:
        return _call(self._store, self.queue, action, blobs, group=self.name, worker=self._worker, **request)

    def reserve(
        self, grace_period: float, max_delay: float | None, max_size: int
    ) -> Operation[Reservation | float | None]:
        """Reserve the group if it is ready. Otherwise returns the seconds to wait, or None if it is empty."""
        wait, *reserved = yield from self._call(
            "reserve",
            grace_period=milliseconds(grace_period),
            max_delay=max_delay and milliseconds(max_delay),
            max_size=max_size,
        )
        return Reservation(*reserved) if reserved else None if wait < 0 else wait / 1000

    def renew(self) -> Operation[None]:
        """Extend the reservation."""
        yield from self._call("renew")

    def suspect(self, id: bytes) -> Operation[None]:
        """Note which member is being tried alone."""
        yield from self._call("suspect", [id])

    def note_safe_size(self, size: int | None) -> Operation[None]:
        """Note the largest batch that has worked, before a larger one is tried. None ends the trials."""
        yield from self._call("safe_size", size=size)

    def release(self, *, failed: bool) -> Operation[None]:
        """End the reservation. After a failure, the group backs off."""
        yield from self._call("release", failed=failed)

    def first_arrivals(self, least: int) -> Operation[list[bytes]]:
        """That many ids or more, in order of arrival, which within a second the scores cannot tell."""
        seen: dict[bytes, tuple[int, int]] = {}
        started, last_second, start = None, None, 0
        while True:
            now_us, page = yield from self._call("arrivals", start=start)
            start += len(page)
            # One that joins while the pages are read could be seen although an earlier one was missed.
            newer_than = started or float("inf")
            started = started or now_us + MAX_BATCH
            for id, score, joined in page:
                if last_second is not None and score > last_second:
                    return sorted(seen, key=seen.__getitem__)
                if joined <= newer_than or joined > now_us + MAX_BATCH:
                    seen[id] = score, joined
                if len(seen) >= least:
                    last_second = score
            if len(page) < MAX_BATCH:
                return sorted(seen, key=seen.__getitem__)

    def read(self, ids: Sequence[bytes], most_bytes: int) -> Operation[tuple[int, list[Member], list[bytes]]]:
        """How many of `ids` it got through, the members among them, and the ids of the unreadable."""
        count, found = yield from self._call("read", ids, most_bytes=most_bytes)
        members, unreadable = [], []
        for id, stored in found:
            if (message := messages.read_message(stored)) is None:
                unreadable.append(id)
            else:
                digest = digest_of(stored)
                members.append(Member(id, digest, messages.task_of(message), message.retried, message.retry))
        return count, members, unreadable

    def fail_members(self, failures: Sequence[MemberFailure]) -> Operation[list[tuple[bytes, bytes]]]:
        """Take members out of the group. Returns the id and message of each that it archived."""
        return self._call(
            "fail_members", [each.id for each in failures], rows=[each[1:] for each in failures]
        )

    def finish(
        self, members: Sequence[Member], aggregate: PreparedTask
    ) -> Operation[tuple[bool, EnqueueConflict | None]]:
        """Replace the members by the aggregate. Returns whether that was done, and any conflict."""
        # One that is no larger than its members frees memory, so it goes ahead even when Redis is full.
        if len(aggregate[2]) > sum(len(member.task.payload) + BYTES_PER_TASK for member in members):
            yield from require_room(self._store, self.queue, [aggregate[2]])
        done, *conflict_fields = yield from self._call(
            "finish",
            [aggregate[2], *(member.id for member in members)],
            aggregate=admit_params_of(aggregate),
            digests=[member.digest for member in members],
        )
        return bool(done), read_conflict(*conflict_fields) if conflict_fields else None
