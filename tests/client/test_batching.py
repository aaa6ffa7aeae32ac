"""One client, used from threads, coroutines, processes and signal handlers."""

import asyncio
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from soloq import Client, DuplicateTaskError, OutcomeUnknownError, StoreFullError, StoreUnavailableError, Task
from tests.support.servers import RedisServer, wait_for

PENDING = "asynq:{default}:pending"


def outcome_of(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return error


def from_threads(client, tasks):
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(lambda task: outcome_of(client.enqueue, task), tasks))


def from_coroutines(client, tasks):
    async def main():
        return await asyncio.gather(*map(client.aenqueue, tasks), return_exceptions=True)

    return asyncio.run(main())


both_ways = pytest.mark.parametrize("at_once", [from_threads, from_coroutines])


@both_ways
def test_enqueues_share_calls_and_each_hears_its_own_outcome(remote, proxy, redis, at_once):
    tasks = [
        Task("t", b"%d" % (n // 3), unique=60, task_id=str(n), queue=f"q{n // 3 % 2}") for n in range(600)
    ]
    proxy.delay = 0.002
    redis.config_resetstat()
    outcomes = at_once(remote.client, tasks)
    assert redis.info("commandstats")["cmdstat_evalsha"]["calls"] < 300
    for first in range(0, 600, 3):
        twins = dict(enumerate(outcomes[first : first + 3], first))
        (winner,) = [str(n) for n, outcome in twins.items() if not isinstance(outcome, DuplicateTaskError)]
        assert {getattr(outcome, "task_id", None) or outcome.id for outcome in twins.values()} == {winner}


@both_ways
def test_a_refusal_reaches_all_who_shared_the_call(tmp_path, at_once):
    with RedisServer(tmp_path, "maxmemory 1") as full, Client(full.url) as client:
        outcomes = at_once(client, [Task("t")] * 100)
        assert {type(outcome) for outcome in outcomes} == {StoreFullError}
        assert len(set(map(id, outcomes))) == 100
        full.client().config_set("maxmemory", 0)
        assert client.enqueue(Task("t")).outcome == "created"
        assert full.client().llen(PENDING) == 1


@both_ways
def test_in_an_outage_only_what_was_sent_is_in_doubt(proxy, redis, at_once):
    client = Client(proxy.url, redis_timeout=0.5)
    outcomes = []

    def some_were_never_sent():
        """Threads that start slowly each send their own."""
        for _ in range(100):
            proxy.drop_next_reply(b"marked", cut=False)
        first = len(outcomes)
        outcomes.extend(at_once(client, [Task("t", b"marked", task_id=str(first + n)) for n in range(32)]))
        return any(isinstance(outcome, StoreUnavailableError) for outcome in outcomes)

    wait_for(some_were_never_sent, "an enqueue that waits behind another")
    assert {type(outcome) for outcome in outcomes} == {OutcomeUnknownError, StoreUnavailableError}
    for stored in redis.lrange(PENDING, 0, -1):
        assert isinstance(outcomes[int(stored)], OutcomeUnknownError)


@pytest.mark.parametrize("cancelled", [[0], [1, 2], [0, 50, 99], range(99)], ids=str)
def test_cancelling_some_enqueues_leaves_the_others_alone(remote, proxy, redis, cancelled):
    async def main():
        with proxy.held():
            jobs = [
                asyncio.create_task(remote.client.aenqueue(Task("t", task_id=str(n)))) for n in range(100)
            ]
            await asyncio.sleep(0.01)
            for n in cancelled:
                jobs[n].cancel()
        await asyncio.wait(jobs)
        await remote.client.aenqueue(Task("t", task_id="after"))
        return {job.result().id.encode() for job in jobs if not job.cancelled()}

    confirmed = asyncio.run(main())
    assert len(confirmed) == 100 - len(cancelled)
    assert confirmed | {b"after"} <= set(redis.lrange(PENDING, 0, -1))


def test_a_signal_handler_can_enqueue_in_the_middle_of_an_enqueue(remote, proxy, redis):
    def interrupt():
        wait_for(lambda: proxy.connections, "the first enqueue")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def on_signal(*_):
        proxy.release()
        remote.client.enqueue(Task("inner"))

    before = signal.signal(signal.SIGUSR1, on_signal)
    try:
        proxy.hold()
        threading.Thread(target=interrupt).start()
        remote.client.enqueue(Task("outer"))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert redis.llen(PENDING) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_processes_race_on_a_client_that_was_already_used(client, redis):
    client.enqueue(Task("t"))
    asyncio.run(client.aenqueue(Task("t")))
    fork = multiprocessing.get_context("fork")
    start, outcomes = fork.Barrier(50), fork.SimpleQueue()

    def race():
        start.wait()
        outcome = outcome_of(client.enqueue, Task("race", b"intact", unique=60))
        asyncio.run(client.aenqueue(Task("t")))
        outcomes.put(outcome if isinstance(outcome, Exception) else outcome.id)

    children = [fork.Process(target=race) for _ in range(50)]
    for child in children:
        child.start()
    heard = [outcomes.get() for _ in children]
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 50
    (winner,) = [outcome for outcome in heard if isinstance(outcome, str)]
    assert [outcome.task_id for outcome in heard if outcome != winner] == [winner] * 49
    assert client.handle(winner).info().payload == b"intact"
    asyncio.run(client.aenqueue(Task("t")))
    assert len(set(redis.lrange(PENDING, 0, -1))) == 54


def test_many_event_loops_share_a_client_and_leave_no_connections(client, redis):
    before = len(redis.client_list())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: from_coroutines(client, [Task("t")] * 50), range(12)))
    assert redis.llen(PENDING) == 600
    wait_for(lambda: len(redis.client_list()) <= before, "the loops' connections to close")
