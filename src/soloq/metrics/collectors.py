"""Collectors for prometheus_client."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from soloq.errors import StoreError
from soloq.features.limits.values import LimitInfo
from soloq.features.schedules.values import ScheduleEntry
from soloq.metrics.timings import BOUNDS, MOST_SERIES, OTHER, WAIT, Snapshot
from soloq.snapshots import Backlog, DedupCount, Overview
from soloq.store.operations.fail_fast import fail_fast

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector

log = logging.getLogger("soloq.metrics")

# Asynq's boards add these up, so the aggregating state, which it leaves out, has a name of its own.
_STATES = "active", "pending", "scheduled", "retry", "archived", "completed"
_BY_QUEUE = (
    (GaugeMetricFamily, "asynq_queue_size", "size", "Tasks in all states."),
    (GaugeMetricFamily, "asynq_queue_latency_seconds", "latency", "The wait of the oldest pending task."),
    (GaugeMetricFamily, "asynq_queue_memory_usage_approx_bytes", "memory_usage", "Memory, from a sample."),
    (GaugeMetricFamily, "asynq_queue_paused_total", "paused", "1 if the queue is paused."),
    (CounterMetricFamily, "asynq_tasks_processed_total", "processed_total", "Attempts, failed ones too."),
    (CounterMetricFamily, "asynq_tasks_failed_total", "failed_total", "Failed attempts."),
    (GaugeMetricFamily, "soloq_tasks_aggregating", "aggregating", "Tasks that wait in groups."),
    (GaugeMetricFamily, "soloq_keys_held", "keys_held", "Uniqueness keys held under a policy."),
    (GaugeMetricFamily, "soloq_tasks_waiting_for_key", "waiting_for_key", "Tasks behind a key's holder."),
    (GaugeMetricFamily, "soloq_tasks_due", "due", "Scheduled and retry tasks whose time has come."),
    (GaugeMetricFamily, "soloq_queue_workers", "workers", "Worker processes that take the queue's tasks."),
)
_WAIT_REASONS = "key", "limit", "workflow", "handler"
_BY_WAIT = (
    ("soloq_tasks_waiting", "count", "Tasks that wait for this reason."),
    ("soloq_tasks_waiting_oldest_seconds", "oldest_age", "Their longest wait."),
)
_DROPS = {"age": "dropped_by_age", "count": "dropped_by_count", "cancelled": "dropped_cancelled"}
_BY_LIMIT = (
    ("running", "Attempts that hold a permit."),
    ("concurrent", "How many attempts may run at once."),
    ("rate_used", "The starts of the last period, or their total cost."),
    ("rate", "How much one period allows."),
    ("waiting", "Tasks in line."),
    ("paused", "1 if it is paused."),
)
# Values are often tenants, and one series for each would have no bound.
_BUSIEST_VALUES = 20


class QueueCollector(Collector):
    """Every queue's metrics, read from Redis at each scrape. Register it in one process only."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector

    def describe(self) -> Iterator[Metric]:
        """Return the metrics with no samples, so that a registry need not query Redis for their names."""
        yield from _queue_metrics(Overview([]), [], is_up=True)
        yield from _schedule_metrics([])
        yield from _limit_metrics([])
        yield _runs({})

    def _limits(self, *, is_partial: bool) -> list[LimitInfo]:
        store, reading = self._inspector.store, self._inspector.limits.operation()
        try:
            return store.run(fail_fast(store, reading) if is_partial else reading)
        except StoreError as error:
            if not is_partial:
                raise
            log.warning("no limit metrics in this scrape: %s", error)
            return []

    def collect(self) -> Iterator[Metric]:
        """Read all queues from Redis, and return their metrics."""
        store = self._inspector.store
        try:
            if not store.link.topology.sharded:
                # redis_timeout is as long as Prometheus waits, so it would never hear of the outage.
                store.run(fail_fast(store, self._inspector.queues.operation()))
            overview = self._inspector.overview(memory=True)
            reachable = [info.queue for info in overview.queues] if overview.shards_down else None
            counts = self._inspector.deduplicated(reachable)
            runs = self._inspector.run_counts(info.queue for info in overview.queues)
            schedules = self._inspector.schedules(partial=bool(overview.shards_down), most_stored=MOST_SERIES)
            limits = self._limits(is_partial=bool(overview.shards_down))
        except StoreError as error:
            log.warning("no queue metrics in this scrape: %s", error)
            return _queue_metrics(Overview([]), [], is_up=False)
        return chain(
            _queue_metrics(overview, counts, is_up=True),
            _schedule_metrics(schedules),
            _limit_metrics(limits),
            [_runs(runs)],
        )


def gauge(
    name: str,
    meaning: str,
    labels: Sequence[str],
    samples: Iterable[Sequence[Any]],
    kind: Any = GaugeMetricFamily,
) -> Metric:
    """Each sample is its labels and then its value. One whose value is None is left out."""
    family: Metric = kind(name, meaning, labels=labels)
    for *values, number in samples:
        if number is not None:
            kind.add_metric(family, values, number)
    return family


_counter = partial(gauge, kind=CounterMetricFamily)


