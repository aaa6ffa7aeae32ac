"""The values that go into a body: signals, and sets that have one order in every process."""

from __future__ import annotations

from typing import Any
from zlib import crc32

from soloq.errors import PayloadError
from soloq.model import encoding, secrets


def signal_crc(name: str) -> int:
    """Never 0, which stands for no signal."""
    return crc32(name.encode()) or 1


def encode_signal(value: Any) -> bytes:
    return secrets.marking(lambda each: encoding.encode_finite(each, encoding.encode_in_order), value)


def decode_signal(hint: Any, data: bytes) -> Any:
    try:
        return encoding.decoder(hint).decode(data)
    except encoding.DECODE_ERRORS as error:
        raise PayloadError(f"the signal's value does not fit: {error}") from None
