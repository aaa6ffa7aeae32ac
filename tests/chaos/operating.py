"""A user and an operator in one, who places orders and interferes with them while faults strike."""

import logging
import random
import threading
import time
from contextlib import suppress

from soloq import App, SoloqError, StoreError
from tests.chaos.deployment import PATIENCE
from tests.chaos.ledger import Told
from tests.chaos.workload import ORDER_PACE, ORDER_QUEUES
from tests.features.workflows.ledger_operator import LIVE, Operator
from tests.features.workflows.ledger_orders import declare

_MOST_OPEN = 8


class _Recorder:
    """Stands for the ledger of effects, which gets these calls at the audit, in order with the attempts."""

    def __init__(self, book):
        self._book = book
        self.acting_since = None

    def __getattr__(self, method):
        # An action counts from before it was sent, and an ending from after it was seen.
        return lambda *arguments: self._book.write(Told(self.acting_since or time.time(), method, arguments))


class OperatorThread(threading.Thread):
    def __init__(self, url, seed, book):
        super().__init__()
        self._url, self._seed, self._recorder = url, seed, _Recorder(book)
        self._give_up_at, self._problems = None, ["the operator broke off"]

    def finish(self, patience):
        """See every order to its end. Returns the problems."""
        self._give_up_at = time.monotonic() + patience
        self.join()
        return self._problems

    def abandon(self):
        self.finish(-1)

    def run(self):
        logging.getLogger("soloq").setLevel(logging.ERROR)
        app = App(self._url, redis_timeout=PATIENCE)
        workflow, chance = declare(app, ORDER_QUEUES, None, pace=ORDER_PACE), random.Random(self._seed)
        operator = None
        with app.client:
            while not self._give_up_at:
                with suppress(StoreError):
                    operator = operator or Operator(
                        app, workflow, ORDER_QUEUES, self._recorder, self._seed, chance
                    )
                    operator.sees_every_ending = False
                    self._take_a_turn(operator)
                time.sleep(0.05)
            self._problems = self._wind_down(operator)

    def _take_a_turn(self, operator):
        if sum(not order.ended for order in operator.orders) < _MOST_OPEN:
            operator.enqueue()
        operator.audit()
        self._recorder.acting_since = time.time()
        try:
            operator.operate()
        finally:
            self._recorder.acting_since = None
        self._hurry_held_runs(operator)

    def _hurry_held_runs(self, operator):
        """They would wait for seconds before they try a worker with other code."""
        for run in operator.tasks(["retry"], type="order"):
            with suppress(SoloqError):
                operator.inspector.apply("run", run.queue, [run.id], state="retry")

    def _wind_down(self, operator):
        calm_looks = 0
        # A task can move between the lists while they are read.
        while calm_looks < 3:
            time.sleep(0.1)
            self._hurry_held_runs(operator)
            operator.audit()
            try:
                operator.finish_undoing()
            except SoloqError as refusal:
                # A parent may have run its child again meanwhile. A refusal that lasts is a finding.
                if time.monotonic() > self._give_up_at:
                    return [f"undoing cannot be finished: {refusal}"]
                calm_looks = 0
                continue
            live = operator.tasks(LIVE)
            calm_looks = 0 if live else calm_looks + 1
            if live and time.monotonic() > self._give_up_at:
                return [f"an order hangs: {task}" for task in live]
        operator.audit(ended_too=True)
        return []
