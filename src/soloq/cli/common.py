"""What all commands share: the --url option, exit codes, and text that is safe to show in a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from soloq import errors


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    REFUSED = 4
    UNAVAILABLE = 5
    OUTCOME_UNKNOWN = 6


_EXITS: dict[type[errors.SoloqError], Exit] = {
    errors.UsageError: Exit.USAGE,
    errors.LimitNotFoundError: Exit.NOT_FOUND,
    errors.QueueNotFoundError: Exit.NOT_FOUND,
    errors.ScheduleNotFoundError: Exit.NOT_FOUND,
    errors.ServerNotFoundError: Exit.NOT_FOUND,
    errors.TaskNotFoundError: Exit.NOT_FOUND,
    errors.ConflictError: Exit.REFUSED,
    errors.QueueNotEmptyError: Exit.REFUSED,
    errors.TaskStateError: Exit.REFUSED,
    errors.OutcomeUnknownError: Exit.OUTCOME_UNKNOWN,
    errors.StoreError: Exit.UNAVAILABLE,
}
_HOST_AND_PORT = re.compile(r"(?!local:)[\w.\-]+:\d+|\[[0-9a-fA-F:.]+\]:\d+")
_ROOT_URL = "soloq.url"
_URL_NAMES = ("--url", "--uri", "-u", "url")
_URL_HELP = 'Where Redis is: a URL, host:port, or "local".  [default: $SOLOQ_URL]'


def safe(text: object, *, lines: bool = False) -> str:
    """`text` with control codes and other invisible characters spelt out. `lines` keeps line breaks."""
    if lines:
        return "\n".join(map(safe, str(text).split("\n")))
    shown = str(text)
    return shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


class Failure(click.ClickException):
    """Ends the command with a message on standard error, and no traceback."""

    def __init__(self, message: object, code: Exit = Exit.FAILED) -> None:
        super().__init__(safe(message, lines=True))
        self.exit_code = code  # type: ignore[misc]


def failure_of(error: errors.SoloqError) -> Failure:
    code = next((code for kind, code in _EXITS.items() if isinstance(error, kind)), Exit.FAILED)
    return Failure("\n".join([str(error), *getattr(error, "__notes__", ())]), code)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns a SoloqError into a Failure. Every command runs inside it."""
    try:
        yield
    except errors.SoloqError as error:
        raise failure_of(error) from error


def _read_url(ctx: click.Context, _: click.Parameter, given: str | None) -> str | None:
    if given is not None:
        ctx.meta[_ROOT_URL] = f"redis://{given}" if _HOST_AND_PORT.fullmatch(given) else given
    return given_url(ctx)


def given_url(ctx: click.Context) -> str | None:
    """The last --url on the command line. None leaves it to the app or to SOLOQ_URL."""
    url: str | None = ctx.meta.get(_ROOT_URL)
    return url


url_option = click.option(*_URL_NAMES, metavar="URL", callback=_read_url, help=_URL_HELP)
"""Passes `url` to the command: see `given_url`."""
root_url_option = click.option(
    *_URL_NAMES, metavar="URL", callback=_read_url, expose_value=False, help=_URL_HELP
)
