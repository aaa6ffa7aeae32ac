"""Run a workflow's body, and keep it alive between wakes so that a wake need not replay its past."""

from __future__ import annotations

import asyncio
import gc
import logging
import sys
import time
import warnings
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet

import msgspec

from soloq.app.arguments import UnfitPayloadError
from soloq.client.prepare import REPLAY
from soloq.errors import HandlerNotFoundError, RunHeldError, Snooze, UsageError
from soloq.features.workflows import records
from soloq.features.workflows.asking import PAUSE, WRONG_AWAIT, Aborted, Awaiting, never_awaited
from soloq.features.workflows.journal import Journal
from soloq.features.workflows.records import Header, Record
from soloq.features.workflows.replay import Replay, Restarting, is_from_asyncio
from soloq.features.workflows.step import Cancelled

if TYPE_CHECKING:
    from soloq.features.workflows.sending import Sender

_FOR_THREADS = 0.00005
MOST_BODIES = 4_000
MOST_BYTES = 64 * 2**20
"""By `Body.weight`."""
MOST_IN_TEST_KIT = 0
"""Only a replay shows that a body is not deterministic, and a test is the place to learn that."""

_OVERLAP = 16
_EVENTS = records.Signal, records.Done
_BODY_ERRORS = Exception, Cancelled, Aborted, Restarting, BaseExceptionGroup
_unclosable: list[object] = []


class _NoEventLoop:
    """Stands in for the running loop, so that asyncio fails at once and starts nothing on the real one."""

    def is_running(self) -> bool:
        return True

    def get_debug(self) -> bool:
        return False

    is_closed = get_debug

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise REPLAY.get().misuse(WRONG_AWAIT)


_NO_LOOP: Any = _NoEventLoop()


def watch_bodies() -> None:
    """Set up, once for each process, the two things that Python offers no narrower way to do."""
    _silence_replayed_logs()
    _notice_unawaited_helpers()


def _notice_unawaited_helpers() -> None:
    """A helper that is not awaited skips its steps. Python's warning cannot say so: filters may hide it."""
    warn, is_collecting = getattr(warnings, "_warn_unawaited_coroutine", None), [False]
    if warn is None or hasattr(warn, "notices_helpers"):
        return

    def note_collection(phase: str, _: object) -> None:
        is_collecting[0] = phase == "start"

    def on_unawaited(coroutine: Any) -> None:
        # What the garbage collector frees may be any task's.
        if (replay := REPLAY.get()) is None or is_collecting[0]:
            warn(coroutine)
        else:
            replay.dropped.append((f"{coroutine.__qualname__}(...)", id(sys.exception())))

    on_unawaited.notices_helpers = True  # type: ignore[attr-defined]
    gc.callbacks.append(note_collection)
    warnings._warn_unawaited_coroutine = on_unawaited  # type: ignore[attr-defined]


def _silence_replayed_logs() -> None:
    """Give the records of code that has run before a level that no handler lets through."""
    make = logging.getLogRecordFactory()
    if getattr(make, "silences_replays", False):
        return

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if (replay := REPLAY.get()) is not None and replay.is_repeating:
            record.levelno = -1
        return record

    make_record.silences_replays = True  # type: ignore[attr-defined]
    logging.setLogRecordFactory(make_record)


