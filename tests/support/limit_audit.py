"""What must hold of a limit's keys. Its counters are checked against the structures that they count."""

import re
from collections import Counter, defaultdict

KEY = re.compile(r"(.*:limit:\{.*?\}:)(\w+):?([0-9a-f]*):?(.*)", re.DOTALL)
KINDS = {
    *("checks", "timers", "values", "aside", "clock", "receipt", "overrides", "pauses", "waiters"),
    *("value", "held", "invited", "late", "starts", "costs", "turns", "line", "lane", "lanes"),
    "lane_queues",  # Stored by 0.2.0, until it expires.
}


def problems(redis, keys):
    found, values = [], defaultdict(lambda: defaultdict(list))
    for match in filter(None, map(KEY.fullmatch, keys)):
        base, kind, digest, rest = match.groups()
        if kind in KINDS:
            values[base, digest][kind].append(rest)
        else:
            found.append(f"{match[0]}: unknown key of a limit")
    for (base, digest), kinds in values.items():
        found += [f"{base}{digest} {problem}" for problem in _value_problems(redis, base, digest, kinds)]
    return found


def _value_problems(redis, base, digest, kinds):
    for permit in redis.smembers(f"{base}held:{digest}") if "held" in kinds else ():
        if redis.zscore(f"{base}checks", permit) is None:
            yield f"{permit}: held, and never checked"
    for task, place in redis.hgetall(f"{base}waiters").items() if "waiters" in kinds else ():
        (queue, id), (its, lane, _) = task.decode().split("\n", 1), place.decode().split("\n")
        line, reservation = f"lane:{its}:{lane}" if lane else f"line:{its}", f"{its}\n{queue}\n\n{id}"
        if not (
            redis.zscore(f"{base}{line}:{queue}", id) is not None
            or redis.sismember(f"{base}invited:{its}", reservation)
            or redis.hexists(f"{base}value:{its}", f"aside:{reservation}")
        ):
            yield f"{task!r}: is indexed as a waiter, and is neither in line, reserved nor aside"
    if not kinds.keys() & {"value", "lane", "costs"}:
        return
    fields = {name.decode(): value.decode() for name, value in redis.hgetall(f"{base}value:{digest}").items()}
    aside = {name.removeprefix("aside:"): lane for name, lane in fields.items() if name.startswith("aside:")}
    costs = redis.zrange(f"{base}costs:{digest}", 0, -1)
    for counter, actual in {
        "lane_waiters": sum(redis.zcard(f"{base}lane:{digest}:{rest}") for rest in kinds["lane"]),
        "aside": len(aside),
        "extra_cost": sum(int(entry.rpartition(b":")[2]) - 1 for entry in costs),
    }.items():
        if int(fields.get(counter, 0)) != actual:
            yield f"{counter} is {fields.get(counter)}, not {actual}"
    blocked = Counter("blocked:{}:{}".format(lane, task.split("\n")[1]) for task, lane in aside.items())
    if blocked != {name: int(count) for name, count in fields.items() if name.startswith("blocked:")}:
        yield "the blocked lanes are not those of the tasks that stand aside"
    for task in aside:
        if redis.zscore(f"{base}aside", task) is None:
            yield f"{task!r}: stands aside, and is never checked"
    for rest in kinds["lane"]:
        lane, _, queue = rest.partition(":")
        has_turns = redis.zscore(f"{base}lanes:{digest}:{queue}", lane) is not None
        if f"blocked:{rest}" not in blocked and not (
            has_turns and redis.zscore(f"{base}turns:{digest}", queue)
        ):
            yield f"lane {rest} has waiters and gets no turns"
    if redis.zscore(f"{base}values", digest) is None:
        yield "is in use and not listed"
