"""A store as text, which any Redis can load. DUMP's format would be refused by an older one.

The first line says when it was made and which tasks it has. Each further line is a key: its name, type,
milliseconds to live and contents. Bytes are written as Latin-1.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent

_READ = {
    "string": ["GET"],
    "list": ["LRANGE", 0, -1],
    "set": ["SMEMBERS"],
    "hash": ["HGETALL"],
    "zset": ["ZRANGE", 0, -1, "WITHSCORES"],
}
_WRITE = {"string": "SET", "list": "RPUSH", "set": "SADD", "hash": "HSET", "zset": "ZADD"}


def _now_us(redis):
    seconds, microseconds = redis.time()
    return seconds * 10**6 + microseconds


def save(name, redis, tasks):
    lines = [{"time_us": _now_us(redis), "tasks": tasks}]
    for key in sorted(redis.keys()):
        type = redis.type(key).decode()
        if type == "none":
            continue
        command, *arguments = _READ[type]
        # Through a script, redis-py leaves the reply as it is.
        reply = redis.eval("return redis.call(unpack(ARGV))", 0, command, key, *arguments)
        values = [reply] if type == "string" else reply[::-1] if type == "zset" else reply
        lines.append([key.decode(), type, redis.pttl(key), [value.decode("latin-1") for value in values]])
    (FOLDER / f"{name}.jsonl").write_text(
        "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    )


def load(name, redis):
    """Returns the tasks, and the clock offset that makes it the moment of the recording again.

    The clock is moved, and not the times in the data, so that every stored byte stays as it was written.
    """
    head, *keys = map(json.loads, (FOLDER / f"{name}.jsonl").read_text().splitlines())
    pipeline = redis.pipeline()
    for key, type, ttl, values in keys:
        pipeline.execute_command(_WRITE[type], key, *(value.encode("latin-1") for value in values))
        if ttl >= 0:
            pipeline.pexpire(key, ttl)
    pipeline.execute()
    return head["tasks"], head["time_us"] - _now_us(redis)
