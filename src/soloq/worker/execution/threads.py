"""Threads for `def` handlers, fed by a plain queue. Those that finish together wake the loop once."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, TypeAlias

log = logging.getLogger("soloq.worker")

Done: TypeAlias = Callable[[Any, Any, BaseException | None], None]
"""Gets the argument, then what the function returned or raised."""
_Work: TypeAlias = tuple[contextvars.Context, Callable[[Any], Any], Any, Done, float]
"""It ends with the time at which it was queued."""

_QUICK = 0.0001
_CHECK_AFTER = 0.002


def _resolve(ended: asyncio.Future[Any], _: object, value: Any, error: BaseException | None) -> None:
    ended.set_result((value, error))


class Threads:
    """Grows to as many threads as were ever busy at once. Only `follow` is for other threads."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._work: deque[_Work] = deque()
        # One thread is woken at a time. Waking one for each task halves the rate of quick tasks.
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._ringing = self._quick = self._checking = False
        self._done: deque[tuple[Done, Any, Any, BaseException | None, bool]] = deque()
        self._threads: list[threading.Thread] = []
        self._busy = 0
        self._followed: set[int] = set()
        """The threads whose present function has called `follow`."""
        self._waking = False

    def submit(self, function: Callable[[Any], Any], argument: Any, done: Done) -> None:
        self._busy += 1
        if self._busy > len(self._threads):
            self._add_thread()
        self._work.append((contextvars.copy_context(), function, argument, done, perf_counter()))
        self._ring()
        if not self._checking:
            self._checking = True
            self._loop.call_later(_CHECK_AFTER, self._check)

    def follow(
        self, context: contextvars.Context, function: Callable[[Any], Any], argument: Any, done: Done
    ) -> None:
        """Like `submit`, as the last act of a submitted function. Its thread is about to be free."""
        self._followed.add(threading.get_ident())
        self._work.append((context, function, argument, done, perf_counter()))

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=f"soloq-{len(self._threads)}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _check(self) -> None:
        """Wake another thread for work that has waited too long."""
        try:
            queued_at = self._work[0][-1]
        except IndexError:
            self._checking = False
            return
        if perf_counter() - queued_at >= _CHECK_AFTER / 2:
            self._quick = False
            self._ring()
        self._loop.call_later(_CHECK_AFTER, self._check)

    async def run(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """A thread cannot be interrupted, so a cancellation is held back until the function has ended."""
        ended: asyncio.Future[tuple[Any, BaseException | None]] = self._loop.create_future()
        self.submit(function, argument, partial(_resolve, ended))
        cancellation = None
        while not ended.done():
            try:
                await asyncio.shield(ended)
            except asyncio.CancelledError as cancelled:
                cancellation = cancelled
        value, error = ended.result()
        if cancellation or error is not None:
            try:
                raise cancellation or error  # type: ignore[misc]
            finally:
                # The traceback holds this frame, which must not hold the error in turn.
                del cancellation, error, ended
        return value

    def wait_for(self, work: Coroutine[Any, Any, Any]) -> Any:
        """For a submitted function: run `work` on the event loop, and block until it ends."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _ring(self) -> None:
        if not self._ringing:
            self._ringing = True
            self._bell.put(True)

    def _serve(self) -> None:
        while self._bell.get():
            self._ringing = False
            with suppress(IndexError):
                while True:
                    self._do(self._work.popleft())

    def _do(self, work: _Work) -> None:
        # This one may take long, so the rest need another thread. After a quick one, `_check` sees to that.
        if self._work and not self._quick:
            self._ring()
        began = perf_counter()
        context, function, argument, done, _ = work
        del work
        try:
            value = context.run(function, argument)
        except BaseException as error:
            self._done.append((done, argument, None, error, False))
        else:
            if is_followed := threading.get_ident() in self._followed:
                self._followed.remove(threading.get_ident())
            self._done.append((done, argument, value, None, is_followed))
        self._quick = perf_counter() - began < _QUICK
        # A traceback holds this frame.
        del context, argument, done
        if not self._waking:
            self._waking = True
            self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._waking = False
        while self._done:
            done, argument, value, error, is_followed = self._done.popleft()
            self._busy -= not is_followed
            done(argument, value, error)

    def close(self) -> None:
        for _ in self._threads:
            self._bell.put(False)
        if not self._busy:
            for thread in self._threads:
                thread.join()


class MainThread(Threads):
    """Starts no thread. Its functions run one at a time, on the thread that calls `serve`."""

    def _add_thread(self) -> None:
        pass

    def serve(self) -> None:
        """Block until `release` is called."""
        while True:
            try:
                return self._serve()
            except Exception:
                # A handler has left an alarm set, for example.
                log.exception("a signal handler raised an error while no task was running")
                self._bell.put(True)

    def release(self) -> None:
        self._bell.put(False)
