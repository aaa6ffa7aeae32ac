import asyncio

import pytest

from soloq import Task, Worker, current
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.worker.execution.outcomes import EndAttempt
from soloq.worker.service import Service
from tests.support.servers import wait_for
from tests.support.workers import burst, serving


def test_a_service_follows_the_life_of_its_worker(app, client):
    events = []

    class Recorder(Service):
        async def start(self):
            events.append(("start", self.context.queue_names()))

        async def run(self):
            events.append("run")
            try:
                await asyncio.Event().wait()
            finally:
                events.append("cancelled")

        def on_attempt_ended(self, attempt):
            events.append(attempt.type)

        def on_status_changed(self, status):
            events.append(status)

        async def close(self):
            events.append("close")

    app.services.append(Recorder)
    app.handler("t")(lambda task: None)
    with serving(app) as worker:
        wait_for(lambda: "run" in events, "the loop")
        client.enqueue(Task("t"))
        wait_for(lambda: "t" in events, "the attempt")
        worker.quiet()
        wait_for(lambda: "cancelled" in events, "the end of the loop")
    assert events == [("start", ["default"]), "run", "t", "stopped", "cancelled", "closed", "close"]


def test_a_gate_settles_an_attempt_in_its_own_way(app, client):
    ran, errors = [], []

    async def gate(task, call_next):
        if current().headers.get("hold"):
            raise EndAttempt(AttemptOutcome("snooze", delay=3_600_000))
        return await call_next(task)

    class Gatekeeper(Service):
        def gates(self, route):
            return [gate]

    app.services.append(Gatekeeper)
    app.handler("t")(lambda task: ran.append(task.payload))
    app.on_error(lambda task, error: errors.append(error))
    held = client.enqueue(Task("t", b"held", headers={"hold": "yes"}))
    client.enqueue(Task("t", b"free"))
    burst(app)
    assert (ran, errors, held.info().state, held.info().retried) == ([b"free"], [], "scheduled", 0)


def test_a_burst_runs_what_a_last_sweep_enqueues(app, client):
    ran, outbox = [], [Task("t")]

    class Relay(Service):
        async def run_due(self):
            while outbox:
                await client.aenqueue(outbox.pop())

    app.services.append(Relay)
    app.handler("t")(ran.append)
    burst(app)
    assert len(ran) == 1


@pytest.mark.parametrize("method", ["start", "run"])
def test_an_error_in_a_service_stops_the_worker_and_closes_the_service(app, method):
    closed = []

    async def fail(self):
        raise LookupError("broken")

    async def close(self):
        closed.append(True)

    app.services.append(type("Broken", (Service,), {method: fail, "close": close}))
    with pytest.raises(LookupError, match="broken"):
        Worker(app).run()
    assert closed
