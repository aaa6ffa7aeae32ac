"""`soloq stats`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.frame import inspecting
from soloq.info import TaskState
from soloq.presentation import blockers, display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector
    from soloq.snapshots import QueueInfo

NO_QUEUES = "There are no queues yet. A queue appears with its first task."
_COUNTS = (*map(str, TaskState), "processed", "failed")
_SERVER_FACTS = (
    "redis_version",
    "uptime_in_seconds",
    "connected_clients",
    "used_memory",
    "maxmemory",
    "error",
)


@click.command()
@inspecting
def stats(inspector: Inspector, as_json: bool) -> None:
    """Show the state of all queues, and of Redis."""
    overview = inspector.overview()
    infos = overview.queues
    total = {count: sum(getattr(info, count) for info in infos) for count in _COUNTS}
    nodes = _nodes(inspector)
    if as_json:
        outage = {"shards_down": overview.shards_down, "unreachable": overview.unreachable}
        output.print_json({"total": total, "queues": infos, "redis": nodes} | outage)
        return
    rows = [_row(info) for info in infos]
    if len(rows) > 1:
        rows.append(["(all)", *total.values(), ""])
    output.print_table(["queue", *_COUNTS, "latency"], rows, "" if overview.shards_down else NO_QUEUES)
    click.echo("\nProcessed and failed are today's attempts (UTC)." if rows else "")
    if any(info.aggregating_is_estimate for info in infos):
        output.say("A ~ marks an estimate: that queue has over 5,000 groups.")
    _explain(infos)
    if overview.shards_down:
        output.say(blockers.partial_outage(overview))
    for address, facts in nodes.items():
        if "error" in facts:
            if address not in overview.shards_down:
                output.say(f"Redis at {address} {facts['error']}.")
            continue
        memory = display.byte_size(float(facts.get("used_memory", 0)))
        if limit := float(facts.get("maxmemory", 0)):
            memory += f" of {display.byte_size(limit)}"
        output.say(
            f"Redis {facts.get('redis_version', '')} at {address}: {memory} used, "
            f"{display.count(float(facts.get('connected_clients', 0)), 'connection')}, "
            f"up for {display.duration(float(facts.get('uptime_in_seconds', 0)))}."
        )


def _row(info: QueueInfo) -> list[object]:
    name = f"{info.queue} (paused)" if info.paused else info.queue
    counts = {count: getattr(info, count) for count in _COUNTS}
    if info.aggregating_is_estimate:
        counts["aggregating"] = display.state_count(info, "aggregating")
    return [name, *counts.values(), display.duration(info.latency)]


def _explain(infos: list[QueueInfo]) -> None:
    found = [(info, blocker) for info in infos if not info.paused for blocker in blockers.of_queue(info)]
    if unserved := [info.queue for info, blocker in found if blocker.reason == "no_worker"]:
        output.say(f"Tasks wait, and no worker serves: {display.one_line(', '.join(unserved))}")
    for info, blocker in found:
        if blocker.reason != "no_worker":
            output.say(f"Queue {info.queue!r}: {blocker.text}")


def _nodes(inspector: Inspector) -> dict[str, dict[str, str]]:
    nodes = inspector.redis_info()
    return {address: {f: info[f] for f in _SERVER_FACTS if f in info} for address, info in nodes.items()}
