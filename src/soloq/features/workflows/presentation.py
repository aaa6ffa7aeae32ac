"""Workflow runs as people read them, and the signal values that people type."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from soloq.errors import TaskNotFoundError, UsageError
from soloq.features.workflows.timeline import Stage, StepInfo, Timeline, Watcher
from soloq.info import TaskInfo, WaitReason
from soloq.model.validation import brief
from soloq.presentation import display
from soloq.presentation.actions import quoted

LISTS = "live", "failed", "completed"
TONES = {
    "waiting": "active",
    "succeeded": "completed",
    "failed": "archived",
    "lost": "archived",
    "timed_out": "retry",
    "cancelled": "retry",
}
"""For each state of a step, the state of a task whose colour it takes."""

_CANCELLED = "soloq: task cancelled"
_NAMES_SHOWN = 3
_RUNS_SHOWN = 20
# A list reads a run's journal to name its wait, which takes longer with each step.
_MOST_STEPS_READ = 1000
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Related(NamedTuple):
    """What a task has to do with workflows."""

    is_run: bool
    watchers: list[Watcher]


def run_ids(watchers: list[Watcher]) -> str:
    ids = list(dict.fromkeys(watcher.run_id for watcher in watchers))
    return ", ".join(ids[:_RUNS_SHOWN]) + (" and more" if ids[_RUNS_SHOWN:] else "")


def state_name(state: str) -> str:
    return state.replace("_", " ")


def title(stage: Stage) -> str:
    """What was awaited: a task's type, a sleep or a signal."""
    if stage.kind == "sleep":
        until = stage.steps[0].until or stage.asked_at
        return f"sleep for {display.duration((until - stage.asked_at).total_seconds())}"
    if stage.kind == "signal":
        return f"signal {quoted(stage.names[0])}"
    names = ", ".join(display.cut_middle(name, 100) for name in stage.names[:_NAMES_SHOWN])
    return names + (f" and {more:,} more" if (more := len(stage.names) - _NAMES_SHOWN) > 0 else "")


def counts(stage: Stage) -> str:
    """A fan-out's steps by state."""
    parts = [f"{stage.counts[state]:,} {state_name(state)}" for state in TONES if state in stage.counts]
    return ", ".join(parts) + (f" · {stage.joined:,} shared" if stage.joined else "")


def step_state(step: StepInfo) -> str:
    """While the run waits for a task, the task's own state says more."""
    return str(step.task_state) if step.task_state else state_name(step.state)


def took(step: Stage | StepInfo) -> str:
    return display.duration(((step.ended_at or datetime.now(UTC)) - step.asked_at).total_seconds())


def outcome(step: StepInfo) -> str:
    """A step's error, or else its result or signal value, on one line."""
    return display.one_line(step.error) if step.error else display.preview(step.result or b"")


def _wait(stage: Stage) -> str:
    until = stage.steps[0].until
    if stage.kind == "sleep":
        return f"sleeps, and wakes {display.relative(until or stage.asked_at)}"
    if stage.kind == "signal":
        return f"waits for {title(stage)}" + (f", and times out {display.relative(until)}" if until else "")
    share = f"{stage.counts['waiting']:,} of {stage.size:,} steps: " if stage.size > 1 else ""
    return f"waits for {share}{title(stage)}"


def state_of(task: TaskInfo) -> str:
    """Redis keeps a waiting run as a scheduled task, and a failed one as archived."""
    if task.state == "archived":
        return "cancelled" if task.last_error == _CANCELLED else "failed"
    return "waiting" if task.waits_for is WaitReason.WORKFLOW else str(task.state)


def standing(run: Timeline) -> str:
    """What a run does or waits for now, in a few words."""
    if run.waiting_for is None or run.task.waits_for is not WaitReason.WORKFLOW:
        return display.standing(run.task)
    return f"{'was cancelled, and ' * run.cancel_requested}{_wait(run.waiting_for)}"


def standing_in_list(task: TaskInfo, timeline: Callable[..., Timeline]) -> str:
    if task.waits_for is not WaitReason.WORKFLOW or task.progress is None:
        return display.standing(task)
    if (total := task.progress.total or 0) > _MOST_STEPS_READ:
        left = total - task.progress.done
        return f"waits for {display.count(left, 'step') if left else 'a signal, or sleeps'}"
    try:
        return standing(timeline(task.queue, task.id, only_waiting=True))
    except TaskNotFoundError:
        return "has just ended"


def progress(task: TaskInfo) -> str:
    """Its tasks that have ended, of those asked for so far."""
    return f"{task.progress.done:,.0f} of {task.progress.total or 0:,.0f}" if task.progress else ""


def signal_value(text: str) -> Any:
    """JSON, or else plain text. Nothing is None."""
    if not (text := text.strip()):
        return None
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        # As text, a mistyped object would pass unnoticed, and "False" would count as true.
        if text[0] in '{["':
            raise UsageError(f"the value {brief(text)} starts like JSON, but is not: {error}") from None
        if meant := _PYTHON_WORDS.get(text.title()):
            raise UsageError(f'the value is read as JSON: write {meant}, or "{text}" for the text') from None
        return text


def signal_report(name: str, value: Any) -> str:
    shown = "" if value is None else f" with the value {display.preview(msgspec.json.encode(value))}"
    return f"Sent signal {quoted(name)}{shown}."


def cancel_report(force: bool) -> str:
    if force:
        return "Cancelled the run, with no further clean-up."
    return "Cancelled the run. It may still run steps to clean up."


RETRY_REPORT = "Queued the run again. The steps that succeeded keep their results."
