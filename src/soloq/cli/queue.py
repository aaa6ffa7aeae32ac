"""`soloq queue`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.actions.queues import QueueActions
from soloq.cli import output
from soloq.cli.actions import add_commands
from soloq.cli.archive_limits import archive_limits
from soloq.cli.frame import AliasedGroup, inspecting, queues_argument
from soloq.cli.stats import NO_QUEUES
from soloq.info import TaskState
from soloq.presentation import blockers, display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector


@click.group(cls=AliasedGroup, commands=[archive_limits])
def queue() -> None:
    """List, inspect, pause, resume and remove queues, and limit their archives."""


@queue.command("list")
@inspecting
def list_queues(inspector: Inspector, as_json: bool) -> None:
    """List the queues, and on a Cluster where each lives."""
    overview = inspector.overview()
    rows: dict[str, dict[str, object]] = {}
    for info in overview.queues:
        is_marked = info.aggregating_is_estimate and not as_json
        size = display.state_count(info, "size") if is_marked else info.size
        rows[info.queue] = {"queue": info.queue, "size": size, "paused": info.paused}
    if outage := blockers.partial_outage(overview):
        output.say(outage, err=True)
    for location in inspector.locations(rows):
        addresses = [node.address for node in location.nodes]
        rows[location.queue] |= {
            "slot": location.slot,
            "nodes": addresses if as_json else " ".join(addresses),
        }
    if as_json:
        output.print_json(list(rows.values()))
    else:
        heads = list(next(iter(rows.values()), ()))
        output.print_table(heads, [list(row.values()) for row in rows.values()], "" if outage else NO_QUEUES)


@queue.command()
@queues_argument
@inspecting
def inspect(inspector: Inspector, queues: tuple[str, ...], as_json: bool) -> None:
    """Show all figures of each queue."""
    infos = inspector.stats(queues, memory=True, workers=True)
    if as_json:
        output.print_json(infos)
        return
    for info in infos:
        if info is not infos[0]:
            click.echo()
        output.print_fields(
            {
                "Queue": info.queue,
                "Paused": info.paused,
                "Workers": info.workers,
                "Size": display.state_count(info, "size"),
                **{state.title(): display.state_count(info, state) for state in TaskState},
                "Groups": info.groups,
                "Keys held": info.keys_held,
                "Waiting for a key": info.waiting_for_key,
                "Latency": display.duration(info.latency),
                "Memory": None if info.memory_usage is None else display.byte_size(info.memory_usage),
                "Today": f"{info.processed:,} processed, {info.failed:,} failed",
                "Ever": f"{info.processed_total:,} processed, {info.failed_total:,} failed",
                "Dropped from the archive": display.archive_drops(info),
            }
        )
        for blocker in blockers.of_queue(info):
            output.say(blocker.text)


@queue.command()
@queues_argument
@click.option("--days", "-x", type=click.IntRange(1, 90), default=10, show_default=True)
@inspecting
def history(inspector: Inspector, queues: tuple[str, ...], days: int, as_json: bool) -> None:
    """Show the attempts of each day (UTC)."""
    stats = [day for history in inspector.histories(queues, days).values() for day in history]
    if as_json:
        output.print_json(stats)
        return
    rows = [
        [d.queue, d.date, d.processed, d.failed, f"{d.failed / d.processed:.2%}" if d.processed else None]
        for d in stats
    ]
    output.print_table(["queue", "date", "processed", "failed", "error rate"], rows, "")


add_commands(queue, QueueActions, many=True)
