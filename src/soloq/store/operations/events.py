"""Subscribe to the events that scripts publish about a queue, and to Go's cancellations."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from soloq.store.store import Store


class QueueEvent(NamedTuple):
    kind: str
    """ready, turns, due, cancel, expired, or look, which asks the worker to poll its queues."""
    detail: bytes
    """For due, the milliseconds until then. For cancel, the task's id."""


def listen(
    store: Store, queue: str, listener: Callable[[QueueEvent], None], *, ready: bool
) -> Callable[[], None]:
    """Call `listener` on another thread for each of the queue's events. Returns a function that stops it."""

    def on_event(message: bytes | None) -> None:
        kind, _, detail = (message or b"look").partition(b" ")
        listener(QueueEvent(kind.decode(errors="replace"), detail))

    subscriber = store.session.subscriber
    stops = [subscriber.listen(store.queue_key(queue, "events"), on_event)]
    if ready:
        stops.append(
            subscriber.listen(
                store.queue_key(queue, "ready"), lambda m: on_event(m if m is None else b"ready")
            )
        )

    def stop() -> None:
        for each in stops:
            each()

    return stop


def listen_to_go_cancels(store: Store, listener: Callable[[bytes | None], None]) -> Callable[[], None]:
    return store.session.subscriber.listen(store.global_key("cancel"), listener)
