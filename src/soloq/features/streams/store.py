"""Write events, read them, and relay them to runs in other queues."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from soloq.features.streams.values import StreamEvent, event_of
from soloq.model import secrets
from soloq.store.connection.operation import Operation, T
from soloq.store.script import Script
from soloq.store.store import Store

_WRITE = Script("streams/write")
_READ = Script("streams/read", writes=False)
_RELAY = Script("streams/relay")


class Batch(NamedTuple):
    """Events of one attempt. It emitted `first` events before these."""

    id: bytes
    token: float
    first: int
    events: Sequence[bytes]


class Position(NamedTuple):
    """A cursor: when its stream began, and the number of an event."""

    epoch: int
    number: int

    def __str__(self) -> str:
        return f"{self.epoch}-{self.number}"


class Page(NamedTuple):
    status: str
    """One of more, waiting and ended. With no entries, it may also be missing or expired."""
    id: str
    """Another task's, if this one was merged into it."""
    after: Position
    """What comes just before the entries."""
    entries: list[bytes]

    def events(self, decode: Callable[[bytes], T], *, masks_secrets: bool) -> Iterator[StreamEvent[T]]:
        epoch, before = self.after
        for number, entry in enumerate(self.entries, before + 1):
            entry = secrets.masked(entry) if masks_secrets else entry
            yield event_of(entry, f"{epoch}-{number}", self.id, decode)


def write(
    store: Store, queue: str, worker: str, batches: Sequence[Batch]
) -> Operation[tuple[list[str], list[str]]]:
    """Returns "stored", "lost", "full" or "later" for each batch, and the queues to `relay` to."""
    base, blobs = store.queue_key(queue), [blob for batch in batches for blob in (batch.id, *batch.events)]
    would_evict = yield from store.session.memory.is_full(base, sum(map(len, blobs)), only_if_guarded=True)
    request = worker, [(batch.token, batch.first, len(batch.events)) for batch in batches], would_evict
    verdicts, queues = yield from store.call(_WRITE, base, request, blobs)
    return [verdict.decode() for verdict in verdicts], [name.decode() for name in queues]


def relay(store: Store, queue: str, run_queue: str) -> Operation[None]:
    """Move the events that wait in `queue` to their runs in `run_queue`. Safe beside other callers."""
    base, run_base, onward = store.queue_key(queue), store.queue_key(run_queue), set[bytes]()
    parcels, until = yield from store.call(_RELAY, base, ("collect", run_queue, 0))
    while parcels:
        delivered, queues = yield from store.call(_RELAY, run_base, ("deliver", queue), parcels)
        onward.update(queues)
        parcels, _ = yield from store.call(_RELAY, base, ("collect", run_queue, delivered, until))
    for name in onward:
        yield from relay(store, run_queue, name.decode())


def read(
    store: Store,
    queue: str,
    id: str,
    after: Position | None,
    *,
    follows: bool = False,
    last: int | None = None,
) -> Operation[Page]:
    """The next events, or only the `last` few. With `follows`, the task's end will reach `listen`."""
    request = {"id": id, "after": after, "follows": follows, "last": last}
    status, found_id, epoch, number, entries = yield from store.call(_READ, store.queue_key(queue), request)
    return Page(status.decode(), found_id.decode(errors="replace"), Position(epoch, number), entries)


def listen(store: Store, queue: str, id: str, listener: Callable[[], object]) -> Callable[[], None]:
    """Call `listener`, on another thread, whenever the stream may have grown. Returns how to stop."""

    def on_message(_: bytes | None) -> None:
        listener()

    return store.session.subscriber.listen(store.queue_key(queue, "streams"), on_message, only=id)