def _queue_metrics(overview: Overview, counts: Sequence[DedupCount], *, is_up: bool) -> Iterator[Metric]:
    queues, down = overview.queues, len(overview.shards_down) if is_up else None
    yield GaugeMetricFamily("soloq_store_up", "1 if Redis answered this scrape.", is_up)
    yield gauge("soloq_store_shards_down", "Cluster primaries that did not answer.", [], [[down]])
    states = ((info.queue, state, info.count(state)) for info in queues for state in _STATES)
    yield gauge("asynq_tasks_enqueued_total", "Tasks in each state.", ["queue", "state"], states)
    for kind, name, field, meaning in _BY_QUEUE:
        yield gauge(name, meaning, ["queue"], ((info.queue, getattr(info, field)) for info in queues), kind)
    # The figure to autoscale on. More workers would not help tasks that wait for a key or a limit.
    runnable = (
        (info.queue, info.active + (0 if info.paused else info.pending + info.due)) for info in queues
    )
    yield gauge("soloq_tasks_runnable", "Tasks that run, or could run now.", ["queue"], runnable)
    yield _deduplicated(counts)
    labels = "queue", "reason"
    drops = (
        (info.queue, reason, getattr(info, field)) for info in queues for reason, field in _DROPS.items()
    )
    yield _counter("soloq_archive_dropped_total", "Tasks deleted by a limit of the archive.", labels, drops)
    waits = [(i.queue, why, i.waiting.get(why, Backlog(0, 0))) for i in queues for why in _WAIT_REASONS]
    for name, field, meaning in _BY_WAIT:
        yield gauge(name, meaning, labels, ((queue, why, getattr(wait, field)) for queue, why, wait in waits))


def _runs(counts: dict[str, dict[str, int]]) -> Metric:
    runs = ((queue, *count) for queue, by_state in counts.items() for count in by_state.items())
    meaning = "Stored runs. A held one is also live, and one whose undo failed is also failed."
    return gauge("soloq_workflow_runs", meaning, ["queue", "state"], runs)


def _schedule_metrics(entries: Sequence[ScheduleEntry]) -> Iterator[Metric]:
    labels = ["schedule", "task_type"]
    last = GaugeMetricFamily("soloq_schedule_last_tick_timestamp_seconds", "The last tick.", labels=labels)
    overdue = GaugeMetricFamily("soloq_schedule_overdue_seconds", "How late a due tick is.", labels=labels)
    skipped = CounterMetricFamily("soloq_schedule_skipped_total", "Ticks that made no task.", labels=labels)
    ordered = sorted(entries, key=lambda entry: entry.id)
    for entry in ordered[:MOST_SERIES]:
        if tick := entry.last_tick or entry.prev:
            last.add_metric([entry.id, entry.type], tick.timestamp())
        overdue.add_metric([entry.id, entry.type], entry.overdue_seconds)
        skipped.add_metric([entry.id, entry.type], entry.skipped)
    if others := ordered[MOST_SERIES:]:
        overdue.add_metric([OTHER, OTHER], max(entry.overdue_seconds for entry in others))
        skipped.add_metric([OTHER, OTHER], sum(entry.skipped for entry in others))
    yield from (last, overdue, skipped)


def _limit_metrics(limits: Sequence[LimitInfo]) -> Iterator[Metric]:
    limits = limits[:MOST_SERIES]
    # Long values are cut, so two may have one label.
    busiest = {(each.name, value.label): value for each in limits for value in each.values[:_BUSIEST_VALUES]}
    for field, meaning in _BY_LIMIT:
        totals = {each.name: getattr(each, field) for each in limits}
        yield gauge(f"soloq_limit_{field}", meaning, ["limit"], totals.items())
        by_value = (
            (*key, getattr(each, field)) for key, each in busiest.items() if totals[key[0]] is not None
        )
        yield gauge(f"soloq_limit_value_{field}", meaning, ["limit", "value"], by_value)


def _deduplicated(counts: Sequence[DedupCount]) -> Metric:
    totals = Counter[tuple[str, str, str]]()
    for place, count in enumerate(sorted(counts, key=lambda count: (count.queue, count.type))):
        type = count.type if place < MOST_SERIES else OTHER
        totals[count.queue, type, "refused"] += count.refused
        totals[count.queue, type, "replaced"] += count.replaced
    labels, samples = ("queue", "task_type", "outcome"), ((*key, total) for key, total in totals.items())
    return _counter("soloq_enqueues_deduplicated_total", "Enqueues that made no new task.", labels, samples)


class TimingsCollector(Collector):
    """Histograms from a function that returns a snapshot, such as `Timings().snapshot`."""

    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        """Take a snapshot, and return its histograms."""
        runs = HistogramMetricFamily(
            "soloq_task_run_seconds", "How long attempts ran.", labels=["queue", "task_type", "outcome"]
        )
        waits = HistogramMetricFamily(
            "soloq_task_wait_seconds", "How long tasks were pending.", labels=["queue", "task_type"]
        )
        bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
        for queue, type, outcome, (*counts, seconds) in self._snapshot():
            family, labels = (waits, [queue, type]) if outcome == WAIT else (runs, [queue, type, outcome])
            family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), seconds)
        yield runs
        yield waits


def render(snapshot: Snapshot | None, inspector: Inspector | None) -> bytes:
    registry = CollectorRegistry()
    if snapshot is not None:
        registry.register(TimingsCollector(lambda: snapshot))
    if inspector is not None:
        registry.register(QueueCollector(inspector))
    return generate_latest(registry)
