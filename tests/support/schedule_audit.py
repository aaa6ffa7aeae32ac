"""What must hold of stored schedules: the index, each queue's state and the due times agree."""

import re

STATE = re.compile(r"(.*):\{(.*?)\}:schedule:(.*)", re.DOTALL)
INDEX = ":schedulers:{soloq}:"


def problems(redis, keys):
    live, due, indexed, named, changing = set(), set(), set(), set(), set()
    states = [match for match in map(STATE.fullmatch, keys) if match]
    pipeline = redis.pipeline(transaction=False)
    for match in states:
        pipeline.hmget(match[0], "version", "retired").pttl(match[0])
    replies, found = pipeline.execute(), []
    for match, (version, retired), ttl in zip(states, replies[::2], replies[1::2], strict=True):
        if version and not retired:
            live.add((match[1], match[3], match[2]))
        if bool(version and not retired) != (ttl == -1):
            found.append(f"{match[0]}: must last if, and only if, it is a stored schedule")
    for key in keys:
        prefix, _, kind = key.partition(INDEX)
        if kind == "stored":
            indexed |= {
                (prefix, n.decode(), r.decode().split(" ", 3)[3]) for n, r in redis.hgetall(key).items()
            }
        elif kind == "names":
            named |= {(prefix, name.decode()) for name in redis.zrange(key, 0, -1)}
        elif kind == "changes":
            changing |= {(prefix, name.decode()) for name in redis.hkeys(key)}
        elif match := re.fullmatch(r"(.*):\{(.*?)\}:schedules:due", key):
            due |= {(match[1], name.decode(), match[2]) for name in redis.zrange(key, 0, -1)}
    found += [f"{each}: stored, or has a due time, but not both" for each in live ^ due]
    found += [
        f"{each}: its queue and the index disagree" for each in live ^ indexed if each[:2] not in changing
    ]
    return found + [f"{each}: the index's keys disagree" for each in named ^ {each[:2] for each in indexed}]
