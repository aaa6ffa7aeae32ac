"""Read how far behind an app's outboxes are."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from soloq.features.outbox.declaration import outboxes

if TYPE_CHECKING:
    from soloq.app.app import App


class OutboxStatus(NamedTuple):
    """The rows of one database's outbox table that Redis does not have yet, whichever app they are for."""

    database: str
    unsent: int
    failing: int
    """The unsent rows that Redis has refused, or that cannot be read."""
    oldest_age: float
    """In seconds. 0 if nothing is unsent."""


def outbox_status(app: App) -> list[OutboxStatus]:
    """Read each of the app's outbox tables. It blocks, so call it on a thread in async code.

    Args:
        app: A Django project's `get_app()`, or an app that was given to `add_outbox`.
    """
    found = []
    for database in [database for outbox in outboxes.get(app, ()) for database in outbox.databases()]:
        with database.open() as table:
            if table is not None and not table.is_read_only():
                unsent, failing, oldest = table.backlog()
                age = max(0.0, time.time() - oldest) if isinstance(oldest, float) else 0.0
                found.append(OutboxStatus(database.name, unsent, failing, age))
    return found
