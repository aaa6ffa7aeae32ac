"""Makes commands of the actions in soloq/actions/, and puts their questions to the terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import click

from soloq.actions import (
    PAGES_ONLY,
    Actions,
    Caution,
    Done,
    Operator,
    Parameter,
    Question,
    Seconds,
    methods_of,
    parameters_of,
)
from soloq.cli import frame, output
from soloq.cli.common import Exit, safe
from soloq.cli.parsing import Parsed
from soloq.cli.task_ids import locate_one, naming_tasks

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector
    from soloq.snapshots import OnProgress

_KIND_NAMES = {int: "number", Seconds: "duration", str: "text"}


class Terminal(Operator):
    """Whoever runs the command. `yes` confirms every question in advance."""

    def __init__(self, yes: bool) -> None:
        self._yes = yes

    def asks(self, caution: Caution) -> bool:
        return not self._yes and caution >= (Caution.PERSON if sys.stdin.isatty() else Caution.COMMAND)

    def ask(self, question: Question, *, again: bool = False) -> str | None:
        if not self.asks(question.caution):
            if question.warning and question.caution > Caution.CLICK:
                output.say(question.warning, err=True)
            return question.shown if self._yes and not question.choices else None
        text = " ".join(filter(None, [question.warning, question.title, question.effect]))
        if not question.choices:
            frame.confirm(text, yes=False)
            return question.shown
        if not sys.stdin.isatty():
            return None
        for line in filter(None, [question.warning, *question.effect.splitlines()]):
            output.say(line, err=True)
        return str(click.prompt(safe(question.title), type=click.Choice(list(question.choices)), err=True))

    def progress(self, title: str) -> AbstractContextManager[OnProgress | None]:
        return output.progress_bar(title)


def report(done: Done, as_json: bool) -> None:
    """Print what an action did. A failure ends the command."""
    if as_json:
        data = done.data() if callable(done.data) else done.data
        output.print_json({"message": done.message} if data is None else data)
    else:
        output.say(done.message, err=done.failed)
    if done.failed:
        click.get_current_context().exit(Exit.REFUSED)


def add_commands(group: click.Group, actions: type[Actions], *, many: bool = False) -> None:
    """Add a command for each action that the group lacks. With `many`, its first argument can be repeated."""
    for name, method in methods_of(actions).items():
        if name not in group.commands:
            group.command(name, help=method.__doc__)(_command(actions, method, many))


def _command(actions: type[Actions], method: Callable[..., Done], many: bool) -> Callable[..., None]:
    parameters = [each for each in parameters_of(method) if PAGES_ONLY not in each.notes]
    is_on_task = [each.name for each in parameters[:2]] == ["queue", "id"]
    parameters = parameters[2 * is_on_task :]
    # Click cannot tell where a list of ids would end and the next argument begin.
    takes_one_id = any(not each.is_option for each in parameters)

    def command(inspector: Inspector, yes: bool, as_json: bool, **given: Any) -> None:
        if is_on_task:
            ids = (given.pop("id"),) if takes_one_id else given.pop("ids")
            place = locate_one(inspector, queue=given["queue"], ids=ids, named=given.pop("named", ()))
            given["queue"], given["id"] = place
        subject = actions(inspector, Terminal(yes))
        given = {name: value for name, value in given.items() if value is not None}
        if not many:
            return report(method(subject, **given), as_json)
        first = parameters[0].name
        return _for_each(given[first], lambda each: method(subject, **given | {first: each}), as_json)

    built = frame.yes_option(frame.inspecting(command))
    for each in reversed(parameters):
        built = _declare(each, repeats=many and each is parameters[0])(built)
    if is_on_task and takes_one_id:
        return click.argument("id")(frame.any_queue_option(built))
    return naming_tasks(built) if is_on_task else built


def _declare(parameter: Parameter, *, repeats: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    name = parameter.name
    kind = Parsed(_KIND_NAMES.get(parameter.kind, "time"), parameter.parse)
    common: dict[str, Any] = {
        "type": click.Choice(parameter.choices) if parameter.choices else kind,
        "required": parameter.required,
        "shell_complete": frame.complete_queue if name == "queue" else None,
    }
    if not parameter.is_option:
        return click.argument(name, nargs=-1 if repeats else 1, **common)
    notes = [note for note in parameter.notes if isinstance(note, str)]
    flags = [note for note in notes if note.startswith("-")]
    if not any(flag.startswith("--") for flag in flags):
        flags.insert(0, f"--{name.replace('_', '-')}")
    help = " ".join(note for note in notes if note not in flags)
    return click.option(*flags, name, help=help, **{"is_flag": True} if parameter.kind is bool else common)


def _for_each(names: tuple[str, ...], act: Callable[[str], Done], as_json: bool) -> None:
    """What was done is printed even if a later one fails."""
    results: list[object] = []

    def act_and_report(name: str) -> None:
        results.append((done := act(name)).data)
        if not as_json:
            output.say(done.message)

    try:
        frame.for_each(names, act_and_report)
    finally:
        if as_json:
            output.print_json(results)
