"""`soloq group`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.frame import AliasedGroup, inspecting, queue_option

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector


@click.group(cls=AliasedGroup)
def group() -> None:
    """List groups of tasks that wait to be aggregated."""


@group.command("list")
@queue_option
@inspecting
def list_groups(inspector: Inspector, queue: str, as_json: bool) -> None:
    """List a queue's groups."""
    groups = inspector.groups(queue)
    if as_json:
        output.print_json(groups)
    else:
        rows = [[each.group, each.size] for each in groups]
        output.print_table(["group", "size"], rows, f"Queue {queue!r} has no groups.")
