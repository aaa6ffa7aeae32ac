"""What an operator can do, written once for the command line and the dashboard.

Each public method of an `Actions` class is one action. cli/actions.py makes a command of it, and
web/actions.py an endpoint, from its signature.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum
from functools import cache
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NewType, Union, get_args, get_origin

from soloq.model import typed_input

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector
    from soloq.snapshots import OnProgress

Seconds = NewType("Seconds", float)
"""A parameter that people type as 90, 10m or 1h30m."""
PAGES_ONLY = object()
"""In `Annotated`, marks a parameter that only a page gives, such as the version that it showed."""


class Caution(IntEnum):
    """Who is asked a question. Each level includes those before it. The HTTP API is never asked."""

    CLICK = 1
    """Someone who pressed a button, which is easier to do by mistake than typing a command."""
    PERSON = 2
    """Someone at a terminal. A script goes on."""
    COMMAND = 3
    """Any command. Without a terminal it needs --yes."""


@dataclass(frozen=True, slots=True)
class Question:
    """What to confirm before an action."""

    verb: str
    """The button's label. It also tells the questions of one action apart."""
    title: str
    effect: str = ""
    warning: str = ""
    harms: bool = True
    shown: str = "yes"
    """Stands for what the question is about, such as a version. It comes back as the answer."""
    choices: Mapping[str, str] = field(default_factory=dict)
    """Labels by answer, if there is more than one way to go on."""
    caution: Caution = Caution.COMMAND


@dataclass(frozen=True, slots=True)
class Done:
    """An action's report. The message names its subject, and `data` is what --json prints.

    If that is costly to read, give a function that returns it.
    """

    message: str
    data: object = None
    failed: bool = False


class Operator:
    """Whoever gives the order. This one is a program, and is asked nothing."""

    hides_payloads = False

    def asks(self, caution: Caution) -> bool:
        """Whether a question of this level would be put."""
        return False

    def ask(self, question: Question, *, again: bool = False) -> str | None:
        """Returns the choice, or `shown` as it was when the question was put. None if nobody confirmed it.

        Call it before any write: a page leaves the action here, and starts it again with the answer.
        With `again`, an earlier answer no longer counts.
        """
        return None

    def earlier_answer(self, verb: str) -> str | None:
        """The answer that a page has brought back, for a question that is costly to prepare."""
        return None

    def progress(self, title: str) -> AbstractContextManager[OnProgress | None]:
        """Gives the callback for an inspector's `progress=`."""
        return nullcontext()


class Actions:
    """The actions on one kind of subject."""

    def __init__(self, inspector: Inspector, operator: Operator) -> None:
        self.inspector, self.operator = inspector, operator
        self.ask, self.asks, self.progress = operator.ask, operator.asks, operator.progress
        self.hides_payloads = operator.hides_payloads


@dataclass(frozen=True, slots=True)
class Parameter:
    """One parameter of an action. `notes` is the rest of its `Annotated`."""

    name: str
    kind: Any
    default: Any
    is_option: bool
    notes: tuple[object, ...]

    @property
    def required(self) -> bool:
        """Whether it has no default."""
        return self.default is inspect.Parameter.empty

    @property
    def choices(self) -> tuple[str, ...]:
        """The values of a Literal."""
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    def parse(self, text: str) -> object:
        """The value of what a person typed. Raises UsageError."""
        return typed_input.choice(text, self.choices) if self.choices else _PARSERS[self.kind](text)


_PARSERS: dict[object, Callable[[str], object]] = {
    str: str,
    bool: typed_input.flag,
    int: typed_input.whole_number,
    Seconds: typed_input.duration,
    datetime: typed_input.moment,
}


def methods_of(actions: type[Actions]) -> dict[str, Callable[..., Done]]:
    """The class's actions, by the name that the command and the endpoint share, as in "run-now"."""
    methods = inspect.getmembers(actions, inspect.isfunction)
    return {name.replace("_", "-"): each for name, each in methods if name[0] != "_"}


@cache
def parameters_of(method: Callable[..., Done]) -> list[Parameter]:
    """An action's parameters, without `self`."""
    found = []
    for each in list(inspect.signature(method, eval_str=True).parameters.values())[1:]:
        kind, *notes = (
            get_args(each.annotation) if get_origin(each.annotation) is Annotated else [each.annotation]
        )
        if get_origin(kind) in (Union, UnionType):
            (kind,) = set(get_args(kind)) - {NoneType}
        found.append(Parameter(each.name, kind, each.default, each.kind is each.KEYWORD_ONLY, tuple(notes)))
    return found
