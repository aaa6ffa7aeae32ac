"""Ways to run tasks in a test: a real worker on a thread, or one attempt at a time by hand."""

import threading
from contextlib import contextmanager

from soloq import Worker
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.operations import leases, maintenance, time_travel
from soloq.store.operations.exchange import exchange
from soloq.worker.execution.attempt import WorkerContext, attempts_of
from tests.support.servers import wait_for


def advance(store, seconds):
    """Move the clock of everything in this process that uses the same URL and prefix."""
    store.run(time_travel.advance(store, seconds))


def burst(app, **options):
    """Run what is due, until nothing is pending or running."""
    with serving(app, burst=True, **options) as worker:
        wait_for(lambda: not worker.thread.is_alive(), "the burst to end", timeout=60)


@contextmanager
def serving(app, **options):
    """A Worker on its own thread, stopped on the way out. What it raises is raised here."""
    worker, raised = Worker(app, **options), []

    def run():
        try:
            worker.run()
        except BaseException as error:
            raised.append(error)

    worker.thread = threading.Thread(target=run, name="test-worker", daemon=True)
    worker.thread.start()
    try:
        wait_for(lambda: worker.engine or not worker.thread.is_alive(), "the worker to start")
        yield worker
    finally:
        worker.stop()
        worker.thread.join(60)
    assert not worker.thread.is_alive(), "the worker did not stop"
    if raised:
        raise raised[0]


class Hand:
    """Plays a worker, step by step, with no handlers."""

    def __init__(self, store, queue="default", worker="hand"):
        self.store, self.queue, self.worker = store, queue, worker

    def forward(self):
        while self.store.run(maintenance.forward(self.store, self.queue)).next_due == 0:
            pass

    def claim(self, most=500):
        """Forward what is due, and claim. Returns attempts, which have .id and .message."""
        self.forward()
        exchanged = self.store.run(exchange(self.store, self.queue, self.worker, [], most))
        return attempts_of(exchanged, self.queue, WorkerContext(2**20, lambda _: None))

    def settle(self, attempt, kind=None, **fields):
        """End it with an Ending of this kind, or in success. Returns whether it was still held."""
        if kind is None and attempt.message.retention:
            kind, fields = "complete", {"retention": attempt.message.retention}
        attempt.outcome = kind and AttemptOutcome(kind, **fields)
        return not self.store.run(exchange(self.store, self.queue, self.worker, [attempt], 0)).lost

    def retry(self, attempt, seconds=10):
        return self.settle(attempt, "retry", error="failed", spends_retry=True, delay=round(seconds * 1000))

    def archive(self, attempt):
        return self.settle(attempt, "archive", error="failed for good")

    def crash(self):
        """Lose every lease of this hand, and recover the tasks."""
        self.store.run(leases.by_owner(self.store, self.queue, self.worker, ends=True))
        return self.store.run(leases.recover(self.store, self.queue))

    def run_maintenance(self):
        return self.store.run(maintenance.run_maintenance(self.store, self.queue, force=True))
