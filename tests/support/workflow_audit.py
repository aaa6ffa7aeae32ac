"""The audit's checks of journals, watchers and pins, with none of soloq's code."""

import re
import struct
from collections import Counter

import msgspec

KEYS = re.compile(
    r"watches|untold|run_jobs|runs:(live|failed|completed|held|undo_failed)|(watchers|outbox|untold):.*",
    re.DOTALL,
)
PINS = range(6_000_000_000, 6_000_000_000 + 100 * 365 * 86400 + 1)
FINISHED = {b"archived": "failed", b"completed": "completed"}


def _values(packed):
    for count in 7, 6, 4:
        try:
            return msgspec.msgpack.decode(bytes([0x90 + count]) + packed)
        except msgspec.DecodeError:
            continue
    raise AssertionError(f"not a watcher: {packed!r}")


def _retention(message):
    """The last field 12 of a protobuf message."""
    at = found = 0

    def varint():
        nonlocal at
        number = shift = 0
        while True:
            byte, at = message[at], at + 1
            number, shift = number | (byte & 127) << shift, shift + 7
            if byte < 128:
                return number

    try:
        while at < len(message):
            tag, value = varint(), varint()
            at += value if tag & 7 == 2 else 0
            found = value if tag == 12 * 8 else found
    except IndexError:
        return 0
    return found


def problems(redis, key, names, ids):
    """Of one queue. `key` makes a full key of one of `names`."""
    if not any(KEYS.fullmatch(name) for name in names) and not redis.zcount(key("completed"), PINS[0], "inf"):
        return
    pipeline = redis.pipeline(transaction=False)
    for id in ids:
        pipeline.hmget(key(f"t:{id}"), "state", "msg", "watched", "run", "journal")
    tasks = dict(zip(ids, pipeline.execute(), strict=True))
    linked = set()
    for id, (state, message, watched, _, _) in tasks.items():
        watchers = redis.smembers(key(f"watchers:{id}")) if watched == b"*" else [watched] if watched else []
        linked |= {(id, *_values(watcher)) for watcher in watchers}
        is_pinned = _retention(message or b"") in PINS
        if watched and not watchers:
            yield f"{id}: is marked as watched, and has no watcher"
        if is_pinned != bool(watched) and state != b"active":
            yield f"{id}: a pin that nobody watches" if is_pinned else f"{id}: is watched and not pinned"
    for name in names:
        if name.startswith("watchers:") and tasks.get(name[9:], [None] * 3)[2] != b"*":
            yield f"{name}: watchers of a task that does not know of them"
    indexed = set()
    for name, entry in redis.hgetall(key("watches")).items():
        token, queue, run, number, id, *_ = *_values(entry), name.decode()
        if id not in tasks:
            id = (redis.get(key(f"alias:{id}")) or id.encode()).decode()
        indexed.add((id, token, queue, run, number))
    if "untold" not in names:
        yield from (
            f"{watch}: in the index of watches or on its task, but not both" for watch in linked ^ indexed
        )
    watches = Counter((run, token) for _, token, queue, run, _ in indexed if not queue)
    listed = {
        (id.decode(), which)
        for which in ("live", "failed", "completed")
        for id in redis.zrange(key(f"runs:{which}"), 0, -1)
    }
    runs = {id: task for id, task in tasks.items() if task[3]}
    for id, (state, _, _, token, journal) in runs.items():
        *_, floor, open_steps, _, _, _, is_live = struct.unpack_from(">16s11I2B", journal, journal[0] == 2)
        which = "live" if is_live else FINISHED.get(state)
        if which and (id, FINISHED.get(state, which)) not in listed:
            yield f"{id}: is missing from its list of runs"
        fields = redis.hkeys(key(f"t:{id}")) if open_steps else []
        remote = sum(field.startswith(b"open:") and int(field[5:]) >= floor for field in fields)
        here = watches.pop((id, token.decode()), 0)
        if here + remote != open_steps and "run_jobs" not in names:
            yield f"{id}: waits for {open_steps} steps, but {here} are watched here and {remote} elsewhere"
    yield from (f"{id}: listed as a run, and is none" for id, _ in listed if id not in runs)
    held = (id.decode() for id in redis.zrange(key("runs:held"), 0, -1))
    yield from (f"{id}: listed as held, and is not live" for id in held if (id, "live") not in listed)
    owing = (id.decode() for id in redis.zrange(key("runs:undo_failed"), 0, -1))
    yield from (f"{id}: owes an undo, and has not failed" for id in owing if (id, "failed") not in listed)
    if "run_jobs" not in names:
        yield from (f"{id}: has watches, and is no run" for id, _ in watches)


def leftovers(redis):
    """What must be gone once every run has ended and workers have had nothing more to do."""
    names = (key.decode(errors="replace") for key in redis.scan_iter())
    return [
        name for name in names if re.search(r"\}:(watche|outbox:|untold|run_jobs|runs:live|runs:held)", name)
    ]
