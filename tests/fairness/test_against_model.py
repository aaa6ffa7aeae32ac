"""Random histories against a model of the promises: order within a fair key, and one turn each."""

import itertools
import random
from dataclasses import dataclass

import pytest

from soloq import Task, Unique
from soloq.inspector.inspector import Inspector
from tests.support import audit

Q = "default"
KEYS = [None, "a", "ab", "b", "é"]


@dataclass
class Modelled:
    key: str | None
    priority: int
    tags: tuple[str, ...]
    state: str = "pending"
    place: int = 0


class Model:
    def __init__(self):
        self.tasks = {}
        self.clock = itertools.count(1)
        self.owed = {}
        """For each key that has had a turn, the keys that have waited ever since without one."""

    def ids(self, state, tag=None):
        return {i for i, t in self.tasks.items() if t.state == state and (tag is None or tag in t.tags)}

    def waiting_keys(self):
        return {self.tasks[id].key for id in self.ids("pending")}

    def make_pending(self, id, *, first=False):
        self.tasks[id].state, self.tasks[id].place = "pending", next(self.clock) * (-1 if first else 1)

    def forgive_the_absent(self):
        self.owed = {key: others & self.waiting_keys() for key, others in self.owed.items()}

    def start(self, id):
        key = self.tasks[id].key
        own = [other for other in self.ids("pending") if self.tasks[other].key == key]
        assert id == min(own, key=lambda i: (-self.tasks[i].priority, self.tasks[i].place)), "order in a key"
        assert not self.owed.get(key), f"{key} had two turns while {self.owed[key]} had none"
        self.tasks[id].state = "active"
        self.owed = {each: others - {key} for each, others in self.owed.items()}
        self.owed[key] = self.waiting_keys() - {key}
        self.forgive_the_absent()


@pytest.mark.parametrize("seed", range(8))
def test_order_and_fairness_hold_whatever_happens(client, hand, advance, redis, seed):
    chance, model, inspector, running = random.Random(seed), Model(), Inspector.on(client), []
    numbers, holder = itertools.count(), None

    def draw():
        tags = tuple(chance.sample(["x", "xy", "z"], chance.choice([0, 0, 1, 2])))
        modelled = Modelled(chance.choice(KEYS), chance.choice([0, 0, 0, -100, 7, 100]), tags)
        return modelled, {"fair_key": modelled.key, "priority": modelled.priority, "tags": tags}

    def enqueue():
        tasks = []
        for _ in range(chance.choice([1, 1, 4, 12])):
            id = f"t{next(numbers)}"
            model.tasks[id], options = draw()
            model.make_pending(id)
            tasks.append(Task("t", task_id=id, **options))
        client.enqueue_many(tasks)

    def replace():
        nonlocal holder
        old, (new, options) = model.tasks.get(holder), draw()
        if old and old.state in ("active", "retry"):
            return
        holder = client.enqueue(Task("latest", unique=Unique.latest(), **options)).id
        model.tasks[holder] = new
        place_of = lambda t: (t.key, t.priority, bool(t.key or t.priority or t.tags))  # noqa: E731
        if old and old.state == "pending" and place_of(old) == place_of(new):
            new.place = old.place
        else:
            # Between leaving and coming back, it does not wait.
            new.state = "moving"
            model.forgive_the_absent()
            model.make_pending(holder)

    def claim():
        wanted, waiting = chance.choice([1, 1, 2, 3, 9]), len(model.ids("pending"))
        claimed = hand.claim(wanted)
        assert len(claimed) == min(wanted, waiting), "no slot stays idle"
        for attempt in claimed:
            task = model.tasks[attempt.id]
            assert (attempt.fair_key, attempt.priority, attempt.tags) == (task.key, task.priority, task.tags)
            model.start(attempt.id)
        running.extend(claimed)

    def settle():
        while running and chance.random() < 0.8:
            attempt = running.pop(chance.randrange(len(running)))
            kind = chance.choice(["succeed", "succeed", "requeue", "snooze", "retry", "archive"])
            if kind == "succeed":
                hand.settle(attempt)
                del model.tasks[attempt.id]
            elif kind == "archive":
                hand.archive(attempt)
                model.tasks[attempt.id].state = "archived"
            elif kind == "retry":
                hand.retry(attempt, 1000)
                advance(1001)
                hand.forward()
                model.make_pending(attempt.id)
            else:
                hand.settle(attempt, kind, delay=0)
                model.make_pending(attempt.id, first=kind == "requeue")

    def operate():
        action, state = chance.choice([("delete", "pending"), ("archive", "pending"), ("run", "archived")])
        if choices := sorted(id for id in model.ids(state) if id.startswith("t")):
            id = chance.choice(choices)
            getattr(inspector, f"{action}_task")(Q, id, state=state)
            model.make_pending(id)
            model.tasks[id].state = {"delete": "deleted", "archive": "archived", "run": "pending"}[action]

    enqueue()
    for step in range(150):
        chance.choice([enqueue, replace, claim, claim, claim, settle, settle, operate])()
        model.forgive_the_absent()
        if step % 15 == 0:
            assert audit.problems(redis) == []
            info = inspector.queue_info(Q)
            assert (info.pending, info.scheduled) == (len(model.ids("pending")), 0)
            assert {task.id for task in inspector.iter_tasks(Q, "pending")} == model.ids("pending")
