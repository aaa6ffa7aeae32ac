"""What each feature costs: tasks are enqueued in bulk, and drained at concurrency 100."""

from typing import Any

from benchmarks.lab import Lab
from benchmarks.rows import RATE, Measurement, Readings, Row, Times

STEPS = "enqueue", "drain"


def cost(name: str, label: str, share: float = 0.5, tasks: int = 20_000, **extras: Any) -> Measurement:
    """Its target is `share` of the rates with no feature on."""
    measured = tuple(
        Row(
            f"features.{name}-{step}",
            f"{label}: {step}",
            RATE,
            (Times(share, PLAIN.rows[n]),) if share else (),
        )
        for n, step in enumerate(STEPS)
    )

    def run(lab: Lab) -> Readings:
        lab.prepare_features(lab.scaled(tasks), extras)
        yield from zip(measured, (lab.produce(), lab.drain()), strict=True)

    return Measurement(measured, run)


PLAIN = cost("plain", "No feature", share=0, tasks=40_000)
MEASUREMENTS = [
    PLAIN,
    cost("lock", "`unique=3600`", policy="lock"),
    cost("unique", "`unique=True`", policy="unique"),
    cost("once-per", "`Unique.once_per`", policy="once_per"),
    cost("latest", "`Unique.latest`", policy="latest"),
    cost("debounce", "`Unique.debounce`", policy="debounce"),
    cost("serial", "`Unique.serial`, a key each", policy="serial"),
    cost("serial-line", "`Unique.serial`, all behind one key", share=0, tasks=3000, policy="serial", keys=1),
    cost("fair", "`fair=`, 1,000 tenants", options={"fair": "key"}, keys=1000),
    cost("tag", "A tag", options={"tags": ["upload:1"]}),
    cost("result", "A kept result", options={"retention": 3600}),
    cost(
        "failing",
        "Half of the tasks fail",
        share=0.35,
        tasks=10_000,
        failing=2,
        options={"retry_delay": 3600},
    ),
    cost("limit", "A limit of 10 at once", share=0, tasks=5000, limit=10),
]
