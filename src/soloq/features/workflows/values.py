"""What the layers below need of workflows: a signal as the store takes it, and why an undo waits."""

from __future__ import annotations

from typing import Any
from uuid import UUID
from zlib import crc32

from soloq.model import validation

UNDOS_NEED_KEY = (
    "Its undos do not run while a newer run holds its uniqueness key, since they could undo that run's work. "
    "Wait for that run to end, or cancel it. An undo that failed can be run now, as a task of its own."
)


def signal_crc(name: str) -> int:
    """Never 0, which stands for no signal."""
    return crc32(name.encode()) or 1


def signal_id_text(id: object = None) -> str | None:
    """An int or a UUID stands for its text."""
    if id is None:
        return None
    return validation.name("a signal's id", str(id) if type(id) in (int, UUID) else id)


def encode_signal(value: Any) -> bytes:
    # A producer that sends no signal need not load the codecs.
    from soloq.app.arguments.signals import write_signal

    return write_signal(value)
