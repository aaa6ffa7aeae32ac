"""A signal as the store takes it."""

from __future__ import annotations

from typing import Any
from zlib import crc32


def signal_crc(name: str) -> int:
    """Never 0, which stands for no signal."""
    return crc32(name.encode()) or 1


def encode_signal(value: Any) -> bytes:
    # A producer that sends no signal need not load the codecs.
    from soloq.app.arguments.signals import write_signal

    return write_signal(value)
