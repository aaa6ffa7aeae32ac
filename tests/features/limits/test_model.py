"""A limit's script against a small model: who starts, in which order, and what the inspector then counts."""

import random
from collections import defaultdict, deque
from itertools import count

import pytest

from soloq import Limit
from soloq.features.limits import inspection as registry
from soloq.features.limits import store as limits
from soloq.features.limits.store import PermitRequest, WaiterParams
from soloq.store.constants import GRANTED

LIMIT = Limit("model", concurrent=3, rate=12, per=1000, cost=1)


class Model:
    def __init__(self):
        self.concurrent, self.rate, self.paused, self.time = LIMIT.concurrent, LIMIT.rate, False, 0
        self.running, self.starts, self.lanes, self.turns = [], [], defaultdict(list), deque()

    def rate_used(self):
        return sum(cost for time, cost in self.starts if time > self.time - LIMIT.per)

    def join(self, id, terms):
        self.lanes[terms.lane].append((-terms.priority, id, terms.cost))
        if terms.lane not in self.turns:
            self.turns.append(terms.lane)

    def serve(self):
        while any(self.lanes.values()):
            if not (lane := self.lanes[self.turns[0]]):
                self.turns.popleft()
                continue
            _, id, cost = first = min(lane)
            fits = self.rate_used() + min(cost, self.rate) <= self.rate
            if self.paused or len(self.running) >= self.concurrent or not fits:
                return
            lane.remove(first)
            self.turns.rotate(-1)
            self.running.append(id)
            self.starts.append((self.time, cost))
            yield id
        self.turns.clear()


@pytest.mark.parametrize("seed", range(8))
def test_tasks_start_when_and_in_the_order_that_the_model_says(app, advance, seed):
    choose, store, inspector = random.Random(seed), app.client.store, app.inspector
    model, ids, tasks = Model(), count(), {}
    store.run(registry.register(store, [registry.Declaration("model", 3, 12, 1000, (), True)]))

    def permit(id):
        return limits.permit_for("", "default", str(id), "worker", 1.5)

    def call(asking=(), ending=()):
        """Returns the tasks that start. Invited tasks come at once."""
        request = PermitRequest.to(LIMIT)
        request.acquire, request.release = list(map(permit, asking)), list(map(permit, ending))
        request.tasks = {index: tasks[id] for index, id in enumerate(asking, 1)}
        reply = store.run(limits.send(store, "model", request))
        invited = [int(each.rpartition("\n")[2]) for each in reply.permits_to_check if "\n\n" in each]
        granted = [id for id, place in zip(asking, reply.places, strict=True) if place == GRANTED]
        return granted + (call(invited) if invited else [])

    started = 0
    for _ in range(150):
        asking, ending = [], []
        match choose.choices(["ask", "end", "wait", "override", "pause"], [10, 8, 4, 1, 1])[0]:
            case "ask":
                terms = WaiterParams(
                    choose.choice("aaabc"),
                    choose.choice([0, 0, 7, -100, 100]),
                    choose.choice([0, 1, 1, 3, 12]),
                )
                tasks[id := next(ids)] = terms
                model.join(id, terms)
                asking = [id]
            case "end":
                ending = choose.sample(model.running, choose.randint(0, len(model.running)))
                model.running = [id for id in model.running if id not in ending]
            case "wait":
                # No sum of these comes near the period, so the real time that passes does not matter.
                model.time += (seconds := choose.choice([300, 600, 1200]))
                advance(seconds)
            case "override":
                model.concurrent, model.rate = choose.randint(1, 5), choose.randint(5, 20)
                inspector.set_limit("model", concurrent=model.concurrent, rate=model.rate)
            case "pause":
                model.paused = not model.paused and choose.random() < 0.5
                (inspector.pause_limit if model.paused else inspector.resume_limit)("model")
        expected = list(model.serve())
        assert call(asking, ending) == expected
        started += len(expected)
        info = inspector.limit("model")
        waiting = sum(map(len, model.lanes.values()))
        assert (info.running, info.rate_used, info.waiting) == (
            len(model.running),
            model.rate_used(),
            waiting,
        )
    assert started > 10
