"""Why nothing is happening to a queue or a task, in the words that every interface uses."""

from __future__ import annotations

from collections.abc import Sequence

from soloq.info import TaskInfo
from soloq.presentation import display
from soloq.snapshots import Blocker, Overview, QueueInfo, ServerInfo

_AWAITED = {"key": "a key", "limit": "a limit", "workflow": display.RUN_AWAITS}
_TASK_WAITS = {
    "key": "Another task holds its uniqueness key. It starts after that task, and any others ahead of it.",
    "limit": "A limit turned it back. It starts when the limit has room for it.",
    "workflow": "It is a workflow's run, and waits for its steps, a signal or the end of a sleep.",
}
_RUNNABLE = ("pending", "scheduled", "retry", "aggregating")
_PAUSED = Blocker("paused", "paused", "The queue is paused, so no task starts until it is resumed.")
_NO_WORKER = "No worker serves this queue"
_START_ONE = "Start one with this queue in its --queue option. Quiet and draining workers take no tasks."


def of_queue(info: QueueInfo) -> list[Blocker]:
    """What holds up a queue's tasks, the most urgent first."""
    found = [_PAUSED] if info.paused else []
    if info.workers == 0 and info.has_work:
        found.append(Blocker("no_worker", "no worker", f"{_NO_WORKER}, and it has work. {_START_ONE}"))
    if backlog := info.waiting.get("handler"):
        example = f", such as {display.one_line(backlog.oldest_type, 120)!r}" if backlog.oldest_type else ""
        text = (
            f"Workers had no handler for {display.count(backlog.count, 'task')}{example}. "
            "Such tasks are tried again for a day, and then archived."
        )
        found.append(Blocker("handler", f"no handler for {backlog.count:,}", text))
    for reason, awaited in _AWAITED.items():
        if backlog := info.waiting.get(reason):
            wait = f"{'waits' if backlog.count == 1 else 'wait'} for {awaited}"
            text = f"{display.count(backlog.count, 'task')} {wait}."
            if backlog.oldest_age:
                text += f" The longest wait is {display.duration(backlog.oldest_age)}."
            found.append(Blocker(reason, f"{backlog.count:,} {wait}", text))
    return found


def of_task(task: TaskInfo, info: QueueInfo, servers: Sequence[ServerInfo]) -> list[Blocker]:
    """What keeps a task from starting, apart from its due time. `servers` are those that serve its queue."""
    if task.state not in _RUNNABLE:
        return []
    found = []
    if task.waits_for:
        found.append(Blocker(str(task.waits_for), display.standing(task), _TASK_WAITS[task.waits_for]))
    if info.paused:
        found.append(_PAUSED)
    if info.workers == 0:
        found.append(Blocker("no_worker", "no worker", f"{_NO_WORKER}. {_START_ONE}"))
    # A group's members are merged, and need no handler of their own.
    elif servers and not task.group and all(server.can_handle(task.type) is False for server in servers):
        text = (
            f"No worker of this queue has a handler for type {display.one_line(task.type, 120)!r}. "
            "Deploy the code that defines it, or check the type's spelling."
        )
        found.append(Blocker("handler", "no handler", text))
    return found


def standing(task: TaskInfo, info: QueueInfo, servers: Sequence[ServerInfo]) -> str:
    """`display.standing`, with what blocks the task. A blocked task does not read as ready."""
    labels = [each.label for each in of_task(task, info, servers) if each.reason != task.waits_for]
    return ", ".join(labels if labels and task.state == "pending" else [display.standing(task), *labels])


def first_state(info: QueueInfo) -> str:
    """The state to open a queue on: pending if it has such tasks, and otherwise where its trouble is."""
    likely = ("pending", "retry", *(["archived"] if info.failed else []), *display.STATES)
    return next((state for state in likely if info.count(state)), "pending")


def partial_outage(overview: Overview) -> str:
    """What is missing from an overview. Empty if nothing is."""
    if not overview.shards_down:
        return ""
    said = f"Redis at {', '.join(overview.shards_down)} does not answer, so its queues are left out"
    if not overview.has_all_names:
        return f"{said}. It also holds the list of queues, so the rest were found by their keys."
    return f"{said}: {display.one_line(', '.join(overview.unreachable), 400) or 'it has none'}."
