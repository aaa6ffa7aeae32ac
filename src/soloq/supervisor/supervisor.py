"""Keep worker processes running until told to stop."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from soloq.errors import SoloqError, StoreError, StoreUnavailableError, UsageError
from soloq.metrics import Snapshot, merge
from soloq.supervisor import protocol
from soloq.supervisor.lease_takeover import LeaseTakeover
from soloq.supervisor.process import Process
from soloq.supervisor.protocol import STOP_GRACE, Config
from soloq.supervisor.stand_in import StandIn
from soloq.worker.background import Health

if TYPE_CHECKING:
    from soloq.store.store import Store

log = logging.getLogger("soloq.worker")

_ERRORS = {"usage": UsageError, "store": StoreError, "unreachable": StoreUnavailableError, "app": SoloqError}
_PAUSES = (0, 0.25, 0.5, 1, 2, 5)
# A process that lived this long resets the restart back-off.
_STEADY_AFTER = 10.0
_SETTLE_TRIES = 3
# Wrappers such as timeout(1) deliver one signal twice.
_SAME_SIGNAL_WITHIN = 0.2


class Supervisor:
    """It never imports the app, so a process that it starts shares nothing with the one before."""

    def __init__(self, config: Config, processes: int, *, reloads: bool = False) -> None:
        self._config = config
        self._count = processes
        self._health = Health()
        self._stores: dict[tuple[str, str, float], Store] = {}
        self._winding_down = asyncio.Event()
        self._closed = asyncio.Event()
        self._reloads = reloads
        self._source_changed = asyncio.Event()
        """Each reload sets it and makes a new one. Winding down sets it too, to end any wait for a change."""
        self._closed_at = 0.0
        self._has_served = False
        self._failure: BaseException | None = None
        self._past_metrics = merge([])
        self._stand_in = StandIn(config.control_id, lambda: self.status, self._obey)
        self.processes: dict[int, Process] = {}
        self.status = "active"
        """Asynq's word for it: active, stopped (quiet) or closed (shutting down)."""

    async def run(self) -> None:
        """In the main thread. Raises why the app cannot be served, if its first start fails."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        actions = {signal.SIGTERM: self.stop, signal.SIGINT: self.stop, signal.SIGTSTP: self.quiet}
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            actions[signal.SIGHUP] = self._stop_once
        for number in actions:
            signal.signal(number, lambda given, _: loop.call_soon_threadsafe(actions[signal.Signals(given)]))
        try:
            await asyncio.gather(*[self._keep_one_running() for _ in range(self._count)])
            if not self._config.burst:
                await self._closed.wait()
        finally:
            # One more signal on the way out must not change the exit status.
            for number in actions:
                signal.signal(number, signal.SIG_IGN)
            loop.remove_signal_handler(signal.SIGCHLD)
            await self._stand_in.close()
        if self._failure is not None:
            raise self._failure

    def quiet(self) -> None:
        if self.status == "active":
            log.info("taking no more tasks; send TERM or INT to stop")
            self.status = "stopped"
            self._winding_down.set()
            self._source_changed.set()
            for process in self.processes.values():
                process.tell("quiet")

    def stop(self) -> None:
        """A second call ends the wait for running tasks."""
        again = self.status == "closed"
        if again and monotonic() - self._closed_at < _SAME_SIGNAL_WITHIN:
            return
        self._closed_at = monotonic()
        if self._failure is None:
            log.info(
                "stopping running tasks now" if again else "stopping; signal again to stop running tasks"
            )
        self.status = "closed"
        self._winding_down.set()
        self._source_changed.set()
        self._closed.set()
        for process in self.processes.values():
            process.tell("hurry" if again else "stop")
            process.expect_exit_in(STOP_GRACE + (0 if again else self._config.shutdown_timeout))

    def reload(self) -> None:
        """Replace each process once it has finished its tasks, or has put them back."""
        if self.status == "active":
            self._source_changed.set()
            self._source_changed = asyncio.Event()
            for process in self.processes.values():
                process.tell("stop")
                process.expect_exit_in(STOP_GRACE + self._config.shutdown_timeout)

    def _stop_once(self) -> None:
        if self.status != "closed":
            self.stop()

    def _obey(self, order: str) -> None:
        (self.quiet if order == "quiet" else self._stop_once)()

    def store_of(self, loaded: protocol.Loaded) -> Store:
        from soloq.store.store import Store

        place = loaded.url, loaded.prefix, loaded.timeout
        if place not in self._stores:
            self._stores[place] = Store(loaded.url, prefix=loaded.prefix, redis_timeout=loaded.timeout)
        return self._stores[place]

    def metrics(self) -> Snapshot:
        """Processes that have ended still count, so that no counter falls."""
        return merge([self._past_metrics, *(p.metrics for p in self.processes.values() if p.metrics)])

    async def _keep_one_running(self) -> None:
        failures = 0
        while self.status == "active":
            started_at, served, source_changed = monotonic(), False, self._source_changed
            try:
                process, held = await self._run_one()
                outcome, served = process.outcome or self._unplanned_end(process, held), process.served
            except OSError as error:
                outcome = protocol.Failed("app", f"a worker process could not be started: {error}")
            if isinstance(outcome, protocol.Done) and outcome.for_good:
                return
            if self._reloads and self.status == "active" and isinstance(outcome, protocol.Failed):
                if source_changed.is_set():
                    continue  # A reload kills a process that is still importing the app.
                if not served and outcome.kind in ("app", "usage"):
                    log.error("%s\nAnother process starts when a file changes.", outcome.text)
                    await source_changed.wait()
                    continue
            if not isinstance(outcome, protocol.Failed) or monotonic() - started_at > _STEADY_AFTER:
                failures = 0
            if isinstance(outcome, protocol.Failed):
                pause = _PAUSES[min(failures, len(_PAUSES) - 1)]
                failures += 1
                self._on_failure(outcome, pause, served=served)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._winding_down.wait(), pause)

    def _unplanned_end(self, process: Process, held: int) -> protocol.Failed | None:
        if process.handover is not None:
            log.warning("worker process %d was killed; tasks put back or settled: %d", process.pid, held)
        elif held or self.status == "active":
            tasks = f"; tasks to be recovered: {held}" if held else ""
            return protocol.Failed("app", f"worker process {process.pid} {process.fate}{tasks}")
        return None

    def _on_failure(self, failed: protocol.Failed, pause: float, *, served: bool) -> None:
        if self._config.burst:
            # A caller waits for it to exit, so it is restarted only after a crash while it was working.
            hopeless = failed.kind != "app" or not served
        else:
            hopeless = failed.kind != "unreachable" and not self._has_served
        if self._failure is not None:
            return
        if self.status != "active":
            log.error("%s", failed.text)
        elif hopeless:
            self._failure = _ERRORS[failed.kind](failed.text)
            self.stop()
        else:
            log.error("%s\nAnother process starts %s.", failed.text, f"in {pause:g} s" if pause else "now")

    async def _run_one(self) -> tuple[Process, int]:
        """Returns it once it has ended, with the number of tasks that it left behind."""
        takeover: LeaseTakeover | None = None
        watching: asyncio.Task[None] | None = None

        def on_report(report: protocol.Report) -> None:
            nonlocal takeover, watching
            if isinstance(report, protocol.Ordered):
                self._obey(report.order)
            elif isinstance(report, protocol.Serving):
                assert process.loaded is not None
                self._has_served = True
                self._stand_in.end()
                get_store = partial(self.store_of, process.loaded)
                takeover = LeaseTakeover(process, get_store, self._health, self._config)
                watching = asyncio.create_task(takeover.watch())

        process = Process(self._config, on_report)
        self.processes[process.pid] = process
        process.tell(self._config)
        await process.ended
        del self.processes[process.pid]
        if process.metrics is not None:
            self._past_metrics = merge([self._past_metrics, process.metrics])
        if takeover is None or watching is None:
            return process, 0
        watching.cancel()
        goes_on = self.status != "closed" and not self._config.burst
        if goes_on and process.loaded and not any(other.served for other in self.processes.values()):
            self._stand_in.begin(self.store_of(process.loaded), process.loaded.queues)
        for _ in range(0 if isinstance(process.outcome, protocol.Done) else _SETTLE_TRIES):
            try:
                return process, await takeover.held_tasks().settle()
            except StoreError as error:
                log.warning(
                    "the tasks of process %d will be recovered when their leases expire: %s",
                    process.pid,
                    error,
                )
                if self.status == "closed":
                    break
        return process, 0

    def _reap(self) -> None:
        """Also collects the orphans that a container's first process inherits."""
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = found
                if pid in self.processes:
                    self.processes[pid].on_status(status)
