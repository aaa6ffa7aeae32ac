"""Prometheus metrics. Only the collectors and `render` need the extra `metrics`."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from soloq.errors import UsageError
from soloq.metrics.timings import Snapshot, Timings, merge

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector
    from soloq.metrics.collectors import QueueCollector, TimingsCollector

__all__ = ["CONTENT_TYPE", "QueueCollector", "Snapshot", "Timings", "TimingsCollector", "merge", "render"]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def _collectors() -> ModuleType:
    try:
        return import_module("soloq.metrics.collectors")
    except ModuleNotFoundError as error:
        raise UsageError(f"metrics need {error.name}. Install it: pip install 'soloq[metrics]'") from None


def render(snapshot: Snapshot | None = None, inspector: Inspector | None = None) -> bytes:
    """Return a Prometheus page. Serve it with the content type `CONTENT_TYPE`.

    Args:
        snapshot: Include these timings of attempts, from `Timings.snapshot`.
        inspector: Include the metrics of all queues, read through this inspector.
    """
    page: bytes = _collectors().render(snapshot, inspector)
    return page


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_collectors(), name)
