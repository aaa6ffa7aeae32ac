"""Tasks that share a key and differ in a version, and ways to look at them."""

import json
import time

from soloq import Task, Unique

POLICIES = {
    "unique": Unique(by="user"),
    "once_per": Unique.once_per(300, by="user"),
    "latest": Unique.latest(by="user"),
    "debounce": Unique.debounce(100, by="user"),
    "serial": Unique.serial(by="user"),
}
REPLACING = ["latest", "debounce"]
FOLLOWING = [*REPLACING, "serial"]


def edit(policy, version=0, user=1, **options):
    unique = POLICIES[policy] if isinstance(policy, str) else policy
    options.setdefault("if_duplicate", "return")
    return Task.json("edit", {"user": user, "version": version}, unique=unique, **options)


def version_of(task):
    """Of a TaskInfo, a message or a Task."""
    return json.loads(task.payload)["version"]


def versions(attempts):
    return [version_of(attempt.message) for attempt in attempts]


def due_in(client, handle):
    """In seconds on the moved clock."""
    now = time.time() + client.store.session.clock.offset_us / 1e6
    return handle.info().next_process_at.timestamp() - now
