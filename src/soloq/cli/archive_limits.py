"""`soloq queue archive-limits`."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any

import click

from soloq.cli import output
from soloq.cli.frame import complete_queue, confirm, inspecting, yes_option
from soloq.cli.parsing import Parsed
from soloq.model.typed_input import duration, whole_number
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector

_DEFAULT = "default"


def _or_default(name: str, parse: Callable[[str], object]) -> Parsed:
    return Parsed(f"{name}|{_DEFAULT}", lambda text: text if text == _DEFAULT else parse(text))


@click.command("archive-limits")
@click.argument("queue", shell_complete=complete_queue)
@click.option("--max-age", type=_or_default("duration", duration), help="Such as 30d. By default 90d.")
@click.option("--max-count", type=_or_default("count", whole_number), help="Of failed tasks. By default any.")
@click.option("--max-cancelled", type=_or_default("count", whole_number), help="By default 10000.")
@yes_option
@inspecting
def archive_limits(inspector: Inspector, queue: str, yes: bool, as_json: bool, **given: Any) -> None:
    """Show or change how long a queue keeps archived tasks, and how many."""
    # The inspector would take a misspelt name, and leave the queue that was meant as it is.
    (info,) = inspector.stats([queue])
    limits = inspector.archive_limits(queue)
    changes = {
        name: None if value == _DEFAULT else value for name, value in given.items() if value is not None
    }
    if changes:
        from soloq.inspector.archive import changed_limits

        wanted = changed_limits(limits, changes)
        lowered = any((getattr(wanted, name) or inf) < (getattr(limits, name) or inf) for name in changes)
        if lowered and info.archived:
            tasks = display.count(info.archived, "archived task")
            confirm(f"Queue {queue!r} has {tasks}. Delete those that are past the new limits?", yes)
        limits = inspector.set_archive_limits(queue, **changes)
    if as_json:
        output.print_json(limits)
        return
    output.print_fields(
        {
            "Queue": queue,
            "Max age": display.duration(limits.max_age),
            "Max count": limits.max_count or "no limit",
            "Max cancelled": limits.max_cancelled,
        }
    )
