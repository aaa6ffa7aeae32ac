"""One pub/sub connection for a process, on a thread of its own. Messages are hints and may be missed.

The thread runs no event loop, so under gevent it is an ordinary greenlet. Callers take no lock, so an
interrupt cannot leave one held.
"""

from __future__ import annotations

import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic
from typing import Any, TypeAlias

from soloq.errors import StoreError
from soloq.store.connection.endpoint import NETWORK_ERRORS, SILENCE, Endpoints, pack
from soloq.store.connection.link import Link
from soloq.store.connection.operation import Command, ConnectionLost, ErrorReply, Node
from soloq.store.connection.sync_driver import SyncConnection, SyncDriver

Listener: TypeAlias = Callable[[bytes | None], None]
"""Gets a message, or None once its channel is subscribed, first or again: it may have missed some."""

_CHECK_EVERY = 1.0
_PING_AFTER = 5.0
# A channel stays subscribed, and the thread alive, for this long in case another listener comes.
_LINGER = 10.0


class _Subscription:
    __slots__ = ("channel", "listener", "only")

    def __init__(self, channel: bytes, only: bytes | None, listener: Listener) -> None:
        self.channel = channel
        self.only = only
        self.listener = listener


class Subscriber:
    def __init__(self, link: Link, endpoints: Endpoints) -> None:
        self.link = link
        self.endpoints = endpoints
        self.subscriptions: dict[_Subscription, None] = {}
        self.thread: _SubscriberThread | None = None

    def listen(self, channel: str, listener: Listener, only: str | None = None) -> Callable[[], None]:
        """Call `listener` on the subscriber's thread, for all messages or `only` one. Returns how to stop."""
        subscription = _Subscription(channel.encode(), None if only is None else only.encode(), listener)
        self.subscriptions[subscription] = None
        thread = self.thread
        if thread is None or thread.stopping or not thread.is_alive():
            thread = self.thread = _SubscriberThread(self)
            thread.start()
        else:
            thread.add(subscription)
        return lambda: self.subscriptions.pop(subscription, None)

    def close(self) -> None:
        """End the thread now, unless something still listens."""
        thread = self.thread
        if thread is not None and not self.subscriptions and thread.is_alive():
            thread.linger = 0
            thread.nudge()
            if thread is not threading.current_thread():
                thread.join(_CHECK_EVERY)


class _SubscriberThread(threading.Thread):
    def __init__(self, subscriber: Subscriber) -> None:
        super().__init__(name="soloq-subscriber", daemon=True)
        self.stopping = False
        self.linger = _LINGER
        self._subscriber = subscriber
        self._driver = SyncDriver(subscriber.endpoints)
        self._added: deque[_Subscription] = deque()
        self._index: dict[bytes, dict[bytes | None, list[_Subscription]]] = {}
        self._wanted_at: dict[bytes, float] = {}
        self._nudger: socket.socket | None = None

    def add(self, subscription: _Subscription) -> None:
        self._added.append(subscription)
        self.linger = _LINGER
        if subscription.channel not in self._wanted_at:
            self.nudge()

    def nudge(self) -> None:
        if self._nudger is not None:
            with suppress(BlockingIOError, BrokenPipeError):
                self._nudger.send(b"!")

    def run(self) -> None:
        self._nudges, nudger = socket.socketpair()
        nudger.setblocking(False)
        self._nudger = nudger
        self._selector = selectors.DefaultSelector()
        with self._nudges, self._selector, closing(self._driver):
            self._selector.register(self._nudges, selectors.EVENT_READ)
            while self._wanted():
                node = None
                try:
                    node = self._locate()
                    self._serve(node)
                except (*NETWORK_ERRORS, ConnectionLost, StoreError):
                    if node is not None:
                        self._subscriber.link.topology.doubt(node, None)
                    if self.linger:
                        self._wait(_CHECK_EVERY)

    def __del__(self) -> None:
        # Only now is it certain that no other thread is about to nudge.
        if self._nudger is not None:
            self._nudger.close()

    def _wanted(self) -> set[bytes]:
        """The channels to be subscribed to. With none, the thread must end."""
        subscriber, now = self._subscriber, monotonic()
        if self.stopping or subscriber.thread is not self:
            return set()
        self._wanted_at = {channel: at for channel, at in self._wanted_at.items() if now - at < self.linger}
        self._added.clear()
        self._index = {}
        for subscription in list(subscriber.subscriptions):
            self._remember(subscription)
            self._wanted_at[subscription.channel] = now
        if not self._wanted_at:
            # In this order, a listener that comes now either starts a new thread or is seen here.
            self.stopping = True
            if subscriber.subscriptions:
                self.stopping = False
                return self._wanted()
        return set(self._wanted_at)

    def _remember(self, subscription: _Subscription) -> None:
        by_message = self._index.setdefault(subscription.channel, {})
        by_message.setdefault(subscription.only, []).append(subscription)

    def _locate(self) -> Node:
        link = self._subscriber.link
        return self._driver.run(link.topology.locate("", monotonic() + link.timeout))

    def _wait(self, seconds: float) -> bool:
        """Whether Redis has sent something. False after a nudge, or when the time is up."""
        ready = [key.fileobj for key, _ in self._selector.select(seconds)]
        if self._nudges in ready:
            self._nudges.recv(4096)
            return False
        return bool(ready)

    def _serve(self, node: Node) -> None:
        with closing(SyncConnection(self._subscriber.endpoints[node], _PING_AFTER)) as connection:
            descriptor = connection.socket.fileno()
            self._selector.register(descriptor, selectors.EVENT_READ)
            try:
                subscribed: set[bytes] = set()
                while (wanted := self._wanted()) and node == self._locate() and connection.is_current():
                    self._keep_up(connection, wanted - subscribed, subscribed - wanted)
                    subscribed, check_at = wanted, monotonic() + _CHECK_EVERY
                    while (left := check_at - monotonic()) > 0 and self._wait(left):
                        replies: list[Any] = []
                        connection.receive(replies)
                        for reply in replies:
                            self._deliver(reply)
            finally:
                self._selector.unregister(descriptor)

    @staticmethod
    def _keep_up(connection: SyncConnection, new: set[bytes], old: set[bytes]) -> None:
        silence = monotonic() - connection.active_at
        if silence > 2 * _PING_AFTER:
            raise TimeoutError(SILENCE)
        commands: list[Command] = [("PING",)] if silence > _PING_AFTER else []
        commands += [(verb, *names) for verb, names in (("SUBSCRIBE", new), ("UNSUBSCRIBE", old)) if names]
        if commands:
            connection.socket.sendall(pack(commands))

    def _deliver(self, reply: Any) -> None:
        if type(reply) is ErrorReply:
            # A user who is denied the channels lives on polling, but a busy server is asked again.
            if reply.code == "BUSY":
                raise ConnectionLost(reply.text, sent=False)
            return
        if reply[0] not in (b"message", b"subscribe"):
            return
        while self._added:
            self._remember(self._added.popleft())
        by_message = self._index.get(reply[1], {})
        message = reply[2] if reply[0] == b"message" else None
        groups = by_message.values() if message is None else [by_message.get(m, []) for m in (None, message)]
        for subscription in dict.fromkeys(each for group in groups for each in group):
            if subscription in self._subscriber.subscriptions:
                # The listener's event loop may have closed just now.
                with suppress(RuntimeError):
                    subscription.listener(message)
