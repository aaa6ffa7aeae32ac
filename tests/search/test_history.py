"""A task's failed attempts, and how it ended."""

import os
import socket

import pytest

from soloq import Task, TaskFailedError, Unique
from tests.support.workers import burst


def fail(hand, error, **fields):
    (attempt,) = hand.claim()
    hand.settle(attempt, "retry", error=error, spends_retry=True, **fields)


def test_a_task_that_succeeds_in_the_end_keeps_its_failed_attempts(app):
    errors = [TimeoutError("bank is slow"), ValueError("card declined")]

    @app.task(retention=600, retry_delay=0)
    def charge():
        if errors:
            raise errors.pop(0)

    handle = charge.enqueue()
    while errors or handle.info().state != "completed":
        burst(app)
    info, worker = handle.info(), f"{socket.gethostname()}:{os.getpid()}"
    assert [(each.attempt, each.worker, each.error) for each in info.failures] == [
        (1, worker, "TimeoutError: bank is slow"),
        (2, worker, "ValueError: card declined"),
    ]
    assert (info.ended, info.ended_at) == ("succeeded", info.completed_at)
    assert abs((info.failures[0].at - info.ended_at).total_seconds()) < 60


def test_only_the_last_ten_failures_and_the_start_of_each_error_are_kept(client, hand):
    handle = client.enqueue(Task("job"), max_retry=100)
    for number in range(1, 13):
        fail(hand, f"error {number}")
    fail(hand, "a\0b\n" + "é" * 1000 + "x")
    failures = handle.info().failures
    assert [each.attempt for each in failures] == list(range(4, 14))
    assert [each.error for each in failures[:2]] == ["error 4", "error 5"]
    assert failures[-1].error == "a b\n" + "é" * 247 + "…"


def test_a_crash_is_a_failure_and_a_snooze_is_not(client, hand):
    handle = client.enqueue(Task("job"))
    hand.settle(*hand.claim(), "snooze", delay=0)
    hand.claim()
    hand.crash()
    assert [(f.worker, f.error) for f in handle.info().failures] == [("hand", "asynq: task lease expired")]


def test_new_arguments_start_with_no_failures(client, hand):
    unique = Unique.latest(key="k")
    handle = client.enqueue(Task("job", b"1"), unique=unique)
    fail(hand, "bad 1", delay=5000)
    client.enqueue(Task("job", b"2"), unique=unique)
    assert (handle.info().payload, handle.info().failures) == (b"2", ())


@pytest.mark.parametrize("when", ["waiting", "running", "failing"])
def test_a_cancel_keeps_the_last_real_error(client, hand, when):
    handle = client.enqueue(Task("job"), retention=600)
    fail(hand, "card declined", traceback="at line 1")
    running = hand.claim() if when != "waiting" else []
    handle.cancel()
    for attempt in running:
        kind, error = ("retry", "card stolen") if when == "failing" else ("cancel", "TaskCancelledError")
        hand.settle(attempt, kind, error=error, traceback="at line 2")
    info = handle.info()
    error, traceback = ("card stolen", "at line 2") if when == "failing" else ("card declined", "at line 1")
    assert (info.ended, info.last_error, info.traceback) == ("cancelled", error, traceback)
    assert info.failures[-1].error == error
    with pytest.raises(TaskFailedError, match=f"cancelled after: {error}"):
        handle.result(0)


def test_a_waiting_task_says_since_when(client, advance):
    holder, follower = (client.enqueue(Task("job"), unique=Unique.serial()) for _ in range(2))
    advance(100)
    later = client.enqueue(Task("job")).info().waiting_since
    waits = [round((later - each.info().waiting_since).total_seconds(), -1) for each in (holder, follower)]
    assert (waits, client.enqueue(Task("job"), delay=5).info().waiting_since) == ([100, 100], None)


def test_an_archived_task_says_how_it_ended(client, hand, inspector, redis, advance):
    for id in "failed", "archived":
        client.enqueue(Task("job"), task_id=id)
    first, second = hand.claim()
    hand.archive(first), hand.retry(second)
    client.enqueue(Task("job"), task_id="cancelled").cancel()
    advance(5)
    inspector.archive_task("default", "archived")

    def endings():
        return {task.id: task.ended for task in inspector.tasks("default", "archived")}

    assert endings() == {id: id for id in ("failed", "archived", "cancelled")}
    # Go and earlier versions store no reason.
    for id in endings():
        redis.hdel(f"asynq:{{default}}:t:{id}", "ended")
    assert endings() == {id: id for id in ("failed", "archived", "cancelled")}
