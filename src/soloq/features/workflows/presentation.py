"""Workflow runs as people read them, and the signal values that people type."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from soloq.errors import UsageError
from soloq.features.workflows.timeline import SetAsideSignal, Stage, StepInfo, Timeline, Watcher
from soloq.features.workflows.values import UNDOS_NEED_KEY
from soloq.info import TaskInfo, WaitReason
from soloq.model import typed_input
from soloq.model.validation import brief
from soloq.presentation import display
from soloq.presentation.actions import quoted

LISTS = {
    "live": "Live",
    "held": "Held",
    "failed": "Failed or cancelled",
    "undo_failed": "Undo failed",
    "completed": "Completed",
    "all": "All",
}
TONES = {
    "waiting": "active",
    "succeeded": "completed",
    "failed": "archived",
    "lost": "archived",
    "timed_out": "retry",
    "cancelled": "retry",
}
"""For each state of a step, the state of a task whose colour it takes."""

RUN_TONES = TONES | dict.fromkeys(("held", "stopping", "cleaning up", "undoing", "archived by hand"), "retry")
RUN_TONES["undo failed"] = "archived"
"""The same for the states of a run that a task does not have."""

_STOPS = {"cancel": "was cancelled", "archive": "was archived by hand", "deadline": "passed its deadline"}
_STATES_BY_ERROR = {("retry", "RunHeldError"): "held", ("archived", "UndoFailedError"): "undo failed"}
_CHOOSE = "It ran clean-up of its own. To run it again, resume it where it failed, or rewind it to a step."
_HELD = "It is held until its code can go on. Fix what the error names, or guard an edit with flow.changed."
_HELD_ENDING = "A forced cancel skips the rest of its clean-up."
_REPEATS_SHOWN = 8
_STALLS = {"paused": "is paused", "no worker": "has no worker"}
_NAMES_SHOWN = 3
_RUNS_SHOWN = 20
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


def step_title(step: StepInfo) -> str:
    if step.kind == "sleep":
        return (
            f"sleep for {display.duration(((step.until or step.asked_at) - step.asked_at).total_seconds())}"
        )
    if step.kind == "race":
        return f"first of {', '.join(step.name.splitlines())}"
    return f"signal {quoted(step.name)}" if step.kind == "signal" else display.cut_middle(step.name, 100)


def marks(step: StepInfo) -> list[str]:
    """What sets a step apart from one that was simply awaited."""
    found = [
        step.undoes is not None and f"undoes step {step.undoes:,}",
        "detached" if step.kind == "detached" else step.started and "started",
        step.origin in ("joined", "replaced") and step.origin,
        step.cleans_up and "clean-up",
        step.signal_id and f"id {display.cut_middle(step.signal_id, 60)}",
        "undone" if step.undone else step.undo and "has an undo",
        step.rewound and "rewound",
    ]
    return [mark for mark in found if isinstance(mark, str) and mark]


def stage_marks(stage: Stage) -> list[str]:
    """Those that its steps share."""
    shared = [mark for mark in marks(stage.steps[0]) if all(mark in marks(step) for step in stage.steps)]
    return ["undo", *shared] if stage.kind == "undo" and stage.size > 1 else shared


def _some(names: Sequence[str], total: int) -> str:
    return ", ".join(names) + (f" and {total - len(names):,} more" if total > len(names) else "")


def title(stage: Stage) -> str:
    """What was awaited: tasks by their types, sleeps and signals."""
    if stage.race:
        return display.one_line(f"first of {', '.join(stage.race)}")
    titles = {step.name: step_title(step) for step in stage.steps}
    names = [titles.get(name) or display.cut_middle(name, 100) for name in stage.names[:_NAMES_SHOWN]]
    return _some(names, len(stage.names))


def under_way(stage: Stage) -> str:
    """What a fan-out's open steps are doing."""
    parts = [f"{stage.retrying:,} retrying"] if stage.retrying else []
    if stage.progress:
        parts.append(f"{stage.progress.done:,.0f} of {stage.progress.total or 0:,.0f} done inside them")
    return ", ".join(parts)


