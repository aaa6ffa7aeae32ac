"""`soloq server`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from soloq.cli import output
from soloq.cli.frame import AliasedGroup, confirm, for_each, inspecting, yes_option
from soloq.errors import UsageError
from soloq.presentation import servers as words

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector


@click.group(cls=AliasedGroup)
def server() -> None:
    """List, quiet and stop worker processes."""


@server.command("list")
@inspecting
def list_servers(inspector: Inspector, as_json: bool) -> None:
    """List the worker processes that are alive, Go's too."""
    servers = inspector.servers()
    if as_json:
        output.print_json(servers)
        return
    rows = [
        [
            each.host,
            str(words.pid(each)),
            words.status(each),
            f"{len(each.active_workers)}/{each.concurrency}",
            each.started,
            each.supervisor_pid and str(each.pid),
            each.id,
            " ".join(f"{queue}={weight}" for queue, weight in each.queues.items())
            + (" (strict)" if each.strict_priority else ""),
        ]
        for each in servers
    ]
    heads = ["host", "pid", "status", "busy", "started", "child", "id", "queues"]
    output.print_table(heads, rows, "No worker is running. Start one with: soloq worker APP", cut=["queues"])


def _order(inspector: Inspector, order: str, names: tuple[str, ...], yes: bool, as_json: bool) -> None:
    give = inspector.quiet_server if order == "quiet" else inspector.stop_server
    running, ordered = inspector.servers(), []

    def act(name: str) -> None:
        found = [s for s in running if name in (s.id, f"{s.host}:{s.pid}", f"{s.host}:{words.pid(s)}")]
        if len({each.control_id for each in found}) > 1:
            raise UsageError(f"several workers are {name!r}. Name one by its id, from `soloq server list`.")
        if found and found[0].control_id:
            confirm(f"{order.title()} {words.name(found[0])}? {words.effect(order, found[0])}", yes)
        ordered.append(give((found[0].control_id or found[0].id) if found else name))
        if not as_json:
            output.say(words.report(order, ordered[-1]))

    try:
        for_each(names, act)
    finally:
        if as_json:
            output.print_json(ordered)


@server.command()
@click.argument("workers", nargs=-1, required=True)
@yes_option
@inspecting
def quiet(inspector: Inspector, workers: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Tell workers to take no more tasks. Name each by its id, or as HOST:PID."""
    _order(inspector, "quiet", workers, yes, as_json)


@server.command()
@click.argument("workers", nargs=-1, required=True)
@yes_option
@inspecting
def stop(inspector: Inspector, workers: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Tell workers to finish their running tasks and exit. Name each by its id, or as HOST:PID."""
    _order(inspector, "stop", workers, yes, as_json)
