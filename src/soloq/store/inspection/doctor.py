"""Find damage in a store. Scans list the items, and lua/inspect/doctor.lua checks each one atomically."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from soloq.features.groups.inspection import groups
from soloq.features.workflows import runs
from soloq.snapshots import Diagnosis, OnProgress
from soloq.store import messages
from soloq.store.connection.link import Link, raise_on_error
from soloq.store.connection.operation import Operation
from soloq.store.connection.topology import Topology
from soloq.store.constants import MAX_BATCH
from soloq.store.inspection import LISTED_STATES, has_tasks, queues
from soloq.store.inspection.faults import FAULTS
from soloq.store.operations.enqueue import list_queue
from soloq.store.operations.maintenance import queue_names
from soloq.store.operations.reading import digest_of, glob_escaped, now, read_each, text
from soloq.store.script import Script
from soloq.store.store import Store

_CHECK = Script("inspect/doctor", writes=False)
_REPAIR = Script("inspect/doctor", replicated=True)
_STRUCTURES = [
    name.encode() for name in (*LISTED_STATES, "lease", "due", "groups", "aggregation_sets", "keys", "lines")
] + [b"archived:older", b"archived:cancelled", b"archive", b"archive:unlogged"]
_STRUCTURES += [b"turns", b"turns:tasks", b"turns:count", b"tags"]
_EXAMPLES = 5


class _Examination:
    """Of one queue."""

    def __init__(self, store: Store, queue: str, repair: bool, on_batch: Callable[[int], None]) -> None:
        self.store, self.queue, self.repair, self.on_batch = store, queue, repair, on_batch
        self.faults: defaultdict[str, dict[bytes, None]] = defaultdict(dict)
        self.pending: set[bytes] = set()
        self.began = 0.0
        self.can_go_on = True

    def check(self, check: str, items: Sequence[bytes], **fields: Any) -> Operation[list[Any]]:
        request = {"check": check, "repair": self.repair, **fields}
        position, extras = 0, []
        while position < len(items):
            batch = items[position : position + MAX_BATCH]
            taken, faults, more = yield from self.store.call(
                _REPAIR if request["repair"] else _CHECK, self.store.queue_key(self.queue), request, batch
            )
            for code, item in faults:
                self.faults[text(code)][item] = None
            position += taken
            extras += more
        return extras

    def check_each(self, scan: str, name: bytes, check: str, **fields: Any) -> Operation[None]:
        key, cursor = self.store.queue_key(self.queue).encode() + name, None
        while cursor != b"0":
            (page,) = yield from read_each(self.store, [(scan, key, cursor or 0, "COUNT", MAX_BATCH)])
            cursor, found = page or (b"0", [])
            items: list[bytes] = found if scan == "SSCAN" else found[::2]
            yield from self.check(check, items, **fields)
            self.on_batch(len(items) if check == "member" else 0)

    def check_list(self, state: str) -> Operation[set[bytes]]:
        """Reads from the new end, where arrivals can make ids repeat but never hide one. Returns the ids."""
        key, anchor = self.store.queue_key(self.queue, state), None
        seen: set[bytes] = set()
        length = yield from self.store.command("LLEN", key)
        for start in range(0, 3 * length, MAX_BATCH - 1):
            window = yield from self.store.command("LRANGE", key, start, start + MAX_BATCH - 1)
            ids = window
            if anchor in window:
                ids = window[window.index(anchor) + 1 :]
            elif window and window[0] in seen:
                continue
            twice = [id for id in ids if id in seen or seen.add(id)]  # type: ignore[func-returns-value]
            # Repairs would shift the list under this walk, so they come after it.
            yield from self.check("twice", twice, state=state, repair=False)
            yield from self.check("member", ids, state=state, repair=False)
            self.on_batch(len(ids))
            if len(window) < MAX_BATCH:
                break
            anchor = window[-1]
        if self.repair:
            suspects = [id for items in self.faults.values() for id in items if id in seen]
            yield from self.check("member", suspects, state=state)
            yield from self.check(
                "twice", [id for id in self.faults.get("twice", ()) if id in seen], state=state
            )
        return seen

    def check_structures(self) -> Operation[None]:
        yield from self.check("type", _STRUCTURES)
        self.can_go_on = self.repair or not self.faults
        if not self.can_go_on:
            return
        self.began = (yield from now(self.store)) * 1000
        self.pending = yield from self.check_list("pending")
        yield from self.check_list("active")
        for state in LISTED_STATES[2:]:
            yield from self.check_each("ZSCAN", state.encode(), "member", state=state.value)
        yield from self.check_each("ZSCAN", b"archived:older", "member", state="archived")
        yield from self.check_each("ZSCAN", b"lease", "lease")
        for group in (yield from groups(self.store, self.queue)):
            members = f"g:{group.group}".encode()
            yield from self.check_each("ZSCAN", members, "member", state="aggregating", group=group.group)
        yield from self.check_each("SSCAN", b"groups", "listed_group")
        yield from self.check_each("ZSCAN", b"turns:tasks", "turn")
        yield from self.check_each("ZSCAN", b"tags", "tag")

    def check_watches(self) -> Operation[None]:
        """A watch's run may be in another slot, so no one script can judge it."""
        key, cursor = self.store.queue_key(self.queue, "watches"), None
        while cursor != b"0":
            (page,) = yield from read_each(self.store, [("HSCAN", key, cursor or 0, "COUNT", MAX_BATCH)])
            cursor, found = page or (b"0", [])
            for id, watch in (yield from runs.abandoned(self.store, self.queue, found)):
                self.faults["unwatched_pin"][id.encode()] = None
                if self.repair:
                    yield from runs.drop_watch(self.store, watch)

    def check_keys(self, names: list[bytes]) -> Operation[None]:
        tasks = yield from self.check("key", names, began=self.began)
        yield from self.check("pending", [id for id, _, waits in tasks if waits and id not in self.pending])
        for id, stored, _ in tasks:
            message = messages.read_message(stored)
            if message is None or (message.id, message.queue) != (text(id), self.queue):
                code = "unreadable" if message is None else "misnamed"
                digest = digest_of(stored)
                yield from self.check("message", [id], code=code, digest=digest, queue=self.queue)
        self.on_batch(len(tasks))


