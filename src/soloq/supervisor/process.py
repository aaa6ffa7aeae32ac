"""A worker process, as its supervisor sees it."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec

from soloq.store.attempt_outcome import UnsettledAttempt
from soloq.store.ids import new_id
from soloq.supervisor import protocol
from soloq.supervisor.lifeline import Lifeline, kill_group
from soloq.supervisor.protocol import Config, Order, Report

_decode = msgspec.json.Decoder(Report).decode
# Time for the lifespan and the interpreter to shut down. A stray thread could block that for ever.
_EXIT_GRACE = 2.0
_EXIT_AFTER_DONE = 10.0


class Process:
    """It leads a session of its own, so a terminal's signals reach only the supervisor."""

    def __init__(self, config: Config, on_report: Callable[[Report], None]) -> None:
        self.worker_id = new_id()
        self.loaded: protocol.Loaded | None = None
        self.served = False
        self.leaving = False
        self.heard = False
        """Set by every report, for whoever watches to clear."""
        self.last_alive = protocol.Alive(monotonic())
        self.frozen = False
        self.metrics: Any = None
        self.outcome: protocol.Done | protocol.Failed | None = None
        self.handover: list[UnsettledAttempt] | None = None
        """None unless it was killed on purpose. Otherwise its tasks have met a crash."""
        self._on_report = on_report
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self._deadline: asyncio.TimerHandle | None = None
        self._unread = bytearray()

        self._lifeline = Lifeline()
        its_orders, orders = os.pipe()
        self._reports, its_reports = os.pipe()
        self._orders = open(orders, "wb")  # noqa: SIM115
        pipes = its_orders, its_reports
        program = sys.executable, "-P", "-m", "soloq.supervisor.child"
        try:
            self._popen = subprocess.Popen(
                [*program, *map(str, pipes), self.worker_id, config.target],
                pass_fds=pipes,
                start_new_session=True,
            )
        except OSError:
            self._close_pipes()
            raise
        finally:
            for fd in pipes:
                os.close(fd)
        self.pid = self._popen.pid
        self._lifeline.tie(self.pid)
        os.set_blocking(self._reports, False)
        self._loop.add_reader(self._reports, self._read)

    def tell(self, message: Config | Order) -> None:
        if not self.ended.done():
            with suppress(BrokenPipeError):
                self._orders.write(protocol.line_of(message))
                self._orders.flush()

    def kill(self, handover: list[UnsettledAttempt] | None) -> None:
        if not self.ended.done():
            self.handover = handover if self.handover is None else self.handover
            kill_group(self.pid)

    def expect_exit_in(self, seconds: float) -> None:
        self.leaving = True
        moment = self._loop.time() + seconds + _EXIT_GRACE
        if self._deadline is None or moment < self._deadline.when():
            if self._deadline is not None:
                self._deadline.cancel()
            self._deadline = self._loop.call_at(moment, self.kill, [])

    def on_status(self, status: int) -> None:
        """Takes what waitpid says of it."""
        self.frozen = os.WIFSTOPPED(status)
        if self.frozen or os.WIFCONTINUED(status):
            return
        # Its handlers' subprocesses must not work on beside a second attempt.
        kill_group(self.pid)
        while self._read():
            pass
        self._loop.remove_reader(self._reports)
        self._close_pipes()
        if self._deadline is not None:
            self._deadline.cancel()
        self._popen.returncode = os.waitstatus_to_exitcode(status)
        self.ended.set_result(self._popen.returncode)

    @property
    def fate(self) -> str:
        code = self.ended.result()
        if code >= 0:
            return f"exited with status {code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def _close_pipes(self) -> None:
        self._lifeline.cut()
        os.close(self._reports)
        with suppress(BrokenPipeError):
            self._orders.close()

    def _read(self) -> bool:
        try:
            data = os.read(self._reports, 1 << 20)
        except BlockingIOError:
            return False
        if not data:
            self._loop.remove_reader(self._reports)
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._take(_decode(line))
        return bool(data)

    def _take(self, report: Report) -> None:
        self.heard = True
        match report:
            case protocol.Alive():
                self.last_alive = report
                self.metrics = self.metrics if report.metrics is None else report.metrics
            case protocol.Loaded():
                self.loaded = report
            case protocol.Serving():
                self.served = True
            case protocol.Leaving(seconds):
                self.expect_exit_in(seconds)
            case protocol.Handover():
                self.handover = report.unsettled()
            case protocol.Done() | protocol.Failed():
                self.outcome = report
                self.expect_exit_in(_EXIT_AFTER_DONE)
        self._on_report(report)
