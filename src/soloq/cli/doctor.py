"""`soloq doctor`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.common import Exit, safe
from soloq.cli.frame import inspecting, queues_option
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector
    from soloq.snapshots import Diagnosis

_COLOURS = {"error": "red", "warning": "yellow", "advice": "cyan", "repaired": "green"}


@click.command()
@queues_option
@click.option("--repair", is_flag=True, help="Repair the damage that is found.")
@inspecting
def doctor(inspector: Inspector, queues: tuple[str, ...], repair: bool, as_json: bool) -> None:
    """Check Redis's settings and the store's consistency.

    A queue that has work and no worker is an error too, unless it is paused.

    It works in small batches and is safe while producers and workers run. It exits with 1 if an error or a
    warning remains.
    """
    with output.progress_bar("Checking") as progress:
        found = inspector.diagnose(queues or None, repair=repair, progress=progress)
    remaining = [each for each in found if each.level != "advice" and not each.repaired]
    if as_json:
        output.print_json(found)
    else:
        for diagnosis in found:
            _show(diagnosis)
        output.say(_summary(remaining, repaired=any(each.repaired for each in found)))
    if remaining:
        click.get_current_context().exit(Exit.FAILED)


def _show(diagnosis: Diagnosis) -> None:
    label = "repaired" if diagnosis.repaired else diagnosis.level
    place = "" if diagnosis.queue is None else f"queue {diagnosis.queue!r}: "
    click.echo(click.style(label.ljust(10), fg=_COLOURS[label], bold=True) + safe(place + diagnosis.text))
    if examples := diagnosis.examples:
        more = ", ..." if diagnosis.count > len(examples) else ""
        output.say(f"{'':10}{diagnosis.count:,} found: {', '.join(examples)}{more}")


def _summary(remaining: list[Diagnosis], *, repaired: bool) -> str:
    if not remaining:
        return "All problems were repaired." if repaired else "No problem found."
    repairable = sum(each.repairable for each in remaining)
    remedy = f" soloq doctor --repair can fix {repairable} of them." if repairable else ""
    return f"{display.count(len(remaining), 'problem')} found.{remedy}"
