"""Each suite lists its measurements. Their order here is the order of the tables."""

from benchmarks.suites import (
    compare,
    features,
    interfaces,
    operations,
    outbox,
    policies,
    production,
    schedules,
    streams,
    tenants,
    wide,
    workflows,
)

MEASUREMENTS = [
    measurement
    for suite in (
        compare,
        features,
        workflows,
        streams,
        policies,
        tenants,
        outbox,
        schedules,
        operations,
        production,
        wide,
        interfaces,
    )
    for measurement in suite.MEASUREMENTS
]
ROWS = [row for measurement in MEASUREMENTS for row in measurement.rows]
