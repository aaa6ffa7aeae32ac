"""A store operation is a generator that yields `Send` and `Sleep` actions.

It does no I/O itself, so the same code serves sync and async callers.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec

T = TypeVar("T")

Command: TypeAlias = tuple[bytes | str | int | float, ...]

MOST_SHARED = 8
"""How many connections to one server a driver opens for requests that can share."""
MOST_IDLE = 32
IDLE_CHECK_AFTER = 1.0
"""A connection idle for longer is checked first, so that a dead server reads as "nothing was sent"."""


@dataclass(frozen=True, slots=True)
class Tls:
    ca_certs: str | None = None
    certfile: str | None = None
    keyfile: str | None = None
    cert_reqs: str = "required"
    check_hostname: bool = True
    ca_path: str | None = None
    ca_data: str | None = None
    password: str | None = field(default=None, repr=False)
    min_version: int | None = None
    ciphers: str | None = None


class Node(NamedTuple):
    """One server, and its credentials. With no port, `host` is the path of a unix socket."""

    host: str
    port: int | None = None
    db: int = 0
    username: str | None = None
    password: str | None = None
    tls: Tls | None = None
    client_name: str | None = None
    credential_provider: str | None = None
    cluster_name: str | None = None
    """The host name in a Cluster's URL. A node that is announced by its address may be certified by that."""

    def __repr__(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"


class Send(msgspec.Struct, gc=False):
    """Pipeline `commands` on one connection. The yield returns the list of their replies."""

    node: Node
    commands: Sequence[Command]
    timeout: float
    """The longest time with no bytes moving. A transfer that keeps moving may take any time."""
    alone: bool = False
    """Whether it needs a connection to itself, because it blocks or must not wait behind others."""


class Sleep(NamedTuple):
    seconds: float


Operation: TypeAlias = Generator[Send | Sleep, Any, T]


@dataclass(frozen=True, slots=True)
class ErrorReply:
    """An error reply, standing in the list of replies. `code` is its first word, such as OOM or MOVED."""

    code: str
    text: str = field(default="")
    after_resend: bool = False
    """Whether an earlier copy of the request may have run."""


# The server ran nothing, and it or another will accept the same request shortly.
# NOAUTH on a connection that had signed in means that its token has expired. A new one signs in again.
# ASK is waited out, not followed: a queue's keys are whole only before and after a slot migration.
TRANSIENT_ERRORS = frozenset(
    "ASK BUSY CLUSTERDOWN LOADING MASTERDOWN MOVED NOAUTH NOREPLICAS READONLY TRYAGAIN UNBLOCKED".split()  # noqa: SIM905
)


def is_transient(reply: Any) -> bool:
    """Whether a reply says that the server cannot answer now, but may soon."""
    return type(reply) is ErrorReply and reply.code in TRANSIENT_ERRORS


class ConnectionLost(Exception):
    """Thrown into an operation whose Send got no answer. Unless `sent`, the server saw none of it."""

    def __init__(self, cause: str, *, sent: bool) -> None:
        super().__init__(cause)
        self.sent = sent
