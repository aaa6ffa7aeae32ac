"""What the CLI and the dashboard ask before an action, and report after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from soloq.model.task_actions import TASK_ACTIONS
from soloq.model.task_filter import ALL_TASKS, FILTER_FIELDS, TaskFilter
from soloq.presentation import display
from soloq.snapshots import ArchiveLimits, BulkResult, KeyInfo, QueueInfo

_STILL_RUNNING = (
    "A task stays active until its handler ends, and a def handler cannot be interrupted. "
    "A workflow's run cleans up first."
)


def quoted(name: str) -> str:
    """A stored name, for use in a sentence."""
    return f"“{display.cut_middle(name, 100)}”"


def conditions(where: TaskFilter) -> str:
    """The filter as words that follow "tasks", with a leading space."""
    return "".join(f" {FILTER_FIELDS[name]['phrase']} {quoted(v)}" for name, v in where.conditions().items())


def question_for_all(
    action: str, count: int, queue: str, state: str | None, group: str | None, where: TaskFilter
) -> str:
    """Such as: Delete the 6 pending tasks of type “a” in queue “default”?"""
    which = f"{display.count(count, f'{state} task' if state else 'task')}{conditions(where)}"
    which += f" in group {quoted(group)}" if group else ""
    return f"{action.title()} the {which} in queue {quoted(queue)}?"


def chosen_tasks(ids: Sequence[str], queue: str, state: str = "") -> str:
    """Such as: task “a” in queue “default”."""
    noun = f"{state} task".lstrip()
    which = f"{noun} {quoted(ids[0])}" if len(ids) == 1 else display.count(len(ids), f"selected {noun}")
    return f"{which} in queue {quoted(queue)}"


def archive_warning(kind: str, count: int, info: QueueInfo, limits: ArchiveLimits) -> str:
    """That so many more "failed" or "cancelled" tasks will pass a limit of the archive, if they will."""
    if kind == "cancelled":
        most, there, noun = limits.max_cancelled, info.cancelled, "cancelled task"
    else:
        most, there, noun = limits.max_count or 0, info.archived - info.cancelled, "task"
    if not count or (kind != "cancelled" and not most) or there + count <= most:
        return ""
    return (
        f"The archive keeps {display.count(most, noun)}, so up to {there + count - most:,} will be deleted."
    )


def limits_apply(action: str, state: str | None, read_queues: Callable[[], Sequence[QueueInfo]]) -> bool:
    """Whether the action may run tasks that wait for a limit. Ask first, since it makes them pending."""
    if action != "run" or state not in (None, "scheduled"):
        return False
    return any("limit" in info.waiting for info in read_queues())


def report(
    action: str,
    result: BulkResult,
    queue: str,
    state: str | None = None,
    *,
    only_id: str | None = None,
    where: TaskFilter = ALL_TASKS,
    limited: bool = False,
) -> str:
    """What an action on tasks did. `state` is where they were expected; `limited` is from `limits_apply`."""
    said: list[str] = []

    def tasks(count: int, noun: str = "task") -> str:
        which = f"{noun} {quoted(display.short_id(only_id))}" if only_id and count else None
        matching = "" if said else conditions(where)
        return f"{which or display.count(count, noun)}{matching} in queue {quoted(queue)}"

    finished, refused = result.done - result.stopping, result.skipped - result.moved
    if finished or not (result.stopping or result.moved):
        said.append(f"{TASK_ACTIONS[action].done} {tasks(finished)}.")
    if finished and limited:
        said.append("Limits still apply: a task whose limit has no room goes back to wait.")
    if result.stopping:
        said.append(f"Asked {tasks(result.stopping, 'running task')} to stop. {_STILL_RUNNING}")
    if result.moved:
        which = display.count(result.moved, "task") if said else tasks(result.moved)
        said.append(f"Skipped {which} that had changed or {f'left the {state} state' if state else 'ended'}.")
    if refused:
        said.append(f"Skipped {refused:,}{' more' if result.moved else ''}.")
    return " ".join(said)


class KeyAction(NamedTuple):
    """The one thing that can be done to a key in its present state."""

    do: str
    label: str
    effect: str


def key_action(key: KeyInfo) -> KeyAction:
    """How to make this key free."""
    lets_in = "The next duplicate is accepted. No task is changed."
    if key.cooling:
        return KeyAction("free", "End cooling", lets_in)
    if key.policy == "timed" or key.state in (None, "archived", "completed"):
        return KeyAction("free", "Release lock", lets_in)
    return KeyAction(
        "cancel",
        "Cancel tasks",
        "The tasks are archived as cancelled. A running one is asked to stop, and keeps the key until then.",
    )


def key_name(key: KeyInfo, *, show_text: bool = True) -> str:
    """The key, for use in a sentence."""
    return quoted((show_text and display.key_text(key)) or key.name)


def key_question(do: str, key: KeyInfo, *, show_text: bool = True) -> tuple[str, str]:
    """The question, which names the key and counts the tasks to be cancelled, and a sentence of details."""
    name = key_name(key, show_text=show_text)
    details = f"The key has type {quoted(key.type)} in queue {quoted(key.queue)}."
    if do == "free":
        return f"{'End the cooling period' if key.cooling else 'Release the lock'} of key {name}?", details
    behind = f", with {key.waiting:,} waiting behind it" if key.waiting else ""
    details += f" Task {display.short_id(key.holder)} holds it{behind}."
    return f"Cancel the {display.count(key.waiting + 1, 'task')} of key {name}?", details


def key_cancel_report(cancelled: int, after: KeyInfo | None, queue: str, name: str) -> str:
    """What cancelling a key's tasks did. `after` is the key as it was read afterwards."""
    stopping = min(cancelled, int(after is not None and not after.cooling and after.state == "active"))
    if after is None:
        key = f"Key {name} is free."
    elif stopping:
        key = f"It keeps key {name} until then."
    elif after.frees_at:
        status = "cooling" if after.cooling else "locked"
        key = f"Key {name} is still {status}, and frees {display.relative(after.frees_at)}."
    else:
        key = f"Task {display.short_id(after.holder)} now holds key {name}."
    return f"{report('cancel', BulkResult(cancelled, stopping=stopping), queue)} {key}"
