"""Quick tasks are claimed before a slot is free, and that costs no promise."""

import asyncio
import threading
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from soloq import Task, Unique, current
from soloq.store.connection.session import Sender
from soloq.store.operations.exchange import UNSTARTED, Call, claims_of, exchange, settle_all
from soloq.worker.claiming import ahead
from soloq.worker.claiming.ahead import Pace
from soloq.worker.claiming.exchanger import Exchanger
from soloq.worker.execution.attempt import WorkerContext, attempts_of
from tests.support.servers import wait_for
from tests.support.workers import burst, serving


@pytest.fixture
def ten_ahead(monkeypatch):
    """Workers claim ten tasks ahead until their first pause, however busy this machine is."""

    class Fixed(Pace):
        def __init__(self):
            super().__init__()
            self.ahead, self.quick_types = 10, ["t", "def", "async"]

        def note_end(self, _attempt):
            pass

        def note_reply(self, _sent_at):
            pass

    monkeypatch.setattr("soloq.worker.claiming.exchanger.Pace", Fixed)


@pytest.fixture
def patient(monkeypatch, ten_ahead):
    monkeypatch.setattr(ahead, "LONGEST_WAIT", 600)


def claim_ahead(client, most=100, **options):
    store = client.store
    exchanged = store.run(exchange(store, "default", "hand", [], most, quick_types=["t"], **options))
    return attempts_of(exchanged, "default", WorkerContext(0, lambda _: None))


def give_back(client, attempts):
    for attempt in attempts:
        attempt.outcome = UNSTARTED
    client.store.run(settle_all(client.store, "default", "hand", attempts[::-1]))


def counts(app):
    info = app.inspector.queue_info("default")
    return info.pending, info.active


def numbered(count, **options):
    return [Task("t", str(number).encode(), **options) for number in range(count)]


@pytest.mark.parametrize(
    "task",
    [
        Task("not known to be quick"),
        Task("t", max_retry=0),
        Task("t", b"x" * 20_000, max_retry=0),
        Task("t", unique=Unique.latest(60)),
    ],
    ids=["slow", "no retry", "large, no retry", "starts a period"],
)
def test_claiming_ahead_stops_at_a_task_that_must_not_wait(client, hand, task):
    tasks = [Task("t", b"x" * 200), Task("t", b"x" * 20_000, unique=True), task, Task("t")]
    ids = [handle.id for handle in client.enqueue_many(tasks)]
    assert [attempt.id for attempt in claim_ahead(client)] == ids[:2]
    assert claim_ahead(client) == []
    assert [attempt.id for attempt in hand.claim()] == ids[2:]


def test_a_crash_spends_no_retry_of_a_task_that_was_claimed_ahead_and_does_so_only_once(client, hand):
    handle = client.enqueue(Task("t"), max_retry=1)
    assert claim_ahead(client)
    assert not hand.crash().archived
    assert (handle.info().state, handle.info().retried, claim_ahead(client)) == ("pending", 0, [])
    assert "may not have begun" in handle.info().last_error
    assert [attempt.id for attempt in hand.claim()] == [handle.id]
    hand.crash()
    assert handle.info().retried == 1


@pytest.mark.parametrize("fair_keys", [[None], ["a", "b", "c", None, "a", "d", "a"]], ids=["plain", "fair"])
@pytest.mark.parametrize("taken", [1, 3, 9, 21])
def test_tasks_go_back_to_their_places_with_no_retry_spent(client, hand, redis, fair_keys, taken):
    def fill():
        client.enqueue_many(
            task.using(
                fair_key=fair_keys[n % len(fair_keys)], priority=int(n % 5 == 0 and len(fair_keys) > 1)
            )
            for n, task in enumerate(numbered(21))
        )

    def drain():
        attempts = hand.claim()
        assert all(hand.settle(attempt) and attempt.retried == 0 for attempt in attempts)
        return [attempt.message.payload for attempt in attempts]

    def arrivals():
        return {key: redis.hget(key, "pending_since") for key in redis.keys("*:t:*")}

    fill()
    undisturbed = drain()
    fill()
    before = arrivals()
    give_back(client, claim_ahead(client, taken))
    assert arrivals() == before
    assert drain() == undisturbed


