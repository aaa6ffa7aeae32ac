"""Random histories, on the real store and on model.py. SOLOQ_MODEL_EXAMPLES=N tries N new ones a policy."""

import json
import os
import time
from collections import Counter
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from soloq import Client, DuplicateTaskError, Task, TaskNotFoundError, TaskStateError, Unique
from soloq.inspector.inspector import Inspector
from soloq.store.messages import user_headers
from soloq.store.operations import leases
from tests.support import audit, workers
from tests.unique.helpers import version_of
from tests.unique.model import ENDED, MAX_RETRY, Model, Policy, Request

HOUR = 3600
POLICIES = {
    Policy("latest"): Unique.latest(by="key"),
    Policy("latest", 2): Unique.latest(2 * HOUR, by="key"),
    Policy("debounce", 2): Unique.debounce(2 * HOUR, by="key"),
    Policy("debounce", 2, 3): Unique.debounce(2 * HOUR, 3 * HOUR, by="key"),
    Policy("serial"): Unique.serial(by="key"),
    Policy("once_per", 3): Unique.once_per(3 * HOUR, by="key"),
    Policy("unique"): Unique(by="key"),
    Policy("timed", 2): 2 * HOUR,
}
policies = st.sampled_from(list(POLICIES))
# Key, whether to depart from the key's usual policy and for which, delay, and whether to keep the record.
wishes = st.tuples(
    st.sampled_from("aaab"), st.integers(0, 5), policies, st.sampled_from([0, 0, 0, 0, 1, 3]), st.booleans()
)
USUAL_WISH = "a", 0, None, 0, False
picks = st.integers(0, 30)
outcomes = st.sampled_from(["fail", "succeed", "fail", "succeed", "snooze", "requeue", "skip", "revoke"])


def task_for(request):
    # A timed lock covers the whole payload, so there the version travels in a header alone.
    payload = {"key": request.key} | ({} if request.policy.name == "timed" else {"version": request.version})
    return Task.json(
        "job",
        payload,
        unique=POLICIES[request.policy],
        delay=request.delay * HOUR,
        retention=request.retained * 10_000 * HOUR,
        max_retry=MAX_RETRY,
        headers={"version": str(request.version)},
        if_duplicate="return",
    )


def version_in(task, headers):
    version = int(headers["version"])
    assert "version" not in json.loads(task.payload) or version_of(task) == version
    return version


