"""The records of a run's journal, as they are stored. Times are in milliseconds. See lua/journal.lua."""

from __future__ import annotations

from collections.abc import Iterable
from struct import Struct
from typing import Literal, NamedTuple, TypeAlias

import msgspec

Kind: TypeAlias = Literal["task", "detached", "undo", "sleep", "signal", "value", "marker", "race", "join"]
Status: TypeAlias = Literal[
    "open", "ok", "failed", "lost", "cooling", "too_large", "again", "timed_out", "cancelled", "abandoned",
    "unstarted", "deleted", "run_failed", "undo_failed", "cleaned_up", "forgotten", "outrun", "planned",
]  # fmt: skip
How: TypeAlias = Literal["created", "joined", "replaced", "after"]


class Header(NamedTuple):
    """The start of the field `journal`, without what only Lua reads. `tail` is the newest records."""

    token: str = ""
    chunks: int = 0
    records: int = 0
    size: int = 0
    signals: int = 0
    cancels: int = 0
    stamp: int = 0
    tail: bytes = b""

    @staticmethod
    def of(stored: bytes | None) -> Header:
        if not stored:
            return Header()
        if stored[0] != 2:
            token, *numbers = _OLD_HEADER.unpack_from(stored)
            return Header(token.decode().strip(), *numbers, 0, stored[_OLD_HEADER.size :])  # type: ignore[call-arg]
        token, *numbers = _HEADER.unpack_from(stored)
        return Header(token.decode().strip(), *numbers, stored[_HEADER.size :])  # type: ignore[call-arg]


_OLD_HEADER = Struct(">16s3I4x2I22x")
_HEADER = Struct(">x16s3I4x2I22xI14x")


class _Record(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Started(_Record, tag="started"):
    """The run began, restarted, or had its payload edited."""

    at: int
    payload_crc: int
    keeps_results: bool = False
    """Whether the steps before it still answer a body that asks for them."""
    restarts: int = 0


class Asked(_Record, tag="ask"):
    """Steps, numbered from `first`. Those of one await share `group`."""

    first: int
    group: int
    at: int
    kind: Kind
    name: str
    queue: str
    identities: list[bytes]
    """For each step, an 8-byte digest of each way to write its arguments."""
    arguments: list[bytes] | None = None
    until: int = 0
    repeats: list[int] | None = None
    """If the steps are not new, the numbers that they had."""
    started: bool = False
    """Whether `flow.start` asked."""
    cleans_up: bool = False
    """Whether the body asked while it handled an error."""


class OldAsked(_Record, tag="asked"):
    """Format 1. An identity is a digest of the name and the arguments, then the count of equal calls."""

    first: int
    group: int
    at: int
    kind: Kind
    name: str
    queue: str
    identities: list[bytes]
    until: int = 0


class Attached(_Record, tag="attached"):
    """A step whose task is not named after the step's number."""

    number: int
    how: How
    task_id: str


class Done(_Record, tag="done"):
    """`data` is a result, or an error and its traceback with a NUL between them."""

    number: int
    status: Status
    at: int
    task_id: str = ""
    data: bytes = b""
    failures: bytes = b""


class Unreadable(_Record, tag="unreadable"):
    """The body got a PayloadError in place of this step's result."""

    number: int


class Signal(_Record, tag="signal"):
    at: int
    name: str
    value: bytes
    id: str = ""
    starter: int = 0
    """If it must start a new run when this one ends without reading it, its number among such signals."""
    position: int = 0
    """Among the journal's signals. It is set by reading."""


class SetAside(_Record, tag="set_aside"):
    """The oldest unread signal of this name does not have the type that the body waits for."""

    name: str
    error: str


class Emitted(_Record, tag="emitted"):
    """How many events the body has emitted since it last asked for a step."""

    count: int


class Undo(_Record, tag="undo"):
    """The undo of step `of`, ready to send. It reserves a number, which gives it its id."""

    number: int
    of: int
    name: str
    queue: str
    params: bytes = b""
    message: bytes = b""


class Stop(_Record, tag="stop"):
    at: int
    reason: Literal["cancel", "archive", "deadline"]
    spares: bool = False
    """Whether the open steps were cleaning up, and so were not told to stop."""


class OldCancel(_Record, tag="cancel"):
    """Format 1, in which a cancel did not wait for the open steps."""

    at: int


class Interrupted(_Record, tag="interrupted"):
    """The stop was raised at the await that asked for these steps."""

    numbers: list[int]


class Dropped(_Record, tag="dropped"):
    """The run told these steps to stop."""

    numbers: list[int]
    lost_race: bool = False


class Repeat(_Record, tag="repeat"):
    """The body failed. These steps are done again if the run is retried or resumed."""

    numbers: list[int]
    cleaned_up: bool | None = None
    """None in format 1."""
    optional_from: int = 0
    """The position from which the body may then take another path."""
    keeps_stop: bool = False
    """Whether it was the clean-up after a cancel that failed, so that only that is repeated."""


class Failing(_Record, tag="failing"):
    """The run has failed for good, and ends with `outcome` once it is undone."""

    at: int
    outcome: Literal["failed", "cancelled", "archived", "revoked"]
    error: str


class Undone(_Record, tag="undone"):
    pass


class Ended(_Record, tag="ended"):
    at: int
    outcome: str
    keeps_open: bool = False
    """Whether open steps still report their outcomes. In format 1 they did not."""
    passed_on: bool = False
    """Whether a new run took the unread signals that can start one."""


class Choice(_Record, tag="choice"):
    """An operator chose to resume the run, or to rewind it to a step."""

    rewind_to: int | None = None


class Resumed(_Record, tag="resumed"):
    """A run that had ended goes on. With `rewind_to`, all from that position is forgotten."""

    at: int
    rewind_to: int | None = None


Record: TypeAlias = (
    Started | Asked | OldAsked | Attached | Done | Unreadable | Signal | SetAside | Emitted | Undo | Stop
    | OldCancel | Interrupted | Dropped | Repeat | Failing | Undone | Ended | Choice | Resumed
)  # fmt: skip

_ARRAY = Struct(">BI")
_decode = msgspec.msgpack.Decoder(list[Record]).decode
_encode = msgspec.msgpack.Encoder().encode


def pack(records: Iterable[Record]) -> bytes:
    return b"".join(map(_encode, records))


def unpack(packed: bytes, count: int) -> list[Record]:
    return _decode(_ARRAY.pack(0xDD, count) + packed)