class Body(msgspec.Struct, eq=False):
    """A run's coroutine, with its journal. When `is_over`, it has a `value` or an `error`."""

    replay: Replay
    journal: Journal
    sender: Sender
    start: Callable[[], Coroutine[Any, Any, Any]]
    payload: bytes
    context: Context = msgspec.field(default_factory=copy_context)
    """Its own, since its wakes run in different asyncio tasks."""
    is_over: bool = False
    is_paused: bool = False
    value: Any = None
    error: BaseException | None = None
    weight: int = 0
    has_warned: bool = False
    due: int | None = None
    """When its run wakes in any case."""
    awaited_id: bytes | None = None
    """The id of the one step that it waits for, if that step's worker may resume it."""
    _coroutine: Any = None
    _generators: WeakSet[AsyncGenerator[Any, Any]] | None = None
    _is_finishing: bool = False

    def resume(self) -> bool:
        """Run it until it waits or is over. Returns True if it has only paused, and must be resumed again."""
        self.is_paused = not self.is_over and self.context.run(self._isolated, self._advance)
        return self.is_paused

    def close(self) -> None:
        """`finally` and `with` run now, but the run is not over, so nothing that they do or raise counts."""
        if self._coroutine is not None or self._generators:
            self.context.run(self._isolated, self._unwind)
        self.replay.closing = 1
        self.replay.blame.forget()
        self.replay.started.clear()
        self.replay.members, self.replay.outgoing = (), []

    def _isolated(self, work: Callable[[], Any]) -> Any:
        loop, hooks, token = asyncio._get_running_loop(), sys.get_asyncgen_hooks(), REPLAY.set(self.replay)
        asyncio._set_running_loop(_NO_LOOP)
        sys.set_asyncgen_hooks(self._note_generator, self._finalize_generator)
        self.replay.outer_error = sys.exception()
        try:
            return work()
        finally:
            self.replay.outer_error = None
            sys.set_asyncgen_hooks(*hooks)
            asyncio._set_running_loop(loop)
            REPLAY.reset(token)

    def _advance(self) -> bool:
        replay = self.replay
        while True:
            value: Any = None
            error: BaseException | None = None
            try:
                if self._coroutine is None:
                    self._coroutine = self._begin()
                yielded = self._coroutine.send(None)
                if yielded is not replay and yielded is not PAUSE:
                    replay.misuse(WRONG_AWAIT)
                if replay.abort is None:
                    return yielded is PAUSE
                self._unwind()
            except StopIteration as returned:
                value = returned.value
            except _BODY_ERRORS as raised:
                error = raised
            self._coroutine, traceback = None, None if error is None else error.__traceback__
            if replay.abort is not None:
                error, replay.abort = replay.abort.with_traceback(traceback), None
            elif is_from_asyncio(error):
                error = UsageError(WRONG_AWAIT).with_traceback(traceback)
            if self._is_finishing or isinstance(error, RunHeldError):
                self.is_over, self.value, self.error = True, value, error
                return False
            self._is_finishing, self._coroutine = True, self._finish(value, error)

    def _begin(self) -> Coroutine[Any, Any, Any]:
        try:
            return self.start()
        except (HandlerNotFoundError, UnfitPayloadError) as error:
            if not self.journal.order:
                raise
            raise RunHeldError(
                f"the code no longer reads the run's arguments: {error}", "its arguments no longer decode"
            ) from None

    def _finish(self, value: Any, error: BaseException | None) -> Awaiting:
        """After the body: wait for the steps that it left open, or stop them if it failed."""
        replay, journal = self.replay, self.journal
        started = list(replay.started.values())
        try:
            if replay.dropped:
                replay.check_dropped(None if error is None or isinstance(error, Restarting) else error)
            if error is None or isinstance(error, Restarting):
                if replay.unawaited:
                    raise replay.misuse(never_awaited(repr(next(iter(replay.unawaited.values()))[0])))
                if started:
                    yield from replay.all(started)
        except _BODY_ERRORS as raised:
            error, replay.abort = replay.abort or raised, None
        if replay.matcher.unasked and not isinstance(error, RunHeldError):
            did = (
                "returned"
                if error is None
                else "restarted"
                if isinstance(error, Restarting)
                else f"raised {type(error).__name__}"
            )
            raise replay.matcher.mismatch(
                did, f"{did} ({error})" if isinstance(error, Exception) else ""
            ) from error
        if error is None or isinstance(error, Restarting):
            yield from replay.wait_for_open_steps()
            # A run that was held may have been undone already.
            is_undone = journal.stop and any(entry.undo_entry for entry in journal.order)
            if is_undone or (error is not None and not replay.may_restart):
                error = replay.stop_error()
        if error is None:
            return value
        if not isinstance(error, Restarting | RunHeldError | Snooze):
            yield from replay.stop_steps()
            replay.plan_undos(started)
            replay.add(replay.blame.repeat_for(error, journal))
        raise error

    def _unwind(self) -> None:
        replay, coroutine, self._coroutine = self.replay, self._coroutine, None
        replay.closing = 1
        if coroutine is not None:
            with suppress(BaseException):
                coroutine.throw(Aborted())
                # It catches every error. If it were freed, it would go on inside some other run.
                _unclosable.append(coroutine)
        del coroutine
        for generator in list(self._generators or ()):
            self._finalize_generator(generator)
        replay.closing = 0
        replay.unawaited.clear()
        replay.dropped.clear()

    def _note_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        self._generators = self._generators or WeakSet()
        self._generators.add(generator)

    def _finalize_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        """For an async generator that the body left unfinished. Its `finally` cannot wait for a step."""
        replay, token = self.replay, REPLAY.set(self.replay)
        closing = replay.closing
        replay.closing = 1
        with suppress(BaseException):
            generator.aclose().send(None)
        awaited, replay.closing = replay.closing > 1, closing
        REPLAY.reset(token)
        if awaited:
            replay.misuse(
                f"the async generator {generator.__qualname__} was left early, so its `finally` cannot "  # type: ignore[attr-defined]
                "await a step. Loop over it inside `async with contextlib.aclosing(...)`."
            )

    def chunks_needed(self, header: Header) -> range:
        """The numbers of the older parts of the journal that `catch_up` needs."""
        known = self.journal.header
        is_enough = self._is_current(header) or header.size - known.size <= len(header.tail)
        return range(0) if is_enough else range(known.chunks + 1, header.chunks + 1)

    def _is_current(self, header: Header) -> bool:
        return header.size == self.journal.size and header.stamp == self.sender.stamp

    def catch_up(self, header: Header, chunks: Sequence[bytes]) -> list[Record] | None:
        """The records that others have stored since. None if this body cannot go on from them."""
        journal, known, found = self.journal, self.journal.header, []
        if header.token != journal.token or header.size < journal.size:
            return None
        if not self._is_current(header):
            stored = b"".join((*chunks, header.tail))
            start = len(stored) - (header.size - known.size)
            # A failover can lose records, and others can then take their place.
            overlap = min(start, len(known.tail), _OVERLAP)
            if start < 0 or not known.tail.endswith(stored[start - overlap : start]):
                return None
            parts = []
            for own in self.sender.sent:
                if (at := stored.find(own, start)) < 0:
                    return None
                parts.append(stored[start:at])
                start = at + len(own)
            try:
                found = records.unpack(b"".join((*parts, stored[start:])), header.records - journal.count)
            except msgspec.DecodeError:
                return None
            # What it has decided and not stored, another worker or a cancel may have overtaken.
            is_ahead = self.replay.outgoing or self.is_paused or self.is_over
            if is_ahead and not all(type(record) in _EVENTS for record in found):
                return None
        journal.header, journal.size, journal.count = header, header.size, header.records
        self.sender.stamp, self.sender.sent = header.stamp, []
        return found


