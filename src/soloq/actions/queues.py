"""Pause, resume and remove a queue."""

from __future__ import annotations

from typing import Annotated

from soloq.actions import Actions, Caution, Done, Question
from soloq.presentation import display
from soloq.presentation.actions import quoted


class QueueActions(Actions):
    """`soloq queue`, and `act/queue`."""

    def pause(self, queue: str) -> Done:
        """Stop workers from starting the queues' tasks."""
        return self._switch(queue, paused=True)

    def resume(self, queue: str) -> Done:
        """Let workers start the queues' tasks again."""
        return self._switch(queue, paused=False)

    def _switch(self, queue: str, *, paused: bool) -> Done:
        # The inspector would pause a misspelt name, and leave the queue that was meant running.
        self.inspector.stats([queue])
        changed = self.inspector.pause(queue) if paused else self.inspector.resume(queue)
        done = f"{'Paused' if paused else 'Resumed'} queue {quoted(queue)}."
        already = f"Queue {quoted(queue)} was {'paused' if paused else 'running'} already."
        return Done(done if changed else already, {"queue": queue, "paused": paused, "changed": changed})

    def remove(
        self,
        queue: str,
        *,
        force: Annotated[bool, "-f", "Delete its tasks too, unless some are running."] = False,
    ) -> Done:
        """Remove queues, with their keys, counters and completed tasks."""
        name, (info,) = f"queue {quoted(queue)}", self.inspector.stats([queue])
        if force and info.size:
            self._confirm_size(queue, info.size)
        else:
            completed = display.count(info.completed, "completed task")
            effect = f"Its counters, its history and {completed} go with it. Any other task keeps it."
            self.ask(Question("Remove", f"Remove {name}?", effect, caution=Caution.CLICK))
        with self.progress("Removing") as progress:
            deleted = self.inspector.delete_queue(queue, force=force, progress=progress)
        tasks = f" and {display.count(deleted, 'task')}" if deleted else ""
        return Done(f"Removed {name}{tasks}.", {"queue": queue, "deleted": deleted})

    def _confirm_size(self, queue: str, size: int) -> None:
        """A queue goes with all of its tasks or not at all, so the question is repeated while it grows."""
        warning = ""
        while True:
            title = f"Remove queue {quoted(queue)} and delete its {display.count(size, 'task')}?"
            shown = self.ask(Question("Delete", title, warning=warning, shown=str(size)), again=bool(warning))
            size = self.inspector.stats([queue])[0].size
            if not self.asks(Caution.COMMAND) or (shown and shown.isdecimal() and size <= int(shown)):
                return
            warning = "More tasks have arrived. Nothing was done."
