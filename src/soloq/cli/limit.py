"""`soloq limit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.actions import add_commands
from soloq.cli.frame import AliasedGroup, inspecting
from soloq.features.limits.actions import LimitActions
from soloq.features.limits.inspector import TypedValue
from soloq.features.limits.presentation import concurrency_use, limit_status, rate_use

if TYPE_CHECKING:
    from soloq.features.limits.values import LimitInfo, LimitValueInfo
    from soloq.inspector.inspector import Inspector

_COLUMNS = ["running", "rate", "waiting", "status"]


def _cells(row: LimitInfo | LimitValueInfo, limit: LimitInfo) -> list[object]:
    return [concurrency_use(row), rate_use(row, limit.per), row.waiting, ", ".join(limit_status(row, limit))]


@click.group(cls=AliasedGroup)
def limit() -> None:
    """See limits' use and waiters, change their numbers, and pause them.

    VALUE is one value of a limit's by=, as `soloq limit inspect` shows it. Without it, a command applies to
    the whole limit.
    """


@limit.command("list")
@inspecting
def list_limits(inspector: Inspector, as_json: bool) -> None:
    """List limits, with their use and waiters."""
    limits = inspector.limits()
    if as_json:
        output.print_json(limits)
        return
    rows = [[each.name, ", ".join(each.by), *_cells(each, each)] for each in limits]
    output.print_table(["limit", "by", *_COLUMNS], rows, "There are no limits.")


@limit.command()
@click.argument("name")
@click.option("--top", default=50, type=click.IntRange(0), help="How many values to list. 0 lists all.")
@inspecting
def inspect(inspector: Inspector, name: str, top: int, as_json: bool) -> None:
    """Show a limit and its values, those with the most waiters first."""
    info = inspector.limit(name)
    if as_json:
        output.print_json(info)
        return
    cells = {column.title(): cell for column, cell in zip(_COLUMNS, _cells(info, info), strict=True)}
    output.print_fields({"Limit": name} | {title: cell for title, cell in cells.items() if cell != ""})
    if info.by:
        shown = info.values[: top or None]
        output.say("")
        rows = [[value.label, *_cells(value, info)] for value in shown]
        output.print_table([", ".join(info.by), *_COLUMNS], rows, "No value is in use.")
        if len(shown) < len(info.values):
            output.say(f"{len(shown):,} of {len(info.values):,} values. --top 0 lists all.", err=True)


@limit.command()
@click.argument("name")
@click.argument("value", required=False)
@click.option("--top", default=30, type=click.IntRange(1, 100), help="How many to list.")
@inspecting
def waiters(inspector: Inspector, name: str, value: str | None, top: int, as_json: bool) -> None:
    """List the first tasks in a limit's line."""
    found = inspector.limit_waiters(name, ... if value is None else TypedValue(value), size=top)
    if as_json:
        output.print_json(found)
    else:
        output.print_table(
            ["task", "queue", "value"], [[w.task_id, w.queue, w.value] for w in found], "No task waits."
        )


add_commands(limit, LimitActions)
