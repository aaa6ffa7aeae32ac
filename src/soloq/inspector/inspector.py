"""Look at queues, tasks, keys and workers, and act on them."""

from __future__ import annotations

from typing import Self

from soloq.client.client import Client
from soloq.features.groups.inspector import GroupMethods
from soloq.features.limits.inspector import LimitMethods
from soloq.features.schedules.inspector import ScheduleMethods
from soloq.features.workflows.inspector import RunMethods
from soloq.inspector.archive import ArchiveMethods
from soloq.inspector.fleet import FleetMethods
from soloq.inspector.keys import KeyMethods
from soloq.inspector.queues import QueueMethods
from soloq.inspector.search import SearchMethods
from soloq.inspector.tasks import TaskMethods
from soloq.model.validation import Duration
from soloq.store.store import Store


class Inspector(
    QueueMethods,
    ArchiveMethods,
    TaskMethods,
    SearchMethods,
    KeyMethods,
    LimitMethods,
    RunMethods,
    ScheduleMethods,
    GroupMethods,
    FleetMethods,
):
    """Reads and manages queues, tasks, keys and workers, both soloq's and Go's.

    Creating an inspector opens no connection. In async code, await a method's `aio`, as in `await
    inspector.stats.aio()`.

    Args:
        url: Where Redis is. By default, the environment variable SOLOQ_URL.
        prefix: The start of every Redis key. The default, "asynq", shares data with Go programs.
        redis_timeout: How long to wait for Redis to answer, resends included. By default, 10 seconds.
    """

    def __init__(
        self, url: str | None = None, *, prefix: str | None = None, redis_timeout: Duration | None = None
    ) -> None:
        self.store = Store(url, prefix=prefix, redis_timeout=redis_timeout)

    @classmethod
    def on(cls, source: Client | Store) -> Self:
        """An inspector that shares the connections and settings of a client."""
        inspector = cls()
        if isinstance(source, Client):
            inspector.store, inspector.max_payload = source.store, source.max_payload
            inspector._enqueue_hooks = source.enqueue_hooks
        else:
            inspector.store = source
        return inspector

    @property
    def name(self) -> str:
        """The store's URL, without passwords."""
        return self.store.link.name