class Histories(RuleBasedStateMachine):
    """Beside the model's exact states, it keeps the promises as debts: requests that are still owed a run."""

    def __init__(self, url, redis, policy):
        super().__init__()
        redis.flushall()
        self.redis, self.client, self.model = redis, Client(url), Model()
        self.store = self.client.store
        self.store.session.clock.offset_us = 0
        self.inspector = Inspector.on(self.client)
        self.hands = [workers.Hand(self.store, worker=name) for name in ("one", "two")]
        self.began = time.time()
        self.handles, self.running, self.zombies = {}, [], []
        self.usual = {"a": policy}
        self.versions = 0
        self.owed = {}
        self.line_ups = {"a": [], "b": []}

    @initialize(other=policies)
    def choose_the_other_keys_policy(self, other):
        self.usual["b"] = other

    @contextmanager
    def losing_replies(self, loses):
        """Every request is sent twice, as after a lost reply, and only the second answer is heard."""
        link = self.store.link
        send = link.request

        def send_twice(*args, **kwargs):
            yield from send(*args, **kwargs)
            return (yield from send(*args, **kwargs))

        link.request = send_twice if loses else send
        try:
            yield
        finally:
            del link.request

    def pick(self, index, *states):
        jobs = [job for job in self.model.jobs.values() if job.state in states]
        return jobs[index % len(jobs)] if jobs else None

    def forgive(self, job):
        """Whoever cancels or deletes a task gives up the requests that it stood for."""
        self.owed = {
            version: debt for version, debt in self.owed.items() if self.model.find(debt[1]) is not job
        }
        self.leave_line_up(job)

    def leave_line_up(self, job):
        self.line_ups[job.request.key] = [id for id in self.line_ups[job.request.key] if id != job.id]

    def join_line_up(self, job):
        if (hold := self.model.hold_of(job)) and hold.policy.name == "serial":
            self.line_ups[job.request.key].append(job.id)

    @rule(wishes=st.lists(wishes, min_size=1, max_size=3), loses=st.booleans())
    def enqueue(self, wishes, loses):
        requests = [self.request_for(*wish) for wish in wishes]
        tasks = list(map(task_for, requests))
        with self.losing_replies(loses):
            handles = self.client.enqueue_many(tasks) if tasks[1:] else [self.client.enqueue(*tasks)]
        for request, handle in zip(requests, handles, strict=True):
            assert (handle.outcome, handle.id) == self.model.enqueue(handle.id, request)
            self.handles.setdefault(handle.id, handle)
            if handle.outcome != "duplicate":
                self.owe(request, handle.id)

    def request_for(self, key, chance, other, delay, retained):
        self.versions += 1
        return Request(key, other if chance == 5 else self.usual[key], delay, retained, self.versions)

    def owe(self, request, id):
        job = self.model.find(id)
        self.join_line_up(job)
        self.owed[request.version] = request.key, id, self.supersedable(job)

    def supersedable(self, job):
        return bool((hold := self.model.hold_of(job)) and hold.policy.replaces)

    @rule()
    def forward(self):
        self.hands[0].forward()
        self.model.forward()

    @rule(which=st.integers(0, 1), loses=st.booleans())
    def claim(self, which, loses):
        """It takes all that is ready, in an order of its own: that of the store depends on real time."""
        with self.losing_replies(loses):
            attempts = self.hands[which].claim()
        assert sorted(attempt.id for attempt in attempts) == sorted(self.model.forward())
        for attempt in sorted(attempts, key=lambda attempt: self.model.jobs[attempt.id].request.version):
            job = self.model.jobs[attempt.id]
            self.model.start(job)
            self.running.append((self.hands[which], attempt))
            key, version = job.request.key, version_in(attempt.message, user_headers(attempt.message))
            self.owed.pop(version, None)
            if self.supersedable(job):
                self.owed = {
                    v: debt for v, debt in self.owed.items() if not (v < version and debt[::2] == (key, True))
                }
            if job.id in self.line_ups[key]:
                assert self.line_ups[key][0] == job.id, "a serial task overtook another"

    # These two rules chain the others, to reach within a short history the states that matter most.

    @rule(
        during=st.lists(wishes, max_size=2), how=st.none() | outcomes, hours=st.integers(1, 3), after=wishes
    )
    def change_during_a_run(self, during, how, hours, after):
        self.enqueue([USUAL_WISH], loses=False)
        self.tick(2)
        self.claim(0, loses=False)
        self.enqueue([USUAL_WISH, *during], loses=False)
        if how and self.running:
            self.settle(-1, how, hours, loses=False)
            self.every_handle_sees_what_the_model_does()
            self.enqueue([after], loses=False)

    @rule(hours=st.integers(2, 4))
    def enqueue_every_hour(self, hours):
        for _ in range(hours):
            self.tick(1)
            self.enqueue([USUAL_WISH], loses=False)

    @precondition(lambda self: self.running)
    @rule(index=picks, how=outcomes, hours=st.integers(1, 3), loses=st.booleans())
    def settle(self, index, how, hours, loses):
        hand, attempt = self.running.pop(index % len(self.running))
        model, job = self.model, self.model.jobs[attempt.id]
        with self.losing_replies(loses):
            if how == "succeed":
                held, _ = hand.settle(attempt), model.succeed(job)
            elif how == "revoke":
                held, _ = hand.settle(attempt, "revoke"), model.delete(job)
            elif how == "snooze":
                held, _ = (
                    hand.settle(attempt, "snooze", delay=hours * HOUR * 1000),
                    model.put_back(job, hours),
                )
            elif how == "requeue":
                held, _ = hand.settle(attempt, "requeue"), model.put_back(job, 0)
            elif how == "skip" or attempt.message.retried >= MAX_RETRY:
                held, _ = hand.archive(attempt), model.give_up(job)
            else:
                held, _ = hand.retry(attempt, hours * HOUR), model.fail(job, hours)
        assert held
        self.note_if_ended(job)

    def note_if_ended(self, job):
        if job.state in (None, *ENDED):
            self.leave_line_up(job)

    @precondition(lambda self: self.running)
    @rule(index=picks, loses=st.booleans())
    def crash(self, index, loses):
        dead = self.running[index % len(self.running)][0]
        for hand in self.hands:
            self.store.run(leases.by_owner(self.store, "default", hand.worker, ends=False))
        with self.losing_replies(loses):
            dead.crash()
        lost = [entry for entry in self.running if entry[0] is dead]
        self.running = [entry for entry in self.running if entry[0] is not dead]
        self.zombies += lost
        jobs = [self.model.jobs[attempt.id] for _, attempt in lost]
        for job in jobs:
            self.model.crash(job)
            self.note_if_ended(job)
        # The delay after a second crash is random, and may be short enough to pass in real time.
        if any(job.state == "retry" for job in jobs):
            self.tick(1)

    @precondition(lambda self: self.zombies)
    @rule(succeeds=st.booleans())
    def come_back_from_a_crash(self, succeeds):
        hand, attempt = self.zombies.pop()
        assert not (hand.settle(attempt) if succeeds else hand.archive(attempt))

    @precondition(lambda self: self.handles)
    @rule(index=picks, loses=st.booleans())
    def cancel(self, index, loses):
        handle = [*self.handles.values()][-1 - index % len(self.handles)]
        job = self.model.find(handle.id)
        with self.losing_replies(loses):
            assert handle.cancel() == bool(job and job.state not in ENDED)
        if job:
            self.forgive(job)
            self.model.cancel(job)

    @precondition(lambda self: self.handles)
    @rule(index=picks, loses=st.booleans())
    def delete(self, index, loses):
        if job := self.pick(index, "pending", "scheduled", "retry", "behind", *ENDED):
            with self.losing_replies(loses):
                self.inspector.delete_task("default", job.id)
            self.forgive(job)
            self.model.delete(job)

    @precondition(lambda self: self.pick(0, *ENDED))
    @rule(index=picks, loses=st.booleans())
    def rerun(self, index, loses):
        job = self.pick(index, *ENDED)
        state = job.state
        with self.losing_replies(loses):
            if job.cancelled_by_run:
                with pytest.raises(TaskStateError, match="has cleaned up"):
                    self.inspector.run_task("default", job.id, state=state)
            elif self.model.rerun(job):
                self.inspector.run_task("default", job.id, state=state)
                self.join_line_up(job)
            else:
                with pytest.raises(DuplicateTaskError):
                    self.inspector.run_task("default", job.id, state=state)

    @rule(hours=st.integers(1, 3))
    def tick(self, hours):
        # The extra second keeps rounding from deciding what is due on the hour.
        workers.advance(self.store, hours * HOUR + 1)
        self.model.tick(hours)

    @invariant()
    def every_handle_sees_what_the_model_does(self):
        for id, handle in self.handles.items():
            job = self.model.find(id)
            if job is None:
                with pytest.raises(TaskNotFoundError):
                    handle.info()
                continue
            info = handle.info()
            state = "behind" if info.waits_for_key else info.state
            assert (info.id, state, version_in(info, info.headers)) == (
                job.id,
                job.state,
                job.request.version,
            )
            assert info.retried == job.retried
            if state in ("scheduled", "retry"):
                assert round((info.next_process_at.timestamp() - self.began) / HOUR) == round(job.due)

    @invariant()
    def one_task_at_most_runs_for_a_key(self):
        requests = [self.model.jobs[attempt.id].request for _, attempt in self.running]
        running = Counter(request.key for request in requests if request.policy.name != "timed")
        assert max(running.values(), default=0) <= 1

    @invariant()
    def every_key_has_a_live_task_or_an_expiry_behind_it(self):
        assert audit.problems(self.redis) == []

    @rule()
    def run_everything(self):
        """Then every request that was accepted has had its run, or one with newer arguments since."""
        while any(job.state not in ENDED for job in self.model.jobs.values()):
            while self.running:
                self.settle(0, "succeed", 0, loses=False)
            self.tick(3)
            self.claim(0, loses=False)
        assert self.owed == {}
        assert not any(self.hands[0].run_maintenance().values()), "upkeep found something to mend"

    def teardown(self):
        self.client.close()


def try_histories(make, usual_examples):
    examples = int(os.environ.get("SOLOQ_MODEL_EXAMPLES", 0))
    run_state_machine_as_test(
        make,
        settings=settings(
            max_examples=examples or usual_examples,
            stateful_step_count=40 if examples else 20,
            derandomize=not examples,
            database=None,
            report_multiple_bugs=False,
            # Shrinking a history takes minutes.
            phases=list(Phase) if examples else [Phase.generate],
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: repr(POLICIES[policy]))
def test_the_store_agrees_with_the_model_and_keeps_its_promises(policy, url, redis):
    try_histories(lambda: Histories(url, redis, policy), 30)
