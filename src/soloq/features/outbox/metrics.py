"""The outbox's metrics, for prometheus_client."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from soloq.app.app import App
from soloq.features.outbox.inspection import OutboxStatus, outbox_status
from soloq.metrics.collectors import gauge

log = logging.getLogger("soloq.metrics")

_GAUGES = (
    ("soloq_outbox_oldest_unsent_age_seconds", "oldest_age", "The wait of the oldest unsent row."),
    ("soloq_outbox_unsent_rows", "unsent", "Committed tasks that Redis does not have yet."),
    ("soloq_outbox_failing_rows", "failing", "Unsent rows that Redis refused, or that cannot be read."),
)


class OutboxCollector(Collector):
    """Reads the database at each scrape, so it also works while Redis is down.

    Args:
        app: A Django project's `get_app()`, or an app that was given to `add_outbox`.
    """

    def __init__(self, app: App) -> None:
        self._app = app

    def describe(self) -> Iterator[Metric]:
        """Return the metrics with no samples, so that a registry need not query a database for names."""
        return _metrics([], is_up=True)

    def collect(self) -> Iterator[Metric]:
        """Read the outbox tables, and return their metrics."""
        try:
            return _metrics(outbox_status(self._app), is_up=True)
        except Exception as error:
            log.warning("no outbox metrics in this scrape: %s", error)
            return _metrics([], is_up=False)


def _metrics(statuses: Sequence[OutboxStatus], *, is_up: bool) -> Iterator[Metric]:
    yield GaugeMetricFamily("soloq_outbox_up", "1 if the databases answered this scrape.", is_up)
    for name, field, meaning in _GAUGES:
        yield gauge(name, meaning, ["database"], ((each.database, getattr(each, field)) for each in statuses))
