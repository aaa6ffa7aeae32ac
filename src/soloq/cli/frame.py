"""Options and decorators shared by the commands that inspect queues."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.shell_completion import CompletionItem

from soloq.cli.common import Exit, Failure, failure_of, given_url, safe, url_option
from soloq.errors import SoloqError

_ALIASES = {
    "list": ("ls",),
    "resume": ("unpause",),
    "remove": ("rm", "delete"),
    "delete": ("rm", "remove"),
}
_COMPLETION_TIMEOUT = 0.5


class AliasedGroup(click.Group):
    """Knows the asynq CLI's other names for its commands."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        meant = (name for name in self.commands if cmd_name in (name, *_ALIASES.get(name, ())))
        return self.commands.get(next(meant, cmd_name))

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        if aliases := _ALIASES.get(name or cmd.name or ""):
            cmd.epilog = f"Also known as: {', '.join(aliases)}."
        super().add_command(cmd, name)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def inspecting(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --url and --json. The command gets an Inspector first, and `as_json` among its options."""

    @url_option
    @json_option
    @functools.wraps(command)
    def with_inspector(url: str | None, **options: Any) -> None:
        from soloq.inspector.inspector import Inspector

        with Inspector(url) as inspector:
            command(inspector, **options)

    return with_inspector


def complete_queue(ctx: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    from soloq.inspector.inspector import Inspector

    try:
        with Inspector(given_url(ctx), redis_timeout=_COMPLETION_TIMEOUT) as inspector:
            return [CompletionItem(q) for q in inspector.queues() if q.startswith(start) and q.isprintable()]
    except SoloqError:
        return []


queues_argument = click.argument("queues", nargs=-1, required=True, shell_complete=complete_queue)
queue_option = click.option(
    "--queue", "-q", default="default", show_default=True, shell_complete=complete_queue, help="The queue."
)
any_queue_option = click.option(
    "--queue", "-q", shell_complete=complete_queue, help="Without it, every queue is searched."
)
queues_option = click.option(
    "--queue",
    "-q",
    "queues",
    multiple=True,
    shell_complete=complete_queue,
    help="Only this queue. Repeatable.",
)
type_option = click.option("--type", "-t", help='Only this task type, or those with a prefix: "image:*".')
page_option = click.option("--page", type=click.IntRange(1), default=1, show_default=True)
size_option = click.option(
    "--size", type=click.IntRange(0, 10_000), default=30, show_default=True, help="Rows on a page. 0 is all."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise Failure(f"{question} There is no terminal to ask on, so confirm with --yes.", Exit.USAGE)
    click.confirm(safe(question), abort=True, err=True)


def for_each(items: Iterable[str], act: Callable[[str], object]) -> None:
    """One that is missing or refused does not stop the others. The first decides the exit code."""
    failures = []
    for item in items:
        try:
            act(item)
        except SoloqError as error:
            failures.append(failure_of(error))
            if failures[-1].exit_code not in (Exit.NOT_FOUND, Exit.REFUSED):
                raise
    fail_with(failures)


def fail_with(failures: list[Failure]) -> None:
    for failure in failures:
        failure.show()
    if failures:
        click.get_current_context().exit(failures[0].exit_code)
