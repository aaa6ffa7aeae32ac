"""Tasks as the terminal shows them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from soloq.cli import output
from soloq.features.workflows import presentation as runs
from soloq.info import TaskInfo, TaskState
from soloq.presentation import display
from soloq.snapshots import Blocker, Findings

_COLUMNS: dict[str, Callable[[TaskInfo], object]] = {
    "id": lambda info: info.id,
    "type": lambda info: info.type,
    "state": lambda info: info.state,
    "status": display.standing,
    "progress": lambda info: info.progress and display.progress(info.progress),
    "retried": lambda info: f"{info.retried}/{info.max_retry}",
    "error": lambda info: (error := display.last_error(info)) and display.one_line(error),
    "result": lambda info: info.result,
    "payload": lambda info: info.payload,
}
_HEADS = {
    None: ["state", "status"],
    TaskState.ACTIVE: ["status", "progress"],
    TaskState.SCHEDULED: ["status"],
    TaskState.RETRY: ["status", "retried", "error"],
    TaskState.ARCHIVED: ["status", "error"],
    TaskState.COMPLETED: ["status", "result"],
}


def print_list(tasks: list[TaskInfo], state: TaskState | None, empty: str) -> None:
    heads = ["id", "type", *_HEADS.get(state, ()), "payload"]
    rows = [[_COLUMNS[head](info) for head in heads] for info in tasks]
    output.print_table(heads, rows, empty, cut=[h for h in heads if h in ("error", "result", "payload")])


def print_findings(found: Findings) -> None:
    heads = ["queue", "id", "type", "state", "status", "found in", "error", "payload"]
    rows = [[*display.match_row(m), _COLUMNS["error"](m.task), m.task.payload] for m in found.matches]
    output.print_table(heads, rows, "No stored task matches.", cut=["error", "payload"])


def print_detail(info: TaskInfo, blockers: Sequence[Blocker], related: runs.Related) -> None:
    output.print_fields(
        {
            "Id": info.id,
            "Queue": info.queue,
            "Type": info.type,
            "State": info.state,
            **dict(display.facts(info)),
            "Blocked": " ".join(blocker.text for blocker in blockers) or None,
            "Workflow": "`soloq workflow inspect` shows its steps" if related.is_run else None,
            "Step of": runs.run_ids(related.watchers) or None,
            "Last error": display.last_error(info),
        }
    )
    if info.failures:
        output.print_block("Failed attempts", "\n".join(map(display.failure, info.failures)))
    if info.headers:
        lines = [f"{name}: {text}".replace("\n", "\\n") for name, text in sorted(info.headers.items())]
        output.print_block("Headers", "\n".join(lines))
    output.print_bytes("Payload", info.payload)
    if info.result is not None:
        output.print_bytes("Result", info.result)
    if info.traceback:
        output.print_block("Traceback", info.traceback.rstrip())
