"""Let threads share calls: one thread makes the call for all that wait.

An exception can arrive between any two instructions, from Ctrl-C or an alarm. So nothing here holds a
lock, every change is one atomic operation that is safe to repeat, and every wait has a time limit.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
Item = TypeVar("Item")
R = TypeVar("R")

_UNANSWERED: Any = object()


class Wakeup:
    """Like `threading.Event`, which an interrupt can leave locked. A wait clears it."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        try:  # noqa: SIM105 (suppress would cost more than the rest)
            self._lock.release()
        except RuntimeError:
            pass

    def wait(self, seconds: float) -> None:
        self._lock.acquire(timeout=seconds)


class _Caller:
    __slots__ = ("answer", "batch", "item", "key", "returned", "since", "taken_by", "thread", "wakeup")

    def __init__(self, key: Any, item: Any) -> None:
        self.key = key
        self.item = item
        self.thread = threading.get_ident()
        self.since = 0.0
        self.answer = _UNANSWERED
        self.taken_by: list[_Caller] = []
        self.batch: Sequence[_Caller] = ()
        self.wakeup: Wakeup | None = None
        self.returned = False

    def take(self, sender: _Caller) -> bool:
        """Whether `sender` is the first to ask for this caller's item, and so is the one to send it."""
        self.taken_by.append(sender)
        return self.taken_by[0] is sender

    def wake(self) -> None:
        if self.wakeup is not None:
            self.wakeup.set()


_ITSELF = _Caller(None, None)
"""A stand-in sender. `me.take(_ITSELF)` stops any other thread from sending my item."""


class Combiner(Generic[K, Item, R]):
    """Runs up to `width` calls for a key at once. Items that arrive meanwhile share the next call.

    call: takes a key and items, and returns a result for each item.
    shared_error: given what a call raised, makes the exception for one of the other threads in it.
    fit: how many of these items one call may take.
    patience: seconds. A new caller does not wait for a call older than this. One that is waiting sends its
        own item once the call is twice as old.
    """

    def __init__(
        self,
        call: Callable[[K, list[Item]], Sequence[R]],
        shared_error: Callable[[BaseException | None], BaseException],
        *,
        width: int,
        patience: float,
        fit: Callable[[list[Item]], int] = len,
    ) -> None:
        self._call = call
        self._shared_error = shared_error
        self._fit = fit
        self._width = range(width)
        self._patience = patience
        self.senders: dict[tuple[K, int], _Caller] = {}
        """The callers whose calls are under way, by key and by a number below `width`."""
        self._waiting: dict[_Caller, None] = {}

    def run(self, key: K, item: Item) -> R:
        me = _Caller(key, item)
        try:
            try:
                result = self._wait_or_send(me)
            except Exception as error:
                self._on_return(me, error)
                raise
            # If another thread sent the item, clean up only if this one was also given a sender's place.
            if me.answer is _UNANSWERED or me in self.senders.values():
                self._on_return(me, None)
        except BaseException as error:
            # Again, in case the first call was interrupted.
            self._on_return(me, error)
            raise
        return result

    def fail_waiting(self, key: K, error: Callable[[], BaseException]) -> None:
        """Give an error to each caller whose item has not been sent."""
        failed_sender = _Caller(key, None)
        failed_sender.returned = True
        for other in list(self._waiting):
            if other.key == key and other.take(failed_sender):
                self._waiting.pop(other, None)
                other.answer = error()
                other.wake()

    def _wait_or_send(self, me: _Caller) -> R:
        if self._become_sender(me, self._patience):
            return self._send(me)
        wakeup = me.wakeup = Wakeup()
        self._waiting[me] = None
        while me.answer is _UNANSWERED:
            if not me.taken_by and self._become_sender(me, 2 * self._patience):
                if me.take(_ITSELF):
                    self._waiting.pop(me, None)
                    return self._send(me)
                self._release_place(me)
            wakeup.wait(self._patience)
            if me.taken_by and me.taken_by[0].returned and me.answer is _UNANSWERED:
                raise self._shared_error(None)
        if isinstance(me.answer, BaseException):
            raise me.answer
        return me.answer  # type: ignore[no-any-return]

    def _become_sender(self, me: _Caller, patience: float) -> bool:
        now = me.since = monotonic()
        for place in self._width:
            sender = self.senders.setdefault((me.key, place), me)
            if sender is me:
                return True
            # A signal handler or a finaliser must not wait behind the call that it interrupted.
            if sender.returned or sender.thread == me.thread or now - sender.since >= patience:
                self.senders[me.key, place] = me
                return True
        return False

    def _send(self, me: _Caller) -> R:
        if not self._waiting:
            return self._call(me.key, [me.item])[0]
        others = [other for other in list(self._waiting) if other.key == me.key and not other.taken_by]
        me.batch = others[: self._fit([me.item] + [other.item for other in others]) - 1]
        me.batch = [other for other in me.batch if other.take(me)]
        for other in me.batch:
            self._waiting.pop(other, None)
        own, *results = self._call(me.key, [me.item] + [other.item for other in me.batch])
        for other, result in zip(me.batch, results, strict=True):
            other.answer = result
        return own

    def _on_return(self, me: _Caller, error: BaseException | None) -> None:
        if me.wakeup is not None and me.answer is _UNANSWERED:
            me.take(_ITSELF)
            self._waiting.pop(me, None)
        for other in me.batch:
            if other.answer is _UNANSWERED and other.taken_by and other.taken_by[0] is me:
                self._waiting.pop(other, None)
                other.answer = self._shared_error(error)
            other.wake()
        me.returned = True
        me.batch = ()
        self._release_place(me)

    def _release_place(self, me: _Caller) -> None:
        for place in self._width:
            if self.senders.get((me.key, place)) is me:
                # Give the place to a waiting caller, so that those just answered join its next batch.
                while self._waiting and (other := self._next_waiting(me.key)):
                    self.senders[me.key, place] = other
                    other.wake()
                    if not other.taken_by:
                        return
                self.senders.pop((me.key, place), None)
        # One may have begun to wait just now, or an interrupt may have cost the new sender its wake-up.
        if self._waiting and me.answer is _UNANSWERED and (other := self._next_waiting(me.key)):
            other.wake()

    def _next_waiting(self, key: K) -> _Caller | None:
        for other in list(self._waiting):
            if other.key == key and not other.taken_by:
                return other
        return None
