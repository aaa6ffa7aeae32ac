"""`soloq metrics`."""

from __future__ import annotations

import os
import signal
import sys

import click

from soloq.cli.common import Failure, url_option
from soloq.cli.extras import needing_extra


@click.command()
@url_option
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 lets other machines scrape.")
@click.option("--port", type=click.IntRange(0, 65535), default=9876, show_default=True, help="0 picks one.")
@click.option("--app", "target", metavar="MODULE:APP", help="Also export the outbox of this app.")
def metrics(url: str | None, host: str, port: int, target: str | None) -> None:
    """Serve all queues' figures to Prometheus, under Asynq's names."""
    with needing_extra("metrics"):
        from prometheus_client import CollectorRegistry, start_http_server

        from soloq.inspector.inspector import Inspector
        from soloq.metrics.collectors import QueueCollector

    inspector, registry = Inspector(url), CollectorRegistry()
    if target:
        from soloq.features.outbox.metrics import OutboxCollector
        from soloq.supervisor.target import load_app

        sys.path.insert(0, os.getcwd())
        app = load_app(target)
        inspector = inspector if url else app.inspector
        registry.register(OutboxCollector(app))
    store = inspector.name
    registry.register(QueueCollector(inspector))
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise Failure(f"cannot listen on {host}:{port}: {error}. Try another --host or --port.") from None
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: sys.exit(0))
    shown = f"[{host}]" if ":" in host else host
    click.echo(f"The metrics of {store} are at http://{shown}:{server.server_port}/metrics")
    thread.join()
