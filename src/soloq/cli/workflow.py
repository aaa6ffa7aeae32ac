"""`soloq workflow`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from soloq.cli import frame, output
from soloq.cli.common import Exit, Failure
from soloq.cli.frame import AliasedGroup, inspecting
from soloq.cli.task import locate_one, naming_tasks
from soloq.features.workflows import presentation as runs
from soloq.presentation import display

if TYPE_CHECKING:
    from collections.abc import Callable

    from soloq.features.workflows.timeline import Stage, StepInfo
    from soloq.inspector.inspector import Inspector
    from soloq.snapshots import Page

_LARGEST_PAGE = 10_000


@click.group(cls=AliasedGroup)
def workflow() -> None:
    """List workflow runs, show their steps, and signal, cancel or retry them."""


def _read(read: Callable[..., Page[Any]], page: int, size: int) -> list[Any]:
    """One page, or with a size of 0, all of them."""
    found = read(page=page, size=size) if size else read(size=_LARGEST_PAGE)
    items = list(found)
    while not size and found.next_cursor is not None:
        items += (found := read(size=_LARGEST_PAGE, cursor=found.next_cursor))
    if found.next_cursor is not None:
        output.say(f"Showing {len(items):,} of {found.total:,}. --page {page + 1} has more.", err=True)
    return items


@workflow.command("list")
@click.option("--state", "-s", type=click.Choice(runs.LISTS), default="live", show_default=True)
@click.option("--queue", "-q", shell_complete=frame.complete_queue, help="Only this queue's runs.")
@frame.page_option
@frame.size_option
@inspecting
def list_runs(
    inspector: Inspector, state: Any, queue: str | None, page: int, size: int, as_json: bool
) -> None:
    """List the runs that have started, queue by queue and newest first."""
    found = _read(lambda **window: inspector.runs(queue, state, **window), page, size)
    if as_json:
        return output.print_json(found)
    detail = "error" if state == "failed" else "payload"
    rows = [
        [
            *(
                run.id,
                run.queue,
                run.type,
                runs.progress(run),
                runs.standing_in_list(run, inspector.timeline),
            ),
            display.one_line(run.last_error or "") if state == "failed" else run.payload,
        ]
        for run in found
    ]
    heads = ["id", "queue", "type", "steps", "status", detail]
    return output.print_table(heads, rows, f"No {state} runs.", cut=[detail])


def _stage_row(stage: Stage) -> list[object]:
    step = stage.steps[0]
    if stage.size > 1:
        state, task, detail = runs.state_name(stage.state), f"{stage.size:,} tasks", runs.counts(stage)
    else:
        state, task, detail = runs.step_state(step), _task(step), runs.outcome(step)
    return [stage.number, runs.title(stage), state, stage.asked_at, runs.took(stage), task, detail]


def _task(step: StepInfo) -> str:
    return (step.task_id or "") + ("" if step.origin in (None, "created") else f" ({step.origin})")


@workflow.command()
@naming_tasks
@inspecting
def inspect(inspector: Inspector, as_json: bool, **given: Any) -> None:
    """Show a run as a timeline of its steps."""
    run = inspector.timeline(*locate_one(inspector, **given))
    if as_json:
        return output.print_json(run)
    task, parents = run.task, inspector.runs_of(run.task.queue, run.task.id)
    output.print_fields(
        {
            "ID": task.id,
            "Queue": task.queue,
            "Type": task.type,
            "State": f"{runs.state_of(task)} ({runs.standing(run)})",
            "Started": run.started_at,
            "Ended": run.ended_at,
            "Step of": runs.run_ids(parents) or None,
            "Unread signals": ", ".join(run.unread_signals) or None,
            "Payload": task.payload,
            "Result": task.result,
            "Last error": task.last_error and display.one_line(task.last_error, 1000),
        }
    )
    click.echo()
    heads = ["stage", "awaited", "state", "began", "took", "task", "outcome"]
    return output.print_table(heads, map(_stage_row, run.stages), "It has no steps.", cut=["outcome"])


@workflow.command()
@naming_tasks
@click.option("--stage", type=click.IntRange(0), help="Only this stage of the timeline, such as a fan-out.")
@click.option("--state", "-s", type=click.Choice(list(runs.TONES)), help="Only the steps in this state.")
@frame.page_option
@frame.size_option
@inspecting
def steps(
    inspector: Inspector, stage: int | None, state: Any, page: int, size: int, as_json: bool, **given: Any
) -> None:
    """List a run's steps one by one."""
    queue, id = locate_one(inspector, **given)
    found = _read(lambda **at: inspector.run_steps(queue, id, stage=stage, state=state, **at), page, size)
    if as_json:
        return output.print_json(found)
    rows = [
        [s.number, s.name or s.kind, runs.step_state(s), runs.took(s), s.queue, _task(s), runs.outcome(s)]
        for s in found
    ]
    heads = ["step", "name", "state", "took", "queue", "task", "outcome"]
    return output.print_table(heads, rows, "No such steps.", cut=["outcome"])


def _report(queue: str, id: str, message: str, as_json: bool) -> None:
    if as_json:
        output.print_json({"queue": queue, "id": id, "message": message})
    else:
        output.say(message)


@workflow.command()
@click.argument("id")
@click.argument("name")
@click.option("--value", "-v", default="", help="JSON, or else plain text.")
@click.option(
    "--queue", "-q", shell_complete=frame.complete_queue, help="Without it, every queue is searched."
)
@inspecting
def signal(inspector: Inspector, id: str, name: str, value: str, queue: str | None, as_json: bool) -> None:
    """Send a run the signal NAME. One that comes early is kept."""
    sent = runs.signal_value(value)
    queue, id = locate_one(inspector, queue=queue, ids=(id,), named=())
    run = inspector.timeline(queue, id)
    inspector.signal_run(queue, id, name, sent)
    _report(queue, id, runs.signal_report(name, sent), as_json)
    if not (run.waiting_for and run.waiting_for.kind == "signal" and run.waiting_for.names == [name]):
        output.say(
            f"The run does not wait for it now, so it is kept. Status: {runs.standing(run)}.", err=True
        )


@workflow.command()
@naming_tasks
@click.option("--force", is_flag=True, help="End it without its clean-up.")
@inspecting
def cancel(inspector: Inspector, force: bool, as_json: bool, **given: Any) -> None:
    """Cancel a run, and the steps that only it needs. Repeating this does no more."""
    queue, id = locate_one(inspector, **given)
    inspector.cancel_run(queue, id, force=force)
    _report(queue, id, runs.cancel_report(force), as_json)


@workflow.command()
@naming_tasks
@inspecting
def retry(inspector: Inspector, as_json: bool, **given: Any) -> None:
    """Run a failed or cancelled run again. The steps that succeeded are not repeated."""
    task = inspector.task(*locate_one(inspector, **given))
    if task.state != "archived":
        raise Failure(f"run {task.id!r} has not failed: it is {runs.state_of(task)}", Exit.REFUSED)
    inspector.run_task(task.queue, task.id, state="archived")
    _report(task.queue, task.id, runs.RETRY_REPORT, as_json)
