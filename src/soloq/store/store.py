"""`Store` runs the operations in operations/ and inspection/."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote
from weakref import WeakSet

import msgspec

from soloq.errors import OutcomeUnknownError, StoreError
from soloq.model import validation
from soloq.model.validation import Duration
from soloq.store.connection.endpoint import RepeatedCommand
from soloq.store.connection.link import Link, raise_on_error
from soloq.store.connection.operation import Command, ErrorReply, Operation, T
from soloq.store.connection.session import Sender, Session, Settings, checked_prefix
from soloq.store.script import Script

_ROUTE = "route"
# A request must arrive within a third of its receipt's life. This allows for a link of 10 kB/s.
_SLOW_LINK_BYTES, _SLOW_LINK_RECEIPT_MS = 100_000, 30_000
_MOST_CLOCK_CORRECTIONS = 3
_MOST_LISTINGS = 10_000
_pack = msgspec.msgpack.Encoder().encode


def _envelope(session: Session, request: Any, sender: Sender, sent_at: float = 0) -> bytes:
    values = request, session.clock.offset_us, sender.id, sender.number, sender.receipt_ms, sent_at
    # Without the array's first byte, so that Lua builds no table for them.
    return _pack(values)[1:]


def _correct_clock(session: Session, expired: ErrorReply, receipt_until: float, corrections: int) -> None:
    """Learn Redis's time from its refusal (see lua/lib/runtime/receipt.lua). Raises if a resend is unsafe."""
    redis_now = int(expired.text.split()[0])
    if expired.after_resend and redis_now > receipt_until:
        raise OutcomeUnknownError(
            f"a reply from Redis at {session.link.name} was lost, and by its clock the request is too old to "
            "send again, so it may or may not have taken effect. An enqueue with task_id= or unique= is safe "
            "to repeat."
        )
    session.skew_ms = redis_now - time.time() * 1000
    if corrections > _MOST_CLOCK_CORRECTIONS:
        raise StoreError(
            f"requests keep expiring on their way to Redis at {session.link.name}. "
            "Check the network and both clocks, or raise redis_timeout."
        )


def _script_reply(script: Script, reply: Any) -> Any:
    if type(reply) is ErrorReply:
        reply = ErrorReply(reply.code, script.with_locations(reply.text))
    return raise_on_error(reply)


