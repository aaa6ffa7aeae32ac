"""The tasks of a worker process that cannot speak for itself: find them in Redis, renew or settle them."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from msgspec.structs import replace

from soloq.app.app import App
from soloq.store.attempt_outcome import AttemptOutcome, UnsettledAttempt
from soloq.store.connection.operation import Operation
from soloq.store.operations import leases, maintenance
from soloq.store.operations.exchange import settle_all
from soloq.store.operations.leases import Lease
from soloq.store.store import Store
from soloq.supervisor import stuck
from soloq.supervisor.process import Process
from soloq.supervisor.protocol import Config
from soloq.worker.claiming.queues import Queues
from soloq.worker.execution.attempt import Attempt, Claim, Stop, WorkerContext
from soloq.worker.execution.outcomes import process_name

# These may archive the task. A worker carries them out, since only it can tell the app's hooks.
_FOR_A_WORKER = ("archive", "cancel", "unreadable")


class HeldTasks:
    def __init__(self, process: Process, store: Store, config: Config) -> None:
        assert process.loaded is not None
        self._process = process
        self._store = store
        self._config = config
        self._queues = Queues(process.loaded.queues, strict=False)
        self._worker_context = WorkerContext(0, lambda _: None)
        self._sees_all = True
        """Whether every shard answered the last check."""
        self.attempts: dict[Lease, Attempt] = {}
        """What the silent process holds, rebuilt from the store."""

    def _queue_names(self) -> Operation[list[str]]:
        if self._queues.has_wildcards:
            self._queues.match((yield from maintenance.queue_names(self._store)))
        return list(self._queues.by_name)

    def _busy_queues(self, *, patient: bool) -> Operation[list[str]]:
        names = yield from self._queue_names()
        busy, self._sees_all = yield from leases.with_leases(self._store, names, patient=patient)
        return busy

    async def renew(self, on_renewed: Callable[[float, bool], None]) -> None:
        """If all were renewed, `on_renewed` gets when the request was sent, and whether any is exclusive."""
        store, process, sent_at = self._store, self._process, monotonic()
        names = await store.arun(self._queue_names())
        found, self._sees_all = await leases.renew_by_owner(store, names, process.worker_id)
        now = monotonic()
        if self._sees_all:
            on_renewed(sent_at, any(state.length > self._config.lease for state in found.values()))
        attempts = {lease: attempt for lease, attempt in self.attempts.items() if lease in found}
        new = [lease for lease in found if lease not in attempts]
        # Ages come from Redis's clock, which may have stepped.
        earliest = process.last_alive.oldest_claim or process.last_alive.made_at
        for lease, message in zip(new, await store.arun(leases.messages_of(store, new)), strict=True):
            began = min(max(now - found[lease].age, earliest), now)
            claim = Claim(self._worker_context, lease.queue, found[lease].claimed_at, began)
            attempts[lease] = Attempt(claim, lease.raw_id, lease.token, message or b"", None)
        for lease, state in found.items():
            if state.cancelled:
                attempts[lease].tell_to_stop(Stop.CANCEL)
        self.attempts = attempts

    def reason_to_kill(self, silent_for: float) -> str | None:
        """After a renewal, while the process is still silent."""
        if overdue := stuck.overdue(self.attempts.values(), self._config.kill_after):
            return f"{', and '.join(map(stuck.complaint, overdue))}, so its unresponsive process is killed"
        if self._sees_all and not self.attempts and silent_for > stuck.hung_after(self._config):
            return f"worker process {self._process.pid} holds no task and is hung, so it is killed"
        return None

    async def settle(self) -> int:
        """Once the process is dead. Safe to repeat. Returns how many tasks it held."""
        return await self._store.arun(self._settle_everywhere())

    def _settle_everywhere(self) -> Operation[int]:
        held = yield from self._settle((yield from self._busy_queues(patient=False)))
        # After a crash, a lease that runs out comes to the same. A handover is worth waiting for.
        if not self._sees_all and self._process.handover is not None:
            held += yield from self._settle((yield from self._busy_queues(patient=True)))
        return held

    def _settle(self, queues: list[str]) -> Operation[int]:
        process, store, handover = self._process, self._store, self._process.handover
        outcomes: dict[str, dict[bytes, AttemptOutcome]] = {}
        direct: dict[str, list[UnsettledAttempt]] = {}
        for each in [] if handover is None else (yield from self._unsettled(handover, queues)):
            if each.outcome is not None and each.outcome.kind in _FOR_A_WORKER:
                # A verdict cannot hold a workflow's last records. They only spare a rerun one more failure.
                outcomes.setdefault(each.queue, {})[each.raw_id] = replace(each.outcome, run=None)
            else:
                direct.setdefault(each.queue, []).append(each)
        held = sum(map(len, direct.values()))
        for queue, finished in direct.items():
            yield from settle_all(store, queue, process.worker_id, finished)
        cause, name = f"soloq: the task's worker process {process.fate}", process_name(process.pid)
        for queue in queues:
            ended = yield from leases.by_owner(
                store,
                queue,
                process.worker_id,
                ends=True,
                cause=cause,
                name=name,
                outcomes=outcomes.get(queue),
            )
            held += len(ended)
        return held

    def _unsettled(
        self, handover: list[UnsettledAttempt], queues: list[str]
    ) -> Operation[list[UnsettledAttempt]]:
        # The app's own retry_delay is out of reach here, so Asynq's back-off stands in.
        charged = [stuck.as_stopped(App(), a) for a in stuck.overdue(self.attempts.values(), 0)]
        known = {Lease(each.queue, each.raw_id, each.token): each for each in [*charged, *handover]}
        held: list[Lease] = []
        for queue in queues:
            held += yield from leases.by_owner(self._store, queue, self._process.worker_id, ends=False)
        return [known.get(lease) or UnsettledAttempt(*lease, AttemptOutcome("requeue")) for lease in held]
