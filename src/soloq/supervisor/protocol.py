"""What a supervisor and its child tell each other, as lines of JSON on two pipes."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import msgspec

from soloq.store.attempt_outcome import UnsettledAttempt
from soloq.store.ids import new_id

REPORT_EVERY = 0.25
STOP_GRACE = 2.0
"""How long handlers that a shutdown has told to stop get for it, before their process is killed."""


class Config(msgspec.Struct, kw_only=True):
    """A child's first line. It comes by pipe so that no password shows in a list of processes."""

    target: str
    url: str | None
    path: list[str]
    concurrency: int
    queues: dict[str, int] | None
    strict: bool
    burst: bool
    max_tasks: int | None
    shutdown_timeout: float
    lease: float
    kill_after: float
    log_level: str
    log_format: str | None
    metrics: bool
    max_memory: int | None = None
    loop: Literal["uvloop", "asyncio"] = "uvloop"
    main_thread: bool = False
    control_id: str = msgspec.field(default_factory=new_id)
    """One for all of a supervisor's children, so that whichever lives can pass an order on."""


class Renewed(msgspec.Struct):
    """While the child was silent, its supervisor renewed all of its leases."""

    sent_at: float


Order: TypeAlias = Literal["quiet", "stop", "hurry"] | Renewed


class Loaded(msgspec.Struct, tag=True):
    """The app is imported. The supervisor never imports it, and learns here where its tasks are."""

    url: str
    prefix: str
    timeout: float
    queues: dict[str, int]


class Serving(msgspec.Struct, tag=True):
    """Sent before the first claim."""


class Alive(msgspec.Struct, tag=True, omit_defaults=True):
    """Its times are on the monotonic clock, which the two processes share."""

    made_at: float
    """The supervisor may read it much later."""
    renewed_at: float | None = None
    """The earliest last renewal among its running exclusive attempts."""
    oldest_claim: float | None = None
    is_spent: bool = False
    """Whether it has reached a limit, and only finishes its tasks."""
    metrics: Any = None


class Leaving(msgspec.Struct, tag=True):
    """It claims no more, and should be killed if it still lives after `seconds`."""

    seconds: float


class Ordered(msgspec.Struct, tag=True):
    """An operator's order, for the supervisor. A child that obeyed by itself would only be replaced."""

    order: Literal["quiet", "stop"]


class Handover(msgspec.Struct, tag=True):
    """It is about to kill itself. Any task that it holds and does not name here is to be put back."""

    packed: bytes
    """As MessagePack, since JSON would change the bytes and the numbered keys in a workflow's outcome."""

    @classmethod
    def of(cls, unsettled: list[UnsettledAttempt]) -> Handover:
        return cls(msgspec.msgpack.encode(unsettled))

    def unsettled(self) -> list[UnsettledAttempt]:
        return msgspec.msgpack.decode(self.packed, type=list[UnsettledAttempt])


class Done(msgspec.Struct, tag=True):
    for_good: bool
    """Whether its burst is over, so that it needs no successor."""


class Failed(msgspec.Struct, tag=True):
    kind: Literal["usage", "store", "unreachable", "app"]
    text: str


Report: TypeAlias = Loaded | Serving | Alive | Leaving | Ordered | Handover | Done | Failed


def line_of(message: Config | Order | Report) -> bytes:
    return msgspec.json.encode(message) + b"\n"
