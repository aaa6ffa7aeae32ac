"""Free a uniqueness key, if it is still as the question showed it."""

from __future__ import annotations

from soloq.actions import Actions, Caution, Done, Question
from soloq.errors import KeyChangedError
from soloq.presentation import actions as words

_CHANGED = "The key has changed since it was shown. Nothing was done."


class KeyActions(Actions):
    """`soloq unique cancel` and `free`, and `act/key`."""

    def cancel(self, queue: str, name: str) -> Done:
        """Cancel a key's holder and all that wait behind it."""
        return self._act("cancel", queue, name)

    def free(self, queue: str, name: str) -> Done:
        """End a key's cooling period or timed lock. No task is touched."""
        return self._act("free", queue, name)

    def _act(self, do: str, queue: str, name: str) -> Done:
        changed = False
        while key := self.inspector.key(name, queue=queue):
            offer, version = words.key_action(key), None
            title, details = words.key_question(offer.do, key, show_text=not self.hides_payloads)
            caution = Caution.COMMAND if changed or (do == "cancel" and key.waiting > 1) else Caution.CLICK
            if self.asks(caution):
                warning = _CHANGED * (changed or offer.do != do)
                effect = f"{details} {offer.effect}"
                question = Question(offer.label, title, effect, warning, shown=key.version, caution=caution)
                do, version = offer.do, self.ask(question, again=changed)
            label = words.key_name(key, show_text=not self.hides_payloads)
            try:
                if do == "free":
                    freed = self.inspector.free_key(name, queue=queue, version=version)
                    return Done(f"Freed key {label}.", {"key": name, "freed": freed})
                count = self.inspector.cancel_key(name, queue=queue, version=version)
            except KeyChangedError:
                changed = True
            else:
                report = words.key_cancel_report(count, self.inspector.key(name, queue=queue), queue, label)
                return Done(report, {"key": name, "cancelled": count})
        nothing = {"freed": False} if do == "free" else {"cancelled": 0}
        return Done(f"Key {words.quoted(name)} is free already. Nothing was done.", {"key": name} | nothing)
