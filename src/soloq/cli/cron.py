"""`soloq cron`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.common import Exit, Failure
from soloq.cli.frame import AliasedGroup, inspecting, page_option, size_option
from soloq.features.schedules.presentation import last_skip, schedule_status
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector

_WHOLE_HISTORY = 10_000


@click.group(cls=AliasedGroup)
def cron() -> None:
    """List schedules and their history."""


@cron.command("list")
@inspecting
def list_entries(inspector: Inspector, as_json: bool) -> None:
    """List schedules, Go's too, with their status and skipped ticks."""
    entries = inspector.schedules()
    if as_json:
        output.print_json(entries)
        return
    output.print_table(
        ["entry", "spec", "type", "status", "next", "last", "skipped", "last skip", "options", "payload"],
        [
            [
                *(e.id, e.spec, e.type, schedule_status(e), e.next, e.last_tick or e.prev),
                *(e.skipped, last_skip(e), " ".join(e.options), e.payload),
            ]
            for e in entries
        ],
        "There are no schedules.",
        cut=["options", "payload"],
    )


@cron.command()
@click.argument("entry")
@inspecting
def forget(inspector: Inspector, entry: str, as_json: bool) -> None:
    """Stop listing a schedule whose app is gone."""
    if (found := inspector.schedule(entry)) and found.running:
        raise Failure(f"a process still runs the schedule {entry!r}: remove it from the app", Exit.REFUSED)
    if not inspector.forget_schedule(entry):
        raise Failure(f"there is no schedule {entry!r}: see soloq cron list", Exit.NOT_FOUND)
    if as_json:
        output.print_json({"id": entry, "forgotten": True})
    else:
        output.say(f"Forgot schedule {entry}.")


@cron.command()
@click.argument("entries", nargs=-1, required=True)
@page_option
@size_option
@inspecting
def history(inspector: Inspector, entries: tuple[str, ...], page: int, size: int, as_json: bool) -> None:
    """Show what schedules have enqueued, newest first."""
    pages = {id: inspector.schedule_history(id, page=page, size=size or _WHOLE_HISTORY) for id in entries}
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
    output.print_table(["entry", "task", "enqueued"], rows, "Nothing is on this page of the history.")
