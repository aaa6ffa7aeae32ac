"""The kinds of task that producers enqueue."""

from typing import NamedTuple

from soloq import Limit, Unique

ONCE_PER = 0.3
# No step of the clock comes near it.
A_YEAR = 365 * 86400


def cost_of(number):
    return number % 3 + 1


CONCURRENT = Limit("concurrent", concurrent=2, by="key")
RATE = Limit("rate", rate=2, per=0.2, by="key")
BUDGET = Limit("budget", rate=4, per=0.2, by="key", cost=cost_of)


class Kind(NamedTuple):
    share: int
    queue: str
    keys: int = 0
    """How many keys its requests compete for. See `keys_at`."""
    unique: object = None
    limits: tuple[Limit, ...] = ()
    retention: int | None = None
    is_async: bool = False

    def keys_at(self, rate):
        """More keys for more requests a second, so that each key is as busy in a run of any size."""
        return max(2, round(self.keys * rate / 1000))

    @property
    def is_exclusive(self):
        """Whether its attempts hold a policy's key or a permit."""
        return isinstance(self.unique, Unique) or any(limit.concurrent for limit in self.limits)


KINDS = {
    "filler": Kind(0, "filler", is_async=True),
    "plain": Kind(21, "default"),
    "plain_async": Kind(35, "default", is_async=True),
    "delayed": Kind(4, "other", is_async=True),
    "task_id": Kind(3, "other", 25),
    "timed": Kind(3, "other", 25, A_YEAR, is_async=True),
    "unique": Kind(3, "keyed", 25, Unique(by="key")),
    "once_per": Kind(3, "keyed", 25, Unique.once_per(ONCE_PER, by="key"), is_async=True),
    "latest": Kind(4, "keyed", 10, Unique.latest(by="key")),
    "debounce": Kind(3, "keyed", 10, Unique.debounce(0.1, at_most=0.5, by="key"), is_async=True),
    "serial": Kind(4, "keyed", 40, Unique.serial(by="key")),
    "result": Kind(2, "other", retention=A_YEAR),
    "concurrent": Kind(2, "default", 3, limits=(CONCURRENT,)),
    "rate": Kind(2, "other", 6, limits=(RATE,), is_async=True),
    "two_limits": Kind(1, "other", 3, limits=(CONCURRENT, BUDGET), is_async=True),
    "member": Kind(4, "grouped", 6),
    "fair": Kind(3, "tenants", 8, is_async=True),
    "run": Kind(1, "runs", 4, retention=A_YEAR),
    "tagged": Kind(2, "other", 6),
}
REFUSING = ("task_id", "timed", "unique", "once_per")
REPLACING = ("latest", "debounce")
SHARED = -1
"""The place of a step that runs share."""
ORDER_QUEUES = ["orders", "payments"]
ORDER_PACE = 0.3
TICKS = "ticks"
"""The name of the schedule, and of its queue."""
QUEUES = sorted({kind.queue for kind in KINDS.values()} | {TICKS})


def tenancy_of(kind, key, number):
    """A task's fair key, priority and tags, if it has any. One in eight of every kind has all three."""
    priority = (0, 0, 50, -50, 0)[number % 5]
    if kind == "filler":
        return None
    if kind == "fair":
        return f"tenant-{key}", priority, ()
    if kind == "tagged":
        return None, priority, (f"order:{key}",)
    return None if number % 8 else (f"tenant-{number % 3}", priority, (f"tag:{number % 7}",))


def result_of(number, fence):
    """It tells which attempt returned it."""
    return [number * 3, fence]


def shape_of(number):
    return ("chain", "fan-out", "shared", "signal", "children", "failure", "cancel")[number % 7]


def fan_out_of(number):
    """A few take more than one script to start."""
    return 4 if number % 101 else 300


def expected_steps(number, key):
    """The place and value of a run's steps. Each adds the run's number and its place to what it is given."""
    return {
        "chain": [(0, number), (1, 2 * number + 1), (2, 3 * number + 3)],
        "fan-out": [(place, number + place) for place in range(fan_out_of(number))],
        "shared": [(SHARED, key), (0, number), (SHARED, key)],
        "signal": [(0, 2 * number)],
        "cancel": [(0, 2 * number)],
        "children": [(0, number), (1, 2 * number + 1), (2, number + 2), (3, 2 * number + 5)],
        "failure": [(0, 0), (1, number + 1)],
    }[shape_of(number)]
