"""The actions on tasks. To add one, add its row here and its function in store/lua/inspect/actions.lua.

That gives `inspector.apply` and `apply_all`, `soloq task NAME` and `NAMEall`, and the dashboard's buttons.
So its name is one verb.
"""

from __future__ import annotations

from dataclasses import dataclass

_WAITING = ("pending", "scheduled", "retry", "aggregating")


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskAction:
    """Where an action applies, and its words."""

    states: tuple[str, ...]
    """The states in which a task allows it."""
    only_if_named: tuple[str, ...] = ()
    """Those of `states` that the caller has to name."""
    help: str
    effect: str
    done: str
    harms: bool = False
    archives_as: str | None = None
    """The kind of archived task that it makes, whose limit may then delete older ones."""
    forced: str | None = None
    """What `force` changes, if it takes that."""


TASK_ACTIONS = {
    "run": TaskAction(
        states=("scheduled", "retry", "aggregating", "archived", "completed"),
        only_if_named=("completed",),
        help="Make tasks pending now.",
        effect="A task becomes pending now, whenever it was due.",
        done="Queued",
    ),
    "archive": TaskAction(
        states=(*_WAITING, "completed"),
        help="Archive tasks that are not running.",
        effect="An archived task does not run, unless you run it from the archive.",
        done="Archived",
        archives_as="failed",
        forced="Archive a workflow's run at once, with no clean-up.",
    ),
    "cancel": TaskAction(
        states=(*_WAITING, "active"),
        help="Stop tasks, running or waiting, and archive them as cancelled.",
        effect="A waiting task is archived. A running one is asked to stop, and is not retried.",
        done="Cancelled",
        harms=True,
        archives_as="cancelled",
        forced="End a workflow's run at once, with no clean-up.",
    ),
    "delete": TaskAction(
        states=(*_WAITING, "archived", "completed"),
        help="Delete tasks that are not running.",
        effect="This cannot be undone.",
        done="Deleted",
        harms=True,
        forced="Delete a workflow's live run too, with no clean-up.",
    ),
}

STATES_FOR = {name: action.states for name, action in TASK_ACTIONS.items()} | {
    "reschedule": ("pending", "scheduled", "retry")
}
"""The states in which a task allows each action."""


@dataclass(frozen=True, slots=True)
class Selection:
    """The tasks that `Inspector.select` counted. Their ids stay in Redis for ten minutes, for one action."""

    count: int
    token: str
