"""Move a store's clock forward, for tests."""

from __future__ import annotations

import re

from soloq.store import Store
from soloq.store.link import accepted
from soloq.store.steps import Steps


def advance(store: Store, seconds: float) -> Steps[None]:
    """Also brings forward the expiry of timed locks and cooling keys, which Redis counts in real time."""
    session = store.session
    prefix = re.sub(r"[\\*?\[\]]", r"\\\g<0>", session.prefix)
    for kind in ("unique", "cooling"):
        found = yield from session.link.request_each([("KEYS", f"{prefix}:{{*}}:{kind}:*")])
        keys = [key.decode() for (reply,) in found.values() for key in accepted(reply)]
        left = yield from store.scatter([("PTTL", key) for key in keys])
        yield from store.scatter(
            [
                ("PEXPIRE", key, ms - round(seconds * 1000))
                for key, ms in zip(keys, left, strict=True)
                if ms > 0
            ]
        )
    session.clock.offset_us += round(seconds * 1e6)
    for listener in list(session.clock.listeners):
        listener()
