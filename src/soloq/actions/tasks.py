"""Any action of model/task_actions.py, on chosen tasks or on all that match."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from soloq.actions import Actions, Caution, Question
from soloq.model.task_actions import TASK_ACTIONS, Selection
from soloq.model.task_filter import TaskFilter
from soloq.presentation import actions as words
from soloq.snapshots import BulkResult

_REPEATS = "This work has succeeded, and will be done a second time."


class TaskActions(Actions):
    """`soloq task` and `act/tasks`. Each method returns the result, and the message for it."""

    def on_ids(
        self, do: str, queue: str, ids: Sequence[str], state: str | None, *, force: bool = False
    ) -> tuple[BulkResult, str]:
        """Act on these tasks, but skip those that have left `state`."""
        which = words.chosen_tasks(ids, queue)
        question = self._question(do, queue, state, len(ids), f"{do.title()} {which}?", force)
        if question.warning or force or do == "delete":
            self.ask(question)
        repeated = self._confirm_repeats(do, queue, ids) if state is None else []
        limited = words.limits_apply(do, state, lambda: self.inspector.stats([queue]))
        others = [id for id in ids if id not in repeated]
        result = self.inspector.apply(do, queue, others, state=state, force=force)
        if repeated:
            result += self.inspector.apply(do, queue, repeated, state="completed")
        only_id = ids[0] if len(ids) == 1 else None
        return result, words.report(do, result, queue, state, only_id=only_id, limited=limited)

    def on_all(
        self,
        do: str,
        queue: str,
        state: str | None,
        group: str | None,
        where: TaskFilter,
        *,
        force: bool = False,
    ) -> tuple[BulkResult, str]:
        """Act on all tasks that match. After a question, those are only the ones that it counted."""
        only = self._confirm_all(do, queue, state, group, where, force)
        limited = words.limits_apply(do, state, lambda: self.inspector.stats([queue]))
        with self.progress(do.title()) as progress:
            result = self.inspector.apply_all(
                do, queue, state, group=group, where=where, only=only, force=force, progress=progress
            )
        return result, words.report(do, result, queue, state, where=where, limited=limited)

    def _confirm_all(
        self, do: str, queue: str, state: str | None, group: str | None, where: TaskFilter, force: bool
    ) -> Selection | None:
        count, _, token = (self.operator.earlier_answer(do.title()) or "").partition(":")
        if count.isdecimal():
            return Selection(int(count), token)
        # Counting takes a while, so first see whether the largest possible count would raise a question.
        (info,) = self.inspector.stats([queue])
        may_drop = self._archive_warning(do, queue, info.count(state) if state else info.size)
        if not self.asks(Caution.COMMAND if do == "delete" or may_drop else Caution.CLICK):
            return None
        with self.progress("Count") as progress:
            selection = self.inspector.select(do, queue, state, group=group, where=where, progress=progress)
        if selection.count:
            title = words.question_for_all(do, selection.count, queue, state, group, where)
            question = self._question(do, queue, state, selection.count, title, force)
            # A script too must confirm that it deletes tasks which it has not named.
            deletes = do == "delete" or question.caution is Caution.PERSON
            caution = Caution.COMMAND if deletes else Caution.CLICK
            self.ask(replace(question, shown=f"{selection.count}:{selection.token}", caution=caution))
        return selection

    def _question(
        self, do: str, queue: str, state: str | None, count: int, title: str, force: bool
    ) -> Question:
        action = TASK_ACTIONS[do]
        drops = self._archive_warning(do, queue, count)
        repeats = state in action.only_if_named
        return Question(
            do.title(),
            title,
            (action.forced if force else None) or action.effect,
            drops or _REPEATS * repeats,
            harms=action.harms or repeats or bool(drops),
            caution=Caution.PERSON if drops else Caution.CLICK,
        )

    def _archive_warning(self, do: str, queue: str, count: int) -> str:
        if not (kind := TASK_ACTIONS[do].archives_as):
            return ""
        (info,), limits = self.inspector.stats([queue]), self.inspector.archive_limits(queue)
        return words.archive_warning(kind, count, info, limits)

    def _confirm_repeats(self, do: str, queue: str, ids: Sequence[str]) -> list[str]:
        """The completed tasks among `ids`, if the operator confirms them. Otherwise the inspector refuses."""
        if "completed" not in TASK_ACTIONS[do].only_if_named:
            return []
        completed = [task.id for task in self.inspector.tasks_by_id(queue, ids) if task.state == "completed"]
        which = words.chosen_tasks(completed, queue, "completed") if completed else ""
        question = Question("Repeat", f"{do.title()} {which} again?", _REPEATS, caution=Caution.PERSON)
        return completed if completed and self.ask(question) else []
