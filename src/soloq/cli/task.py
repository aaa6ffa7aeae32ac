"""`soloq task`."""

from __future__ import annotations

import os
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from soloq.cli import frame, output, task_views
from soloq.cli.common import Exit, Failure, failure_of
from soloq.cli.frame import AliasedGroup, inspecting
from soloq.cli.parsing import DURATION, TIME
from soloq.cli.task_enqueue import enqueue
from soloq.cli.task_search import STATE, Command, errors, list_tasks, print_hints, state_options
from soloq.features.workflows import presentation as runs
from soloq.model.task_filter import TaskFilter
from soloq.presentation import actions as words
from soloq.snapshots import BulkResult

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector
    from soloq.store.inspection.actions import Action

_ERRORS_SHOWN = 5


@click.group(cls=AliasedGroup, commands=[enqueue, list_tasks, errors])
def task() -> None:
    """List, search, inspect, enqueue, run, archive, cancel and delete tasks."""


def naming_tasks(command: Command) -> Command:
    queue_option = click.option(
        "--queue", "-q", shell_complete=frame.complete_queue, help="Without it, every queue is searched."
    )
    id_option = click.option(
        "--id", "-i", "named", multiple=True, help="A task's id, in place of an argument."
    )
    return click.argument("ids", nargs=-1)(queue_option(id_option(command)))


def _locate(inspector: Inspector, queue: str | None, **given: tuple[str, ...]) -> dict[str, list[str]]:
    """The ids, by queue."""
    ids = [*given["named"], *given["ids"]]
    if not ids:
        raise click.UsageError("Name a task by its id.")
    located: dict[str, list[str]] = {}
    for id in ids:
        if queue is not None and "…" not in id and "..." not in id:
            located.setdefault(queue, []).append(id)
            continue
        found = [info for info in inspector.find(id) if queue in (None, info.queue)]
        if not found and id.strip() and (longer := inspector.find(f"{id}...")):
            raise Failure(
                f"no task has the id {id!r}, but {longer[0].id!r} starts so. Give the whole id, or end "
                "its start with three dots.",
                Exit.NOT_FOUND,
            )
        if not found:
            raise Failure(
                f"no queue has a task {id!r}. One that succeeds is kept only for its retention.",
                Exit.NOT_FOUND,
            )
        if len({info.id for info in found}) > 1:
            raise Failure(
                f"{id!r} fits {len(found)} tasks, such as {found[0].id!r}: give the whole id", Exit.USAGE
            )
        if len(queues := [info.queue for info in found]) > 1:
            raise Failure(f"the queues {queues} each have a task {id!r}: choose with --queue", Exit.USAGE)
        located.setdefault(queues[0], []).append(found[0].id)
    return located


def locate_one(inspector: Inspector, **given: Any) -> tuple[str, str]:
    found = [(queue, id) for queue, ids in _locate(inspector, **given).items() for id in ids]
    if len(found) > 1:
        raise click.UsageError("Name only one task.")
    return found[0]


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
    _report("reschedule", BulkResult(done=1), as_json)


@task.command()
@naming_tasks
@click.option("--payload", "-l", required=True, help="The new payload.")
@inspecting
def update(inspector: Inspector, payload: str, as_json: bool, **given: Any) -> None:
    """Give a waiting or archived task another payload."""
    queue, id = locate_one(inspector, **given)
    inspector.update_payload(queue, id, os.fsencode(payload))
    _report("update", BulkResult(done=1), as_json)


def _report(
    action: str,
    result: BulkResult,
    as_json: bool,
    state: str | None = None,
    most_errors: int | None = None,
    *,
    limited: bool = False,
) -> None:
    if as_json:
        output.print_json(result)
    elif result.done or result.moved or not result.skipped or most_errors:
        output.say(words.report(action, result, state, limited=limited))
    frame.fail_with([failure_of(error) for error in islice(result.errors.values(), most_errors)])


def _add_commands(action: Action, summary: str) -> None:
    @task.command(action, help=summary)
    @naming_tasks
    @click.option("--state", "-s", type=STATE, help="Skip tasks that are no longer in this state.")
    @inspecting
    def on_some(inspector: Inspector, state: str | None, as_json: bool, **given: Any) -> None:
        located = _locate(inspector, **given)
        limited = words.limits_apply(action, state, lambda: inspector.stats(list(located)))
        parts = [inspector.apply(action, queue, ids, state=state) for queue, ids in located.items()]
        _report(action, sum(parts, BulkResult()), as_json, state, limited=limited)

    @task.command(
        f"{action}all", help=f"{action.title()} all tasks of a state or a tag, or those that match."
    )
    @state_options
    @frame.yes_option
    @inspecting
    def on_all(
        inspector: Inspector,
        queue: str,
        state: str | None,
        group: str | None,
        where: TaskFilter,
        yes: bool,
        as_json: bool,
    ) -> None:
        if not yes and (question := _question(inspector, action, queue, state, group, where)):
            frame.confirm(question, yes)
        limited = words.limits_apply(action, state, lambda: inspector.stats([queue]))
        with output.progress_bar(action.title()) as progress:
            result = inspector.apply_all(action, queue, state, group=group, where=where, progress=progress)
        if not as_json:
            print_hints(inspector, queue, state, group, where, matched=result.done + result.skipped > 0)
        _report(action, result, as_json, state, _ERRORS_SHOWN, limited=limited)


def _question(
    inspector: Inspector, action: Action, queue: str, state: str | None, group: str | None, where: TaskFilter
) -> str | None:
    """What to ask first, if the action deletes tasks."""
    from soloq.store.inspection.actions import STATES_BY_TAG, STATES_FOR

    if action == "run" or state not in (None, *STATES_FOR[action]):
        return None
    with output.progress_bar("Count") as progress:
        states = [state] if state else STATES_BY_TAG[action]
        count = sum(inspector.count(queue, each, where, group=group, progress=progress) for each in states)
    question = words.question_for_all(action, count, queue, state, group, where)
    if action == "delete":
        return question if count else None
    warning = words.archive_warning(
        action, count, inspector.stats([queue])[0], inspector.archive_limits(queue)
    )
    return warning and f"{warning} {question}"


_add_commands("run", "Make tasks pending now.")
_add_commands("archive", "Archive tasks that are not running.")
_add_commands("delete", "Delete tasks that are not running.")
_add_commands("cancel", "Stop tasks, running or waiting, and archive them as cancelled.")
