"""`soloq stream`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import click
import msgspec

from soloq.cli import frame, output
from soloq.cli.common import Failure
from soloq.cli.parsing import DURATION
from soloq.cli.task_ids import locate_one
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector


@click.command()
@click.argument("id")
@click.option(
    "--queue", "-q", shell_complete=frame.complete_queue, help="Without it, every queue is searched."
)
@click.option("--after", metavar="CURSOR", help="Start after this event.")
@click.option("--follow/--no-follow", "-f", default=True, show_default=True, help="Wait for the task's end.")
@click.option("--timeout", type=DURATION, help="The longest wait for the next event.")
@click.option("--text", is_flag=True, help="Print only the values, with strings joined as they come.")
@frame.inspecting
def stream(
    inspector: Inspector,
    id: str,
    queue: str | None,
    after: str | None,
    follow: bool,
    timeout: float | None,
    text: bool,
    as_json: bool,
) -> None:
    """Print the events that a task or a workflow's run emits, as they come.

    With --json, each line is one event. It exits with 1 if the task ends without succeeding.
    """
    from soloq.features.streams.reader import Reader

    queue, id = _locate(inspector, queue, id)
    reader = Reader(inspector.store, queue, id, after, timeout=timeout, follow=follow, masks_secrets=True)
    for event in reader.events():
        value = msgspec.json.encode(event.value).decode()
        if as_json:
            click.echo(json.dumps(asdict(event)))
        elif not text:
            emitter = "" if event.task_id == id else f"  {event.task_id}"
            output.say(
                f"{event.cursor}{emitter}  {event.kind}{'' if event.kind == 'retry' else f'  {value}'}"
            )
        elif event.kind == "data":
            click.echo(
                display.visible(event.value if isinstance(event.value, str) else f"{value}\n"), nl=False
            )
        else:
            click.echo("\n[retry]" if event.kind == "retry" else "")
        if event.kind == "end" and event.value != "succeeded":
            raise Failure(f"task {id!r} has ended as {event.value}")


def _locate(inspector: Inspector, queue: str | None, id: str) -> tuple[str, str]:
    from soloq.features.streams import store as streams

    try:
        return locate_one(inspector, queue=queue, ids=(id,), named=())
    except Failure:
        # A stream outlives its task.
        for name in [queue] if queue else inspector.queues():
            if inspector.store.run(streams.read(inspector.store, name, id, None, last=0)).status != "missing":
                return name, id
        raise
