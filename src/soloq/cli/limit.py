"""`soloq limit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.frame import AliasedGroup, inspecting
from soloq.cli.parsing import Parsed, duration
from soloq.features.limits.presentation import concurrency_use, limit_status, rate_use

if TYPE_CHECKING:
    from soloq.features.limits.values import LimitInfo, LimitValueInfo
    from soloq.inspector.inspector import Inspector

_COLUMNS = ["running", "rate", "waiting", "status"]
_name = click.argument("name")
_value = click.argument("value", required=False)


def _cells(row: LimitInfo | LimitValueInfo, per: float) -> list[object]:
    return [concurrency_use(row), rate_use(row, per), row.waiting, ", ".join(limit_status(row))]


def _typed(value: str | None) -> object:
    from soloq.features.limits.inspector import TypedValue

    return ... if value is None else TypedValue(value)


def _report(inspector: Inspector, verb: str, name: str, value: str | None, as_json: bool) -> None:
    if as_json:
        output.print_json(inspector.limit(name))
    else:
        output.say(f"{verb} limit {name}{'' if value is None else f' for {value}'}.")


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
    rows = [[each.name, ", ".join(each.by), *_cells(each, each.per)] for each in limits]
    output.print_table(["limit", "by", *_COLUMNS], rows, "There are no limits.")


@limit.command()
@_name
@click.option("--top", default=50, type=click.IntRange(0), help="How many values to list. 0 lists all.")
@inspecting
def inspect(inspector: Inspector, name: str, top: int, as_json: bool) -> None:
    """Show a limit and its values, those with the most waiters first."""
    info = inspector.limit(name)
    if as_json:
        output.print_json(info)
        return
    cells = {column.title(): cell for column, cell in zip(_COLUMNS, _cells(info, info.per), strict=True)}
    output.print_fields({"Limit": name} | {title: cell for title, cell in cells.items() if cell != ""})
    if info.by:
        shown = info.values[: top or None]
        output.say("")
        rows = [[value.label, *_cells(value, info.per)] for value in shown]
        output.print_table([", ".join(info.by), *_COLUMNS], rows, "No value is in use.")
        if len(shown) < len(info.values):
            output.say(f"{len(shown):,} of {len(info.values):,} values. --top 0 lists all.", err=True)


@limit.command("set")
@_name
@_value
@click.option("--concurrent", type=int, help="How many attempts may run at once.")
@click.option("--rate", type=int, help="How many may start in each period, or their total cost.")
@inspecting
def set_numbers(
    inspector: Inspector,
    name: str,
    value: str | None,
    concurrent: int | None,
    rate: int | None,
    as_json: bool,
) -> None:
    """Override the numbers in the code, until a reset."""
    inspector.set_limit(name, _typed(value), concurrent=concurrent, rate=rate)
    _report(inspector, "Changed", name, value, as_json)


@limit.command()
@_name
@_value
@inspecting
def reset(inspector: Inspector, name: str, value: str | None, as_json: bool) -> None:
    """Go back to the numbers in the code."""
    inspector.reset_limit(name, _typed(value))
    _report(inspector, "Reset", name, value, as_json)


@limit.command()
@_name
@_value
@click.option(
    "--for", "length", type=Parsed("duration", duration), help="Such as 10m. By default until resumed."
)
@inspecting
def pause(inspector: Inspector, name: str, value: str | None, length: float | None, as_json: bool) -> None:
    """Start none of its tasks. Running tasks go on."""
    inspector.pause_limit(name, _typed(value), duration=length)
    _report(inspector, "Paused", name, value, as_json)


@limit.command()
@_name
@_value
@inspecting
def resume(inspector: Inspector, name: str, value: str | None, as_json: bool) -> None:
    """End a pause, an operator's or a handler's."""
    inspector.resume_limit(name, _typed(value))
    _report(inspector, "Resumed", name, value, as_json)