def test_a_task_that_was_cancelled_while_it_waited_does_not_come_back(client):
    handle = client.enqueue(Task("t"))
    attempts = claim_ahead(client)
    handle.cancel()
    give_back(client, attempts)
    assert handle.info().state == "archived"


def test_the_claims_of_an_unread_reply_can_be_given_back_once(app, client, hand):
    store, sender = client.store, Sender()
    ids = [handle.id for handle in client.enqueue_many([Task("t"), Task("t", unique=True), Task("t")])]
    sender.number = 7
    claim_ahead(client, sender=sender)
    assert store.run(claims_of(store, Call("default", sender.id, 6))) == []
    call = Call("default", sender.id, 7)
    store.run(settle_all(store, "default", "hand", store.run(claims_of(store, call))))
    assert [attempt.id for attempt in hand.claim()] == ids
    assert store.run(claims_of(store, call)) == []


@pytest.mark.parametrize("kinds", ["def", "async", "def async"])
def test_each_task_runs_once_and_no_more_run_at_once_than_the_concurrency(app, patient, kinds):
    running, ran, most_running, most_held = set(), [], [], []

    def begin(task):
        running.add(task.payload)
        most_running.append(len(running))
        most_held.append(len(worker.engine.exchanger.held))

    def end(task):
        ran.append(int(task.payload))
        running.remove(task.payload)

    @app.handler("def")
    def on_thread(task):
        begin(task)
        time.sleep(0.001)
        end(task)

    @app.handler("async")
    async def on_loop(task):
        begin(task)
        await asyncio.sleep(0.001)
        end(task)

    types = kinds.split()
    with serving(app, concurrency=3) as worker:
        app.client.enqueue_many(Task(types[n // 2 % len(types)], str(n).encode()) for n in range(120))
        wait_for(lambda: len(ran) == 120 and counts(app) == (0, 0), "all to run")
    assert sorted(ran) == list(range(120))
    assert max(most_running) == 3 < max(most_held) <= 13


@pytest.mark.parametrize("blocks_loop", [False, True])
def test_a_short_task_does_not_wait_behind_a_long_one(app, ten_ahead, monkeypatch, blocks_loop):
    release, ran, held = threading.Event(), [], []
    monkeypatch.setattr(ahead, "LONGEST_WAIT", 0.5)

    def handle(task):
        ran.append((int(task.payload), current().retried))
        if task.payload == b"0":
            held.append(counts(app)[1])
            release.wait(60)

    async def block(task):
        handle(task)

    app.handler("t")(block if blocks_loop else handle)
    app.client.enqueue_many(numbered(30))
    with serving(app, concurrency=1):
        try:
            wait_for(lambda: held and counts(app) == (29, 1), "the others to be given back")
        finally:
            release.set()
        wait_for(lambda: counts(app) == (0, 0), "the rest to run")
    assert held[0] > 1
    assert ran == [(number, 0) for number in range(30)]


def test_a_blocked_loop_does_not_keep_claims_that_it_has_not_read(app, redis, ten_ahead, monkeypatch):
    block, release, ran = threading.Event(), threading.Event(), []
    real = Exchanger._apply

    def late(exchanger, request, exchanged):
        if request.ahead and exchanged.ids and not block.is_set():
            block.set()
            release.wait(60)
        real(exchanger, request, exchanged)

    monkeypatch.setattr(Exchanger, "_apply", late)
    app.handler("t")(lambda task: ran.append(int(task.payload)))
    app.client.enqueue_many(numbered(30))
    with serving(app, concurrency=1):
        try:
            assert block.wait(60)
            wait_for(lambda: counts(app)[0] == 30, "the unread claims to be given back")
        finally:
            release.set()
        wait_for(lambda: counts(app) == (0, 0), "the rest to run")
    assert ran == list(range(30))


def test_one_slot_keeps_the_exact_order(app, patient):
    ran = []
    app.handler("t")(lambda task: ran.append(int(task.payload)))
    app.client.enqueue_many(numbered(500))
    burst(app, concurrency=1)
    assert ran == list(range(500))


def test_a_timeout_starts_when_its_task_does_and_a_deadline_stays(app, patient):
    left, deadline = {}, time.time() + 1000

    @app.handler("t")
    def handle(task):
        left[task.payload] = current().deadline.timestamp() - time.time(), time.time()
        time.sleep(0.5 if task.payload == b"1" else 0)

    tasks = numbered(3, timeout=100)
    app.client.enqueue_many([*tasks, Task("t", b"deadline", deadline=datetime.fromtimestamp(deadline, UTC))])
    burst(app, concurrency=1)
    assert left[b"2"][0] == pytest.approx(100, abs=0.25)
    assert sum(left[b"deadline"]) == pytest.approx(deadline, abs=0.25)


@pytest.mark.parametrize("order", ["quiet", "stop"])
def test_a_worker_that_stops_claiming_gives_them_back_at_once(app, patient, order):
    release, ran = threading.Event(), []
    app.handler("t")(lambda task: (ran.append(task.payload), task.payload == b"1" and release.wait(60)))
    app.client.enqueue_many(numbered(30))
    with serving(app, concurrency=1) as worker:
        wait_for(lambda: len(ran) == 2 and counts(app)[1] > 1, "tasks to be claimed ahead")
        getattr(worker, order)()
        wait_for(lambda: counts(app) == (28, 1), "them to be given back")
        release.set()
    assert ran == [b"0", b"1"]


def test_max_tasks_counts_only_those_that_ran(app, ten_ahead):
    ran = []
    app.handler("t")(lambda task: (ran.append(task.payload), time.sleep(0.2 if task.payload == b"1" else 0)))
    app.client.enqueue_many(numbered(30))
    burst(app, concurrency=1, max_tasks=8)
    assert (len(ran), counts(app)) == (8, (22, 0))


class TestPace:
    @pytest.fixture
    def run(self, monkeypatch):
        """Plays exchanges that each take `round_trip`, and in which `ends` attempts of each type end."""
        clock = SimpleNamespace(now=100.0)
        monkeypatch.setattr(ahead, "monotonic", lambda: clock.now)

        def run(pace, took, *, ends=2, round_trip=0.001, exchanges=200):
            for _ in range(exchanges):
                clock.now += round_trip
                for type, seconds in list(took.items()) * ends:
                    claim = SimpleNamespace(local_time=clock.now - seconds)
                    pace.note_end(SimpleNamespace(message=SimpleNamespace(type=type), claim=claim))
                pace.note_reply(clock.now - round_trip)
            return pace

        return run

    def test_it_claims_what_starts_within_four_round_trips(self, run):
        assert run(Pace(), {"t": 0.005}).ahead == 8
        assert run(Pace(), {"t": 0}, ends=400).ahead == 500

    def test_slow_tasks_are_not_claimed_ahead_however_many_end(self, run):
        assert run(Pace(), {"slow": 0.03}, ends=50).ahead == 0
        assert run(Pace(), {"slow": 0.03, "t": 0.001}).quick_types == ["t"]

    def test_one_slow_attempt_takes_its_type_off_the_list(self, run):
        pace = run(Pace(), {"t": 0.001})
        assert run(pace, {"t": 1}, ends=1, exchanges=1).quick_types == []

    def test_none_are_claimed_ahead_from_a_redis_too_far_to_give_them_back_in_time(self, run):
        assert run(Pace(), {"t": 0}, ends=100, round_trip=0.04).ahead == 0

    def test_a_pause_ends(self, run):
        pace = run(Pace(), {"t": 0.005})
        pace.pause()
        assert pace.ahead == 0
        assert run(pace, {"t": 0.005}).ahead == 8
