"""What an operator can do to a run, from the command line or the dashboard."""

from __future__ import annotations

from typing import Annotated

import msgspec

from soloq.actions import PAGES_ONLY, Actions, Caution, Done, Question
from soloq.errors import TaskStateError
from soloq.features.workflows import presentation as runs
from soloq.features.workflows.timeline import Timeline
from soloq.presentation import display
from soloq.presentation.actions import quoted


def _name(id: str) -> str:
    return f"run {quoted(display.short_id(id))}"


def _done(queue: str, id: str, message: str) -> Done:
    return Done(message, {"queue": queue, "id": id, "message": message})


def _unawaited(run: Timeline, name: str) -> Question:
    if name in run.unread_signals:
        warning = f"The run has had a signal {quoted(name)} already, and has not read it yet."
    else:
        warning = f"The run does not wait for {quoted(name)} now. Status: {runs.standing(run)}."
    effect = "It is kept, and answers the run's next wait of that name."
    title = f"Send {quoted(name)} to {_name(run.task.id)} anyway?"
    return Question("Send anyway", title, effect, warning, caution=Caution.PERSON)


class RunActions(Actions):
    """Signal a run, cancel it, or run it again."""

    def signal(
        self,
        queue: str,
        id: str,
        name: str,
        *,
        value: Annotated[str, "-v", "JSON, or else plain text."] = "",
        version: Annotated[str | None, PAGES_ONLY] = None,
    ) -> Done:
        """Send a run the signal NAME. One that comes early is kept."""
        name, sent = name.strip(), runs.signal_value(value)
        run = self.inspector.timeline(queue, id, only_waiting=True)
        # The signal itself refuses a run that has ended, or that has changed since it was shown.
        if name not in run.awaited_signals and not run.task.ended and version in (None, run.version):
            self.ask(_unawaited(run, name))
        self.inspector.signal_run(queue, id, name, sent, version=version)
        shown = "" if sent is None else f" with the value {display.preview(msgspec.json.encode(sent))}"
        return _done(queue, id, f"Sent signal {quoted(name)} to {_name(id)}{shown}.")

    def cancel(
        self, queue: str, id: str, *, force: Annotated[bool, "End it now, without its clean-up."] = False
    ) -> Done:
        """Cancel a run, and the steps that only it needs. Repeating this does no more."""
        if force:
            effect = "It is archived as cancelled, and the rest of its clean-up does not run."
            self.ask(Question("Skip clean-up", f"End {_name(id)} now?", effect, caution=Caution.PERSON))
        else:
            effect = "The steps that only it needs are cancelled too. It may then run steps to clean up."
            self.ask(Question("Cancel run", f"Cancel {_name(id)}?", effect, caution=Caution.CLICK))
        self.inspector.cancel_run(queue, id, force=force)
        after = ", with no further clean-up." if force else ". It may still run steps to clean up."
        return _done(queue, id, f"Cancelled {_name(id)}{after}")

    def retry(self, queue: str, id: str) -> Done:
        """Run a failed or cancelled run again. The steps that succeeded are not repeated."""
        task = self.inspector.task(queue, id)
        if task.state != "archived":
            raise TaskStateError(f"run {id!r} has not failed: it is {runs.state_of(task)}")
        self.inspector.run_task(queue, id, state="archived")
        return _done(queue, id, f"Queued {_name(id)} again. The steps that succeeded keep their results.")