class Store:
    """Opens nothing until first used. Safe across threads, event loops and `fork`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        prefix: str | None = None,
        redis_timeout: Duration | None = None,
        min_replicas: int | None = None,
    ) -> None:
        self._settings = Settings(
            url,
            None if prefix is None else checked_prefix(prefix),
            None
            if redis_timeout is None
            else validation.seconds("redis_timeout", redis_timeout, positive=True),
            None if min_replicas is None else validation.count("min_replicas", min_replicas),
        )
        self._opened: dict[None, Session] = {}
        """The session, if there is one. `setdefault` picks one among racing threads, with no lock."""
        _stores.add(self)

    @property
    def session(self) -> Session:
        session = self._opened.get(None)
        if session is None:
            return self._opened.setdefault(None, self._open())
        # A server such as uWSGI forks from C, which runs no Python hook, so only the pid tells of a fork.
        if session.pid != os.getpid():
            _inherited.append(session)
            self._opened = {}
            return self.session
        return session

    @property
    def link(self) -> Link:
        return self.session.link

    def run(self, operation: Operation[T]) -> T:
        return self.session.sync_driver.run(operation)

    def arun(self, operation: Operation[T]) -> Coroutine[Any, Any, T]:
        return self.session.async_driver().run(operation)

    def close(self) -> None:
        """Close the connections, but for an event loop's, which close with it. Later use opens new ones."""
        if self._opened:
            self.session.close()

    async def aclose(self) -> None:
        if self._opened:
            await self.session.async_driver().close()
            self.session.close()

    def url(self) -> str:
        """The URL that leads another program to the same keys. It may hold a password."""
        url, prefix = self._settings.url or os.environ.get("SOLOQ_URL", ""), self._settings.prefix
        if not prefix:
            return url
        url = re.sub(r"(?<=[?&])prefix=[^&]*", "", url)
        return f"{url}{'&' if '?' in url else '?'}prefix={quote(prefix)}"

    @contextmanager
    def redirected(self, url: str) -> Iterator[None]:
        """For a while, `url` stands in for this store's URL and SOLOQ_URL, in every store of the process."""
        replaced = {self._settings.url, None}
        _redirections.append((replaced, url))
        sessions = {store: store._opened for store in _stores if store._settings.url in replaced}
        for store in sessions:
            store._opened = {}
        try:
            yield
        finally:
            _redirections.pop()
            for store in [store for store in _stores if store._settings.url in replaced]:
                store.close()
                store._opened = sessions.get(store, {})

    @property
    def is_redirected(self) -> bool:
        """Whether the test kit's store stands in for this one."""
        return any(self._settings.url in replaced for replaced, _ in _redirections)

    def _open(self) -> Session:
        for replaced, url in reversed(_redirections):
            if self._settings.url in replaced:
                return Session(Settings(url, timeout=self._settings.timeout))
        return Session(self._settings)

    def global_key(self, name: str) -> str:
        return f"{(self._opened.get(None) or self.session).prefix}:{name}"

    def queue_key(self, queue: str, name: str = "") -> str:
        """Without `name`, what all of the queue's keys start with."""
        return f"{(self._opened.get(None) or self.session).prefix}:{{{queue}}}:{name}"

    def command(
        self, name: str, key: str, *arguments: bytes | str | float, writes: bool = False
    ) -> Operation[Any]:
        """One command that is safe to send twice. With `writes`, it waits for the replicas as scripts do."""
        (reply,) = yield from self.link.request(key, [(name, key, *arguments)], writes=writes)
        return raise_on_error(reply)

    def scatter(self, commands: Sequence[Command]) -> Operation[list[Any]]:
        """Many such commands, pipelined. The first argument of each is its key."""
        if not commands:
            return []
        replies = yield from self.link.scatter([(str(command[1]), command) for command in commands])
        return [raise_on_error(reply) for reply in replies]

    def call(
        self,
        script: Script,
        base: str,
        request: Any = None,
        blobs: Sequence[bytes] = (),
        *,
        sender: Sender | None = None,
    ) -> Operation[Any]:
        """Run `script` on the keys that start with `base`: see lua/lib/runtime/prelude.lua.

        A caller that brings its own `sender` also numbers the call, and so can send it again later.
        """
        return self._call((), script, base, request, blobs, sender, 0, -1)

    def call_each(self, script: Script, bases: Sequence[str], request: Any) -> Operation[list[Any]]:
        """Run a script that only reads on each of `bases`, in one round trip for each server."""
        arguments = _envelope(self.session, request, Sender())
        routes = [base + _ROUTE for base in bases]
        replies: dict[str, Any] = {}
        for verb, body in ("EVALSHA", script.sha), ("EVAL", script.source):
            if todo := [route for route in routes if route not in replies]:
                answers = yield from self.link.scatter([(r, (verb, body, 1, r, arguments)) for r in todo])
                for route, answer in zip(todo, answers, strict=True):
                    if type(answer) is not ErrorReply or answer.code != "NOSCRIPT":
                        replies[route] = _script_reply(script, answer)
        return [replies[route] for route in routes]

    def call_together(
        self, script: Script, calls: Sequence[tuple[str, Any, Sequence[bytes]]]
    ) -> Operation[list[Any]]:
        """Run a script that is safe to repeat for each (base, request, blobs), in one round trip.

        It waits behind no other request. The bases must be on one server. Error replies stay in the list.
        """
        if not calls:
            return []
        commands: list[Command] = []
        for base, request, blobs in calls:
            # The first loads the script for the rest.
            how = (b"EVALSHA", script.sha) if commands else (b"EVAL", script.source)
            commands.append((*how, b"1", base + _ROUTE, _envelope(self.session, request, Sender()), *blobs))
        request = partial(self.link.request, calls[0][0] + _ROUTE, writes=script.writes, alone=True)
        replies = yield from request(commands)
        # Behind the one address of a sharded service, each shard has its own scripts.
        missed = [
            n for n, reply in enumerate(replies) if type(reply) is ErrorReply and reply.code == "NOSCRIPT"
        ]
        if missed:
            again = yield from request([(b"EVAL", script.source, *commands[n][2:]) for n in missed])
            for n, reply in zip(missed, again, strict=True):
                replies[n] = reply
        return replies

    def call_after(
        self,
        first: Sequence[Command],
        script: Script,
        base: str,
        request: Any,
        blobs: Sequence[bytes],
        *,
        sender: Sender | None,
        blocks: float = 0,
    ) -> Operation[list[Any]]:
        """Like `call`, pipelined behind the commands `first`. Returns every reply."""
        return self._call(first, script, base, request, blobs, sender, blocks, slice(None))

    def _call(
        self,
        first: Sequence[Command],
        script: Script,
        base: str,
        request: Any,
        blobs: Sequence[bytes],
        sender: Sender | None,
        blocks: float,
        wanted_replies: int | slice,
    ) -> Operation[Any]:
        session = self._opened.get(None) or self.session
        borrowed = sender is None
        if sender is None:
            try:
                sender = session.idle_senders.pop()
            except IndexError:
                sender = Sender()
            sender.number += 1
        slow_link_ms = sum(map(len, blobs)) // _SLOW_LINK_BYTES * _SLOW_LINK_RECEIPT_MS
        if sender.receipt_ms < session.receipt_ms + slow_link_ms:
            sender.receipt_ms = session.receipt_ms + slow_link_ms
        route, corrections = base + _ROUTE, 0
        listing: Sequence[Command] = ()
        if script.adds_tasks and not session.link.topology.sharded:
            # After the script, since a removal of the queue could undo a listing that came before it. The
            # first time also before, since the script may use up the last of the memory.
            listing = session.listings.get(base, ())
            if not listing:
                queue = base[len(session.prefix) + 2 : -2]
                listing = [RepeatedCommand(("SADD", self.global_key("queues"), queue))]
                first = [*first, *listing]
        while True:
            sent_at = time.time() * 1000 + session.skew_ms
            envelope = _envelope(session, request, sender, sent_at)
            replies = yield from session.link.request(
                route,
                [*first, (b"EVALSHA", script.sha, b"1", route, envelope, *blobs)],
                writes=script.writes,
                replicated=script.replicated,
                blocks=blocks,
                source=script.source,
                then=listing,
            )
            if type(reply := replies[-1]) is not ErrorReply:
                break
            if reply.code != "EXPIRED":
                _script_reply(script, reply)
            corrections += 1
            _correct_clock(session, reply, sent_at + sender.receipt_ms * 2 / 3, corrections)
        if listing and first:
            if len(session.listings) >= _MOST_LISTINGS:
                session.listings.clear()
            session.listings[base] = listing
        if borrowed:
            session.idle_senders.append(sender)
        return replies[wanted_replies]


_stores: WeakSet[Store] = WeakSet()
_redirections: list[tuple[set[str | None], str]] = []
# Collecting a parent's connections in the child would disturb the parent's sockets and event loops.
_inherited: list[Session] = []