def counts(stage: Stage) -> str:
    """A fan-out's steps by state, and one of their errors."""
    states = ", ".join(
        f"{stage.counts[state]:,} {state_name(state)}" for state in TONES if state in stage.counts
    )
    notes = [stage.joined and f"{stage.joined:,} shared", under_way(stage), error_line(stage.error)]
    return " · ".join([states, *map(str, filter(None, notes))])


def step_state(step: StepInfo) -> str:
    """While the run waits for a task, the task's own state says more."""
    if step.is_child and step.task_state == "scheduled":
        return "waiting"
    if step.lost_race and step.state == "cancelled":
        return "lost the race"
    return "answered" if step.answered else str(step.task_state or state_name(step.state))


def step_tone(step: StepInfo) -> str:
    state = step_state(step)
    return "completed" if step.answered else state if state == step.task_state else TONES[step.state]


def took(step: Stage | StepInfo) -> str:
    return display.duration(((step.ended_at or datetime.now(UTC)) - step.asked_at).total_seconds())


def error_line(error: str | None, most: int = 200) -> str:
    """An error's first line. A step's traceback may follow it."""
    return display.one_line((error or "").strip().partition("\n")[0], most)


def outcome(step: StepInfo) -> str:
    """A step's error, progress, result or signal value, on one line."""
    if step.error or (step.failures and step.state == "waiting"):
        return error_line(step.error or step.failures[-1].error)
    if step.progress:
        return display.progress(step.progress) + " steps" * step.is_child
    return display.preview(step.result or b"")


def attempts(step: StepInfo) -> str:
    return display.count(step.failures[-1].attempt, "failed attempt") if step.failures else ""


def step_summary(step: StepInfo) -> str:
    return " · ".join(filter(None, [attempts(step), outcome(step)]))


def summary(stage: Stage) -> tuple[str, str, str]:
    """A stage's state, the tone of that, and its outcome."""
    if stage.winner:
        return state_name(stage.state), TONES[stage.state], f"{stage.winner} won"
    if stage.size > 1:
        return state_name(stage.state), TONES[stage.state], counts(stage)
    step = stage.steps[0]
    return step_state(step), step_tone(step), step_summary(step)


def _wait(stage: Stage) -> str:
    step = stage.steps[0]
    if stage.race:
        return f"waits for the {title(stage)}"
    if stage.size > 1:
        share = f"{stage.counts['waiting']:,} of {stage.size:,} steps"
        return f"waits for {share}: {title(stage)}" + (f" ({doing})" if (doing := under_way(stage)) else "")
    if step.kind == "sleep":
        return f"sleeps, and wakes {display.relative(step.until or stage.asked_at)}"
    if step.until:
        return f"waits for {title(stage)}, and times out {display.relative(step.until)}"
    doing = "retrying" if stage.retrying else outcome(step) if step.progress else ""
    return f"waits for {title(stage)}" + (f" ({doing})" if doing else "")


def state_of(task: TaskInfo) -> str:
    """Redis keeps a waiting run as a scheduled task, and a failed one as archived."""
    if state := _STATES_BY_ERROR.get((task.state, (task.last_error or "").partition(":")[0])):
        return state
    if task.state == "archived":
        return "archived by hand" if task.ended == "archived" else str(task.ended)
    return "waiting" if task.waits_for is WaitReason.WORKFLOW else str(task.state)


def run_state(run: Timeline) -> str:
    return run.phase if run.phase and not run.task.ended else state_of(run.task)


def activity(run: Timeline) -> str:
    """What a run does or waits for now, in a few words."""
    if run.waiting_for is None or run.task.waits_for is not WaitReason.WORKFLOW:
        said = display.standing(run.task)
    elif run.phase == "stopping":
        said = "waits for its steps to stop"
    else:
        said = _wait(run.waiting_for) + " to undo its work" * (run.phase == "undoing")
    cause = _STOPS[run.stopped_by] if run.stopped_by else "has failed" if run.phase == "undoing" else None
    return f"{cause}, and {'is ready to go on' if said == 'ready' else said}" if cause else said


