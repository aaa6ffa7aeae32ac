"""Send outbox rows to Redis, in order. Producers and relays both do it this way."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from soloq.errors import OutcomeUnknownError, StoreError, StoreFullError, StoreUnavailableError
from soloq.features.outbox import store as redis
from soloq.features.outbox.table import FAILURES_TO_SET_ASIDE, MAX_ROWS, Row, Table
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


class _Loaded(NamedTuple):
    row: Row
    entry: redis.Entry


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
        """By token, for the rows that are now in Redis."""

    def send(self, rows: Sequence[Sequence[Any]]) -> None:
        """Takes up to MAX_ROWS pairs of token and order key. Those that are gone or sent are skipped."""
        tokens, keys = [token for token, _ in rows], {key for _, key in rows if key}
        for _ in range(_MOST_READS):
            self._read_at = redis.redis_time(self._store)
            unsent = self._table.unsent(tokens, keys, time.time())
            try:
                for batch in self._batches(unsent):
                    self._send_or_isolate(batch)
            except redis.StaleReadError:
                continue
            return
        raise StoreUnavailableError("outbox rows keep expiring on their way to Redis. Check both clocks.")

    def remove(self, tokens: Collection[str]) -> None:
        """Finish with rows that are marked as sent."""
        self._run(fail_fast(self._store, redis.expire_markers(self._store, self._queue, list(tokens))))
        self._table.delete(tokens)

    def _batches(self, rows: Sequence[Row]) -> Iterator[list[_Loaded]]:
        batch: list[_Loaded] = []
        size = 0
        for row in rows:
            if (data := self._table.entry(row.token) if row.entry is None else row.entry) is None:
                continue
            try:
                entry = redis.decode_entry(data)
            except (msgspec.DecodeError, TypeError, UnicodeDecodeError) as error:
                failures = max(row.failures + 1, FAILURES_TO_SET_ASIDE)
                self._failed(row, failures, f"the entry cannot be read: {error}")
                continue
            if batch and (size + len(data) > _BATCH_BYTES or len(batch) == MAX_ROWS):
                yield batch
                batch, size = [], 0
            batch.append(_Loaded(row, entry))
            size += len(data)
        yield batch

    def _send_or_isolate(self, batch: Sequence[_Loaded]) -> None:
        if not (batch := [each for each in batch if each.row.order_key not in self._held_keys]):
            return
        try:
            conflicts = self._run(self._request(batch))
        except (StoreUnavailableError, OutcomeUnknownError):
            raise
        except StoreError as error:
            # If Redis also refuses a call with no rows, no row is to blame, and this raises.
            self._run(self._request([]))
            if len(batch) > 1:
                self._send_or_isolate(batch[: len(batch) // 2])
                self._send_or_isolate(batch[len(batch) // 2 :])
            else:
                # A task that is too large for the free memory keeps its place until there is room.
                row = batch[0].row
                self._failed(row, 1 if isinstance(error, StoreFullError) else row.failures + 1, str(error))
            return
        tokens = [each.row.token for each in batch]
        self.outcomes.update(zip(tokens, conflicts, strict=True))
        self._table.mark_sent(tokens)

    def _request(self, batch: Sequence[_Loaded]) -> Operation[list[EnqueueConflict | None]]:
        now = time.time()
        rows = [(row.token, entry.params_after(now - (row.committed_at or now))) for row, entry in batch]
        messages = [entry.message for _, entry in batch]
        request = redis.send(self._store, self._queue, rows, messages, self._read_at)
        # A large task may need all of redis_timeout to arrive.
        return request if sum(map(len, messages)) > _BATCH_BYTES else fail_fast(self._store, request)

    def _failed(self, row: Row, failures: int, reason: str) -> None:
        retry_at = time.time() + min(2 ** min(failures, 10), _LONGEST_BACKOFF)
        if row.order_key and failures < FAILURES_TO_SET_ASIDE:
            self._held_keys.add(row.order_key)
            # Otherwise the rows behind it would fill every read of the relay.
            self._table.postpone(row.order_key, retry_at)
        self._table.mark_failed(row.token, failures, reason, retry_at)
        log.error(
            "outbox row %s for queue %r was not sent. It stays in table %s and will be tried again: %s",
            row.token,
            self._queue,
            self._table.name,
            reason,
        )
