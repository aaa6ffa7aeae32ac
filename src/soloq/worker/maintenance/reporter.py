"""Stores running attempts' progress and results, and the heartbeat, even while the event loop is blocked."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from time import monotonic, sleep

from soloq.errors import StoreError
from soloq.store.connection.operation import Operation, T
from soloq.store.constants import MAX_BATCH
from soloq.store.operations import leases
from soloq.store.operations.fail_fast import fail_fast
from soloq.store.operations.heartbeat import Running
from soloq.store.store import Store
from soloq.worker.background import Health
from soloq.worker.execution.attempt import Attempt

_BEAT_EVERY = 2.5
_REPORT_SPACING = 0.05
_LARGEST_BATCH = 1024 * 1024


class Reporter:
    """`run` is for a thread of its own. The other methods are safe from any thread."""

    def __init__(
        self,
        store: Store,
        worker_id: str,
        held: Collection[Attempt],
        health: Health,
        beat: Callable[[list[Running]], Operation[None]],
    ) -> None:
        self._store = store
        self._worker_id = worker_id
        self._held = held
        self._health = health
        self._beat = beat
        self._woken = threading.Event()
        self._closing = False
        self._beat_at = monotonic() + _BEAT_EVERY
        self._unsaved: set[Attempt] = set()

    def beat_soon(self) -> None:
        self._beat_at = 0
        self._woken.set()

    def report(self, attempt: Attempt) -> None:
        if attempt not in self._unsaved:
            self._unsaved.add(attempt)
            self._woken.set()

    def close(self) -> None:
        self._closing = True
        self._woken.set()

    def run(self) -> None:
        """Until closed."""
        while not self._closing:
            self._woken.wait(max(self._beat_at - monotonic(), 0))
            self._woken.clear()
            self._beat_if_due()
            if self._unsaved and not self._closing:
                self._save_reports()
                sleep(_REPORT_SPACING)

    def _run(self, operation: Operation[T]) -> T:
        return self._store.run(fail_fast(self._store, operation))

    def _beat_if_due(self) -> None:
        if self._closing or monotonic() < self._beat_at:
            return
        self._beat_at = monotonic() + _BEAT_EVERY
        running = [
            Running(a.raw_id, a.message, a.queue, a.claim.store_time, a.deadline.timestamp())
            for a in list(self._held)
            if a.route is not None and not a.ended
        ]
        try:
            self._run(self._beat(running))
        except StoreError as error:
            self._health.failed(error)
        else:
            self._health.answered()

    def _save_reports(self) -> None:
        by_queue: dict[str, list[Attempt]] = {}
        for attempt in list(self._unsaved):
            if attempt.ended:
                self._unsaved.discard(attempt)
            else:
                by_queue.setdefault(attempt.queue, []).append(attempt)
        for queues in self._store.run(leases.by_server(self._store, by_queue)):
            for batch in self._batches([attempt for queue in queues for attempt in by_queue[queue]]):
                try:
                    self._run(leases.report(self._store, self._worker_id, list(batch.values())))
                except StoreError as error:
                    self._health.failed(error)
                    # They are tried again at the next beat.
                    self._unsaved.update(batch)
                    break
                for attempt, report in batch.items():
                    attempt.saved_result = attempt.saved_result if report.result is None else report.result
                self._beat_if_due()

    def _batches(self, attempts: list[Attempt]) -> Iterator[dict[Attempt, leases.Report]]:
        batch: dict[Attempt, leases.Report] = {}
        size = 0
        for attempt in attempts:
            if batch and (size > _LARGEST_BATCH or len(batch) == MAX_BATCH):
                yield batch
                batch, size = {}, 0
            self._unsaved.discard(attempt)
            if attempt.ended or self._closing:
                continue
            result = None if attempt.result is attempt.saved_result else attempt.result
            lease = leases.Lease(attempt.queue, attempt.raw_id, attempt.token)
            batch[attempt] = leases.Report(lease, attempt.progress_json, result)
            size += len(result or b"")
        if batch:
            yield batch
