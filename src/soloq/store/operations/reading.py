"""Plain reads that accept damaged data, for the inspector and for maintenance."""

import re
from collections.abc import Sequence
from hashlib import sha1
from typing import Any

from soloq.info import TaskState
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import Command, ErrorReply, Operation
from soloq.store.store import Store

STORED_STATES = {state.encode(): state for state in TaskState}


def text(stored: bytes) -> str:
    return stored.decode(errors="replace")


def digest_of(stored: bytes) -> str:
    """What `redis.sha1hex` gives, so that a script can tell whether a message has changed."""
    return sha1(stored, usedforsecurity=False).hexdigest()


def glob_escaped(literal: str) -> str:
    return re.sub(r"([*?\[\]\\])", r"\\\1", literal)


def now(store: Store) -> Operation[float]:
    (reply,) = yield from store.link.scatter([("", ("TIME",))], patient=False)
    if type(reply) is ErrorReply and store.link.topology.sharded:
        # Any shard that is up can tell the time.
        replies = yield from store.link.request_each([("TIME",)], patient=False)
        reply = next((each for (each,) in replies.values() if type(each) is not ErrorReply), reply)
    seconds, micros = raise_on_error(reply)
    return int(seconds) + (int(micros) + store.session.clock.offset_us) / 1e6


def read_each(store: Store, commands: Sequence[Command]) -> Operation[list[Any]]:
    """Like `Store.scatter`, but a key of the wrong type reads as None."""
    keyed = [(text(key) if isinstance(key := c[1], bytes) else str(key), c) for c in commands]
    replies = (yield from store.link.scatter(keyed)) if keyed else []
    return [None if type(r) is ErrorReply and r.code == "WRONGTYPE" else raise_on_error(r) for r in replies]
