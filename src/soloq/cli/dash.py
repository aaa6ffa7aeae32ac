"""`soloq dash`."""

from __future__ import annotations

import sys

import click

from soloq.cli.common import Exit, Failure, url_option
from soloq.cli.extras import needing_extra
from soloq.cli.parsing import DURATION
from soloq.inspector.inspector import Inspector


@click.command()
@url_option
@click.option("--refresh", type=DURATION, default="2s", show_default=True, help="The time between readings.")
def dash(url: str | None, refresh: float) -> None:
    """Open the live terminal dashboard. It changes nothing."""
    with needing_extra("dash"):
        from soloq.dash import Dash

    if refresh < 0.1:
        raise Failure("--refresh would keep Redis busy: give 100ms or more.", Exit.USAGE)
    if not sys.stdout.isatty():
        raise Failure("soloq dash needs a terminal. For a pipe or a log, use soloq stats.", Exit.USAGE)
    with Inspector(url, redis_timeout=2) as inspector:
        # A wrong URL is easier to read as a message than as a banner.
        inspector.queues()
        app = Dash(inspector, refresh)
        app.run()
    sys.exit(app.return_code)
