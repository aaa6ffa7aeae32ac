"""`soloq workflow`."""

from __future__ import annotations

import os
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

from soloq.cli import frame, output
from soloq.cli.actions import add_commands
from soloq.cli.common import Exit, safe, url_option
from soloq.cli.frame import AliasedGroup, inspecting
from soloq.cli.parsing import Parsed
from soloq.cli.task_ids import locate_one, naming_tasks
from soloq.features.workflows import presentation as runs
from soloq.features.workflows.actions import RunActions
from soloq.presentation import display

if TYPE_CHECKING:
    from collections.abc import Callable

    from soloq.features.workflows.timeline import Stage, StepInfo
    from soloq.inspector.inspector import Inspector
    from soloq.snapshots import Page

_LARGEST_PAGE = 10_000
_PAST = Parsed("time", runs.past_moment)


@click.group(cls=AliasedGroup)
def workflow() -> None:
    """List workflow runs, show their steps, and signal, cancel, resume or rewind them."""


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
@click.option(
    "--state", "-s", type=click.Choice(list(runs.LISTS)), help="[default: live, or all in a search]"
)
@click.option("--queue", "-q", shell_complete=frame.complete_queue, help="Only this queue's runs.")
@click.option("--workflow", "-w", help='Only runs of this type, or of those with a prefix: "billing.*".')
@click.option("--tag", help="Only runs with this tag.")
@click.option("--text", help="Only runs with this text in their arguments or their error.")
@click.option("--since", type=_PAST, help="Only runs that started or ended since: 2h, 7d or 2030-01-31.")
@click.option("--until", type=_PAST, help="Only runs that started or ended before.")
@frame.page_option
@frame.size_option
@inspecting
def list_runs(
    inspector: Inspector, state: Any, queue: str | None, page: int, size: int, as_json: bool, **where: Any
) -> None:
    """List the runs that have started, newest first."""
    from soloq.features.workflows.rows import rows

    is_search = any(where.values())
    state = state or ("all" if is_search else "live")
    found = _read(lambda **window: inspector.runs(queue, state, **where, **window), page, size)
    if as_json:
        return output.print_json(found)
    detail = "error" if state in ("failed", "held", "undo_failed") else "payload"
    table = [
        [
            *(run.id, run.queue, run.type, runs.progress(run), standing),
            runs.error_line(display.last_error(run)) if detail == "error" else run.payload,
        ]
        for run, standing, _ in inspector.store.run(rows(inspector.store, found))
    ]
    empty = f"No {'' if state == 'all' else f'{state} '}runs{' match' * is_search}."
    return output.print_table(["id", "queue", "type", "steps", "status", detail], table, empty, cut=[detail])


def _stage_row(stage: Stage) -> list[object]:
    state, _, outcome = runs.summary(stage)
    first = stage.steps[0]
    number, task = (
        (stage.number, _marked(f"{stage.size:,} steps", runs.stage_marks(stage)))
        if stage.size > 1
        else (first.number, _task(first))
    )
    return [number, runs.title(stage), state, stage.asked_at, runs.took(stage), task, outcome]


def _marked(text: str, marks: list[str]) -> str:
    return f"{text} ({', '.join(marks)})".strip() if marks else text


def _task(step: StepInfo) -> str:
    return _marked(step.task_id or "", runs.marks(step))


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
            "State": runs.run_state(run),
            "Status": None if task.ended else runs.standing(run),
            "Started": run.started_at,
            "Ended": run.ended_at,
            "Restarts": run.restarts or None,
            "Step of": runs.run_ids(parents) or None,
            "Tags": ", ".join(task.tags) or None,
            "Unread signals": ", ".join(run.unread_signals) or None,
            "Payload": task.payload,
            "Result": task.result,
        }
    )
    for sentence in filter(None, [runs.advice(run), *runs.stalls(run)]):
        output.say(sentence)
    if run.set_aside:
        output.print_block("Signals set aside", "\n".join(map(runs.set_aside, run.set_aside)))
    if error := display.last_error(task):
        output.print_block("Last error", error[:4000])
    click.echo()
    heads = ["number", "awaited", "state", "began", "took", "task", "outcome"]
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
        [
            s.number,
            s.name or s.kind,
            runs.step_state(s),
            runs.took(s),
            s.queue,
            _task(s),
            runs.step_summary(s),
        ]
        for s in found
    ]
    heads = ["step", "name", "state", "took", "queue", "task", "outcome"]
    return output.print_table(heads, rows, "No such steps.", cut=["outcome"])


@workflow.command()
@click.argument("id")
@click.argument("number", type=click.IntRange(0))
@frame.any_queue_option
@inspecting
def step(inspector: Inspector, id: str, number: int, queue: str | None, as_json: bool) -> None:
    """Show a step's arguments, its whole result and its failed attempts."""
    found = inspector.run_step(*locate_one(inspector, queue=queue, ids=(id,), named=()), number)
    if as_json:
        return output.print_json(found)
    output.print_fields(
        {
            "Step": runs.step_title(found),
            "State": runs.step_state(found),
            "Task": _task(found) or None,
            "Queue": found.queue,
            "Began": found.asked_at,
            "Ended": found.ended_at,
            "Progress": found.progress and display.progress(found.progress),
        }
    )
    for title, data in ("Arguments", found.arguments), ("Result", found.result):
        if data is not None:
            output.print_bytes(title, data)
    if found.failures:
        output.print_block("Failed attempts", "\n".join(map(display.failure, found.failures)))
    if found.error:
        output.print_block("Error", "\n\n".join(filter(None, [found.error, found.traceback])))
    return None


@workflow.command()
@click.argument("target", metavar="APP")
@frame.queues_option
@url_option
@frame.json_option
def check(target: str, queues: tuple[str, ...], url: str | None, as_json: bool) -> None:
    """Before a deploy: replay the live runs against APP's code, and list those that it would hold.

    It writes nothing. The exit code is 1 if any run would be held.
    """
    from soloq.features.workflows.check import check_runs
    from soloq.supervisor.child import in_place_of
    from soloq.supervisor.target import load_app

    sys.path.insert(0, os.getcwd())
    if url:
        # The app's module may need it as it loads.
        os.environ["SOLOQ_URL"] = url
    app = load_app(target)
    store = app.client.store
    redirect = store.redirected(in_place_of(store, url)) if url else nullcontext()
    with redirect, output.progress_bar("Replaying") as progress:
        report = store.run(check_runs(app, queues, progress))
    if as_json:
        output.print_json(report)
    else:
        for group in report.held:
            examples = ", ".join(group.run_ids[:3]) + (" and more" if group.run_ids[3:] else "")
            title = f"{display.count(len(group.run_ids), 'run')} of {group.workflow} in queue {group.queue}"
            output.print_block(safe(f"{title}: {group.reason}"), f"{group.error}\nRuns: {examples}")
        held = sum(len(group.run_ids) for group in report.held)
        verdict = f"This code would hold {held:,} of them." if held else "This code would hold none."
        output.say(f"Replayed {display.count(report.checked, 'live run')}. {verdict}")
    if report.held:
        click.get_current_context().exit(Exit.FAILED)


add_commands(workflow, RunActions)
