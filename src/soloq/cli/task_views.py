"""Tasks as the terminal shows them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from soloq.cli import output
from soloq.features.workflows import presentation as runs
from soloq.info import Progress, TaskInfo, TaskState
from soloq.presentation import display
from soloq.snapshots import Blocker


def _due(info: TaskInfo) -> object:
    return display.standing(info) if info.waits_for else info.next_process_at


def _progress(progress: Progress | None) -> str | None:
    if progress is None:
        return None
    total = "" if progress.total is None else f"/{progress.total:g}"
    return f"{progress.done:g}{total} {progress.message}".rstrip()


def _status(info: TaskInfo) -> str:
    if info.orphaned:
        return "orphaned"
    return "being cancelled" if info.cancel_requested else "running"


_COLUMNS: dict[str, Callable[[TaskInfo], object]] = {
    "id": lambda info: info.id,
    "type": lambda info: info.type,
    "state": lambda info: info.state,
    "status": _status,
    "progress": lambda info: _progress(info.progress),
    "due": _due,
    "retried": lambda info: f"{info.retried}/{info.max_retry}",
    "failed": lambda info: info.last_failed_at,
    "error": lambda info: info.last_error and display.one_line(info.last_error),
    "completed": lambda info: info.completed_at,
    "result": lambda info: info.result,
    "payload": lambda info: info.payload,
}
_HEADS = {
    None: ["state"],
    TaskState.ACTIVE: ["status", "progress"],
    TaskState.SCHEDULED: ["due"],
    TaskState.RETRY: ["due", "retried", "error"],
    TaskState.ARCHIVED: ["failed", "error"],
    TaskState.COMPLETED: ["completed", "result"],
}


def print_list(tasks: list[TaskInfo], state: TaskState | None, empty: str) -> None:
    heads = ["id", "type", *_HEADS.get(state, ()), "payload"]
    rows = [[_COLUMNS[head](info) for head in heads] for info in tasks]
    output.print_table(heads, rows, empty, cut=[h for h in heads if h in ("error", "result", "payload")])


def print_detail(info: TaskInfo, blockers: Sequence[Blocker], related: runs.Related) -> None:
    output.print_fields(
        {
            "ID": info.id,
            "Queue": info.queue,
            "Type": info.type,
            "State": f"active ({_status(info)})" if info.state is TaskState.ACTIVE else info.state,
            "Blocked": " ".join(blocker.text for blocker in blockers) or None,
            "Due": _due(info),
            "Workflow": "`soloq workflow inspect` shows its steps" if related.is_run else None,
            "Step of": runs.run_ids(related.watchers) or None,
            "Scheduled for": info.scheduled_for,
            "Retried": f"{info.retried} of {info.max_retry}",
            "Timeout": display.duration(info.timeout) if info.timeout else None,
            "Deadline": info.deadline,
            "Retention": display.duration(info.retention) if info.retention else None,
            "Fair key": info.fair_key,
            "Priority": info.priority or None,
            "Tags": ", ".join(info.tags) or None,
            "Group": info.group,
            "Key": info.key,
            "Progress": _progress(info.progress),
            "Completed": info.completed_at,
            "Last failed": info.last_failed_at,
            "Last error": info.last_error,
        }
    )
    if info.headers:
        lines = [f"{name}: {text}".replace("\n", "\\n") for name, text in sorted(info.headers.items())]
        output.print_block("Headers", "\n".join(lines))
    output.print_bytes("Payload", info.payload)
    if info.result is not None:
        output.print_bytes("Result", info.result)
    if info.traceback:
        output.print_block("Traceback", info.traceback.rstrip())
