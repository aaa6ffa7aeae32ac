"""What a worker does besides running tasks: schedules, groups and limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from soloq.app.middleware import AsyncMiddleware
    from soloq.app.routes import Route
    from soloq.worker.engine import Engine


class Services:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def gates(self, route: Route) -> Sequence[AsyncMiddleware]:
        """The outermost middleware for a route."""
        return ()

    async def run(self) -> None:
        """Work until cancelled."""

    async def sweep(self) -> None:
        """Do what is due now, once."""

    def on_clock_moved(self) -> None:
        """Look again at what is due."""

    async def close(self) -> None:
        """Finish, once no task is running."""
