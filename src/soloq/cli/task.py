"""`soloq task`."""

from __future__ import annotations

import os
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from soloq.actions import Done
from soloq.actions.tasks import TaskActions
from soloq.cli import frame, output, task_views
from soloq.cli.actions import Terminal, report
from soloq.cli.common import failure_of
from soloq.cli.frame import AliasedGroup, inspecting
from soloq.cli.parsing import DURATION, TIME
from soloq.cli.task_enqueue import enqueue
from soloq.cli.task_ids import locate, locate_one, naming_tasks
from soloq.cli.task_search import STATE, errors, fair_keys, find, list_tasks, print_hints, state_options
from soloq.features.workflows import presentation as runs
from soloq.model.task_actions import TASK_ACTIONS, TaskAction
from soloq.presentation import actions as words
from soloq.snapshots import BulkResult

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector

_ERRORS_SHOWN = 5


@click.group(cls=AliasedGroup, commands=[enqueue, list_tasks, find, errors, fair_keys])
def task() -> None:
    """List, search, inspect, enqueue, run, archive, cancel and delete tasks."""


@task.command()
@naming_tasks
@inspecting
def inspect(inspector: Inspector, as_json: bool, **given: Any) -> None:
    """Show all that is known of one task."""
    info = inspector.task(*locate_one(inspector, **given))
    if as_json:
        output.print_json(info)
    else:
        related = runs.Related(inspector.is_run(info.queue, info.id), inspector.runs_of(info.queue, info.id))
        task_views.print_detail(info, inspector.blockers(info), related)


@task.command()
@naming_tasks
@click.option("--process_in", "--delay", "delay", type=DURATION, help="Such as 90s or 1h30m.")
@click.option("--process_at", "--at", "at", type=TIME, help="In RFC 3339.")
@inspecting
def reschedule(
    inspector: Inspector, delay: float | None, at: datetime | None, as_json: bool, **given: Any
) -> None:
    """Give a waiting task another due time."""
    if (delay is None) == (at is None):
        raise click.UsageError("Say when to run it with one of --process_in and --process_at.")
    queue, id = locate_one(inspector, **given)
    inspector.reschedule_task(queue, id, delay=delay, at=at)
    _report_edit("Rescheduled", queue, id, as_json)


@task.command()
@naming_tasks
@click.option("--payload", "-l", required=True, help="The new payload.")
@inspecting
def update(inspector: Inspector, payload: str, as_json: bool, **given: Any) -> None:
    """Give a waiting or archived task another payload."""
    queue, id = locate_one(inspector, **given)
    inspector.update_payload(queue, id, os.fsencode(payload))
    _report_edit("Updated", queue, id, as_json)


def _report_edit(done: str, queue: str, id: str, as_json: bool) -> None:
    report(Done(f"{done} {words.chosen_tasks([id], queue)}.", BulkResult(done=1)), as_json)


def _report(outcomes: list[tuple[BulkResult, str]], as_json: bool, most_errors: int | None = None) -> None:
    """`outcomes` has a result and a message for each queue."""
    total = sum((result for result, _ in outcomes), BulkResult())
    if as_json:
        output.print_json(total)
    for result, message in () if as_json else outcomes:
        if result.done or result.moved or not result.skipped or most_errors:
            output.say(message)
    frame.fail_with([failure_of(error) for error in islice(total.errors.values(), most_errors)])


def _add_commands(do: str, action: TaskAction) -> None:
    force_option = click.option("--force", is_flag=True, help=action.forced, hidden=not action.forced)

    @task.command(do, help=action.help)
    @naming_tasks
    @click.option("--state", "-s", type=STATE, help="Skip tasks that are no longer in this state.")
    @force_option
    @frame.yes_option
    @inspecting
    def on_ids(
        inspector: Inspector, state: str | None, force: bool, yes: bool, as_json: bool, **given: Any
    ) -> None:
        actions, located = TaskActions(inspector, Terminal(yes)), locate(inspector, **given)
        _report([actions.on_ids(do, *each, state, force=force) for each in located.items()], as_json)

    @task.command(
        f"{do}all", help=f"{do.title()} all tasks of a state, a tag or a fair key, or those that match."
    )
    @state_options
    @force_option
    @frame.yes_option
    @inspecting
    def on_all(inspector: Inspector, force: bool, yes: bool, as_json: bool, **which: Any) -> None:
        result, message = TaskActions(inspector, Terminal(yes)).on_all(do, **which, force=force)
        if not as_json:
            print_hints(inspector, **which, matched=result.done + result.skipped > 0)
        _report([(result, message)], as_json, _ERRORS_SHOWN)


for _name, _action in TASK_ACTIONS.items():
    _add_commands(_name, _action)
