"""The `soloq` command. A command NAME is the attribute NAME of the module NAME, imported when it is run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click
from click.shell_completion import CompletionItem

from soloq.cli.common import reporting_errors, root_url_option
from soloq.cli.environment import with_variables

# The summaries stand here so that help and completion import no command.
_SECTIONS = {
    "Run": {
        "worker": "Run an app's tasks and schedules.",
        "demo": "Watch unique tasks at work, with no set-up.",
    },
    "Watch": {
        "stats": "Show the state of all queues.",
        "stream": "Follow the events that a task emits.",
        "web": "Serve the web dashboard.",
        "dash": "Open the live terminal dashboard.",
        "metrics": "Serve the queues' figures to Prometheus.",
    },
    "Manage": {
        "queue": "List, inspect, pause, resume and remove queues.",
        "task": "List, inspect, enqueue, run, archive, cancel and delete tasks.",
        "workflow": "List workflow runs and their steps, and signal, cancel or retry them.",
        "unique": "See who holds uniqueness keys, and free them.",
        "limit": "See limits' use and waiters, change their numbers, and pause them.",
        "group": "List groups of tasks that wait to be aggregated.",
        "server": "List worker processes.",
        "cron": "List, store, pause, run and backfill schedules.",
        "doctor": "Check Redis's settings and the store's consistency.",
    },
    "Other": {
        "completion": "Print the completion script for a shell.",
        "version": "Print soloq's version.",
    },
}
_SUMMARIES = {name: summary for section in _SECTIONS.values() for name, summary in section.items()}


@contextmanager
def _explaining_celery_flags() -> Iterator[None]:
    try:
        yield
    except click.NoSuchOption as error:
        from soloq.model.celery_names import WORKER_FLAGS

        flag, ctx = error.option_name, error.ctx
        if flag in WORKER_FLAGS and ctx is not None and ctx.command.name in ("soloq", "worker"):
            raise click.UsageError(f"{flag} is Celery's option. {WORKER_FLAGS[flag]}", ctx) from None
        raise


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return with_variables(command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _SUMMARIES))
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [CompletionItem(n, help=text) for n, text in _SUMMARIES.items() if n.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in _SUMMARIES and not args[0].startswith("-") and not ctx.resilient_parsing:
            from soloq.model.celery_names import COMMANDS
            from soloq.model.validation import spelling_hint

            ctx.fail(
                f"No such command {args[0]!r}. {COMMANDS.get(args[0]) or spelling_hint(args[0], _SUMMARIES)}"
            )
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _explaining_celery_flags():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with reporting_errors(), _explaining_celery_flags():
            return super().invoke(ctx)


@click.group("soloq", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@root_url_option
@click.version_option(package_name="soloq", message="soloq %(version)s")
def main() -> None:
    """A Redis task queue built around unique tasks, sharing its data with Go's Asynq."""
