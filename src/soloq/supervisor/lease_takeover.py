"""Renew a worker process's leases while it is unresponsive, and settle its tasks once it is dead."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from soloq.errors import StoreError
from soloq.store.constants import LEASE_SECONDS
from soloq.supervisor.process import Process
from soloq.supervisor.protocol import REPORT_EVERY, Config, Renewed
from soloq.worker.background import Health
from soloq.worker.lease_terms import LeaseTerms

if TYPE_CHECKING:
    from soloq.store.store import Store
    from soloq.supervisor.held_tasks import HeldTasks

log = logging.getLogger("soloq.worker")

# Time to read what a child wrote while this process could not.
_CATCH_UP = 0.05


class LeaseTakeover:
    def __init__(
        self, process: Process, get_store: Callable[[], Store], health: Health, config: Config
    ) -> None:
        self._process = process
        self._get_store = get_store
        self._health = health
        self._config = config
        self._terms = LeaseTerms(config.lease)
        self._check_every = min(0.5, self._terms.renew_every)
        self._held: HeldTasks | None = None
        self._is_silent = False
        self._renewed_at = 0.0
        """When the last request was sent that renewed all of the process's leases."""
        self._found_exclusive = False
        if config.lease < LEASE_SECONDS:
            # So short a lease may leave no time for the imports.
            self.held_tasks()

    def held_tasks(self) -> HeldTasks:
        """Made on first use, since the Redis library would double the memory of a supervisor."""
        if self._held is None:
            from soloq.supervisor.held_tasks import HeldTasks

            self._held = HeldTasks(self._process, self._get_store(), self._config)
        return self._held

    async def watch(self) -> None:
        """Until cancelled."""
        await asyncio.gather(self._renew_while_silent(), self._kill_before_leases_end())

    async def _renew_while_silent(self) -> None:
        """Checks are counted, not seconds, since this process may have been frozen too."""
        process, silent_for, frozen_for, kill_after = self._process, 0.0, 0.0, self._config.kill_after
        while True:
            await asyncio.sleep(self._check_every)
            silent_for = 0 if process.heard else silent_for + self._check_every
            frozen_for = frozen_for + self._check_every if process.frozen else 0
            process.heard = False
            if frozen_for > kill_after:
                log.error("worker process %d is frozen by a stop signal, so it is killed", process.pid)
                return process.kill(None)
            self._is_silent = silent_for >= 2 * self._check_every and process.outcome is None
            if not self._is_silent:
                if self._held is not None:
                    self._held.attempts = {}
                continue
            held = self.held_tasks()
            try:
                await held.renew(self._note_renewal)
            except StoreError as error:
                self._health.failed(error)
                continue
            if not process.heard and (reason := held.reason_to_kill(silent_for)):
                log.error("%s", reason)
                return process.kill([])

    def _note_renewal(self, sent_at: float, found_exclusive: bool) -> None:
        self._renewed_at, self._found_exclusive = sent_at, found_exclusive

    async def _kill_before_leases_end(self) -> None:
        """It never waits for Redis, which may be out of reach."""
        process, told_of = self._process, 0.0
        while True:
            await asyncio.sleep(min(REPORT_EVERY, max(self._kill_at() - _CATCH_UP - monotonic(), 0)))
            if told_of < self._renewed_at < process.last_alive.made_at:
                told_of = self._renewed_at
                process.tell(Renewed(told_of))
            if self._kill_at() - _CATCH_UP <= monotonic():
                await asyncio.sleep(_CATCH_UP)
                if self._kill_at() <= monotonic() + _CATCH_UP:
                    break
        log.error(
            "worker process %d is killed: its leases cannot be renewed, and it may still be running a task "
            "that holds a uniqueness key or a permit",
            process.pid,
        )
        process.kill([])

    def _kill_at(self) -> float:
        process = self._process
        renewed_at = process.last_alive.renewed_at or inf
        if self._renewed_at > process.last_alive.made_at:
            renewed_at = self._renewed_at if self._found_exclusive else inf
        elif self._is_silent and not process.heard:
            # It may have claimed such a task since its last report.
            renewed_at = min(renewed_at, process.last_alive.made_at - self._terms.stale_after)
        return max(renewed_at, self._renewed_at) + self._terms.kill_after
