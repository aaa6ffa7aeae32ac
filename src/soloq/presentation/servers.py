"""Worker processes as people read them, and the words for quieting and stopping one."""

from __future__ import annotations

from collections.abc import Sequence

from soloq.presentation import display
from soloq.snapshots import ServerInfo

_STATUSES = {"stopped": "quiet", "closed": "draining"}
EFFECTS = {
    "quiet": "It finishes its running tasks and takes no more. Only a restart makes it take tasks again.",
    "stop": "It finishes its running tasks, or puts them back after its shutdown timeout, and exits. "
    "A service manager such as systemd or Kubernetes may start it again.",
}
"""What each order does."""


def status(server: ServerInfo) -> str:
    """Active, restarting, quiet or draining. Asynq stores the last two as "stopped" and "closed"."""
    return _STATUSES.get(server.status, server.status)


def pid(server: ServerInfo) -> int:
    """The process to send signals to: the supervisor, if there is one."""
    return server.supervisor_pid or server.pid


def name(server: ServerInfo) -> str:
    """The worker, for a sentence."""
    return f"the worker with pid {pid(server)} on {server.host}"


def names(server: ServerInfo) -> set[str | None]:
    """What a command or a button may call it."""
    return {server.id, server.control_id, f"{server.host}:{server.pid}", f"{server.host}:{pid(server)}"}


def orders(server: ServerInfo) -> list[str]:
    """The orders that would change something."""
    if server.control_id is None:
        return []
    if server.status in ("active", "restarting"):
        return ["quiet", "stop"]
    # A supervisor replaces a process that drains by itself.
    return ["stop"] if server.status == "stopped" or server.supervisor_pid else []


def capacity(servers: Sequence[ServerInfo]) -> str:
    """How busy the workers are. Only an active one has slots to offer."""
    active = [server for server in servers if server.status == "active"]
    busy, slots = sum(len(each.active_workers) for each in active), sum(each.concurrency for each in active)
    finishing = sum(len(each.active_workers) for each in servers) - busy
    others = f", and {display.count(finishing, 'task')} finishing in workers that take no more" * bool(
        finishing
    )
    return f"{busy:,} of {display.count(slots, 'slot')} busy{others}"


def effect(order: str, server: ServerInfo) -> str:
    """What the order does to this worker."""
    return EFFECTS[order] + (" This applies to all of its processes." if server.supervisor_pid else "")


def report(order: str, server: ServerInfo) -> str:
    """What to say once the order is stored."""
    return f"Asked {name(server)} to {'go quiet' if order == 'quiet' else 'stop'}. It hears within 3 seconds."
