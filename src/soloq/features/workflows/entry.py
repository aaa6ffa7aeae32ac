"""One step of a run, as its journal knows it."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

from soloq.features.workflows import records
from soloq.features.workflows.records import Asked, How, Status

State: TypeAlias = Literal["waiting", "succeeded", "failed", "lost", "timed_out", "cancelled"]

_STATES: dict[Status, State] = {
    **dict.fromkeys(("open", "again", "planned"), "waiting"),
    **dict.fromkeys(("ok", "cooling"), "succeeded"),
    **dict.fromkeys(
        ("failed", "run_failed", "undo_failed", "too_large", "unstarted", "cleaned_up", "forgotten"), "failed"
    ),
    **dict.fromkeys(("lost", "deleted"), "lost"),
    **dict.fromkeys(("cancelled", "abandoned", "outrun"), "cancelled"),
    "timed_out": "timed_out",
}


class Entry(msgspec.Struct, gc=False, eq=False):
    """One step, with all that the journal says of it. A step that is repeated keeps its entry."""

    number: int
    asked: Asked
    identity: bytes
    first_number: int
    """It gives the step its id."""
    position: int = 0
    """In `Journal.order`."""
    arguments: bytes = b""
    """Its payload, if that was small enough to keep."""
    status: Status = "open"
    data: bytes = b""
    failures: bytes = b""
    ended_at: int = 0
    task_id: str = ""
    how: How = "created"
    began: bool = False
    """Whether any attempt of its task has begun."""
    began_as: int = 0
    """Its number when it began, if that was only after it had been asked for again."""
    earlier_task: str = ""
    """The task to run again if the step is repeated."""
    was_run: bool = False
    """Whether that task is a child run, whose journal must still be there."""
    repeats: bool = False
    """Whether a body that asks for it starts it again."""
    required: bool = True
    """Whether a body must ask for it before any new step."""
    ordered: bool = True
    """Whether it must also do so before any later step."""
    matched: bool = False
    """Whether the body has asked for it."""
    told_to_stop: bool = False
    lost_race: bool = False
    late: bool = False
    """Whether it had not ended when the run was cancelled."""
    interrupted: bool = False
    """Whether its await raises the cancel."""
    unreadable: bool = False
    signal_id: str = ""
    undo: records.Undo | None = None
    undo_entry: Entry | None = None
    """Its undo, once that has been started."""

    @property
    def state(self) -> State:
        state = _STATES[self.status]
        return "cancelled" if self.told_to_stop and state == "failed" else state

    @property
    def is_undone(self) -> bool:
        undo = self.undo_entry
        return undo is not None and undo.status in ("ok", "cooling", "too_large")


def error_of(entry: Entry) -> tuple[str, str | None]:
    """A failed step's error, and its traceback if the journal has it."""
    error, _, traceback = entry.data.decode(errors="replace").partition("\0")
    return error, traceback or None
