"""`soloq unique`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import click
import msgspec

from soloq.actions.keys import KeyActions
from soloq.cli import output
from soloq.cli.actions import Terminal, report
from soloq.cli.common import Exit, Failure
from soloq.cli.frame import (
    AliasedGroup,
    inspecting,
    queue_option,
    queues_option,
    size_option,
    type_option,
    yes_option,
)
from soloq.model import encoding
from soloq.presentation import display

if TYPE_CHECKING:
    from soloq.inspector.inspector import Inspector
    from soloq.snapshots import KeyInfo, KeyKind

_KINDS: tuple[KeyKind, ...] = ("held", "cooling", "timed")


@click.group(cls=AliasedGroup)
def unique() -> None:
    """See who holds uniqueness keys, and free them.

    \b
    A key is given by its name, as `list` shows it, or by the task's type and the key's text:
      soloq unique inspect user:reindex '{"user_id": 42}'    (by=, or the whole payload)
      soloq unique inspect webhook evt_123                   (key=)
    """


def _naming_a_key(command: Callable[..., None]) -> Callable[..., None]:
    queue = click.option("--queue", "-q", help="The key's queue.  [default: default; for inspect, any]")
    return click.argument("name_or_type")(click.argument("text", required=False)(queue(command)))


def _find(
    inspector: Inspector, name_or_type: str, text: str | None, queue: str | None, *, to_change: bool = True
) -> KeyInfo:
    """With no queue, any queue's key is shown, but only the default queue's is changed."""
    if queue:
        inspector.stats([queue])
    spellings: list[Any] = [None if text is None else os.fsencode(text)]
    if text is not None:
        with suppress(*encoding.DECODE_ERRORS):
            # Keys that are made from arguments use canonical JSON, which nobody types.
            spellings.append(encoding.encode(msgspec.json.decode(spellings[0])))

    def key_in(queue: str) -> KeyInfo | None:
        return next(
            filter(None, (inspector.key(name_or_type, each, queue=queue) for each in spellings)), None
        )

    if key := key_in(queue or "default"):
        return key
    others = list(filter(None, map(key_in, inspector.queues())))
    if len(others) == 1 and not (queue or to_change):
        return others[0]
    if others:
        names = ", ".join(repr(key.queue) for key in others)
        said = f"that key is free in queue {queue or 'default'!r}, but taken in {names}: choose with --queue"
        raise Failure(said, Exit.NOT_FOUND)
    raise Failure(
        "that key is free in every queue. To find keys by text: soloq unique search", Exit.NOT_FOUND
    )


def _status(key: KeyInfo) -> str:
    return "cooling" if key.cooling else key.state or "ended"


def print_keys(keys: list[KeyInfo], empty: str, *, with_queue: bool = False) -> None:
    heads = ["queue", "key", "policy", "holder", "state", "since", "waiting", "frees", "text"]
    rows = [
        [k.queue, k.name, k.policy, k.holder, _status(k), k.since, k.waiting, k.frees_at, display.key_text(k)]
        for k in keys
    ]
    first = 0 if with_queue else 1
    output.print_table(heads[first:], [row[first:] for row in rows], empty, cut=["text"])


@unique.command()
@click.argument("text", required=False)
@queues_option
@type_option
@size_option
@inspecting
def search(
    inspector: Inspector,
    text: str | None,
    queues: tuple[str, ...],
    type: str | None,
    size: int,
    as_json: bool,
) -> None:
    """Find the held, cooling and timed keys that have TEXT in their text or payload, in every queue."""
    keys = inspector.search_keys(text and text.strip(), queues or None, type=type)
    if as_json:
        output.print_json(keys[: size or None])
        return
    print_keys(keys[: size or None], "No such key is held, cooling or timed.", with_queue=True)
    for task in inspector.find(text) if text and text.strip() else ():
        said = f"Task {task.id!r} in queue {task.queue!r} is {task.state}, and holds this as its task_id."
        output.say(said, err=True)
    if 0 < size < len(keys):
        output.say(f"These are the first {size:,} of {len(keys):,}. For all: --size 0", err=True)


@unique.command("list")
@queue_option
@type_option
@click.option("--kind", type=click.Choice([*_KINDS, "followed"]), help="Only such keys.")
@size_option
@inspecting
def list_keys(
    inspector: Inspector, queue: str, type: str | None, kind: KeyKind | None, size: int, as_json: bool
) -> None:
    """List keys: held by a task (followed, if others wait behind), cooling, or timed locks."""
    keys = (
        key for each in ([kind] if kind else _KINDS) for key in inspector.iter_keys(queue, each, type=type)
    )
    shown = list({key.name: key for key in islice(keys, size or None)}.values())
    if as_json:
        output.print_json(shown)
        return
    print_keys(shown, f"No such key is taken in queue {queue!r}.")
    if size and len(shown) == size:
        output.say(f"These are the first {size:,}. For all: --size 0", err=True)


@unique.command()
@_naming_a_key
@inspecting
def inspect(inspector: Inspector, as_json: bool, **named: Any) -> None:
    """Show who holds a key, since when, and who waits behind it."""
    key = _find(inspector, **named, to_change=False)
    if as_json:
        output.print_json(key)
        return
    more = " ..." if key.waiting > len(key.followers) else ""
    output.print_fields(
        {
            "Key": key.name,
            "Queue": key.queue,
            "Text" if key.text else "Payload": display.key_text(key, 2000),
            "Policy": key.policy + (f" ({display.duration(key.period)})" if key.period else ""),
            "Holder": key.holder,
            "State": _status(key),
            "Since": key.since,
            "Frees": key.frees_at,
            "Waiting": key.waiting,
            "Behind it": " ".join(key.followers) + more or None,
        }
    )


@unique.command()
@_naming_a_key
@yes_option
@inspecting
def cancel(inspector: Inspector, yes: bool, as_json: bool, **named: Any) -> None:
    """Cancel a key's holder and all that wait behind it."""
    key = _find(inspector, **named)
    report(KeyActions(inspector, Terminal(yes)).cancel(key.queue, key.name), as_json)


@unique.command()
@_naming_a_key
@inspecting
def free(inspector: Inspector, as_json: bool, **named: Any) -> None:
    """End a key's cooling period or timed lock. No task is touched."""
    key = _find(inspector, **named)
    report(KeyActions(inspector, Terminal(yes=False)).free(key.queue, key.name), as_json)


@unique.command()
@queues_option
@inspecting
def stats(inspector: Inspector, queues: tuple[str, ...], as_json: bool) -> None:
    """Show how many enqueues were refused or replaced, by type."""
    counts = inspector.deduplicated(queues or None)
    if as_json:
        output.print_json(counts)
    else:
        rows = [[count.queue, count.type, count.refused, count.replaced] for count in counts]
        output.print_table(["queue", "type", "refused", "replaced"], rows, "No duplicates so far.")
