"""Random ids for tasks and workers."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain

_LOT = 256
_VARIANT = bytes.maketrans(b"0123456789abcdef", b"89ab" * 4)
_spare_ids: dict[int, list[str]] = {}
"""By pid, so that a forked process never uses its parent's."""


def _new_lot() -> list[str]:
    """Random UUIDs. One at a time, `uuid.uuid4` would cost more than the rest of a bulk enqueue."""
    lot = bytearray(os.urandom(37 * _LOT // 2).hex(), "ascii")
    lot[8::37] = lot[13::37] = lot[18::37] = lot[23::37] = b"-" * _LOT
    lot[14::37], lot[19::37], lot[36::37] = b"4" * _LOT, lot[19::37].translate(_VARIANT), b" " * _LOT
    return lot.decode().split()


def new_id() -> str:
    """A random UUID."""
    while True:
        try:
            return _spare_ids[os.getpid()].pop()
        except LookupError:
            _spare_ids.clear()
            _spare_ids[os.getpid()] = _new_lot()


def new_ids() -> Iterator[str]:
    """Random UUIDs without end, for one bulk call. They need no system call each."""
    return chain.from_iterable(iter(_new_lot, None))
