import threading

from soloq import Task
from soloq.worker import lease_terms
from tests.support.servers import wait_for
from tests.support.workers import serving


def test_leases_are_renewed_while_a_worker_drains(app, client, redis, monkeypatch):
    monkeypatch.setattr(lease_terms, "_LONGEST_RENEWAL_INTERVAL", 0.05)
    started, release = threading.Event(), threading.Event()
    app.handler("t")(lambda task: (started.set(), release.wait(60)))
    task = client.enqueue(Task("t"))
    with serving(app) as worker:
        assert started.wait(30)
        worker.stop()
        wait_for(lambda: worker.engine.status == "closed", "the drain")
        at_stop = redis.zscore("asynq:{default}:lease", task.id)
        wait_for(lambda: redis.zscore("asynq:{default}:lease", task.id) > at_stop, "a renewal")
        release.set()


def test_last_tries_after_a_crash_are_spread_out_so_that_one_task_does_not_archive_the_rest(client, hand):
    tasks = client.enqueue_many([Task("t", max_retry=1)] * 20)
    hand.claim()
    hand.crash()
    due = sorted(task.info().next_process_at.timestamp() for task in tasks)
    assert due[-1] - due[0] > 1


def test_the_first_rerun_after_a_crash_is_immediate_and_later_ones_are_spread_out(client, hand):
    tasks = client.enqueue_many([Task("t")] * 20)
    hand.claim()
    hand.crash()
    assert {task.info().state for task in tasks} == {"pending"}
    hand.claim()
    hand.crash()
    infos = [task.info() for task in tasks]
    assert {(info.state, info.retried) for info in infos} == {("retry", 2)}
    due = sorted(info.next_process_at.timestamp() for info in infos)
    assert due[-1] - due[0] > 2