def _diagnosis(code: str, queue: str | None, items: Sequence[bytes], repaired: bool) -> Diagnosis:
    fault = FAULTS[code]
    return Diagnosis(
        level=fault.level,
        code=code,
        text=f"{fault.what}. A repair {fault.repair}.",
        queue=queue,
        count=len(items),
        examples=sorted(map(text, items))[:_EXAMPLES],
        repairable=True,
        repaired=repaired,
    )


def _split_key(key: bytes, start: int, listed: Sequence[str]) -> tuple[str, bytes] | None:
    """The queue, and the rest of the key's name. `listed` are the queues whose own names hold `}:`."""
    for queue in listed:
        if key.startswith(prefix := queue.encode() + b"}:", start):
            return queue, key[start + len(prefix) :]
    name, found, rest = key[start:].partition(b"}:")
    return (text(name), rest) if found and text(name).encode() == name else None


def examine(
    store: Store, only: Sequence[str] | None, *, repair: bool, progress: OnProgress | None
) -> Operation[list[Diagnosis]]:
    registered = yield from queue_names(store)
    listed = [queue for queue in registered if queue.strip()]
    # Each task is met twice: where it is listed, and by its own key.
    infos = yield from queues.stats(store, listed if only is None else only, memory=False)
    seen, total = 0, 2 * sum(info.size for info in infos)

    def on_batch(count: int) -> None:
        nonlocal seen
        seen += count
        if progress:
            progress(min(seen, total) // 2, total // 2)

    examinations: dict[str, _Examination] = {}

    def examination_of(queue: str) -> Operation[_Examination]:
        if queue not in examinations:
            examinations[queue] = _Examination(store, queue, repair, on_batch)
            yield from examinations[queue].check_structures()
        return examinations[queue]

    for info in infos:
        yield from examination_of(info.queue)
    start = store.global_key("{")
    nested = sorted((queue for queue in listed if "}:" in queue), key=len, reverse=True)
    for node in (yield from store.link.request_each([("PING",)])):
        link = Link(Topology(node), name=repr(node), timeout=store.link.timeout, min_replicas=0)
        cursor = None
        while cursor != b"0":
            scan = ("SCAN", cursor or 0, "MATCH", glob_escaped(start) + "*", "COUNT", MAX_BATCH)
            cursor, keys = raise_on_error((yield from link.request("", [scan]))[0])
            by_queue = defaultdict(list)
            for queue, name in filter(None, (_split_key(k, len(start.encode()), nested) for k in keys)):
                if queue.strip() and (only is None or queue in only):
                    by_queue[queue].append(name)
            for queue, names in by_queue.items():
                if (examination := (yield from examination_of(queue))).can_go_on:
                    yield from examination.check_keys(names)

    found = []
    for queue, examination in sorted(examinations.items()):
        if examination.can_go_on:
            # Last, since the repairs above may have removed holders.
            yield from examination.check_each("HSCAN", b"keys", "record")
            yield from examination.check_watches()
        found += [_diagnosis(code, queue, list(items), repair) for code, items in examination.faults.items()]
    blank = [queue for queue in registered if not queue.strip() and only is None]
    found += yield from _check_registry(store, examinations.keys() - set(listed), blank, repair)
    return found


def _check_registry(
    store: Store, strangers: set[str], blank: list[str], repair: bool
) -> Operation[list[Diagnosis]]:
    registry, unlisted = store.global_key("queues"), []
    for queue in strangers:
        if (yield from has_tasks(store, queue)) and not (
            yield from store.command("SISMEMBER", registry, queue)
        ):
            unlisted.append(queue)
            if repair:
                yield from list_queue(store, queue)
    if blank and repair:
        yield from store.command("SREM", registry, *blank)
    faults = {"unlisted_queue": unlisted, "blank_queue": blank}
    return [_diagnosis(c, None, [n.encode() for n in names], repair) for c, names in faults.items() if names]
