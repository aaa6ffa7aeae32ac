"""`soloq task list`, `find`, `errors` and `fair-keys`, and the options that choose tasks."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from soloq.cli import frame, output, task_views, unique
from soloq.cli.common import Exit
from soloq.cli.frame import inspecting
from soloq.info import TaskState
from soloq.model.task_filter import EXACT_FIELDS, FILTER_FIELDS, TaskFilter
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector

Command = Callable[..., None]

STATE = click.Choice([state.value for state in TaskState])


def filter_options(command: Command) -> Command:
    """Adds an option for each field of TaskFilter. The command gets them as one value, `where`."""

    @functools.wraps(command)
    def with_filter(**options: Any) -> None:
        given = {name: options.pop(name) for name in FILTER_FIELDS}
        # A blank value stays an error: from an unset shell variable, it would widen an action to all tasks.
        trimmed = {
            name: value and (value if name in EXACT_FIELDS else value.strip())
            for name, value in given.items()
        }
        command(where=TaskFilter(**trimmed), **options)

    for name, about in reversed(list(FILTER_FIELDS.items())):
        flags = [f"--{name.replace('_', '-')}", *["-t"] * (name == "type")]
        click.option(*flags, help=about["help"])(with_filter)
    return with_filter


def state_options(command: Command) -> Command:
    """Adds the options that choose a queue, a state, a group and a filter."""

    @functools.wraps(command)
    def with_state(**options: Any) -> None:
        if options["state"] is None and not options["where"].spans_states:
            raise click.UsageError(f"Missing option '--state' / '-s'. Choose from: {', '.join(TaskState)}.")
        command(**options)

    state_option = click.option(
        "--state", "-s", type=STATE, help="Required, unless --tag or --fair-key is given."
    )
    group_option = click.option("--group", "-g", help="The group, for the state aggregating.")
    return frame.queue_option(state_option(group_option(filter_options(with_state))))


def print_hints(
    inspector: Inspector, queue: str, state: str | None, group: str | None, where: TaskFilter, matched: bool
) -> None:
    """Say what else the user may have meant: the type as a prefix, or another queue."""
    looser = None if matched else where.looser()
    while looser and not (count := inspector.count(queue, state, where=looser, group=group)):
        looser = looser.looser()
    if looser:
        output.say(f"--type {looser.type!r} would match {display.count(count, 'task')}.", err=True)
    # With no --queue, the default queue's tasks could pass for all that there are.
    is_named = click.get_current_context().get_parameter_source("queue") is not ParameterSource.DEFAULT
    if is_named and (matched or not where.spans_states):
        return
    others = [
        info.queue for info in inspector.stats() if info.queue != queue and (not state or info.count(state))
    ]
    if where.spans_states:
        tenant = TaskFilter(tag=where.tag, fair_key=where.fair_key)
        others = [other for other in others if inspector.tasks(other, state, where=tenant, size=1).items]
    if others:
        names = display.one_line(", ".join(others))
        which = "such" if where.spans_states else state
        output.say(
            f"Other queues have {which} tasks{' too' * matched}. Name one with --queue: {names}", err=True
        )


@click.command("list")
@state_options
@frame.page_option
@frame.size_option
@inspecting
def list_tasks(
    inspector: Inspector,
    queue: str,
    state: str | None,
    group: str | None,
    where: TaskFilter,
    page: int,
    size: int,
    as_json: bool,
) -> None:
    """List or search the tasks of a state: the next to run first, or the last that were archived."""
    if not size:
        tasks = list(inspector.iter_tasks(queue, state, group=group, where=where))
        total = len(tasks)
    elif where:
        with output.progress_bar("Search") as progress:
            found = inspector.search(
                queue, state, where, group=group, page=page, size=size, progress=progress
            )
        tasks, total = found.items, found.total or 0
    else:
        found = inspector.tasks(queue, state, group=group, page=page, size=size)
        tasks, total = found.items, found.total or 0
    if as_json:
        output.print_json(tasks)
        return
    empty = f"No such tasks in queue {queue!r}" + " on this page" * (page > 1) + "."
    task_views.print_list(tasks, TaskState(state) if state else None, empty)
    if where and total:
        output.say(f"Found {display.count(total, 'matching task')}.", err=True)
    if size and page * size < total:
        output.say(f"There are more: --page {page + 1}, or --size 0 for all.", err=True)
    print_hints(inspector, queue, state, group, where, matched=total > 0)


@click.command()
@click.argument("text")
@frame.queues_option
@click.option(
    "--size", type=click.IntRange(1, 10_000), default=100, show_default=True, help="The most to show."
)
@inspecting
def find(inspector: Inspector, text: str, queues: tuple[str, ...], size: int, as_json: bool) -> None:
    """Search every queue and state for TEXT, such as an id or an order's number.

    It looks in ids, types, payloads, results, errors, tags, fair keys, groups, runs and uniqueness keys.
    """
    with output.progress_bar("Search") as progress:
        found = inspector.search_all(text, queues or None, limit=size, progress=progress)
    if as_json:
        output.print_json(found)
    else:
        task_views.print_findings(found)
        if found.keys:
            click.echo()
            unique.print_keys(found.keys, "", with_queue=True)
        said = f"{display.found(found)} among {display.count(found.searched, 'task')}."
        output.say(f"{said} {display.not_searched(found)}", err=True)
    if not (found.total or found.keys):
        click.get_current_context().exit(Exit.NOT_FOUND)


@click.command("fair-keys")
@frame.queue_option
@click.option("--size", type=click.IntRange(1, 100), default=10, show_default=True, help="The most to show.")
@inspecting
def fair_keys(inspector: Inspector, queue: str, size: int, as_json: bool) -> None:
    """Show whose tasks fill a queue: the fair keys with the most pending or blocked tasks."""
    largest = inspector.fair_keys(queue, size)
    if as_json:
        output.print_json(largest)
        return
    rows = [
        [each.fair_key, each.pending, display.blocked(each), display.duration(each.oldest_age)]
        for each in largest
    ]
    empty = f"No pending or blocked task in queue {queue!r} has a fair key."
    output.print_table(["fair key", "pending", "blocked", "oldest wait"], rows, empty)


@click.command()
@frame.queue_option
@click.option(
    "--state", "-s", type=click.Choice(["retry", "archived"]), default="archived", show_default=True
)
@filter_options
@inspecting
def errors(inspector: Inspector, queue: str, state: str, where: TaskFilter, as_json: bool) -> None:
    """Count failed tasks by type and error, the latest failure first."""
    with output.progress_bar("Search") as progress:
        groups = inspector.error_groups(queue, state, where, progress=progress)
    if as_json:
        output.print_json(groups)
        return
    rows = [[group.count, group.last_failed_at, group.type, group.error] for group in groups]
    output.print_table(["tasks", "last failed", "type", "error"], rows, f"No such tasks in queue {queue!r}.")
    if groups:
        output.say(
            f"To run one: soloq task runall -q {shlex.quote(queue)} -s {state} -t TYPE --error-like ERROR",
            err=True,
        )
    print_hints(inspector, queue, state, None, where, matched=bool(groups))
