"""Find runs that wait for each other. Only a step that finds its key or its id taken can close a cycle."""

from __future__ import annotations

import logging

from soloq.features.workflows import runs
from soloq.features.workflows.runs import Watch
from soloq.store.connection.operation import Operation
from soloq.store.store import Store

log = logging.getLogger("soloq.worker")

_Run = tuple[str, str]
"""A queue and an id."""


def break_cycles(store: Store, queue: str, id: str) -> Operation[None]:
    """Fail one step of each cycle through this run."""
    failed: set[Watch] = set()
    while found := (yield from _find(store, (queue, id), failed)):
        cycle, types = found
        failed.update(cycle)
        if not all((yield from runs.still_waiting(store, cycle))):
            continue
        # Workers that find one cycle at the same time choose the same step.
        victim = max(cycle, key=lambda watch: (watch.found_taken, watch.token, watch.number))
        start = cycle.index(victim)
        order = [(watch.run_queue, watch.run_id) for watch in (*cycle[start:], *cycle[:start], victim)]
        names = " -> ".join(f"{types[run]} ({run[1]})" for run in order)
        error = f"these runs wait for each other in a cycle: {names}. Give one of the steps another key."
        log.error("a step of workflow run %r fails, since %s", victim.run_id, error)
        yield from runs.drop_watch(store, victim, error)
        failed.difference_update(set(cycle) - {victim})


def _find(
    store: Store, origin: _Run, ignored: set[Watch]
) -> Operation[tuple[list[Watch], dict[_Run, str]] | None]:
    """Follows who waits for whom, upwards from `origin`. In the result, each run waits for the next."""
    types: dict[_Run, str] = {}
    reached_by: dict[_Run, tuple[Watch, _Run]] = {}
    todo = [origin]
    for run in todo:
        types[run], watches = yield from runs.watches_of(store, *run, line=True)
        for watch in watches:
            waiter = watch.run_queue, watch.run_id
            if watch in ignored or waiter in reached_by:
                continue
            reached_by[waiter] = watch, run
            if waiter == origin:
                cycle = [watch]
                while run != origin:
                    watch, run = reached_by[run]
                    cycle.append(watch)
                return cycle, types
            todo.append(waiter)
    return None
