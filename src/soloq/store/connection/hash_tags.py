"""Refuse names that a server would hash away from their queue.

Redis reads a key's hash tag up to the first `}`. The "standard" hashing policy of Redis Cloud and Redis
Software reads it up to the last. There, a key with a user's `}` in it belongs to another shard.
"""

from __future__ import annotations

from collections.abc import Iterable

from soloq.errors import UsageError
from soloq.store.connection.link import Link
from soloq.store.connection.operation import ErrorReply, Operation


def has_greedy_tags(link: Link, base: str) -> Operation[bool]:
    """Ask the server, once. `base` is what some queue's keys start with."""
    if link.topology.greedy_tags is None:
        # These keys never exist. With three, it is most unlikely that they share a slot by chance.
        (reply,) = yield from link.request(base, [("SUNION", f"{base}route", f"{base}}}", f"{base}}}}}")])
        link.topology.greedy_tags = isinstance(reply, ErrorReply) and "CROSSSLOT" in reply.code + reply.text
    return link.topology.greedy_tags


def check_names(link: Link, base: str, names: Iterable[str | None]) -> Operation[None]:
    """For names that become part of keys. The server is asked only if one has a brace."""
    if (braced := [name for name in names if name and "}" in name]) and (
        yield from has_greedy_tags(link, base)
    ):
        refuse_braces(braced)


def refuse_braces(names: Iterable[str | None]) -> None:
    """For a server that is known to have greedy tags."""
    for name in names:
        if name and "}" in name:
            raise UsageError(
                f"{name!r} has a '}}', which this server's hashing policy would read as the end of a hash "
                f"tag. It cannot be in a task's id, its group or a unique task's type. Remove it, or use a "
                'database with the "Redis" hashing policy.'
            )
