"""`soloq cron`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.actions import add_commands
from soloq.cli.common import Exit, Failure
from soloq.cli.frame import AliasedGroup, inspecting, page_option, size_option
from soloq.features.schedules.actions import ScheduleActions
from soloq.features.schedules.presentation import last_skip, schedule_status
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector

_LARGEST_PAGE = 10_000
_COLUMNS = (
    "name",
    "spec",
    "type",
    "status",
    "next",
    "last enqueued",
    "skipped",
    "last skip",
    "options",
    "payload",
)


@click.group(cls=AliasedGroup)
def cron() -> None:
    """List, store, pause, run and backfill schedules."""


@cron.command("list")
@click.argument("text", default="")
@click.option("--overdue", is_flag=True, help="Only those that are overdue.")
@page_option
@click.option(
    "--size", default=0, type=click.IntRange(0, _LARGEST_PAGE), help="How many on a page. 0 lists all."
)
@inspecting
def list_entries(inspector: Inspector, text: str, overdue: bool, page: int, size: int, as_json: bool) -> None:
    """List schedules, Go's too, or those whose name contains TEXT."""
    found = inspector.find_schedules(text, overdue=overdue, page=page, size=size or _LARGEST_PAGE)
    entries = found.items
    while not size and (cursor := found.next_cursor):
        found = inspector.find_schedules(text, overdue=overdue, size=_LARGEST_PAGE, cursor=cursor)
        entries += found.items
    if as_json:
        output.print_json(entries)
        return
    output.print_table(
        _COLUMNS,
        [
            [
                *(e.id, e.spec, e.type, schedule_status(e), e.next, e.prev),
                *(e.skipped, last_skip(e), " ".join(e.options), e.payload),
            ]
            for e in entries
        ],
        "No schedule matches." if text or overdue or page > 1 else "There are no schedules.",
        cut=["options", "payload"],
    )
    if size and found.next_cursor:
        output.say(f"{len(entries):,} of {found.total:,}. --page {page + 1} lists the next.", err=True)


@cron.command()
@click.argument("entries", nargs=-1, required=True)
@page_option
@size_option
@inspecting
def history(inspector: Inspector, entries: tuple[str, ...], page: int, size: int, as_json: bool) -> None:
    """Show what schedules have enqueued, newest first."""
    pages = {id: inspector.schedule_history(id, page=page, size=size or _LARGEST_PAGE) for id in entries}
    unknown = [id for id in entries if not pages[id].total and inspector.schedule(id) is None]
    if unknown:
        raise Failure(f"there is no schedule {min(unknown)!r}: see soloq cron list", Exit.NOT_FOUND)
    if as_json:
        output.print_json({id: events.items for id, events in pages.items()})
        return
    rows = [
        [id, event.task_id, event.enqueued_at and display.timestamp(event.enqueued_at)]
        for id, events in pages.items()
        for event in events
    ]
    output.print_table(["name", "task", "enqueued"], rows, "Nothing is on this page of the history.")


add_commands(cron, ScheduleActions)
