"""The same histories, where some requests are the steps of real workflows in another queue."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

from soloq import App, flow
from soloq.client.handle import TaskHandle
from soloq.info import Outcome
from soloq.store.attempt_outcome import AttemptOutcome
from soloq.store.constants import PIN
from soloq.store.messages import user_headers
from soloq.store.operations.exchange import exchange
from soloq.testing.queue import IsolatedQueue
from tests.support import workers, workflow_audit
from tests.unique.test_against_model import (
    HOUR,
    POLICIES,
    USUAL_WISH,
    Histories,
    outcomes,
    picks,
    task_for,
    try_histories,
    wishes,
)


class AnsweringHand(workers.Hand):
    """Its result is the version that it ran, which it sends when a worker would."""

    def settle(self, attempt, kind=None, **fields):
        if kind is not None:
            return super().settle(attempt, kind, **fields)
        attempt.result, attempt.outcome = user_headers(attempt.message)["version"].encode(), None
        if not attempt.message.retention:
            reply = self.store.run(
                exchange(self.store, self.queue, self.worker, [attempt], 0, keeps_values=True)
            )
            if not reply.wants_result:
                return not reply.lost
        attempt.outcome = AttemptOutcome("complete", retention=attempt.message.retention or PIN)
        return not self.store.run(exchange(self.store, self.queue, self.worker, [attempt], 0)).lost


class WatchedHistories(Histories):
    def __init__(self, url, redis, policy):
        super().__init__(url, redis, policy)
        self.hands = [AnsweringHand(self.store, worker=hand.worker) for hand in self.hands]
        self.app, self.requests = App(url), {}
        self.runs = {}
        """By watcher, until the run has been seen to end."""

        @self.app.workflow(name="watch", queue="runs", retention=10_000 * HOUR)
        async def watch(version: int) -> None:
            await flow.run(task_for(self.requests[version]))

        self.workflow = watch

    def run_workflows(self):
        IsolatedQueue(self.app, None).drain(raises=False, queues=["runs"])

    @rule(wish=st.just(USUAL_WISH) | wishes)
    def watch(self, wish):
        request = self.request_for(*wish)
        # Such a step waits and then asks again, which the workflows' own tests cover.
        if any(job.cancelling and job.request.key == request.key for job in self.model.jobs.values()):
            return
        self.requests[request.version] = request
        run = self.workflow.enqueue(request.version)
        self.run_workflows()
        (step,) = run.steps()
        watcher = self.model.watch(step.task_id, request)
        assert (step.origin, step.task_id) == (watcher.origin, watcher.job_id)
        self.runs[watcher] = run
        self.handles.setdefault(
            step.task_id, TaskHandle(self.store, step.task_id, "default", Outcome.CREATED, None)
        )
        if watcher.origin != "joined":
            self.owe(request, step.task_id)

    @rule(first_is_a_step=st.booleans(), during=st.integers(1, 2), how=outcomes, hours=st.integers(1, 3))
    def watch_during_a_run(self, first_is_a_step, during, how, hours):
        self.watch(USUAL_WISH) if first_is_a_step else self.enqueue([USUAL_WISH], loses=False)
        self.tick(2)
        self.claim(0, loses=False)
        for _ in range(during):
            self.watch(USUAL_WISH)
        if self.running:
            self.settle(-1, how, hours, loses=False)

    @rule(other=st.sampled_from([None, "step", "enqueue"]), is_running=st.booleans())
    def cancel_a_run_that_may_share_its_step(self, other, is_running):
        index = len(self.runs)
        self.watch(USUAL_WISH)
        if len(self.runs) == index:
            return
        if is_running:
            self.claim(0, loses=False)
        if other:
            self.watch(USUAL_WISH) if other == "step" else self.enqueue([USUAL_WISH], loses=False)
        if [*self.runs][index].state == "waiting":
            self.cancel_a_run(index)

    @precondition(lambda self: self.runs)
    @rule(index=picks)
    def cancel_a_run(self, index):
        watcher, run = [*self.runs.items()][index % len(self.runs)]
        assert run.cancel()
        if job := self.model.abandon(watcher):
            self.forgive(job)
        self.run_workflows()

    @invariant()
    def every_step_ends_as_in_the_model(self):
        if not self.runs:
            return
        self.run_workflows()
        for watcher, run in list(self.runs.items()):
            (step,) = run.steps()
            assert (step.state, step.result and int(step.result)) == (watcher.state, watcher.version)
            ending = "completed" if watcher.state == "succeeded" and not watcher.is_abandoned else "archived"
            assert run.info().state == ("scheduled" if watcher.state == "waiting" else ending)
            if watcher.state != "waiting":
                del self.runs[watcher]

    @rule()
    def run_everything(self):
        super().run_everything()
        self.every_step_ends_as_in_the_model()
        assert self.runs == {}
        assert workflow_audit.leftovers(self.redis) == []

    def teardown(self):
        super().teardown()
        self.app.client.close()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: repr(POLICIES[policy]))
def test_steps_agree_with_the_model(policy, url, redis):
    try_histories(lambda: WatchedHistories(url, redis, policy), 6)
