"""Send outbox rows to Redis, in order. Producers and relays both do it this way."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from soloq.errors import OutcomeUnknownError, StoreFullError, StoreUnavailableError
from soloq.features.outbox import store as redis
from soloq.features.outbox.table import FAILURES_TO_SET_ASIDE, MAX_ROWS, NewRow, Row, Table, chunks
from soloq.model import validation
from soloq.store.connection.operation import Operation
from soloq.store.operations.enqueue import EnqueueConflict
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.store import Store

log = logging.getLogger("soloq.outbox")

Run: TypeAlias = Callable[[Operation[Any]], Any]
"""Runs an operation to its end. For an async session it yields to the event loop."""

_BATCH_BYTES = 256 * 1024
_LONGEST_BACKOFF = 60
_MOST_READS = 3
# A commit sends at most this many rows that others left. The rest, and its own behind them, is for a relay.
_MOST_EARLIER_ROWS = 2 * MAX_ROWS


class _Loaded(NamedTuple):
    row: Row
    params: dict[str, Any]
    message: bytes


class Sender:
    """Sends rows of one queue. An outage of Redis or of the database is raised, and leaves them unsent.

    Every sender first sends the earlier unsent rows of the same key. Markers make that harmless, so a key
    keeps its order whichever sender is first.
    """

    def __init__(self, store: Store, run: Run, table: Table, queue: str) -> None:
        self._store = store
        self._run = run
        self._table = table
        self._queue = queue
        self._read_at = 0.0
        self._held_keys: set[str] = set()
        """Keys whose later rows wait behind one that failed."""
        self.outcomes: dict[str, EnqueueConflict | None] = {}
        """By token, for the rows that are now in Redis. The caller marks them as sent."""

    def send_own(self, rows: Sequence[NewRow]) -> None:
        """For the producer, after its commit. A row with no commit time may have been rolled back."""
        if (since := rows[0].committed_at) and not any(row.order_key for row in rows):
            # Nobody could send them before the commit, so there is no need to read them back.
            known = [Row(row.token, None, row.committed_at, 0, row.entry) for row in rows]
            if self._send_rows(known, read_at=since):
                return
        seen: set[str] = set()
        for chunk in chunks(rows):
            keys = {row.order_key for row in chunk if row.order_key} - seen
            seen |= keys
            if not self.send([row.token for row in chunk], keys, len(rows) + _MOST_EARLIER_ROWS):
                return

    def send(self, tokens: Sequence[str], keys: Collection[str] = (), limit: int = MAX_ROWS + 1) -> bool:
        """Send up to MAX_ROWS rows, and all of these keys. Returns False if `limit` left some out."""
        if not (tokens := [token for token in tokens if token not in self.outcomes]):
            return True
        for _ in range(_MOST_READS):
            now = time.time()
            if self._send_rows(rows := self._table.unsent(tokens, keys, now, limit), read_at=now):
                return len(rows) < limit
        raise StoreUnavailableError("outbox rows keep expiring on their way to Redis. Check both clocks.")

    def remove(self, tokens: Sequence[str]) -> None:
        """Finish with rows that Redis has."""
        for chunk in chunks(tokens):
            self._table.mark_sent(chunk, durably=True)
            self._run(fail_fast(self._store, redis.expire_markers(self._store, self._queue, chunk)))
            self._table.delete(chunk)

    def _send_rows(self, rows: Sequence[Row], read_at: float) -> bool:
        """Returns False if they must be read again."""
        self._read_at = read_at
        try:
            for batch in self._batches([row for row in rows if row.token not in self.outcomes]):
                self._send_or_isolate(batch)
        except redis.StaleReadError:
            return False
        return True

    def _batches(self, rows: Sequence[Row]) -> Iterator[list[_Loaded]]:
        batch: list[_Loaded] = []
        size = 0
        for row in rows:
            if (data := self._table.entry(row.token) if row.entry is None else row.entry) is None:
                continue
            try:
                validation.queue_name(self._queue, stored=True)
                entry = redis.decode_entry(data)
                params = entry.params_after(time.time() - row.committed_at if row.committed_at else 0)
            except Exception as error:
                self._failed(row, f"the row cannot be read: {error}", for_good=True)
                continue
            if batch and (size + len(data) > _BATCH_BYTES or len(batch) == MAX_ROWS):
                yield batch
                batch, size = [], 0
            batch.append(_Loaded(row, params, entry.message))
            size += len(data)
        yield batch

    def _send_or_isolate(self, batch: Sequence[_Loaded]) -> None:
        if not (batch := [each for each in batch if each.row.order_key not in self._held_keys]):
            return
        try:
            conflicts = self._call(batch)
        except redis.StaleReadError:
            raise
        except Exception as error:
            is_silence = isinstance(error, StoreUnavailableError | OutcomeUnknownError)
            # Redis hangs up on a request that is too large for it. A large row is alone in its batch.
            if is_silence and (size := len(batch[0].message)) <= _BATCH_BYTES:
                raise
            # If Redis also refuses a call with no rows, no row is to blame, and this raises.
            self._call([])
            if len(batch) > 1:
                self._send_or_isolate(batch[: len(batch) // 2])
                self._send_or_isolate(batch[len(batch) // 2 :])
            elif is_silence:
                reason = f"Redis answers other calls, but not this one of {size:,} bytes"
                self._failed(batch[0].row, f"{reason}. Check its proto-max-bulk-len. {error}")
            else:
                # A task that is too large for the free memory keeps its place until there is room.
                self._failed(batch[0].row, str(error), keeps_place=isinstance(error, StoreFullError))
            return
        for (row, params, _), conflict in zip(batch, conflicts, strict=True):
            self.outcomes[row.token] = conflict
            if conflict and conflict.is_refusal and "signal" in params:
                message = "Signal %r is dropped: run %r has a full journal, or has ended."
                log.error(message, params["signal"][0], conflict.id)

    def _call(self, batch: Sequence[_Loaded]) -> Any:
        rows, messages = [(each.row.token, each.params) for each in batch], [each.message for each in batch]
        request = redis.send(self._store, self._queue, rows, messages, self._read_at)
        if sum(map(len, messages)) > _BATCH_BYTES:
            # A large task may need all of redis_timeout to arrive.
            return self._run(fail_fast(self._store, request, self._store.link.timeout))
        return self._run(fail_fast(self._store, request))

    def _failed(self, row: Row, reason: str, *, for_good: bool = False, keeps_place: bool = False) -> None:
        failures = row.failures + 1 if isinstance(row.failures, int) and not keeps_place else 1
        failures = min(max(failures, FAILURES_TO_SET_ASIDE if for_good else 1), 10**9)
        if row.order_key and failures < FAILURES_TO_SET_ASIDE:
            self._held_keys.add(row.order_key)
        retry_at = time.time() + min(2 ** min(failures, 10), _LONGEST_BACKOFF)
        self._table.mark_failed(row.token, failures, reason, retry_at)
        log.error(
            "outbox row %s for queue %r was not sent. It stays in table %s and will be tried again: %s",
            row.token,
            self._queue,
            self._table.name,
            reason,
        )
