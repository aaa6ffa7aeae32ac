"""Give up early on an unreachable server, for a caller that has other servers and will soon try again."""

from __future__ import annotations

from time import monotonic
from typing import Any

from msgspec.structs import replace

from soloq.errors import StoreUnavailableError
from soloq.store.connection.operation import ConnectionLost, Operation, Sleep, T
from soloq.store.store import Store

_PATIENCE = 2.0
# Enough for the first resends, which replace a connection that was only closed.
_LONGEST_SLEEP = 0.1
# A kept connection, and then a new one. After those the server is away, and more tries only add to a crowd.
_MOST_BROKEN = 2


def fail_fast(store: Store, operation: Operation[T], patience: float = _PATIENCE) -> Operation[T]:
    """Run `operation` with short timeouts. Use it only where an unknown outcome is harmless."""
    answered_at, cause, broken_in_a_row = monotonic(), "it is not ready", 0
    try:
        action = next(operation)
        while not isinstance(action, Sleep) or (
            action.seconds <= _LONGEST_SLEEP
            and broken_in_a_row < _MOST_BROKEN
            and monotonic() - answered_at < patience
        ):
            try:
                replies: Any = yield (
                    action
                    if isinstance(action, Sleep)
                    else replace(action, timeout=min(action.timeout, patience), alone=True)
                )
            except ConnectionLost as broken:
                cause, broken_in_a_row = str(broken), broken_in_a_row + 1
                action = operation.throw(broken)
            else:
                if replies is not None:
                    answered_at, broken_in_a_row = monotonic(), 0
                action = operation.send(replies)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise StoreUnavailableError(f"Redis at {store.link.name} does not answer ({cause}).")
