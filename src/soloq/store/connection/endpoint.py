"""What sync and async callers share: the state of one address, when to reconnect, and packing."""

from __future__ import annotations

import random
import re
import ssl
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from math import inf
from time import monotonic
from typing import Any

import hiredis
import redis
from redis.exceptions import InvalidResponse, RedisError, ResponseError

from soloq.errors import StoreError
from soloq.store.connection import credentials
from soloq.store.connection.operation import TRANSIENT_ERRORS, Command, ConnectionLost, ErrorReply, Node
from soloq.store.connection.redis_py import CHUNK

SILENCE = "no reply in time"
HUNG_UP = "the server closed the connection"
NETWORK_ERRORS = (OSError, RedisError)

# Redis 6.2 reports an error that a script met as an ERR, with the real code inside.
_INSIDE_SCRIPT = re.compile(r"Error running script [^:]*: (?:@user_script: ?\d+: )+-?([A-Z]{3,}) (.*)", re.S)
_NOT_PRIMARY = frozenset(("READONLY", "UNBLOCKED", "MASTERDOWN"))
_ADDRESS_MISMATCH, _NAME_MISMATCH = 64, 62  # OpenSSL's codes
_FIRST_BACKOFF = 0.005
_PROXY_BUFFER, _PROXY_BYTES_PER_SECOND = 8e6, 1e6


class Endpoint:
    """What all of a process's connections to one address know about it."""

    def __init__(self, node: Node, longest_backoff: float) -> None:
        self.node = node
        self.generation = 0
        """A connection from an earlier generation may lead to a former primary, and is not used again."""
        # A proxy with no server behind it, or a server that wants a client certificate, accepts and then
        # hangs up. The PING finds that out while it is still certain that nothing was written.
        self.greeting: list[Command] = [("PING",)]
        if node.client_name:
            self.greeting.append(("CLIENT", "SETNAME", node.client_name))
        self._longest_backoff = longest_backoff
        self._backoff = self._retry_at = 0.0
        self._cause = ""
        self.certified_as: str | None = None
        """The name on the server's certificate, if that is not its address."""

    def check_backoff(self) -> None:
        """Raises ConnectionLost if it is too soon after a failed connection for another."""
        if self._backoff:
            if monotonic() < self._retry_at:
                raise ConnectionLost(self._cause, sent=False)
            self._retry_at = monotonic() + self._backoff

    def signed_node(self) -> Node:
        """The node with its present credentials. A provider may block."""
        try:
            return credentials.with_credentials(self.node)
        except ConnectionLost as lost:
            self._back_off(str(lost))
            raise

    def check_greeting(self, replies: list[Any]) -> None:
        # A server that cannot save refuses PING too, but still serves reads.
        if isinstance(reply := replies[0], ResponseError) and not str(reply).startswith(
            ("NOPERM", "MISCONF")
        ):
            raise reply
        self._backoff = 0.0

    def failed_to_connect(self, error: BaseException) -> Exception:
        """What to raise for `error`."""
        node, text = self.node, str(error)
        code = text.partition(" ")[0]
        is_temporary = (code in TRANSIENT_ERRORS and code != "NOAUTH") or "max number of clients" in text
        if isinstance(error, ResponseError) and not is_temporary:
            if code == "DENIED":
                return StoreError(f"Redis at {node} refuses connections from this host ({text})")
            remedy = (
                f"what the credential provider {node.credential_provider} returns, and that user's rights"
                if node.credential_provider
                else "the URL's user, password and database"
            )
            return StoreError(f"authentication failed for Redis at {node} ({text}). Check {remedy}.")
        for cause in causes(error) if node.tls else ():
            if isinstance(cause, ssl.SSLCertVerificationError):
                return self._untrusted(cause)
            if _is_bad_tls_setting(cause):
                return StoreError(f"the ssl_ parameters of the Redis URL cannot be used ({cause}).")
        self._back_off(describe(error))
        return ConnectionLost(self._cause, sent=False)

    def _untrusted(self, error: ssl.SSLCertVerificationError) -> Exception:
        if error.verify_code == _ADDRESS_MISMATCH and self.node.cluster_name:
            self.certified_as = self.node.cluster_name
            return ConnectionLost(error.verify_message, sent=False)
        self.certified_as = None
        remedy = (
            "Write the host in the URL as the certificate names it."
            if error.verify_code in (_ADDRESS_MISMATCH, _NAME_MISMATCH)
            else "If a private authority signed it, name that one's file in the URL with ssl_ca_certs=."
        )
        reason = error.verify_message.rstrip(".")
        return StoreError(f"the certificate of Redis at {self.node} is not trusted ({reason}). {remedy}")

    def error_reply(self, text: str, generation: int) -> ErrorReply:
        wrapped = _INSIDE_SCRIPT.search(text)
        code, _, rest = (" ".join(wrapped.groups()) if wrapped else text).partition(" ")
        # After a failover behind one address, only a new connection reaches the new primary.
        if code in _NOT_PRIMARY and generation == self.generation:
            self.generation += 1
            self._back_off(f"{code}: this server is a replica")
        elif code == "NOAUTH" and generation == self.generation:
            self.generation += 1
        return ErrorReply(code, rest)

    def _back_off(self, cause: str) -> None:
        self._cause = cause
        self._backoff = min(self._backoff * 2 or _FIRST_BACKOFF, self._longest_backoff)
        self._retry_at = monotonic() + self._backoff * random.uniform(0.5, 1)