def standing(run: Timeline) -> str:
    return with_stall(activity(run), run.task, run.stalled_queues)


def with_stall(said: str, task: TaskInfo, stalled: Mapping[str, str]) -> str:
    """A run that cannot start does not read as ready."""
    if task.ended or task.state == "active" or not (why := stalled.get(task.queue)):
        return said
    return f"{'cannot go on' if said == 'ready' else said}; its queue {_STALLS[why]}"


def stalls(run: Timeline) -> list[str]:
    """A sentence for each queue that holds up the run."""
    return [
        f"Queue {quoted(queue)} {_STALLS[why]}, so "
        + ("this run cannot go on." if queue == run.task.queue else "its steps there cannot start.")
        for queue, why in run.stalled_queues.items()
    ]


def progress(task: TaskInfo) -> str:
    """Its tasks that have ended, of those asked for so far."""
    return f"{task.progress.done:,.0f} of {task.progress.total or 0:,.0f}" if task.progress else ""


def _by_type(counts: Mapping[str, int]) -> str:
    names = [display.cut_middle(name, 100) + f" ({n:,})" * (n > 1) for name, n in counts.items()]
    return _some(names[:_REPEATS_SHOWN], len(names))


def _about_undos(run: Timeline) -> str:
    if run.phase == "undo failed":
        left = _by_type(run.undos_left) or "none"
        return f"Undos still to run: {left}. Running the run again only finishes the undoing."
    if run.undos_left and run.task.state == "archived":
        return f"It was ended with no clean-up, so these undos have not run: {_by_type(run.undos_left)}."
    if run.undos_done and not run.undos_left and (run.task.ended or run.phase == "held"):
        kept = f" Not undone, since they have no undo: {_by_type(run.without_undo)}."
        return "Its stored undos have all run." + kept * bool(run.without_undo)
    return f"It is being undone after: {error_line(run.undoing_after, 600)}" if run.undoing_after else ""


def advice(run: Timeline) -> str:
    """What an operator must know before acting on this run, if anything."""
    said = _CHOOSE if run.needs_choice else ""
    if run.phase == "held":
        said = f"{_HELD} {_HELD_ENDING if run.stopped_by else 'A cancel runs its stored undos.'}"
    elif (run.phase == "undo failed" and run.task.key) or (
        run.phase and run.undos_left and run.task.waits_for_key
    ):
        said = f"{UNDOS_NEED_KEY} {said}"
    return f"{_about_undos(run)} {said}".strip()


def set_aside(signal: SetAsideSignal) -> str:
    return f"{quoted(signal.name)} with {display.preview(signal.value)}: {error_line(signal.error)}"


def repeats(steps: Sequence[StepInfo]) -> str:
    """The steps that would run again, with alike ones counted together."""
    states = ("undone" if s.undone else state_name(s.state) + " as clean-up" * s.cleans_up for s in steps)
    alike = Counter(zip(map(step_title, steps), states, strict=True))
    parts = [f"{name} ({f'{n:,} ' * (n > 1)}{state})" for (name, state), n in alike.items()]
    more = sum(list(alike.values())[_REPEATS_SHOWN:])
    return (", ".join(parts[:_REPEATS_SHOWN]) or "none") + (f" and {more:,} more" if more else "")


def past_moment(text: str) -> datetime:
    """A time, a day in UTC, or how long ago, such as 2h."""
    text = text.strip().removesuffix(" ago")
    try:
        if "-" not in text:
            return datetime.now(UTC) - timedelta(seconds=typed_input.duration(text))
        # The pages show times in UTC, so one that is copied from them needs no zone.
        moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except (UsageError, ValueError, OverflowError):
        raise UsageError(
            f"{brief(text)} is not a time: write it like 2h, 7d, 2030-01-31 or 2030-01-31T09:00:00+02:00"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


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
