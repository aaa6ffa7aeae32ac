"""Follow a task's stream. A reader holds no connection: it is woken by pub/sub, and then reads a page."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import closing
from math import inf
from time import monotonic
from typing import Any

from soloq.errors import CursorExpiredError, ResultTimeoutError, TaskNotFoundError, UsageError
from soloq.features.streams import store as streams
from soloq.features.streams.store import Page, Position
from soloq.features.streams.values import StreamEvent
from soloq.model import encoding, validation
from soloq.model.validation import Duration
from soloq.store.connection.combiner import Wakeup
from soloq.store.connection.operation import Operation
from soloq.store.store import Store

_CURSOR = re.compile(r"([0-9]{1,15})-([0-9]{1,15})")
# An announcement can be missed, or forbidden by an ACL. A stream that stays quiet is polled less often.
_FIRST_POLL, _LAST_POLL = 0.25, 10.0


def _position(cursor: object) -> Position | None:
    # A browser that has had no event sends an empty Last-Event-ID, or none.
    if cursor is None or cursor == "":
        return None
    if not isinstance(cursor, str) or not (match := _CURSOR.fullmatch(cursor.strip())):
        raise UsageError(f"after= takes the cursor of an earlier event, not {validation.brief(cursor)}")
    return Position(int(match[1]), int(match[2]))


class Reader:
    """One pass over a stream, by `events` or `aevents`. It checks its arguments when it is made."""

    def __init__(
        self,
        store: Store,
        queue: str,
        id: str,
        after: str | None = None,
        type: Any = Any,
        timeout: Duration | None = None,
        follow: bool = True,
        *,
        masks_secrets: bool = False,
    ) -> None:
        self._store = store
        self._queue = queue
        self._id = id
        self._after = _position(after)
        self._timeout = inf if timeout is None else validation.seconds("timeout", timeout)
        self._follows = follow
        self._stops: dict[str, Callable[[], None]] = {}
        self._quiet_since: float | None = None
        self._is_over = False
        self._masks_secrets = masks_secrets
        try:
            self._decode = encoding.decoder(type).decode
        except TypeError as error:
            raise UsageError(f"type={validation.brief(type)} cannot be read from JSON: {error}") from None

    def events(self) -> Generator[StreamEvent[Any], None, None]:
        woken = Wakeup()
        with closing(self):
            while not self._is_over:
                page = self._store.run(self._read(woken.set))
                yield from self._events_of(page)
                if pause := self._pause_after(page):
                    woken.wait(pause)

    async def aevents(self) -> AsyncGenerator[StreamEvent[Any], None]:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            if not woken.is_set():
                loop.call_soon_threadsafe(woken.set)

        with closing(self):
            while not self._is_over:
                woken.clear()
                page = await self._store.arun(self._read(wake))
                for event in self._events_of(page):
                    yield event
                if pause := self._pause_after(page):
                    timer = loop.call_later(pause, woken.set)
                    await woken.wait()
                    timer.cancel()

    def _read(self, wake: Callable[[], object]) -> Operation[Page]:
        if self._follows and self._id not in self._stops:
            self._stops[self._id] = streams.listen(self._store, self._queue, self._id, wake)
        page = yield from streams.read(self._store, self._queue, self._id, self._after, follows=self._follows)
        if page.status == "missing":
            raise TaskNotFoundError(
                f"queue {self._queue!r} has no task {self._id!r}, and no stream of it. A stream is deleted "
                "a few minutes after its task ends. To learn of the end later, give the task a retention=."
            )
        if page.status == "expired":
            raise CursorExpiredError(
                f"the stream of task {self._id!r} no longer has the events after cursor '{self._after}'. "
                "Read without after= to get those that are left."
            )
        self._id = page.id
        return page

    def _events_of(self, page: Page) -> Iterator[StreamEvent[Any]]:
        self._after = Position(page.after.epoch, page.after.number + len(page.entries))
        self._is_over = page.status == "ended" or (page.status == "waiting" and not self._follows)
        for event in page.events(self._decode, masks_secrets=self._masks_secrets):
            yield event
            # More can follow, if the task was run again.
            if event.kind == "end":
                self._is_over = True
                return

    def _pause_after(self, page: Page) -> float:
        """The longest to wait for an announcement before the next read."""
        if page.entries or self._quiet_since is None:
            self._quiet_since = monotonic()
        if self._is_over or page.status == "more" or self._id not in self._stops:
            return 0
        quiet = monotonic() - self._quiet_since
        if quiet >= self._timeout and not page.entries:
            raise ResultTimeoutError(
                f"task {self._id!r} has emitted nothing for {self._timeout:g} s. Wait longer, or check that "
                f"a worker serves queue {self._queue!r}."
            )
        return max(0, min(max(quiet / 2, _FIRST_POLL), _LAST_POLL, self._timeout - quiet))

    def close(self) -> None:
        for stop in self._stops.values():
            stop()
