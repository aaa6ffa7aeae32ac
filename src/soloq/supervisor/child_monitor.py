"""A thread in each worker process that talks to the supervisor, even while the event loop is blocked."""

from __future__ import annotations

import asyncio
import io
import logging
import os
import select
import threading
from contextlib import suppress
from time import monotonic

import msgspec

from soloq.metrics import Timings
from soloq.supervisor import protocol, stuck
from soloq.supervisor.lifeline import kill_group
from soloq.supervisor.protocol import REPORT_EVERY, STOP_GRACE, Config, Report
from soloq.worker.engine import Engine
from soloq.worker.execution.attempt import Attempt, Stop
from soloq.worker.execution.failure_log import log_fields
from soloq.worker.worker import Worker

log = logging.getLogger("soloq.worker")

_METRICS_EVERY = 1.0
_FLUSH_TIMEOUT = 1.0


def _log_stuck(attempt: Attempt, consequence: str) -> None:
    text = f"{stuck.complaint(attempt)}, so its process {consequence}\n{stuck.stack_of(attempt)}"
    log.error("%s", text.rstrip(), extra=log_fields(attempt))


class ChildMonitor(threading.Thread):
    """Follows the supervisor's orders, reports to it, and kills the process if a handler is stuck."""

    def __init__(self, orders: io.FileIO, reports: int, config: Config) -> None:
        super().__init__(name="soloq-child-monitor", daemon=True)
        self._orders = orders
        self._reports = open(reports, "wb")  # noqa: SIM115
        self._sending = threading.Lock()
        self._config = config
        self._worker: Worker | None = None
        self._timings: Timings | None = None
        self._metrics_at = 0.0
        self._loop_answered = True
        self._blocked_for = 0.0
        self._complained_of: set[Attempt] = set()
        self.stop_at: float | None = None

    def attach(self, worker: Worker) -> None:
        if self._config.metrics:
            self._timings = Timings()
            worker.observers.append(self._timings.observe)
        self._worker = worker

    def send(self, report: Report) -> None:
        with self._sending, suppress(BrokenPipeError):
            self._reports.write(protocol.line_of(report))
            self._reports.flush()

    def report(self, *, last: bool = False) -> None:
        made_at = monotonic()
        running = [attempt for attempt in self._held() if not attempt.ended]
        alive = protocol.Alive(
            made_at,
            renewed_at=min((attempt.renewed_at for attempt in running if attempt.is_exclusive), default=None),
            oldest_claim=min((attempt.claim.local_time for attempt in running), default=None),
        )
        if engine := self._engine():
            alive.is_spent = engine.exchanger.is_spent
        if self._timings is not None and (last or monotonic() >= self._metrics_at):
            self._metrics_at = monotonic() + _METRICS_EVERY
            alive.metrics = self._timings.snapshot()
        self.send(alive)

    def _engine(self) -> Engine | None:
        return self._worker.engine if self._worker else None

    def _held(self) -> list[Attempt]:
        engine = self._engine()
        return list(engine.exchanger.held) if engine else []

    def run(self) -> None:
        try:
            orders = select.poll()
            orders.register(self._orders, select.POLLIN)
            while True:
                if orders.poll(REPORT_EVERY * 1000):
                    if not (line := self._orders.readline()):
                        return
                    self._handle_orders(msgspec.json.decode(line, type=protocol.Order))
                self.report()
                if engine := self._engine():
                    self._check_engine(engine)
        except BaseException:
            log.critical("the worker process ends after an internal error", exc_info=True)
        finally:
            kill_group(os.getpid())

    def _handle_orders(self, order: protocol.Order) -> None:
        if self._worker is None:
            # The app is still being imported, so nothing is held.
            kill_group(os.getpid())
        elif isinstance(order, protocol.Renewed):
            for attempt in self._held():
                if attempt.stop is not Stop.LOST:
                    attempt.lease_renewed(order.sent_at)
        elif order == "quiet":
            self._worker.quiet()
        else:
            self.stop()
            if order == "hurry":
                self.stop_at = monotonic()
                self._worker.stop()

    def stop(self) -> None:
        """Only the first call counts: a service manager may signal both this process and its supervisor."""
        if self.stop_at is None and self._worker is not None:
            self.stop_at = monotonic() + self._config.shutdown_timeout
            self._worker.stop()

    def _check_engine(self, engine: Engine) -> None:
        held = list(engine.exchanger.held)
        self._end_before_the_leases_do(engine, held)
        blocker = self._blocker(engine, held)
        # Behind a blocked event loop the others cannot stop, or be seen to have stopped.
        suspects = held if blocker is None else [blocker]
        overdue = stuck.overdue(suspects, self._config.kill_after)
        if blocker is None and (hooked := stuck.long_ended(held, self._config.kill_after)):
            overdue += set(hooked) - engine.exchanger.finished()
        for attempt in set(overdue) - self._complained_of:
            self._complained_of.add(attempt)
            _log_stuck(attempt, "is drained and killed")
            self.stop()
        if self._blocked_for > stuck.hung_after(self._config) and all(a.ended for a in held):
            log.error("something other than a task blocks the event loop, so the process is killed")
            self._give_up(engine, [])
        if self.stop_at is None:
            return
        self.send(protocol.Leaving(self.stop_at + STOP_GRACE - monotonic()))
        if monotonic() >= self.stop_at:
            for attempt in held:
                attempt.tell_to_stop(Stop.SHUTDOWN)
        is_drained = len(overdue) == len(held) and not engine.hooks_running
        if held and (is_drained or monotonic() >= self.stop_at + STOP_GRACE):
            self._give_up(engine, stuck.overdue(suspects, 0))

    def _end_before_the_leases_do(self, engine: Engine, held: list[Attempt]) -> None:
        limit = monotonic() - engine.config.lease.stop_grace
        for attempt in held:
            if not attempt.ended and (attempt.cut_off_at or float("inf")) <= limit:
                _log_stuck(attempt, "is killed before the lease ends")
                self._give_up(engine, [])

    def _blocker(self, engine: Engine, held: list[Attempt]) -> Attempt | None:
        """The attempt that has blocked the event loop since the last check, if any."""
        if self._loop_answered:
            self._loop_answered, self._blocked_for = False, 0
            with suppress(RuntimeError):
                engine.loop.call_soon_threadsafe(setattr, self, "_loop_answered", True)
            return None
        self._blocked_for += REPORT_EVERY
        job = asyncio.current_task(engine.loop)
        return next((attempt for attempt in held if job is not None and attempt.job is job), None)

    def _give_up(self, engine: Engine, charged: list[Attempt]) -> None:
        finished, unsettled = engine.exchanger.finished(), []
        for attempt in list(engine.exchanger.held):
            if attempt in finished or attempt.outcome is not None:
                unsettled.append(stuck.as_ended(attempt))
            elif attempt in charged:
                unsettled.append(stuck.as_stopped(engine.app, attempt))
            else:
                unsettled.append(stuck.as_put_back(attempt))
        self.report(last=True)
        self.send(protocol.Handover.of(unsettled))
        # Only with every handler overdue or ended: one that ran on would outlive its place in the handover.
        if charged and all(each.ended or each in charged for each in list(engine.exchanger.held)):
            for reporter in engine.app.error_reporters:
                reporter.flush(_FLUSH_TIMEOUT)
        kill_group(os.getpid())
