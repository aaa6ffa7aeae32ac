"""One process's connections to one store."""

from __future__ import annotations

import asyncio
import os
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from soloq.model import validation
from soloq.store.connection.async_driver import AsyncDriver
from soloq.store.connection.endpoint import Endpoints
from soloq.store.connection.link import Link
from soloq.store.connection.memory import MemoryGauge
from soloq.store.connection.operation import Command
from soloq.store.connection.subscriber import Subscriber
from soloq.store.connection.sync_driver import SyncDriver
from soloq.store.connection.url import parse_url

DEFAULT_PREFIX = "asynq"
DEFAULT_TIMEOUT = 10.0


class Settings(NamedTuple):
    """What is None here comes from the URL's parameters, or else is the default."""

    url: str | None
    prefix: str | None = None
    timeout: float | None = None
    min_replicas: int | None = None


def checked_prefix(value: object) -> str:
    return validation.without_braces("prefix", validation.name("prefix", value))


class Sender:
    """Numbers its calls and has one in flight, so that Redis can tell a resend from a new call."""

    __slots__ = ("id", "number", "receipt_ms")

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.number = 0
        self.receipt_ms = 0
        """How long Redis keeps its receipt. It only grows, since an earlier call's copy may still arrive."""


class Clock:
    """Time is Redis's own. Tests move it by an offset, which a process's users of one store share."""

    def __init__(self) -> None:
        self.offset_us = 0
        self.listeners: set[Callable[[], object]] = set()
        """Called, from any thread, after the clock has moved."""


_clocks: WeakValueDictionary[tuple[str, str], Clock] = WeakValueDictionary()


class Session:
    def __init__(self, settings: Settings) -> None:
        self.pid = os.getpid()
        target = parse_url(settings.url)
        timeout = settings.timeout or target.timeout or DEFAULT_TIMEOUT
        replicas = (target.min_replicas or 0) if settings.min_replicas is None else settings.min_replicas
        self.prefix = checked_prefix(settings.prefix or target.prefix or DEFAULT_PREFIX)
        self.link = Link(target.topology, name=target.name, timeout=timeout, min_replicas=replicas)
        self.clock = _clocks.setdefault((target.name, self.prefix), Clock())
        self.receipt_ms = round(max(120, 4 * timeout) * 1000)
        self.skew_ms = 0.0
        """How far Redis's clock is ahead of this machine's, as far as an expired request has shown."""
        self.memory = MemoryGauge(self.link, allow_eviction=target.allow_eviction)
        self.listings: dict[str, Sequence[Command]] = {}
        """For each queue that this process has registered, by key prefix: the commands that do so again."""
        self.idle_senders: list[Sender] = []
        self.endpoints = Endpoints(longest_backoff=min(1.0, timeout / 10))
        self.subscriber = Subscriber(self.link, self.endpoints)
        self.sync_driver = SyncDriver(self.endpoints)
        self._async_drivers: dict[asyncio.AbstractEventLoop, AsyncDriver] = {}

    def async_driver(self) -> AsyncDriver:
        loop = asyncio.get_running_loop()
        driver = self._async_drivers.get(loop)
        if driver is None:
            for other in list(self._async_drivers):
                if other.is_closed():
                    self._async_drivers.pop(other, None)
            driver = self._async_drivers[loop] = AsyncDriver(self.endpoints)
        return driver

    def close(self) -> None:
        self.subscriber.close()
        self.sync_driver.close()
