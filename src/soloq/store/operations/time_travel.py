"""For tests: move a store's clock forward, and wipe it. Both look at every key of the server."""

from __future__ import annotations

from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import Operation
from soloq.store.operations.reading import glob_escaped
from soloq.store.store import Store


def _keys(store: Store, pattern: str) -> Operation[list[str]]:
    prefix = glob_escaped(store.session.prefix)
    found = yield from store.link.request_each([("KEYS", f"{prefix}:{pattern}")])
    return [key.decode() for (reply,) in found.values() for key in raise_on_error(reply)]


def advance(store: Store, seconds: float) -> Operation[None]:
    """Also brings forward the expiry of timed locks, cooling keys and streams, which is in real time."""
    keys = []
    for name in "unique", "cooling", "stream", "stream_head":
        keys += yield from _keys(store, f"{{*}}:{name}:*")
    left = yield from store.scatter([("PTTL", key) for key in keys])
    skipped = round(seconds * 1000)
    yield from store.scatter(
        [("PEXPIRE", key, ms - skipped) for key, ms in zip(keys, left, strict=True) if ms > 0]
    )
    clock = store.session.clock
    clock.offset_us += round(seconds * 1e6)
    for listener in list(clock.listeners):
        listener()


def erase(store: Store) -> Operation[None]:
    yield from store.scatter([("DEL", key) for key in (yield from _keys(store, "*"))])
