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

_CLEANED_UP = "This run has run clean-up of its own, such as a refund. Resuming does not take that back."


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
    count = sum(s.kind == "task" and s.state == "succeeded" and not (s.undone or s.cleans_up) for s in steps)
    return f"{display.count(count, 'step')} that succeeded, with no undo since, will run again." * bool(count)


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
        stalls = "".join(f" {each}" for each in runs.stalls(self.inspector.timeline(queue, id, last=1)))
        self.inspector.cancel_run(queue, id, force=force)
        after = ", with no further clean-up." if force else f". It ends once it has cleaned up.{stalls}"
        return _done(queue, id, f"Cancelled {_name(id)}{after}")

    def retry(self, queue: str, id: str) -> Done:
        """Run a failed or cancelled run again. It asks first if that would repeat work, as after an undo."""
        run = self._archived(queue, id)
        return self._choose(queue, id) if run.needs_choice else self._resume(run)

    def resume(self, queue: str, id: str) -> Done:
        """Go on from where a run failed, even though it has run clean-up of its own."""
        return self._resume(self._archived(queue, id))

    def rewind(self, queue: str, id: str, step: int) -> Done:
        """Run a run that has ended again from step number STEP. It first shows what would run again."""
        run = self.inspector.timeline(queue, id, only_waiting=True)
        if not run.task.ended:
            raise TaskStateError(f"run {id!r} has not ended, so it cannot be rewound. Cancel it first.")
        if run.phase == "undo failed":
            raise TaskStateError(
                f"run {id!r} cannot be rewound before it is undone. Run it again to finish that."
            )
        steps = self.inspector.steps_to_repeat(queue, id, step)
        self._confirm(run, "Rewind", f"Rewind {_name(id)} to step {step:,}?", steps)
        self.inspector.rewind_run(queue, id, step)
        return _queued(queue, id, steps)

    def _archived(self, queue: str, id: str) -> Timeline:
        run = self.inspector.timeline(queue, id, only_waiting=True)
        if run.task.state != "archived":
            raise TaskStateError(f"run {id!r} has not failed: it is {runs.run_state(run)}")
        return run

    def _resume(self, run: Timeline) -> Done:
        queue, id = run.task.queue, run.task.id
        steps = self.inspector.steps_to_repeat(queue, id)
        if run.needs_choice:
            self._confirm(run, "Resume", f"Resume {_name(id)} where it failed?", steps, _CLEANED_UP)
            self.inspector.resume_run(queue, id)
            return _queued(queue, id, steps)
        if any(step.undone or step.state == "succeeded" for step in steps):
            self._confirm(run, "Run again", f"Start {_name(id)} again?", steps)
        self.inspector.run_task(queue, id, state="archived")
        if run.phase == "undo failed":
            return _done(queue, id, f"Queued {_name(id)} to finish its undoing.")
        return _queued(queue, id, steps)

    def _confirm(
        self, run: Timeline, verb: str, title: str, steps: list[StepInfo], warning: str = ""
    ) -> None:
        effect = f"Steps that run again: {runs.repeats(steps)}."
        shown = str(run.journal_bytes)
        question = Question(verb, title, effect, warning or _repeat_warning(steps), shown=shown)
        if self.ask(question) not in (None, shown):
            warning = f"The run has gone on since you were asked. Nothing was done. {question.warning}"
            self.ask(replace(question, warning=warning), again=True)

    def _choose(self, queue: str, id: str) -> Done:
        first = self.inspector.run_steps(queue, id, size=1).items[0].number
        resumed, rewound = (self.inspector.steps_to_repeat(queue, id, step) for step in (None, first))
        effect = (
            f"Resuming runs again: {runs.repeats(resumed)}.\nRewinding runs again: {runs.repeats(rewound)}."
        )
        choices = {"resume": "Resume where it failed", "rewind": "Rewind to its first step"}
        question = Question("Choose", f"How should {_name(id)} go on?", effect, _CLEANED_UP, choices=choices)
        if (choice := self.ask(question)) == "resume":
            self.inspector.resume_run(queue, id)
        elif choice == "rewind":
            self.inspector.rewind_run(queue, id, first)
        else:
            raise RunCleanedUpError(
                f"run {id!r} has run clean-up of its own, so choose: `soloq workflow resume ID`, or "
                f"`soloq workflow rewind ID STEP`. {' '.join(effect.splitlines())}"
            )
        return _queued(queue, id, resumed if choice == "resume" else rewound)
