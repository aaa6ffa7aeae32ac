"""Asynq's signals: TERM and INT stop a worker, and TSTP quiets it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_before: dict[int, Any] = {}
_forking = threading.local()


@contextmanager
def handling_signals(*, stop: Callable[[], None], quiet: Callable[[], None]) -> Iterator[None]:
    """Does nothing outside the main thread.

    An event loop's own handlers will not do: they would also fire for a signal sent to a process that a
    task has forked, as `multiprocessing` does to end its pools.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    owner = os.getpid()

    def handle(action: Callable[[], None], number: int, _frame: object) -> None:
        if os.getpid() == owner:
            action()
        else:
            # This process was forked from C, so the hooks below did not run.
            _restore()
            signal.raise_signal(number)

    for number, action in (signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGTSTP, quiet):
        _before[number] = signal.signal(number, partial(handle, action))
    try:
        yield
    finally:
        _restore()


def _restore() -> None:
    while _before:
        number, handler = _before.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _hold_back() -> None:
    """Python forgets a signal that reaches one of its handlers just after a fork."""
    handled = set(_before)
    _forking.held = handled and handled - signal.pthread_sigmask(signal.SIG_BLOCK, handled)


def _let_through() -> None:
    if _forking.held:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.held)


os.register_at_fork(after_in_child=_restore)
os.register_at_fork(before=_hold_back, after_in_parent=_let_through, after_in_child=_let_through)
