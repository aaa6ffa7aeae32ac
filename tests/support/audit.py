"""What must hold of a store after any test, checked with plain Redis commands and none of soloq's code."""

import re
from collections import Counter, defaultdict

import msgspec

from tests.support import limit_audit, schedule_audit, workflow_audit

LIVE = {"pending", "active", "scheduled", "retry", "aggregating"}
QUEUE_KEY = re.compile(r"(.*?:\{.*?\}:)(.*)", re.DOTALL)
# Keys that may outlast a queue's tasks. Any other needs a task behind it, or an expiry.
LASTING = {"processed", "failed", "paused", "deduplicated", "archive", "spellings", "waits"}
GLOBAL = re.compile(
    r".*:(format|queues|servers|workers|schedulers(:.*)?|scheduler_history:.*|schedules?:.*|limit:\{.*\}:(overrides|pauses))"
)
STRUCTURES = {
    "pending",
    "active",
    "lease",
    "scheduled",
    "retry",
    "archived",
    "archived:older",
    "archived:cancelled",
    "completed",
    "due",
    "keys",
    "lines",
    "turns",
    "turns:tasks",
    "turns:count",
    "tags",
}


def text(value):
    return value.decode(errors="surrogateescape")


def problems(redis):
    """Every inconsistency and leak in the database of a plain redis-py client."""
    found, queues = [], defaultdict(list)
    keys = redis.keys()
    pipeline = redis.pipeline(transaction=False)
    for key in keys:
        pipeline.pttl(key)
    for key, ttl in zip(map(text, keys), pipeline.execute(), strict=True):
        if ttl != -1:
            found += [f"{key}: a task must not expire"] if ttl >= 0 and "}:t:" in key else []
        elif GLOBAL.fullmatch(key):
            continue
        elif match := QUEUE_KEY.fullmatch(key):
            queues[match[1]].append(match[2])
        else:
            found.append(f"{key}: unknown key with no expiry")
    found += limit_audit.problems(redis, list(map(text, keys)))
    found += schedule_audit.problems(redis, list(map(text, keys)))
    for base, names in queues.items():
        found += [f"{base} {problem}" for problem in _Queue(redis, base, names).problems()]
    return found


