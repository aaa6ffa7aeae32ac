"""The kinds of task in the workload."""

from typing import NamedTuple

from soloq import Unique

ONCE_PER = 0.3
PAST_A_LEASE = 17


class Kind(NamedTuple):
    share: int
    queue: str
    keys: int = 0
    """How many keys its requests compete for."""
    unique: object = None
    is_async: bool = False


KINDS = {
    "plain": Kind(30, "default"),
    "plain_async": Kind(30, "default", is_async=True),
    "delayed": Kind(5, "other", is_async=True),
    "task_id": Kind(4, "other", 30),
    "timed": Kind(4, "other", 30, 600, is_async=True),
    "unique": Kind(5, "keyed", 30, Unique(by="key")),
    "once_per": Kind(5, "keyed", 30, Unique.once_per(ONCE_PER, by="key"), is_async=True),
    "latest": Kind(6, "keyed", 12, Unique.latest(by="key")),
    "debounce": Kind(5, "keyed", 12, Unique.debounce(0.1, at_most=0.5, by="key"), is_async=True),
    "serial": Kind(6, "keyed", 60, Unique.serial(by="key")),
}
REFUSING = ("task_id", "timed", "unique", "once_per")
REPLACING = ("latest", "debounce")
QUEUES = sorted({kind.queue for kind in KINDS.values()})
