"""`soloq server`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.actions.servers import ServerActions
from soloq.cli import output
from soloq.cli.actions import add_commands
from soloq.cli.frame import AliasedGroup, inspecting
from soloq.presentation import servers as words

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector


@click.group(cls=AliasedGroup)
def server() -> None:
    """List, quiet and stop worker processes."""


@server.command("list")
@inspecting
def list_servers(inspector: Inspector, as_json: bool) -> None:
    """List the worker processes that are alive, Go's too."""
    servers = inspector.servers()
    if as_json:
        output.print_json(servers)
        return
    rows = [
        [
            each.host,
            str(words.pid(each)),
            words.status(each),
            f"{len(each.active_workers)}/{each.concurrency if each.status == 'active' else 0}",
            each.started,
            None if each.pid == words.pid(each) else str(each.pid),
            each.id,
            " ".join(f"{queue}={weight}" for queue, weight in each.queues.items())
            + (" (strict)" if each.strict_priority else ""),
        ]
        for each in servers
    ]
    heads = ["host", "pid", "status", "busy", "started", "child", "id", "queues"]
    output.print_table(heads, rows, "No worker is running. Start one with: soloq worker APP", cut=["queues"])


add_commands(server, ServerActions, many=True)
