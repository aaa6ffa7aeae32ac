"""What an operator can do to a limit, in `soloq limit` and the dashboard."""

from __future__ import annotations

import re
from difflib import get_close_matches
from functools import partial
from typing import Annotated, NamedTuple

from soloq.actions import PAGES_ONLY, Actions, Caution, Done, Question, Seconds
from soloq.errors import UsageError
from soloq.features.limits.inspection import StoredValue
from soloq.features.limits.inspector import TypedValue
from soloq.features.limits.values import ALL_VALUES
from soloq.model import validation
from soloq.presentation import display
from soloq.presentation.actions import quoted

Digest = Annotated[str | None, PAGES_ONLY]
"""A button names its value so, because a label may be cut or hidden."""


class _Subject(NamedTuple):
    name: str
    value: object
    text: str


class LimitActions(Actions):
    """`soloq limit`, and `act/limit`."""

    def set(
        self,
        name: str,
        value: str | None = None,
        *,
        concurrent: Annotated[int | None, "How many attempts may run at once."] = None,
        rate: Annotated[int | None, "How many may start in each period, or their total cost."] = None,
        digest: Digest = None,
    ) -> Done:
        """Override the numbers in the code, until a reset."""
        subject = self._subject(name, value, digest, "Change" if concurrent or rate else None)
        self.inspector.set_limit(name, subject.value, concurrent=concurrent, rate=rate)
        return self._done(subject, f"Changed {subject.text} to {self._numbers(subject)}.")

    def reset(self, name: str, value: str | None = None, *, digest: Digest = None) -> Done:
        """Go back to the numbers in the code."""
        subject = self._subject(name, value, digest, "Reset")
        self.inspector.reset_limit(name, subject.value)
        return self._done(subject, f"Reset {subject.text} to {self._numbers(subject)}.")

    def pause(
        self,
        name: str,
        value: str | None = None,
        *,
        length: Annotated[Seconds | None, "--for", "Such as 10m. By default until resumed."] = None,
        digest: Digest = None,
    ) -> Done:
        """Start none of its tasks. Running tasks go on."""
        subject = self._subject(name, value, digest, "Pause")
        self.inspector.pause_limit(name, subject.value, duration=length)
        return self._done(
            subject, f"Paused {subject.text}{f' for {display.duration(length)}' if length else ''}."
        )

    def resume(self, name: str, value: str | None = None, *, digest: Digest = None) -> Done:
        """End a pause, an operator's or a handler's."""
        subject = self._subject(name, value, digest, "Resume")
        self.inspector.resume_limit(name, subject.value)
        is_still_paused = subject.value is not ... and self.inspector.limit(name, subject.value).paused
        return self._done(
            subject, f"Resumed {subject.text}.{' The whole limit is still paused.' * is_still_paused}"
        )

    def _subject(self, name: str, typed: str | None, digest: str | None, verb: str | None) -> _Subject:
        """With `verb`, it asks before acting on a typed value that the limit does not know."""
        if digest and not re.fullmatch("[0-9a-f]{32}", digest):
            raise UsageError(f"digest must be 32 hexadecimal digits, not {validation.brief(digest)}")
        if not digest and typed is None:
            return _Subject(name, ..., f"limit {quoted(name)}")
        (value,) = self.inspector.limit(name, StoredValue(digest) if digest else TypedValue(typed)).values
        label = value.digest[:8] if digest and self.hides_payloads else value.label
        text = f"value {quoted(label)} of limit {quoted(name)}"
        is_known = value.running or value.rate_used or value.waiting or value.paused or value.overridden
        if verb and not digest and not is_known:
            warning = f"No task with the value {quoted(label)} is running, waiting or has just started."
            if self.asks(Caution.PERSON) and not self.hides_payloads:
                labels = {each.label.casefold(): each.label for each in self.inspector.limit(name).values}
                for close in get_close_matches(label.casefold().strip(), labels, n=1):
                    warning += f" Did you mean {quoted(labels[close])}?"
            self.ask(Question(verb, f"{verb} {text}?", warning=warning, caution=Caution.PERSON))
        return _Subject(name, StoredValue(digest) if digest else value, text)

    def _numbers(self, subject: _Subject) -> str:
        is_whole = subject.value is ...
        limit = self.inspector.limit(subject.name, StoredValue(ALL_VALUES) if is_whole else subject.value)
        row = limit if is_whole else limit.values[0]
        numbers = [f"{row.concurrent:,} at once"] if row.concurrent else []
        numbers += [f"{row.rate:,} per {display.duration(limit.per)}"] if row.rate else []
        return " and ".join(numbers) + " for each value" * (is_whole and bool(limit.by))

    def _done(self, subject: _Subject, message: str) -> Done:
        return Done(message, partial(self.inspector.limit, subject.name))