class Bodies:
    """A worker's suspended bodies. It is only a cache: a run that is not here is replayed."""

    def __init__(self, *, in_test_kit: bool) -> None:
        self._most = min(MOST_BODIES, MOST_IN_TEST_KIT) if in_test_kit else MOST_BODIES
        self._by_run: OrderedDict[tuple[str, bytes], Body] = OrderedDict()
        self._by_step: dict[bytes, tuple[str, bytes]] = {}
        self.weight = 0
        self._turn = asyncio.Lock()

    async def pause(self) -> None:
        """Between slices of long work, one run at a time. Other tasks need several passes of the loop."""
        async with self._turn:
            # A busy loop frees the interpreter lock too briefly for a thread to take it.
            time.sleep(_FOR_THREADS)
            for _ in range(6):
                await asyncio.sleep(0)

    def take(self, key: tuple[str, bytes]) -> Body | None:
        if (body := self._by_run.pop(key, None)) is not None:
            self.weight -= body.weight
            self._by_step.pop(body.awaited_id or b"", None)
        return body

    def waiting_for(self, step_id: bytes) -> tuple[str, bytes] | None:
        return self._by_step.get(step_id)

    def keep(self, key: tuple[str, bytes], body: Body) -> None:
        if key in self._by_run:
            self._close(key)
        journal = body.journal
        # Roughly, with what the body has made of its arguments and results.
        body.weight = (
            10_000
            + 3 * (len(body.payload) + journal.size)
            + 300 * len(journal.numbered)
            + body.replay.held_bytes
            + 2000 * len(body.replay.blame.raised)
        )
        self._by_run[key] = body
        self.weight += body.weight
        if body.awaited_id:
            self._by_step[body.awaited_id] = key
        # One long run may pass the bound alone, since each of its wakes would need that memory anyway.
        while len(self._by_run) > self._most or (self.weight > MOST_BYTES and len(self._by_run) > 1):
            self._close(next(iter(self._by_run)))

    def _close(self, key: tuple[str, bytes]) -> None:
        if body := self.take(key):
            body.close()

    def close(self) -> None:
        for key in list(self._by_run):
            self._close(key)
