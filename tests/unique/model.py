"""The rules of uniqueness in plain Python. It shares no code with soloq, and counts time in whole hours."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_RETRY = 2
ENDED = ("archived", "completed")


class Policy(NamedTuple):
    """`name` is timed (Asynq's lock), unique, once_per, latest, debounce or serial."""

    name: str
    period: int = 0
    at_most: float = math.inf

    @property
    def replaces(self):
        return self.name in ("latest", "debounce")


class Request(NamedTuple):
    key: str
    policy: Policy
    delay: int
    retained: bool
    version: int = 0


@dataclass(eq=False)
class Job:
    id: str
    request: Request
    state: str = "new"
    due: float = 0
    retried: int = 0
    crashes: int = 0
    first_back_off: float = 15 / 3600
    cancelling: bool = False
    wanted_only_by: "Watcher | None" = None
    cancelled_by_run: bool = False


@dataclass
class Hold:
    """A key that is taken. The first of `jobs` holds it, and the rest wait behind."""

    policy: Policy
    first_request: int
    jobs: list = field(default_factory=list)
    rests_until: int = 0


@dataclass(eq=False)
class Watcher:
    """A workflow's step. `version` is that of the arguments whose result it got."""

    job_id: str
    origin: str
    state: str = "waiting"
    version: int | None = None
    is_abandoned: bool = False


class Model:
    def __init__(self):
        self.now = 0
        self.jobs = {}
        self.merged_into = {}
        self.holds = {}
        self.cooling = {}
        self.timed_locks = {}
        self.watchers = []

    def find(self, id):
        return self.jobs.get(self.merged_into.get(id, id))

    def tick(self, hours):
        self.now += hours
        self.cooling = {key: rest for key, rest in self.cooling.items() if rest[0] > self.now}
        self.timed_locks = {key: lock for key, lock in self.timed_locks.items() if lock[0] > self.now}

    def enqueue(self, id, request):
        """Returns the outcome, and the id that the handle has."""
        if holder := self._refuser(request):
            self._refuse_for(holder)
            return "duplicate", holder
        hold = self.holds.get(request.key) if request.policy.name != "timed" else None
        if hold and hold.policy.replaces and (waiting := hold.jobs[-1]).state != "active":
            self._take_arguments(waiting, request)
            if waiting.state == "retry":
                waiting.due = min(waiting.due, max(self.now + waiting.first_back_off, hold.rests_until))
            if waiting.state in ("scheduled", "behind") and self._quiet_at(hold) > self.now:
                waiting.due = max(waiting.due, self._quiet_at(hold))
            return "replaced", waiting.id
        job = self.jobs[id] = Job(id, request)
        if request.policy.name == "timed":
            self.timed_locks[request.key] = self.now + request.delay + request.policy.period, id
        self._let_in(job, self.now + request.delay, debounced=True)
        return "created", id

    def watch(self, id, request):
        """A step is never refused: it waits for whichever task its request met."""
        outcome, id = self.enqueue(id, request)
        self.watchers.append(watcher := Watcher(id, "joined" if outcome == "duplicate" else outcome))
        job = self.find(id)
        if outcome == "created":
            job.wanted_only_by = watcher
        elif job is None:
            watcher.state = "succeeded"
        elif job.state in ENDED:
            self._tell(watcher, job, "succeeded" if job.state == "completed" else "failed")
        return watcher

    def abandon(self, watcher):
        """Its run is cancelled. Returns the task, if that is cancelled too. The run then waits for it."""
        if watcher.is_abandoned:
            return None
        watcher.is_abandoned, job = True, self.find(watcher.job_id)
        if job.wanted_only_by is not watcher:
            watcher.state = "cancelled"
            return None
        self.cancel(job)
        job.cancelled_by_run = True
        return job

    @staticmethod
    def _tell(watcher, job, state):
        watcher.job_id = job.id
        watcher.state = "cancelled" if watcher.is_abandoned and state != "succeeded" else state
        watcher.version = job.request.version if state == "succeeded" else None

    def rerun(self, job):
        """Returns whether it was let in. It brings no new arguments, so it replaces nothing."""
        request = job.request
        hold = self.holds.get(request.key) if request.policy.name != "timed" else None
        holder = self._refuser(request, own_id=job.id) or (hold and hold.policy.replaces and hold.jobs[0].id)
        if holder:
            self._refuse_for(holder)
            return False
        job.retried = 0
        self._let_in(job, self.now, debounced=False)
        return True

    def forward(self):
        """Returns the ids that may now start."""
        for job in self.jobs.values():
            if job.state in ("scheduled", "retry") and job.due <= self.now:
                job.state = "pending"
        return {job.id for job in self.jobs.values() if job.state == "pending"}

    def start(self, job):
        job.state = "active"
        if (hold := self.hold_of(job)) and hold.policy.name == "latest":
            hold.rests_until = self.now + hold.policy.period

    def succeed(self, job):
        self._end(job, "completed" if job.request.retained else None, succeeded=True)

    def delete(self, job):
        self._end(job, None)

    def cancel(self, job):
        if job.state == "active":
            job.cancelling = True
        elif job.state not in ENDED:
            self._end(job, "archived")

    def give_up(self, job):
        self._end(job, "archived", frees_timed_lock=job.cancelling)

    def fail(self, job, back_off):
        if job.retried >= MAX_RETRY:
            return self.give_up(job)
        if not job.cancelling:
            if back_off and not job.retried and (hold := self.hold_of(job)) and hold.policy.replaces:
                job.first_back_off = back_off
            job.retried += 1
        return self.put_back(job, back_off, "retry")

    def crash(self, job):
        job.crashes += 1
        self.fail(job, 0 if job.crashes == 1 else 0.2)

    def put_back(self, job, delay, state="scheduled"):
        if job.cancelling:
            return self.give_up(job)
        due, hold = self.now + delay, self.hold_of(job)
        if hold and hold.policy.replaces and len(hold.jobs) > 1:
            follow_up = hold.jobs.pop()
            self._take_arguments(job, follow_up.request)
            del self.jobs[follow_up.id]
            self.merged_into[follow_up.id] = job.id
            if state == "retry":
                due = min(due, self.now + job.first_back_off)
            due = max(due, follow_up.due, hold.rests_until)
        return self._wait(job, due, state if delay else "scheduled")

    def hold_of(self, job):
        hold = self.holds.get(job.request.key)
        return hold if hold and job in hold.jobs else None

    def _refuser(self, request, own_id=None):
        key, name = request.key, request.policy.name
        hold = self.holds.get(key)
        if hold and (hold.policy.name == "unique" or (hold.policy.name == "once_per" and name != "timed")):
            return hold.jobs[0].id
        if hold and name != "timed":
            return None
        if name != "timed" and key in self.cooling and self.cooling[key][1] is not None:
            return self.cooling[key][1]
        if name in ("timed", "unique") and key in self.timed_locks and self.timed_locks[key][1] != own_id:
            return self.timed_locks[key][1]
        return None

    def _refuse_for(self, holder):
        if job := self.find(holder):
            job.wanted_only_by = None

    def _let_in(self, job, due, *, debounced):
        key, policy = job.request.key, job.request.policy
        if policy.name == "timed":
            return self._wait(job, due)
        hold = self.holds.setdefault(key, Hold(policy, self.now))
        hold.jobs.append(job)
        hold.first_request = self.now
        due = max(due, self._quiet_at(hold) if debounced else 0)
        if len(hold.jobs) == 1:
            return self._wait(job, max(due, self.cooling.get(key, [0])[0]))
        job.state, job.due = "behind", due
        return None

    def _quiet_at(self, hold):
        if hold.policy.name != "debounce":
            return 0
        return min(self.now + hold.policy.period, hold.first_request + hold.policy.at_most)

    def _wait(self, job, due, state="scheduled"):
        job.state, job.due = state if due > self.now else "pending", due

    @staticmethod
    def _take_arguments(job, request):
        job.request, job.retried, job.crashes, job.wanted_only_by = request, 0, 0, None

    def _end(self, job, state, *, succeeded=False, frees_timed_lock=True):
        for watcher in self.watchers:
            if watcher.state == "waiting" and self.find(watcher.job_id) is job:
                self._tell(watcher, job, "succeeded" if succeeded else "failed" if state else "lost")
        job.state, job.crashes, job.cancelling, job.wanted_only_by = state, 0, False, None
        if state is None:
            del self.jobs[job.id]
        key = job.request.key
        if frees_timed_lock and self.timed_locks.get(key, (0, None))[1] == job.id:
            del self.timed_locks[key]
        if not (hold := self.hold_of(job)):
            return
        was_holder = hold.jobs[0] is job
        hold.jobs.remove(job)
        if not hold.jobs:
            del self.holds[key]
            if hold.policy.name == "once_per" and succeeded:
                self.cooling[key] = self.now + hold.policy.period, job.id
            elif hold.rests_until > self.now:
                self.cooling[key] = hold.rests_until, None
        elif was_holder:
            self._wait(hold.jobs[0], max(hold.jobs[0].due, hold.rests_until))