class _Queue:
    def __init__(self, redis, base, names):
        self.redis, self.base, self.names = redis, base, names
        ids = [name[2:] for name in names if name.startswith("t:")]
        pipeline = redis.pipeline(transaction=False)
        for id in ids:
            pipeline.hmget(self.key(f"t:{id}"), "state", "key", "parked", "group", "unique_key")
        self.tasks = {
            id: dict(
                zip(("state", "key", "parked", "group", "lock"), [v and text(v) for v in row], strict=True)
            )
            for id, row in zip(ids, pipeline.execute(), strict=True)
        }

    def key(self, name):
        return (self.base + name).encode(errors="surrogateescape")

    def scores(self, name):
        return {text(id): score for id, score in self.redis.zrange(self.key(name), 0, -1, withscores=True)}

    def problems(self):
        yield from self.check_places()
        yield from self.check_keys()
        yield from self.check_spellings()
        yield from self.check_turns()
        yield from self.check_tags()
        yield from self.check_waits()
        yield from workflow_audit.problems(self.redis, self.key, self.names, list(self.tasks))
        for name in self.names:
            # A marker expires only once a worker has marked its row as sent.
            if workflow_audit.KEYS.fullmatch(name) or name.startswith("outbox_marker:"):
                continue
            if name not in LASTING | STRUCTURES | {"groups"} and not re.match("(t|g|line|unique):", name):
                yield f"{name}: unknown key with no expiry"

    def field_of_tasks(self, field, ids):
        pipeline = self.redis.pipeline(transaction=False)
        for id in ids:
            pipeline.hget(self.key(f"t:{id}"), field)
        return {id: text(value) for id, value in zip(ids, pipeline.execute(), strict=True) if value}

    def check_turns(self):
        waiting = {id: score for id, score in self.scores("scheduled").items() if score < 0}
        orders = self.field_of_tasks("order", waiting)
        wanted = {(orders.get(id), score, id) for id, score in waiting.items()}
        found = set()
        for entry in self.scores("turns:tasks"):
            order, place, id = re.fullmatch(r"(.*\n\d{3})(\d{16})(.*)", entry).groups()
            found.add((order, abs(int(place) - 5 * 10**15) % 6e10 - 6e10, id))
        yield from (f"{id}: waits for its turn, or has an entry, but not both" for *_, id in wanted ^ found)
        keys, ring = {order[:-4] for order in orders.values()}, self.scores("turns").keys()
        # The empty key also stands for the pending list, which Go empties without a look at the ring.
        yield from (
            f"{key!r}: its tasks and its turn disagree" for key in (keys - ring) | (ring - keys - {""})
        )
        if bool(waiting) != bool(ring) or bool(waiting) != ("turns:count" in self.names):
            yield "turns: the keys must exist while tasks wait, and only then"

    def check_tags(self):
        wanted = set()
        for id, field in self.field_of_tasks("tags", self.tasks).items():
            stamp, *tags = field.split("\n")
            wanted |= {f"{tag}\n{stamp}{id}" for tag in tags}
        yield from (
            f"{entry!r}: task and index of tags disagree" for entry in wanted ^ self.scores("tags").keys()
        )

    def check_waits(self):
        """An entry may outlast its wait until maintenance, if Go moved the task."""
        for id, score in self.scores("waits").items():
            band, since = divmod(score, 1e13)
            if band not in (1, 2, 3, 4) or since < 1e12:
                yield f"{id}: has no reason or no start in the index of waits"

    def check_spellings(self):
        """An entry may outlast its key, until maintenance."""
        for canonical, name in self.redis.hgetall(self.key("spellings")).items():
            if canonical == name or not all(
                re.search(rb":[0-9a-f]{32}$", each) for each in (canonical, name)
            ):
                yield f"spellings: {canonical} does not lead to another key's name, but to {name}"

    def check_places(self):
        places = Counter()
        for state in "pending", "active":
            places.update((text(id), state) for id in self.redis.lrange(self.key(state), 0, -1))
        groups = [name for name in self.names if name.startswith("g:")]
        for name in "scheduled", "retry", "archived", "completed", *groups:
            for id, score in self.scores(name).items():
                places[id, "aggregating" if name in groups else name] += 1
                if score % 1:
                    yield f"{id}: fractional score in {name}"
        places.update((id, "archived") for id in self.scores("archived:older"))
        for id in self.scores("archived:cancelled"):
            # Go deletes tasks without a look at this index, so only those that exist can be checked.
            if (id, "archived") not in places and id in self.tasks:
                yield f"{id}: listed as cancelled but is not archived"
        wanted = Counter((id, task["state"]) for id, task in self.tasks.items())
        yield from (f"{id}: is {state} but not listed so" for id, state in wanted - places)
        yield from (f"{id}: listed as {state} but is not" for id, state in places - wanted)
        active = {id for id, state in wanted if state == "active"}
        yield from (f"{id}: lease and state disagree" for id in active ^ self.scores("lease").keys())
        for id in self.scores("due"):
            if self.tasks.get(id, {}).get("state") not in ("scheduled", "retry"):
                yield f"{id}: has an exact due time but does not wait"
        listed = {f"g:{text(name)}" for name in self.redis.smembers(self.key("groups"))}
        yield from (f"{name}: group and list of groups disagree" for name in listed ^ set(groups))

    def check_keys(self):
        holders = {}
        for name, packed in self.redis.hgetall(self.key("keys")).items():
            # A record is seven MessagePack values, of which the second is the holder.
            holders[text(name)] = text(bytes(msgspec.msgpack.decode(b"\x97" + packed)[1], "utf-8"))
        lines = {name[5:]: self.scores(name) for name in self.names if name.startswith("line:")}
        claimed = {(id, name) for name, id in holders.items()}
        behind = {(id, name) for name, line in lines.items() for id in line}
        keyed = {(id, t["key"]) for id, t in self.tasks.items() if t["key"] and t["state"] in LIVE}
        yield from (f"{name}: names {id}, which is not live" for id, name in (claimed | behind) - keyed)
        yield from (f"{id}: is live but {name} does not name it" for id, name in keyed - claimed - behind)
        parked = {(id, t["key"]) for id, t in self.tasks.items() if t["parked"] and t["state"] in LIVE}
        yield from (f"{id}: parked, or in line, but not both" for id, _ in parked ^ behind)
        yield from (f"{name}: a line with no holder" for name in lines.keys() - holders.keys())
        indexed = set(map(text, self.redis.smembers(self.key("lines"))))
        yield from (f"{name}: line and list of lines disagree" for name in indexed ^ lines.keys())
        for lock in (name for name in self.names if name.startswith("unique:")):
            if holders.get(lock[7:]) != text(self.redis.get(self.key(lock))):
                yield f"{lock}: a lock with no expiry and no holder"
