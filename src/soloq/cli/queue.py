"""`soloq queue`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.archive_limits import archive_limits
from soloq.cli.frame import AliasedGroup, confirm, for_each, inspecting, queues_argument, yes_option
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


@contextmanager
def _results(as_json: bool) -> Iterator[list[dict[str, object]]]:
    """What was done is printed even if a later queue fails."""
    results: list[dict[str, object]] = []
    try:
        yield results
    finally:
        if as_json:
            output.print_json(results)


def _set_paused(inspector: Inspector, queues: tuple[str, ...], as_json: bool, paused: bool) -> None:
    def act(name: str) -> None:
        # The inspector would pause a misspelt name, and leave the queue that was meant running.
        inspector.stats([name])
        changed = inspector.pause(name) if paused else inspector.resume(name)
        results.append({"queue": name, "paused": paused, "changed": changed})
        if not as_json:
            state = "paused" if paused else "running"
            output.say(f"Queue {name!r} is {'now' if changed else 'already'} {state}.")

    with _results(as_json) as results:
        for_each(queues, act)


@queue.command()
@queues_argument
@inspecting
def pause(inspector: Inspector, queues: tuple[str, ...], as_json: bool) -> None:
    """Stop workers from starting the queues' tasks."""
    _set_paused(inspector, queues, as_json, True)


@queue.command()
@queues_argument
@inspecting
def resume(inspector: Inspector, queues: tuple[str, ...], as_json: bool) -> None:
    """Let workers start the queues' tasks again."""
    _set_paused(inspector, queues, as_json, False)


@queue.command()
@queues_argument
@click.option("--force", "-f", is_flag=True, help="Delete its tasks too, unless some are running.")
@yes_option
@inspecting
def remove(inspector: Inspector, queues: tuple[str, ...], force: bool, yes: bool, as_json: bool) -> None:
    """Remove queues, with their keys, counters and completed tasks."""

    def act(name: str) -> None:
        if force and (size := inspector.stats([name])[0].size):
            confirm(f"Remove queue {name!r} and delete its {display.count(size, 'task')}?", yes)
        with output.progress_bar("Removing") as progress:
            deleted = inspector.delete_queue(name, force=force, progress=progress)
        results.append({"queue": name, "deleted": deleted})
        if not as_json:
            output.say(f"Removed queue {name!r} and {display.count(deleted, 'task')}.")

    with _results(as_json) as results:
        for_each(queues, act)
