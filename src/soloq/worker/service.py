"""The interface through which a feature adds background work to a worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from soloq.app.app import App
from soloq.app.middleware import AsyncMiddleware
from soloq.app.routes import Route
from soloq.store.ids import new_id
from soloq.worker.background import Health
from soloq.worker.execution.attempt import Attempt

Status: TypeAlias = Literal["active", "stopped", "closed"]
"""Asynq's words for a worker that claims tasks, is quiet, or is shutting down."""
OnArchived: TypeAlias = Callable[[str, bytes, bytes, Exception], None]
"""Takes a task's queue, id and stored message, and why it was archived."""


def _ignore(*_: object) -> None:
    pass


@dataclass(frozen=True, slots=True)
class ServiceContext:
    """What a worker gives to each of its services. With the defaults, a service runs without a worker."""

    app: App
    queue_names: Callable[[], Sequence[str]]
    """The queues that the worker serves now. Wildcards make them change."""
    worker_id: str = field(default_factory=new_id)
    health: Health = field(default_factory=Health)
    """Report failed Redis requests here. `health.repeat(work, every)` is a loop that survives outages."""
    on_archived: OnArchived = _ignore
    """Call it after archiving a task outside an attempt. It runs the app's `on_archive` hooks."""
    on_crash: Callable[[BaseException], None] = _ignore
    """Stops the worker with this error. Give it to a `Background` for tasks that outlive `run`."""
    in_test_kit: bool = False
    """Whether this is a test's `drain`."""


class Service:
    """Work that a worker does besides running tasks. Override only the methods that you need.

    Each worker makes its own instance, and calls every method on its event loop. An exception from `start`
    or `run` stops the worker. Register a service with `app.services.append(MyService)`.
    """

    def __init__(self, context: ServiceContext) -> None:
        self.context = context

    async def start(self) -> None:
        """Prepare, before the first claim. It must not wait for a Redis that is down."""

    async def run(self) -> None:
        """The background loop. It is cancelled when the worker goes quiet or stops."""

    async def before_drain(self) -> None:
        """Called before the test kit's drain claims its first task, for what `run` would have done by now."""

    async def run_due(self) -> object:
        """Do the work that is due now. A burst worker and the test kit call this before they return."""
        return None

    def adapt(self, route: Route) -> Route:
        """Return the route that this worker runs in place of `route`. It is asked once for each task type."""
        return route

    def gates(self, route: Route) -> Sequence[AsyncMiddleware]:
        """Middleware that goes outside the app's own. It is asked for once for each task type.

        A gate finds its attempt in `current()`. To settle the attempt in its own way, it raises `EndAttempt`.
        """
        return ()

    def on_attempt_ended(self, attempt: Attempt) -> None:
        """An attempt has its outcome and is about to be settled. Overriding this costs every task a call."""

    def on_status_changed(self, status: Status) -> None:
        """The worker has gone quiet, or has begun to shut down."""

    def on_clock_moved(self) -> None:
        """A test has moved the store's clock, so work may be due."""

    async def close(self) -> None:
        """Clean up, once no task is running. It is called even if `start` failed or was never called."""


ServiceFactory: TypeAlias = Callable[[ServiceContext], Service]
