"""Whether the cost of a uniqueness policy grows with what is already stored."""

from benchmarks.lab import Lab
from benchmarks.rows import RATE, Measurement, Readings, Row, Times

TASKS = 30_000
FLAT = 1 / 1.5
"""A cost counts as flat while it stays within one and a half times that of the small case."""


def rows(name: str, label: str, steps: str, factor: float = 0, like: tuple[Row, ...] = ()) -> tuple[Row, ...]:
    return tuple(
        Row(f"policies.{name}-{step}", f"{label}: {step}", RATE, (Times(factor, like[n]),) if like else ())
        for n, step in enumerate(steps.split())
    )


def keys_held(name: str, held: int, small: tuple[Row, ...] = ()) -> Measurement:
    measured = rows(name, f"`Unique.latest`, {held:,} keys pending", "enqueue replace drain", FLAT, small)

    def run(lab: Lab) -> Readings:
        stored, tasks = lab.scaled(held), lab.scaled(TASKS)
        lab.prepare_features(stored + 2 * tasks, {"policy": "latest"})
        lab.produce(range(stored))
        added = lab.produce(range(stored, stored + tasks))
        # Keys in the middle of the pending list, behind those that are drained.
        first = stored + tasks
        replacing = {"shift": first - max(stored // 2, tasks), "outcome": "replaced"}
        replaced = lab.produce(range(first, first + tasks), extras=replacing)
        yield from zip(measured, (added, replaced, lab.drain(numbers=range(tasks))), strict=True)

    return Measurement(measured, run, once=held > TASKS)


def line(name: str, length: int, small: tuple[Row, ...] = ()) -> Measurement:
    measured = rows(name, f"`Unique.serial`, {length:,} behind one key", "enqueue drain", FLAT, small)

    def run(lab: Lab) -> Readings:
        stored, tasks = lab.scaled(length), lab.scaled(5000)
        lab.prepare_features(stored + tasks, {"policy": "serial", "keys": 1})
        lab.produce(range(stored))
        added = lab.produce(range(stored, stored + tasks))
        yield from zip(measured, (added, lab.drain(numbers=range(tasks // 2))), strict=True)

    return Measurement(measured, run)


MEASUREMENTS = [
    few_keys := keys_held("few-keys", TASKS),
    keys_held("million-keys", 1_000_000, few_keys.rows),
    short_line := line("short-line", 10_000),
    line("long-line", 100_000, short_line.rows),
]
