"""What an operator can do to a schedule, in `soloq cron` and the dashboard."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from typing import Annotated, Any

import msgspec

from soloq.actions import PAGES_ONLY, Actions, Caution, Done, Question, Seconds
from soloq.errors import ScheduleNotFoundError, UsageError
from soloq.features.schedules import cron
from soloq.features.schedules.changes import outdated_error
from soloq.features.schedules.presentation import form_values, form_version, tick_text
from soloq.features.schedules.schedule import Schedule
from soloq.info import Outcome
from soloq.model import typed_input, validation
from soloq.model.options import DEFAULTS
from soloq.model.task import Task
from soloq.presentation import display
from soloq.presentation.actions import quoted

_TIME_HELP = "Such as 2030-01-31 or 2030-01-31T09:00, in the schedule's zone."


class ScheduleActions(Actions):
    """`soloq cron`, and `act/schedule`."""

    def save(
        self,
        name: str,
        spec: str | None = None,
        *,
        type: Annotated[str | None, "-t", "The task's type. It replaces the task and its options."] = None,
        payload: Annotated[str | None, "For a task function, its arguments as a JSON object."] = None,
        queue: Annotated[str | None, "-q", "[default: default]"] = None,
        max_retry: Annotated[int | None, "Retries allowed.  [default: 25]"] = None,
        timeout: Annotated[Seconds | None, "For each attempt, such as 90s."] = None,
        unique: Annotated[bool, "Skip a tick while the last one's task waits or runs."] = False,
        tz: Annotated[str | None, "Such as Europe/Paris.  [default: UTC]"] = None,
        start: Annotated[str | None, f"No tick before this. {_TIME_HELP}"] = None,
        end: Annotated[str | None, "No tick at or after this."] = None,
        jitter: Annotated[str | None, "Enqueue later by a fixed part of this, such as 10m."] = None,
        grace: Annotated[str | None, "Skip a tick that is later than this."] = None,
        form: Annotated[str | None, PAGES_ONLY] = None,
        seen: Annotated[str | None, PAGES_ONLY] = None,
    ) -> Done:
        """Create a stored schedule, or change one.

        What you leave out stays as it is. An empty value, as in --end "", removes a setting.
        """
        old = None if form == "new" else self._existing(name, must_exist=form == "edit")
        if old and seen and seen != form_version(old):
            raise outdated_error(name)
        # A form sends no empty field, and shows every setting.
        texts = form_values(old) if old and not form else {}
        given = {"spec": spec, "tz": tz, "start": start, "end": end, "jitter": jitter, "grace": grace}
        texts |= {field: text.strip() for field, text in given.items() if text is not None}
        if not texts.get("spec"):
            raise UsageError("give a spec, such as @daily")
        if not type and (payload is not None or not old):
            raise UsageError(f"give the type of its task{' too: a payload makes a new task' if old else ''}")
        task = old.task if old and not type else Task(str(type).strip(), _payload(payload))
        queue = queue or (old.task.options.queue if old else None)
        options: dict[str, Any] = {
            "queue": queue and queue.strip(),
            "max_retry": max_retry,
            "timeout": timeout,
        }
        options = {option: value for option, value in options.items() if value is not None}
        task = task.using(**options)
        zone = cron.split_spec(texts["spec"])[1]
        if texts.get("tz") and (tz or not zone):
            zone = old.tz if old and texts["tz"] == str(old.tz) else cron.zone_of(texts["tz"])
        if unique and not task.options.unique:
            task = task.using(unique=True)
        settings: dict[str, Any] = {f: _time(texts[f], zone) for f in ("start", "end") if texts.get(f)}
        for field, text in form_values(old).items() if old and zone == old.tz else ():
            # Its text cannot say which of a repeated hour's two moments it is.
            if field in settings and settings[field] == _time(text, zone):
                settings[field] = getattr(old, field)
        settings |= {f: typed_input.duration(texts[f]) for f in ("jitter", "grace") if texts.get(f)}
        schedule = Schedule(texts["spec"], task, name=name.strip(), tz=zone or UTC, **settings)
        ticks = "; ".join(map(tick_text, schedule.upcoming(5)))
        effect = f"Its next ticks: {ticks}." if ticks else "It has no further tick."
        if form:
            title = f"Save schedule {quoted(schedule.name)}?"
            self.ask(Question("Save", title, effect, self._unhandled(task), False, caution=Caution.CLICK))
        elif old and (dropped := _dropped_options(old.task.using(**options), task)):
            title = f"Replace the task of schedule {quoted(schedule.name)}?"
            warning = f"It loses these options: {dropped}. To keep them, save it from code."
            self.ask(Question("Replace", title, warning=warning, caution=Caution.PERSON))
            effect = f"Its task no longer has these options: {dropped}. {effect}"
        changed = self.inspector.save_schedule(schedule, replace=old or form != "new")
        said = f"Saved schedule {quoted(schedule.name)}{'' if changed else ', with no change'}."
        return self._done(schedule.name, said if form else f"{said} {effect}")

    def _existing(self, name: str, *, must_exist: bool) -> Schedule | None:
        try:
            return self.inspector.load_schedule(name)
        except ScheduleNotFoundError:
            if must_exist:
                raise
            return None

    def _unhandled(self, task: Task) -> str:
        queue = task.options.queue
        servers = [server for server in self.inspector.servers() if queue in server.queues]
        if all(server.can_handle(task.type) is False for server in servers):
            return f"No running worker of queue {quoted(queue)} handles the type {quoted(task.type)}."
        return ""

    def _done(self, name: str, message: str) -> Done:
        return Done(message, self.inspector.schedule(name))

    def delete(self, name: str) -> Done:
        """Delete a stored schedule. The tasks that it has enqueued stay."""
        effect = "Its pause and its history go with it. The tasks that it has enqueued stay."
        self.ask(Question("Delete", f"Delete schedule {quoted(name)}?", effect, caution=Caution.PERSON))
        if not self.inspector.delete_schedule(name):
            raise ScheduleNotFoundError(f"there is no stored schedule {name!r}: see soloq cron list")
        return Done(f"Deleted schedule {quoted(name)}.", {"id": name, "deleted": True})

    def pause(self, name: str, *, until: Annotated[str | None, _TIME_HELP] = None) -> Done:
        """Pass over a schedule's ticks, until a time or until it is resumed."""
        ends = _time(until, self.inspector.load_schedule(name).tz) if until else None
        self.inspector.pause_schedule(name, ends)
        return self._done(
            name, f"Paused schedule {quoted(name)}{f' until {tick_text(ends)}' if ends else ''}."
        )

    def resume(self, name: str) -> Done:
        """End a pause. The schedule goes on with its next tick."""
        self.inspector.resume_schedule(name)
        return self._done(name, f"Resumed schedule {quoted(name)}.")

    def run(self, name: str) -> Done:
        """Enqueue a schedule's task now."""
        title, effect = f"Run schedule {quoted(name)} now?", "Its next tick stays as it is."
        self.ask(Question("Run", title, effect, harms=False, caution=Caution.CLICK))
        handle = self.inspector.run_schedule(name)
        verb = {Outcome.CREATED: "enqueued", Outcome.REPLACED: "replaced"}.get(handle.outcome)
        said = f"Schedule {quoted(name)} {verb or 'enqueued nothing: it would duplicate'} task {handle.id}."
        return Done(said, {"id": handle.id, "queue": handle.queue, "outcome": handle.outcome}, not verb)

    def backfill(self, name: str, start: str, end: str) -> Done:
        """Enqueue a task for each past tick from START up to, but not including, END. At most 10,000.

        Write times like 2030-01-31 or 2030-01-31T09:00, in the schedule's zone.
        """
        zone = self.inspector.load_schedule(name).tz
        ticks = self.inspector.schedule_ticks(name, first := _time(start, zone), _time(end, zone))
        if not ticks:
            return Done(
                f"Schedule {quoted(name)} has no past tick in that time. Nothing was done.", failed=True
            )
        title = f"Enqueue {display.count(len(ticks), 'tick')} of schedule {quoted(name)}?"
        effect = f"From {tick_text(ticks[0])} to {tick_text(ticks[-1])}. Those that have run will run again."
        last = round(ticks[-1].timestamp() * 1000)
        shown = self.ask(Question("Backfill", title, effect, harms=False, shown=str(last)))
        # Ticks that have passed since the question are left out.
        last = min(last, int(shown)) if shown and shown.isdecimal() else last
        handles = self.inspector.backfill_schedule(
            name, first, datetime.fromtimestamp((last + 1) / 1000, UTC)
        )
        said = f"Enqueued {display.count(len(handles), 'tick')} of schedule {quoted(name)}."
        return Done(said, {"id": name, "tasks": [handle.id for handle in handles]})

    def forget(self, name: str) -> Done:
        """Stop listing a schedule whose app is gone."""
        if (entry := self.inspector.schedule(name)) is None:
            raise ScheduleNotFoundError(f"there is no schedule {name!r}: see soloq cron list")
        if entry.source == "stored":
            return Done(f"Schedule {quoted(name)} is stored: delete it instead.", failed=True)
        if entry.running:
            return Done(f"A process still runs schedule {quoted(name)}: remove it from the app.", failed=True)
        self.inspector.forget_schedule(name)
        return Done(f"Forgot schedule {quoted(name)}.", {"id": name, "forgotten": True})


def _dropped_options(old: Task, new: Task) -> str:
    return ", ".join(
        option
        for option, default in msgspec.structs.asdict(DEFAULTS).items()
        if getattr(new.options, option) == default != getattr(old.options, option)
    )


def _payload(text: str | None) -> bytes:
    payload = (text or "").encode(errors="surrogateescape")
    if payload.lstrip().startswith(b"{"):
        try:
            msgspec.json.decode(payload)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise UsageError(f'the payload is not valid JSON, such as {{"id": 42}}: {error}') from None
    return payload


def _time(text: str, zone: tzinfo | None) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        example = "2030-01-31, 2030-01-31T09:00 or 2030-01-31T09:00Z"
        raise UsageError(f"{validation.brief(text)} is not a time: write it like {example}") from None
    if moment.tzinfo:
        return moment
    moment = moment.replace(tzinfo=zone or UTC)
    # By way of UTC, a time that the clocks skip becomes one that exists.
    with suppress(OverflowError):
        moment = moment.astimezone(UTC).astimezone(moment.tzinfo)
    return moment
