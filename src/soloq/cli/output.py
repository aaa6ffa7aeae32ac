"""Tables for people, JSON for scripts, and progress bars. Whatever is stored reaches the terminal as text."""

from __future__ import annotations

import base64
import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from typing import TYPE_CHECKING, Any

import click

from soloq.cli.common import safe
from soloq.model.secrets import masked
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.snapshots import OnProgress

_GAP = 2
_NARROWEST_CUT = 16


def _plain(value: Any) -> Any:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Exception):
        return str(value)
    fields = {}
    for field in dataclasses.fields(value):
        name, item = field.name, getattr(value, field.name)
        if isinstance(item, bytes):
            item = masked(item)
            try:
                item = item.decode()
            except UnicodeDecodeError:
                name, item = f"{name}_base64", base64.b64encode(item).decode()
        fields[name] = item
    return fields


def print_json(value: object) -> None:
    """Bytes are text if they are UTF-8, and otherwise stand in base64 under NAME_base64."""
    # ASCII only, so that it is as safe in a terminal as any other output.
    click.echo(json.dumps(value, default=_plain, indent=2).replace("\x7f", "\\u007f"))


def say(text: str, *, err: bool = False) -> None:
    click.echo(safe(text), err=err)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, datetime):
        return display.relative(value)
    if isinstance(value, bytes):
        return safe(display.preview(value))
    return "-" if value is None else safe(value)


def print_table(
    heads: Sequence[str], rows: Iterable[Sequence[object]], empty: str, *, cut: Sequence[str] = ()
) -> None:
    """One line for each row. Only the columns `cut` are shortened to fit a terminal, so ids stay whole."""
    from rich.cells import cell_len, set_cell_size
    from rich.console import Console

    values = list(rows)
    if not values:
        say(empty, err=True)
        return
    lines = [[head.upper() for head in heads], *([_cell(value) for value in row] for row in values)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = [all(type(value) is int for value in column) for column in zip(*values, strict=True)]
    if sys.stdout.isatty() and cut:
        shortened = [heads.index(head) for head in cut]
        fixed = sum(width for n, width in enumerate(widths) if n not in shortened) + _GAP * (len(heads) - 1)
        for n in shortened:
            widths[n] = min(widths[n], max((Console().width - fixed) // len(cut), _NARROWEST_CUT))

    def fitted(text: str, width: int, right: bool) -> str:
        if cell_len(text) > width:
            return set_cell_size(text, width - 1) + "…"
        return text.rjust(width) if right else set_cell_size(text, width)

    for number, line in enumerate(lines):
        text = (" " * _GAP).join(map(fitted, line, widths, numeric)).rstrip()
        click.echo(click.style(text, bold=True) if number == 0 else text)


def print_fields(fields: Mapping[str, object]) -> None:
    """What is None is left out."""
    shown = {name: value for name, value in fields.items() if value is not None}
    for name, value in shown.items():
        text = f"{display.timestamp(value)} ({_cell(value)})" if isinstance(value, datetime) else _cell(value)
        click.echo(click.style(name.ljust(max(map(len, shown)) + _GAP), bold=True) + text)


def print_block(title: str, text: str) -> None:
    click.echo(click.style(f"\n{title}", bold=True))
    click.echo(safe(text.expandtabs(), lines=True))


def print_bytes(title: str, data: bytes) -> None:
    rendering = display.render(data)
    cut = ", cut: --json has it whole" if rendering.cut else ""
    print_block(f"{title} ({rendering.kind}, {display.byte_size(rendering.size)}{cut})", rendering.text)


@contextmanager
def progress_bar(title: str) -> Iterator[OnProgress | None]:
    """A bar on standard error, if that is a terminal. It goes when the work is done."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.TextColumn(title), progress.BarColumn(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
