"""`soloq worker`."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import sys
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import click

from soloq.cli.common import Exit, failure_of, reporting_errors, url_option
from soloq.cli.extras import needing_extra
from soloq.errors import SoloqError, UsageError
from soloq.model import validation
from soloq.store.constants import LEASE_SECONDS

if TYPE_CHECKING:
    from soloq.supervisor.protocol import Config

log = logging.getLogger("soloq.worker")

_ADDRESS = re.compile(r"(?:(?:\[(?P<ip6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.\-]*)):)?(?P<port>\d{1,5})")
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([kmg])(i?)b?")


def _read_address(_: click.Context, __: click.Parameter, given: str | None) -> tuple[str, int] | None:
    if given is None:
        return None
    found = _ADDRESS.fullmatch(given)
    if found is None or int(found["port"]) > 65535:
        raise click.BadParameter(f"{given!r} is not HOST:PORT, as in 0.0.0.0:8000")
    return found["ip6"] or found["host"] or "127.0.0.1", int(found["port"])


def _read_size(_: click.Context, __: click.Parameter, given: str | None) -> int | None:
    if given is None:
        return None
    # A bare number is refused, since Celery reads it as KiB and others as MB.
    if not (found := _SIZE.fullmatch(given.strip().lower())):
        raise click.BadParameter(f"{given!r} is not a number with a unit, as in 500MB, 512MiB or 1.5GB")
    size: float = float(found[1]) * (1024 if found[3] else 1000) ** ("kmg".index(found[2]) + 1)
    if size < 10**7:
        raise click.BadParameter(f"{given!r} is less than Python itself uses: give a size such as 500MB")
    return round(size)


def _weights(given: tuple[str, ...], *, strict: bool) -> dict[str, int] | None:
    from soloq.worker.claiming.queues import weights_of

    weights: dict[str, int] = {}
    for text in given:
        name, _, weight = text.rpartition("=") if "=" in text else (text, "", "1")
        if not re.fullmatch("[0-9]{1,10}", weight):
            raise UsageError(f"--queue {text!r} has no whole number after its '='. Write NAME or NAME=WEIGHT")
        if name in weights:
            raise UsageError(f"--queue names {name!r} twice: give it once, with a weight")
        weights[name] = int(weight)
    weighted = any("=" in text for text in given)
    return weights_of(weights if weighted else list(weights), strict=strict) if given else None


@click.command(context_settings={"show_default": True})
@click.argument("target", metavar="PACKAGE.MODULE:APP", envvar="SOLOQ_WORKER_APP")
@url_option
@click.option(
    "--concurrency",
    "-c",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="How many tasks each process runs at once.  [default: 10]",
)
@click.option(
    "--processes", "-p", type=click.IntRange(1, 1024), default=1, metavar="N", help="How many processes."
)
@click.option(
    "--queue",
    "-q",
    "queues",
    multiple=True,
    metavar="NAME[=WEIGHT]",
    show_default=False,
    help='A queue to serve, or many, as in "tenant:*". Repeat it.  [default: those that the app names]',
)
@click.option("--strict", is_flag=True, help="Empty each queue before the next: by weight, or else in order.")
@click.option("--burst", is_flag=True, help="Exit once nothing is pending or running.")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
@click.option(
    "--reload-dir",
    "reload_dirs",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    metavar="FOLDER",
    help="Reload, and watch this in place of the current folder. Repeatable.",
)
@click.option(
    "--shutdown-timeout",
    type=float,
    default=25,
    metavar="SECONDS",
    help="How long running tasks get to finish, before they are stopped and put back.",
)
@click.option(
    "--lease",
    type=float,
    default=LEASE_SECONDS,
    metavar="SECONDS",
    help="How long a dead worker's tasks wait to run again. Three times that if they hold a key or a permit.",
)
@click.option(
    "--kill-after",
    type=float,
    default=30,
    metavar="SECONDS",
    help="How long a handler may ignore its timeout or a cancel, before its process is drained and killed.",
)
@click.option(
    "--max-tasks-per-process",
    "max_tasks",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="Replace a process after this many attempts.",
)
@click.option(
    "--max-memory-per-process",
    "max_memory",
    metavar="SIZE",
    callback=_read_size,
    help="Replace a process once it has used this much memory, such as 500MB, and its tasks have finished.",
)
@click.option(
    "--loop",
    type=click.Choice(["uvloop", "asyncio"], case_sensitive=False),
    default="uvloop",
    help="The event loop. Choose asyncio for code that does not work on uvloop.",
)
@click.option(
    "--main-thread", is_flag=True, help="Run def handlers on each process's main thread, one at a time."
)
@click.option(
    "--http", metavar="HOST:PORT", callback=_read_address, help="Serve /healthz, /readyz and /metrics."
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    default="info",
    help="The lowest level to log.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    help="[default: text, unless the app sets up logging itself]",
)
def worker(
    processes: int,
    queues: tuple[str, ...],
    http: tuple[str, int] | None,
    reload: bool,
    reload_dirs: tuple[str, ...],
    **options: Any,
) -> None:
    """Run an app's tasks and schedules, in processes that are restarted when they die.

    TERM or INT lets running tasks finish and then exits; a second one stops them. TSTP takes no more tasks.
    The app may also be named in SOLOQ_WORKER_APP.
    """
    from soloq.supervisor import logs
    from soloq.supervisor.protocol import Config
    from soloq.supervisor.target import split_target
    from soloq.worker.config import checked_concurrency
    from soloq.worker.lease_terms import checked_lease

    with reporting_errors():
        split_target(options["target"])
        watched = reload_dirs or ((os.getcwd(),) if reload else ())
        if watched and options["burst"]:
            raise UsageError("--reload waits for changes and --burst exits: give one")
        validation.seconds("--shutdown-timeout", options["shutdown_timeout"])
        checked_lease("--lease", options["lease"])
        validation.seconds("--kill-after", options["kill_after"])
        options["concurrency"] = checked_concurrency(
            options["concurrency"], main_thread=options["main_thread"]
        )
        config = Config(
            path=[os.getcwd(), *sys.path],
            queues=_weights(queues, strict=options["strict"]),
            metrics=http is not None,
            **options,
        )
        logs.configure(config.log_level, config.log_format)
        try:
            asyncio.run(_supervise(config, processes, http, watched))
        except SoloqError as error:
            if config.log_format != "json":
                raise
            log.critical("%s", error)
            sys.exit(Exit(failure_of(error).exit_code))


async def _supervise(
    config: Config, processes: int, http: tuple[str, int] | None, watched: tuple[str, ...]
) -> None:
    from soloq.supervisor.supervisor import Supervisor

    supervisor = Supervisor(config, processes, reloads=bool(watched))
    async with AsyncExitStack() as cleanup:
        if watched:
            with needing_extra("reload"):
                from soloq.supervisor.reload import watching

            await cleanup.enter_async_context(watching(watched, supervisor.reload))
        if http is not None:
            from soloq.supervisor.probes import serving_probes

            port = cleanup.enter_context(serving_probes(supervisor, *http))
            log.info("serving /healthz, /readyz and /metrics on %s port %d", http[0], port)
        await supervisor.run()
