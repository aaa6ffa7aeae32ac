"""Workers, operators and deploys take random turns on one thread.

A seed fixes the workflows' shapes. Real time also affects the turns, so a finding comes with its story.
"""

import json
import random
from contextlib import AsyncExitStack

from soloq import current
from soloq.features.streams import store as streams
from soloq.store.operations import time_travel
from soloq.testing.queue import _config
from soloq.testing.timers import next_timer
from soloq.worker.background import Health
from soloq.worker.engine import Engine
from tests.features.workflows.ledger import Ledger
from tests.features.workflows.ledger_operator import LIVE, Operator, path_of
from tests.features.workflows.ledger_orders import MAX_PAYLOAD, Code, declare, events_of
from tests.support.workers import Hand

QUEUES = ["default", "other"]
_SERVED = [QUEUES, QUEUES[:1], QUEUES[1:], QUEUES]


class World(Operator):
    def __init__(self, new_app, seed):
        app = new_app(max_payload=MAX_PAYLOAD)
        super().__init__(app, declare(app, QUEUES, self), QUEUES, Ledger(), seed, random.Random(seed))
        self.new_app, self.workers, self.held = new_app, {}, []
        self.is_calm = False

    async def play(self, turns):
        moves = {self.work: 40, self.operate: 14, self.hold: 6, self.let_go: 6, self.wait: 5}
        moves |= {self.enqueue: 5, self.deploy: 1}
        try:
            for index in range(len(_SERVED)):
                await self.start_worker(index, Code())
            for move in self.enqueue, *self.chance.choices(list(moves), moves.values(), k=turns):
                if work := move():
                    await work
                self.audit()
            await self.wind_down()
        finally:
            for _, stack in self.workers.values():
                await stack.aclose()

    # What steps do.

    async def charge(self, path, undo):
        id = current().id
        self.note("charge", path, id)
        self.ledger.step_began(path, id, undo)
        succeeds = self.survives(0.25)
        self.ledger.step_ended(path, id, succeeded=succeeds, stored=succeeds)
        assert succeeds

    async def refund(self, path, by):
        self.note(f"refund by {by}", path, id := current().id)
        self.ledger.undo_began(path, id, by)
        assert self.survives(0.2)
        self.ledger.undo_succeeded(path, id, by, stored=True)

    def survives(self, risk):
        if self.is_calm:
            return True
        if self.chance.random() < 0.1:
            self.audit()
            self.operate()
        if fails := self.chance.random() < risk:
            self.note("it fails")
        return not fails

    # What workers do.

    async def start_worker(self, index, code):
        if index in self.workers:
            await self.workers.pop(index)[1].aclose()
        app, stack = self.new_app(max_payload=MAX_PAYLOAD), AsyncExitStack()
        declare(app, QUEUES, self, code)
        self.ledger.code_has_changed |= code.new_step_every > 0
        config = _config(_SERVED[index], strict=False)
        config.id = f"worker-{index}"
        engine = Engine(app, config, None, Health(), ())
        await stack.enter_async_context(engine.started())
        self.workers[index] = engine, stack

    async def deploy(self):
        code = Code(self.chance.random() < 0.5, int(self.chance.random() < 0.3))
        indexes = self.chance.sample(range(len(_SERVED)), self.chance.choice([1, len(_SERVED)]))
        self.note("deploy", code, indexes)
        for index in indexes:
            await self.start_worker(index, code)

    async def work(self):
        self.note("work", index := self.chance.randrange(len(_SERVED)))
        for _ in range(self.chance.randint(1, 3)):
            await self.workers[index][0].run_one_task()

    def hold(self):
        """A slow worker takes a task, and has it while others go on."""
        hand = Hand(self.store, self.chance.choice(QUEUES), f"hand-{len(self.log)}")
        for attempt in hand.claim(1):
            self.note("hold", attempt.type, path := path_of(attempt.message), attempt.id)
            if attempt.type == "charge":
                self.ledger.step_began(path, attempt.id, json.loads(attempt.message.payload)["undo"])
                events = [json.dumps(event).encode() for event in events_of(path)]
                batch = streams.Batch(attempt.raw_id, attempt.token, 0, events)
                self.store.run(streams.write(self.store, hand.queue, hand.worker, [batch]))
            elif attempt.type == "refund":
                self.ledger.undo_began(path, attempt.id, "undo")
            self.held.append((hand, attempt))

    def let_go(self):
        if not self.held:
            return
        hand, attempt = self.held.pop(self.chance.randrange(len(self.held)))
        succeeds, stored = self.chance.random() < 0.8, False
        if succeeds and attempt.type in ("charge", "refund") and self.chance.random() < 0.7:
            attempt.result = json.dumps(attempt.id if attempt.type == "charge" else None).encode()
            stored = hand.settle(attempt)
        else:
            hand.crash()
        self.note("finish" if stored else "crash", attempt.id)
        if attempt.type == "charge":
            self.ledger.step_ended(path_of(attempt.message), attempt.id, succeeded=succeeds, stored=stored)
        elif attempt.type == "refund" and succeeds:
            self.ledger.undo_succeeded(path_of(attempt.message), attempt.id, "undo", stored=stored)

    def wait(self, seconds=None):
        while self.held:
            self.let_go()
        self.audit()
        self.note("wait", seconds := seconds or self.chance.choice([0.5, 1, 2, 40]))
        self.store.run(time_travel.advance(self.store, seconds))
        for queue in QUEUES:
            Hand(self.store, queue).run_maintenance()

    async def wind_down(self):
        """With no more faults, and each version of the code, every run must come to a clean end."""
        self.is_calm = True
        self.note("wind down")
        for turn in range(200):
            self.wait(min(self.store.run(next_timer(self.app)), 3600) + 0.01)
            # At random, since two held runs that wake in turn could each meet only the other's code.
            await self.start_worker(0, Code(new_step_every=self.chance.randrange(2)))
            while await self.workers[0][0].run_one_task():
                pass
            self.audit()
            self.finish_undoing()
            if turn > 150:
                self.force_held_reruns()
            if not (live := self.tasks(LIVE)):
                break
        for task in live:
            self.ledger.find(f"{task.type} {task.id} hangs: {task.last_error}", (*path_of(task), -1)[0])
        self.audit(ended_too=True)

    def story(self):
        """Nothing, or the first findings and all that led to them."""
        findings = self.ledger.findings
        return "\n".join([f"seed {self.seed}", *map(str, findings[:5]), *self.log]) if findings else ""
