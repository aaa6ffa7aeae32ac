"""Tasks in any state, for the default queue."""

from soloq import Task, TaskState

Q = "default"
BASE = "asynq:{default}:"
STATES = [state.value for state in TaskState]


def put(client, hand, state, task=None, **options):
    """Returns the id. Nothing else may be pending, unless `state` needs no attempt."""
    options |= {
        "scheduled": {"delay": 3600},
        "aggregating": {"group": "g"},
        "completed": {"retention": 600},
    }.get(state, {})
    id = client.enqueue(task or Task("t", b"x"), **options).id
    if state in ("active", "retry", "archived", "completed"):
        (attempt,) = hand.claim()
        if state == "retry":
            hand.retry(attempt, 3600)
        elif state != "active":
            (hand.archive if state == "archived" else hand.settle)(attempt)
    return id


def put_one_of_each(client, hand):
    order = sorted(STATES, key="pending".__eq__)
    return {state: put(client, hand, state, Task(state, b"x")) for state in order}


def fill(client, count, types="t", **options):
    tasks = (Task(types[n % len(types)], b"%d" % n, task_id=f"{n:06}") for n in range(count))
    return [handle.id for handle in client.enqueue_many(tasks, **options)]


def ids(tasks):
    return [task.id for task in tasks]
