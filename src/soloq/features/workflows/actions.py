"""What an operator can do to a run, from the command line or the dashboard."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import msgspec

from soloq.actions import PAGES_ONLY, Actions, Caution, Done, Question
from soloq.errors import RunCleanedUpError, TaskStateError
from soloq.features.workflows import presentation as runs
from soloq.features.workflows.timeline import StepInfo, Timeline
from soloq.presentation import display
from soloq.presentation.actions import quoted


def _name(id: str) -> str:
    return f"run {quoted(display.short_id(id))}"


def _done(queue: str, id: str, message: str) -> Done:
    return Done(message, {"queue": queue, "id": id, "message": message})


def _queued(queue: str, id: str, steps: list[StepInfo]) -> Done:
    return _done(queue, id, f"Queued {_name(id)} again. Steps that run again: {runs.repeats(steps)}.")


def _unawaited(run: Timeline, name: str) -> Question:
    if name in run.unread_signals:
        warning = f"The run has had a signal {quoted(name)} already, and has not read it yet."
    else:
        warning = f"The run does not wait for {quoted(name)} now. Status: {runs.standing(run)}."
    effect = "It is kept, and answers the run's next wait of that name."
    title = f"Send {quoted(name)} to {_name(run.task.id)} anyway?"
    return Question("Send anyway", title, effect, warning, caution=Caution.PERSON)


def _repeat_warning(steps: list[StepInfo]) -> str:
    count = sum(step.kind == "task" and step.state == "succeeded" and not step.undone for step in steps)
    return (
        f"{display.count(count, 'step')} that succeeded, with no undo since, will run again." if count else ""
    )


class RunActions(Actions):
    """Signal a run, cancel it, or run it again."""

    def signal(
        self,
        queue: str,
        id: str,
        name: str,
        *,
        value: Annotated[str, "-v", "JSON, or else plain text."] = "",
        signal_id: Annotated[str | None, "A run takes a signal with this id only once."] = None,
        version: Annotated[str | None, PAGES_ONLY] = None,
    ) -> Done:
        """Send a run the signal NAME. One that comes early is kept."""
        name, sent = name.strip(), runs.signal_value(value)
        run = self.inspector.timeline(queue, id, only_waiting=True)
        # The signal itself refuses a run that has ended, or that has changed since it was shown.
        if name not in run.awaited_signals and not run.task.ended and version in (None, run.version):
            self.ask(_unawaited(run, name))
        if not self.inspector.signal_run(queue, id, name, sent, id=signal_id, version=version):
            return _done(queue, id, f"Sent nothing: {_name(id)} has had a signal with that id already.")
        shown = "" if sent is None else f" with the value {display.preview(msgspec.json.encode(sent))}"
        return _done(queue, id, f"Sent signal {quoted(name)} to {_name(id)}{shown}.")

    def cancel(
        self, queue: str, id: str, *, force: Annotated[bool, "End it now, without its clean-up."] = False
    ) -> Done:
        """Cancel a run, and the steps that only it needs. Repeating this does no more."""
        if force:
            effect = "It is archived as cancelled. Its undos and the rest of its clean-up do not run."
            self.ask(Question("Skip clean-up", f"End {_name(id)} now?", effect, caution=Caution.PERSON))
        else:
            effect = "Its own steps are told to stop. Once they have, it cleans up and runs its undos."
            self.ask(Question("Cancel run", f"Cancel {_name(id)}?", effect, caution=Caution.CLICK))
        self.inspector.cancel_run(queue, id, force=force)
        after = ", with no further clean-up." if force else ". It ends once it has cleaned up."
        return _done(queue, id, f"Cancelled {_name(id)}{after}")

    def retry(self, queue: str, id: str) -> Done:
        """Run a failed or cancelled run again. A step that succeeded is repeated only if it was undone."""
        run = self._archived(queue, id)
        if run.needs_choice:
            return self._choose(queue, id)
        if run.phase == "undo failed":
            self.inspector.run_task(queue, id, state="archived")
            return _done(queue, id, f"Queued {_name(id)} to finish its undoing.")
        steps = self.inspector.steps_to_repeat(queue, id)
        if any(step.state == "succeeded" for step in steps):
            self._confirm(run, "Run again", f"Run {_name(id)} again?", steps, Caution.PERSON)
        self.inspector.run_task(queue, id, state="archived")
        return _queued(queue, id, steps)

    def resume(self, queue: str, id: str) -> Done:
        """Go on from where a run failed, even though it has run clean-up of its own."""
        run, steps = self._archived(queue, id), self.inspector.steps_to_repeat(queue, id)
        self._confirm(run, "Resume", f"Resume {_name(id)} where it failed?", steps, Caution.COMMAND)
        self.inspector.resume_run(queue, id)
        return _queued(queue, id, steps)

    def rewind(self, queue: str, id: str, step: int) -> Done:
        """Run a run that has ended again from step number STEP. It first shows what would run again."""
        run = self.inspector.timeline(queue, id, only_waiting=True)
        if not run.task.ended:
            raise TaskStateError(f"run {id!r} has not ended, so it cannot be rewound. Cancel it first.")
        steps = self.inspector.steps_to_repeat(queue, id, step)
        self._confirm(run, "Rewind", f"Rewind {_name(id)} to step {step:,}?", steps, Caution.COMMAND)
        self.inspector.rewind_run(queue, id, step)
        return _queued(queue, id, steps)

    def _archived(self, queue: str, id: str) -> Timeline:
        run = self.inspector.timeline(queue, id, only_waiting=True)
        if run.task.state != "archived":
            raise TaskStateError(f"run {id!r} has not failed: it is {runs.run_state(run)}")
        return run

    def _confirm(self, run: Timeline, verb: str, title: str, steps: list[StepInfo], caution: Caution) -> None:
        effect = f"Steps that run again: {runs.repeats(steps)}."
        shown = str(run.journal_bytes)
        question = Question(verb, title, effect, _repeat_warning(steps), shown=shown, caution=caution)
        if self.ask(question) not in (None, shown):
            warning = f"The run has gone on since you were asked. Nothing was done. {question.warning}"
            self.ask(replace(question, warning=warning), again=True)

    def _choose(self, queue: str, id: str) -> Done:
        first = self.inspector.run_steps(queue, id, size=1).items[0].number
        resumed, rewound = (self.inspector.steps_to_repeat(queue, id, step) for step in (None, first))
        warning = "This run has run clean-up of its own, such as a refund. Resuming does not take that back."
        effect = (
            f"Resuming runs again: {runs.repeats(resumed)}. Rewinding runs again: {runs.repeats(rewound)}."
        )
        choices = {"resume": "Resume where it failed", "rewind": "Rewind to its first step"}
        question = Question("Choose", f"How should {_name(id)} go on?", effect, warning, choices=choices)
        if (choice := self.ask(question)) == "resume":
            self.inspector.resume_run(queue, id)
        elif choice == "rewind":
            self.inspector.rewind_run(queue, id, first)
        else:
            raise RunCleanedUpError(
                f"run {id!r} has run clean-up of its own, so choose: `soloq workflow resume ID`, or "
                f"`soloq workflow rewind ID STEP`. {effect}"
            )
        return _queued(queue, id, resumed if choice == "resume" else rewound)
