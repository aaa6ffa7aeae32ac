"""What `enqueue_on_commit` does in the same way for Django and for SQLAlchemy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from soloq.app.app import App
from soloq.app.function import Enqueuer
from soloq.client.client import Client
from soloq.errors import UsageError
from soloq.features.outbox.declaration import Outbox, outboxes
from soloq.model import validation
from soloq.model.task import Task


class Deferred(NamedTuple):
    client: Client
    task: Task


def defer(target: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Deferred:
    """What `target.enqueue(*args, **kwargs)` would send. Bad input raises here, inside the transaction."""
    if isinstance(target, Enqueuer):
        client, task = target.definition.client, target.task(*args, **kwargs)
    elif isinstance(target, Client) and len(args) == 1 and isinstance(args[0], Task):
        client, task = target, args[0].using(**kwargs)
    elif isinstance(target, Task) or isinstance(getattr(target, "__self__", None), Enqueuer):
        raise UsageError(
            f"enqueue_on_commit takes the task function itself, not {validation.brief(target)}: give it "
            "f or f.using(...), and then f's arguments. Before a raw Task, give it app.client."
        )
    else:
        raise UsageError(
            "enqueue_on_commit takes a task function and its arguments, or a Client and a Task, "
            f"not {validation.brief(target)}"
        )
    client.check(task)
    return Deferred(client, task)


def add_relay(app: App, outbox: Outbox) -> None:
    """Make the app's workers relay this outbox."""
    if app not in outboxes:
        app.services.append(_outbox_service)
    outboxes.setdefault(app, []).append(outbox)


def _outbox_service(context: Any) -> Any:
    # A producer has no use for the worker's modules.
    from soloq.features.outbox.service import OutboxService

    return OutboxService(context)
