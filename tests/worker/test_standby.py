"""Of many idle workers only a few wake for a task, and one always watches the queue."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from soloq import Task
from soloq.store.operations.exchange import exchange
from soloq.worker.claiming import idle_watcher
from tests.support.handlers import reaches
from tests.support.servers import wait_for
from tests.support.workers import serving


def blocked_in(redis):
    return sorted(client["cmd"] for client in redis.client_list() if "b" in client["flags"])


def test_workers_that_lost_a_claim_race_stand_by_while_one_or_two_watch(app, redis, monkeypatch):
    monkeypatch.setattr(idle_watcher, "_BLOCK_SECONDS", 600)
    app.handler("t")(lambda task: None)
    with ExitStack() as workers:
        for _ in range(6):
            workers.enter_context(serving(app))
        wait_for(lambda: blocked_in(redis) == ["blmove"] * 6, "all to watch")
        for _ in range(10):
            reaches(app.client.enqueue(Task("t"), retention=60), "completed")
            wait_for(lambda: len(blocked_in(redis)) == 6, "all to block again")
            assert 1 <= blocked_in(redis).count("blmove") <= 3


def test_a_backlog_reaches_every_worker_that_stands_by(client, redis):
    def stand_by(worker):
        return client.store.run(exchange(client.store, "default", worker, [], 1, wait=20, stands_by=True))

    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(stand_by, worker) for worker in "abc"]
        wait_for(lambda: blocked_in(redis) == ["blpop"] * 3, "all to stand by")
        client.enqueue_many(Task("t") for _ in range(4))
        assert client.store.run(exchange(client.store, "default", "watching", [], 1, wait=20)).ids
        assert [len(each.result(timeout=8).ids) for each in waiting] == [1, 1, 1]


def test_a_busy_worker_that_takes_the_last_task_sends_another_to_watch(client, redis, hand):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(
            client.store.run, exchange(client.store, "default", "idle", [], 1, wait=20, stands_by=True)
        )
        wait_for(lambda: blocked_in(redis) == ["blpop"], "the worker to stand by")
        client.enqueue(Task("t"))
        assert hand.claim()
        wait_for(lambda: blocked_in(redis) == ["blmove"], "the worker to watch", timeout=8)
        task = client.enqueue(Task("t"))
        assert waiting.result().ids == [task.id.encode()]


def test_a_worker_on_standby_finds_a_task_though_nobody_watches(client):
    task = client.enqueue(Task("t"))
    exchanged = client.store.run(exchange(client.store, "default", "idle", [], 1, wait=0.1, stands_by=True))
    assert exchanged.ids == [task.id.encode()]


def test_a_wait_that_runs_out_was_not_in_vain(client):
    assert not client.store.run(exchange(client.store, "default", "idle", [], 1, wait=0.01)).lost_claim_race
