"""Tasks that a command names by id."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from soloq.cli import frame
from soloq.cli.common import Exit, Failure

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector


def naming_tasks(command: Callable[..., None]) -> Callable[..., None]:
    id_option = click.option(
        "--id", "-i", "named", multiple=True, help="A task's id, in place of an argument."
    )
    return click.argument("ids", nargs=-1)(frame.any_queue_option(id_option(command)))


def locate(inspector: Inspector, queue: str | None, **given: tuple[str, ...]) -> dict[str, list[str]]:
    """The ids, by queue."""
    ids = [*given["named"], *given["ids"]]
    if not ids:
        raise click.UsageError("Name a task by its id.")
    located: dict[str, list[str]] = {}
    exact = {info.id for info in inspector.tasks_by_id(queue, ids)} if queue else set()
    for id in ids:
        anywhere = [] if id in exact else inspector.find(id)
        found = [info for info in anywhere if queue in (None, info.queue)]
        if anywhere and not found and len(ids) == 1:
            raise Failure(f"task {id!r} is in queue {anywhere[0].queue!r}, not in {queue!r}.", Exit.NOT_FOUND)
        # With a queue, an id that is missing is left to the action, which goes on with the others.
        if queue is not None and (id in exact or not (found or "…" in id or "..." in id)):
            located.setdefault(queue, []).append(id)
            continue
        if not found and id.strip() and (longer := inspector.find(f"{id}...")):
            raise Failure(
                f"no task has the id {id!r}, but {longer[0].id!r} starts so. Give the whole id, or end "
                "its start with three dots.",
                Exit.NOT_FOUND,
            )
        if not found:
            raise Failure(
                f"no queue has a task {id!r}. One that succeeds is kept only for its retention. "
                "To search for this text: soloq task find",
                Exit.NOT_FOUND,
            )
        if len({info.id for info in found}) > 1:
            raise Failure(
                f"{id!r} fits {len(found)} tasks, such as {found[0].id!r}: give the whole id", Exit.USAGE
            )
        if len(queues := [info.queue for info in found]) > 1:
            raise Failure(f"the queues {queues} each have a task {id!r}: choose with --queue", Exit.USAGE)
        located.setdefault(queues[0], []).append(found[0].id)
    return located


def locate_one(inspector: Inspector, **given: Any) -> tuple[str, str]:
    found = [(queue, id) for queue, ids in locate(inspector, **given).items() for id in ids]
    if len(found) > 1:
        raise click.UsageError("Name only one task.")
    return found[0]