class Endpoints(dict[Node, Endpoint]):
    def __init__(self, longest_backoff: float = 1.0) -> None:
        self._longest_backoff = longest_backoff

    def __missing__(self, node: Node) -> Endpoint:
        return self.setdefault(node, Endpoint(node, self._longest_backoff))


class Connection:
    """What sync and async connections share."""

    def __init__(self, endpoint: Endpoint) -> None:
        endpoint.check_backoff()
        self._endpoint = endpoint
        self._generation = endpoint.generation
        self._reader = hiredis.Reader(
            protocolError=InvalidResponse,
            replyError=partial(endpoint.error_reply, generation=endpoint.generation),  # type: ignore[arg-type]
        )
        self.active_at = monotonic()
        """When bytes last moved."""
        self._renew_at = (
            self.active_at + credentials.RENEW_AFTER if endpoint.node.credential_provider else inf
        )

    def is_current(self) -> bool:
        """Whether it may be used again."""
        return self._generation == self._endpoint.generation and monotonic() < self._renew_at


class RepeatedCommand(tuple[str, ...]):
    """A command that is sent many times, and packed once."""

    @cached_property
    def packed(self) -> bytes:
        return pack([tuple(self)])


def pack(commands: Sequence[Command]) -> bytes:
    packed = []
    for command in commands:
        if type(command) is RepeatedCommand:
            packed.append(command.packed)
            continue
        for part in command:
            if type(part) is not bytes and type(part) is not str:
                # hiredis crashes the process if a signal's handler raises while it turns a number into text.
                command = tuple([repr(each) if isinstance(each, (int, float)) else each for each in command])
                break
        packed.append(hiredis.pack_command(command))  # type: ignore[arg-type]
    return b"".join(packed)


def silence_allowed(timeout: float, packed: bytes) -> float:
    """The timeout for this request. A proxy may buffer megabytes, and we cannot see it forward them."""
    if len(packed) <= CHUNK:
        return timeout
    return timeout + min(len(packed), _PROXY_BUFFER) / _PROXY_BYTES_PER_SECOND


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and what redis-py wrapped in it."""
    while error is not None:
        yield error
        error = (error.__cause__ or error.__context__) if isinstance(error, RedisError) else None


def describe(error: BaseException) -> str:
    return SILENCE if isinstance(error, TimeoutError | redis.TimeoutError) else str(error).rstrip(".")


def _is_bad_tls_setting(error: BaseException) -> bool:
    if type(error) is ssl.SSLError:
        # An error of the handshake comes from OpenSSL's SSL library, with a reason.
        return getattr(error, "library", None) != "SSL" or error.reason in (None, "PEM_LIB")
    return isinstance(error, ValueError | PermissionError | IsADirectoryError)
